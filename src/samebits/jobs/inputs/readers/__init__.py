"""Input files of every format, as one stream of entries."""

import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path

from samebits.jobs.inputs.entry import Entry, bad_input
from samebits.jobs.inputs.readers import tables, text
from samebits.jobs.inputs.readers.json_rows import read_json

_FORMAT_OF_SUFFIX = {
    **dict.fromkeys([".jsonl", ".ndjson", ".json"], "JSON"),
    **dict.fromkeys([".csv", ".tsv", ".tab"], "table"),
    **dict.fromkeys([".parquet", ".pq"], "Parquet"),
}
_WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_ARCHIVES = (b"\x1f\x8b", b"\x28\xb5\x2f\xfd", b"\xfd7zXZ")
_IMAGES = (b"\x89PNG", b"\xff\xd8\xff")


class InputFile:
    """Can be read any number of times. `suits` tells a table's header from a title above it."""

    def __init__(
        self, path: Path, encoding: str | None, suits: tables.Suits, sheet: str | None = None
    ) -> None:
        self.path = path
        with path.open("rb") as stream:
            head = stream.read(4096)
        if head.startswith(_ARCHIVES + _IMAGES):
            raise bad_input(
                f"{path.name} is an archive or an image. Unpack the archive, or name the "
                "image's folder"
            )
        self._header: tables.Header | None = None
        if head.startswith(_WORKBOOKS):
            from samebits.jobs.inputs.readers.workbooks import read_sheet

            self.format, self.encoding, self._sheet = "workbook", "", read_sheet(path, sheet, suits)
            return
        if sheet:
            raise bad_input(f"{path.name} is no workbook, so it has no sheet {sheet!r}")
        self.format = _FORMAT_OF_SUFFIX.get(path.suffix.lower(), "text")
        if self.format != "text" and head.startswith(b'{"'):  # JSON Lines under a table's name
            self.format = "JSON"
        if head.startswith(b"PAR1\x15") or self.format == "Parquet":
            self.format, self.encoding = "Parquet", ""
            return
        self.encoding = encoding or text.detect_encoding(path)
        if self.format != "JSON":
            self._inspect(suits)

    def describe(self) -> str:
        """What was decided about the file, for the user to check."""
        facts = [self.format]
        if self.format == "workbook":
            facts += [f"sheet {self._sheet.name!r}", f"header in row {self._sheet.header_line}"]
        if header := self._header:
            facts[0] += f" separated by {header.separator!r}" if len(header.names) > 1 else ""
            facts += [f"header on line {header.line}"] if header.line > 1 else []
        facts += [f"encoding {self.encoding}"] if self.encoding else []
        return ", ".join(facts)

    def entries(self) -> Iterator[Entry]:
        if self.format == "Parquet":
            try:
                from samebits.jobs.inputs.readers.arrow import read_parquet
            except ImportError:
                raise bad_input("Parquet needs an extra: pip install '.[parquet]'") from None
            return read_parquet(self.path)
        if self.format == "workbook":
            return self._sheet.entries()
        if self.format == "JSON":
            return read_json(self.path, self.encoding)
        lines = text.read_text(self.path, self.encoding)
        if self.format == "text":
            return _read_prompts(lines)
        return tables.read_table(lines, self._header) if self._header else iter(())

    def _inspect(self, suits: tables.Suits) -> None:
        lines = text.read_text(self.path, self.encoding)
        head = list(itertools.islice(lines, tables.HEADER_SEARCH_LINES))
        header = tables.find_header(head, suits)
        if self.format == "text":
            first = next((line.strip() for line in head if line.strip()), "")
            if first.startswith(('{"', "[{")) and first.endswith(("}", "]")):
                self.format = "JSON"
            elif header and header.width > 1 and header.separator == "\t" and suits(header.keys):
                # Excel saves a table under .txt, with tabs. One such line among prompts is none.
                is_table = header.line == 1 or any("\t" in line for line in head[header.line :])
                self.format = "table" if is_table else "text"
        if self.format == "table" and header:
            tables.check_header(header, head, suits, self.path.name)
            self._header = header


def _read_prompts(lines: Iterable[str]) -> Iterator[Entry]:
    for number, line in enumerate(lines, 1):
        if text.UNDECODABLE.search(line):
            yield Entry(number, problem=text.UNDECODABLE_ROW)
        elif prompt := line.lstrip(text.BOM).rstrip():
            yield Entry(number, {"prompt": prompt})
