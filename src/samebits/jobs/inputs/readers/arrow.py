"""Arrow's columns, from Parquet, a DataFrame or Ray, as the rows that they were made of.

A column has one type. So a struct has the keys of all its neighbours, as nulls, and an integer
beside a fraction is a float. The first is undone here. The second cannot be, so it is refused in
the JSON that a prompt or a grammar spells out.
"""

import datetime
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.parquet

from samebits.jobs.inputs.entry import Entry, LostCell, bad_input, column_key

ROWS_AT_ONCE = 64  # a row may hold a photo
_SPELLED_OUT = {"tools", "arguments", "structured_outputs", "response_format"}


def read_parquet(path: Path) -> Iterator[Entry]:
    try:
        with pyarrow.parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as table:
            yield from read_batches(table.iter_batches(ROWS_AT_ONCE, use_threads=False))
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
        raise bad_input(f"cannot read {path.name} as Parquet: {error}") from None


def as_table(frame: Any) -> Any:
    """Of a DataFrame. The index of pandas counts as a column only if it has a name."""
    try:
        if hasattr(frame, "iloc"):
            return pyarrow.Table.from_pandas(frame, preserve_index=any(frame.index.names))
        return pyarrow.table(frame)
    except (pyarrow.ArrowException, ValueError, OverflowError) as error:
        advice = 'Give each column one type, or pass its rows, as to_dict("records") gives them'
        raise bad_input(f"cannot read the DataFrame: {error}. {advice}") from None


def read_batches(batches: Iterable[Any]) -> Iterator[Entry]:
    line = 1
    for batch in batches:
        yield from read_batch(batch, line)
        line += len(batch)


def read_batch(batch: Any, first_line: int = 1) -> list[Entry]:
    """Of an Arrow table or record batch."""
    rows: list[tuple[dict[str, Any], dict[str, Any]]] = [({}, {}) for _ in range(len(batch))]
    for name, column in zip(batch.schema.names, batch.columns, strict=True):
        is_nested = pyarrow.types.is_nested(column.type)
        for (fields, stored), cell in zip(rows, column, strict=True):
            fields[name] = stored[name] = to_python(cell, as_stored=True)
            if is_nested:
                fields[name] = unless_altered(name, to_python(cell))
    return [Entry(line, row[0], stored=row[1]) for line, row in enumerate(rows, first_line)]


def to_python(cell: Any, as_stored: bool = False) -> Any:
    """`as_stored` leaves a struct its nulls, and a map its list of pairs."""
    if not cell.is_valid:
        return None
    match cell:
        case pyarrow.StructScalar():
            # A key whose type is null is no padding for a neighbour's value: it was written so.
            return {
                key: to_python(item, as_stored)
                for key, item in cell.items()
                if as_stored or item.is_valid or pyarrow.types.is_null(item.type)
            }
        case pyarrow.MapScalar():
            pairs = [(to_python(pair[0]), to_python(pair[1], as_stored)) for pair in cell.values]
            return pairs if as_stored else {str(key): item for key, item in pairs}
        case pyarrow.ListScalar():
            return [to_python(item, as_stored) for item in cell.values]
    return _from_nanoseconds(cell) if getattr(cell.type, "unit", "") == "ns" else cell.as_py()


def unless_altered(column: str, value: Any) -> Any:
    if cause := _doubt(value, column_key(column)):
        return LostCell(f"{column} {cause}. Store the column as JSON text")
    return value


def _doubt(value: Any, within: str) -> str | None:
    if isinstance(value, dict):
        if within == "arguments" and None in value.values():
            return "has a null argument, which a typed column cannot tell from another row's"
        found = (_doubt(v, within if within in _SPELLED_OUT else k) for k, v in value.items())
    elif isinstance(value, list):
        found = (_doubt(item, within) for item in value)
    elif within in _SPELLED_OUT and isinstance(value, float) and value.is_integer():
        return f"has {value} in its {within}, which a typed column cannot tell from {value:.0f}"
    else:
        return None
    return next(filter(None, found), None)


def _from_nanoseconds(cell: Any) -> str:
    """The text that pandas gives. Without pandas, Arrow has no Python type for these."""
    micros, nanos = divmod(cell.value, 1000)
    if pyarrow.types.is_duration(cell.type):
        span = datetime.timedelta(microseconds=micros)
        hours, minutes, seconds = span.seconds // 3600, span.seconds // 60 % 60, span.seconds % 60
        seconds_text = f"{seconds}.{span.microseconds:06}{nanos:03}".rstrip("0").rstrip(".")
        return f"P{span.days}DT{hours}H{minutes}M{seconds_text}S"
    if pyarrow.types.is_time(cell.type):
        return str(pyarrow.scalar(micros, pyarrow.time64("us")).as_py())
    moment = pyarrow.scalar(micros, pyarrow.timestamp("us", cell.type.tz)).as_py()
    text: str = moment.isoformat(timespec="microseconds" if nanos else "auto")
    return f"{text[:26]}{nanos:03}{text[26:]}" if nanos else text
