"""Parquet, a few rows at a time."""

import itertools
from collections.abc import Iterator
from pathlib import Path

from samebits.jobs.formats.entry import Entry, bad_input

_ROWS_AT_ONCE = 64  # a row may hold a photo


def read_parquet(path: Path) -> Iterator[Entry]:
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError:
        raise bad_input("Parquet needs an extra: pip install 'samebits[parquet]'") from None

    try:
        with pyarrow.parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as table:
            batches = table.iter_batches(_ROWS_AT_ONCE, use_threads=False)
            rows = itertools.chain.from_iterable(batch.to_pylist() for batch in batches)
            yield from itertools.starmap(Entry, enumerate(rows, 1))
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
        raise bad_input(f"cannot read {path.name} as Parquet: {error}") from None
