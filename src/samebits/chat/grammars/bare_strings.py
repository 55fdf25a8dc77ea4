"""Regexes for strings that are written as they are, without JSON's quotes and escapes."""

import re
from collections.abc import Iterable, Sequence

from llguidance import regex_to_lark

from samebits.util.validation import Json

# With the patterns that the plain form adds to them, these admit only what the format does.
_DATE = r"\d{4}-((0[1-9]|1[0-2])-(0[1-9]|[12]\d|30)|(0[13578]|1[02])-31)"
_CLOCK = r"([01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_CLOCK}:[0-5]\d(\.\d+)?(Z|[+-]{_CLOCK})"
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "email": r"[\w+-]+(\.[\w+-]+)*@[a-zA-Z\d]+([.-][a-zA-Z\d]+)*",
    "uuid": r"[\da-fA-F]{8}(-[\da-fA-F]{4}){3}-[\da-fA-F]{12}",
}


def demands(schemas: Sequence[Json], any_text: str) -> list[str] | None:
    """For their patterns and formats, or None if one has no regex. `any_text` may stand on a side
    of a pattern that has no anchor."""
    regexes = [_whole_match(each["pattern"], any_text) for each in schemas if "pattern" in each]
    regexes += [_FORMATS.get(each["format"]) for each in schemas if "format" in each]
    return None if None in regexes else list(filter(None, regexes))


def all_of(regexes: Iterable[str]) -> str:
    return f"({' & '.join(map(lark_regex, regexes))})"


def lark_regex(regex: str) -> str:
    return f"/{regex_to_lark(regex, 'dw')}/"


def _whole_match(pattern: str, any_text: str) -> str | None:
    """A regex for whole texts in which the pattern is found, unless that takes a line break or
    an anchor in the middle."""
    pieces = re.findall(r"\\.|\[\^?(?:\\.|[^\]\\])*\]|.", pattern, re.DOTALL)
    starts, ends = pieces[:1] == ["^"], pieces[-1:] == ["$"]
    inner = pieces[starts : len(pieces) - ends]
    if {"^", "$", r"\A", r"\z", r"\n", "\n"} & {*inner}:
        return None
    return f"{'' if starts else any_text}(?:{''.join(inner)}){'' if ends else any_text}"
