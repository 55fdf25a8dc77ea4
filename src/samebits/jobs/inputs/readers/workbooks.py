"""Excel's and OpenDocument's workbooks. Cells become text, as in a table that is saved as CSV."""

import datetime
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import python_calamine as calamine

from samebits.jobs.inputs.entry import Entry, bad_input, column_key
from samebits.jobs.inputs.readers.tables import HEADER_SEARCH_LINES, Suits, check_names, named_cells


@dataclass(frozen=True)
class Sheet:
    name: str
    rows: Sequence[Sequence[str]]
    header_line: int  # from 1, as the spreadsheet numbers its rows
    is_suited: bool

    def entries(self) -> Iterator[Entry]:
        names = [cell.strip() for cell in self.rows[self.header_line - 1]]
        for line, cells in enumerate(self.rows[self.header_line :], self.header_line + 1):
            trimmed = [cell.strip() for cell in cells]
            if any(trimmed) and (trimmed != names or sum(map(bool, names)) == 1):
                yield Entry(line, named_cells(names, cells))


def read_sheet(path: Path, wanted: str | None, suits: Suits) -> Sheet:
    """The one that is named, or else the only visible one that has the job's columns."""
    try:
        with path.open("rb") as stream:  # a path would be read by its suffix
            book = calamine.CalamineWorkbook.from_filelike(stream)
        names = [
            each.name
            for each in book.sheets_metadata
            if (column_key(each.name) == column_key(wanted) if wanted else _is_shown(each))
        ]
        opened = (book.get_sheet_by_name(name, load_merged_cells=False) for name in names)
        grids = [each.to_python(skip_empty_area=False) for each in opened]
    except calamine.CalamineError as error:
        raise bad_input(
            f"{path.name} is no workbook that can be read ({error}). If it is an archive, unpack it"
        ) from None
    if wanted and not names:
        raise bad_input(f"{path.name} has no sheet {wanted!r}, only {book.sheet_names}")
    sheets = [
        _with_header(name, [list(map(cell_text, row)) for row in grid], suits)
        for name, grid in zip(names, grids, strict=True)
        if grid
    ]
    if not sheets:
        raise bad_input(f"{path.name} has no rows")
    sheet, *others = [each for each in sheets if each.is_suited] or sheets[:1]
    if others:
        listed = ", ".join(repr(each.name) for each in (sheet, *others))
        raise bad_input(f"the sheets {listed} of {path.name} all fit. Name one with --sheet")
    check_names(
        [cell.strip() for cell in sheet.rows[sheet.header_line - 1]], sheet.header_line, path.name
    )
    return sheet


def cell_text(value: object) -> str:
    match value:
        case bool():
            return str(value).upper()
        case float() if value.is_integer() and abs(value) < 1e16:
            return str(int(value))
        case float():
            return f"{value:.15g}"  # a spreadsheet shows no more
        case datetime.date() | datetime.time():
            return value.isoformat()
    return str(value).replace("\r\n", "\n").replace("\r", "\n")


def _is_shown(sheet: calamine.SheetMetadata) -> bool:
    is_visible = sheet.visible == calamine.SheetVisibleEnum.Visible
    return is_visible and sheet.typ == calamine.SheetTypeEnum.WorkSheet


def _with_header(name: str, rows: list[list[str]], suits: Suits) -> Sheet:
    """The first row whose names suit the job, unless that is a lone title above a wider one."""
    keys = [{column_key(cell) for cell in row} - {""} for row in rows[:HEADER_SEARCH_LINES]]
    filled = [place for place, own in enumerate(keys) if own]
    suited = [place for place in filled if suits(keys[place])]
    place = suited[0] if suited else max(filled, key=lambda at: len(keys[at]), default=0)
    below = next((at for at in filled if at > place), None)
    if len(keys[place]) == 1 and below in suited and len(keys[below]) > 1:
        place = below
    return Sheet(name, rows, place + 1, bool(suited))
