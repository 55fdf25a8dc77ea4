"""A turn made of messages, each with a header that says whether it is a thought, a call or text.

    <|start|>assistant<|channel|>analysis<|message|>A thought<|end|>
    <|start|>assistant<|channel|>commentary to=functions.f json<|message|>{"x": 1}

A call is handed on as a line of the answer: its recipient, a space and its arguments.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import regex  # type: ignore[import-untyped]

from samebits.chat.prompts.tokenizer import Tokenizer
from samebits.chat.thinking.base import Divider, Thinking
from samebits.chat.thinking.portions import Kind, Portions
from samebits.engine.forward.sampler import token_mask
from samebits.engine.requests.request import Grammar, Matcher, Tokens
from samebits.util.arrays import IntArray
from samebits.util.validation import field_error

MARKS = START, CHANNEL, CONSTRAIN, MESSAGE, END = (
    "<|start|>",
    "<|channel|>",
    "<|constrain|>",
    "<|message|>",
    "<|end|>",
)
THOUGHTS, ASIDES, ANSWERS = "analysis", "commentary", "final"
_ROLE = "assistant"

# Models repeat and reorder the parts of a header. A NUL stands before each control token.
_HEADER = regex.compile(
    rf"(?:\s*+(?:\0{regex.escape(START)}\s*+(?:{_ROLE})?|to=(?P<to>[\w.:/-]*+)|\?"
    rf"|\0{regex.escape(CHANNEL)}\s*+(?P<channel>{THOUGHTS}|{ASIDES}|{ANSWERS}|)"
    rf"|\0{regex.escape(CONSTRAIN)}\s*+[\w-]*+|(?<=\s)(?:json|code)))*\s*+"
)


@dataclass(frozen=True)
class CallOrAnswer:
    """The grammars of a request that may call tools."""

    call: Grammar  # of a message after its role
    answer: Grammar | None
    is_required: bool

    def start(self) -> Matcher:
        return self.call.start()


@dataclass(frozen=True, kw_only=True)
class Channels(Thinking):
    is_answering: bool = False  # the prompt ends within a message
    lacks_role: bool = False  # it ends between two

    def after(self, prompt: Sequence[int], is_continued: bool) -> Self:
        lacks_role = tuple(prompt[-len(self.role) :]) != self.role
        return replace(self, is_answering=is_continued, lacks_role=lacks_role)

    def prelude(self) -> Callable[[int], bool]:
        place = _Place(self)
        return lambda token: place.advance(token) in (None, Kind.THOUGHT)

    def before(self, answer: Grammar | None, width: int, end_tokens: Iterable[int]) -> Grammar:
        calls = answer if isinstance(answer, CallOrAnswer) else None
        form = calls.answer if calls else answer
        headers = [f"{ANSWERS}{kind}" for kind in ("", f" {CONSTRAIN}json")]
        if calls and calls.is_required:
            if self.is_answering:
                problem = "is set, and this model cannot call a tool from within its answer"
                raise field_error("continue_final_message", problem)
            headers = []
        elif calls and not form:
            headers.append(ASIDES)
        thought, *texts = (self._spell(f"{CHANNEL}{h}{MESSAGE}") for h in [THOUGHTS, *headers])
        anything = token_mask(slice(None), width)
        strays = [self.tokenizer.special_ids[mark] for mark in MARKS if mark != END]
        in_text = anything & ~token_mask(strays if answer else (), width)
        in_thought = in_text & ~token_mask(end_tokens, width)
        return _Turn(self, self.role, thought, texts, calls, form, in_text, in_thought, width)

    def divider(self, hides_special: bool) -> Divider:
        return _Messages(self, hides_special)

    @property
    def role(self) -> Tokens:
        return self._spell(START + _ROLE)

    def _spell(self, text: str) -> Tokens:
        return tuple(self.tokenizer.encode(text))


def has_marks(tokenizer: Tokenizer) -> bool:
    return all(mark in tokenizer.special_ids for mark in MARKS)


class _Place:
    """One choice's place in its turn. Masks, stops and the split of the text all go by this."""

    def __init__(self, channels: Channels) -> None:
        self.kind = Kind.TEXT if channels.is_answering else None  # None within a header
        self.recipient = ""
        self.spent = 0  # of the budget
        self._tokenizer = channels.tokenizer
        self._header = ""

    def advance(self, token: int) -> Kind | None:
        """What the token is part of, or None for a header or an end. A header also ends at the
        first token that cannot belong to one, and also starts without an end before it."""
        piece = self._tokenizer.decode([token])
        mark = piece if self._tokenizer.is_special(token) else None
        if mark == END or (self.kind and mark in (START, CHANNEL)):
            self.spent += self.kind is Kind.THOUGHT
            self.kind, self._header = None, ""
        if self.kind is None:
            if mark == END:
                return None
            if _HEADER.fullmatch(longer := self._header + "\0" * bool(mark) + piece, partial=True):
                self._header = longer
                return None
            self._open()
            if mark == MESSAGE:
                return None
        self.spent += self.kind is Kind.THOUGHT
        return self.kind

    def _open(self) -> None:
        header = _HEADER.match(self._header)
        self.recipient = "" if header["to"] in (None, _ROLE) else header["to"]
        is_text = header["channel"] in (None, ASIDES, ANSWERS)
        self.kind = Kind.CALL if self.recipient else Kind.TEXT if is_text else Kind.THOUGHT


class _Messages:
    """A line end stands between two thoughts, or two messages of the answer."""

    def __init__(self, channels: Channels, hides_special: bool) -> None:
        self.tokens = 0
        self._place = _Place(channels)
        self._portions = Portions(channels.tokenizer, hides_special)
        self._header_tokens = 0
        self._opened: set[bool] = set()  # whether each message so far was a thought

    def add(self, token: int) -> None:
        place, was = self._place, self._place.kind
        kind = place.advance(token)
        self._header_tokens = 0 if was else self._header_tokens + 1
        if was is Kind.THOUGHT:
            self.tokens += 1
        elif place.kind and not was:
            is_thought = place.kind is Kind.THOUGHT
            self.tokens += self._header_tokens * is_thought
            recipient = f"to={place.recipient} " if place.recipient else ""
            self._portions.lead = "\n" * (is_thought in self._opened) + recipient
            self._opened.add(is_thought)
        self._portions.add(token, kind)

    def take(self, text: str, is_last: bool) -> tuple[str, str]:
        return self._portions.take(text, is_last)


@dataclass(frozen=True)
class _Turn:
    channels: Channels
    role: Tokens
    thought: Tokens  # the header of one
    texts: Sequence[Tokens]  # the headers that text may have
    calls: Grammar | None
    answer: Grammar | None
    in_text: IntArray  # masks
    in_thought: IntArray
    width: int

    def start(self) -> Matcher:
        return _TurnMatcher(self)


class _TurnMatcher:
    """A header follows all the ways that are open to it, until its tokens leave one."""

    _is_free: bool  # nothing constrains this header
    _role: Tokens  # what is left to write of that,
    _headers: list[Tokens]  # and of each fixed header that is still possible
    _call: Matcher | None  # while the message may be a call

    def __init__(self, turn: _Turn) -> None:
        self._turn, self._place = turn, _Place(turn.channels)
        self._answer = turn.answer.start() if turn.answer else None
        self._begin_header(turn.channels.lacks_role)

    def allowed(self) -> IntArray:
        turn, kind = self._turn, self._place.kind
        if kind is Kind.THOUGHT:
            end = turn.channels.tokenizer.special_ids[END]
            return token_mask([end], turn.width) if self._is_spent else turn.in_thought
        if body := self._body:
            return body.allowed()
        if kind or self._is_free:
            return turn.in_text
        if self._role:
            return token_mask(self._role[:1], turn.width)
        onward = token_mask([header[0] for header in self._headers], turn.width)
        return onward | self._call.allowed() if self._call else onward

    def advance(self, token: int) -> None:
        was, body = self._place.kind, self._body
        self._place.advance(token)
        if body:
            body.advance(token)
        elif token == self._turn.channels.tokenizer.special_ids[END]:
            self._begin_header(lacks_role=True)
        elif was:
            self._is_free = self._place.kind is None  # only a turn without a constraint can stray
        elif self._role:
            self._role = self._role[1:]
        else:
            self._headers = [header[1:] for header in self._headers if header[:1] == (token,)]
            if self._call and self._call.allowed()[token // 32] >> token % 32 & 1:
                self._call.advance(token)
            else:
                self._call = None

    def forced(self) -> list[int]:
        return body.forced() if (body := self._body) else []

    def is_answer(self, token: int) -> bool:
        return self._place.kind is Kind.TEXT

    def _begin_header(self, lacks_role: bool) -> None:
        turn = self._turn
        self._is_free = not (turn.calls or turn.answer or self._is_spent)
        self._role = turn.role if lacks_role else ()
        self._headers = [*turn.texts, *([] if self._is_spent else [turn.thought])]
        self._call = turn.calls.start() if turn.calls else None

    @property
    def _body(self) -> Matcher | None:
        """That of the message which is being written, if it has a grammar."""
        kind = self._place.kind
        return self._call if kind is Kind.CALL else self._answer if kind is Kind.TEXT else None

    @property
    def _is_spent(self) -> bool:
        budget = self._turn.channels.budget
        return budget is not None and self._place.spent >= budget
