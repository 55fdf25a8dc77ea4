"""A folder of packed weights, so that a model's next start maps them. It is safe to delete."""

import contextlib
import functools
import hashlib
import mmap
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from samebits.adapters.overlay import file_state
from samebits.checkpoint.config import Config
from samebits.checkpoint.fingerprint import hash_content
from samebits.device.sharing import is_cpu
from samebits.layers.linear import Linear
from samebits.layers.placements import Placements
from samebits.layers.weights import Weights
from samebits.util import progress
from samebits.util.user_cache import lasting_folder

SMALLEST_BYTES = 50_000_000  # anything less is packed in a few hundredths of a second
_USUAL_LIMIT = 20 << 30
_SHAPING_SOURCES = ("checkpoint", "device/cpu", "device/quantised", "families", "layers")


@contextlib.contextmanager
def cached(
    weights: Weights,
    files: Sequence[Path],
    digest: str,
    config: Config,
    most_bytes: int | None,
    shares_threads: bool = False,
) -> Iterator[Weights]:
    """`weights` for one whole load. Its matrices come from the cache, or go there afterwards."""
    backend: Any = weights.backend
    most_bytes = _USUAL_LIMIT if most_bytes is None else most_bytes
    is_wanted = most_bytes and sum(file.stat().st_size for file in files) >= SMALLEST_BYTES
    if not (is_wanted and is_cpu(backend) and (folder := lasting_folder("weights"))):
        yield weights
        return
    # The hub names a file by its hash, and a damaged copy may since have been downloaded again.
    stored = [digest, list(map(file_state, files)), config.values]
    choices = [weights.makes_int8, weights.full_precision, weights.predicts_tokens]
    form = hash_content([stored, choices, backend.packing, _sources_digest()])
    path = folder / f"{_origin(files[0])}-{form}"
    if shares_threads:  # they check the file, and must not keep other models waiting for the disk
        with contextlib.suppress(OSError, ValueError):
            np.memmap(path, np.uint8, "r")[:: mmap.PAGESIZE].max()
    if content := backend.packed_files.read(path):
        with contextlib.suppress(OSError):
            os.utime(path)
        shapes, matrices = content
        known = {key: Linear(backend, m, mixes_inputs=mixes) for key, (m, mixes) in matrices}
        yield replace(weights, placements=Placements(shapes=shapes, ready=known))
        return
    yield weights
    made = weights.placements
    content = made.shapes, [(key, (m.matrix, m.mixes_inputs)) for key, m in made.matrices.items()]
    with contextlib.suppress(OSError):  # a full disk costs only time
        path.unlink(missing_ok=True)
        if _make_room(folder, size := backend.packed_files.size(content), most_bytes):
            _write(backend.packed_files, content, path, size)


def copies_of(files: Iterable[Path]) -> list[Path]:
    """The packed weights of any model whose first file is among these."""
    origins, folder = set(map(_origin, files)), lasting_folder("weights")
    return [p for p in (folder.iterdir() if folder else ()) if p.name.partition("-")[0] in origins]


def _origin(file: Path) -> str:
    return hash_content(os.path.realpath(file))


def _write(packed_files: Any, content: object, path: Path, size: int) -> None:
    with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as stream:
        try:
            with progress.bar(
                "Caching weights", size, unit="B", unit_scale=True, leave=False
            ) as bar:
                packed_files.write(content, stream, bar.update)
            stream.close()
            Path(stream.name).replace(path)
        finally:
            Path(stream.name).unlink(missing_ok=True)


def _make_room(folder: Path, size: int, most_bytes: int) -> bool:
    """Delete the files that were used longest ago. The cache takes at most half of the space that
    the disk would have without it."""
    files = sorted((file.stat().st_mtime, file.stat().st_size, file) for file in folder.iterdir())
    taken = sum(own for _, own, _ in files)
    allowed = min(most_bytes, (shutil.disk_usage(folder).free + taken) // 2)
    for _, own, file in files:
        if taken + size * (size <= allowed) > allowed:
            file.unlink()
            taken -= own
    return size <= allowed


@functools.cache
def _sources_digest() -> str:
    """Of all code that decides what a packed matrix holds."""
    package, digest = Path(__file__).parents[1], hashlib.sha256()
    for path in sorted(p for name in _SHAPING_SOURCES for p in (package / name).rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()
