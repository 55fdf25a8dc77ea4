"""The constraint of a request that may call tools."""

import collections
import hashlib
import json
from dataclasses import dataclass, replace
from typing import Any

from samebits.chat.grammars.compiler import Compiler
from samebits.chat.grammars.constraint import StructuredAnswer
from samebits.chat.grammars.forms import Form, JsonForm, enforceable
from samebits.chat.grammars.schema import Schema, read_schema
from samebits.chat.grammars.validator import broken_rule
from samebits.chat.thinking import channels
from samebits.chat.tools.declarations import Tool, ToolChoice
from samebits.chat.tools.formats import CallFormat
from samebits.chat.tools.parser import CallParser, ToolCall
from samebits.chat.tools.quoted import QuotedForm
from samebits.chat.tools.rules import call_rules, message_rules
from samebits.chat.tools.tags import tagged_arguments
from samebits.engine.requests.request import Grammar
from samebits.engine.requests.ticket import Listener, TokenEvent
from samebits.outputs import CompletionOutput
from samebits.util.validation import field_error


@dataclass
class _Streamed:
    text: str = ""
    sent: int = 0


class ToolCalling:
    def __init__(
        self,
        choice: ToolChoice,
        call_format: CallFormat,
        answer: StructuredAnswer | None,
        salt: str | None,
    ) -> None:
        self._choice = choice
        self._format = call_format
        self._answer = answer
        self.opener = call_format.opener or '{"name"'
        self._schemas = {tool.name: _schema_of(tool, salt) for tool in choice.tools}
        may_write_text = not choice.is_required and answer is None
        self._parser = CallParser(self._schemas, choice.is_parallel, may_write_text, call_format)
        # In those styles, nothing else sets a name off from the text before it, or ends a string.
        self.needs_special_tokens = call_format.style in ("name_first", "quoted")

    def compile(self, compiler: Compiler, salt: bytes) -> Grammar:
        if self._format.style == "channels":
            return self._on_channels(compiler, salt)
        quote = self._format.quote and _control(compiler, self._format.quote)
        parts: dict[str, Form] = {"answer": self._answer.form} if self._answer else {}
        rules = [call_rules(self._choice, self._format, bool(parts), compiler.mark)]
        for i, schema in enumerate(self._schemas.values()):
            parts[f"arguments_{i}"] = QuotedForm(schema, quote) if quote else JsonForm(schema)
            if self._format.style == "tags":
                own_rules, own = tagged_arguments(schema).grammar(f"tags_{i}", f"arguments_{i}")
                rules, parts = rules + own_rules, parts | own
        return compiler.compile("\n".join(rules), parts, "tools", salt)

    def are_calls(self, text: str) -> bool:
        """Whether the text is valid calls and nothing else."""
        content, calls = self._parser.split(text)
        return bool(calls) and not content

    def watch(self, listener: Listener) -> Listener:
        choices: dict[int, _Streamed] = collections.defaultdict(_Streamed)

        def hold_calls_back(event: TokenEvent) -> None:
            choice, reason = choices[event.index], event.finish_reason
            choice.text += event.text
            if reason is None:
                content, end = choice.text, self._parser.certain_content(choice.text, choice.sent)
            else:
                content, calls = self._split(choice.text, reason)
                end, reason = len(content), "tool_calls" if calls else reason
            piece, choice.sent = content[choice.sent : end], end
            listener(replace(event, text=piece, finish_reason=reason))

        return hold_calls_back

    def read(self, output: CompletionOutput, is_whole: bool) -> CompletionOutput:
        content, calls = self._split(output.text, output.finish_reason)
        if not calls:
            return self._answer.read(output, is_whole) if self._answer else output
        shaped = [
            _openai_shape(call, output, number, self._format.id_length)
            for number, call in enumerate(calls)
        ]
        return replace(output, text=content, tool_calls=shaped, finish_reason="tool_calls")

    def fault(self, output: CompletionOutput) -> str | None:
        if self._answer is None or output.tool_calls:
            return self._parser.unfit_call(output.text)
        fault = self._answer.fault(output)  # a sound answer may look like a call
        return fault and (self._parser.unfit_call(output.text) or fault)

    def doubts(self, output: CompletionOutput) -> list[str]:
        calls = [(c["function"]["name"], c["function"]["arguments"]) for c in output.tool_calls]
        return [
            f"a call to {name} {fault}"
            for name, arguments in calls
            if (fault := broken_rule(json.loads(arguments), self._schemas[name]))
        ]

    def _on_channels(self, compiler: Compiler, salt: bytes) -> Grammar:
        marks = {mark: _control(compiler, mark) for mark in channels.MARKS}
        rules = message_rules(self._choice, self._format, marks.__getitem__)
        parts = {f"arguments_{i}": JsonForm(each) for i, each in enumerate(self._schemas.values())}
        answer = self._answer.compile(compiler, salt) if self._answer else None
        call = compiler.compile(rules, parts, "tools", salt)
        return channels.CallOrAnswer(call, answer, self._choice.is_required)

    def _split(self, text: str, finish_reason: str) -> tuple[str, list[ToolCall]]:
        """An answer that was cut off may have meant to go on, so none of its calls counts."""
        return (text, []) if finish_reason == "length" else self._parser.split(text)


def _control(compiler: Compiler, text: str) -> str:
    if (mark := compiler.mark(text)).startswith('"'):
        problem = (
            f"cannot be called: the chat template needs the token {text}, which the model lacks"
        )
        raise field_error("tools", problem)
    return mark


def _schema_of(tool: Tool, salt: str | None) -> Schema:
    schema = read_schema(tool.parameters, tool.param, tool.is_strict, salt)
    return schema if tool.is_strict else enforceable(schema)


def _openai_shape(
    call: ToolCall, output: CompletionOutput, number: int, id_length: int | None
) -> dict[str, Any]:
    unique = hashlib.sha256(f"{output.digest}/{output.index}/{number}".encode()).hexdigest()
    function = {"name": call.name, "arguments": call.arguments}
    call_id = unique[:id_length] if id_length else f"call_{unique[:24]}"
    return {"id": call_id, "type": "function", "function": function}
