"""Which rows a second run has fixed and broken, and whether that is more than chance."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from samebits.jobs.accuracy.statistics import mcnemar
from samebits.jobs.accuracy.tally import judge
from samebits.jobs.diff.join import Pair
from samebits.util.progress import counted
from samebits.util.validation import brief

_MOVES = {(False, True): "fixed", (True, False): "broken"}
_SHOWN_IDS = 10
_SIGNIFICANT = 0.05


class GoldComparison:
    def __init__(self, column: str | None) -> None:
        self._column = column
        self._counts: Counter[tuple[bool, bool]] = Counter()  # by whether A and B are right
        self._ids: dict[str, list[str]] = defaultdict(list)

    def add(self, pair: Pair) -> None:
        if rights := self._rights(pair):
            self._counts[rights] += 1
            if (move := _MOVES.get(rights)) and len(self._ids[move]) < _SHOWN_IDS:
                self._ids[move].append(pair.id)

    def move_of(self, pair: Pair) -> str | None:
        rights = self._rights(pair)
        return _MOVES.get(rights) if rights else None

    def lines(self) -> Iterator[str]:
        if not (rows := self._counts.total()):
            yield from [f"No row of both files has a {self._column!r}"] * bool(self._column)
            return
        both, (fixed, broken) = self._counts[True, True], map(self._counts.__getitem__, _MOVES)
        before, now = (both + broken) / rows, (both + fixed) / rows
        yield f"Was {before:.1%} and is {now:.1%}, by {self._column!r} in {counted(rows, 'row')}"
        for move, count in zip(_MOVES.values(), (fixed, broken), strict=True):
            ids = ", ".join(map(brief, self._ids[move])) + ", ..." * (count > _SHOWN_IDS)
            yield f"{count:,} {move}{': ' * bool(ids)}{ids}"
        if fixed or broken:
            chance = mcnemar(fixed, broken)
            verdict = "is more than chance" if chance < _SIGNIFICANT else "could be chance"
            yield f"The difference {verdict} (McNemar's exact test, p = {chance:.2g})"

    def _rights(self, pair: Pair) -> tuple[bool, bool] | None:
        """Both are held against B's right answer if it has one, since that may be corrected."""
        if not (self._column and pair.a and pair.b):
            return None
        for given in (pair.b.input, pair.a.input):
            a, b = (
                judge(None if r.error else r.text or "", given, self._column, r.probs)
                for r in (pair.a, pair.b)
            )
            if b.gold is not None:
                return a.is_right, b.is_right
        return None
