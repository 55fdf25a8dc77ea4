"""A labelling job as one page, which needs no script and no network."""

import heapq
import shlex
from collections import Counter
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2

from samebits.jobs.accuracy.tally import FAILED, Tally, percent
from samebits.jobs.inputs.entry import column_key
from samebits.jobs.results.manifest import Manifest, check_page_name, drafted, refusal
from samebits.jobs.results.output import read_records, writing
from samebits.jobs.results.table import records_of
from samebits.jobs.results.table.cells import as_text

_BINS = 10
_LISTED_ROWS = 50
_MATRIX_LABELS = 20
_OTHER = "(other)"


@dataclass
class Bin:
    """The rows whose confidence lies in one tenth."""

    rows: int = 0
    right: int = 0
    summed_confidence: float = 0.0

    @property
    def confidence(self) -> float:
        return self.summed_confidence / self.rows

    @property
    def accuracy(self) -> float:
        return self.right / self.rows


class Report:
    def __init__(self, output: Path, gold_column: str | None) -> None:
        records = records_of(output)
        if (manifest := Manifest.read(records)) is None:
            raise refusal(f"{records.name} has no manifest, which a report is made from")
        self.output, self.manifest = output, manifest
        self.tally = tally = Tally(gold_column or manifest.gold_column)
        bins, listed = [Bin() for _ in range(_BINS)], list[Any]()
        for place, record in enumerate(read_records(records)):
            row = tally.add(record)
            if row.confidence is not None and row.gold is not None:
                own = bins[min(int(row.confidence * _BINS), _BINS - 1)]
                own.rows, own.right = own.rows + 1, own.right + row.is_right
                own.summed_confidence += row.confidence
            # The surest mistakes, or with no right answers the least sure rows.
            if not record["error"] and not (
                tally.gold_column and (row.is_right or row.gold is None)
            ):
                rank = (row.confidence or 0.0) * (1 if tally.gold_column else -1)
                keep = heapq.heappush if len(listed) < _LISTED_ROWS else heapq.heappushpop
                keep(listed, (rank, -place, record["id"], row, self._shown(record.get("input"))))
        if tally.gold_column and not tally.confusion:
            raise refusal(
                f"no row of {output.name} has a value in the column {tally.gold_column!r}"
            )
        if not (tally.gold_column or tally.offered):
            raise refusal(
                f"{output.name} has no labels. Run the job with --choice, or pass --gold-column"
            )
        self.bins = [each for each in bins if each.rows]
        self.listed = [each[2:] for each in sorted(listed, reverse=True)]

    @property
    def calibration_error(self) -> float:
        """The mean gap between confidence and accuracy, weighted by rows."""
        gaps = sum(abs(each.summed_confidence - each.right) for each in self.bins)
        return gaps / sum(each.rows for each in self.bins)

    def write(self, page: Path) -> None:
        check_page_name(page)
        environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
        environment.filters |= {"percent": percent, "count": "{:,}".format, "quote": shlex.quote}
        template = files(__package__).joinpath("report.html").read_text(encoding="utf-8")
        text = environment.from_string(template).render(report=self, **self._matrix())
        with writing(page), drafted(page) as draft:
            draft.write_bytes(text.encode(errors="backslashreplace"))

    def _shown(self, given: dict[str, Any] | None) -> dict[str, str]:
        gold = column_key(self.tally.gold_column or "")
        return {k: as_text(v) for k, v in (given or {}).items() if column_key(k) != gold}

    def _matrix(self) -> dict[str, Any]:
        accuracy, cells = self.tally.accuracy, Counter[tuple[str, str]]()
        names = [*list(accuracy.by_label if accuracy else ())[:_MATRIX_LABELS], FAILED]
        for (gold, label), count in self.tally.confusion.items():
            cells[gold if gold in names else _OTHER, label if label in names else _OTHER] += count
        names.insert(-1, _OTHER)
        golds, used = {gold for gold, _ in cells}, {name for pair in cells for name in pair}
        columns = [name for name in names if name in used]
        rows = {gold: [cells[gold, label] for label in columns] for gold in names if gold in golds}
        return {"accuracy": accuracy, "columns": columns, "matrix": rows}
