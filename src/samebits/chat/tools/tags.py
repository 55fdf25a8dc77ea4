"""Arguments written as `<parameter=NAME>` tags, one value in each.

A string stands bare and any other value is JSON, so only the schema can tell `7` from `"7"`. What
cannot be enforced in that form is written as JSON instead: a string in quotes, or all the
arguments as one object.
"""

import contextlib
import functools
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from samebits.chat.grammars.bare_strings import all_of, demands, lark_regex
from samebits.chat.grammars.forms import Form, JsonForm
from samebits.chat.grammars.guidance import lark_literal
from samebits.chat.grammars.members import BITS, Members
from samebits.chat.grammars.schema import Schema
from samebits.chat.grammars.structure import definition_number
from samebits.chat.grammars.validator import ARGUMENTS_DECODER, fits, unrepeated
from samebits.util.validation import Json, atoms

# A value ends at a closing tag that has a line to itself. Any other closing tag may be part of the
# value, as in an XML file, so it counts only if the call's next tag follows.
_OWN_LINE = r"\r?\n</parameter>\r?\n"
_SLIPPED = r"(\r?\n[ \t]*)?</parameter>[ \t\r\n]{0,48}"
_END = re.compile(rf"{_OWN_LINE}|{_SLIPPED}(?=<parameter=|</function>)")
_HEAD = re.compile(r"\s*<parameter=([^>\n]+)>(?:\r?\n)?")
_FUNCTION_END = re.compile(r"\s*</function>")
_PYTHON_WORDS = {"True": True, "False": False, "None": None}  # templates print these
_PLAIN_OBJECT = {"type", "properties", "required", "additionalProperties", "$defs"}
_ON_A_LINE = r"[^\r\n]"


class TaggedArguments:
    def __init__(self, schema: Schema) -> None:
        root = schema.plain
        if root.keys() == {"type", "$ref", "$defs"}:
            root = schema.plain["$defs"][str(definition_number(root))]
        root = root if isinstance(root, dict) else {}
        self._required = dict.fromkeys(root.get("required", ()))
        others = root.get("additionalProperties", True)
        nodes = dict.fromkeys(self._required, others) | root.get("properties", {})
        names = dict.fromkeys([*root.get("properties", ()), *self._required])
        self._values = {name: _Value(nodes[name], schema) for name in names}
        self._others = _Value(others, schema)
        self._has_tags = (
            root.keys() <= _PLAIN_OBJECT
            and len(self._required) <= BITS
            and all(re.fullmatch(r"[^>\n]+", name) for name in names)
        )

    def grammar(self, rule: str, whole: str) -> tuple[list[str], dict[str, Form]]:
        """Lark that defines `rule` up to the function's end, and the parts that it needs besides
        `whole`, the object."""
        if not self._has_tags:
            return [f'{rule}: GAP? @{whole} GAP? "</function>"'], {}
        names = [name for name, value in self._values.items() if value.is_possible]
        slots: dict[str | None, tuple[str, _Value]] = {
            name: (lark_literal(name), self._values[name]) for name in names
        }
        if self._others.is_possible:
            other = " & ~".join([r"/[^>\n]+/", *map(lark_literal, self._values)])
            slots[None] = (f"({other})", self._others)
        if not slots:
            return [f'{rule}: GAP? "</function>"'], {}
        members = Members(names, self._required, None in slots, keeps_order=False)
        more = f"{rule}_named::_ {members.if_any_left}"
        rules = [
            f"{rule}: {rule}_next::0x0",
            f'{rule}_next::_: GAP? "<parameter=" {more} | GAP? "</function>" {members.if_complete}',
        ]
        heads, parts = [], dict[str, Form]()
        for number, (name, (spelling, value)) in enumerate(slots.items()):
            own, ways = f"{rule}_{number}", []
            # The head takes the line end, so that a bare value and JSON start at the same byte.
            lead = r"/\r?\n/" if value.has_strings else "GAP"
            rules.append(f'{own.upper()}: {spelling} ">" {lead}?')
            heads.append(f"{own.upper()} {members.then(name, own)}")
            if value.bare:  # it and its end are one lexeme, which stops at the first end it meets
                for end, regex, rest in [
                    ("line", _OWN_LINE, f"{rule}_next::_"),
                    ("more", f"{_SLIPPED}<parameter=", more),
                    ("last", f"{_SLIPPED}</function>", members.if_complete),
                ]:
                    rules.append(f"{own}_{end}[lazy]: ({value.bare}) {lark_regex(regex)}")
                    ways.append(f"{own}_{end} {rest}")
            if value.form:
                parts[f"{own}_json"] = value.form
                ways.append(f'@{own}_json GAP? "</parameter>" {rule}_next::_')
            rules.append(f"{own}::_: {' | '.join(ways)}")
        return [*rules, f"{rule}_named::_: {' | '.join(heads)}"], parts

    def read(self, text: str, position: int) -> tuple[Any, int]:
        """The arguments that start here, and where their call ends."""
        if text.startswith("{", position):
            arguments, position = ARGUMENTS_DECODER.raw_decode(text, position)
        else:
            pairs = []
            while (head := _HEAD.match(text, position)) and (end := _END.search(text, head.end())):
                value = self._values.get(head[1], self._others)
                pairs.append((head[1], value.read(text[head.end() : end.start()])))
                position = end.end()
            arguments = unrepeated(pairs)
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
        self._schema = replace(
            owner, plain=plain | {"$defs": definitions if refers else {}}, keywords=[]
        )
        branches = list(_branches(node, definitions, set()))
        strings = [self._bare(branch) for branch in branches]
        self._has_quotes = None in strings
        terminals = [terminal for each in strings for terminal in each or ()]
        self.has_strings = bool(terminals)
        terminals += [lark_literal(w) for w, value in _PYTHON_WORDS.items() if self._fits(value)]
        self.bare = " | ".join(terminals)
        needs_json = self._has_quotes or any(branch.get("type") != "string" for branch in branches)
        self.form = JsonForm(self._schema) if needs_json else None
        self.is_possible = bool(self.bare or self.form)

    def read(self, text: str) -> Any:
        """The first reading that fits, where there are two."""
        readings: list[Any] = [text]
        with contextlib.suppress(ValueError, RecursionError):
            word = text if self.has_strings else text.strip()
            value = _PYTHON_WORDS[word] if word in _PYTHON_WORDS else ARGUMENTS_DECODER.decode(text)
            readings.insert(isinstance(value, str) and not self._has_quotes, value)
        return next(filter(self._fits, readings), text)

    def _fits(self, value: Any) -> bool:
        return fits(value, self._schema)

    def _bare(self, branch: Json) -> list[str] | None:
        """Lark terminals for the strings that fit a branch, or None if they need quotes."""
        if "const" in branch or "enum" in branch:
            values = [branch["const"]] if "const" in branch else branch["enum"]
            is_alone = branch.keys() <= {"type", "enum"} and _may_be_string(branch)
            texts = [value for value in values if isinstance(value, str)]
            if any("</parameter>" in text for text in texts):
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
        regexes = demands([branch, *shares], ".*")
        if regexes is None or (most is not None and most < least):
            return None
        rest = f"{_ON_A_LINE if regexes else '(?s:.)'}{{0,{'' if most is None else most - least}}}"
        return [all_of([f"{_ON_A_LINE}{{{least}}}{rest}", *regexes])]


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
