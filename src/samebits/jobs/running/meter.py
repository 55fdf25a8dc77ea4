"""What a job shows while it runs."""

import time
from contextlib import AbstractContextManager

from tqdm import tqdm

from samebits.jobs.running.answers import Answer
from samebits.jobs.summary import speed
from samebits.util import progress

_LOG_SECONDS = 60


class Meter(AbstractContextManager["Meter"]):
    """A bar on a terminal, and a line a minute in a log."""

    def __init__(
        self, title: str, total: int, done: int, failed: int, show: bool, errors_shown: int = 5
    ) -> None:
        self.rows = self.reused_rows = self.tokens = 0  # of this run
        self._total, self._done, self._failed, self._show = total, done, failed, show
        self._errors_to_show = errors_shown
        self._started = self._logged = time.monotonic()
        self._bar = progress.bar(
            title, total, show=show, initial=done, unit="row", smoothing=0, miniters=0
        )

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._started

    def count(self, answer: Answer | None) -> None:
        """None only keeps the clock moving."""
        if answer is not None:
            self.rows += 1
            self.reused_rows += answer.is_reused
            self.tokens += answer.generated_tokens
            self._failed += answer.error is not None
        if not self._show:
            return
        if answer and answer.error and self._errors_to_show:
            self._errors_to_show -= 1
            progress.note(f"line {answer.error['line']} failed: {answer.error['message']}")
        state = f"{speed(self.tokens, self.rows, self.seconds)}, {self._failed:,} failed"
        self._bar.set_postfix_str(state, refresh=False)
        self._bar.update(answer is not None)
        if self._bar.disable and time.monotonic() > self._logged + _LOG_SECONDS:
            self._logged, done = time.monotonic(), self._done + self.rows
            left = (self._total - done) * self.seconds / self.rows if self.rows else None
            time_left = "" if left is None else f", {tqdm.format_interval(left)} left"
            progress.note(f"{done:,} of {self._total:,} rows, {state}{time_left}")

    def __exit__(self, *_: object) -> None:
        self._bar.close()
