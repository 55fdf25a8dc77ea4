"""Checks on arguments that users pass by keyword."""

import difflib
import math
from collections.abc import Collection, Iterable, Mapping
from numbers import Integral

from samebits.errors import InvalidRequestError


def check_names(
    owner: str, given: Iterable[str], known: Collection[str], advice: Mapping[str, str]
) -> None:
    """Refuse the first unknown name, with `advice` for it or else the nearest known name."""
    for name in given:
        if name in known:
            continue
        nearest = difflib.get_close_matches(name, known, n=1)
        hint = advice.get(name) or (f"did you mean {nearest[0]!r}?" if nearest else "")
        message = f"{owner} has no setting {name!r}" + (f": {hint}" if hint else "")
        raise InvalidRequestError(message, param=name)


def check_integer(name: str, value: object, low: float = -math.inf, high: float = math.inf) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise InvalidRequestError(f"{name} must be an integer, not {brief(value)}", param=name)
    _check_range(name, int(value), low, high)
    return int(value)


def check_flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise InvalidRequestError(f"{name} must be true or false, not {brief(value)}", param=name)
    return value


def check_text(name: str, value: object) -> str:
    if not isinstance(value, str):
        raise InvalidRequestError(f"{name} must be a string, not {brief(value)}", param=name)
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise InvalidRequestError(
            f"{name} is not valid Unicode: it has a lone surrogate at character {error.start}",
            param=name,
        ) from None
    return value


def brief(value: object) -> str:
    """A repr short enough for an error message."""
    text = repr(value)
    return text if len(text) <= 60 else text[:57] + "..."


def _check_range(name: str, value: float, low: float, high: float) -> None:
    if not low <= value <= high:  # also true of NaN
        bounds = f"at least {low}" if high == math.inf else f"between {low} and {high}"
        raise InvalidRequestError(f"{name} must be {bounds}, not {brief(value)}", param=name)
