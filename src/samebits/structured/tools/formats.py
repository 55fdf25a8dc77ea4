"""Which of the families' call formats a chat template uses."""

from samebits.models.families import CALL_FORMATS
from samebits.models.family import CallFormat as CallFormat

ARGUMENT_KEYS = ("parameters", "arguments")
MARKS = tuple(mark for each in CALL_FORMATS.values() for mark in (each.opener, each.closer) if mark)


def format_of(template: str) -> CallFormat:
    shown = (each for sign, each in CALL_FORMATS.items() if sign in template)
    return next(shown, CallFormat("arguments"))
