"""The grammar of an answer that may hold calls, in Lark.

It admits the slips that models make around a call's marks, since a mask that corrects one may turn
the model somewhere else. A call is spelled in the same small pieces as any JSON. llguidance's lexer
never backtracks, so one long piece would shut out a structured answer that merely starts like one.
"""

import json
from collections.abc import Callable

from samebits.chat.grammars.json_rules import WHITESPACE
from samebits.chat.thinking import channels
from samebits.chat.tools.declarations import ToolChoice
from samebits.chat.tools.formats import (
    ARGUMENT_KEYS,
    BEFORE_ARGUMENTS,
    BEFORE_ID,
    BEFORE_NAME,
    CallFormat,
)

Mark = Callable[[str], str]

_TERMINALS = [
    "TEXT: /(?s:.+)/",
    rf"GAP: /[ \t]{{1,40}}|{WHITESPACE}/",  # an indent may follow a piece that took the line end
    r"BLANKS: /[ \t\r\n]*/",
    "ID: /[a-zA-Z0-9_-]{1,64}/",
]
_COLON, _COMMA = 'GAP? ":" GAP?', 'GAP? "," GAP?'


def call_rules(choice: ToolChoice, call_format: CallFormat, has_answer: bool, mark: Mark) -> str:
    """They refer to the answer as `@answer`, and to tool i's arguments as `@arguments_i` or
    `tags_i`. Each style defines `call`, and `in_text` if a call needs no opener."""
    opener = mark(call_format.opener) if call_format.opener else ""
    closer = mark(call_format.closer) if call_format.closer else ""
    rules = _STYLES[call_format.style](choice, mark)
    may_be_bare = call_format.style in ("object", "tags", "quoted")

    # Llama 4's template puts both marks before the calls, and its models put one each side.
    opening = f"{opener} {closer}?" if closer and not call_format.needs_marks else opener
    closing = f"(GAP? {closer})?" if closer else ""
    others = f'({closing} (GAP? ";")? GAP? marked)*' if choice.is_parallel else ""
    marked = f"({opening} GAP?)?" if opener and may_be_bare else opener and f"{opening} GAP?"
    rules += [f"marked: {marked} call", f"more: {others} {closing} GAP?"]
    if choice.is_required or has_answer:
        start = "GAP? marked more" + ("" if choice.is_required else " | @answer")
        return "\n".join([f"start: {start}", *rules, *_TERMINALS])

    # Free text, until a call starts. A mark that is text starts none in the middle of a sentence.
    starts = ["in_text"] if may_be_bare else []
    if opener.startswith('"'):
        rules.append(rf"opened_line[lazy]: TEXT? {opener} /[ \t\r]*\n/")
        starts.append("opened_line GAP? call")
        if call_format.style == "name_first":
            rules.append(f"opened[lazy]: TEXT? {opener}")
            starts[-1] = "opened GAP? call"
        else:
            rules.append(rf"opened[lazy]: TEXT? {opener} /[ \t]*/ FIRST")
            starts.append("opened inside")
    elif opener:
        starts.append(f"TEXT? {opening} GAP? call")
    rules.append(f"first: {' | '.join(starts)}")
    # Text can go on only after a closer that the parser will see.
    is_visible = closer.startswith('"') or call_format.style == "quoted"
    is_closed = choice.is_parallel and call_format.needs_marks and is_visible
    earlier = f"(first {others} GAP? {closer})*" if is_closed else ""
    return "\n".join([f"start: {earlier} (TEXT? | first more)", *rules, *_TERMINALS])


def message_rules(choice: ToolChoice, call_format: CallFormat, mark: Mark) -> str:
    """One call on a channel, from after its role. Models put the recipient on either side of the
    channel, and also call from that of their thoughts."""
    named = (f'"{tool.name}" rest @arguments_{i}' for i, tool in enumerate(choice.tools))
    rules = [
        f'start: channel? " {call_format.opener}" ({" | ".join(named)}) GAP?',
        f'channel: {mark(channels.CHANNEL)} ("{channels.ASIDES}" | "{channels.THOUGHTS}")',
        f'kind: (" " | " "? {mark(channels.CONSTRAIN)}) ("json" | "code")',
        f"rest: channel? kind? {mark(channels.MESSAGE)} GAP?",
    ]
    return "\n".join([*rules, *_TERMINALS])


def _objects(choice: ToolChoice, mark: Mark) -> list[str]:
    names = [_string(tool.name) for tool in choice.tools]
    kind = f'{_string("type")} BLANKS ":" BLANKS {_string("function")} BLANKS "," BLANKS'
    return [
        *_object_rules(choice),
        'FIRST: "{"',
        'call: "{" inside',
        "inside: members",
        'last: GAP? "}"',
        f'NAME: TEXT? "{{" BLANKS ({kind})? {_string("name")} BLANKS ":" BLANKS',
        *(f'head_{i}[lazy]: NAME {name} BLANKS "," BLANKS KEY' for i, name in enumerate(names)),
        f"in_text: ({' | '.join(f'head_{i} given_{i}' for i in range(len(names)))}) last",
    ]


def _list(choice: ToolChoice, mark: Mark) -> list[str]:
    others = f'({_COMMA} "{{" members)*' if choice.is_parallel else ""
    return [
        *_object_rules(choice),
        'FIRST: "["',
        'call: "[" inside',
        f'inside: GAP? "{{" members {others} GAP? "]"',
        f'last: ({_COMMA} {_string("id")} {_COLON} "\\"" ID "\\"")? GAP? "}}"',
    ]


def _name_first(choice: ToolChoice, mark: Mark) -> list[str]:
    between = f"GAP? ({mark(BEFORE_ID)} ID GAP?)? ({mark(BEFORE_ARGUMENTS)} GAP?)?"
    named = (f'"{tool.name}" between @arguments_{i}' for i, tool in enumerate(choice.tools))
    return [f"between: {between}", f"call: {' | '.join(named)}"]


def _tags(choice: ToolChoice, mark: Mark) -> list[str]:
    names = list(enumerate(tool.name for tool in choice.tools))
    named = (f'"{name}>" tags_{i}' for i, name in names)
    return [
        'FIRST: "<function="',
        'call: "<function=" inside',
        f"inside: {' | '.join(named)}",
        *(rf'head_{i}[lazy]: (TEXT? "\n")? "<function={name}>"' for i, name in names),
        f"in_text: {' | '.join(f'head_{i} tags_{i}' for i, _ in names)}",
    ]


def _quoted(choice: ToolChoice, mark: Mark) -> list[str]:
    """A head in the text ends with the first name that it meets, which may start a longer one."""
    names = [tool.name for tool in choice.tools]
    starts = [min(filter(name.startswith, names), key=len) for name in names]
    heads = {start: f"head_{i}" for i, start in enumerate(starts)}
    named = (f'"{name}" @arguments_{i}' for i, name in enumerate(names))
    in_text = (
        f'{heads[start]} "{name.removeprefix(start)}" @arguments_{i}'
        for i, (name, start) in enumerate(zip(names, starts, strict=True))
    )
    return [
        f'call: "{BEFORE_NAME}" ({" | ".join(named)})',
        *(rf'{head}[lazy]: (TEXT? "\n")? "{BEFORE_NAME}{start}"' for start, head in heads.items()),
        f"in_text: {' | '.join(in_text)}",
    ]


_STYLES = {
    "object": _objects,
    "list": _list,
    "name_first": _name_first,
    "tags": _tags,
    "quoted": _quoted,
}


def _object_rules(choice: ToolChoice) -> list[str]:
    """`members` is a call as a JSON object, after its first brace. It ends with `last`."""
    numbers = range(len(choice.tools))
    names = [f"{_string('name')} {_COLON} {_string(tool.name)}" for tool in choice.tools]
    orders = [
        f"{names[i]} {_COMMA} KEY given_{i} | KEY given_{i} {_COMMA} {names[i]}" for i in numbers
    ]
    return [
        f"KEY: {' | '.join(map(_string, ARGUMENT_KEYS))}",
        f"kind: {_string('type')} {_COLON} {_string('function')} {_COMMA}",
        f"members: GAP? kind? ({' | '.join(orders)}) last",
        *(f"given_{i}: {_COLON} @arguments_{i}" for i in numbers),
    ]


def _string(text: str) -> str:
    """The Lark literal that matches this text as a JSON string."""
    return json.dumps(json.dumps(text))
