"""Two result files joined by id, in a temporary database so that memory stays flat."""

import contextlib
import json
import re
import sqlite3
from collections.abc import Iterator
from dataclasses import dataclass, field

from samebits.jobs.diff.changes import Change, Verdict, compare_results
from samebits.jobs.diff.results import Result, ResultFile
from samebits.jobs.inputs.entry import bad_input
from samebits.jobs.scratch import needing_temporary_room

_MAX_NAMES = 100  # of fingerprints or models in one file
# pandas saves the id 1 as 1.0, and a spreadsheet 007 as 7. Two such ids are joined only where each
# file has one spelling of that number, since 1 and 1.0 may also be two rows.
_WHOLE_NUMBER = re.compile(r"(-?)([0-9]++)(?:\.0+)?")
_JOIN_NUMBERS = """
    update rows set id = number where number in (
        select number from rows where number is not null group by number
        having count(distinct id) = 2
            and count(distinct side) = 2 and count(distinct side || id) = 2
    )
"""


@dataclass
class Side:
    """A file, and what reading it showed."""

    letter: str
    file: ResultFile
    rows: int = 0
    fingerprints: set[str] = field(default_factory=set)
    models: set[str] = field(default_factory=set)

    def add(self, result: Result) -> None:
        self.rows += not result.choice
        for names, name in ((self.fingerprints, result.fingerprint), (self.models, result.model)):
            if name and len(names) < _MAX_NAMES:
                names.add(name)

    @property
    def parts(self) -> dict[str, str]:
        """Those of its engines' fingerprints. Where several engines differ, a part lists each."""
        engines = self.file.manifest.engines if self.file.manifest else []
        used = [
            each.parts
            | {f"adapter {k!r}": v.parts.get("adapter", "") for k, v in each.adapters.items()}
            for each in engines
            if not self.fingerprints.isdisjoint(each.parts_by_fingerprint)
        ]
        names = dict.fromkeys(name for parts in used for name in parts)
        return {n: " or ".join(dict.fromkeys(p.get(n, "unset") for p in used)) for n in names}


@dataclass(frozen=True)
class Pair:
    id: str
    change: Change
    a: Result | None = None
    b: Result | None = None


def join(a: Side, b: Side) -> Iterator[Pair]:
    """Unreadable rows, then every id in A's order, then those that only B has."""
    with needing_temporary_room(), contextlib.closing(sqlite3.connect("")) as database:
        database.execute("create table rows (id, number, side, line, result)")
        for side in (a, b):
            yield from _load(database, side)
        database.execute(_JOIN_NUMBERS)
        database.execute("create index ids on rows (id)")
        same_tokenizer = len({side.parts.get("tokenizer") for side in (a, b)} - {None}) < 2
        for (key,) in database.execute("select id from rows group by id order by min(rowid)"):
            found: dict[str, dict[int, Result]] = {a.letter: {}, b.letter: {}}
            query = "select side, line, result from rows where id = ? order by rowid"
            places: dict[str, list[int]] = {a.letter: [], b.letter: []}
            for letter, line, stored in database.execute(query, [key]):
                result = Result.model_validate(json.loads(stored))
                found[letter].setdefault(result.choice or 0, result)
                places[letter].append(line)
            yield _pair(json.loads(key), found, places, same_tokenizer)


def _load(database: sqlite3.Connection, side: Side) -> Iterator[Pair]:
    first_problem = ""
    for line, row_id, result in side.file.results():
        if isinstance(result, str):
            first_problem = first_problem or f". Line {line}: {result}"
            yield Pair("", Change(Verdict.UNREADABLE, [f"line {line} of {side.letter}: {result}"]))
            continue
        side.add(result)
        stored = json.dumps(result.model_dump(exclude_defaults=True))
        whole = _WHOLE_NUMBER.fullmatch(row_id)
        number = whole and json.dumps(whole[1] + (whole[2].lstrip("0") or "0"))
        row = (json.dumps(row_id), number, side.letter, line, stored)
        database.execute("insert into rows values (?, ?, ?, ?, ?)", row)
    if not side.rows:
        raise bad_input(
            f"{side.file.path} holds no results of `samebits batch` and no OpenAI Batch "
            f"output{first_problem}"
        )


def _pair(
    row_id: str,
    choices: dict[str, dict[int, Result]],
    lines: dict[str, list[int]],
    same_tokenizer: bool,
) -> Pair:
    a, b = map(_merged, choices.values())
    if repeats := [
        f"on lines {', '.join(map(str, found[:5]))}{', ...' * (len(found) > 5)} of {letter}"
        for letter, found in lines.items()
        if len(found) > len(choices[letter])
    ]:
        return Pair(row_id, Change(Verdict.REPEATED, repeats), a, b)
    if a is None or b is None:
        return Pair(row_id, Change(Verdict.ONLY_A if a else Verdict.ONLY_B), a, b)
    try:
        return Pair(row_id, compare_results(a, b, same_tokenizer), a, b)
    except ValueError:
        return Pair(row_id, Change(Verdict.UNREADABLE, ["its logprobs have an unknown form"]), a, b)


def _merged(choices: dict[int, Result]) -> Result | None:
    """A table has a row for each choice."""
    rows = [choices[index] for index in sorted(choices)]
    if len(rows) > 1:
        return rows[0].model_copy(update={"choices": rows})
    return rows[0] if rows else None
