"""A plain schema as a grammar in which an object's properties come in any order.

llguidance's own JSON grammars fix the order, so a model that writes a later property first loses
every optional one before it. Objects and arrays are therefore written out here in Lark, and
llguidance gets the values that hold no others.
"""

import functools
import json
from collections.abc import Iterator, Sequence
from typing import Any

from llguidance import regex_to_lark

from samebits.chat.grammars.guidance import fault_of, lark_literal
from samebits.chat.grammars.keywords import IN_PLACE, TYPES
from samebits.chat.grammars.members import BITS, Members
from samebits.chat.grammars.schema import Schema
from samebits.chat.grammars.structure import definition_number
from samebits.util.validation import Json, atoms

WHITESPACE = r"[ \t]{1,2}|[ \t]?(\r?\n){1,2}[ \t]{0,40}"
"""Between two tokens of a call. It is bounded, or a model could write blanks without end."""

# Past these, the whole schema is left to llguidance.
_MOST_STEPS = 50_000
_MOST_CHARACTERS = 4_000_000
_DEEPEST = 48

CONTAINERS = ("object", "array")
_ABOUT_MEMBERS = {"properties", "required", "additionalProperties", "items"}
_LEFT_TO_LLGUIDANCE = {"const", "enum", "patternProperties", "maxProperties", "prefixItems"}
JOINING = {*IN_PLACE, "$ref", "$defs"}
_CODE_POINT = (
    "[0-9a-ce-fA-CE-F][0-9a-fA-F]{3}|[dD][0-7][0-9a-fA-F]{2}"
    r"|[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2}"  # surrogates come in pairs
)
_STRING = rf'/"([^"\\\x00-\x1F]|\\["\\\/bfnrt]|\\u({_CODE_POINT}))*"/'
_KEY = r'/"([^"\\\x00-\x1F]|\\["\\bfnrt])*"/'  # other escapes could respell a listed name


class TooLarge(Exception):
    pass


@functools.lru_cache(maxsize=1024)
def json_source(schema: Schema, whitespace: str, is_answer: bool) -> Json:
    """An answer's required properties keep their order, so a reason can come before its verdict.

    No value is lost by that, since each of them must come anyway.
    """
    fixed = {"json_schema": listed_order(schema.plain, whitespace)}
    if fault_of(fixed):
        return fixed  # to be refused in llguidance's words
    try:
        source = {"lark_grammar": Writer(schema.plain, whitespace, is_answer).grammar()}
    except TooLarge:
        return fixed
    return fixed if fault_of(source) else source


def listed_order(plain: Json, whitespace: str) -> Json:
    """The schema with the options under which llguidance compiles it."""
    words = [atom for atom in atoms(plain) if isinstance(atom, str)]
    # \u could respell a key, and llguidance cannot match it against a pattern.
    has_escapes = {"properties", "required", "patternProperties", "pattern"}.isdisjoint(words)
    needs_u = has_escapes or r"\u" in json.dumps(words, ensure_ascii=False)
    options = {
        "whitespace_flexible": False,
        "whitespace_pattern": whitespace or None,
        "json_allowed_escapes": 'nrbtf\\"' + "u" * needs_u,
        "json_allow_general_unicode_escapes": has_escapes,
    }
    return {**plain, "x-guidance": options}


class Writer:
    """Each rule is for the values that fit all of some subschemas. None means that none does."""

    def __init__(self, plain: Json, whitespace: str, is_answer: bool) -> None:
        self._plain, self._whitespace, self._is_answer = plain, whitespace, is_answer
        self._gap = "GAP?" if whitespace else ""
        self._lines = [f"STRING: {_STRING}", f"KEY: {_KEY}"]
        if whitespace:
            self._lines.append(f"GAP: /{regex_to_lark(whitespace, '')}/")
        self._rules: dict[tuple[int, ...], str | None] = {}
        self._leaves: dict[str, str | None] = {}
        self._steps = self._characters = 0

    def grammar(self) -> str:
        return "\n".join([f"start: {self._value([self._plain], 0)}", *self._lines])

    def _value(self, nodes: Sequence[Any], depth: int) -> str | None:
        key = tuple(sorted({id(node) for node in nodes if node is not True}))
        if key not in self._rules:
            self._rules[key] = name = f"value_{len(self._rules)}"  # early, for recursive schemas
            options = [
                option
                for parts in self._branches(nodes, [], depth)
                for option in self._options(parts, depth + 1)
                if option
            ]
            if options:
                self._define(name, options)
            else:
                self._rules[key] = None
        return self._rules[key]

    def _branches(
        self, nodes: Sequence[Any], parts: list[Json], depth: int
    ) -> Iterator[list[Json]]:
        """For each way through the unions, all the subschemas that then apply."""
        waiting, parts, unions = list(nodes), list(parts), []
        while waiting:
            node = waiting.pop(0)
            self._steps += 1
            if self._steps > _MOST_STEPS or depth > _DEEPEST:
                raise TooLarge
            if node is False:
                return
            if isinstance(node, list):
                unions.append(node)
            elif node is not True:
                parts += [node] if node.keys() - JOINING else []
                waiting += node.get("allOf", ())
                # llguidance has already refused any `oneOf` whose branches overlap.
                unions += [node[name] for name in ("anyOf", "oneOf") if name in node]
                if "$ref" in node:
                    waiting.append(self._plain["$defs"][str(definition_number(node))])
        if not unions:
            yield parts
        for branch in unions[0] if unions else ():
            yield from self._branches([branch, *unions[1:]], parts, depth + 1)

    def _options(self, parts: list[Json], depth: int) -> list[str | None]:
        used = {keyword for part in parts for keyword in part}
        required = dict.fromkeys(name for part in parts for name in part.get("required", ()))
        if not used & _ABOUT_MEMBERS or used & _LEFT_TO_LLGUIDANCE or len(required) > BITS:
            return [self._leaf(parts, JOINING)]
        named = [part["type"] for part in parts if "type" in part]
        options = [
            self._object(parts, list(required), depth) if admit(named, "object") else None,
            self._array(parts, depth) if admit(named, "array") else None,
        ]
        if not any(types in CONTAINERS for types in named):
            scalars = {"type": [name for name in TYPES if name not in CONTAINERS]}
            options.append(self._leaf([*parts, scalars], JOINING | _ABOUT_MEMBERS))
        return options

    def _object(self, parts: list[Json], required: list[str], depth: int) -> str | None:
        listed = [name for part in parts for name in part.get("properties", ())]
        names = list(dict.fromkeys([*listed, *required]))
        items: dict[str | None, str] = {}  # under None, any name that is not listed
        for name in [*names, None]:
            nodes = [
                part.get("properties", {}).get(name, part.get("additionalProperties", True))
                for part in parts
            ]
            if value := self._value(nodes, depth):
                items[name] = f'{self._gap} ":" {self._gap} {value} {self._gap}'
            elif name in required:
                return None
        may_be_empty = not required and not any(part.get("minProperties") for part in parts)
        options = [f'"{{" {self._gap} "}}"'] if may_be_empty else []
        rule = f"object_{len(self._lines)}"
        others = self._other_key(names) if None in items else ""
        if items.keys() == {None}:  # a map may be long, and the rules below take quadratic time
            item = f"{self._gap} {others} {items[None]}"
            options.append(f'"{{" {item} ("," {item})* "}}"')
        elif items:
            possible = [name for name in names if name in items]
            has_order = self._is_answer and sum("properties" in part for part in parts) == 1
            members = Members(possible, required, None in items, has_order)
            ways = [
                f"{self._key(name)} {items[name]} {members.then(name, f'{rule}_end')}"
                for name in possible
            ]
            if None in items:
                # A model that has not seen the schema would write other names without end.
                condition = members.if_complete if self._is_answer else ""
                ways.append(f"{others} {items[None]} {rule}_end::_ {condition}")
            self._define(f"{rule}::_", ways)
            more = f'"," {self._gap} {rule}::_ {members.if_any_left}'
            self._define(f"{rule}_end::_", [f'"}}" {members.if_complete}', more])
            options.append(f'"{{" {self._gap} {rule}::0x0')
        return " | ".join(options)

    def _array(self, parts: list[Json], depth: int) -> str | None:
        least = max(part.get("minItems", 0) for part in parts)
        most = min((part["maxItems"] for part in parts if "maxItems" in part), default=None)
        options = [] if least else [f'"[" {self._gap} "]"']
        value = self._value([part.get("items", True) for part in parts], depth)
        if value and (most is None or most >= max(least, 1)):
            item = f"{self._gap} {value} {self._gap}"
            count = f"{{{max(least - 1, 0)},{'' if most is None else most - 1}}}"
            others = "" if most == 1 else f'("," {item}){count}'
            options.append(f'"[" {item} {others} "]"')
        return " | ".join(options)

    def _leaf(self, parts: list[Json], unwanted: set[str]) -> str | None:
        own: list[Any] = [{k: v for k, v in part.items() if k not in unwanted} for part in parts]
        if own == [{"type": "string"}]:
            return "STRING"
        leaf: Json = {"allOf": own or [True]}
        if any(atom == "$ref" for atom in atoms(own)):
            leaf["$defs"] = self._plain["$defs"]
        leaf = listed_order(leaf, self._whitespace)
        text = json.dumps(leaf, ensure_ascii=False)
        if text not in self._leaves:
            is_empty = fault_of({"json_schema": leaf}).startswith("Unsatisfiable")
            self._leaves[text] = name = None if is_empty else f"leaf_{len(self._leaves)}"
            if name:
                self._define(name, [f"%json {text}"])
        return self._leaves[text]

    def _key(self, name: str) -> str:
        plain, escaped = _json_key(name, False), _json_key(name, True)
        return plain if name.isascii() else f"({plain} | {escaped})"

    def _other_key(self, names: Sequence[str]) -> str:
        keys = ["KEY" if names else "STRING", *(_json_key(name, False) for name in names)]
        return self._terminal(" & ~".join(keys))

    def _terminal(self, expression: str) -> str:
        self._define(name := f"TEXT_{len(self._lines)}", [expression])
        return name

    def _define(self, name: str, options: Sequence[str]) -> None:
        self._lines.append(f"{name}: " + "\n | ".join(options))
        self._characters += len(self._lines[-1])
        if self._characters > _MOST_CHARACTERS:
            raise TooLarge


def admit(named: Sequence[Any], kind: str) -> bool:
    return all(kind in types for types in named)  # each is one name, or a list of them


def _json_key(name: str, is_escaped: bool) -> str:
    return lark_literal(json.dumps(name, ensure_ascii=is_escaped))
