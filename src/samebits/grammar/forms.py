"""The forms that an answer, or a tool's arguments, can be made to take."""

import bisect
import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from llguidance import regex_to_lark
from llguidance.gbnf_to_lark import any_to_lark

from samebits.errors import InvalidRequestError
from samebits.grammar import keywords
from samebits.grammar.schema import Keyword, Schema, read_schema
from samebits.grammar.validation import DECODER, validate
from samebits.params import StructuredOutputsParams, json_schema_of

WHITESPACE = " "
"""What may stand between two tokens of JSON. Indents would cost tokens and add nothing."""

MAX_GRAMMAR = 50_000  # characters
MAX_GBNF_RULES = 500  # their conversion takes quadratic time, under the GIL
MAX_CHOICES = 1_000_000  # characters in all

FindFault = Callable[[dict[str, Any]], str]
"""Compiles one of llguidance's grammars, and returns what is wrong with it or nothing."""

_STRUCTURAL = {*keywords.SINGLES, "properties", "prefixItems", "allOf", "anyOf", "$ref"}
# The later a keyword is tried, the more of the others it needs in order to compile or to fail.
_TRIAL_ORDER = {"type": 0, "required": 1, "oneOf": 3, "minProperties": 3, "maxProperties": 3}


class Form(ABC):
    source: dict[str, Any]
    """The grammar, as llguidance takes it."""
    literals: Sequence[str] | None
    """The strings and patterns that it can force, or None if they are not known."""

    @abstractmethod
    def parse(self, text: str) -> Any:
        """The value of a finished answer. Raises if there is none."""

    @abstractmethod
    def refusal(self, fault: str, find_fault: FindFault) -> InvalidRequestError:
        """The error for a source that did not compile."""

    def check(self, find_fault: FindFault) -> None:  # noqa: B027
        """Refuse what would compile but should not."""


def answer_form(structured: StructuredOutputsParams) -> Form:
    if structured.regex is not None:
        _check_length("regex", len(structured.regex), keywords.MAX_REGEX)
        return TextForm("regex", f"start: {_terminal(structured.regex)}")
    if structured.choice is not None:
        _check_length("choice", sum(len(text) + 1 for text in structured.choice), MAX_CHOICES)
        options = " | ".join(json.dumps(text, ensure_ascii=False) for text in structured.choice)
        return TextForm("choice", f"start: CHOICE\nCHOICE: {options}", structured.choice)
    if structured.grammar is not None:
        return TextForm("grammar", _as_lark(structured.grammar))
    model = structured.json if isinstance(structured.json, type) else None
    schema = read_schema(json_schema_of(structured), "json")
    return JsonForm(schema, model, structured.whitespace_pattern)


class TextForm(Form):
    def __init__(self, param: str, lark: str, literals: Sequence[str] | None = None) -> None:
        self.source = {"lark_grammar": lark}
        self.literals = literals
        self._param = param

    def parse(self, text: str) -> str:
        return text

    def refusal(self, fault: str, find_fault: FindFault) -> InvalidRequestError:
        return InvalidRequestError(f"{self._param} cannot be compiled: {fault}", param=self._param)


class JsonForm(Form):
    def __init__(self, schema: Schema, model: Any = None, whitespace: str | None = None) -> None:
        self.schema = schema
        self._model = model
        self._own_whitespace = whitespace and whitespace.replace(r"\s", r"[ \t\r\n]")
        _check_length("whitespace_pattern", len(whitespace or ""), keywords.MAX_REGEX)
        self.literals = [*_strings(schema.plain), whitespace or ""]
        # \u could spell a key in a second way, so it is left out unless the schema needs it.
        needs_u = r"\u" in json.dumps(self.literals, ensure_ascii=False)
        self._options = {
            "whitespace_flexible": False,
            "whitespace_pattern": WHITESPACE
            if whitespace is None
            else self._own_whitespace or None,
            "json_allowed_escapes": 'nrbtf\\"' + "u" * needs_u,
        }
        self.source = self._source(schema.plain)

    def parse(self, text: str) -> Any:
        value = DECODER.decode(text)
        validate(value, self.schema)
        return value if self._model is None else self._model.model_validate_json(text)

    def check(self, find_fault: FindFault) -> None:
        if not self._own_whitespace:
            return
        given, param = _terminal(self._own_whitespace), "whitespace_pattern"
        if fault := find_fault({"lark_grammar": f"start: {given}"}):
            raise InvalidRequestError(f"{param} cannot be compiled: {fault}", param=param)
        if not find_fault({"lark_grammar": f"start: X\nX: {given} & /(?s:.*[^ \\t\\r\\n].*)/"}):
            raise InvalidRequestError(
                f"{param} must match only spaces, tabs and line ends", param=param
            )

    def refusal(self, fault: str, find_fault: FindFault) -> InvalidRequestError:
        """llguidance names no path, so find the keyword whose addition makes it fail."""
        suspects = [keyword for keyword in self.schema.keywords if keyword.name not in _STRUCTURAL]
        suspects.sort(key=lambda keyword: _TRIAL_ORDER.get(keyword.name, 2))

        def fault_with(count: int) -> str:
            return find_fault(self._source(_without(self.schema.plain, suspects[count:])))

        count = bisect.bisect(range(len(suspects)), False, key=lambda n: bool(fault_with(n)))
        if count == 0:
            param = self.schema.param
            return InvalidRequestError(f"{param}: the schema at # {_problem(fault)}", param=param)
        return self.schema.refusal(suspects[count - 1], _problem(fault_with(count)))

    def _source(self, plain: dict[str, Any]) -> dict[str, Any]:
        return {"json_schema": {**plain, "x-guidance": self._options}}


def _problem(fault: str) -> str:
    if fault.startswith("oneOf"):
        return "cannot be enforced, since a value might fit two of its branches. Use anyOf"
    if fault.startswith("Unsatisfiable schema: "):
        return f"leaves no value that fits: {fault.removeprefix('Unsatisfiable schema: ')}"
    return f"cannot be enforced: {fault}"


def _without(plain: dict[str, Any], removed: Sequence[Keyword]) -> Any:
    """A copy that lacks these keywords. `oneOf` becomes `anyOf`, so that its branches stay."""
    gone = {(id(keyword.node), keyword.name) for keyword in removed}

    def copy(value: Any) -> Any:
        if not isinstance(value, dict):
            return [copy(item) for item in value] if isinstance(value, list) else value
        kept = {key: copy(item) for key, item in value.items() if (id(value), key) not in gone}
        return kept | ({"anyOf": copy(value["oneOf"])} if (id(value), "oneOf") in gone else {})

    return copy(plain)


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in [*value, *value.values()] if isinstance(value, dict) else value:
            yield from _strings(item)


def _terminal(regex: str) -> str:
    return f"/{regex_to_lark(regex, 'd')}/" if regex else '""'


def _as_lark(grammar: str) -> str:
    _check_length("grammar", len(grammar), MAX_GRAMMAR)
    if max(map(len, grammar.split("\n"))) > keywords.MAX_REGEX:
        message = f"grammar has a line longer than the limit of {keywords.MAX_REGEX:,} characters"
        raise InvalidRequestError(message, param="grammar")
    if grammar.count("::=") > MAX_GBNF_RULES:
        message = f"grammar has more GBNF rules than the limit of {MAX_GBNF_RULES}"
        raise InvalidRequestError(message, param="grammar")
    try:
        return any_to_lark(grammar)
    except Exception as error:  # the converter raises nothing more specific
        raise InvalidRequestError(
            f"grammar must be Lark with a rule named start, or GBNF with one named root: "
            f"{str(error)[:200]}",
            param="grammar",
        ) from None


def _check_length(param: str, length: int, limit: int) -> None:
    if length > limit:
        message = f"{param} has {length:,} characters, and the limit is {limit:,}"
        raise InvalidRequestError(message, param=param)
