"""Arguments written as `<parameter=NAME>` tags, one value in each.

A string stands bare and any other value is JSON, so only the schema can tell `7` from `"7"`. What
cannot be enforced in that form is written as JSON instead: a string in quotes, or all the
arguments as one object.
"""

import contextlib
import functools
import re
from collections.abc import Iterator
from typing import Any

from llguidance import regex_to_lark

from samebits.structured.forms import Form, JsonForm, lark_literal
from samebits.structured.schema import Schema
from samebits.structured.structure import definition_number
from samebits.structured.validator import DECODER, validate
from samebits.util.validation import Json, atoms

_END = "\n</parameter>\n"
_ANY_HEAD = r"<parameter=([^>\n]+)>\n"
_PARAMETER = re.compile(rf"\s*{_ANY_HEAD}(.*?){_END}", re.DOTALL)
_FUNCTION_END = re.compile(r"\s*</function>")
_PYTHON_WORDS = {"True": True, "False": False, "None": None}  # templates print these
_PLAIN_OBJECT = {"type", "properties", "required", "additionalProperties", "$defs"}
_ON_A_LINE = r"[^\n]"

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


class TaggedArguments:
    def __init__(self, schema: Schema) -> None:
        root = schema.plain
        if root.keys() == {"type", "$ref", "$defs"}:
            root = schema.plain["$defs"][str(definition_number(root))]
        root = root if isinstance(root, dict) else {}
        self._required = root.get("required", ())
        others = root.get("additionalProperties", True)
        nodes = dict.fromkeys(self._required, others) | root.get("properties", {})
        names = dict.fromkeys([*root.get("properties", ()), *self._required])  # in JSON's order
        self._values = {name: _Value(nodes[name], schema) for name in names}
        self._others = _Value(others, schema)
        self._has_tags = root.keys() <= _PLAIN_OBJECT and all(
            re.fullmatch(r"[^>\n]+", name) for name in names
        )

    def grammar(self, rule: str, whole: str) -> tuple[list[str], dict[str, Form]]:
        """Lark that defines `rule`, and the parts that it needs besides `whole`, the object."""
        if not self._has_tags:
            return [f'{rule}: @{whole} "\\n"'], {}
        heads = {lark_literal(f"<parameter={name}>\n"): name for name in self._values}
        slots = [
            (head, self._values[name], "" if name in self._required else "?")
            for head, name in heads.items()
        ]
        other = rule.upper()
        rules = [f"{other}: {' & ~'.join([_regex(_ANY_HEAD), *heads])}"]
        parts: dict[str, Form] = {}
        sequence = []
        for number, (head, value, times) in enumerate([*slots, (other, self._others, "*")]):
            if value.is_possible:
                name = f"{rule}_{number}"
                rules += value.rules(name)
                parts |= {f"{name}_json": value.form} if value.form else {}
                sequence.append(f"({head} {name}){times}")
        return [*rules, f"{rule}: {' '.join(sequence) or lark_literal('')}"], parts

    def read(self, text: str, position: int) -> tuple[Any, int]:
        """The arguments that start here, and where their call ends."""
        arguments: Any = {}
        if text.startswith("{", position):
            arguments, position = DECODER.raw_decode(text, position)
        else:
            while found := _PARAMETER.match(text, position):
                arguments[found[1]] = self._values.get(found[1], self._others).read(found[2])
                position = found.end()
        if not (end := _FUNCTION_END.match(text, position)):
            raise ValueError("the call is not closed")
        return arguments, end.end()


tagged_arguments = functools.lru_cache(maxsize=256)(TaggedArguments)


class _Value:
    """One parameter's."""

    def __init__(self, node: Any, owner: Schema) -> None:
        plain = node if isinstance(node, dict) else {"allOf": [node]}
        definitions = owner.plain["$defs"]
        refers = any(atom == "$ref" for atom in atoms(node))
        self._schema = Schema(plain | {"$defs": definitions if refers else {}}, [], owner.param, [])
        branches = list(_branches(node, definitions, set()))
        strings = [self._bare(branch) for branch in branches]
        self._has_quotes = None in strings
        self._terminals = [terminal for each in strings for terminal in each or ()]
        self._terminals += [
            lark_literal(w) for w, value in _PYTHON_WORDS.items() if self._fits(value)
        ]
        needs_json = self._has_quotes or any(branch.get("type") != "string" for branch in branches)
        self.form = JsonForm(self._schema) if needs_json else None
        self.is_possible = bool(self._terminals or self.form)

    def rules(self, name: str) -> list[str]:
        """A bare value and its end are one lexeme, which stops at the first end that it meets."""
        end, rules, options = lark_literal(_END), [], []
        if self._terminals:
            rules.append(f"{name}_bare[lazy]: ({' | '.join(self._terminals)}) {end}")
            options.append(f"{name}_bare")
        if self.form:
            options.append(f"@{name}_json {end}")
        return [*rules, f"{name}: {' | '.join(options)}"]

    def read(self, text: str) -> Any:
        """The first reading that fits, where there are two."""
        readings: list[Any] = [text]
        with contextlib.suppress(ValueError, RecursionError):
            value = _PYTHON_WORDS[text] if text in _PYTHON_WORDS else DECODER.decode(text)
            readings.insert(isinstance(value, str) and not self._has_quotes, value)
        return next(filter(self._fits, readings), text)

    def _fits(self, value: Any) -> bool:
        try:
            validate(value, self._schema)
        except ValueError:
            return False
        return True

    def _bare(self, branch: Json) -> list[str] | None:
        """Lark terminals for the strings that fit a branch, or None if they need quotes."""
        if "const" in branch or "enum" in branch:
            values = [branch["const"]] if "const" in branch else branch["enum"]
            is_alone = branch.keys() <= {"type", "enum"} and _may_be_string(branch)
            texts = [value for value in values if isinstance(value, str)]
            if any(_END in f"{text}\n" for text in texts):
                return None
            return [lark_literal(text) for text in texts if is_alone or self._fits(text)]
        if not _may_be_string(branch):
            return []
        shares = branch.get("allOf", [])
        if branch.keys() & {"$ref", "anyOf", "oneOf"} or not all(map(_is_only_pattern, shares)):
            return None
        # No value may hold an end before it fits. Negating the end would say so exactly, but on a
        # large vocabulary it takes llguidance past its limits. So no line ends that early.
        least, most = branch.get("minLength", 0), branch.get("maxLength")
        regexes = [_whole_match(each["pattern"]) for each in [branch, *shares] if "pattern" in each]
        regexes += [_FORMATS.get(branch["format"])] if "format" in branch else []
        if None in regexes or (most is not None and most < least):
            return None
        rest = f"{_ON_A_LINE if regexes else '(?s:.)'}{{0,{'' if most is None else most - least}}}"
        terms = [f"{_ON_A_LINE}{{{least}}}{rest}", *filter(None, regexes)]
        return [f"({' & '.join(map(_regex, terms))})"]


def _branches(node: Any, definitions: Json, seen: set[int]) -> Iterator[Json]:
    """The alternatives of a union, each once."""
    if not isinstance(node, dict):
        yield from [{}] if node else []
    elif node.keys() == {"anyOf"}:
        for child in node["anyOf"]:
            yield from _branches(child, definitions, seen)
    elif node.keys() != {"$ref"}:
        yield node
    elif (number := definition_number(node)) not in seen:
        seen.add(number)
        yield from _branches(definitions[str(number)], definitions, seen)


def _may_be_string(node: Json) -> bool:
    return "string" in node.get("type", "string")  # one name, or a list of them


def _is_only_pattern(node: Any) -> bool:
    return isinstance(node, dict) and node.keys() == {"pattern"}


def _whole_match(pattern: str) -> str | None:
    """A regex for whole lines in which the pattern is found, unless that takes a line break or
    an anchor in the middle."""
    pieces = re.findall(r"\\.|\[\^?(?:\\.|[^\]\\])*\]|.", pattern, re.DOTALL)
    starts, ends = pieces[:1] == ["^"], pieces[-1:] == ["$"]
    inner = pieces[starts : len(pieces) - ends]
    if {"^", "$", r"\A", r"\z", r"\n", "\n"} & {*inner}:
        return None
    return f"{'' if starts else '.*'}(?:{''.join(inner)}){'' if ends else '.*'}"


def _regex(regex: str) -> str:
    return f"/{regex_to_lark(regex, 'dw')}/"
