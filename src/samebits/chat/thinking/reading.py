"""A thought between two marks, before the answer: whether to expect it, and where it ends."""

import codecs
import copy
import enum
import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Self

from samebits.chat.prompts.tokenizer import Tokenizer
from samebits.chat.thinking.base import Divider, Thinking
from samebits.chat.thinking.marks import Calls, CallsInThought, Mark, Ways
from samebits.chat.thinking.portions import Kind, Portions
from samebits.engine.forward.sampler import token_mask
from samebits.engine.requests.request import Grammar, Matcher, Tokens
from samebits.families.family import ThinkingMarks
from samebits.util.arrays import IntArray

_LONGEST_GAP = 2  # tokens; under a grammar, more would let a model put its answer off for ever
_PROMPT_END = 32  # tokens that hold a mark and the blanks after it, however it is spelled


@dataclass(frozen=True, kw_only=True)
class MarkedThinking(Thinking):
    opener: Mark
    closer: Mark
    heading: Tokens  # which may follow the opener
    line_ends: frozenset[int]  # the tokens of the gap between the closer and the answer
    is_open: bool = False  # by the prompt; otherwise the answer's first tokens may open it
    recurs: bool  # the model may think again within its answer
    is_over: bool = False  # the prompt leaves no room for a thought before the answer
    calls: Calls | None = None

    @classmethod
    def between(cls, marks: ThinkingMarks, tokenizer: Tokenizer) -> Self:
        line_ends = (tokenizer.single_token(text) for text in ("\n", "\n\n"))
        return cls(
            tokenizer=tokenizer,
            opener=Mark.of(marks.opener, tokenizer),
            closer=Mark.of(marks.closer, tokenizer),
            heading=tuple(tokenizer.encode(marks.heading)),
            line_ends=frozenset(token for token in line_ends if token is not None),
            recurs=marks.recurs,
        )

    def after(self, prompt: Sequence[int], is_continued: bool) -> Self | None:
        """Only the prompt's last turn counts, since a user may well ask what `<think>` means."""
        marks = self.opener.token, self.closer.token
        tokens = itertools.takewhile(
            lambda token: token in marks or not self.tokenizer.is_special(token),
            reversed(prompt if is_continued else prompt[-_PROMPT_END:]),
        )
        turn = b"".join(map(self.tokenizer.token_bytes, reversed([*tokens]))).rstrip()
        over = replace(self, is_over=True) if self.recurs else None
        if is_continued:
            is_open = turn.rfind(self.opener.text) > turn.rfind(self.closer.text)
            return replace(self, is_open=True) if is_open else over
        if turn.endswith(self.closer.text):
            return over
        heading = self.tokenizer.decode(self.heading).rstrip().encode()
        return replace(self, is_open=turn.endswith(self.opener.text + heading))

    def prelude(self) -> Callable[[int], bool]:
        return _Progress(self).advance

    def divider(self, hides_special: bool) -> Divider:
        return (_Thoughts if self.recurs else _Thought)(self, hides_special)

    def before(self, answer: Grammar | None, width: int, end_tokens: Iterable[int]) -> Grammar:
        ways = self.opener.ways_on, self.closer.ways_on  # found here, off the engine's thread
        return _ThinkingGrammar(self, answer, *ways, token_mask(slice(None), width), [*end_tokens])


class _Phase(enum.Enum):
    START = enum.auto()  # until the opener is whole, or cannot come; some repeat the prompt's
    THOUGHT = enum.auto()
    GAP = enum.auto()
    ANSWER = enum.auto()


class _Progress:
    """One choice's way to its answer. Masks, stops and the split of the text all go by this."""

    def __init__(self, thinking: MarkedThinking) -> None:
        self.phase = _Phase.ANSWER if thinking.is_over else _Phase.START
        self.begun = b""  # of the mark that would end this phase
        self.beyond: bytes | None = None  # if the last token completed that mark, what it added
        self.heading: Tokens = ()  # what may yet come of it
        self.is_heading = False  # the last token
        self.spent = 0  # of the budget
        self._thinking = thinking
        self._gap = 0

    @property
    def is_thinking(self) -> bool:
        return self.phase is _Phase.THOUGHT or (
            self.phase is _Phase.START and self._thinking.is_open
        )

    def advance(self, token: int) -> bool:
        """True if the token is known to come before the answer."""
        thinking, self.beyond = self._thinking, None
        self.is_heading = self.heading[:1] == (token,)
        self.heading = self.heading[1:] if self.is_heading else ()
        if self.is_heading:
            return True
        if self.phase is _Phase.START:
            if thinking.opener.goes_on_with(self.begun, token):
                self.begun, self.beyond = thinking.opener.read(self.begun, token)
                if self.beyond is not None:
                    self.phase, self.heading = _Phase.THOUGHT, thinking.heading
                return self.is_thinking
            self.phase = _Phase.THOUGHT if thinking.is_open else _Phase.ANSWER
        if self.phase is _Phase.THOUGHT:
            self.spent += 1
            self.begun, self.beyond = thinking.closer.read(self.begun, token)
            if self.beyond is not None:
                self.phase = _Phase.ANSWER if self.beyond.strip(b"\n") else _Phase.GAP
        elif self.phase is _Phase.GAP and token in thinking.line_ends:
            self._gap += 1
            self.phase = _Phase.GAP if self._gap < _LONGEST_GAP else _Phase.ANSWER
        else:
            self.phase = _Phase.ANSWER
            return False
        return True


class _Thought:
    def __init__(self, thinking: MarkedThinking, hides_special: bool) -> None:
        self.tokens = 0
        self._thinking, self._hides_special = thinking, hides_special
        self.progress = _Progress(thinking)
        self._calls = thinking.calls and CallsInThought(thinking.calls)
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")  # as the engine's
        self._text = ""  # that has been given to `take`
        # Offsets in the whole text. Those that are None are not known yet.
        self._length = self._start = self._sent = 0
        self._end: int | None = None
        self._answer: int | None = None
        if thinking.is_over:
            self._end = self._answer = 0
        self._call_starts: list[tuple[int, int]] = []  # each with the count of tokens before it

    def add(self, token: int) -> None:
        thinking, progress, was = self._thinking, self.progress, self.progress.phase
        if was is _Phase.ANSWER or (was is _Phase.GAP and token not in thinking.line_ends):
            progress.advance(token)
            return
        if self._ends_with_calls(token):
            return
        progress.advance(token)
        is_hidden = self._hides_special and thinking.tokenizer.is_special(token)
        piece = b"" if is_hidden else thinking.tokenizer.token_bytes(token)
        earlier, self._length = self._length, self._length + len(self._decoder.decode(piece))

        def span(mark: Mark, beyond: bytes) -> tuple[int, int]:
            """Of a mark that this token completes."""
            stop = self._length - len(codecs.utf_8_decode(beyond, "replace")[0])
            return (earlier, earlier) if is_hidden else (stop - len(mark.text), stop)

        if was is _Phase.GAP:
            self._answer = self._length
            return
        self.tokens += 1
        if progress.is_heading:
            self._start = self._sent = self._length
        elif progress.is_thinking:
            if progress.beyond is not None:
                self._start = self._sent = span(thinking.opener, progress.beyond)[1]
            elif self._calls and (beyond := self._calls.add(token)) is not None:
                self._call_starts.append((span(self._calls.opener, beyond)[0], self.tokens - 1))
        elif (beyond := progress.beyond) is not None:
            self._end, stop = span(thinking.closer, beyond)
            self._answer = stop + len(beyond) - len(beyond.lstrip(b"\n"))
        elif progress.phase is _Phase.ANSWER:
            self.tokens = self._end = self._answer = 0

    def take(self, text: str, is_last: bool) -> tuple[str, str]:
        if is_last and self._end is None and not self.progress.is_thinking:  # half an opener
            self.tokens = self._end = self._answer = 0
        self._text += text
        end = self._end
        if end is None:
            end = len(self._text) if is_last else self._certain_end()
        thought = self._text[self._sent : end].rstrip()
        has_begun = self._sent > self._start
        self._sent += len(thought)
        answer = "" if self._answer is None else self._text[self._answer :]
        if answer:
            self._answer = len(self._text)
        return thought if has_begun else thought.lstrip(), answer

    def _ends_with_calls(self, token: int) -> bool:
        calls = self._calls
        if not calls or self._end is not None or token not in calls.end_tokens:
            return False
        if (first := calls.first_whole()) is not None:
            self._end, self.tokens = self._call_starts[first]
            self._answer = self._end
        return first is not None

    def _certain_end(self) -> int:
        """What follows may yet be a mark, or a call that ends the thought."""
        if self.progress.phase is _Phase.START:
            return 0
        if self._call_starts:
            return self._call_starts[0][0]
        begun = max(len(self.progress.begun), len(self._calls.begun) if self._calls else 0)
        return self._length - begun


class _Thoughts:
    """Takes later thoughts out of the text, and leaves the rest to a `_Thought`."""

    def __init__(self, thinking: MarkedThinking, hides_special: bool) -> None:
        self.tokens = self._later_tokens = 0
        self._first = _Thought(thinking, hides_special)
        self._afresh = replace(thinking, is_open=False, is_over=False)
        self._later: _Progress | None = None  # within a later thought
        self._portions = Portions(thinking.tokenizer, hides_special)
        self._joint = ""  # between the first thought and the next

    def add(self, token: int) -> None:
        is_answering = self._first.progress.phase in (_Phase.GAP, _Phase.ANSWER)
        if is_answering and not self._later and token == self._afresh.opener.token:
            self._later, self._portions.lead = _Progress(self._afresh), "\n"
        if later := self._later:
            later.advance(token)
            is_mark = later.is_heading or later.beyond is not None
            self._portions.add(token, None if is_mark else Kind.THOUGHT)
            self._later_tokens += 1
            if not later.is_thinking:
                self._later, self._portions.lead = None, ""
        else:
            self._first.add(token)
            self._portions.add(token, Kind.TEXT)
        self.tokens = self._first.tokens + self._later_tokens

    def take(self, text: str, is_last: bool) -> tuple[str, str]:
        later, rest = self._portions.take(text, is_last)
        first, answer = self._first.take(rest, is_last)
        self._joint = "\n" if first else self._joint
        if later:
            later, self._joint = self._joint + later, ""
        return first + later, answer


@dataclass(frozen=True)
class _ThinkingGrammar:
    thinking: MarkedThinking
    answer: Grammar | None  # without one, only the budget constrains
    to_open: Ways
    to_close: Ways
    anything: IntArray  # a mask
    end_tokens: Sequence[int]

    def start(self) -> Matcher:
        return _ThinkingMatcher(self)

    def mask(self, tokens: Iterable[int]) -> IntArray:
        return self.anything & token_mask(tokens, 32 * len(self.anything))


class _ThinkingMatcher:
    def __init__(self, grammar: _ThinkingGrammar) -> None:
        self._grammar, self._thinking = grammar, grammar.thinking
        self._progress = _Progress(grammar.thinking)
        self._calls = grammar.thinking.calls and CallsInThought(grammar.thinking.calls)
        self._answer = grammar.answer.start() if grammar.answer else None
        self._is_opening = False  # the tokens so far start the opener, and cannot start an answer

    def allowed(self) -> IntArray:
        grammar, progress, budget = self._grammar, self._progress, self._thinking.budget
        if progress.is_thinking:
            closing, overrunning = grammar.to_close.get(progress.begun) or grammar.to_close[b""]
            if budget is not None and progress.spent >= budget:
                return grammar.mask([*closing, *progress.heading[:1]])
            if self._answer is None:
                return grammar.anything
            # A grammar takes whole tokens, so none may hold both the closer and the answer's start.
            ends = () if self._calls and self._calls.may_end() else grammar.end_tokens
            return grammar.anything & ~grammar.mask([*overrunning, *ends])
        if self._answer is None:
            return grammar.anything
        if progress.phase is _Phase.ANSWER:
            return self._answer.allowed()
        if progress.phase is _Phase.GAP:
            return self._answer.allowed() | grammar.mask(self._thinking.line_ends)
        opening = grammar.mask(itertools.chain(*grammar.to_open[progress.begun]))
        return opening if self._is_opening else self._answer.allowed() | opening

    def advance(self, token: int) -> None:
        progress, was_thinking = self._progress, self._progress.is_thinking
        is_prelude = progress.advance(token)
        if self._answer is None or self._grammar.answer is None:
            return
        if progress.is_thinking:
            if not was_thinking:  # the opener's first tokens may have gone to the answer too
                self._answer = self._grammar.answer.start()
            if self._calls and progress.beyond is None:
                self._calls.add(token)
        elif progress.phase is _Phase.START:
            fits = self._answer.allowed()[token // 32] >> token % 32 & 1
            self._is_opening = self._is_opening or not fits
            if not self._is_opening:
                self._answer.advance(token)
        elif not is_prelude:
            self._answer.advance(token)

    def is_answer(self, token: int) -> bool:
        ahead = copy.copy(self._progress)
        return not ahead.advance(token) and ahead.phase is _Phase.ANSWER

    def forced(self) -> list[int]:
        is_answering = self._progress.phase is _Phase.ANSWER
        return self._answer.forced() if self._answer and is_answering else []
