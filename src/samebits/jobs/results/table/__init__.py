"""A job's results as a table: CSV, a workbook or Parquet.

A table's columns are known only once every row is, and Parquet cannot be appended to. So the job
keeps its records in OUT.jsonl, like any other, and each run ends by making the table from them.
"""

import csv
import hashlib
import importlib.util
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from samebits.errors import InvalidRequestError
from samebits.jobs.inputs.entry import column_key
from samebits.jobs.inputs.readers import InputFile
from samebits.jobs.results.manifest import Manifest, drafted, refusal
from samebits.jobs.results.output import read_records
from samebits.jobs.results.table import workbook
from samebits.jobs.results.table.cells import EXCEL_CELL, as_read, as_text, csv_cell, unguarded
from samebits.jobs.results.table.columns import Columns
from samebits.util.progress import counted
from samebits.util.validation import brief

_SEPARATORS = {
    ".csv": ",",
    ".tsv": "\t",
    ".tab": "\t",
    ".parquet": None,
    ".pq": None,
    ".xlsx": None,
}


@dataclass(frozen=True)
class Table:
    path: Path
    separator: str | None  # None for Parquet and a workbook
    is_workbook: bool

    @classmethod
    def named(cls, output: Path) -> Self | None:
        """None for JSON Lines."""
        if (suffix := output.suffix.lower()) not in _SEPARATORS:
            return None
        if suffix in (".parquet", ".pq") and not importlib.util.find_spec("pyarrow"):
            raise refusal("Parquet needs an extra: pip install '.[parquet]'")
        return cls(output.resolve(), _SEPARATORS[suffix], suffix == ".xlsx")

    def check_holds(self, rows: int) -> None:
        if self.is_workbook:
            workbook.check_holds(rows)

    @property
    def records(self) -> Path:
        return self.path.with_name(f"{self.path.name}.jsonl")

    def check_replaceable(self, manifest: Manifest) -> None:
        if not self._is_foreign(manifest):
            return
        if manifest.table_sha256:
            raise refusal(
                f"{self.path.name} has been changed since the job wrote it. It is left as it is: "
                f"move it away, and the next run makes a new one from {self.records.name}"
            )
        raise self.without_records()

    def without_records(self) -> InvalidRequestError:
        records = self.records.name
        return refusal(
            f"{self.path.name} has no {records} to show that a job wrote it, and is left as it is. "
            f"Choose another output. If it holds a job's JSON Lines, rename it to {records}, and "
            f"its manifest to {records}.manifest.json"
        )

    def write(self, manifest: Manifest, note: Callable[[str], None]) -> None:
        columns = _columns(self.records, manifest)
        with drafted(self.path) as draft:
            if self.is_workbook:
                if long := workbook.write_workbook(draft, columns.names, self._rows(columns)):
                    note(
                        f"{self.path.name} has {counted(long, 'cell')} cut to Excel's "
                        f"{EXCEL_CELL:,} characters. {self.records.name} has the whole text"
                    )
            elif self.separator is None:
                from samebits.jobs.results.table.parquet import write_parquet

                write_parquet(draft, columns, self._rows(columns))
            elif long := _write_csv(draft, self.separator, columns, self._rows(columns)):
                note(
                    f"{self.path.name} has {counted(long, 'cell')} of over {EXCEL_CELL:,} "
                    "characters, which Excel cannot open whole"
                )
            self.check_replaceable(manifest)  # the run may have taken hours
            # In this order, a kill leaves either no table or the one that the manifest knows.
            self.path.unlink(missing_ok=True)
            manifest.table_sha256 = _sha256(draft)
            manifest.write(self.records)
        note(f"wrote {self.path.name}. Keep {self.records.name} to resume or replay the job")

    def edits(self, manifest: Manifest) -> Iterator[tuple[int, str]]:
        """The line and first changed cell of each row that is not what the records give."""
        if not self._is_foreign(manifest):
            return
        columns, line = _columns(self.records, manifest), 1
        file = InputFile(self.path, None, lambda keys: "id" in keys)
        restore = unguarded if self.separator else str
        for entry, row in itertools.zip_longest(file.entries(), self._rows(columns)):
            if entry is None or row is None:
                more = "fewer" if entry is None else "more"
                yield line + 1, f"it has {more} rows than {self.records.name}"
                return
            line = entry.line
            cells = {column_key(restore(name)): value for name, value in entry.fields.items()}
            for name, value in zip(columns.names, row, strict=True):
                cell = cells.get(column_key(as_read(name)))
                if not self._holds(cell, value, name):
                    yield line, f"{name} was {brief(value)} and is {brief(cell)}"
                    break

    def _holds(self, cell: object, value: object, name: str) -> bool:
        if self.is_workbook:
            return cell == workbook.as_read_back(value)
        if self.separator:
            return cell == as_read(csv_cell(value, name))
        return cell == value or cell == as_text(value)

    def _is_foreign(self, manifest: Manifest) -> bool:
        is_there = self.path.exists() and self.path.stat().st_size > 0
        return is_there and _sha256(self.path) != manifest.table_sha256

    def _rows(self, columns: Columns) -> Iterator[list[Any]]:
        return _rows(self.records, columns)


def records_of(output: Path) -> Path:
    """The JSON Lines of a job's output, which must exist."""
    table = Table.named(output := output.expanduser())
    if not (records := table.records if table else output.resolve()).is_file():
        raise refusal(f"cannot read {records}, which would hold a job's records")
    return records


def data_frame(records: Path) -> Any:
    import pandas

    columns = _columns(records, Manifest.read(records))
    return pandas.DataFrame(_rows(records, columns), columns=columns.names)


def _columns(records: Path, manifest: Manifest | None) -> Columns:
    match manifest and manifest.settings.sampling_params:
        case {"structured_outputs": {"json": {"properties": dict(fields)}}}:
            return Columns(read_records(records), fields)
    return Columns(read_records(records))


def _rows(records: Path, columns: Columns) -> Iterator[list[Any]]:
    return itertools.chain.from_iterable(map(columns.rows, read_records(records)))


def _write_csv(path: Path, separator: str, columns: Columns, rows: Iterator[list[Any]]) -> int:
    """How many cells are too long for Excel, which also needs the BOM to take the file as UTF-8."""
    long = 0
    with path.open("w", encoding="utf-8-sig", newline="") as stream:
        writer = csv.writer(stream, delimiter=separator)
        writer.writerow(map(csv_cell, columns.names))
        for row in rows:
            writer.writerow(cells := list(map(csv_cell, row, columns.names)))
            long += sum(len(cell) > EXCEL_CELL for cell in cells)
    return long


def _sha256(path: Path) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()
