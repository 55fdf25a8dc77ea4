"""An answer as content and calls. Calls run to its end, unless a closing mark sets them off.

Calls in JSON or Python are read whatever the model, since models mix them and control tokens may be
hidden from the text. Other styles are read where the template has them.
A call counts only if its tool is declared and its arguments fit.
"""

import ast
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from samebits.chat.grammars.schema import Schema
from samebits.chat.grammars.validator import ARGUMENTS_DECODER, DECODER, unrepeated, validate
from samebits.chat.tools import formats
from samebits.chat.tools.quoted import read_quoted
from samebits.chat.tools.tags import tagged_arguments

_NAME = r'"name"\s*:\s*"(?P<name>[^"]*)"'
_KEY = rf'"(?:{"|".join(formats.ARGUMENT_KEYS)})"\s*:\s*'
_BRACE = r'\{\s*(?:"type"\s*:\s*"function"\s*,\s*)?'
_JSON_HEAD = re.compile(rf"{_BRACE}{_NAME}\s*,\s*{_KEY}")
_ARGUMENTS_FIRST = re.compile(rf"{_BRACE}{_KEY}(?=\{{)")
_NAME_LAST = re.compile(rf"\s*,\s*{_NAME}")
_JSON_END = re.compile(r'(?:\s*,\s*"id"\s*:\s*"[\w-]*")?\s*\}')
_TAG_HEAD = re.compile(r"<function=(?P<name>[\w.:/-]+)>\s*")
_QUOTED_HEAD = re.compile(rf"{formats.BEFORE_NAME}(?P<name>[\w.:/-]+)(?=\{{)")
_AFTER_OPENER = (
    rf"\s*(?P<name>[\w.:/-]+)\s*(?:{re.escape(formats.BEFORE_ID)}[\w-]*\s*)?"
    rf"(?:{re.escape(formats.BEFORE_ARGUMENTS)}\s*)?(?=\{{)"
)
_BLANKS = re.compile(r"\s*")
_LIST_START = re.compile(r"\[\s*")
_LIST_NEXT = re.compile(r"\s*(?:(\])|,\s*)")
_PYTHON_HEAD = re.compile(r"(?P<name>[\w.:/-]+)\(")
_PYTHON_PIECE = re.compile(r""""(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+'|[()]""", re.DOTALL)
# A call in Python style with no bracket before it has to start a line or a sentence.
_POSSIBLE_START = re.compile(r"[<{\[]|(?:\A\s*|^|(?<=[.!?] ))[\w.:/-]", re.MULTILINE)
_JSON_WORDS = {"true": True, "false": False, "null": None}


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: str  # JSON, spaced alike however the model wrote it


class _NoCall(Exception):
    def __init__(self, position: int, name: str = "") -> None:
        self.position = position  # how far the text was read
        self.name = name


class CallParser:
    def __init__(
        self,
        schemas: Mapping[str, Schema],
        is_parallel: bool,
        after_text: bool,
        call_format: formats.CallFormat = formats.BARE,
    ) -> None:
        """Without `after_text`, an answer is either all calls or all content."""
        self._schemas = schemas
        self._is_parallel = is_parallel
        self._after_text = after_text
        style, opener = call_format.style, call_format.opener or ""
        marks = [*formats.MARKS, *filter(None, [opener, call_format.closer])]
        opens_name = style in ("name_first", "channels")
        skipped = [mark for mark in marks if not (opens_name and mark == opener)]
        self._between_calls = re.compile(rf"(?:\s|;|{'|'.join(map(re.escape, skipped))})*")
        self._closer = call_format.needs_marks and after_text and call_format.closer
        self._quote = call_format.quote
        # That of calls which are constrained.
        self._own_head = {"tags": _TAG_HEAD, "quoted": _QUOTED_HEAD}.get(style, _JSON_HEAD)
        if opens_name:
            self._own_head = re.compile(re.escape(opener) + _AFTER_OPENER)
        self._heads = (*marks, *(head for name in schemas for head in _heads(name, style)))
        # Calls that start with a word are not looked for in the middle of a line.
        self._bare_words = tuple(h for h in self._heads if h.startswith(formats.BEFORE_NAME))
        self._longest_head = max(map(len, self._heads))

    def split(self, text: str) -> tuple[str, list[ToolCall]]:
        """Where text stands on both sides of calls, a line end takes their place."""
        pieces: list[str] = []
        calls: list[ToolCall] = []
        start = position = 0  # `start` is where the present piece of content began
        while found := _POSSIBLE_START.search(text, position):
            piece = text[start : found.start()].rstrip()
            if piece and not self._after_text:
                break
            try:
                run, start = self._read_run(text, found.start())
            except _NoCall as failure:
                position = max(failure.position, found.end())
            else:
                pieces, calls, position = [*pieces, piece], calls + run, start
        if not calls or (len(calls) > 1 and not self._is_parallel):
            return text, []
        return "\n".join(filter(None, [*pieces, text[start:].rstrip()])), calls

    def certain_content(self, text: str, known: int) -> int:
        """How much of an unfinished answer is content however it goes on. `known` already is."""
        if known and not self._after_text:
            return len(text.rstrip())
        end = len(text)
        for found in _POSSIBLE_START.finditer(text, known):
            start = "".join(text[found.start() :].split(maxsplit=self._longest_head))
            if start.startswith(self._heads) or any(h.startswith(start) for h in self._heads):
                end = found.start()
                break
        return len(text[:end].rstrip())

    def unfit_call(self, content: str) -> str | None:
        """What is wrong with a call that `split` left, in the style that the grammar constrains."""
        for found in re.finditer(rf"[<{{\[]|{self._own_head.pattern}", content):
            at = found.start()
            if self._own_head.match(content, at) or _ARGUMENTS_FIRST.match(content, at):
                try:
                    self._read_call(content, at, [])
                except _NoCall as failure:
                    if cause := failure.__cause__:
                        return f"a call to {failure.name} does not fit its schema: {cause}"
        return None

    def _read_run(self, text: str, position: int) -> tuple[list[ToolCall], int]:
        """The calls that start here, up to the end of the text or to a closer, and that end."""
        calls: list[ToolCall] = []
        position = _skip(self._between_calls, text, position)
        while True:
            is_list = text.startswith("[", position) and not self._own_head.match(text, position)
            end = (self._read_list if is_list else self._read_call)(text, position, calls)
            position = _skip(self._between_calls, text, end)
            if position == len(text):
                return calls, position
            if text.startswith(self._bare_words, position):
                continue
            if self._closer and (closer := text.find(self._closer, end, position)) >= 0:
                return calls, _skip(_BLANKS, text, closer + len(self._closer))

    def _read_list(self, text: str, position: int, calls: list[ToolCall]) -> int:
        position = _skip(_LIST_START, text, position)
        while True:
            position = self._read_call(text, position, calls)
            if not (after := _LIST_NEXT.match(text, position)):
                raise _NoCall(position)
            position = after.end()
            if after[1]:
                return position

    def _read_call(self, text: str, position: int, calls: list[ToolCall]) -> int:
        """Append the call that starts here, and return where it ends."""
        kinds = (self._own_head, _JSON_HEAD, _ARGUMENTS_FIRST, _PYTHON_HEAD)
        head = next(filter(None, (each.match(text, position) for each in kinds)), None)
        if head is None or (name := _name_of(text, head)) not in self._schemas:
            raise _NoCall(position)
        end = head.end()
        try:
            arguments, end = self._read_arguments(text, head)
            validate(arguments, self._schemas[name])
            encoded = json.dumps(arguments, ensure_ascii=False)
            encoded.encode()  # an escape may have spelled a lone surrogate
        except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError) as error:
            raise _NoCall(end, name) from error
        calls.append(ToolCall(name, encoded))
        return end

    def _read_arguments(self, text: str, head: re.Match[str]) -> tuple[Any, int]:
        if head.re is _PYTHON_HEAD:
            return _python_arguments(text, head.end())
        if head.re is _TAG_HEAD:
            return tagged_arguments(self._schemas[head["name"]]).read(text, head.end())
        if head.re is _QUOTED_HEAD:
            return read_quoted(text, head.end(), self._quote)
        arguments, end = ARGUMENTS_DECODER.raw_decode(text, head.end())
        if head.re is _ARGUMENTS_FIRST:
            end = _skip(_NAME_LAST, text, end)
        elif head.re is not _JSON_HEAD:
            return arguments, end
        if closing := _JSON_END.match(text, end):
            return arguments, closing.end()
        raise ValueError("the call has other keys")


def _name_of(text: str, head: re.Match[str]) -> str:
    """That of the tool which is called, or nothing."""
    if head.re is not _ARGUMENTS_FIRST:
        return head["name"]
    try:
        after = _NAME_LAST.match(text, DECODER.raw_decode(text, head.end())[1])
    except (ValueError, RecursionError):
        return ""
    return after["name"] if after else ""


def _heads(name: str, style: str) -> list[str]:
    """The ways in which a call can start, without whitespace."""
    kinds = ("", '"type":"function",')
    in_json = [
        f'{{{kind}"name":"{name}","{key}"' for kind in kinds for key in formats.ARGUMENT_KEYS
    ]
    in_json += [f'{{{kind}"{key}":{{' for kind in kinds for key in formats.ARGUMENT_KEYS]
    own = {"tags": [f"<function={name}>"], "quoted": [f"{formats.BEFORE_NAME}{name}{{"]}
    heads = [*in_json, *own.get(style, ()), f"{name}("]
    return [bracket + head for head in heads for bracket in ("", "[")]


def _skip(pattern: re.Pattern[str], text: str, position: int) -> int:
    found = pattern.match(text, position)
    return found.end() if found else position


def _python_arguments(text: str, start: int) -> tuple[Any, int]:
    depth = 1
    for piece in _PYTHON_PIECE.finditer(text, start):
        depth += (piece[0] == "(") - (piece[0] == ")")
        if depth == 0:
            break
    else:
        raise ValueError("the call is not closed")
    call = _JsonWords().visit(ast.parse(f"f({text[start : piece.end()]}", mode="eval")).body
    if not isinstance(call, ast.Call) or call.args or not all(k.arg for k in call.keywords):
        raise ValueError("every argument needs a name")
    arguments = unrepeated([(str(k.arg), ast.literal_eval(k.value)) for k in call.keywords])
    return DECODER.decode(json.dumps(arguments)), piece.end()


class _JsonWords(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.AST:
        return ast.Constant(_JSON_WORDS[node.id]) if node.id in _JSON_WORDS else node
