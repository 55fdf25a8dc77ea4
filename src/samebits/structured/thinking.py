"""Thinking that comes before an answer: whether to expect it, and where it ends.

It is told by tokens, not by text, since marks that are special leave no trace in the text.
"""

import codecs
import collections
import enum
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from samebits.engine.request import Grammar, Matcher
from samebits.engine.ticket import Listener, TokenEvent
from samebits.models.families import THINKING_MARKS
from samebits.outputs import CompletionOutput
from samebits.prompts.tokenizer import Tokenizer
from samebits.util.arrays import IntArray

_LONGEST_GAP = 2  # tokens; under a grammar, more would let a model put its answer off for ever


@dataclass(frozen=True)
class Thinking:
    """How the answers to one prompt may think."""

    tokenizer: Tokenizer
    opener: int
    closer: int
    line_ends: frozenset[int]  # the tokens of the gap between the closer and the answer
    is_open: bool = False  # by the prompt; otherwise the first token may open it

    @classmethod
    def shown_by(cls, templates: Collection[str], tokenizer: Tokenizer) -> "Thinking | None":
        for marks in THINKING_MARKS:
            if any(mark in template for mark in marks for template in templates):
                opener, closer = (tokenizer.single_token(mark) for mark in marks)
                if opener is not None and closer is not None:
                    line_ends = {tokenizer.single_token(text) for text in ("\n", "\n\n")}
                    gap = frozenset(token for token in line_ends if token is not None)
                    return cls(tokenizer, opener, closer, gap)
        return None

    def after(self, prompt: Sequence[int], is_continued: bool) -> "Thinking | None":
        """Only the prompt's last turn counts, since a user may well ask what `<think>` means."""
        for token in reversed(prompt):
            if token in (self.opener, self.closer):
                return replace(self, is_open=True) if token == self.opener else None
            is_text = self.tokenizer.token_bytes(token).strip()
            if self.tokenizer.is_special(token) or (is_text and not is_continued):
                break
        return None if is_continued else self

    def prelude(self) -> Callable[[int], bool]:
        return _Progress(self).advance

    def watch(self, listener: Listener, hides_special: bool) -> Listener:
        """A listener that hands on the thinking as `reasoning`, and only the answer as `text`."""
        choices: dict[int, _Thought] = collections.defaultdict(
            lambda: _Thought(self, hides_special)
        )

        def divide(event: TokenEvent) -> None:
            thought = choices[event.index]
            thought.add(event.token_id)
            reasoning, text = thought.take(event.text)
            listener(replace(event, reasoning=reasoning, text=text))

        return divide

    def read(self, output: CompletionOutput, hides_special: bool) -> CompletionOutput:
        thought = _Thought(self, hides_special)
        for token in output.token_ids:
            thought.add(token)
        reasoning, text = thought.take(output.text)
        return replace(
            output, text=text, reasoning=reasoning or None, reasoning_tokens=thought.tokens
        )

    def before(self, answer: Grammar, width: int, end_tokens: Iterable[int]) -> Grammar:
        """Thinking is free, except that it cannot end the turn with the answer still owed."""
        return _ThinkingGrammar(self, answer, _mask(slice(None), width) & ~_mask(end_tokens, width))


class _Phase(enum.Enum):
    START = enum.auto()
    THOUGHT = enum.auto()
    GAP = enum.auto()
    ANSWER = enum.auto()


class _Progress:
    """One choice's way to its answer. Masks, stops and the split of the text all go by this."""

    def __init__(self, thinking: Thinking) -> None:
        self.phase = _Phase.THOUGHT if thinking.is_open else _Phase.START
        self._thinking = thinking
        self._gap = 0

    def advance(self, token: int) -> bool:
        """True if the token comes before the answer."""
        thinking = self._thinking
        if self.phase is _Phase.THOUGHT:
            self.phase = _Phase.GAP if token == thinking.closer else _Phase.THOUGHT
        elif self.phase is _Phase.START and token == thinking.opener:
            self.phase = _Phase.THOUGHT
        elif self.phase is _Phase.GAP and token in thinking.line_ends:
            self._gap += 1
            self.phase = _Phase.GAP if self._gap < _LONGEST_GAP else _Phase.ANSWER
        else:
            self.phase = _Phase.ANSWER
            return False
        return True


class _Thought:
    """Divides one choice's text, which may lag behind its tokens. Blanks around a thought go."""

    def __init__(self, thinking: Thinking, hides_special: bool) -> None:
        self.tokens = 0
        self._thinking, self._hides_special = thinking, hides_special
        self._progress = _Progress(thinking)
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")  # as the engine's
        self._start = self._end = self._answer_start = 0  # offsets in the whole text
        self._taken = 0
        self._has_begun = False
        self._blanks = ""  # that belong to the thought only if more of it follows

    def add(self, token: int) -> None:
        thinking, was_thinking = self._thinking, self._progress.phase is not _Phase.GAP
        if not self._progress.advance(token):
            return
        is_hidden = self._hides_special and thinking.tokenizer.is_special(token)
        piece = b"" if is_hidden else thinking.tokenizer.token_bytes(token)
        is_closer = was_thinking and token == thinking.closer
        if is_closer and piece:  # it cuts off any unfinished character
            self._end += len(self._decoder.decode(b"", final=True))
            self._answer_start = self._end
        self._answer_start += len(self._decoder.decode(piece))
        if self.tokens == 0 and token == thinking.opener:  # some models repeat the prompt's
            self._start = self._answer_start
        if was_thinking and not is_closer:
            self._end = self._answer_start
        self.tokens += was_thinking

    def take(self, text: str) -> tuple[str, str]:
        """The thinking and the answer in the next piece of the text."""
        at, self._taken = self._taken, self._taken + len(text)
        start, end, answer = (max(n - at, 0) for n in (self._start, self._end, self._answer_start))
        if self._progress.phase is _Phase.THOUGHT:  # even the rest of a character that was cut off
            end = answer = len(text)
        thought = self._blanks + text[start:end] if self._has_begun else text[start:end].lstrip()
        certain = thought.rstrip()
        self._has_begun, self._blanks = self._has_begun or bool(certain), thought[len(certain) :]
        return certain, text[answer:]


@dataclass(frozen=True)
class _ThinkingGrammar:
    thinking: Thinking
    answer: Grammar
    in_thought: IntArray  # a mask

    def start(self) -> Matcher:
        return _ThinkingMatcher(self)


class _ThinkingMatcher:
    def __init__(self, grammar: _ThinkingGrammar) -> None:
        self._grammar = grammar
        self._progress = _Progress(grammar.thinking)
        self._answer = grammar.answer.start()

    def allowed(self) -> IntArray:
        phase, thinking, free = (
            self._progress.phase,
            self._grammar.thinking,
            self._grammar.in_thought,
        )
        if phase is _Phase.THOUGHT:
            return free
        if phase is _Phase.ANSWER:
            return self._answer.allowed()
        instead = [thinking.opener] if phase is _Phase.START else thinking.line_ends
        return self._answer.allowed() | (free & _mask(instead, 32 * len(free)))

    def advance(self, token: int) -> None:
        if not self._progress.advance(token):
            self._answer.advance(token)

    def forced(self) -> list[int]:
        return self._answer.forced() if self._progress.phase is _Phase.ANSWER else []


def _mask(tokens: Iterable[int] | slice, width: int) -> IntArray:
    bits = np.zeros(-(-width // 32) * 32, bool)
    bits[:width][tokens if isinstance(tokens, slice) else [t for t in tokens if t < width]] = True
    return np.packbits(bits, bitorder="little").view(np.int32)
