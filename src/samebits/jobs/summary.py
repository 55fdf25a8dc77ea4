"""What a job says of its settings, and of how it ended."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from samebits.jobs.accuracy.tally import Accuracy, Tally

_ALWAYS_SHOWN = ("temperature", "max_tokens", "seed")  # the others only if something sets them
_SOURCES = {"job": "as asked", "checkpoint": "the checkpoint's", "drawn": "drawn for this job"}


def describe_settings(in_force: Mapping[str, Any]) -> str:
    shown = [
        f"{name} {each['value']} ({_SOURCES.get(each['source'], each['source'])})"
        for name, each in in_force.items()
        if name.startswith(_ALWAYS_SHOWN) or each["source"] != "default"
    ]
    return f"settings, where a row has none of its own: {', '.join(shown)}"


def speed(tokens: int, rows: int, seconds: float) -> str:
    return f"{(tokens or rows) / max(seconds, 1e-3):,.0f} {'tokens' if tokens else 'rows'}/s"


@dataclass(frozen=True, kw_only=True)
class BatchSummary:
    """The first three fields describe the whole output file, and the rest this run."""

    rows: int
    total_rows: int
    """In the input. More than `rows` after a run with a `limit`."""
    errors: Mapping[str, int]
    """How many error records there are, by code."""
    computed_rows: int
    generated_tokens: int
    seconds: float
    fingerprint: str
    warned_rows: int = 0
    """Rows of the whole file that did not get all that they asked for, such as their tools."""
    first_warning: str | None = None
    reused_rows: int = 0
    """Those that this run took from earlier answers to the same request."""
    tally: "Tally | None" = field(default=None, repr=False, compare=False)
    records: Path = field(default=Path(), repr=False, compare=False)

    @property
    def labels(self) -> dict[str, int]:
        """For a job that labels: how many rows of the whole file got each."""
        return dict(self.tally.labels.most_common()) if self.tally else {}

    @property
    def accuracy(self) -> "Accuracy | None":
        """Of the whole file, if the job has a gold column."""
        return self.tally.accuracy if self.tally else None

    def to_pandas(self) -> Any:
        """All the results, with a table's columns."""
        from samebits.jobs.results.table import data_frame

        return data_frame(self.records)

    @property
    def failed_rows(self) -> int:
        return sum(self.errors.values())

    def __str__(self) -> str:
        return "\n".join([self._progress(), *(self.tally.lines() if self.tally else ())])

    def _progress(self) -> str:
        text = (
            f"{self.rows:,} of {self.total_rows:,} rows are done: "
            f"{self.rows - self.failed_rows:,} succeeded, {self.failed_rows:,} failed"
        )
        if self.errors:
            text += f" ({', '.join(f'{n:,} {code}' for code, n in self.errors.items())})"
        if self.warned_rows:
            text += f". Rows with warnings: {self.warned_rows:,}, first {self.first_warning!r}"
        if self.reused_rows:
            text += f". Earlier answers served {self.reused_rows:,}"
        if not self.computed_rows:
            return f"{text}. Nothing was left to compute"
        return (
            f"{text}. This run computed {self.computed_rows:,} in {self.seconds:,.1f} s, "
            f"at {speed(self.generated_tokens, self.computed_rows, self.seconds)}"
        )
