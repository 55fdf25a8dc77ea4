"""One run of a job, from its checks to its summary."""

import contextlib
import itertools
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from samebits.device.sharing import Device
from samebits.errors import InvalidRequestError, SamebitsError
from samebits.jobs.accuracy.tally import tally_of
from samebits.jobs.inputs.dataset import Dataset
from samebits.jobs.inputs.image_files import ImageReader
from samebits.jobs.inputs.rows import Row
from samebits.jobs.results.output import (
    Output,
    as_begun,
    check_output_path,
    locked,
    set_aside,
    writing,
)
from samebits.jobs.results.table import Table, records_of
from samebits.jobs.running.answers import Answer, Answerer
from samebits.jobs.running.meter import Meter
from samebits.jobs.running.ordering import Engines, answers_in_order
from samebits.jobs.running.reuse import Reuser
from samebits.jobs.running.validators import Validate
from samebits.jobs.settings import JobSettings, RunOptions
from samebits.jobs.summary import BatchSummary, describe_settings
from samebits.llm import LLM
from samebits.runtime.variant import load_variant, task_of
from samebits.settings import EngineSettings
from samebits.util.progress import counted
from samebits.util.validation import field_error

Model = str | os.PathLike[str] | LLM


def run_job(
    model: Model,
    engine_settings: EngineSettings,
    source: object,
    target: Path,
    settings: JobSettings,
    options: RunOptions,
    validate: Validate | None = None,
) -> BatchSummary:
    note = options.note
    if options.ray and isinstance(engine_settings.device, Device):
        raise field_error("ray", "cannot go with a Device, which belongs to one process")
    if isinstance(model, LLM):
        if options.ray or engine_settings != EngineSettings():
            message = "a loaded LLM takes neither ray nor engine settings. Pass the model's name"
            raise InvalidRequestError(message, param="model")
        name, engine_settings = model._variant.name, model._variant.settings
    else:
        name = os.fspath(model)
    file = Path(source).expanduser() if isinstance(source, str | os.PathLike) else None
    check_output_path(target := target.expanduser(), file)
    # Links are resolved, so that a link and its file share one lock and one manifest.
    table = Table.named(target)
    target = table.records if table else target.resolve()
    if table:
        check_output_path(target, file)
    others = [other for other in map(records_of, map(Path, options.reuse)) if other != target]
    task = model._variant.task if isinstance(model, LLM) else task_of(model, engine_settings)
    settings = settings.for_task(task)
    dataset = Dataset(source, as_begun(settings, target, options.update))
    images = ImageReader(dataset.folder, options.allow_image_dir, options.allow_image_host)
    if options.gold_column is not None:
        dataset.check_has(options.gold_column)
    if table:
        table.check_holds(dataset.count)
    note(dataset.describe())
    if prompt := dataset.first_prompt():
        note(f"first prompt: {prompt}")
    with writing(target):
        target.parent.mkdir(parents=True, exist_ok=True)
    with locked(target):
        with writing(target):
            output = Output(target, dataset, options.update)
            if table:
                table.check_replaceable(output.manifest)
        if output.finished.rows:
            note(f"resuming {target.name}, which has {output.finished.rows:,} of them")
        if output.recount:
            note(output.recount)
        manifest, begun = output.manifest, output.begun or output.manifest
        engine_settings = begun.with_arithmetic(engine_settings)
        with open_engines(model, engine_settings, dataset, options) as engines:
            if found := begun.check_engine(
                engines, output.finished_rows, options.allow_new_fingerprint
            ):
                old = "stay as they are" if begun is manifest else "are computed again"
                note(f"finished rows {old}, and new ones get another engine: {found}")
            if engines.in_force:
                note(describe_settings(engines.in_force))
            is_new = manifest.add_engine(engines, name, engine_settings)
            wanted = dataset.settings, options.gold_column or manifest.gold_column
            if is_new or (manifest.settings, manifest.gold_column) != wanted:
                manifest.settings, manifest.gold_column = wanted  # as `check_settings` lets them
                with writing(target):
                    output.begin_update()
                    manifest.write(target)
            try:
                meter = _fill(output, dataset, engines, options, validate, images, others)
            except (SamebitsError, KeyboardInterrupt):
                note(f"stopped with {output.finished.rows:,} rows written. Run it again to resume")
                raise
        with writing(target):
            output.end_update(note)
        if table:
            with writing(table.path):
                table.write(manifest, note)
        tally = tally_of(target, manifest)
    summary = BatchSummary(
        rows=output.finished.rows,
        total_rows=dataset.count,
        errors=dict(output.finished.failures.most_common()),
        computed_rows=meter.rows - meter.reused_rows,
        reused_rows=meter.reused_rows,
        tally=tally,
        records=target,
        generated_tokens=meter.tokens,
        seconds=meter.seconds,
        fingerprint=str(engines.fingerprint),
        warned_rows=output.finished.warned,
        first_warning=output.finished.first_warning,
    )
    note(str(summary))
    return summary


@contextlib.contextmanager
def open_engines(
    model: Model, engine_settings: EngineSettings, dataset: Dataset, options: RunOptions
) -> Iterator[Engines]:
    with contextlib.ExitStack() as stack:
        if options.ray is not None and not isinstance(model, LLM):
            from samebits.jobs.running.cluster import connect  # says so if Ray is not installed

            stack.enter_context(connect(options.ray))
            from samebits.jobs.running.actors import Actors

            actors = Actors(model, engine_settings, dataset, options.ray_actors)
            stack.callback(actors.close)
            options.note(f"starting {actors.placement}")
            actors.wait_until_ready()
            yield actors
            return
        if isinstance(model, LLM):
            variant = model._variant
        else:
            variant = stack.enter_context(contextlib.closing(load_variant(model, engine_settings)))
        answerer = Answerer(
            variant, dataset.settings, dataset.is_openai, dataset.folder, dataset.adapters
        )
        stack.callback(answerer.cancel)
        yield answerer


def _fill(
    output: Output,
    dataset: Dataset,
    engines: Engines,
    options: RunOptions,
    validate: Validate | None,
    images: ImageReader,
    others: Sequence[Path],
) -> Meter:
    with contextlib.closing(output), contextlib.ExitStack() as stack:
        output.open(options.retry_errors)
        done, failed = output.finished.rows, output.finished.failures.total()
        stop = max(min(options.limit or dataset.count, dataset.count), done, output.earlier_rows)
        earlier = stack.enter_context(contextlib.closing(output.earlier_successes()))
        kept = sum(map(bool, itertools.islice(output.earlier_successes(), done, None)))
        meter = Meter("Answering", stop, done + kept, failed, bool(options.use_tqdm))
        stack.enter_context(meter)

        def remaining() -> Iterator[Row | Answer]:
            pairs = zip(
                dataset.entries(), itertools.chain(earlier, itertools.repeat(None)), strict=False
            )
            for (row_id, entry), answer in itertools.islice(pairs, done, stop):
                yield answer or dataset.row(row_id, entry)

        if done >= stop:
            return meter
        known = [*set_aside(output.path), *others]
        reuser = Reuser(engines, dataset.settings, known, output.path)
        stack.callback(reuser.close)
        answers = answers_in_order(remaining(), reuser, images, meter.count, validate)
        for answer in stack.enter_context(contextlib.closing(answers)):
            at = output.finished.size
            output.append(answer)
            reuser.note_written(answer, at)
    if known and reuser.reseeded_rows and not dataset.has_ids:
        options.note(
            f"{counted(reuser.reseeded_rows, 'row')} had an answer under another seed. A row that "
            "samples and has no id is seeded by its position. Give rows ids to keep their answers"
        )
    if others and not meter.reused_rows:
        options.note("--reuse gave no answer: that takes the same request and fingerprint")
    return meter
