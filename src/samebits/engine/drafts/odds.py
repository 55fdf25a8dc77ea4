"""Whether a guess is worth its time, from the recent steps' times and the recent guesses' luck."""

import statistics
from collections import defaultdict, deque
from collections.abc import Hashable, Sequence

_SAMPLES = 48
_LEAST_PASSES = 4  # fewer may all have compiled kernels or touched new memory
_GUESSES_REMEMBERED = 100
_PRIOR_GUESSES = 3
_STEPS_BEFORE_RETRYING = 256


class Odds:
    """A guess takes a pass of the draft model and a row of the step, and may save a token's time.

    `spare_rows` is how many rows a step is first believed to compute almost for free.
    """

    def __init__(self, spare_rows: int) -> None:
        self._spare_rows = spare_rows
        self._steps: deque[tuple[int, float]] = deque(maxlen=_SAMPLES)  # rows and seconds
        self._passes: deque[float] = deque(maxlen=_SAMPLES // 4)
        self._luck: dict[Hashable, tuple[float, int]] = {}  # the rate of hits, and among how many
        self._speed_up, self._steps_without = 1.0, 0
        self._step = self._row = self._pass = self._token = 0.0  # seconds, as of `begin`

    def note_step(self, rows: int, seconds: float) -> None:
        self._steps.append((rows, seconds))

    def note_pass(self, seconds: float) -> None:
        self._passes.append(seconds)

    def note_guess(self, kind: Hashable, was_right: bool, prior: float) -> None:
        rate, count = self._luck.get(kind, (prior, _PRIOR_GUESSES))
        count = min(count + 1, _GUESSES_REMEMBERED)
        self._luck[kind] = rate + (was_right - rate) / count, count

    def chance(self, kind: Hashable, prior: float) -> float:
        """That a guess of this kind is right, if those before it are."""
        return self._luck.get(kind, (prior, 0))[0]

    def begin(self, rows: int) -> bool:
        """Weigh drafts for a step that has this many rows without them, if any has been timed."""
        if not self._steps:
            return False
        self._step, self._row = self._step_and_row_seconds(rows)
        self._pass = statistics.median(self._passes) if len(self._passes) >= _LEAST_PASSES else 0.0
        self._token = self._step / rows / self._speed_up
        return True

    def is_worth_a_row(self, chance: float) -> bool:
        return chance * self._token > self._row

    def is_worth_a_pass(self, chances: Sequence[float]) -> bool:
        return sum(chance * self._token - self._row for chance in chances) > self._pass

    def end(self, rows: int, passes: int, chances: Sequence[float]) -> None:
        """`chances` are those of the guesses that the step will check."""
        seconds = self._step + len(chances) * self._row + passes * self._pass
        speed_up = (1 + sum(chances) / rows) * self._step / seconds
        self._speed_up += (max(speed_up, 1.0) - self._speed_up) / 8
        self._steps_without = 0 if passes else self._steps_without + 1
        if self._steps_without == _STEPS_BEFORE_RETRYING:  # the requests may be others by now
            self._luck.clear()
            self._passes.clear()

    def _step_and_row_seconds(self, rows: int) -> tuple[float, float]:
        """A line through the median time of each number of rows. Where that number has hardly
        varied, its slope is the one that `spare_rows` implies."""
        times = defaultdict(list)
        for own_rows, seconds in self._steps:
            times[own_rows].append(seconds)
        points = [(x, statistics.median_low(own), len(own)) for x, own in times.items()]
        mean_x = sum(x * count for x, _, count in points) / len(self._steps)
        mean_y = sum(y * count for _, y, count in points) / len(self._steps)
        believed, firmness = mean_y / max(mean_x, 2 * self._spare_rows), 8
        spread = sum((x - mean_x) ** 2 * count for x, _, count in points)
        trend = sum((x - mean_x) * (y - mean_y) * count for x, y, count in points)
        slope = (trend + firmness * believed) / (spread + firmness)
        slope = min(max(slope, believed / 8), mean_y / mean_x)
        return mean_y + slope * (rows - mean_x), slope
