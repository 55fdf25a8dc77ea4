"""A job's labels, counted and held against a column of right answers."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from samebits.jobs.accuracy.statistics import wilson_interval
from samebits.jobs.inputs.entry import column_key
from samebits.jobs.results.manifest import Manifest
from samebits.jobs.results.output import read_records
from samebits.jobs.results.table.cells import as_text
from samebits.util.progress import counted
from samebits.util.validation import Json, brief

FAILED = "(failed)"
_SHOWN = 12  # labels


class Judged(NamedTuple):
    """One row. Its `gold` is spelled as the label that it means."""

    label: str
    gold: str | None
    confidence: float | None

    @property
    def is_right(self) -> bool:
        return self.label == self.gold


def judge(
    label: str | None,
    given: Mapping[str, Any] | None,
    column: str | None,
    probs: Mapping[str, float] | None = None,
) -> Judged:
    """`label` is None if the row failed. Letter case counts only if labels differ in it."""
    cells = {column_key(name): cell for name, cell in (given or {}).items()}
    cell = cells.get(column_key(column)) if column else None
    if isinstance(cell, float) and cell.is_integer():  # as pandas leaves a column with gaps
        cell = int(cell)
    gold = "" if cell is None else as_text(cell).strip()
    known = [each.strip() for each in probs or [label or ""]]
    if gold not in known:
        gold = next((each for each in known if each.casefold() == gold.casefold()), gold)
    confidence = probs.get(label) if probs and label is not None else None
    return Judged(FAILED if label is None else label.strip(), gold or None, confidence)


class LabelScores(NamedTuple):
    precision: float | None  # None if no row got the label
    recall: float | None  # None if no row should have
    support: int


@dataclass(frozen=True)
class Accuracy:
    right: int
    rows: int  # that have a right answer to compare with
    interval: tuple[float, float]  # Wilson's, at 95%
    by_label: dict[str, LabelScores]

    @property
    def value(self) -> float:
        return self.right / self.rows

    def __str__(self) -> str:
        low, high = self.interval
        interval = f"95% interval {low:.1%} to {high:.1%}"
        return f"{self.value:.1%} ({self.right:,} of {self.rows:,}; {interval})"


@dataclass
class Tally:
    gold_column: str | None
    labels: Counter[str] = field(default_factory=Counter)
    confusion: Counter[tuple[str, str]] = field(default_factory=Counter)  # by gold, then label
    offered: set[str] = field(default_factory=set)  # the labels that rows could get
    without_gold: int = 0

    def add(self, record: Json) -> Judged:
        label = None if record["error"] else record.get("label", record.get("text") or "")
        row = judge(label, record.get("input"), self.gold_column, record.get("probs"))
        self.offered.update(each.strip() for each in record.get("probs") or ())
        if not record["error"]:
            self.labels[row.label] += 1
        if row.gold is None:
            self.without_gold += 1
        else:
            self.confusion[row.gold, row.label] += 1
        return row

    @property
    def accuracy(self) -> Accuracy | None:
        """A row that failed counts as wrong."""
        if not (rows := self.confusion.total()):
            return None
        wanted, got = Counter[str](), Counter[str]()
        for (gold, label), count in self.confusion.items():
            wanted[gold] += count
            got[label] += count

        def scores(label: str) -> LabelScores:
            hits = self.confusion[label, label]
            precision, recall = (hits / n if n else None for n in (got[label], wanted[label]))
            return LabelScores(precision, recall, wanted[label])

        names = sorted(
            (wanted.keys() | got.keys()) - {FAILED}, key=lambda name: (-wanted[name], name)
        )
        right = sum(self.confusion[name, name] for name in wanted)
        return Accuracy(right, rows, wilson_interval(right, rows), {n: scores(n) for n in names})

    def warnings(self) -> Iterator[str]:
        if len(self.labels) == 1 and self.labels.total() > 1:
            yield f"Every row got the same label, {brief(next(iter(self.labels)))}"
        if self.gold_column and self.without_gold:
            rows = counted(self.without_gold, "row")
            yield f"Accuracy leaves out {rows} with no {self.gold_column!r}"
        if failed := sum(n for (_, label), n in self.confusion.items() if label == FAILED):
            yield f"Accuracy counts {counted(failed, 'failed row')} as wrong"
        strange = {gold for gold, label in self.confusion if label != FAILED} - self.offered
        if self.offered and strange:
            listed = ", ".join(map(brief, sorted(strange)[:_SHOWN]))
            yield f"{self.gold_column!r} has values that are not among the labels: {listed}"

    def lines(self) -> Iterator[str]:
        if self.offered:
            counts = [f"{brief(name)} {count:,}" for name, count in self.labels.most_common(_SHOWN)]
            yield f"Labels: {', '.join(counts)}{', ...' * (len(self.labels) > _SHOWN)}"
        if accuracy := self.accuracy:
            yield f"Accuracy: {accuracy}"
            for name, (precision, recall, support) in list(accuracy.by_label.items())[:_SHOWN]:
                shares = f"precision {percent(precision)}, recall {percent(recall)}"
                yield f"  {brief(name)}: {shares} of {support:,}"
        yield from self.warnings()


def percent(share: float | None) -> str:
    return "n/a" if share is None else f"{share:.1%}"


def tally_of(records: Path, manifest: Manifest) -> Tally | None:
    """None for a job that neither labels nor has right answers."""
    settings, tally = manifest.settings, Tally(manifest.gold_column)
    chooses = "choice" in (settings.sampling_params.get("structured_outputs") or ())
    if not (chooses or settings.choices_column or settings.task == "classify" or tally.gold_column):
        return None
    for record in read_records(records):
        tally.add(record)
    return tally
