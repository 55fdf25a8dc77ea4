"""The vision tower of a GGUF model: the file that `mmproj` names, or one that lies with it."""

from pathlib import Path
from typing import NamedTuple

from samebits.chat.prompts.tokenizer import Tokenizer
from samebits.checkpoint.config import Config
from samebits.checkpoint.finder import Finder
from samebits.checkpoint.fingerprint import hash_weights
from samebits.checkpoint.gguf.projector import TextModel
from samebits.checkpoint.source import CONFIG, Source
from samebits.errors import CheckpointError, SamebitsError
from samebits.families import GGUF, find_architecture
from samebits.families.family import Architecture
from samebits.layers.tiling import Tiler, open_tiler
from samebits.settings import NO_MMPROJ, EngineSettings
from samebits.util.validation import field_error, without_folders


class WithTower(NamedTuple):
    """What is loaded in place of the text model alone."""

    file: Path  # the mmproj
    digest: str  # of that file
    source: Source
    config: Config
    architecture: Architecture
    tiler: Tiler | None


class Mmproj:
    """One that nobody asked for never keeps a model from loading. Then `why_absent` tells those who
    send an image, who may be a server's clients, and so names no folder."""

    def __init__(self, settings: EngineSettings) -> None:
        self.whole: WithTower | None = None
        self.why_absent = ""
        self.failed_to_download = False
        self._settings = settings

    def open(self, source: Source, tokenizer: Tokenizer) -> None:
        """Once the model's own files are here."""
        settings = self._settings
        if settings.mmproj == NO_MMPROJ:
            self.why_absent = f"it was loaded with mmproj={NO_MMPROJ}" * source.is_gguf
        elif source.is_gguf:
            try:
                self.whole = self._pair(source, tokenizer)
            except CheckpointError as error:
                if settings.mmproj is not None:
                    raise CheckpointError(f"mmproj: {error}", code=error.code) from None
                self._go_without(error)
                self.failed_to_download = error.__cause__ is not None  # the hub's own fault
        elif settings.mmproj is not None:
            raise field_error("mmproj", f"is for a GGUF model, and {source.name} is not one")
        if self.why_absent and settings.mm_processor_kwargs:
            problem = f"was given, but this model takes no images, since {self.why_absent}"
            raise field_error("mm_processor_kwargs", problem)

    def give_up(self, error: SamebitsError) -> bool:
        """After a load with it has failed. True if the model should be tried without."""
        is_wanted = self._settings.mmproj is not None or self._settings.mm_processor_kwargs
        if self.whole is None or is_wanted:
            return False
        self._go_without(f"with {self.whole.file.name}, loading failed: {error}")
        return True

    def _go_without(self, cause: object) -> None:
        self.whole = None
        self.why_absent = without_folders(f"it has no mmproj file that it can use: {cause}")

    def _pair(self, source: Source, tokenizer: Tokenizer) -> WithTower:
        from samebits.checkpoint.gguf.container import read_header
        from samebits.checkpoint.gguf.pairing import Pairing
        from samebits.checkpoint.gguf.projected import ProjectedSource
        from samebits.checkpoint.gguf.source import GgufSource

        assert isinstance(source, GgufSource)
        settings, own = self._settings, source.read_json(CONFIG)
        tokens = {text for text, id_ in tokenizer.special_ids.items() if id_ < own["vocab_size"]}
        pairing = Pairing(source, TextModel(source.keys, own, tokens), GGUF.projectors)
        if (name := settings.mmproj) is None:
            file = source.fetch(pairing.find())
        else:
            file = Finder(GGUF, settings.download_dir).projector(name, source, pairing.fit)
        whole = ProjectedSource(source, pairing.fit(read_header([file])), file)
        config = Config(whole.read_json(CONFIG), file.name)
        architecture = find_architecture(config)
        tiler = open_tiler(architecture.tiler, whole, config, settings.mm_processor_kwargs or {})
        return WithTower(file, hash_weights([file]), whole, config, architecture, tiler)
