"""Input files of every format, as one stream of entries."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from samebits.jobs.formats import tables
from samebits.jobs.formats.entry import Entry, bad_input, column_key
from samebits.jobs.formats.json_rows import read_json
from samebits.jobs.formats.parquet import read_parquet
from samebits.jobs.formats.text import (
    BOM,
    UNDECODABLE,
    UNDECODABLE_ROW,
    check_encoding,
    detect_encoding,
    open_text,
)

_FORMAT_OF_SUFFIX = {
    ".jsonl": "JSON",
    ".ndjson": "JSON",
    ".json": "JSON",
    ".csv": "table",
    ".tsv": "table",
    ".tab": "table",
    ".parquet": "Parquet",
    ".pq": "Parquet",
}
_UNREAD_FORMATS = {
    b"PK\x03\x04": "an Excel workbook or a zip archive. Save the table as CSV, or unpack it",
    b"\xd0\xcf\x11\xe0": "an Excel workbook. Save the table as CSV",
    b"\x1f\x8b": "compressed with gzip. Unpack it first",
    b"\x28\xb5\x2f\xfd": "compressed with zstd. Unpack it first",
    b"\xfd7zXZ": "compressed with xz. Unpack it first",
    b"\x89PNG": "an image. List images in a table, beside their prompts",
    b"\xff\xd8\xff": "an image. List images in a table, beside their prompts",
}


class InputFile:
    """Can be read any number of times. `suits` tells a table's header from a title above it."""

    def __init__(self, path: Path, encoding: str | None, suits: Callable[[set[str]], bool]) -> None:
        self.path = path
        with path.open("rb") as stream:
            magic = stream.read(8)
        for start, advice in _UNREAD_FORMATS.items():
            if magic.startswith(start):
                raise bad_input(f"{path.name} is {advice}")
        self._header: tables.Header | None = None
        self._format = _FORMAT_OF_SUFFIX.get(path.suffix.lower(), "text")
        if magic.startswith(b"PAR1\x15") or self._format == "Parquet":
            self._format, self._encoding = "Parquet", ""
            return
        self._encoding = check_encoding(encoding) if encoding else detect_encoding(path)
        if self._format != "JSON":
            self._inspect(suits)

    def describe(self) -> str:
        """What was decided about the file, for the user to check."""
        facts = [self._format]
        if header := self._header:
            facts[0] += f" separated by {header.separator!r}" if len(header.names) > 1 else ""
            facts += [f"header on line {header.line}"] if header.line > 1 else []
        facts += [self._encoding] if self._encoding not in ("", "utf-8") else []
        return ", ".join(facts)

    def entries(self) -> Iterator[Entry]:
        if self._format == "Parquet":
            yield from read_parquet(self.path)
            return
        with open_text(self.path, self._encoding) as stream:
            if self._format == "JSON":
                yield from read_json(stream, self.path.name)
            elif self._header:
                yield from tables.read_table(stream, self._header)
            elif self._format == "text":
                yield from _read_prompts(stream)

    def _inspect(self, suits: Callable[[set[str]], bool]) -> None:
        with open_text(self.path, self._encoding) as stream:
            head = list(itertools.islice(stream, tables.HEADER_SEARCH_LINES))
        header = tables.find_header(head, suits)
        if self._format == "text":
            first = next((line.strip() for line in head if line.strip()), "")
            if first.startswith(('{"', "[{")) and first.endswith(("}", "]")):
                self._format = "JSON"
            elif header and header.width > 1 and header.separator == "\t":
                # Excel saves a table under .txt, with tabs.
                self._format = "table" if suits(set(map(column_key, header.names))) else "text"
        if self._format == "table" and header:
            tables.check_header(header, self.path.name)
            self._header = header


def _read_prompts(lines: Iterable[str]) -> Iterator[Entry]:
    for number, line in enumerate(lines, 1):
        if UNDECODABLE in line:
            yield Entry(number, problem=UNDECODABLE_ROW)
        elif prompt := line.lstrip(BOM).rstrip():
            yield Entry(number, {"prompt": prompt})
