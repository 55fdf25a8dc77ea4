"""A model that is fetched once, and can then be loaded any number of times from this machine."""

from dataclasses import dataclass, replace
from typing import Self

from samebits.adapters.reading import open_base, read_adapter
from samebits.checkpoint.finder import Finder
from samebits.checkpoint.pipeline import Task
from samebits.checkpoint.source import CONFIG, Source
from samebits.errors import CheckpointError
from samebits.families import GGUF
from samebits.runtime.model import Model
from samebits.runtime.variant import Variant, collector_paused, start_variant
from samebits.settings import EngineSettings


@dataclass(frozen=True)
class Facts:
    """What a model's small files tell."""

    task: Task
    max_model_len: int
    takes_images: bool

    @classmethod
    def of(cls, model: Model) -> Self:
        return cls(model.task, model.max_model_len, model.tiler is not None)


class PinnedModel:
    """It keeps no tokenizer or header, which are large. Each load reads the files as they then are,
    and has their fingerprint. `settings.max_model_len` can only lower the model's own context."""

    @collector_paused()
    def __init__(self, source: Source, settings: EngineSettings, seed: int | None) -> None:
        is_adapter = source.is_adapter()
        if is_adapter:
            source.adapter_file()
        base = open_base(source, Finder(GGUF, settings.download_dir)) if is_adapter else source
        model = Model(base, replace(settings, max_model_len=None), seed)
        self.weight_bytes = model.weigh()
        context = min(model.max_model_len, settings.max_model_len or model.max_model_len)
        self.facts = replace(Facts.of(model), max_model_len=context)
        self.source, self._base = source.offline(), base.offline() if is_adapter else None
        tower = settings.mmproj and model.mmproj.whole
        self.settings = replace(
            settings,
            max_model_len=context if context < model.max_model_len else None,
            mmproj=str(tower.file.absolute()) if tower else settings.mmproj,
            draft_model=_place_of(draft) if (draft := model.draft_source) else None,
        )
        self._seed = seed

    @collector_paused()
    def load(self, most_bytes: int | None) -> Variant:
        source = self.source.offline()
        base = self._base.offline() if self._base else source
        if base.read_text(CONFIG) is None:
            raise CheckpointError(f"{base.name} no longer has its {CONFIG}")
        adapter = read_adapter(source) if self._base else None
        return start_variant(Model(base, self.settings, self._seed), source, adapter, most_bytes)


def _place_of(source: Source) -> str:
    return str((source.weight_files()[0] if source.is_gguf else source.folder).absolute())
