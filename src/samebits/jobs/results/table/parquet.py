"""A table as Parquet. A column has the one type that holds all its values exactly, or is text."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.parquet

from samebits.jobs.results.table.cells import as_text
from samebits.jobs.results.table.columns import Columns

_GROUP_BYTES = 8 << 20  # about what is held in memory at once
_TYPES = (
    ({"bool"}, pyarrow.bool_()),
    ({"count", "negative", "wide", "wide negative"}, pyarrow.int64()),
    ({"count", "wide", "unsigned"}, pyarrow.uint64()),
    ({"count", "negative", "float"}, pyarrow.float64()),
    ({"vector"}, pyarrow.list_(pyarrow.float32())),
)


def write_parquet(path: Path, columns: Columns, rows: Iterable[list[Any]]) -> None:
    types = [
        next((type_ for held, type_ in _TYPES if kinds and kinds <= held), pyarrow.string())
        for kinds in columns.kinds
    ]
    is_text = list(map(pyarrow.types.is_string, types))
    schema = pyarrow.schema(zip(map(as_text, columns.names), types, strict=True))
    with path.open("wb") as stream, pyarrow.parquet.ParquetWriter(stream, schema) as writer:

        def flush() -> None:
            arrays = map(pyarrow.array, zip(*group, strict=True), types)
            writer.write_table(pyarrow.table(list(arrays), schema=schema))

        group: list[list[Any]] = []
        size = 0
        for row in rows:
            if size > _GROUP_BYTES:
                flush()
                group, size = [], 0
            pairs = zip(row, is_text, strict=True)
            group.append([as_text(v) if text and v is not None else v for v, text in pairs])
            size += sum(map(_size, group[-1]))
        flush()


def _size(cell: object) -> int:
    return 32 + (
        len(cell) if isinstance(cell, str) else 32 * len(cell) if isinstance(cell, list) else 0
    )
