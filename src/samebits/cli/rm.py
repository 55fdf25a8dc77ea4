"""`samebits rm`."""

import difflib
import sys
from pathlib import Path
from typing import Annotated

import typer

from samebits.checkpoint import hub_cache
from samebits.checkpoint.finder import is_local
from samebits.checkpoint.gguf import names
from samebits.checkpoint.ollama import store as ollama
from samebits.checkpoint.source import HUB_NAME
from samebits.cli.options import DownloadDirOption
from samebits.errors import CheckpointError, InvalidRequestError
from samebits.runtime.weight_cache import copies_of
from samebits.util import progress


def rm(
    models: Annotated[list[str], typer.Argument(help="Names that `samebits list` shows.")],
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask.")] = False,
    download_dir: DownloadDirOption = None,
) -> None:
    """Remove models from the hub's cache, with their packed weights. It asks first."""
    cache = hub_cache.root(download_dir)
    removal = hub_cache.Removal(cache)
    named = ", ".join([_add(removal, name, cache) for name in dict.fromkeys(models)])
    freed = removal.freed()
    packed = copies_of(freed)
    size = progress.size(hub_cache.size_of([*freed, *packed]))
    if packed:
        size += f", of which {progress.size(hub_cache.size_of(packed))} is packed weights"
    if not yes:
        plan = f"Removing {named} from {cache} frees {size}"
        if not (sys.stdin and sys.stdin.isatty()):
            raise InvalidRequestError(f"there is no terminal to ask on, so add --yes. {plan}")
        typer.confirm(
            f"{plan}.\nOther programs may use that cache too. Go on?", abort=True, err=True
        )
    try:
        for file in packed:  # first, since nothing tells whose they are once the model has gone
            file.unlink(missing_ok=True)
        removal.execute()
    except OSError as error:
        raise CheckpointError(f"cannot remove {error.filename}: {error.strerror}") from None
    progress.note(f"removed {named}, which freed {size}")


def _add(removal: hub_cache.Removal, name: str, cache: Path) -> str:
    """A name means what it does when it is loaded. Gives the words for what will go."""
    if is_local(name):
        raise InvalidRequestError(
            f"{name} is a file or folder of your own, and only downloads are removed"
        )
    if manifest := ollama.find(name):
        raise InvalidRequestError(
            f"{name} is in Ollama's store, which samebits never changes. Use `ollama rm "
            f"{manifest.name}`"
        )
    wanted, tag = found.groups() if (found := HUB_NAME.fullmatch(name)) else (name, None)
    cached = {repository.name: repository for repository in hub_cache.repositories(cache)}
    if (repository := cached.get(wanted)) is None:
        nearest = difflib.get_close_matches(wanted, cached, n=1)
        advice = f"Did you mean {nearest[0]}?" if nearest else "`samebits list` shows what is"
        raise CheckpointError(f"{name} is not in {cache}. {advice}", code="model_not_found")
    stored = repository.gguf_models()
    removal.add(repository, names.choose(wanted, stored, tag) if tag else None)
    if tag or not stored:
        return name
    return f"all of {name} ({', '.join(names.tag_of(model, stored) for model in stored)})"
