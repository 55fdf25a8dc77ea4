"""Arguments like JSON, but with bare names, and strings as they are between two control tokens.

What cannot be enforced in that form is written as JSON instead, so the two are read in any mixture.
"""

import functools
import json
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from samebits.chat.grammars.bare_strings import all_of, demands, lark_regex
from samebits.chat.grammars.forms import JsonForm
from samebits.chat.grammars.guidance import fault_of, lark_literal
from samebits.chat.grammars.json_rules import (
    CONTAINERS,
    JOINING,
    WHITESPACE,
    TooLarge,
    Writer,
    admit,
)
from samebits.chat.grammars.keywords import TYPES
from samebits.chat.grammars.schema import Schema
from samebits.chat.grammars.validator import ARGUMENTS_DECODER, fits
from samebits.util.validation import Json

_IN_A_WORD = r'[^\s\x00-\x1F:,{}\[\]"<]'
_BARE_NAME = rf"{_IN_A_WORD}+( {_IN_A_WORD}+)*"
_LISTS = {"const", "enum"}
_STAND_IN = "<[256]>"  # a control token of the vocabulary on which grammars are tried


class QuotedForm(JsonForm):
    def __init__(self, schema: Schema, quote: str) -> None:
        """`quote` is the token as Lark names it."""
        super().__init__(schema)
        if "lark_grammar" in self.source and (rules := _rules(schema)):
            self.source = {"lark_grammar": f"{rules}\nquote: {quote}"}


def read_quoted(text: str, position: int, quote: str) -> tuple[Any, int]:
    """The object that starts here, and where it ends."""
    mark = re.escape(quote)
    # A string may spell the mark, which then is seldom followed by what follows a string.
    pieces = re.compile(
        rf'{mark}(?P<string>.*?){mark}(?=\s*[,:}}\]])|"(?:[^"\\]|\\.)*+"'
        rf"|(?P<name>{_BARE_NAME})(?=\s*:)|{_IN_A_WORD}+|[\s:,{{}}\[\]]",
        re.DOTALL,
    )
    written, depth = list[str](), 0
    while (depth or not written) and (piece := pieces.match(text, position)):
        bare = piece["name"] or piece["string"]
        written.append(piece[0] if bare is None else json.dumps(bare))
        depth, position = depth + (piece[0] == "{") - (piece[0] == "}"), piece.end()
    return ARGUMENTS_DECODER.decode("".join(written)), position


@functools.lru_cache(maxsize=256)
def _rules(schema: Schema) -> str | None:
    try:
        rules = _QuotedWriter(schema).grammar()
    except TooLarge:
        return None
    return None if fault_of({"lark_grammar": f"{rules}\nquote: {_STAND_IN}"}) else rules


class _QuotedWriter(Writer):
    def __init__(self, schema: Schema) -> None:
        super().__init__(schema.plain, WHITESPACE, is_answer=False)
        self._schema = schema

    def _options(self, parts: list[Json], depth: int) -> list[str | None]:
        """One type at a time, since any value may be a string or hold some."""
        named = [part["type"] for part in parts if "type" in part]
        scalars = [name for name in TYPES if name not in (*CONTAINERS, "string")]
        options = [self._string(parts)] if admit(named, "string") else []
        for kind in (kind for kind in CONTAINERS if admit(named, kind)):
            # A keyword about members, so that llguidance does not get the whole value.
            options += super()._options([*parts, {"type": kind, "required": []}], depth)
        if not any(types in (*CONTAINERS, "string") for types in named):
            options.append(self._leaf([*parts, {"type": scalars}], JOINING))
        return options

    def _string(self, parts: list[Json]) -> str | None:
        if (as_json := self._leaf([*parts, {"type": "string"}], JOINING)) is None:
            return None
        own = [{key: part[key] for key in part.keys() - JOINING} for part in parts]
        lists = [[p["const"]] if "const" in p else p["enum"] for p in own if p.keys() & _LISTS]
        if lists:
            schema = replace(self._schema, plain={"allOf": own}, keywords=[])
            is_alone = len(own) == 1 and own[0].keys() <= {"type", "enum"}
            texts = [t for t in lists[0] if isinstance(t, str) and (is_alone or fits(t, schema))]
            terminal = " | ".join(map(lark_literal, texts))
        elif (regexes := demands(own, "(?s:.*)")) is not None:
            least = max((part.get("minLength", 0) for part in own), default=0)
            most = min((part["maxLength"] for part in own if "maxLength" in part), default="")
            terminal = all_of([f"(?s:.){{{least},{most}}}", *regexes])
        else:
            return as_json
        return f"quote {self._terminal(terminal)} quote"

    def _key(self, name: str) -> str:
        ways = [f"quote {lark_literal(name)} quote", super()._key(name)]
        ways += [lark_literal(name)] if re.fullmatch(_BARE_NAME, name) else []
        return f"({' | '.join(ways)})"

    def _other_key(self, names: Sequence[str]) -> str:
        bare, any_text = (
            self._terminal(" & ~".join([lark_regex(regex), *map(lark_literal, names)]))
            for regex in (_BARE_NAME, "(?s:.+)")
        )
        return f"({bare} | quote {any_text} quote)"
