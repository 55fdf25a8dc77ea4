"""Checks on what users pass. Settings are checked by pydantic, and its errors put in our words.

pydantic is imported at the first check, so that `import samebits` does not pay for it.
"""

from __future__ import annotations

import difflib
import functools
import inspect
import math
import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import Field, dataclass, field, fields
from numbers import Integral, Real
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, get_type_hints

from samebits.errors import InvalidRequestError

if TYPE_CHECKING:
    from pydantic import GetCoreSchemaHandler, GetJsonSchemaHandler, TypeAdapter, ValidationError
    from pydantic_core import CoreSchema

Json = dict[str, Any]
_Function = TypeVar("_Function", bound=Callable[..., Any])
_ROOT = r"""(?<![^\s'"(])(?:[A-Za-z]:)?[/\\]"""
_FOLDERS_OF_A_PATH = re.compile(rf"{_ROOT}(?:[^\s/\\]+[/\\])+")

_RULES = {
    "bool_type": "must be true or false",
    "int_type": "must be an integer",
    "float_type": "must be a number",
    "string_type": "must be a string",
    **dict.fromkeys(("list_type", "sequence_str", "is_instance_of"), "must be a list"),
    **dict.fromkeys(("dict_type", "model_type"), "must be an object"),
}


@dataclass(frozen=True)
class Between:
    """As in `Annotated[int, Between(1, 8)]`. Its error names both bounds, unlike pydantic's."""

    low: float
    high: float | None = None

    def __get_pydantic_core_schema__(self, kind: type, handler: GetCoreSchemaHandler) -> CoreSchema:
        from pydantic_core import core_schema

        bounds = {"ge": self.low} if self.high is None else {"ge": self.low, "le": self.high}
        rule = (
            f"at least {self.low}" if self.high is None else f"between {self.low} and {self.high}"
        )
        in_range = core_schema.custom_error_schema(
            {**handler(kind), **bounds}, "range", custom_error_message=f"must be {rule}"
        )
        return core_schema.chain_schema([handler.generate_schema(int | kind), in_range])

    def __get_pydantic_json_schema__(self, chain: Any, handler: GetJsonSchemaHandler) -> Any:
        return handler(chain["steps"][-1])  # so that the server's OpenAPI spec has the bounds


def setting(meaning: str, default: object = None) -> Any:
    """A dataclass's field, with the words that `--help` and the docs give for it."""
    return field(default=default, metadata={"help": meaning})


def lists_keywords(*settings: Field[Any]) -> Callable[[_Function], _Function]:
    """For a function whose `**keywords` are these fields, so that help() lists them."""

    def declare(function: _Function) -> _Function:
        declared = inspect.signature(function).parameters
        *parameters, rest = declared.values()
        for each in settings:
            if each.name not in declared:
                keyword = inspect.Parameter(each.name, rest.KEYWORD_ONLY, default=each.default)
                parameters.append(keyword.replace(annotation=each.type))
        function.__signature__ = inspect.Signature([*parameters, rest])  # type: ignore[attr-defined]
        return function

    return declare


def take(keywords: dict[str, Any], settings: Iterable[Field[Any]]) -> dict[str, Any]:
    """Those that name one of these fields. They are removed from `keywords`."""
    return {each.name: keywords.pop(each.name) for each in settings if each.name in keywords}


def check_fields(settings: Any) -> None:
    """For a dataclass's `__post_init__`. Leaves the fields as `plain` values of their own types."""
    from pydantic_core import ValidationError

    values = vars(settings)
    given = {name: value if value is None else plain(name, value) for name, value in values.items()}
    try:
        values.update(_validator(settings.__class__).validate_python(given, strict=True))
    except ValidationError as error:
        raise invalid_request(error, whole_field=True) from None


def plain(name: str, value: object) -> Any:
    """NumPy's numbers as Python's, and tuples, sets and ranges as lists. Text must be Unicode."""
    if type(value) in (bool, int, float):
        return value
    if isinstance(value, str):
        return check_text(name, value)
    if isinstance(value, Real):
        return int(value) if isinstance(value, Integral) else float(value)
    if isinstance(value, list | tuple | set | frozenset | range):
        items = sorted(value, key=str) if isinstance(value, set | frozenset) else value
        return [item if isinstance(item, list) else plain(name, item) for item in items]
    return value


def check_names(
    owner: str, given: Iterable[str], known: Collection[str], advice: Mapping[str, str]
) -> None:
    """Refuse all unknown names, each with its `advice` or else the name that it misspells."""
    unknown = [name for name in given if name not in known]
    refuse_all(owner, {name: unknown_name(name, known, advice.get(name, "")) for name in unknown})


def unknown_name(
    name: str, known: Collection[str], advice: str, spell: Callable[[str], str] = repr
) -> str:
    """Names that merely share words, as `max_tokens` and `min_tokens` do, are no misspellings."""
    nearest = difflib.get_close_matches(name, known, n=1, cutoff=0.85)
    hint = advice or (f"did you mean {spell(nearest[0])}?" if nearest else "")
    return f"has no setting {spell(name)}" + (f": {hint}" if hint else "")


def refuse_all(owner: str, problems: Mapping[str, str]) -> None:
    """If there are any. Each is under its argument's name, and ends a sentence about `owner`."""
    if problems:
        message = f"{owner} " + "\n  and ".join(problems.values())
        raise InvalidRequestError(message, param=next(iter(problems)))


def check_integer(name: str, value: object, low: float = -math.inf, high: float = math.inf) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise field_error(name, f"must be an integer, not {brief(value)}")
    if not low <= int(value) <= high:
        bounds = f"at least {low}" if high == math.inf else f"between {low} and {high}"
        raise field_error(name, f"must be {bounds}, not {brief(int(value))}")
    return int(value)


def check_text(name: str, value: object) -> str:
    if not isinstance(value, str):
        raise field_error(name, f"must be a string, not {brief(value)}")
    try:
        value.encode()
    except UnicodeEncodeError as error:
        problem = f"is not valid Unicode: it has a lone surrogate at character {error.start}"
        raise field_error(name, problem) from None
    return value


def atoms(data: object) -> Iterator[Any]:
    """Every key of JSON data, and every value that is no list or object, in no set order."""
    waiting = [data]
    while waiting:
        if isinstance(value := waiting.pop(), Mapping):
            waiting += [*value, *value.values()]
        elif isinstance(value, list):
            waiting += value
        else:
            yield value


def brief(value: object) -> str:
    """A repr short enough for an error message."""
    text = repr(value)
    return text if len(text) <= 60 else text[:57] + "..."


def without_folders(message: str) -> str:
    """Each absolute path in it is cut down to its last name."""
    # Where a folder's name has a space, only the disk can tell it from the words after a path.
    for onwards in re.findall(rf"(?=({_ROOT}.{{1,500}}))", message):
        spaced = (folder for folder in Path(onwards).parents if " " in str(folder))
        if folder := next(filter(os.path.isdir, spaced), None):
            message = message.replace(f"{folder}{os.sep}", "")
    return _FOLDERS_OF_A_PATH.sub("", message)


def field_error(where: str, problem: str) -> InvalidRequestError:
    """`problem` ends a sentence that starts with the field's name."""
    return InvalidRequestError(f"{where} {problem}", param=where)


def invalid_request(error: ValidationError, *, whole_field: bool = False) -> InvalidRequestError:
    """Names the first place at fault, as a path such as `a.b[0]`, or only its field."""
    faults = error.errors()
    path = faults[0]["loc"][: 1 if whole_field else None]
    # Each member of a union reports a fault, and the last member is the most general.
    *_, fault = (fault for fault in faults if fault["loc"][: len(path)] == path)
    steps = (f"[{step}]" if isinstance(step, int) else f".{step}" for step in path)
    where = "".join(steps).removeprefix(".") or "the request"
    rule = _RULES.get(fault["type"]) or fault["msg"].replace("Input should", "must")
    problem = {"missing": "is required", "extra_forbidden": "is not a known field"}.get(
        fault["type"], f"{rule}, not {brief(fault['input'])}"
    )
    return field_error(where, problem)


@functools.cache
def _validator(owner: type) -> TypeAdapter[dict[str, Any]]:
    import typing_extensions  # pydantic takes the standard TypedDict only from Python 3.12
    from pydantic import TypeAdapter

    make: Any = typing_extensions.TypedDict
    hints = get_type_hints(owner, include_extras=True)
    return TypeAdapter(
        make(owner.__name__, {each.name: hints[each.name] for each in fields(owner)})
    )
