"""A choice's text, built byte by byte and cut at the first stop string."""

import codecs
from collections.abc import Sequence


class TextBuilder:
    """The pieces that `take` returns always join to the final `text`."""

    def __init__(self, stops: Sequence[str]) -> None:
        self.text = ""
        self._stops = stops
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._taken = 0
        self._closed = False

    def add(self, piece: bytes, may_stop: bool) -> bool:
        """True if this completes a stop string, which is then cut off."""
        known = len(self.text)
        self.text += self._decoder.decode(piece)
        if may_stop:
            found = [self.text.find(stop, max(0, known - len(stop) + 1)) for stop in self._stops]
            if (start := min((at for at in found if at >= 0), default=-1)) >= 0:
                self.text, self._closed = self.text[:start], True
        return self._closed

    def close(self) -> None:
        if not self._closed:
            self.text += self._decoder.decode(b"", final=True)
            self._closed = True

    def take(self) -> str:
        """New text that no later token can take back."""
        end = len(self.text) if self._closed else self._start_of_possible_stop()
        piece, self._taken = self.text[self._taken : end], end
        return piece

    def _start_of_possible_stop(self) -> int:
        for start in range(self._taken, len(self.text)):
            tail = self.text[start:]
            if any(stop.startswith(tail) for stop in self._stops):
                return start
        return len(self.text)
