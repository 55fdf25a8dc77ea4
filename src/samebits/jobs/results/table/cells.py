"""Values as the text of cells, in a form that a spreadsheet neither runs nor rounds."""

import json
import re

# Apostrophes that are there already get one more, so that taking one away restores any text.
_FORMULA = re.compile(r"'*(?:[\t\r]|[\s\x00-\x1f\ufeff]*[-=+@\uff0d\uff1d\uff0b\uff20])")
_NUMBER = re.compile(r"[-+](?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][-+]?[0-9]+)?")
EXCEL_CELL = 32_767  # characters
SPREADSHEET_DIGITS = 11  # Excel shows a longer integer as 1.23457E+11, and saves what it shows


def as_text(value: object) -> str:
    """Floats have the shortest digits that read back to the same bits."""
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return text.encode(errors="backslashreplace").decode()  # UTF-8 cannot hold a lone surrogate


def csv_cell(value: object, column: str = "") -> str:
    if column == "seed" and isinstance(value, int) and abs(value) >= 10**SPREADSHEET_DIGITS:
        return f"{value:_}"  # text to a spreadsheet, and a number to Python and to --seed
    text = "" if value is None else as_text(value)
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text


def unguarded(cell: str) -> str:
    """The text that `csv_cell` was given."""
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell) else cell


def as_read(text: str) -> str:
    """What is left of a text in a table that is read back, where every line end is a newline."""
    return as_text(text).replace("\r\n", "\n").replace("\r", "\n")
