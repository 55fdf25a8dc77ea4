"""Which of the families' call formats a chat template uses, and calls written out in one."""

import json

from samebits.errors import InvalidRequestError
from samebits.families import CALL_FORMATS
from samebits.families.family import TOOL_CALL_TAGS
from samebits.families.family import CallFormat as CallFormat

ARGUMENT_KEYS = ("parameters", "arguments")
MARKS = tuple(
    mark
    for each in CALL_FORMATS.values()
    if each.is_plain
    for mark in (each.opener, each.closer)
    if mark
)
BARE = CallFormat("arguments")
DESCRIBED = TOOL_CALL_TAGS
"""What a model is asked to write if its template has no place for tools."""

# In the style "name_first", what follows the name.
BEFORE_ID, BEFORE_ARGUMENTS = "[CALL_ID]", "[ARGS]"
BEFORE_NAME = "call:"  # in the style "quoted"


def format_of(template: str) -> CallFormat:
    """The plain formats come last, since the others' templates may show their signs too."""
    shown = [each for sign, each in CALL_FORMATS.items() if sign in template]
    particular = [each for each in shown if not each.is_plain]
    return [*particular, *(each for each in shown if each.is_plain), BARE][0]


def between_marks(call: str, call_format: CallFormat) -> str:
    return f"{call_format.opener}\n{call}\n{call_format.closer}"


def as_json(value: object, what: str, param: str) -> str:
    try:
        return json.dumps(value, ensure_ascii=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidRequestError(f"{what} are not JSON: {error}", param=param) from None
