"""Where a job's rows come from: a file, a folder of images, or data in memory."""

import glob
import hashlib
import itertools
import os
import stat
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from samebits.jobs.inputs.entry import Entry, bad_input
from samebits.jobs.inputs.readers import InputFile
from samebits.jobs.settings import JobSettings
from samebits.util.progress import counted
from samebits.util.validation import brief

_IMAGES = (
    ".jpg",
    ".jpeg",
    ".jfif",
    ".png",
    ".webp",
    ".gif",
    ".bmp",
    ".tif",
    ".tiff",
    ".avif",
    ".heic",
)


@dataclass(frozen=True)
class Source:
    name: str
    folder: Path  # where the paths in its cells start
    description: str  # what was decided about it, for the user to check
    entries: Callable[[], Iterable[Entry]]  # the same ones each time
    sha256: str | None = None  # of a file
    encoding: str = ""


def open_source(given: object, settings: JobSettings) -> Source:
    if not isinstance(given, str | os.PathLike):
        return Source("the data", Path(), type(given).__name__, _in_memory(given))
    path = Path(given).expanduser()
    if os.path.isdir(path):  # noqa: PTH112 - a name that is too long is no folder
        return _images(path.resolve().name, path, "**/*")
    if not os.path.lexists(path) and any(map(_is_pattern, path.parts)):
        folder = Path(*itertools.takewhile(lambda part: not _is_pattern(part), path.parts))
        return _images(str(path.relative_to(folder)), folder, str(path.relative_to(folder)))
    return _file(path, settings)


def _file(path: Path, settings: JobSettings) -> Source:
    def version() -> tuple[int, int]:
        try:
            status = path.stat()
        except OSError as error:
            raise bad_input(f"cannot read {path}: {error.strerror}") from None
        if not stat.S_ISREG(status.st_mode):
            raise bad_input(f"{path} is not a file. A job reads its input more than once")
        return status.st_size, status.st_mtime_ns

    def entries() -> Iterator[Entry]:
        for entry in file.entries():
            if version() != first:
                raise bad_input(f"{path.name} changed while the job was reading it")
            yield entry

    first = version()
    try:
        with path.open("rb") as stream:
            sha256 = hashlib.file_digest(stream, "sha256").hexdigest()
    except OSError as error:
        raise bad_input(f"cannot read {path}: {error.strerror}") from None
    file = InputFile(
        path, settings.encoding or settings.detected_encoding, settings.suits, settings.sheet
    )
    return Source(path.name, path.parent, file.describe(), entries, sha256, file.encoding)


def _is_pattern(part: str) -> bool:
    return "*" in part or "?" in part


def _images(name: str, folder: Path, pattern: str) -> Source:
    found = glob.glob(pattern, root_dir=folder, recursive=True)  # noqa: PTH207 - it skips hidden files
    files = sorted(Path(each).as_posix() for each in found if (folder / each).is_file())
    images = [each for each in files if each.lower().endswith(_IMAGES)]
    if not images:
        raise bad_input(f"{name} has no images. A folder or a pattern is an input only of those")
    skipped = f", without {counted(len(files) - len(images), 'other file')}" * (files != images)

    def entries() -> Iterator[Entry]:
        for line, path in enumerate(images, 1):
            yield Entry(line, {"id": path, "image": path, "folder": Path(path).parent.name})

    return Source(name, folder, f"images{skipped}", entries)


def _in_memory(given: Any) -> Callable[[], Iterable[Entry]]:
    if isinstance(given, list | tuple):
        rows = list(given)
        return lambda: itertools.starmap(_entry, enumerate(rows, 1))
    is_dataset = (
        hasattr(given, "with_format") and hasattr(given, "num_columns") and hasattr(given, "iter")
    )
    if not (is_dataset or (hasattr(given, "__arrow_c_stream__") and hasattr(given, "columns"))):
        raise bad_input(
            "input must be a path, a DataFrame, one split of a Dataset, or a list of dicts, "
            f"not a {type(given).__name__}"
        )
    try:
        from samebits.jobs.inputs.readers.arrow import ROWS_AT_ONCE, as_table, read_batches
    except ImportError:
        raise bad_input("a DataFrame needs an extra: pip install '.[parquet]'") from None
    if is_dataset:
        return lambda: read_batches(given.with_format("arrow").iter(ROWS_AT_ONCE))
    table = as_table(given)
    return lambda: read_batches(table.to_batches(ROWS_AT_ONCE))


def _entry(line: int, row: object) -> Entry:
    if isinstance(row, str):
        return Entry(line, {"prompt": row})
    if not isinstance(row, Mapping):
        return Entry(line, problem=f"a row must be a dict or a string, not {brief(row)}")
    # NumPy's numbers and arrays stand for Python's.
    return Entry(line, {str(k): v.tolist() if hasattr(v, "tolist") else v for k, v in row.items()})
