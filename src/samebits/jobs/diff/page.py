"""A comparison as one HTML page. It holds the rows as JSON, and draws a screenful at a time."""

import contextlib
import json
from collections.abc import Callable, Iterator
from importlib.resources import files
from pathlib import Path

from samebits.jobs.diff.changes import Verdict
from samebits.jobs.diff.join import Pair
from samebits.jobs.diff.results import Result
from samebits.jobs.diff.summary import Summary
from samebits.jobs.results.manifest import check_page_name, drafted
from samebits.jobs.results.output import writing
from samebits.jobs.results.table.cells import as_text

_INPUT_CHARACTERS = 1000  # of a cell; the page is about the answers


@contextlib.contextmanager
def page(path: Path, summary: Summary) -> Iterator[Callable[[Pair], None]]:
    """Gives the function that adds a row. The summary is written last, once it is complete."""
    check_page_name(path)
    template = files(__package__).joinpath("page.html").read_text(encoding="utf-8")
    head, tail = template.split("REPORT")
    with writing(path), drafted(path) as draft, draft.open("w", encoding="utf-8") as stream:

        def add(pair: Pair) -> None:
            if pair.change.verdict is not Verdict.SAME_BITS:
                stream.write(_script_json(_row(pair, summary.gold.move_of(pair))) + ",\n")

        stream.write(head + "[\n")
        yield add
        whole = {"files": summary.files, "counts": summary.counts, "sections": summary.sections}
        stream.write(_script_json(whole) + "]" + tail)


def _row(pair: Pair, move: str | None) -> dict[str, object]:
    change, results = pair.change, (pair.a, pair.b)
    given = next((result.input for result in results if result and result.input), {})
    return {
        "id": pair.id,
        "verdict": change.verdict.value,
        "words": [*filter(None, [move]), *change.words],
        "input": [[name, _clipped(as_text(value))] for name, value in given.items()],
        "texts": [result and result.answers[change.choice].whole_text for result in results],
        "errors": [_error(result) for result in results],
    }


def _error(result: Result | None) -> str | None:
    return f"{result.error.code}: {result.error.message}" if result and result.error else None


def _clipped(text: str) -> str:
    return text[:_INPUT_CHARACTERS] + "…" * (len(text) > _INPUT_CHARACTERS)


def _script_json(value: object) -> str:
    """Without `<`, nothing in it can end the script element."""
    return json.dumps(value, separators=(",", ":")).replace("<", "\\u003c")
