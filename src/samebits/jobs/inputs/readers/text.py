"""Text files, in the encoding that the user names or else in the one that chardet finds."""

import re
from collections.abc import Iterator
from pathlib import Path

import chardet

from samebits.jobs.inputs.entry import bad_input
from samebits.util.validation import brief

BOM = "\ufeff"
PIECE = 1 << 16
UNDECODABLE = re.compile("[\udc80-\udcff]")
"""What a byte reads as if the encoding cannot decode it."""
UNDECODABLE_ROW = "the row has bytes that are not text in the file's encoding. Check --encoding"
SAMPLE_BYTES = 64 << 20  # held at once, to find the encoding
_ASCII_ESCAPES = ("utf-7", "hz")  # no table is saved in these, but a prompt can look like them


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


def detect_encoding(path: Path) -> str:
    with path.open("rb") as stream:
        sample = stream.read(SAMPLE_BYTES + 1)  # the last byte tells chardet that there is more
    found = chardet.detect(sample, max_bytes=SAMPLE_BYTES, exclude_encodings=_ASCII_ESCAPES)
    if found["encoding"] is None:
        raise bad_input(f"{path.name} does not look like text. If it is, pass its --encoding")
    return found["encoding"].lower()
