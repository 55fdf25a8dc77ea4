"""The second opinion on finished JSON: jsonschema, with the few keywords changed that must be.

Patterns run on Rust's regex engine, as in llguidance. It reads the same syntax and takes linear
time, where Python's may backtrack for hours. Each reference is followed once for each value, since
nested unions otherwise take exponential time. `multipleOf` is decimal, so 0.07 fits 0.01.
"""

import contextvars
import functools
import json
import math
from collections.abc import Iterator
from fractions import Fraction
from typing import Any, NoReturn

import jsonschema
import llguidance
import pydantic_core
import referencing
from jsonschema import Draft202012Validator, ValidationError

from samebits.structured.schema import Schema

Errors = Iterator[ValidationError]

_verdicts: contextvars.ContextVar[dict[tuple[str, int], bool]] = contextvars.ContextVar("verdicts")


def _finite(digits: str) -> float:
    if math.isinf(number := float(digits)):
        raise ValueError(f"the number {digits[:40]} is too large for a float")
    return number


def _no_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not JSON")


DECODER = json.JSONDecoder(parse_float=_finite, parse_constant=_no_constant)


def validate(value: Any, schema: Schema) -> None:
    """Raises `ValueError` unless the value fits."""
    validator = _Validator(schema.plain, format_checker=_FORMATS, registry=referencing.Registry())
    token = _verdicts.set({})
    try:
        error = next(validator.iter_errors(value), None)
    finally:
        _verdicts.reset(token)
    if error is not None:
        raise ValueError(f"{error.json_path}: {error.message[:200]}")


@functools.lru_cache(maxsize=1024)
def _regex(pattern: str) -> pydantic_core.SchemaValidator:
    as_in_javascript = llguidance.regex_to_lark(pattern, "dw")  # \d and \w are ASCII
    schema = pydantic_core.core_schema.str_schema(pattern=as_in_javascript)
    try:
        return pydantic_core.SchemaValidator(schema)
    except pydantic_core.SchemaError:
        raise ValueError(f"the pattern {pattern[:60]!r} is too large to check") from None


def _matches(pattern: str, text: str) -> bool:
    return _regex(pattern).isinstance_python(text)


def _pattern(validator: Any, pattern: str, value: Any, node: Any) -> Errors:
    if isinstance(value, str) and not _matches(pattern, value):
        yield ValidationError(f"{value!r} does not match {pattern!r}")


def _pattern_properties(validator: Any, patterns: Any, value: Any, node: Any) -> Errors:
    for key in value if isinstance(value, dict) else ():
        for pattern, child in patterns.items():
            if _matches(pattern, key):
                yield from validator.descend(value[key], child, path=key)


def _additional_properties(validator: Any, child: Any, value: Any, node: Any) -> Errors:
    listed, patterns = node.get("properties", ()), node.get("patternProperties", ())
    for key in value if isinstance(value, dict) else ():
        if key not in listed and not any(_matches(pattern, key) for pattern in patterns):
            yield from validator.descend(value[key], child, path=key)


def _multiple_of(validator: Any, step: float, value: Any, node: Any) -> Errors:
    if validator.is_type(value, "number") and Fraction(repr(value)) % Fraction(repr(step)):
        yield ValidationError(f"{value} is not a multiple of {step}")


def _reference(validator: Any, pointer: str, value: Any, node: Any) -> Errors:
    verdicts, key = _verdicts.get(), (pointer, id(value))
    if key not in verdicts:
        errors = Draft202012Validator.VALIDATORS["$ref"](validator, pointer, value, node)
        first = next(iter(errors or ()), None)
        verdicts[key] = first is None
        if first is not None:
            yield first
    elif not verdicts[key]:
        yield ValidationError("it does not fit the schema that is referred to")


_Validator = jsonschema.validators.extend(  # type: ignore[no-untyped-call]
    Draft202012Validator,
    {
        "pattern": _pattern,
        "patternProperties": _pattern_properties,
        "additionalProperties": _additional_properties,
        "multipleOf": _multiple_of,
        "$ref": _reference,
    },
)
# Only those that need no optional package, so that a verdict is the same on every machine.
_FORMATS = jsonschema.FormatChecker(["date", "email", "ipv4", "ipv6", "uuid"])
