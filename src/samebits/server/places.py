"""From what an operator types to the models that it names, and to their ids."""

import os
from pathlib import Path

from samebits.checkpoint.finder import is_local
from samebits.checkpoint.gguf.names import models_among
from samebits.checkpoint.ollama import store as ollama
from samebits.checkpoint.source import ADAPTER, CONFIG, Source
from samebits.errors import CheckpointError


def own_name(place: str) -> str:
    """A hub name as it is, and a file or folder without the folders above it."""
    path = Path(place).expanduser().absolute()
    return Path(os.path.normpath(path)).name if is_local(place) else place  # a link's own name


def spellings(place: str) -> list[str]:
    """As it was typed, and a model of Ollama's both with `:latest` and without."""
    manifest = None if is_local(place) else ollama.find(place)
    names = [manifest.name, manifest.name.removesuffix(":latest")] if manifest else []
    return [place, *filter(ollama.find, names)]


def models_in(place: str) -> list[str]:
    """Those of a folder of models, by their names. Anything else stands for itself."""
    folder = Path(place).expanduser()
    try:
        if not (place and folder.is_dir()) or _is_checkpoint(folder) or (folder / ADAPTER).exists():
            return [place]
        inner = [each for each in folder.iterdir() if each.is_dir() and each.name[0] != "."]
    except OSError as error:
        raise CheckpointError(f"cannot read {place}: {error.strerror}") from None
    inner = [each for each in inner if os.access(each, os.R_OK | os.X_OK)]  # such as lost+found
    checkpoints, others = list(filter(_is_checkpoint, inner)), _ggufs(folder)
    for each in set(inner) - set(checkpoints):
        files = _ggufs(each)
        others += [each] if len(files) == 1 else files
    if not checkpoints and len(others) < 2:  # a folder with one GGUF model is that model
        return [place]
    return sorted(map(str, checkpoints + others), key=lambda each: (each.casefold(), each))


def _is_checkpoint(folder: Path) -> bool:
    has_only_config = (folder / CONFIG).exists() and not _ggufs(folder)
    return Source("", folder).has_safetensors() or has_only_config


def _ggufs(folder: Path) -> list[Path]:
    return [folder / name for name in models_among(Source("", folder).find("*"))]
