"""What a request needs of any way to think.

Thinking is told from the tokens, not the text, since marks that are special leave no trace there.
"""

import collections
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Protocol, Self

from samebits.chat.prompts.tokenizer import Tokenizer
from samebits.engine.requests.request import Grammar
from samebits.engine.requests.ticket import Listener, TokenEvent
from samebits.outputs import CompletionOutput


class Divider(Protocol):
    """Divides one choice's text, which may lag behind its tokens. Blanks around a thought go."""

    tokens: int  # of the thinking, with its marks

    def add(self, token: int) -> None: ...

    def take(self, text: str, is_last: bool) -> tuple[str, str]:
        """The thinking and the answer that the next piece of the text makes certain."""


@dataclass(frozen=True, kw_only=True)
class Thinking(ABC):
    """How the answers to one prompt may think."""

    tokenizer: Tokenizer
    budget: int | None = None  # the tokens of thought, after which it can only be closed

    @abstractmethod
    def after(self, prompt: Sequence[int], is_continued: bool) -> Self | None:
        """As the prompt leaves it."""

    @abstractmethod
    def prelude(self) -> Callable[[int], bool]:
        """As `Request.prelude`."""

    @abstractmethod
    def before(self, answer: Grammar | None, width: int, end_tokens: Iterable[int]) -> Grammar:
        """Thinking is free, except that it cannot end the turn with the answer still owed.
        Without `answer`, only the budget constrains."""

    @abstractmethod
    def divider(self, hides_special: bool) -> Divider: ...

    def watch(self, listener: Listener, hides_special: bool) -> Listener:
        """A listener that hands on the thinking as `reasoning`, and only the answer as `text`."""
        choices: dict[int, Divider] = collections.defaultdict(lambda: self.divider(hides_special))

        def divide(event: TokenEvent) -> None:
            divider = choices[event.index]
            divider.add(event.token_id)
            reasoning, text = divider.take(event.text, event.finish_reason is not None)
            listener(replace(event, reasoning=reasoning, text=text))

        return divide

    def read(self, output: CompletionOutput, hides_special: bool) -> CompletionOutput:
        divider = self.divider(hides_special)
        for token in output.token_ids:
            divider.add(token)
        reasoning, text = divider.take(output.text, is_last=True)
        return replace(
            output, text=text, reasoning=reasoning or None, reasoning_tokens=divider.tokens
        )
