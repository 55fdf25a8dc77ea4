"""The hub's cache as folders: what it holds, and how a part of it is removed.

`models--OWNER--NAME/snapshots/COMMIT/FILE` links to that repository's `blobs/HASH`, which may link
in turn to a store that repositories share. Without links, as on Windows, it is the file itself. The
client's own scan passes over a repository with any fault, which is one that people want to remove.
"""

import contextlib
import dataclasses
import glob
import os
import shutil
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import DeleteCacheStrategy, constants

from samebits.checkpoint.gguf import names
from samebits.errors import CheckpointError

_PREFIX = "models--"


@dataclass(frozen=True)
class CachedRepository:
    folder: Path

    @property
    def name(self) -> str:
        return self.folder.name.removeprefix(_PREFIX).replace("--", "/")

    def snapshots(self) -> dict[str, Path]:
        """By revision: `main` first, then other branches and tags, then commits."""
        left = {path.name: path for path in _matching(self.folder / "snapshots", "*")}
        found, refs = {}, self.folder / "refs"
        for ref in sorted(_entries(refs), key=lambda path: path != refs / "main"):
            with contextlib.suppress(OSError, UnicodeError, KeyError):
                found[ref.relative_to(refs).as_posix()] = left.pop(ref.read_text("ascii").strip())
        return found | left

    def files(self) -> dict[Path, str]:
        """Those of all snapshots, with their names in the repository."""
        return {
            path: path.relative_to(snapshot).as_posix()
            for snapshot in self.snapshots().values()
            for path in _entries(snapshot)
        }

    def gguf_models(self) -> list[str]:
        return names.models_among(self.files().values())

    def files_of(self, model: str) -> list[Path]:
        """Of one of its GGUF models."""
        return [path for path, name in self.files().items() if names.parts_of(name)[0] == model]

    def contents(self) -> list[Path]:
        return list(_entries(self.folder))

    def is_empty(self) -> bool:
        """As after a request for a file that the repository lacks."""
        return not (self.files() or _matching(self.folder / "blobs", "*"))

    def drop_leftovers(self) -> None:
        """Of broken downloads whose files have come since. The client never resumes them."""
        for path in _matching(self.folder / "blobs", "*.incomplete"):
            with contextlib.suppress(OSError):
                if path.with_name(path.name.partition(".")[0]).exists():
                    path.unlink()


def root(download_dir: str | None) -> Path:
    return Path(download_dir or constants.HF_HUB_CACHE).expanduser().resolve()


def repositories(cache: Path) -> list[CachedRepository]:
    return [CachedRepository(folder) for folder in _matching(cache, f"{_PREFIX}*/")]


def size_of(paths: Iterable[Path]) -> int:
    """A file counts once, however many of the paths lead to it."""
    total = 0
    for file in set(map(_real, paths)):
        with contextlib.suppress(OSError):
            total += file.stat().st_size
    return total


class Removal:
    """Gathers what is to go, so that it can be told of before anything does. No link is followed
    out of a repository, except by the client into its shared store."""

    def __init__(self, cache: Path) -> None:
        self._cache = cache
        self._folders: set[Path] = set()
        self._paths: set[Path] = set()

    def add(self, repository: CachedRepository, model: str | None = None) -> None:
        """All of it, or one GGUF model. The last of those takes the projectors with it."""
        folder = repository.folder
        for path in (folder, folder / "blobs", folder / "snapshots"):
            if _real(path) != path:
                raise CheckpointError(
                    f"{path} is a link to {_real(path)}, which is not the cache's own. Remove it "
                    "by hand"
                )
        if model is not None:
            self._add_files(repository, repository.files_of(model))
            left = {p: name for p, name in repository.files().items() if p not in self._paths}
            if not names.models_among(left.values()):
                self._add_files(repository, [p for p, n in left.items() if names.is_projector(n)])
        held = [*repository.files(), *_entries(folder / "blobs")]
        if model is None or self._paths.issuperset(held):
            self._folders.add(folder)
            self._paths.update(repository.contents())

    def freed(self) -> set[Path]:
        """The real files that will be gone."""
        own = {path for path in self._paths if not path.is_symlink()}
        shared = {f for f in map(_real, self._paths) if f.is_relative_to(self._cache / "blobs")}
        kept = set(_matching(self._cache, "*--*/blobs/*")) - self._paths if shared else set()
        return own | (shared - set(map(_real, kept)))

    def execute(self) -> None:
        blobs = frozenset(path for path in self._paths if path.parent.name == "blobs")
        plan = DeleteCacheStrategy(0, blobs, frozenset(), frozenset(), frozenset())
        if hasattr(plan, "cache_dir"):  # in releases that have the shared store, which it sweeps
            plan = dataclasses.replace(plan, cache_dir=self._cache)
        plan.execute()
        for path in self._paths:  # blobs too, since the client only logs what it cannot remove
            path.unlink(missing_ok=True)
        for folder in self._folders:
            shutil.rmtree(folder)

    def _add_files(self, repository: CachedRepository, files: list[Path]) -> None:
        if linked := next((file for file in files if _real(file.parent) != file.parent), None):
            raise CheckpointError(f"{linked} lies in a folder that is not the cache's own")
        self._paths.update(files)
        kept = {_linked(path) for path in repository.files() if path not in self._paths}
        blobs = set(map(_linked, files)) - kept
        self._paths.update(blob for blob in blobs if blob.parent == repository.folder / "blobs")


def _matching(folder: Path, pattern: str) -> list[Path]:
    """Unlike `Path.glob`, it passes over whatever cannot be read."""
    return [folder / name for name in sorted(glob.glob(pattern, root_dir=folder))]  # noqa: PTH207


def _entries(folder: Path) -> Iterator[Path]:
    """The files and links below it, but not those in linked folders."""
    return (Path(parent, name) for parent, _, files in os.walk(folder) for name in files)


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))


def _linked(path: Path) -> Path:
    """After one link."""
    return Path(os.path.normpath(path.parent / path.readlink())) if path.is_symlink() else path
