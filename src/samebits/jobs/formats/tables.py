"""CSV and TSV. The header is found by the names in it, which also settles the separator."""

import contextlib
import csv
import itertools
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from samebits.jobs.formats.entry import Entry, bad_input, column_key
from samebits.jobs.formats.text import BOM, FENCE, UNDECODABLE, UNDECODABLE_ROW

HEADER_SEARCH_LINES = 50
_SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\x1f"  # a table of one column has none, so its commas are text
_MAX_CELL = 1 << 27  # room for an image as a data URL


@dataclass(frozen=True)
class Header:
    line: int
    names: Sequence[str]  # trimmed, and empty for a column without one
    separator: str
    is_padded: bool  # a space follows each separator

    @property
    def width(self) -> int:
        return sum(map(bool, self.names))


def find_header(head: Sequence[str], suits: Callable[[set[str]], bool]) -> Header | None:
    """The first row whose names suit the job. Failing that, the row that looks most like one."""
    csv.field_size_limit(max(csv.field_size_limit(), _MAX_CELL))
    candidates = [
        Header(line, [c.strip() for c in cells], separator, _is_padded(cells))
        for separator in _SEPARATORS
        for line, cells in _records(head, separator, is_padded=False)
        if cells and any(cell.strip() for cell in cells)
    ]
    candidates = [_without_padding(header, head) for header in candidates]
    candidates.sort(key=lambda header: (header.line, -len(header.names)))
    shapes = Counter((header.separator, header.width) for header in candidates if header.width > 1)

    def rows_like(header: Header) -> int:
        return shapes[header.separator, header.width]

    suited = [header for header in candidates if suits(set(map(column_key, header.names)))]
    if not suited:
        return max(candidates, key=rows_like, default=None)
    first = suited[0]
    if first.width == 1:  # perhaps only a title, such as "Prompt", above a wider header
        below = min((header.line for header in candidates if header.line > first.line), default=0)
        return next((h for h in suited if h.line == below and rows_like(h) > 1), first)
    return first


def check_header(header: Header, file_name: str) -> None:
    seen: dict[str, str] = {}
    for name in filter(None, header.names):
        if column_key(name) in seen:
            raise bad_input(
                f"the header of {file_name} (line {header.line}) names one column twice, as "
                f"{seen[column_key(name)]!r} and {name!r}. Rename one"
            )
        seen[column_key(name)] = name


def read_table(lines: Iterable[str], header: Header) -> Iterator[Entry]:
    names = header.names
    separator = header.separator if len(names) > 1 else _NO_SEPARATOR
    from_header = itertools.islice(lines, header.line - 1, None)
    records = _records(from_header, separator, header.is_padded, header.line)
    for line, cells in itertools.islice(records, 1, None):
        if cells is None:
            yield Entry(line, problem="a cell opens a quote and does not close it")
            continue
        trimmed = [cell.strip() for cell in cells]
        if not any(trimmed) or (header.width > 1 and trimmed == names):  # files that were joined
            continue
        if len(cells) == 1 and FENCE.fullmatch(trimmed[0]):
            continue
        if any(UNDECODABLE in cell for cell in cells):
            yield Entry(line, problem=UNDECODABLE_ROW, legible={names[0]: cells[0]})
        elif any(trimmed[_last_named(names) :]):
            problem = (
                f"the row has more cells than the header's {_last_named(names)}. "
                f"A cell that holds {separator!r} must be in quotes"
            )
            yield Entry(line, problem=problem, legible={names[0]: cells[0]})
        else:
            pairs = enumerate(itertools.zip_longest(names, cells, fillvalue=""), 1)
            yield Entry(line, {n or f"column {i}": c for i, (n, c) in pairs if n or c.strip()})


def _last_named(names: Sequence[str]) -> int:
    return next(place for place in range(len(names), 0, -1) if names[place - 1])


def _is_padded(cells: Sequence[str]) -> bool:
    return len(cells) > 1 and all(cell.startswith(" ") for cell in cells[1:])


def _without_padding(header: Header, head: Sequence[str]) -> Header:
    """A quote counts as one only once the space before it is known to be padding."""
    if not header.is_padded:
        return header
    _, cells = next(_records(head[header.line - 1 :], header.separator, is_padded=True))
    names = [cell.strip() for cell in cells] if cells else header.names
    return Header(header.line, names, header.separator, is_padded=True)


def _records(
    lines: Iterable[str], separator: str, is_padded: bool, first_line: int = 1
) -> Iterator[tuple[int, list[str] | None]]:
    """Each record's line and cells. A stray quote spoils its own line, not all that follow."""
    rest, line = iter(lines), first_line
    again: deque[str] = deque()
    taken: list[str] = []

    def feed() -> Iterator[str]:
        while (text := again.popleft() if again else next(rest, None)) is not None:
            taken.append(text if taken else text.lstrip(BOM))
            yield taken[-1]

    while True:
        reader = csv.reader(feed(), delimiter=separator, skipinitialspace=is_padded, strict=True)
        with contextlib.suppress(csv.Error):
            for cells in reader:
                yield line, cells
                line += len(taken)
                taken.clear()
            return
        spread = _with_spaces_after_quote(taken, separator, is_padded)
        if spread is None:
            again.extendleft(reversed(taken[1:]))
            del taken[1:]
        yield line, spread or _as_typed(taken[0], separator)
        line += len(taken)
        taken.clear()


def _with_spaces_after_quote(lines: list[str], separator: str, is_padded: bool) -> list[str] | None:
    """The cells of a record whose only fault is space at the end of its last line."""
    trimmed = [*lines[:-1], lines[-1].rstrip(" \n")]
    try:
        return next(
            csv.reader(trimmed, delimiter=separator, skipinitialspace=is_padded, strict=True)
        )
    except csv.Error:
        return None


def _as_typed(line: str, separator: str) -> list[str] | None:
    """Quotes that pair up inside their cell, as in `"Hi," she said`, are part of the text."""
    cells = line.rstrip("\n").split(separator)
    return None if any(cell.count('"') % 2 for cell in cells) else cells
