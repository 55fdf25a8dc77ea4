"""How long a call took in the engine. A client's own clock sees tokens in bursts."""

import time

from samebits.util.validation import Json


class Stopwatch:
    """One step can give several tokens at once, so the speed counts only steps after the first."""

    def __init__(self) -> None:
        self._started = time.perf_counter()
        self._first: tuple[int, float] | None = None  # the first token's step and time
        self._later = (0, 0.0)  # the tokens of later steps, and the seconds that they took

    def note_token(self, step: int) -> None:
        """Runs on the engine's thread."""
        now = time.perf_counter()
        first_step, first_time = self._first = self._first or (step, now)
        if step != first_step:
            self._later = (self._later[0] + 1, now - first_time)

    def read(self) -> Json:
        tokens, seconds = self._later
        return {
            "first_token_seconds": self._first and round(self._first[1] - self._started, 6),
            "seconds": round(time.perf_counter() - self._started, 6),
            "tokens_per_second": round(tokens / seconds, 3) if seconds else None,
        }
