"""Recomputing a job's rows, to prove that its output is what the engine gives."""

import contextlib
import itertools
import json
import random
from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from enum import Enum
from pathlib import Path
from typing import Any

from samebits.adapters.named import read_modules
from samebits.checkpoint.fingerprint import NUMERICS_VERSION
from samebits.comparison.difference import excerpt, first_difference
from samebits.jobs.diff.changes import compare_results
from samebits.jobs.diff.results import read_result
from samebits.jobs.inputs.dataset import Dataset
from samebits.jobs.inputs.image_files import ImageReader
from samebits.jobs.inputs.rows import Row, RowId
from samebits.jobs.results.manifest import Manifest, engine_changes, manifest_path, refusal
from samebits.jobs.results.output import read_record
from samebits.jobs.results.table import Table
from samebits.jobs.results.used_parts import unused_parts
from samebits.jobs.running.meter import Meter
from samebits.jobs.running.ordering import answers_in_order
from samebits.jobs.running.run import Model, open_engines
from samebits.jobs.running.validators import before_validation
from samebits.jobs.settings import RunOptions
from samebits.settings import EngineSettings, ModelSettings
from samebits.util import progress
from samebits.util.progress import counted
from samebits.util.validation import Json, brief, check_integer, setting

_ABSENT = object()
_IMAGE_ERRORS = ("invalid_image", "image_not_allowed")


class Cause(Enum):
    EDITED = "the record was edited"
    TABLE = "the table was edited"
    IMAGE = "an image changed"
    ADAPTER = "the adapter changed"
    ENGINE = "the engine changed"
    UNEXPLAINED = "the record was edited, or the engine broke its promise"


@dataclass(frozen=True)
class Mismatch:
    line: int  # of the output
    id: RowId | None
    cause: Cause
    detail: str

    def __str__(self) -> str:
        row = "" if self.id is None else f" (id {self.id})"
        return f"line {self.line}{row}: {self.cause.value}: {self.detail}"


@dataclass(frozen=True)
class ReplayOptions:
    sample: int | None = setting("Recompute only N rows, at random.")
    sample_seed: int = setting("Chooses those rows.", 0)
    lora: str | None = setting("Where the job's --lora is now.")
    lora_modules: Sequence[str] = setting("Where its named adapters are now: NAME=PATH ...", ())
    allow_image_dir: Sequence[str] = setting("As the job was given.", ())
    allow_image_host: Sequence[str] = setting("As the job was given.", ())


@dataclass
class ReplaySummary:
    total_rows: int
    finished_rows: int
    replayed_rows: int = 0
    differing_rows: int = 0
    engine_changes: str = ""  # against the engine that wrote last, in what the rows rely on
    edited_table_rows: int = 0


def replay_job(
    model: Model | None,
    engine_settings: EngineSettings,
    source: Path | None,
    target: Path,
    report: Callable[[Mismatch], None],
    asked: ReplayOptions,
) -> ReplaySummary:
    """The job's settings come from its manifest, as do a model, an input's name and engine
    settings that are left unset."""
    table = Table.named(target.expanduser())
    target = table.records if table else target.expanduser().resolve()
    if table and not target.exists():
        raise table.without_records()
    lines = _count_lines(target)
    if (manifest := Manifest.read(target)) is None:
        raise refusal(
            f"{target.name} has no {manifest_path(target).name}, which holds its settings"
        )
    model = manifest.engines[-1].model if model is None else model
    places, elsewhere = _places_in_reach(target, manifest, min(lines, manifest.input.rows))
    if elsewhere and not places:
        raise refusal(elsewhere, code="numerics_changed")
    if elsewhere:
        progress.note(f"{elsewhere}. Going on with the other {counted(len(places), 'row')}")
    job, lora, sample = manifest.settings, asked.lora, asked.sample
    modules = {**(job.lora_modules or {}), **read_modules(asked.lora_modules)}
    settings = replace(job, lora=job.lora if lora is None else lora, lora_modules=modules)
    manifest.check_settings(settings, target)
    dataset = Dataset(source or target.parent / Path(manifest.input.name).name, settings)
    manifest.check_input(dataset, target)
    images = ImageReader(dataset.folder, asked.allow_image_dir, asked.allow_image_host)
    summary = ReplaySummary(dataset.count, min(lines, dataset.count))
    if sample is not None and check_integer("sample", sample, 1) < len(places):
        places = random.Random(asked.sample_seed).sample(places, sample)
    chosen = places if isinstance(places, range) else set(places)
    stored: deque[tuple[int, RowId, bytes, set[str], str | None]] = deque()

    def rows() -> Iterator[Row]:
        with target.open("rb") as written:
            for place, (line, (row_id, entry)) in enumerate(
                zip(written, dataset.entries(), strict=False)
            ):
                if place in chosen:
                    row = dataset.row(row_id, entry)
                    stored.append((place + 1, row_id, line, unused_parts([row]), row.adapter))
                    yield row

    engine_settings = manifest.with_arithmetic(_with_recorded(engine_settings, manifest, model))
    with (
        open_engines(model, engine_settings, dataset, RunOptions()) as engines,
        Meter("Replaying", len(chosen), 0, 0, True, errors_shown=0) as meter,
    ):
        known = {k: v for each in manifest.engines for k, v in each.parts_by_fingerprint.items()}
        labels, never_used = set(), unused_parts([])
        for answer in answers_in_order(rows(), engines, images, meter.count):
            number, row_id, line, unused, label = stored.popleft()
            summary.replayed_rows += 1
            never_used &= unused
            labels.add(label)
            if line == answer.line:
                continue
            parts = engines.adapters.get(label or "", engines.fingerprint).parts
            if found := _explain(line, answer.line, known, parts, unused):
                summary.differing_rows += 1
                report(Mismatch(number, row_id, *found))
    last = manifest.engines[-1]
    summary.engine_changes = last.changes(engines, never_used, labels)
    if lines > dataset.count:
        summary.differing_rows += lines - dataset.count
        report(Mismatch(dataset.count + 1, None, Cause.EDITED, "the input has no row for it"))
    for number, detail in table.edits(manifest) if table else ():
        summary.edited_table_rows += 1
        report(Mismatch(number, None, Cause.TABLE, detail))
    return summary


def _count_lines(path: Path) -> int:
    try:
        with path.open("rb") as lines:
            count = sum(1 for _ in lines)
    except OSError as error:
        raise refusal(f"cannot read {path}: {error.strerror}") from None
    if not count:
        raise refusal(f"{path.name} is empty, so there is nothing to replay")
    return count


def _places_in_reach(path: Path, manifest: Manifest, rows: int) -> tuple[Sequence[int], str]:
    """The records of this release's numerics, from 0, and where to replay the others."""
    releases = {
        fingerprint: engine.release
        for engine in manifest.engines
        if engine.parts.get("numerics") != str(NUMERICS_VERSION)
        for fingerprint in engine.parts_by_fingerprint
    }
    if not releases:
        return range(rows), ""
    places, others = [], Counter[str]()
    with path.open("rb") as lines:
        for place, line in enumerate(itertools.islice(lines, rows)):
            record = read_record(line)
            if release := releases.get(str(record and record.get("fingerprint"))):
                others[release] += 1
            elif record or line.endswith(b"\n"):  # a torn last line is no release's record
                places.append(place)
    return places, ". ".join(
        f"{path.name} has {counted(count, 'row')} of other numerics, whose bits this release "
        f"cannot give. Use samebits {release} to replay them"
        for release, count in others.items()
    )


def _with_recorded(settings: EngineSettings, manifest: Manifest, model: Model) -> EngineSettings:
    last, unset = manifest.engines[-1], EngineSettings()
    names = [each.name for each in fields(ModelSettings) if each.name in last.settings]
    names = [name for name in names if name != "revision" or model == last.model]
    left = [name for name in names if getattr(settings, name) == getattr(unset, name)]
    return replace(settings, **{name: last.settings[name] for name in left})


def _explain(
    line: bytes,
    fresh_line: bytes,
    known: Mapping[str, Mapping[str, str]],
    parts: Mapping[str, str],
    unused: set[str],
) -> tuple[Cause, str] | None:
    """None if only the fingerprint differs: another engine has then given the same bits.

    `known` has the parts of each of the job's fingerprints, and `parts` those that the row got now.
    """
    stored, fresh = read_record(line.rstrip(b"\r\n") + b"\n"), json.loads(fresh_line)
    if stored is None:
        return Cause.EDITED, "the line is not a whole record"
    try:
        stored = before_validation(stored)
    except (ValueError, LookupError, TypeError, AttributeError):
        return Cause.EDITED, "it is marked as validated, but holds no JSON answer"
    fingerprint = stored.get("fingerprint")
    if not isinstance(fingerprint, str) or fingerprint not in known:
        return Cause.EDITED, f"the manifest does not list its fingerprint, {brief(fingerprint)}"
    then = known[fingerprint]
    if (adapter := stored.pop("adapter_hash", None)) != then.get("adapter"):
        return Cause.EDITED, f"its adapter_hash, {brief(adapter)}, is not its fingerprint's"
    same_adapter = fresh.pop("adapter_hash", None) == adapter
    if "image_hashes" in stored:  # the key covers files, which may differ with the same pixels
        stored.pop("request", None)
    same_tokenizer = then.get("tokenizer") == parts["tokenizer"]
    changes = [
        (path, before, now)
        for path, before, now in _changes(stored, fresh)
        if not (
            path.endswith("fingerprint") and (before, now) == (fingerprint, fresh["fingerprint"])
        )
    ]
    if not changes:
        return None
    if image := _image_change(stored, fresh):
        return Cause.IMAGE, image
    telling = [change for change in changes if change[0].endswith(("text", "content"))]
    detail = _describe(*(telling or changes)[0])
    if not any(path.endswith(("digest", "error", "error.message")) for path, _, _ in changes):
        return Cause.EDITED, detail
    with contextlib.suppress(ValueError):  # an edit can leave a record in any shape
        change = compare_results(read_result(stored), read_result(fresh), same_tokenizer)
        detail = str(change) if change.differs else detail
    if not same_adapter:
        return Cause.ADAPTER, detail
    return Cause.ENGINE if engine_changes(then, parts, unused) else Cause.UNEXPLAINED, detail


def _image_change(stored: Json, fresh: Json) -> str | None:
    before, now = (r["error"] and r["error"]["code"] in _IMAGE_ERRORS for r in (stored, fresh))
    if now and not before:
        return str(fresh["error"]["message"])
    if before and not now:
        return "it could not be read then, and can be now"
    hashes = [record.get("image_hashes") or [] for record in (stored, fresh)]
    for number, (old, new) in enumerate(itertools.zip_longest(*hashes), 1):
        if old and new and old != new:
            return f"the pixels of image {number} do not match the record's hash"
    return None


def _changes(before: Any, now: Any, path: str = "") -> Iterator[tuple[str, Any, Any]]:
    """Digests count, and the keys that the stored record has: a release may add to its records."""
    if isinstance(before, dict) and isinstance(now, dict):
        is_whole = path.startswith(("input", "parsed"))  # whose keys are the user's
        for key in {**before, **{k: v for k, v in now.items() if is_whole or k == "digest"}}:
            inner = f"{path}.{key}" if path else key
            yield from _changes(before.get(key, _ABSENT), now.get(key, _ABSENT), inner)
    elif isinstance(before, list) and isinstance(now, list) and len(before) == len(now):
        for place, pair in enumerate(zip(before, now, strict=True)):
            yield from _changes(*pair, f"{path}[{place}]")
    elif repr(before) != repr(now):  # 1, 1.0 and true are equal, but not the same
        yield path, before, now


def _describe(path: str, before: Any, now: Any) -> str:
    if isinstance(before, str) and isinstance(now, str):
        at = first_difference(before, now) or 0
        stored, replayed = excerpt(before, at), excerpt(now, at)
        return f"{path} differs at character {at + 1}: stored {stored}, replayed {replayed}"
    stored, replayed = ("nothing" if value is _ABSENT else brief(value) for value in (before, now))
    return f"{path} differs: stored {stored}, replayed {replayed}"
