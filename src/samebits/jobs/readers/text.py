"""Text files in Unicode or Windows-1252. Any other encoding has to be named."""

import json
import re
from collections.abc import Iterator
from pathlib import Path

from samebits.jobs.entry import bad_input
from samebits.util.validation import brief

BOM = "\ufeff"
PIECE = 1 << 16
UNDECODABLE = re.compile("[\udc80-\udcff]")
"""What a byte reads as if the encoding cannot decode it."""
UNDECODABLE_ROW = "the row has bytes that are not text in the file's encoding"

# Statistical detectors mistake short Western files for other code pages, or the other way round.
# In Western text an accent stands beside a plain letter, while other scripts fill whole words.
_ACCENT = re.compile("[A-Za-z][À-ÿ]|[À-ÿ][A-Za-z]")
_OTHER_WORD = re.compile("(?<![A-Za-zÀ-ÿ])[À-ÿ]{2,}+(?![A-Za-z])")
_NEVER_WESTERN = re.compile(f"[¡-ÿ]{{4}}|{UNDECODABLE.pattern}")


def read_text(path: Path, encoding: str, in_pieces: bool = False) -> Iterator[str]:
    """Line by line, or in pieces of one size. Every kind of line end reads as a newline."""
    try:
        with path.open(encoding=encoding, errors="surrogateescape") as stream:
            if stream.read(1) != BOM:
                stream.seek(0)
            yield from iter(lambda: stream.read(PIECE), "") if in_pieces else stream
    except LookupError:
        raise bad_input(f"there is no text encoding named {brief(encoding)}") from None
    except ValueError as error:
        raise bad_input(f"{path.name} is not {brief(encoding)} text: {error}") from None


def detect_encoding(path: Path, head: bytes) -> str:
    if head.count(0) > len(head) / 8 and not head.startswith((b"\xff\xfe", b"\xfe\xff")):
        head = head[head.index(0) // 2 * 2 :]  # without a mark, a zero byte shows the byte order
    if (unicode := json.detect_encoding(head)) != "utf-8":
        return unicode.removesuffix("-sig")
    decoded = undecodable = 0
    for piece in _beyond_ascii(path, "utf-8"):
        undecodable += (damaged := len(UNDECODABLE.findall(piece)))
        decoded += len(piece) - len(piece.encode("ascii", "ignore")) - damaged
    if decoded >= undecodable:  # a few damaged rows become error records
        return "utf-8"
    if not decoded and _is_western(path):
        return "windows-1252"
    line = next(n for n, text in enumerate(read_text(path, "utf-8"), 1) if UNDECODABLE.search(text))
    raise bad_input(
        f"{path.name} is not UTF-8 (see line {line}), and its encoding cannot be told. Save it as "
        "UTF-8, or name the encoding, as in --encoding cp1251 or --encoding shift_jis"
    )


def _is_western(path: Path) -> bool:
    lead = 0
    for piece in _beyond_ascii(path, "windows-1252"):
        if _NEVER_WESTERN.search(piece):
            return False
        lead += len(_ACCENT.findall(piece)) - len(_OTHER_WORD.findall(piece))
    return lead >= 0


def _beyond_ascii(path: Path, encoding: str) -> Iterator[str]:
    return (piece for piece in read_text(path, encoding, in_pieces=True) if not piece.isascii())
