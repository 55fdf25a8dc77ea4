"""From what a user calls a model, a tokenizer, an adapter or a projector, to its files."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from samebits.checkpoint.gguf import names
from samebits.checkpoint.gguf.conventions import Conventions
from samebits.checkpoint.source import ADAPTER, CONFIG, HUB_NAME, MODELOPT, NAME_A_MODEL, Source
from samebits.errors import CheckpointError

if TYPE_CHECKING:
    from samebits.checkpoint.gguf.source import GgufSource


@dataclass(frozen=True)
class Finder:
    """The hub's client and the GGUF reader are slow to import, so each waits until it is needed."""

    gguf: Conventions
    download_dir: str | None = None

    def model(self, model: str | os.PathLike[str], revision: str | None = None) -> Source:
        if not isinstance(model, str | os.PathLike) or not os.fspath(model):
            raise CheckpointError(
                f"model must be a hub name, a folder or a GGUF file, not {model!r}"
            )
        source = self._open(model, revision, CONFIG)
        if source.has_configs and source.read_text(CONFIG) is None and not source.is_adapter():
            if source.find("params.json"):
                raise CheckpointError(
                    f"{source.name} is in its makers' own format, with params.json. Use the "
                    "copy that they publish for transformers, which has a config.json"
                )
            raise CheckpointError(
                f"{source.name} has no config.json and no GGUF model. {NAME_A_MODEL}"
            )
        if source.find(MODELOPT) and not source.is_quantised():  # or config.json names the method
            raise CheckpointError(
                f"{source.name} is quantised with NVIDIA's ModelOpt ({MODELOPT}), which is not "
                "supported. Use the original model, or a GGUF, AWQ, GPTQ or compressed-tensors copy"
            )
        return source

    def tokenizer(self, name: str) -> Source:
        """Like a model's, but it needs neither a config nor weights."""
        try:
            return self._open(name, None, "tokenizer_config.json")
        except CheckpointError as error:
            raise CheckpointError(f"tokenizer: {error}", code=error.code) from None

    def adapter(self, place: str | os.PathLike[str]) -> Source:
        """A whole model that is saved beside the adapter is passed over."""
        if (folder := Path(place).expanduser()).is_dir():
            return Source(os.fspath(place), folder)
        return self._open(place, None, ADAPTER)

    def projector(self, name: str, model: "GgufSource") -> Path:
        """A path, owner/repo:FILE, or the name of a file that lies with the model."""
        if (path := Path(name).expanduser()).is_file():
            return path
        repository, filename = found.groups() if (found := HUB_NAME.fullmatch(name)) else ("", "")
        if filename and repository != model.repository:
            from samebits.checkpoint.gguf.hub import GgufRepository

            return GgufRepository(repository, None, self._cache).download(filename)
        if not names.is_gguf(name) or path.is_absolute():
            raise CheckpointError(
                f"there is no file {name}. Give its path, or owner/repo:FILE.gguf",
                code="model_not_found",
            )
        return model.fetch(filename or name)

    @property
    def _cache(self) -> Path | None:
        return Path(self.download_dir).expanduser().resolve() if self.download_dir else None

    def _open(self, model: str | os.PathLike[str], revision: str | None, needed: str) -> Source:
        name = os.fspath(model)
        if source := self._local(name, needed):
            if revision is not None:
                raise CheckpointError(
                    f"revision applies to hub models, but {name} is on this machine"
                )
            return source
        on_hub = HUB_NAME.fullmatch(name) if isinstance(model, str) else None
        # A repository may be called NAME.gguf too, but then NAME's folder is not here.
        if names.is_gguf(name) and not (on_hub and (on_hub[2] or not Path(name).parent.is_dir())):
            raise CheckpointError(f"there is no file {name}", code="model_not_found")
        if on_hub:
            return self._on_hub(on_hub, revision, needed)
        stems = "|".join(re.split(r"\d", architecture)[0] for architecture in self.gguf.layouts)
        if needed != ADAPTER and re.fullmatch(rf"\w[\w.-]+:[\w.-]+|({stems})[\w.-]*", name):
            raise CheckpointError(f"{name} looks like an Ollama name. {NAME_A_MODEL}")
        raise CheckpointError(f"{name} is neither a folder nor a hub name of the form owner/model")

    def _on_hub(self, name: re.Match[str], revision: str | None, needed: str) -> Source:
        from samebits.checkpoint.hub import HubSource

        (repository, tag), failure, cache = name.groups(), None, self._cache
        if not tag and not re.search(r"[._-]gguf$", repository, re.I):
            try:
                return HubSource(repository, revision, needed, cache)
            except CheckpointError as error:
                if needed == ADAPTER:
                    raise
                failure = error
        from samebits.checkpoint.gguf.hub import GgufRepository, HubGgufSource

        files = GgufRepository(repository, revision, cache)
        # An error with a cause is the hub's own, and one without says that there is no config.
        if failure and not (
            files.cached_models()[1] if failure.__cause__ else files.listed_models()
        ):
            raise failure
        return HubGgufSource(name[0], files, tag, self.gguf)

    def _local(self, name: str, needed: str) -> Source | None:
        path, place, tag = Path(name).expanduser(), name, None
        if path.is_file():
            if not names.is_gguf(name) and not _starts_as_gguf(path):
                raise CheckpointError(
                    f"{name} is a file, but not GGUF. Pass the folder of {needed}"
                )
            return self._gguf(name, path.parent, path.name)
        if not path.is_dir():
            place, _, tag = name.rpartition(":")
            if not (place and tag and (path := Path(place).expanduser()).is_dir()):
                return None
        folder = Source(name, path)
        is_whole = folder.has_safetensors() if needed == CONFIG else folder.find("tokenizer.json")
        if not tag and (is_whole or folder.find("adapter_model.safetensors")):
            return folder
        models = names.models_among(folder.find("*") + folder.find("*/*"))
        return self._gguf(name, path, names.choose(place, models, tag)) if models or tag else folder

    def _gguf(self, name: str, folder: Path, filename: str) -> Source:
        from samebits.checkpoint.gguf.source import GgufSource

        return GgufSource(name, folder, filename, self.gguf)


def _starts_as_gguf(file: Path) -> bool:
    """Ollama, for one, stores them under their hashes."""
    try:
        with file.open("rb") as stream:
            return stream.read(4) == b"GGUF"
    except OSError as error:
        raise CheckpointError(f"cannot read {file}: {error.strerror}") from None
