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
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any, NoReturn

import jsonschema
import llguidance
import pydantic_core
import referencing
import regex  # type: ignore[import-untyped]
from jsonschema import Draft202012Validator, ValidationError

from samebits.chat.grammars import keywords
from samebits.chat.grammars.schema import Schema

Errors = Iterator[ValidationError]

# For rules that no mask enforces, where a schema could otherwise make one check last for hours.
_MOST_REFERENCES = 50_000
_BACKTRACKING_SECONDS = 0.5


@dataclass
class _Check:
    schema: Schema
    is_whole: bool = False  # of the schema as written, and not of its plain form
    verdicts: dict[tuple[int, int], bool] = field(default_factory=dict)
    references: int = 0


_check: contextvars.ContextVar[_Check] = contextvars.ContextVar("check")


def _finite(digits: str) -> float:
    if math.isinf(number := float(digits)):
        raise ValueError(f"the number {digits[:40]} is too large for a float")
    return number


def _no_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not JSON")


def unrepeated(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(members := dict(pairs)) < len(pairs):
        raise ValueError("a name comes twice")
    return members


DECODER = json.JSONDecoder(parse_float=_finite, parse_constant=_no_constant)
ARGUMENTS_DECODER = json.JSONDecoder(
    parse_float=_finite, parse_constant=_no_constant, object_pairs_hook=unrepeated
)


def validate(value: Any, schema: Schema) -> None:
    """Raises `ValueError` unless the value fits the plain form."""
    if fault := _first_fault(value, schema.plain, _Validator, _Check(schema)):
        raise ValueError(fault)


def fits(value: Any, schema: Schema) -> bool:
    try:
        validate(value, schema)
    except ValueError:
        return False
    return True


def broken_rule(value: Any, schema: Schema) -> str | None:
    """For a value that fits the plain form: what the rules that were left out of it say."""
    if not schema.is_partial:
        return None
    # At each `$schema`, jsonschema would go back to its own keywords.
    whole = json.loads(schema.written, object_hook=_without_dialect)
    dialect = jsonschema.validators.validator_for(json.loads(schema.written), Draft202012Validator)
    try:
        fault = _first_fault(value, whole, _extended(dialect), _Check(schema, is_whole=True))
    except Exception as error:  # nothing has checked that those rules are well formed
        return f"could not be checked against its whole schema: {str(error)[:200]}"
    return fault and f"does not fit its schema: {fault}"


def _without_dialect(node: dict[str, Any]) -> dict[str, Any]:
    return {k: v for k, v in node.items() if not (k == "$schema" and isinstance(v, str))}


def _first_fault(value: Any, document: Any, kind: Any, check: _Check) -> str | None:
    validator = kind(document, format_checker=_FORMATS, registry=referencing.Registry())
    token = _check.set(check)
    try:
        error = next(validator.iter_errors(value), None)
    finally:
        _check.reset(token)
    return error and f"{error.json_path}: {error.message[:200]}"


def _matches(pattern: str, text: str) -> bool:
    check = _check.get()
    compiled, key = check.schema.regexes, (pattern, check.is_whole)
    if key not in compiled:
        as_in_javascript = llguidance.regex_to_lark(pattern, "dw")  # \d and \w are ASCII
        try:
            schema = pydantic_core.core_schema.str_schema(pattern=as_in_javascript)
            compiled[key] = pydantic_core.SchemaValidator(schema)
        except pydantic_core.SchemaError:
            if not check.is_whole:
                raise ValueError(f"the pattern {pattern[:60]!r} is too large to check") from None
            compiled[key] = _backtracking(pattern)
    if isinstance(found := compiled[key], pydantic_core.SchemaValidator):
        return found.isinstance_python(text)
    return bool(found.search(text, concurrent=True, timeout=_BACKTRACKING_SECONDS))


def _backtracking(pattern: str) -> Any:
    """For look-around and backreferences. This engine writes counted repeats out in memory."""
    if keywords.unrolled_length(pattern) > 10 * keywords.MAX_REGEX:
        raise ValueError(f"the pattern {pattern[:60]!r} is too large")
    return regex.compile(pattern, regex.ASCII, cache_pattern=False)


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
    check = _check.get()
    check.references += 1
    if check.is_whole and check.references > _MOST_REFERENCES:
        raise ValueError(f"that takes over {_MOST_REFERENCES:,} references")
    verdicts, key = check.verdicts, (id(node), id(value))
    if key not in verdicts:
        errors = Draft202012Validator.VALIDATORS["$ref"](validator, pointer, value, node)
        first = next(iter(errors or ()), None)
        verdicts[key] = first is None
        if first is not None:
            yield first
    elif not verdicts[key]:
        yield ValidationError("it does not fit the schema that is referred to")


def _unevaluated_properties(validator: Any, child: Any, value: Any, node: Any) -> Errors:
    if b"patternProperties" in _check.get().schema.written:  # jsonschema would run them on `re`
        raise ValueError("it has both unevaluatedProperties and patternProperties")
    yield from Draft202012Validator.VALIDATORS["unevaluatedProperties"](
        validator, child, value, node
    )


@functools.cache
def _extended(dialect: Any) -> Any:
    changed = {
        "pattern": _pattern,
        "patternProperties": _pattern_properties,
        "additionalProperties": _additional_properties,
        "unevaluatedProperties": _unevaluated_properties,
        "multipleOf": _multiple_of,
        "$ref": _reference,
        "dependencies": jsonschema.Draft7Validator.VALIDATORS["dependencies"],
    }
    return jsonschema.validators.extend(dialect, changed)  # type: ignore[no-untyped-call]


_Validator = _extended(Draft202012Validator)
# Only those that need no optional package, so that a verdict is the same on every machine.
_FORMATS = jsonschema.FormatChecker(["date", "email", "ipv4", "ipv6", "uuid"])
