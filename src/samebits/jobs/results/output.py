"""A job's output file. It only ever grows by whole records, so it is its own checkpoint."""

import contextlib
import errno
import glob
import itertools
import json
import os
import time
from collections import Counter
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import BinaryIO

import filelock

from samebits.errors import CapacityError
from samebits.jobs.inputs.dataset import Dataset
from samebits.jobs.inputs.entry import Entry
from samebits.jobs.inputs.rows import Row, RowId
from samebits.jobs.results.manifest import InputEntry, Manifest, manifest_path, refusal
from samebits.jobs.results.openai_lines import as_record
from samebits.jobs.running.answers import Answer
from samebits.jobs.settings import JobSettings
from samebits.util.validation import Json

_SYNC_SECONDS = 5  # what a power cut can cost; a crash of the process costs nothing written
_AS_WRITTEN = "that the job wrote there"
_ADVICE = ", choose another output, or pass --update to compute only what has changed"
_SET_ASIDE = ".before-update-"
_MAY_PASS = {"invalid_image", "image_not_allowed", "invalid_adapter", "actor_died"}
_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@dataclass
class Finished:
    """The whole records at the start of a file."""

    rows: int = 0
    size: int = 0
    failures: Counter[str] = field(default_factory=Counter)  # by error code
    warned: int = 0
    first_warning: str | None = None

    def add(self, line: bytes, error: Json | None) -> None:
        self.rows += 1
        self.size += len(line)
        if error:
            self.failures[error["code"]] += 1
        # Few rows have any, so the others are not parsed again.
        if b'"warnings": ["' in line and (found := as_record(json.loads(line)).get("warnings")):
            self.warned += 1
            self.first_warning = self.first_warning or found[0]


class Output:
    """Retrying moves the file to `earlier` and writes it anew, copying the rows that succeeded.

    So a retry that breaks off is resumed like any other job, for as long as `earlier` exists.
    An update sets both files aside and begins a new job, which takes answers from all that have
    been set aside. Those stay until it is whole.
    """

    def __init__(self, path: Path, dataset: Dataset, updates: bool = False) -> None:
        self.path, self._dataset = path, dataset
        self._earlier = earlier_path(path)
        self._stream: BinaryIO | None = None
        self._synced_at = time.monotonic()

        manifest = Manifest.read(path)
        used = _files_with_records(path)
        if used and manifest is None:
            raise refusal(
                f"{used[0].name} exists, and has no {manifest_path(path).name} to show that a job "
                "wrote it. It is left as it is: delete it, or choose another output"
            )
        self.begun = manifest if used or set_aside(path) else None  # the manifest until now
        self._outdated = used if updates else []
        if used and manifest and not updates:
            manifest.check_input(dataset, path, _ADVICE)
            manifest.check_settings(dataset.settings, path, _ADVICE)
        else:
            source = InputEntry(dataset.name, dataset.sha256, dataset.count, dataset.rows_sha256)
            manifest = Manifest(source, dataset.settings, engines=[])
            if self.begun:
                manifest.table_sha256, manifest.gold_column = (
                    self.begun.table_sha256,
                    self.begun.gold_column,
                )
        self.manifest = manifest
        # The engines of releases that recorded no settings in force also had no chardet.
        self._undetected = {
            fingerprint
            for engine in manifest.engines
            if not engine.in_force
            for fingerprint in engine.parts_by_fingerprint
        }
        self.recount = manifest.input.rows != dataset.count and (
            f"{dataset.name} was read as {manifest.input.rows:,} rows when the job was begun, "
            f"and this release reads {dataset.count:,}"
        )
        self.finished = Finished() if updates else self._scan(path)
        self.earlier_rows = 0 if updates else self._scan(self._earlier).rows

    def begin_update(self) -> None:
        """Before the new manifest is written, since that does not describe these records."""
        for file in self._outdated:
            names = (f"{self.path.name}{_SET_ASIDE}{number}" for number in itertools.count(1))
            file.rename(next(new for new in map(self.path.with_name, names) if not new.exists()))

    def end_update(self, note: Callable[[str], None]) -> None:
        """A row whose image is away for a while must not lose its old answer."""
        files = set_aside(self.path) if self.finished.rows >= self._dataset.count else []
        if files and self.finished.failures.keys() & _MAY_PASS:
            names = ", ".join(file.name for file in files)
            note(f"keeping {names} for rows that failed. Run --retry-errors, or delete that")
            return
        for file in files:
            file.unlink()

    def open(self, retry_errors: bool) -> None:
        with writing(self.path):
            if retry_errors and self.finished.failures and not self.earlier_rows:
                self.path.replace(self._earlier)
                self.earlier_rows, self.finished = self.finished.rows, Finished()
            self._stream = self.path.open("ab", buffering=0)
            if self.path.stat().st_size > self.finished.size:
                self._stream.truncate(self.finished.size)

    def finished_rows(self) -> Iterator[Row]:
        """Those of the input that have a record, here or from before a retry, or that may have."""
        is_updating = self.begun and self.begun is not self.manifest
        count = None if is_updating else max(self.finished.rows, self.earlier_rows)
        for row_id, entry in itertools.islice(self._dataset.entries(), count):
            yield self._dataset.row(row_id, entry)

    def earlier_successes(self) -> Generator[Answer | None, None, None]:
        """For each row from the first: its record from before a retry, unless that had failed."""
        if self.earlier_rows:
            with self._earlier.open("rb") as lines:
                for _, line in zip(range(self.earlier_rows), lines, strict=False):
                    yield None if json.loads(line)["error"] else Answer(line)

    def append(self, answer: Answer) -> None:
        assert self._stream is not None
        with writing(self.path):
            try:
                rest = memoryview(answer.line)
                while rest:
                    rest = rest[self._stream.write(rest) :]
            except BaseException:
                with contextlib.suppress(OSError):
                    self._stream.truncate(self.finished.size)
                raise
            self.finished.add(answer.line, answer.error)
            if time.monotonic() > self._synced_at + _SYNC_SECONDS:
                os.fsync(self._stream.fileno())
                self._synced_at = time.monotonic()

    def close(self) -> None:
        if self._stream is not None:
            with writing(self.path):
                with self._stream:
                    os.fsync(self._stream.fileno())
                if 0 < self.earlier_rows <= self.finished.rows:
                    self._earlier.unlink()

    def _scan(self, path: Path) -> Finished:
        finished, dataset = Finished(), self._dataset
        if not path.exists():
            return finished
        entries = dataset.entries()
        with path.open("rb") as lines:
            for line in lines:
                record, row = read_record(line), next(entries, None)
                if row is not None and record is None and _is_torn(line, lines):
                    break
                if record is None or row is None or not self._is_of_row(record, *row):
                    cause = f"of its row: {self.recount}" if self.recount else _AS_WRITTEN
                    raise refusal(
                        f"line {finished.rows + 1} of {path.name} is not the record {cause}. The "
                        "file is left as it is: to recompute from that line on, delete it and all "
                        "that follow"
                    )
                finished.add(line, record["error"])
        return finished

    def _is_of_row(self, record: Json, row_id: RowId, entry: Entry) -> bool:
        """Another release may have read the input as other characters, or as other rows."""
        stored_id = record.get("custom_id", record["id"])
        if self.recount:
            row = self._dataset.row(row_id, entry)
            return _ascii([stored_id, record.get("input", {})]) == _ascii([row_id, row.input])
        if stored_id == row_id or str(record.get("fingerprint")) not in self._undetected:
            return stored_id == row_id
        return bool(record["error"]) or _ascii(stored_id) == _ascii(row_id)


def as_begun(settings: JobSettings, output: Path, updates: bool) -> JobSettings:
    """With the seed and the encoding that the job's first run settled, if it has had one."""
    has_records = _files_with_records(output)
    if not (has_records or set_aside(output)) or (manifest := Manifest.read(output)) is None:
        return settings
    encoding = manifest.settings.detected_encoding if has_records and not updates else None
    return replace(settings, drawn_seed=manifest.settings.drawn_seed, detected_encoding=encoding)


def set_aside(output: Path) -> list[Path]:
    """The records from before an update that is not yet whole."""
    start = output.name + _SET_ASIDE
    return sorted(
        f for f in output.parent.glob(f"{glob.escape(start)}*") if f.name[len(start) :].isdigit()
    )


def _files_with_records(output: Path) -> list[Path]:
    return [
        file for file in (output, earlier_path(output)) if file.exists() and file.stat().st_size
    ]


def _ascii(value: object) -> bytes:
    """What two decodings of one text have in common."""
    return json.dumps(value, ensure_ascii=False).encode("ascii", "ignore")


@contextlib.contextmanager
def locked(output: Path) -> Iterator[None]:
    """The system frees the lock when its process dies, so a crash leaves nothing to clean up."""
    lock = filelock.FileLock(output.with_name(f".{output.name}.samebits-lock"), timeout=0)
    with writing(output):
        try:
            lock.acquire()
        except filelock.Timeout:
            raise refusal(f"another job is writing {output.name}", code="output_locked") from None
    try:
        yield
    finally:
        lock.release()


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        message = f"cannot write {path}: {error.strerror}"
        if error.errno in _FULL:
            raise CapacityError(f"{message}. Make room", code="disk_full") from None
        raise refusal(message) from None


def check_output_path(output: Path, source: Path | None) -> None:
    for path in (output, manifest_path(output), earlier_path(output), *set_aside(output)):
        if path.exists() and source and source.exists() and path.samefile(source):
            raise refusal(f"the output {path} is the input. Choose another output")
    if output.exists() and not output.is_file():
        raise refusal(f"the output {output} is not a file. A job reads its output to resume")
    if output.suffix.lower() in (".xls", ".ods", ".gz"):
        raise refusal(
            f"the output is JSON Lines or a table, so name it {output.stem}.jsonl, .csv, .xlsx "
            "or .parquet"
        )


def earlier_path(output: Path) -> Path:
    return output.with_name(f"{output.name}.before-retry")


def read_record(line: bytes) -> Json | None:
    """None unless the line is a whole record."""
    try:
        record = json.loads(line) if line.endswith(b"\n") else None
    except (ValueError, RecursionError):
        return None
    match record:
        case dict({"id": _, "error": None | {"code": str()}}) as whole:
            return whole
    return None


def read_records(path: Path) -> Iterator[Json]:
    """With lines of OpenAI's format in a job's own shape."""
    with path.open("rb") as lines:
        try:
            yield from map(as_record, filter(None, map(read_record, lines)))
        except ValueError:
            raise refusal(f"{path.name} has a line that no job wrote") from None


def _is_torn(line: bytes, following: BinaryIO) -> bool:
    """Whether this is the start of a last record. A power cut can leave zeros in its place."""
    start = line.rstrip(b"\0\r\n")
    return b'{"id": '.startswith(start[:7]) and not following.read(1)
