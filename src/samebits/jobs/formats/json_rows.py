"""JSON Lines, and JSON arrays that are too large to hold in memory."""

import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

from samebits.checks import brief
from samebits.jobs.formats.entry import Entry, bad_input
from samebits.jobs.formats.text import BOM, UNDECODABLE, UNDECODABLE_ROW

_PIECE = 1 << 16
_SEPARATORS = re.compile(r"[\s,\ufeff]*")
_REMARKS = ("//", "#", "```")  # starts of lines that are no rows
_TRAILING_COMMA = re.compile(r",\s*(?=}$)|,$")
_PLAIN_FIELD = re.compile(r'\s*"([^"\\]*)"\s*:\s*("[^"\\]*"|0|-?[1-9][0-9]{0,30})\s*,')
_DECODER = json.JSONDecoder(strict=False)  # a tab typed inside a string has only one meaning


def read_json(stream: TextIO, name: str) -> Iterator[Entry]:
    """The content decides between the forms, since either is often saved under the other's name."""
    start = stream.tell()
    head = [line for line in stream.read(_PIECE).split("\n") if _is_content(line)]
    stream.seek(start)
    if _has_a_value_a_line(head):
        return _read_lines(stream)
    return _read_values(_Cursor(stream, name))


def _is_content(line: str) -> bool:
    return bool(line.strip()) and not line.lstrip().startswith(_REMARKS)


def _has_a_value_a_line(head: list[str]) -> bool:
    if not head or head[0].strip() == "{":
        return False
    if not head[0].lstrip().startswith("["):
        return True
    return len(head) > 1 and head[0].rstrip().endswith("]") and head[1].lstrip()[0] in "[{"


def _read_lines(stream: TextIO) -> Iterator[Entry]:
    for number, line in enumerate(stream, 1):
        if not _is_content(text := line.lstrip(BOM).strip()):  # joined files keep their marks
            continue
        try:
            yield _entry(number, _decode_line(text), text)
        except (ValueError, RecursionError) as error:
            # Python's own wording changes between versions, and a record's bytes must not.
            yield Entry(number, problem=f"the line {_fault(error)}", legible=_first_fields(text))


def _decode_line(text: str) -> object:
    try:
        return _DECODER.decode(text)
    except json.JSONDecodeError:
        return _DECODER.decode(_TRAILING_COMMA.sub("", text))


def _read_values(cursor: "_Cursor") -> Iterator[Entry]:
    """The items of arrays, and indented objects that follow one another."""
    while first := cursor.peek():
        if first != "[":
            yield cursor.value()
            continue
        cursor.skip(1)
        while cursor.peek() != "]":
            yield cursor.value()
        cursor.skip(1)


class _Cursor:
    """A place in JSON text, of which only a little more than one value is held at a time."""

    def __init__(self, stream: TextIO, name: str) -> None:
        self._stream, self._name = stream, name
        self._text, self._at, self._line = "", 0, 1

    def peek(self) -> str:
        """The next character after spaces, commas and remarks, or nothing at the end."""
        while True:
            separators = _SEPARATORS.match(self._text, self._at)
            self.skip(len(separators[0]) if separators else 0)
            if len(self._text) - self._at < 3 and self._read_more():
                continue
            if not self._text.startswith(_REMARKS, self._at):
                return self._text[self._at : self._at + 1]
            if (end := self._text.find("\n", self._at)) >= 0:
                self.skip(end - self._at)
            elif not self._read_more():
                return ""

    def skip(self, count: int) -> None:
        self._line += self._text.count("\n", self._at, self._at + count)
        self._at += count

    def value(self) -> Entry:
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._at)
                if end < len(self._text) or not self._read_more():  # a number could go on
                    break
            except (ValueError, RecursionError) as error:
                if not (self._may_be_cut_short(error) and self._read_more()):
                    raise self._refusal(error) from None
        entry = _entry(self._line, value, self._text[self._at : end])
        self.skip(end - self._at)
        return entry

    def _read_more(self) -> bool:
        if more := self._stream.read(max(_PIECE, len(self._text) - self._at)):
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)

    def _may_be_cut_short(self, error: Exception) -> bool:
        return isinstance(error, json.JSONDecodeError) and (
            error.msg.startswith("Unterminated") or error.pos > len(self._text) - 16
        )

    def _refusal(self, error: Exception) -> Exception:
        line = self._line + self._text.count("\n", self._at, getattr(error, "pos", self._at))
        return bad_input(
            f"{self._name} {_fault(error)} at line {line} ({getattr(error, 'msg', 'too large')}), "
            "so the rows from there on cannot be told apart. Repair it, or save it as JSON Lines"
        )


def _entry(line: int, value: object, text: str) -> Entry:
    if UNDECODABLE in text:
        return Entry(line, problem=UNDECODABLE_ROW, legible=_first_fields(text))
    if isinstance(value, dict):
        return Entry(line, value)
    if isinstance(value, str):
        return Entry(line, {"prompt": value})
    return Entry(line, problem=f'a row must look like {{"prompt": ...}}, not {brief(value)}')


def _first_fields(text: str) -> dict[str, Any]:
    """Those of a broken object, up to the first that is not a plain text or integer."""
    fields, at = {}, 1
    while found := _PLAIN_FIELD.match(text, at):
        fields[found[1]], at = json.loads(found[2], strict=False), found.end()
    return fields


def _fault(error: Exception) -> str:
    return "is nested too deeply" if isinstance(error, RecursionError) else "is not valid JSON"
