"""From what a user calls a model, a tokenizer, an adapter or a projector, to its files."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from samebits.checkpoint.gguf import names
from samebits.checkpoint.gguf.conventions import Conventions
from samebits.checkpoint.ollama import store as ollama
from samebits.checkpoint.source import ADAPTER, CONFIG, HUB_NAME, MODELOPT, NAME_A_MODEL, Source
from samebits.errors import CheckpointError

if TYPE_CHECKING:
    from samebits.checkpoint.gguf.source import GgufSource
    from samebits.checkpoint.gguf.tensors import Header
    from samebits.checkpoint.hub import Access


@dataclass(frozen=True)
class Finder:
    """A name is a file or folder, or else a model that Ollama has stored, or else the hub's.

    The hub's client and the GGUF reader are slow to import, so each waits until it is needed.
    """

    gguf: Conventions
    download_dir: str | None = None
    is_offline: bool = False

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

    def projector(
        self, name: str, model: "GgufSource", check: Callable[["Header"], object]
    ) -> Path:
        """A path, owner/repo:FILE, or the name of a file that lies with the model. `check` may
        refuse one by its header, before the download."""
        if (path := Path(name).expanduser()).is_file():
            return path
        repository, filename = found.groups() if (found := HUB_NAME.fullmatch(name)) else ("", "")
        if filename and repository != model.repository:
            from samebits.checkpoint.gguf.hub import GgufRepository

            other = GgufRepository(repository, None, self._access)
            if header := other.remote_header(filename):
                check(header)
            return other.download(filename)
        if not names.is_gguf(name) or path.is_absolute():
            raise CheckpointError(
                f"there is no file {name}. Give its path, or owner/repo:FILE.gguf",
                code="model_not_found",
            )
        check(model.peek(filename or name))
        return model.fetch(filename or name)

    @property
    def _access(self) -> "Access":
        from samebits.checkpoint.hub import Access

        cache = Path(self.download_dir).expanduser().resolve() if self.download_dir else None
        return Access(cache, self.is_offline)

    def _open(self, model: str | os.PathLike[str], revision: str | None, needed: str) -> Source:
        name = os.fspath(model)
        if source := self._local(name, needed):
            if revision is not None:
                raise CheckpointError(
                    f"revision applies to hub models, but {name} is on this machine"
                )
            return source
        on_hub = HUB_NAME.fullmatch(name) if isinstance(model, str) else None
        may_be_ollamas = isinstance(model, str) and needed != ADAPTER and not (on_hub and revision)
        if may_be_ollamas and (manifest := ollama.find(name)):
            if revision is not None:
                raise CheckpointError(f"revision applies to hub models, but {name} is Ollama's")
            from samebits.checkpoint.ollama.source import OllamaSource

            return OllamaSource(name, manifest, self.gguf)
        # A repository may be called NAME.gguf too, but then NAME's folder is not here.
        if names.is_gguf(name) and not (on_hub and (on_hub[2] or not Path(name).parent.is_dir())):
            raise CheckpointError(f"there is no file {name}", code="model_not_found")
        try:
            if on_hub:
                return self._on_hub(on_hub, revision, needed)
            raise self._unknown(name, may_be_ollamas)
        except CheckpointError as error:
            if not (may_be_ollamas and (others := ollama.tags_of(name))):
                raise
            stored = ", ".join(each.name for each in others)
            raise CheckpointError(f"{error}. Ollama has stored {stored}", code=error.code) from None

    def _unknown(self, name: str, may_be_ollamas: bool) -> CheckpointError:
        stems = "|".join(re.split(r"\d", architecture)[0] for architecture in self.gguf.layouts)
        if may_be_ollamas and re.fullmatch(rf"\w[\w.-]+:[\w.-]+|({stems})[\w.-]*", name):
            closed = "".join(f" (this user may not read {each})" for each in ollama.closed_stores())
            return CheckpointError(
                f"{name} looks like an Ollama name, but is not in Ollama's store{closed}, and only "
                f"`ollama pull` can put it there. {NAME_A_MODEL}"
            )
        advice = ". `samebits list` shows the models on this machine" * may_be_ollamas
        return CheckpointError(
            f"{name} is neither a folder nor a hub name of the form owner/model{advice}"
        )

    def _on_hub(self, name: re.Match[str], revision: str | None, needed: str) -> Source:
        from samebits.checkpoint.hub import HubSource

        (repository, tag), failure, access = name.groups(), None, self._access
        if not tag and not re.search(r"[._-]gguf$", repository, re.I):
            try:
                return HubSource(repository, revision, needed, access)
            except CheckpointError as error:
                if needed == ADAPTER:
                    raise
                failure = error
        from samebits.checkpoint.gguf.hub import GgufRepository, HubGgufSource

        files = GgufRepository(repository, revision, access)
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
        if tag and not models and ollama.find(name):  # the folder only starts like that name
            return None
        return self._gguf(name, path, names.choose(place, models, tag)) if models or tag else folder

    def _gguf(self, name: str, folder: Path, filename: str) -> Source:
        from samebits.checkpoint.gguf.source import GgufSource

        return GgufSource(name, folder, filename, self.gguf)


def is_local(name: str) -> bool:
    """Whether it names a file, a folder or `FOLDER:TAG`."""
    path = os.path.expanduser(name)  # noqa: PTH111  (Path's own methods raise on odd names)
    return os.path.lexists(path) or os.path.lexists(path.rpartition(":")[0])


def is_taken(name: str) -> bool:
    """By a file, a folder or a model of Ollama's, so that it does not mean the hub's."""
    return is_local(name) or ollama.find(name) is not None


def spelling_for_hub(name: str) -> str:
    spellings = (name, f"hf.co/{name}", f"huggingface.co/{name}")
    return next((each for each in spellings if not is_taken(each)), name)


def _starts_as_gguf(file: Path) -> bool:
    """Ollama, for one, stores them under their hashes."""
    try:
        with file.open("rb") as stream:
            return stream.read(4) == b"GGUF"
    except OSError as error:
        raise CheckpointError(f"cannot read {file}: {error.strerror}") from None
