"""What a comparison of two files comes to."""

import statistics
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterator

from samebits.jobs.diff.changes import Verdict
from samebits.jobs.diff.gold import GoldComparison
from samebits.jobs.diff.join import Pair, Side
from samebits.jobs.results.manifest import changed_values
from samebits.util.progress import counted

_SHOWN = 8  # lines of one kind
_EXAMPLES = 3  # of one verdict
_MAX_KEYS = 10_000  # of a tally, since labels can be new in every row
_ALWAYS_COUNTED = (Verdict.SAME_BITS, Verdict.OTHER_BITS, Verdict.OTHER_ANSWER)
_LISTED = sorted(Verdict, key=lambda verdict: verdict.is_same_text)


class Summary:
    def __init__(self, a: Side, b: Side, gold_column: str | None = None) -> None:
        self.sides = (a, b)
        columns = [gold_column, *(s.file.manifest.gold_column for s in (b, a) if s.file.manifest)]
        self.gold = GoldComparison(next(filter(None, columns), None))
        self._verdicts: Counter[Verdict] = Counter()
        self._differing: Counter[Verdict] = Counter()
        self._examples: dict[Verdict, list[str]] = defaultdict(list)
        self._labels: Counter[str] = Counter()
        self._moves: Counter[tuple[str, str, str]] = Counter()
        self._causes: Counter[str] = Counter()
        self._tokens, self._gaps = array("q"), array("d")

    def add(self, pair: Pair) -> None:
        self.gold.add(pair)
        change = pair.change
        self._verdicts[change.verdict] += 1
        if not change.differs:
            return
        self._differing[change.verdict] += 1
        if len(examples := self._examples[change.verdict]) < _EXAMPLES:
            examples.append(f"id {pair.id!r}: {change}" if pair.id else str(change))
        for label in change.labels:
            if label.name in self._labels or len(self._labels) < _MAX_KEYS:
                self._labels[label.name] += 1
            move = (label.name, label.before, label.now)
            if label.is_short and (move in self._moves or len(self._moves) < _MAX_KEYS):
                self._moves[move] += 1
        self._causes.update(change.causes)
        if change.token is not None:
            self._tokens.append(change.token)
        if change.gap is not None:
            self._gaps.append(change.gap)

    def differs(self, text_only: bool = False) -> bool:
        return bool(self._differing.keys() - ({Verdict.OTHER_BITS} if text_only else set()))

    @property
    def counts(self) -> dict[str, int]:
        shown = [v for v in _LISTED if self._verdicts[v] or v in _ALWAYS_COUNTED]
        return {verdict.value: self._verdicts[verdict] for verdict in shown}

    @property
    def files(self) -> list[str]:
        return [f"{side.file.path} ({counted(side.rows, 'row')})" for side in self.sides]

    @property
    def sections(self) -> dict[str, list[str]]:
        """A line that starts with spaces belongs to the one above."""
        sections = {
            "Accuracy": list(self.gold.lines()),
            "Changed labels": list(self._label_lines()),
            "Where the answers part": list(self._fork_lines()),
            "What differs between the runs": list(self._cause_lines()),
        }
        return {title: lines for title, lines in sections.items() if lines}

    def __str__(self) -> str:
        lines = [f"{s.letter}: {file}" for s, file in zip(self.sides, self.files, strict=True)]
        lines += ["", *(f"{count:>9,}  {verdict}" for verdict, count in self.counts.items())]
        examples = [
            line for v in _LISTED for each in self._examples[v] for line in each.split("\n")
        ]
        for title, section in (self.sections | {"For example": examples}).items():
            lines += ["", title, *(f"  {line}" for line in section)] if section else []
        # A file's text must not be able to send commands to the terminal.
        return "\n".join("".join(map(_printable, line)) for line in lines)

    def _label_lines(self) -> Iterator[str]:
        for name, count in self._labels.most_common(_SHOWN):
            yield f"{name}: {counted(count, 'row')}"
            moves = [(move, n) for move, n in self._moves.most_common() if move[0] == name]
            if 2 * sum(rows for _, rows in moves) < count:  # free text, short only by chance
                continue
            for (_, before, now), rows in moves[:_SHOWN]:
                yield f"  {before!r} became {now!r}: {rows:,}"
            if rest := count - sum(rows for _, rows in moves[:_SHOWN]):
                yield f"  other changes: {rest:,}"
        if len(self._labels) > _SHOWN:
            yield f"and {counted(len(self._labels) - _SHOWN, 'more field')}"

    def _fork_lines(self) -> Iterator[str]:
        if tokens := self._tokens:
            yield (
                f"First differing token: earliest {min(tokens):,}, median "
                f"{statistics.median_low(tokens):,}, in {counted(len(tokens), 'row')}"
            )
        if gaps := self._gaps:
            yield (
                f"Log-probability gap: median {statistics.median_low(gaps):.3g}, largest "
                f"{max(gaps):.3g}, in {counted(len(gaps), 'row')}"
            )
        compared = self._differing[Verdict.OTHER_BITS] + self._differing[Verdict.OTHER_ANSWER]
        if unscored := compared - len(gaps):
            yield (
                f"No token or gap can be given for {counted(unscored, 'row')}: that takes "
                "log-probabilities in both files, as from --logprobs 5"
            )

    def _cause_lines(self) -> Iterator[str]:
        a, b = self.sides
        lines = changed_values(*_stated(a, b))
        for cause, count in self._causes.most_common(_SHOWN):
            lines.append(f"the {cause} differs in {counted(count, 'changed row')}")
        yield from lines
        bare = [side.letter for side in self.sides if side.file.manifest is None]
        if bare and (lines or self.differs()):
            yield f"Settings cannot be compared: there is no manifest beside {' or '.join(bare)}"
        elif not lines and self.differs():
            yield "Nothing: the input, the settings and the fingerprint are the same"


def _stated(a: Side, b: Side) -> tuple[dict[str, object], dict[str, object]]:
    """What both files say of their runs, from the manifests or else from the rows."""
    before: dict[str, object] = {}
    now: dict[str, object] = {}
    for side, stated in ((a, before), (b, now)):
        if a.file.manifest and b.file.manifest and (manifest := side.file.manifest):
            stated["model"] = " or ".join(dict.fromkeys(e.model for e in manifest.engines))
            stated["samebits"] = " or ".join(dict.fromkeys(e.release for e in manifest.engines))
            stated["the input's SHA-256"] = manifest.input.sha256[:12]
            stated |= manifest.settings.given()
        elif a.models and b.models:
            stated["model"] = " or ".join(sorted(side.models))
        if a.parts and b.parts:
            stated |= {f"the fingerprint's {name}": part for name, part in side.parts.items()}
        elif side.fingerprints:
            stated["the fingerprint"] = " or ".join(sorted(side.fingerprints))
    return before, now


def _printable(character: str) -> str:
    return character if character.isprintable() else ascii(character)[1:-1]
