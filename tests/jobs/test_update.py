"""`update` and `reuse`: a fresh run's bytes, without computing any request twice."""

import contextlib
import json
import random
from dataclasses import replace
from pathlib import Path

import pydantic
import pytest

from samebits import InvalidRequestError, SamplingParams, StructuredOutputsParams
from samebits.jobs.inputs.keys import request_key
from samebits.jobs.results.manifest import Manifest
from samebits.jobs.results.output import Output
from samebits.jobs.results.table import Table
from samebits.jobs.running.answers import Answerer
from tests.jobs.files import records, run, write_rows
from tests.support.pictures import noise

GREEDY = SamplingParams(temperature=0, max_tokens=3)
SAMPLED = SamplingParams(temperature=1, max_tokens=3)
LABELS = SamplingParams(structured_outputs=StructuredOutputsParams(choice=["yes", "no"]))
JOBS = {
    "greedy": ("llama", GREEDY),
    "sampled": ("llama", SAMPLED),
    "labels": ("llama", LABELS),
    "vectors": ("bert-embed", None),
}


class Killed(BaseException):
    pass


@pytest.fixture
def started(monkeypatch):
    """The sound rows that reach an engine, as their key and their seed."""
    rows, start = [], Answerer.start

    def noting(self, row, deliver):
        if key := request_key(row, self._settings):
            rows.append((key, row.params and row.params.seed))
        start(self, row, deliver)

    monkeypatch.setattr(Answerer, "start", noting)
    return rows


@contextlib.contextmanager
def killed(rng):
    """Before one of the steps that change a file, or not at all."""
    steps = [
        (Output, "append"),
        (Manifest, "write"),
        (Path, "rename"),
        (Path, "unlink"),
        (Table, "write"),
    ]
    owner, name = rng.choice([steps[0], *steps])
    step, left = getattr(owner, name), iter(range(rng.randint(0, 12 if name == "append" else 1)))

    def dying(*arguments, **keywords):
        if next(left, None) is None:
            raise Killed
        return step(*arguments, **keywords)

    with pytest.MonkeyPatch.context() as patch, contextlib.suppress(Killed):
        patch.setattr(owner, name, dying)
        yield


def edited(rows, rng):
    rows = [row | {"note": rng.random()} for row in rows if rng.random() > 0.15]
    for row in rng.sample(rows, min(2, len(rows))):
        row.update(
            rng.choice([{"prompt": f"new {rng.random()}"}, {"id": rng.random()}, {"prompt": ""}])
        )
    rows += [{"id": rng.random(), "prompt": f"text {rng.randrange(9)}"} for _ in range(4)]
    return rng.sample(rows, len(rows))


def stored_requests(folder):
    lines = (line for file in folder.glob("out*jsonl*") for line in file.read_bytes().splitlines())
    return {json.loads(line).get("request") for line in lines if line.startswith(b'{"id"')}


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.glob("out*")}


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "tsv", "xlsx", "parquet"])
@pytest.mark.parametrize("job", JOBS)
def test_updates_and_kills_end_with_a_fresh_runs_bytes(
    llms, source, tmp_path, started, job, suffix
):
    (name, params), rng, rows = JOBS[job], random.Random(job + suffix), []
    folder = tmp_path / "job"

    def update():
        had = stored_requests(folder)
        started.clear()
        try:
            return run(llms(name), source, folder / f"out.{suffix}", params, update=True)
        finally:
            keys = [f"{key}:{seed}" if job == "sampled" else key for key, seed in started]
            assert len(set(keys)) == len(keys) and not had.intersection(keys)

    for turn in range(4):
        write_rows(source, rows := edited(edited(rows, rng), rng))
        for _ in range(2):
            before = stored_requests(folder)
            with killed(rng):
                update()
            lost = before - stored_requests(folder)
            assert not lost or len(records(next(folder.glob("out*.jsonl")))) == len(rows)
        summary = update()
        assert summary.computed_rows == len(started) + summary.failed_rows
        run(llms(name), source, tmp_path / str(turn) / f"out.{suffix}", params)
        assert contents(folder) == contents(tmp_path / str(turn))


def test_a_reused_record_is_the_one_that_computing_gives(llms, source, target, tmp_path):
    class Short(pydantic.BaseModel):
        word: bool

        @pydantic.field_validator("word")
        @classmethod
        def refuse(cls, _):
            raise ValueError("never")

    schema = SamplingParams(temperature=0, structured_outputs=StructuredOutputsParams(json=Short))
    cases = [
        replace(GREEDY, logprobs=1),
        replace(GREEDY, temperature=None, n=2),
        schema,
        replace(schema, max_tokens=2),
    ]
    for number, params in enumerate(cases):
        second = {"id": "b", "prompt": "Hi", "note": "é"}
        run(
            llms("llama"),
            write_rows(source, ["", second]),
            alone := tmp_path / f"{number}.jsonl",
            params,
        )
        target.unlink(missing_ok=True)
        summary = run(llms("llama"), write_rows(source, [{"prompt": "Hi"}, second]), target, params)
        assert target.read_bytes().endswith(alone.read_bytes())
        assert summary.reused_rows == (params.n is None)


def test_whatever_changes_an_answer_changes_its_key(llms, source, target, tmp_path):
    noise(9, 7).save(tmp_path / "a.png")
    write_rows(source, [{"prompt": "Hi", "image": "a.png"}])
    options = {}

    def computed(params=GREEDY, **changes):
        options.update(changes)
        return run(llms("mllama"), source, target, params, update=True, **options).computed_rows

    assert (computed(), computed(), computed(replace(GREEDY, seed=4))) == (1, 0, 0)
    noise(9, 7, 5).save(tmp_path / "a.png")
    assert computed() == computed(template="{prompt}!") == computed(date="2025-01-01") == 1
    assert computed(chat_template_kwargs={"a": 1}) == computed(replace(GREEDY, stop="x")) == 1
    assert computed(SAMPLED) == computed(replace(SAMPLED, seed=4)) == 1
    assert [computed(replace(SAMPLED, seed=-1)) for _ in range(2)] == [1, 0]


def test_without_the_flag_or_with_another_engine_nothing_is_touched(llms, source, target):
    run(llms("llama"), write_rows(source, [{"prompt": "a"}]), target)
    before = contents(target.parent)
    with pytest.raises(InvalidRequestError, match=r"settings have changed.*--update"):
        run(llms("llama"), source, target, GREEDY)
    with pytest.raises(InvalidRequestError, match=r"input has changed.*--update"):
        run(llms("llama"), write_rows(source, [{"prompt": "a"}, {"prompt": "b"}]), target)
    with pytest.raises(InvalidRequestError, match="fingerprint has changed"):
        run(llms("qwen2"), source, target, update=True)
    assert contents(target.parent) == before
    assert (
        run(llms("qwen2"), source, target, update=True, allow_new_fingerprint=True).computed_rows
        == 2
    )


def test_an_update_that_stops_early_keeps_the_old_answers_and_resumes(llms, source, target):
    rows = [{"id": n, "prompt": f"text {n}"} for n in range(6)]
    run(llms("llama"), write_rows(source, rows), target)
    run(llms("llama"), write_rows(source, rows[::-1]), target, update=True, limit=2)
    summary = run(llms("llama"), source, target)
    assert (summary.rows, summary.reused_rows, summary.computed_rows) == (6, 4, 0)
    assert not list(target.parent.glob("*before*"))


def test_an_image_that_is_away_during_an_update_keeps_its_answer(llms, source, target, tmp_path):
    noise(9, 7).save(image := tmp_path / "a.png")
    run(llms("mllama"), write_rows(source, [{"prompt": "Hi", "image": "a.png"}]), target)
    before, away = contents(tmp_path), image.rename(tmp_path / "away")
    assert run(llms("mllama"), source, target, update=True).errors == {"invalid_image": 1}
    away.rename(image)
    assert run(llms("mllama"), source, target, retry_errors=True).computed_rows == 0
    assert contents(tmp_path) == before


def test_rows_that_sample_without_ids_are_said_to_lose_their_answers(llms, source, target, capsys):
    run(llms("llama"), write_rows(source, [{"prompt": p} for p in "ab"]), target)
    write_rows(source, [{"prompt": p} for p in "cab"])
    assert run(llms("llama"), source, target, update=True, use_tqdm=True).computed_rows == 3
    assert "2 rows had an answer under another seed" in capsys.readouterr().err


def test_reuse_takes_from_other_jobs_of_the_same_fingerprint(llms, source, target, tmp_path):
    jobs = {"a.csv": "llama", "b.jsonl": "llama", "c.jsonl": "qwen2"}
    for name, model in jobs.items():
        run(llms(model), [name[0]], tmp_path / name, GREEDY)
    before = [(tmp_path / name).read_bytes() for name in jobs]
    summary = run(llms("llama"), list("cbad"), target, GREEDY, reuse=[tmp_path / n for n in jobs])
    assert (summary.reused_rows, summary.computed_rows) == (2, 2)
    run(llms("llama"), list("cbad"), tmp_path / "fresh.jsonl", GREEDY)
    assert target.read_bytes() == (tmp_path / "fresh.jsonl").read_bytes()
    assert [(tmp_path / name).read_bytes() for name in jobs] == before
    with pytest.raises(InvalidRequestError, match=r"cannot read .*nowhere"):
        run(llms("llama"), ["a"], tmp_path / "d.jsonl", reuse="nowhere.jsonl")


def test_openais_lines_keep_their_answers_under_their_own_ids(llms, source, target, tmp_path):
    def line(name, prompt):
        return {
            "custom_id": name,
            "url": "/v1/completions",
            "body": {"prompt": prompt, "max_tokens": 2},
        }

    run(llms("llama"), write_rows(source, [line("a", "x"), line("b", "y")]), target, None)
    write_rows(source, [line("c", "x"), line("b", "z"), line("a", "x")])
    assert run(llms("llama"), source, target, None, update=True).computed_rows == 2
    run(llms("llama"), source, tmp_path / "fresh.jsonl", None)
    assert target.read_bytes() == (tmp_path / "fresh.jsonl").read_bytes()


def test_many_equal_rows_that_fail_each_get_their_error(llms, target):
    summary = run(llms("bert-embed"), ["x" * 500] * 700, target, None)
    assert summary.errors == {"context_length_exceeded": 700}
