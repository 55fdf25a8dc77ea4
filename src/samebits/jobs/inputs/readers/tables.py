"""CSV and TSV. The header is found by the names in it, which also settles the separator."""

import csv
import itertools
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from samebits.jobs.inputs.entry import Entry, bad_input, column_key
from samebits.jobs.inputs.readers.text import BOM, UNDECODABLE, UNDECODABLE_ROW

HEADER_SEARCH_LINES = 50
_SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\x1f"  # a table of one column has none, so its commas are text
_OFTEN_UNQUOTED = "\t|"  # `cut` and databases write these separators, and quote nothing
_FENCE = "```"  # around a file that was pasted from Markdown
_MAX_CELL = 1 << 27  # room for an image as a data URL

Suits = Callable[[set[str]], bool]
"""Whether a row with these column keys has all that the job needs of a header."""


@dataclass(frozen=True)
class Header:
    line: int
    names: Sequence[str]  # trimmed, and empty for a column without one
    separator: str
    is_padded: bool  # a space follows each separator
    is_fenced: bool  # a line above opens a fence

    @property
    def width(self) -> int:
        return sum(map(bool, self.names))

    @property
    def keys(self) -> set[str]:
        return set(map(column_key, self.names))


def find_header(head: Sequence[str], suits: Suits) -> Header | None:
    """The first row whose names suit the job. Failing that, the row that looks most like one."""
    rows = [row for separator in _SEPARATORS for row in _rows(head, separator)]
    rows.sort(key=lambda row: (row.line, -len(row.names)))
    shapes = Counter((row.separator, row.width) for row in rows if row.width > 1)

    def rows_like(header: Header) -> int:
        return shapes[header.separator, header.width]

    suited = [row for row in rows if suits(row.keys)]
    if not suited:
        return max(rows, key=rows_like, default=None)
    first = suited[0]
    if first.width == 1:  # perhaps only a title, such as "Prompt", above a wider header
        below = min((row.line for row in rows if row.line > first.line), default=0)
        return next((row for row in suited if row.line == below and rows_like(row) > 1), first)
    return first


def check_header(header: Header, head: Sequence[str], suits: Suits, file_name: str) -> None:
    if suits(header.keys) and (rival := _rival(header, head, suits)):
        raise bad_input(
            f"either line {rival.line} or line {header.line} could be the header of {file_name}. "
            f"If line {rival.line} is, name its column with --prompt-column, and put cells that "
            f"hold {header.separator!r} in quotes. If not, delete the lines above the header"
        )
    check_names(header.names, header.line, file_name)


def check_names(names: Sequence[str], line: int, file_name: str) -> None:
    seen: dict[str, str] = {}
    for name in filter(None, names):
        if column_key(name) in seen:
            raise bad_input(
                f"the header of {file_name} (line {line}) names one column twice, as "
                f"{seen[column_key(name)]!r} and {name!r}. Rename one"
            )
        seen[column_key(name)] = name


def read_table(lines: Iterable[str], header: Header) -> Iterator[Entry]:
    names = header.names
    separator = header.separator if len(names) > 1 else _NO_SEPARATOR
    from_header = itertools.islice(lines, header.line - 1, None)
    records = _records(from_header, separator, header.is_padded, header.line, len(names))
    for line, cells in itertools.islice(records, 1, None):
        if isinstance(cells, str):
            yield Entry(line, problem=cells)
            continue
        trimmed = [cell.strip() for cell in cells]
        if not any(trimmed) or (header.width > 1 and trimmed == names):  # files that were joined
            continue
        if header.is_fenced and trimmed == [_FENCE]:
            continue
        if any(map(UNDECODABLE.search, cells)):
            yield Entry(line, problem=UNDECODABLE_ROW, legible={names[0]: cells[0]})
        elif any(trimmed[_last_named(names) :]):
            problem = (
                f"the row has more cells than the header's {_last_named(names)}. "
                f"A cell that holds {separator!r} must be in quotes"
            )
            yield Entry(line, problem=problem, legible={names[0]: cells[0]})
        else:
            yield Entry(line, named_cells(names, cells))


def named_cells(names: Sequence[str], cells: Sequence[str]) -> dict[str, str]:
    """A column without a name counts only where it is filled."""
    pairs = enumerate(itertools.zip_longest(names, cells, fillvalue=""), 1)
    return {n or f"column {i}": c for i, (n, c) in pairs if n or c.strip()}


def _last_named(names: Sequence[str]) -> int:
    return next(place for place in range(len(names), 0, -1) if names[place - 1])


def _rows(head: Sequence[str], separator: str) -> Iterator[Header]:
    """Each row that is not blank, as the header that it would be."""
    for line, cells in _records(head, separator, is_padded=False):
        if isinstance(cells, list) and any(cell.strip() for cell in cells):
            if is_padded := len(cells) > 1 and all(cell.startswith(" ") for cell in cells[1:]):
                # A quote counts as one only once the space before it is known to be padding.
                _, again = next(_records(head[line - 1 :], separator, is_padded))
                cells = again if isinstance(again, list) else cells
            is_fenced = any(above.startswith(_FENCE) for above in head[: line - 1])
            yield Header(line, [cell.strip() for cell in cells], separator, is_padded, is_fenced)


def _rival(header: Header, head: Sequence[str], suits: Suits) -> Header | None:
    """A row above that is no clear title, where one cell that says "prompt" could be mere data."""
    rows = _rows(head[: header.line - 1], header.separator)
    above = [row for row in rows if not row.names[0].startswith(("#", "//", _FENCE, "sep="))]
    keys = header.keys
    if not above or sum(key == "id" or not suits(keys - {key}) for key in keys) > 1:
        return None
    is_set_apart = not head[header.line - 2].strip(f'{header.separator}" \t\n')
    if suits(above[-1].keys):  # either a title, or the header of one column of sentences
        return None if is_set_apart and not header.is_padded else above[-1]
    alike = [r for r in above if r.width >= header.width and r.is_padded == header.is_padded]
    is_title = is_set_apart or (len(above) == 1 and above[0].width == 1)
    return alike[0] if alike and not is_title else None


def _records(
    lines: Iterable[str], separator: str, is_padded: bool, first_line: int = 1, width: int = 0
) -> Iterator[tuple[int, list[str] | str]]:
    """Each record's line, and its cells or its fault. `width` is the header's, if it is known.

    A stray quote spoils its own line, not all that follow.
    """
    csv.field_size_limit(max(csv.field_size_limit(), _MAX_CELL))
    rest, line = iter(lines), first_line
    again: deque[str] = deque()
    taken: list[str] = []
    is_unquoted = False  # a line has shown that the file's quotes are only text

    def feed() -> Iterator[str]:
        while (text := again.popleft() if again else next(rest, None)) is not None:
            taken.append(text if taken else text.lstrip(BOM))
            yield taken[-1]

    while True:
        reader = csv.reader(feed(), delimiter=separator, skipinitialspace=is_padded, strict=True)
        cells: list[str] | str | None
        try:
            if (cells := next(reader, None)) is None:
                return
        except csv.Error:
            cells = _with_spaces_after_quote(taken, separator, is_padded)
        if cells and _could_be_rows(taken, separator, width):
            cells = None if is_unquoted else _quote_joins_rows(line, len(taken))
        if cells is None:
            again.extendleft(reversed(taken[1:]))
            del taken[1:]
            cells = taken[0].rstrip("\n").split(separator)
            # Quotes that pair up inside their cell, as in `"Hi," she said`, are part of the text.
            if not any(cell.count('"') % 2 for cell in cells):
                is_unquoted = separator in _OFTEN_UNQUOTED
            elif not (is_unquoted and len(cells) == width):
                cells = "a cell opens a quote and does not close it"
        yield line, cells
        line += len(taken)
        taken.clear()


def _could_be_rows(lines: Sequence[str], separator: str, width: int) -> bool:
    """Whether each line of one record would be a whole row, if its quotes were only text."""
    return (
        len(lines) > 1
        and separator in _OFTEN_UNQUOTED
        and all(line.count(separator) == width - 1 and line[0] != separator for line in lines)
    )


def _quote_joins_rows(line: int, count: int) -> str:
    return (
        f'the quote (") that opens a cell on line {line} closes on line {line + count - 1}, but '
        f"these could also be {count} rows. Put such cells in quotes and double their own, or "
        "save the file as CSV or JSON Lines"
    )


def _with_spaces_after_quote(lines: list[str], separator: str, is_padded: bool) -> list[str] | None:
    """The cells of a record whose only fault is space at the end of its last line."""
    trimmed = [*lines[:-1], lines[-1].rstrip(" \n")]
    try:
        return next(
            csv.reader(trimmed, delimiter=separator, skipinitialspace=is_padded, strict=True)
        )
    except csv.Error:
        return None
