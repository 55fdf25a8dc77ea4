"""samebits as a stage of your own Ray Data pipeline."""

import json
import os
import secrets
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow

from samebits.checkpoint.fingerprint import hash_content
from samebits.jobs.inputs.entry import Entry, bad_input, column_key
from samebits.jobs.inputs.image_files import ImageReader
from samebits.jobs.inputs.readers.ray_batches import read_ray_batch
from samebits.jobs.inputs.rows import Row, given_id, missing_column, read_row
from samebits.jobs.results.records import POOLED_FIELDS
from samebits.jobs.running.actors import open_variant
from samebits.jobs.running.answers import Answerer
from samebits.jobs.running.ordering import answers_in_order
from samebits.jobs.running.validators import validator_for
from samebits.jobs.settings import JOB_KEYWORDS, JobSettings, RunOptions
from samebits.params import RANDOM_SEED, PoolingParams, SamplingParams
from samebits.settings import EngineSettings
from samebits.util.validation import Json, lists_keywords, take

__all__ = ["Predictor"]

# It reads no file.
_SETTINGS = [each for each in JOB_KEYWORDS if each.name not in ("encoding", "sheet")]


class Predictor:
    """A class for `Dataset.map_batches` that holds one engine.

    It reads the columns that `samebits batch` reads, and answers a row with an id exactly as that
    does. It adds the text columns `generated_text`, `finish_reason`, `digest`, `error` (empty
    unless the row failed) and `record` (the whole result as JSON). A model that does not generate
    has `embedding`, `score` or `label` in place of the first two. Calls may overlap, and then
    share the engine's batch.
    """

    @lists_keywords(*_SETTINGS)
    def __init__(
        self,
        model: str | os.PathLike[str],
        sampling_params: SamplingParams | PoolingParams | None = None,
        *,
        reasoning_effort: str | None = None,
        allow_image_dir: Sequence[str] = (),
        allow_image_host: Sequence[str] = (),
        **keywords: Any,
    ) -> None:
        own = take(keywords, _SETTINGS)
        settings = JobSettings.from_keywords(own, sampling_params, reasoning_effort)
        self._settings = replace(settings, drawn_seed=secrets.randbits(53))
        allowed = RunOptions(allow_image_dir=allow_image_dir, allow_image_host=allow_image_host)
        self._images = ImageReader(Path(), allowed.allow_image_dir, allowed.allow_image_host)
        self._validate = validator_for(sampling_params)
        settings.check_modules_are_chosen()
        variant = open_variant(model, EngineSettings.from_keywords("Predictor", keywords))
        self._settings = self._settings.for_task(variant.task)
        self._answerer = Answerer(variant, self._settings)
        # Each column's field in a record, and what a failed row gets. That is never None, so that
        # a column's type does not change from one block to the next.
        self._own: dict[str, tuple[str, Any]] = {
            "generated_text": ("text", ""),
            "finish_reason": ("finish_reason", ""),
        }
        if name := POOLED_FIELDS.get(variant.task):
            width = variant.pooler(variant.task).dimensions(
                PoolingParams(**settings.sampling_params)
            )
            self._own = {
                name: (name, {"embedding": [np.nan] * width, "score": np.nan}.get(name, ""))
            }

    def __call__(self, batch: Any) -> Any:
        """An Arrow table gives a table. NumPy and pandas columns give a dict of columns."""
        is_arrow = isinstance(batch, pyarrow.Table)
        names = batch.column_names if is_arrow else list(batch)
        if missing := missing_column(self._settings, names):
            raise bad_input(f"the batch has no column {missing!r}, only {', '.join(names)}")
        self._settings.check_template(set(map(column_key, names)))
        for name in (*self._own, "digest", "error", "record"):
            if name in names:
                raise bad_input(f"the batch already has a column {name!r}. Rename it")
        entries = read_ray_batch(batch, self._settings.id_column or "id")
        rows = map(self._row, entries)
        answers = answers_in_order(rows, self._answerer, self._images, validate=self._validate)
        added = self._columns([json.loads(answer.line) for answer in answers])
        if not is_arrow:
            return {name: batch[name] for name in names} | added
        for name, values in added.items():
            column = pyarrow.array(
                values.ravel(), pyarrow.string() if values.dtype == object else None
            )
            if values.ndim == 2:
                column = pyarrow.FixedSizeListArray.from_arrays(column, values.shape[1])
            batch = batch.append_column(name, column)
        return batch

    def _columns(self, records: list[Json]) -> dict[str, Any]:
        columns = {}
        for name, (field, blank) in {**self._own, "digest": ("digest", "")}.items():
            values = [blank, *(blank if each[field] is None else each[field] for each in records)]
            columns[name] = np.array(values, object if blank == "" else np.float32)[1:]
        errors = (record["error"] for record in records)
        reasons = [f"{error['code']}: {error['message']}" if error else "" for error in errors]
        return columns | {
            "error": np.array(reasons, object),
            "record": np.array([*map(_as_text, records)], object),
        }

    def _row(self, entry: Entry) -> Row:
        row_id = given_id(entry.fields, self._settings.id_column or "id")
        if row_id is None and self._settings.sampling_params.get("seed") == RANDOM_SEED:
            row_id = secrets.token_hex(8)
        elif row_id is None:  # rows on Ray have no fixed order, so the request gives the seed
            asked = read_row(entry, 0, self._settings)
            row_id = hash_content(
                [asked.raw_prompt, [m["content"] for m in asked.messages], *asked.texts]
            )
        return read_row(entry, row_id, self._settings)


def _as_text(record: Json) -> str:
    """Without what the batch's columns hold already."""
    del record["input"]
    record.pop("embedding", None)
    if error := record["error"]:
        del error["line"]
    return json.dumps(record, ensure_ascii=False)
