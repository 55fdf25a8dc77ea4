"""The tokenizers and chat templates of a model and of its adapters."""

import functools
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from samebits.chat.grammars.constraint import Constrainer
from samebits.chat.messages import RawMessage, read_messages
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
    opening: Sequence[RawMessage]  # the messages that the model starts every chat with
    constrainers: dict[int, Constrainer] = field(default_factory=dict)  # by the head's width

    @functools.cached_property
    def parts(self) -> dict[str, str]:
        """Of the fingerprint."""
        form = [self.templates, self.opening] if self.opening else self.templates
        tokenizer, templates = map(hash_content, [self.tokenizer.stored, form])
        return {"tokenizer": tokenizer, "chat_template": templates}

    def opened(self, messages: Any) -> Any:
        """A chat's own first system message takes the place of the model's."""
        if not self.opening:
            return messages
        if read_messages(messages)[0].role != "system":
            return [*self.opening, *messages]
        turns = self.opening[1:] if self.opening[0]["role"] == "system" else self.opening
        return [messages[0], *turns, *messages[1:]]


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
        self.base = Language(tokenizer, templates or self._templates_of(model), model.opening)
        # Most adapters come with a copy of the same tokenizer, which is large.
        self._known = weakref.WeakValueDictionary({hash_content(self.base.parts): self.base})

    def of_adapter(self, source: Source) -> Language:
        """It was trained with the tokenizer and the template that were saved beside it."""
        if self._is_replaced:
            return self.base
        has_own = source.find("tokenizer.json") or source.find("added_tokens.json")
        tokenizer = Tokenizer(source, self._kind) if has_own else self.base.tokenizer
        templates = self._templates_of(source) or self.base.templates
        own = Language(tokenizer, templates, self.base.opening)
        return self._known.setdefault(hash_content(own.parts), own)

    def _templates_of(self, source: Source) -> dict[str, str]:
        settings = source.read_json("tokenizer_config.json")
        return find_templates(source, settings, self._prefers_processor)
