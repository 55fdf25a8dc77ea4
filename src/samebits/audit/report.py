"""A check's table and diagnosis."""

from collections.abc import Iterator
from dataclasses import dataclass

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from samebits.audit.probes import Audit, Run
from samebits.comparison.difference import Difference, Kind, compare, excerpt, first_difference
from samebits.comparison.replies import Failure, Outcome, Reply
from samebits.util.progress import counted

_LABELS = {Kind.UNEXPLAINED: "differs", Kind.FAILED: "errors"}  # the others go by their names
_DRIFT_OF_VECTORS = (
    "Values move by small amounts, which can reorder close matches. This is typical of kernels "
    "whose order of summation, or whose scale for quantised inputs, depends on the batch."
)
_DIAGNOSES = {
    Kind.DRIFT: (
        "Numeric drift",
        "Log-probabilities move by small amounts, which can flip a close choice of token. This is "
        "typical of kernels whose order of summation depends on the batch.",
    ),
    Kind.SAMPLING: (
        "Unrepeatable sampling",
        "The log-probabilities are equal, yet another token was picked. The seed or the "
        "temperature is probably ignored, or requests share a random generator.",
    ),
    Kind.UNEXPLAINED: (
        "Different text",
        "There are too few log-probabilities to tell numeric drift from a gross fault. Drift "
        "usually leaves the start of an answer alone, and its text still makes sense.",
    ),
    Kind.FAILED: ("Errors", "Requests that succeed alone failed here."),
    Kind.GROSS: (
        "Gross differences",
        "The change is far too large for rounding. This is typical of a fault in padding, "
        "positions or the cache, or of requests getting each other's data.",
    ),
}


@dataclass(frozen=True)
class _Finding:
    run: Run
    probe: int
    outcome: Outcome
    difference: Difference


class Report:
    def __init__(self, audit: Audit, greedy: bool) -> None:
        self._audit = audit
        self._of_vectors = bool(audit.alone[0].values)
        self._findings = [
            _Finding(run, probe, outcome, compare(audit.alone[probe], outcome, greedy))
            for run in audit.runs
            for probe, outcome in run.outcomes
        ]
        self.kinds = sorted({f.difference.kind for f in self._findings} - {Kind.SAME}, reverse=True)

    def show(self, console: Console) -> None:
        audit = self._audit
        tokens = sum(len(answer.tokens or ()) for answer in audit.alone)
        size = counted(len(audit.probes), "prompt")
        size += f", {counted(tokens, 'generated token')}" if tokens else ""
        say(console, f"{audit.subject}\n{size}. Each run is compared with the prompts run alone.\n")
        console.print(self._table())
        for paragraph in [*map(self._diagnosis, self.kinds), *self._caveats(), *audit.notes]:
            say(console, f"\n{paragraph}")

    @property
    def summary(self) -> str:
        total = len(self._findings)
        if differing := sum(f.difference.kind is not Kind.SAME for f in self._findings):
            causes = ", ".join(_DIAGNOSES[kind][0].lower() for kind in self.kinds)
            return f"{differing} of {total} answers differ from those given alone: {causes}."
        bits = all(answer.tokens is not None or answer.digest for answer in self._audit.alone)
        alike = "values" if self._of_vectors else "tokens and log-probabilities" if bits else "text"
        return f"All {total} answers have the same {alike} as those given alone."

    def _table(self) -> Table:
        table = Table(
            "Run", "How", box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0)
        )
        measures = (
            ["Largest gap"]
            if self._of_vectors
            else ["First differing\ntoken", "Largest\nlogprob gap"]
        )
        for title in ("Same", *measures):
            table.add_column(title, justify="right")
        table.add_column("Result")
        for run in self._audit.runs:
            differences = [f.difference for f in self._findings if f.run is run]
            worst = max(difference.kind for difference in differences)
            same = sum(difference.kind is Kind.SAME for difference in differences)
            forks = [d.token + 1 for d in differences if d.token is not None]
            gaps = [d.gap for d in differences if d.gap is not None]
            table.add_row(
                run.name,
                run.how,
                f"{same}/{len(differences)}",
                *[str(min(forks, default="none")) if gaps else "n/a"] * (not self._of_vectors),
                f"{max(gaps):.3g}" if gaps else "n/a",
                Text(
                    _LABELS.get(worst, worst.name.lower()),
                    "green" if worst is Kind.SAME else "bold red",
                ),
            )
        return table

    def _diagnosis(self, kind: Kind) -> str:
        findings = [f for f in self._findings if f.difference.kind is kind]
        title, explanation = _DIAGNOSES[kind]
        if self._of_vectors and kind is Kind.DRIFT:
            explanation = _DRIFT_OF_VECTORS
        runs = ", ".join(dict.fromkeys(finding.run.name for finding in findings))
        heading = f"{title} in {counted(len(findings), 'answer')} ({runs}). {explanation}"
        example = max(
            findings, key=lambda f: (f.difference.token is not None, f.difference.gap or 0)
        )
        return "\n".join([heading, *(f"  {line}" for line in self._example(example))])

    def _example(self, finding: _Finding) -> Iterator[str]:
        alone, other = self._audit.alone[finding.probe], finding.outcome
        name, run = self._audit.probes[finding.probe].name, finding.run.name
        if isinstance(other, Failure):
            yield f"For example {name}, {run}: {other.message}"
        elif self._of_vectors:
            yield f"For example {name}, {run}: a value moved by {finding.difference.gap:.3g}."
        elif (at := first_difference(alone.text, other.text)) is not None:
            token = finding.difference.token
            place = f"character {at + 1}" if token is None else f"token {token + 1}"
            yield f"For example {name}, from {place}:"
            yield f"{'alone':>10}  {excerpt(alone.text, at)}"
            yield f"{run:>10}  {excerpt(other.text, at)}"
        else:
            yield f"For example {name}, {run}: the text is the same, but {_unseen(alone, finding)}."

    def _caveats(self) -> Iterator[str]:
        outcomes = [*self._audit.alone, *(finding.outcome for finding in self._findings)]
        answers = [outcome for outcome in outcomes if isinstance(outcome, Reply)]
        if unscored := sum(answer.tokens is None and not answer.values for answer in answers):
            which = "" if not any(a.tokens for a in answers) else f" for {unscored} of its answers"
            yield (
                f"The server gives no log-probabilities{which}, so only text was compared. Drift "
                "that flips no token goes unseen; a higher --max-tokens gives it more chances."
            )
        if len(fingerprints := {a.fingerprint for a in answers if a.fingerprint}) > 1:
            yield (
                f"The answers carry {len(fingerprints)} different system fingerprints, so more "
                "than one kind of engine may stand behind this address."
            )


def say(console: Console, text: str) -> None:
    """Without markup, since answers and messages may hold anything."""
    console.print(Text(text), soft_wrap=not console.is_terminal)


def _unseen(alone: Reply, finding: _Finding) -> str:
    difference, other = finding.difference, finding.outcome
    if difference.token is not None:
        return f"token {difference.token + 1} is another"
    if difference.gap:
        return f"a log-probability moved by {difference.gap:.3g}"
    assert isinstance(other, Reply)
    if alone.finish_reason != other.finish_reason:
        return f"it ended with {other.finish_reason!r}, not {alone.finish_reason!r}"
    return "its digest is not"
