"""The settings that a job runs under: it shows them, records them, and resumes with them."""

import json
import re
import shutil
from dataclasses import replace

import pydantic
import pytest

from samebits import InvalidRequestError, SamplingParams, StructuredOutputsParams
from samebits.jobs.inputs.readers import text
from samebits.jobs.replay import ReplayOptions, replay_job
from samebits.jobs.results.manifest import manifest_path
from samebits.jobs.running.validators import before_validation
from samebits.ray import Predictor
from samebits.settings import EngineSettings
from tests.jobs.files import SAMPLED, cli, numbered, records, run, write_rows


def manifest(target):
    return json.loads(manifest_path(target).read_bytes())


def test_labels_are_greedy_and_the_job_shows_each_source(tiny, source, target, capsys):
    model = shutil.copytree(tiny("llama"), source.parent / "model")
    (model / "generation_config.json").write_text('{"do_sample": true, "temperature": 5.0}')
    job = ("batch", model, "-i", write_rows(source, numbered(12)), "--device", "cpu")
    choices = ("--choice", "yes", "--choice", "no")
    assert cli(*job, "-o", target, *choices) == 0
    assert "temperature 0.0 (default)" in capsys.readouterr().err
    greedy, free = target.with_name("greedy"), target.with_name("free")
    assert cli(*job, "-o", greedy, *choices, "--temperature", 0) == 0
    # Only the key of each request differs, since it holds the settings as they were asked for.
    unkeyed = [re.sub(rb'"request": ?"[^"]*"', b"", f.read_bytes()) for f in (target, greedy)]
    assert unkeyed[0] == unkeyed[1]
    assert cli(*job, "-o", free, "--max-tokens", 2) == 0
    assert "temperature 5.0 (the checkpoint's), max_tokens 2 (as asked)" in capsys.readouterr().err
    in_force = manifest(free)["engines"][0]["in_force"]
    assert in_force["temperature"] == {"value": 5.0, "source": "checkpoint"}
    assert in_force["max_tokens"] == {"value": 2, "source": "job"}


def openai_line(row):
    body = {"prompt": row["prompt"], "seed": -1, "temperature": 1, "max_tokens": 8}
    return {"custom_id": row["id"], "method": "POST", "url": "/v1/completions", "body": body}


@pytest.mark.parametrize(
    ("params", "shape"),
    [
        (replace(SAMPLED, seed=-1), dict),
        (SAMPLED, lambda row: row | {"sampling_params": {"seed": -1}}),
        (None, openai_line),
    ],
    ids=["job", "row", "body"],
)
def test_a_random_seed_is_drawn_once(llms, source, target, params, shape):
    llm, other = llms("llama"), target.with_name("other")
    write_rows(source, map(shape, numbered(4)))
    run(llm, source, target, params)
    run(llm, source, other, params)
    whole = target.read_bytes()
    assert whole != other.read_bytes()
    target.write_bytes(whole[: len(whole) // 2])
    run(llm, source, target, params)
    assert target.read_bytes() == whole
    assert (
        replay_job(llm, EngineSettings(), source, target, print, ReplayOptions()).differing_rows
        == 0
    )
    if shape is dict:
        again = target.with_name("again")
        run(llm, source, again, replace(params, seed=manifest(target)["drawn_seed"]))
        assert again.read_bytes() == whole


def test_a_predictor_draws_a_seed_for_each_copy_of_a_prompt(tiny):
    predictor = Predictor(tiny("llama"), replace(SAMPLED, seed=-1), device="cpu")
    assert len({json.loads(r)["seed"] for r in predictor({"prompt": ["Hi"] * 4})["record"]}) == 4


def test_a_job_has_a_fixed_date_unless_it_is_given_one(llms, source, target):
    dated = {"chat_template": "{{ strftime_now('%d %B %Y') }} {{ messages[0].content }}"}
    llm, digests = llms("llama"), []
    write_rows(source, [{"prompt": "Hi"}])
    for date, spelled in [(None, "26 July 2024"), ("2027-01-05", "05 January 2027")]:
        run(llm, source, output := target.with_name(f"{date}"), date=date, **dated)
        [record] = records(output)
        [result] = llm.generate(
            {"prompt_token_ids": llm.get_tokenizer().encode(f"{spelled} Hi", False)},
            replace(SAMPLED, seed=record["seed"]),
        )
        digests.append(record["digest"] == result.outputs[0].digest)
    assert digests == [True, True]
    assert manifest(output)["settings"]["date"] == "2027-01-05"
    with pytest.raises(InvalidRequestError, match="date was '2027-01-05' and is unset"):
        run(llm, source, output, **dated)


def test_a_resumed_job_keeps_the_encoding_that_it_began_with(llms, source, target, monkeypatch):
    source.write_text('{"prompt": "Zoë"}\n' * 2, encoding="utf-8")
    run(llms("llama"), source, target, limit=1)
    monkeypatch.setattr(text.chardet, "detect", lambda *_, **__: {"encoding": "cp437"})
    run(llms("llama"), source, target)
    assert [record["input"]["prompt"] for record in records(target)] == ["Zoë"] * 2


class Label(pydantic.BaseModel, extra="forbid"):
    colour: str = pydantic.Field(pattern="^(red|blue)$")

    @pydantic.field_validator("colour")
    @classmethod
    def is_in_stock(cls, colour):
        if colour == "red":
            raise ValueError("red is sold out")
        return colour.upper()


def test_a_class_validates_each_answer(llms, tiny, source, target):
    params = SamplingParams(temperature=50, structured_outputs=StructuredOutputsParams(json=Label))
    own = {"prompt": "Hi", "sampling_params": {"structured_outputs": {"json": {"const": 1}}}}
    summary = run(llms("llama"), write_rows(source, [own, *numbered(12)]), target, params)
    with_own_schema, *written = records(target)
    assert (with_own_schema["parsed"], with_own_schema["error"]) == (1, None)
    red = [record for record in written if "red" in record["text"]]
    assert 0 < len(red) < 12
    assert summary.errors == {"failed_validation": len(red)}
    for record in written:
        assert record["parsed"] == (None if record in red else {"colour": "BLUE"})
    assert "colour: Value error, red is sold out" in red[0]["error"]["message"]

    schema = replace(params, structured_outputs={"json": Label.model_json_schema()})
    run(llms("llama"), source, plain := target.with_name("plain"), schema)
    assert list(map(before_validation, written)) == records(plain)[1:]

    batch = {key: [row[key] for row in numbered(12)] for key in ("id", "prompt")}
    errors = Predictor(tiny("llama"), params, device="cpu")(batch)["error"]
    assert list(map(bool, errors)) == [record in red for record in written]


def as_if_read_otherwise(target, rows, change):
    """Rewrites a job as a release with other readers would have left it."""
    content = manifest(target)
    content["input"]["rows"] = rows
    del content["detected_encoding"], content["engines"][0]["in_force"]
    manifest_path(target).write_text(json.dumps(content))
    return write_rows(target, change(records(target))).read_bytes()


def test_rows_that_were_decoded_otherwise_stay_as_they_are(llms, tmp_path, target):
    lines = "id,prompt\nŁódź,Świetna jakość\nGdańsk,Żałuję że nie kupiłem wcześniej\n"
    (source := tmp_path / "in.csv").write_bytes(lines.encode("cp1250"))
    run(llms("llama"), source, target, limit=1)
    before = as_if_read_otherwise(target, 2, lambda found: [found[0] | {"id": "£ódŸ"}])
    for _ in range(2):
        run(llms("llama"), source, target)
        assert target.read_bytes().startswith(before)
        assert [record["id"] for record in records(target)] == ["£ódŸ", "Gdańsk"]


def test_rows_that_were_split_otherwise_are_never_mixed_up(llms, tmp_path, target):
    source = write_rows(tmp_path / "in.csv", ["prompt", "One", "```", "Two", "Three"])
    run(llms("llama"), source, target, limit=3)
    before = as_if_read_otherwise(target, 3, lambda found: [found[0], found[2] | {"id": 2}])
    with pytest.raises(InvalidRequestError, match=r"line 2 of .* read as 3 rows .* reads 4"):
        run(llms("llama"), source, target)
    assert target.read_bytes() == before
    target.write_bytes(before.splitlines(keepends=True)[0])
    run(llms("llama"), source, target)
    assert [r["input"]["prompt"] for r in records(target)] == ["One", "```", "Two", "Three"]
