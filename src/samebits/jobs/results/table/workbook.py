"""A table as an Excel workbook, whose bytes depend on its cells alone. No cell is a formula."""

import contextlib
import datetime
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

from samebits.jobs.results.manifest import refusal
from samebits.jobs.results.table.cells import EXCEL_CELL, SPREADSHEET_DIGITS, as_text

_MOST_ROWS = 2**20 - 1  # below the header
_CREATED = datetime.datetime(2000, 1, 1)


def check_holds(rows: int) -> None:
    if rows > _MOST_ROWS:
        raise refusal(f"a workbook holds {_MOST_ROWS:,} rows. Name the output .csv or .parquet")


def write_workbook(path: Path, names: Sequence[str], rows: Iterable[Sequence[Any]]) -> int:
    """Returns how many cells had to be cut."""
    cut = 0
    with _new_workbook(path) as book:
        sheet = book.add_worksheet("results")
        sheet.freeze_panes(1, 1)
        sheet.set_column(0, len(names) - 1, 18)
        for number, row in enumerate(chain([names], rows)):
            check_holds(number)
            for column, value in enumerate(row):
                cell = _cell(value)
                if not isinstance(cell, str):
                    sheet.write(number, column, cell)
                    continue
                cut += cell != as_text(value)
                if cell.startswith("<r>"):  # the library would take it for its own XML
                    sheet.write_rich_string(number, column, cell[:1], cell[1:2], cell[2:])
                elif cell:
                    sheet.write_string(number, column, cell)
    return cut


@contextlib.contextmanager
def _new_workbook(path: Path) -> Iterator[Any]:
    import xlsxwriter

    try:
        with xlsxwriter.Workbook(path, {"constant_memory": True, "use_zip64": True}) as book:
            book.set_properties({"created": _CREATED})
            yield book
    except xlsxwriter.exceptions.FileCreateError as error:
        raise error.args[0] from None  # the system's own, such as a full disk


def as_read_back(value: object) -> str:
    from samebits.jobs.inputs.readers.workbooks import cell_text

    cell = _cell(value)
    return (
        ""
        if cell is None
        else cell_text(float(f"{cell:.16g}") if isinstance(cell, float) else cell)
    )


def _cell(value: object) -> str | float | None:
    is_short = isinstance(value, int) and abs(value) < 10**SPREADSHEET_DIGITS
    if value is None or (isinstance(value, int | float) and (is_short or isinstance(value, float))):
        return value
    units = as_text(value).encode("utf-16-le")  # which Excel counts
    return units[: 2 * EXCEL_CELL].decode("utf-16-le", "ignore")
