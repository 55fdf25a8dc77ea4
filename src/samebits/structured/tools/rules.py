"""The grammar of an answer that may hold calls, in Lark.

A call is spelled in the same small pieces as llguidance's JSON. Its lexer never backtracks, so one
long piece would shut out a structured answer that merely starts like a call.
"""

import json
from collections.abc import Callable

from samebits.structured.forms import WHITESPACE
from samebits.structured.tools.declarations import ToolChoice
from samebits.structured.tools.formats import ARGUMENT_KEYS, BEFORE_ARGUMENTS, BEFORE_ID, CallFormat


def call_rules(
    choice: ToolChoice, call_format: CallFormat, has_answer: bool, has_token: Callable[[str], bool]
) -> str:
    """They refer to the arguments of tool i as `@arguments_i`, and to the answer as `@answer`."""

    def mark(text: str | None) -> str:
        if text and has_token(text):
            return text
        return json.dumps(text) if text and call_format.needs_marks else ""

    opener, closer = mark(call_format.opener), mark(call_format.closer)
    if call_format.needs_marks:
        opening, closing = f'{opener} "\\n"', f'"\\n" {closer}'
        call, separator = "marked", '"\\n"'
    else:  # Llama 4's template puts both marks before the calls, and its models put one each side
        opening = f"{opener} {closer and closer + '?'}"
        closing = closer and f"{closer}?"
        call, separator = f"marked | bare {closing}", '";"? (SPACE | "\\n")?'
    numbers = range(len(choice.tools))
    names = [_string(tool.name) for tool in choice.tools]
    rules = [
        *_object_rules(choice, call_format.key),
        f"marked: {opening} bare {closing}",
        f"call: {call}",
        f"more: ({separator} call)*" if choice.is_parallel else 'more: ""',
    ]
    if choice.is_required:
        return "\n".join(["start: call more", *rules])
    if has_answer:
        return "\n".join(["start: call more | @answer", *rules])

    # Free text, until a control token or the head of a call to one of the tools ends it.
    after_token = "| TEXT? marked more" if opener and has_token(opener) else ""
    keys = " | ".join(map(_string, ARGUMENT_KEYS))
    rules += [
        "TEXT: /(?s:.+)/",
        r"GAP: /[ \t\r\n]*/",
        f'TYPE: {_string("type")} GAP ":" GAP {_string("function")} GAP "," GAP',
        f'NAME: TEXT? "{{" GAP TYPE? {_string("name")} GAP ":" GAP',
        *(f'head_{i}[lazy]: NAME {names[i]} GAP "," GAP ({keys})' for i in numbers),
        f"in_text: {' | '.join(f'head_{i} rest_{i}' for i in numbers)}",
    ]
    closed = f"({closing})?" if closing else ""
    return "\n".join([f"start: TEXT? | in_text {closed} more {after_token}", *rules])


def opened_call_rules(
    choice: ToolChoice,
    call_format: CallFormat,
    has_answer: bool,
    control_token: Callable[[str], str | None],
) -> str:
    """For the styles in which only the opener starts a call. Tags also refer to `tags_i`."""

    def mark(text: str | None) -> str:
        return (control_token(text) or json.dumps(text)) if text else ""

    opener, names = mark(call_format.opener), [tool.name for tool in choice.tools]
    if call_format.style == "list":
        own_id = f'(SPACE? "," SPACE? {_string("id")} SPACE? ":" SPACE? "\\"" ID "\\"")?'
        others = '("," SPACE? bare)*' if choice.is_parallel else ""
        rules = _object_rules(choice, call_format.key, own_id)
        rules.append(f'calls: SPACE? "[" bare {others} "]"')
    else:
        if call_format.style == "name_first":
            own_id = f"({mark(BEFORE_ID)} ID)?" if control_token(BEFORE_ID) else ""
            ending, separator = f"{own_id} {mark(BEFORE_ARGUMENTS)} @arguments_", ""
            named = [f"{json.dumps(name)} {ending}{i}" for i, name in enumerate(names)]
        else:
            ending, separator = f'"</function>\\n" {mark(call_format.closer)}', '"\\n"'
            named = [f'"\\n<function={name}>\\n" tags_{i} {ending}' for i, name in enumerate(names)]
        others = f"({separator} {opener} call)*" if choice.is_parallel else ""
        rules = [f"call: {' | '.join(named)}", f"calls: call {others}"]
    rules += ["TEXT: /(?s:.+)/", "ID: /[a-zA-Z0-9]{1,64}/"]

    if choice.is_required or has_answer:
        start = f"{opener} calls" + ("" if choice.is_required else " | @answer")
    elif control_token(call_format.opener or ""):
        start = f"TEXT? | TEXT? {opener} calls"
    else:
        start = "TEXT? | opened calls"
        rules.append(f"opened[lazy]: TEXT? {opener}")
    return "\n".join([f"start: {start}", *rules])


def _object_rules(choice: ToolChoice, key: str, last: str = "") -> list[str]:
    """`bare` is a call as a JSON object, and `rest_i` what follows the key of its arguments."""
    names = list(enumerate(_string(tool.name) for tool in choice.tools))
    named = (f'{name} SPACE? "," SPACE? {_string(key)} rest_{i}' for i, name in names)
    return [
        f"SPACE: /{WHITESPACE}/",
        f'bare: "{{" SPACE? {_string("name")} SPACE? ":" SPACE? ({" | ".join(named)})',
        *(f'rest_{i}: SPACE? ":" SPACE? @arguments_{i} {last} SPACE? "}}"' for i, _ in names),
    ]


def _string(text: str) -> str:
    """The Lark literal that matches this text as a JSON string."""
    return json.dumps(json.dumps(text))
