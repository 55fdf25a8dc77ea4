"""The text of a turn in which thinking and answer may alternate, divided by its tokens."""

import codecs
import collections
import enum

from samebits.chat.prompts.tokenizer import Tokenizer


class Kind(enum.Enum):
    THOUGHT = enum.auto()
    CALL = enum.auto()
    TEXT = enum.auto()


class Portions:
    """One choice's. The text of a token without a kind is dropped."""

    def __init__(self, tokenizer: Tokenizer, hides_special: bool) -> None:
        self.lead = ""  # what goes before the next text that is kept
        self._tokenizer, self._hides_special = tokenizer, hides_special
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")  # as the engine's
        self._kind: Kind | None = None  # of the last token
        # For each token whose text is still to come: its kind, its lead, and its length.
        self._owed: collections.deque[tuple[Kind | None, str, int]] = collections.deque()
        self._blanks: str | None = None  # held back from the thinking, once that has begun

    def add(self, token: int, kind: Kind | None) -> None:
        self._kind = kind
        is_hidden = self._hides_special and self._tokenizer.is_special(token)
        piece = b"" if is_hidden else self._tokenizer.token_bytes(token)
        if length := len(self._decoder.decode(piece)):
            self._owed.append((kind, self.lead, length))
            self.lead = "" if kind else self.lead

    def take(self, text: str, is_last: bool) -> tuple[str, str]:
        """As `Divider.take`."""
        thought, answer, at = [self._blanks or ""], list[str](), 0
        if is_last:  # half a character may remain
            self._owed.append((self._kind, self.lead, len(text)))
        while self._owed and at < len(text):
            kind, lead, length = self._owed.popleft()
            piece, at = text[at : at + length], at + length
            if kind:
                (thought if kind is Kind.THOUGHT else answer).append(lead + piece)
            if len(piece) < length:
                self._owed.appendleft((kind, "", length - len(piece)))
        thinking = "".join(thought).lstrip() if self._blanks is None else "".join(thought)
        if thinking:
            self._blanks = thinking[len(thinking.rstrip()) :]
        return thinking.rstrip(), "".join(answer)
