"""The tokenizers and chat templates of a model and of its adapters."""

import functools
import weakref
from dataclasses import dataclass, field

from samebits.chat.grammars.constraint import Constrainer
from samebits.chat.prompts.tokenizer import Tokenizer
from samebits.chat.templates.jinja import find_templates
from samebits.checkpoint.finder import Finder
from samebits.checkpoint.fingerprint import hash_content
from samebits.checkpoint.source import Source
from samebits.families import GGUF
from samebits.families.family import Architecture
from samebits.settings import EngineSettings


@dataclass(frozen=True)
class Language:
    tokenizer: Tokenizer
    templates: dict[str, str]
    constrainers: dict[int, Constrainer] = field(default_factory=dict)  # by the head's width

    @functools.cached_property
    def parts(self) -> dict[str, str]:
        """Of the fingerprint."""
        tokenizer, templates = map(hash_content, [self.tokenizer.stored, self.templates])
        return {"tokenizer": tokenizer, "chat_template": templates}


class Languages:
    def __init__(
        self, model: Source, settings: EngineSettings, kind: Architecture, lowers: bool
    ) -> None:
        self._kind, self._is_replaced = kind, settings.tokenizer is not None
        self._prefers_processor = kind.tiler is not None and not kind.tiler.optional
        finder = Finder(GGUF, settings.download_dir)
        source = model if settings.tokenizer is None else finder.tokenizer(settings.tokenizer)
        tokenizer = Tokenizer(source, kind, lowers)
        templates = find_templates(source, tokenizer.settings, self._prefers_processor)
        self.base = Language(tokenizer, templates or self._templates_of(model))
        # Most adapters come with a copy of the same tokenizer, which is large.
        self._known = weakref.WeakValueDictionary({hash_content(self.base.parts): self.base})

    def of_adapter(self, source: Source) -> Language:
        """It was trained with the tokenizer and the template that were saved beside it."""
        if self._is_replaced:
            return self.base
        has_own = source.find("tokenizer.json") or source.find("added_tokens.json")
        tokenizer = Tokenizer(source, self._kind) if has_own else self.base.tokenizer
        own = Language(tokenizer, self._templates_of(source) or self.base.templates)
        return self._known.setdefault(hash_content(own.parts), own)

    def _templates_of(self, source: Source) -> dict[str, str]:
        settings = source.read_json("tokenizer_config.json")
        return find_templates(source, settings, self._prefers_processor)
