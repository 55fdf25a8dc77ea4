"""An answer as content, followed by the calls that run to its end.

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

from samebits.structured.schema import Schema
from samebits.structured.tools.formats import (
    ARGUMENT_KEYS,
    BARE,
    BEFORE_ARGUMENTS,
    BEFORE_ID,
    MARKS,
    CallFormat,
)
from samebits.structured.tools.tags import tagged_arguments
from samebits.structured.validator import DECODER, validate

_JSON_HEAD = re.compile(
    r'\{\s*(?:"type"\s*:\s*"function"\s*,\s*)?"name"\s*:\s*"([^"]*)"\s*,\s*'
    rf'"(?:{"|".join(ARGUMENT_KEYS)})"\s*:\s*'
)
_JSON_END = re.compile(r"\s*\}")
_JSON_END_WITH_ID = re.compile(r'(?:\s*,\s*"id"\s*:\s*"\w*")?\s*\}')
_TAG_HEAD = re.compile(r"<function=([\w.:/-]+)>\s*")
_AFTER_NAME = rf"(?:{re.escape(BEFORE_ID)}\w*)?{re.escape(BEFORE_ARGUMENTS)}\s*"
_LIST_START = re.compile(r"\[\s*")
_LIST_NEXT = re.compile(r"\s*(?:(\])|,\s*)")
_PYTHON_HEAD = re.compile(r"([\w.:/-]+)\(")
_PYTHON_PIECE = re.compile(r""""(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+'|[()]""", re.DOTALL)
# A call in Python style with no bracket before it has to start a line or a sentence.
_POSSIBLE_START = re.compile(r"[<{\[]|(?:^|(?<=[.!?] ))[\w.:/-]", re.MULTILINE)
_JSON_WORDS = {"true": True, "false": False, "null": None}


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: str  # JSON, spaced alike however the model wrote it


class _NoCall(Exception):
    def __init__(self, position: int) -> None:
        self.position = position  # how far the text was read


class CallParser:
    def __init__(
        self,
        schemas: Mapping[str, Schema],
        is_parallel: bool,
        after_text: bool,
        call_format: CallFormat = BARE,
    ) -> None:
        """Without `after_text`, an answer is either all calls or all content."""
        self._schemas = schemas
        self._is_parallel = is_parallel
        self._after_text = after_text
        self._style = style = call_format.style
        marks = [*MARKS, *filter(None, [call_format.opener, call_format.closer])]
        self._between_calls = re.compile(rf"(?:\s|;|{'|'.join(map(re.escape, marks))})*")
        name_first = rf"(?<={re.escape(call_format.opener or '')})([\w.:/-]+){_AFTER_NAME}"
        own_heads = {"tags": _TAG_HEAD, "name_first": re.compile(name_first)}
        self._own_head = own_heads.get(style, _JSON_HEAD)  # that of calls which are constrained
        self._heads = (*marks, *(head for name in schemas for head in _heads(name, style)))
        self._longest_head = max(map(len, self._heads))

    def split(self, text: str) -> tuple[str, list[ToolCall]]:
        position = 0
        while found := _POSSIBLE_START.search(text, position):
            content = text[: found.start()].rstrip()
            if content and not self._after_text:
                break
            try:
                calls = self._calls_to_end(text, found.start())
            except _NoCall as failure:
                position = max(failure.position, found.end())
            else:
                return (content, calls) if self._is_parallel or len(calls) == 1 else (text, [])
        return text, []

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
        for head in self._own_head.finditer(content):
            try:
                self._read_call(content, head.start(), [])
            except _NoCall as failure:
                if failure.__cause__:
                    return f"a call to {head[1]} does not fit its schema: {failure.__cause__}"
        return None

    def _calls_to_end(self, text: str, position: int) -> list[ToolCall]:
        calls: list[ToolCall] = []
        while (position := _skip(self._between_calls, text, position)) < len(text) or not calls:
            if text.startswith("[", position):
                position = self._read_list(text, position, calls)
            else:
                position = self._read_call(text, position, calls)
        return calls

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
        heads = (each.match(text, position) for each in (self._own_head, _JSON_HEAD, _PYTHON_HEAD))
        head = next(filter(None, heads), None)
        if head is None or head[1] not in self._schemas:
            raise _NoCall(position)
        end = head.end()
        try:
            arguments, end = self._read_arguments(text, head)
            validate(arguments, self._schemas[head[1]])
            encoded = json.dumps(arguments, ensure_ascii=False)
            encoded.encode()  # an escape may have spelled a lone surrogate
        except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError) as error:
            raise _NoCall(end) from error
        calls.append(ToolCall(head[1], encoded))
        return end

    def _read_arguments(self, text: str, head: re.Match[str]) -> tuple[Any, int]:
        if head.re is _PYTHON_HEAD:
            return _python_arguments(text, head.end())
        if head.re is _TAG_HEAD:
            return tagged_arguments(self._schemas[head[1]]).read(text, head.end())
        arguments, end = DECODER.raw_decode(text, head.end())
        if head.re is not _JSON_HEAD:
            return arguments, end
        if closing := (_JSON_END_WITH_ID if self._style == "list" else _JSON_END).match(text, end):
            return arguments, closing.end()
        raise ValueError("the call has other keys")


def _heads(name: str, style: str) -> list[str]:
    """The ways in which a call can start, without whitespace."""
    kinds = ("", '"type":"function",')
    in_json = [f'{{{kind}"name":"{name}","{key}"' for kind in kinds for key in ARGUMENT_KEYS]
    in_tags = [f"<function={name}>"] if style == "tags" else []
    return [bracket + head for head in [*in_json, *in_tags, f"{name}("] for bracket in ("", "[")]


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
    arguments = {keyword.arg: ast.literal_eval(keyword.value) for keyword in call.keywords}
    return DECODER.decode(json.dumps(arguments)), piece.end()


class _JsonWords(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.AST:
        return ast.Constant(_JSON_WORDS[node.id]) if node.id in _JSON_WORDS else node
