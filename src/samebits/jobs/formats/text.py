"""Text files in the encodings that people save them in."""

import codecs
import re
from pathlib import Path
from typing import TextIO

from samebits.checks import brief
from samebits.jobs.formats.entry import bad_input

BOM = "\ufeff"
FENCE = re.compile(r"```\w*")
"""The line before and after a file that was pasted from Markdown."""
UNDECODABLE = "\udcff"
"""Stands for bytes that the encoding cannot decode. No valid text holds a lone surrogate."""
UNDECODABLE_ROW = "the row has bytes that are not text in the file's encoding"

codecs.register_error("samebits-mark", lambda error: (UNDECODABLE, error.end))

_MARKS = {  # longest first: UTF-32's little-endian mark starts with UTF-16's
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
# Western text has accents here and there. Whole words of high bytes are some other script.
_NOT_WESTERN = re.compile(rb"[\x81\x8d\x8f\x90\x9d]|[\xa1-\xff]{4}")
_PIECE = 1 << 18


def open_text(path: Path, encoding: str) -> TextIO:
    """Every kind of line end reads as a newline, inside quoted cells too."""
    stream = path.open(encoding=encoding, errors="samebits-mark")
    try:
        if stream.read(1) != BOM:
            stream.seek(0)
    except UnicodeError as error:
        stream.close()
        raise bad_input(f"{path.name} is not {encoding} text: {error}") from None
    return stream


def check_encoding(name: str) -> str:
    try:
        "a".encode(name)
    except (LookupError, ValueError):
        raise bad_input(f"there is no text encoding named {brief(name)}") from None
    return name


def detect_encoding(path: Path) -> str:
    with path.open("rb") as stream:
        head = stream.read(4096)
    for mark, encoding in _MARKS.items():
        if head.startswith(mark):
            return encoding
    even, odd = head[::2].count(0), head[1::2].count(0)
    if max(even, odd) > len(head) / 8:  # the high bytes of ASCII characters
        return "utf-16-be" if even > odd else "utf-16-le"
    decoded, undecodable = _count_non_ascii(path)
    if decoded >= undecodable:  # a few damaged rows become error records
        return "utf-8"
    if decoded == 0 and _is_western(path):
        return "windows-1252"
    with open_text(path, "utf-8") as lines:
        line = next(number for number, text in enumerate(lines, 1) if UNDECODABLE in text)
    raise bad_input(
        f"{path.name} is not UTF-8 (see line {line}), and its encoding cannot be told. Save it as "
        "UTF-8, or name the encoding, as in --encoding cp1251 or --encoding shift_jis"
    )


def _count_non_ascii(path: Path) -> tuple[int, int]:
    """How many such characters UTF-8 decodes, and how often it fails."""
    non_ascii = undecodable = 0
    with open_text(path, "utf-8") as stream:
        while piece := stream.read(_PIECE):
            non_ascii += len(piece) - len(piece.encode("ascii", "ignore"))
            undecodable += piece.count(UNDECODABLE)
    return non_ascii - undecodable, undecodable


def _is_western(path: Path) -> bool:
    with path.open("rb") as stream:
        return not any(map(_NOT_WESTERN.search, iter(lambda: stream.read(_PIECE), b"")))
