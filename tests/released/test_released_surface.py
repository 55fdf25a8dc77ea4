"""Every public name, argument, flag and route of the release is still there."""

import inspect

import pytest

import samebits
from samebits import LLM, SamplingParams, StructuredOutputsParams, run_batch
from samebits.ray import Predictor
from tests.released import cases
from tests.released.checkpoints import recorded

SURFACE = recorded("surface")


def defaults(name, **changes):
    return SURFACE["arguments"][name]["defaults"] | changes


def test_names_and_the_bases_of_errors():
    assert set(SURFACE["names"]) <= set(samebits.__all__) & set(dir(samebits))
    for name, bases in SURFACE["error_bases"].items():
        assert set(bases) <= {base.__name__ for base in cases.public(name).__mro__}


@pytest.mark.parametrize("name", SURFACE["arguments"])
def test_arguments_keep_their_places_and_defaults(name):
    then, now = SURFACE["arguments"][name], cases.arguments(name)
    assert now["positional"][: len(then["positional"])] == then["positional"]
    inspect.signature(cases.public(name)).bind_partial(**then["defaults"])
    assert now["defaults"] | then["defaults"] == then["defaults"] | now["defaults"]


def test_every_keyword_is_taken_and_every_field_is_given(frozen, tmp_path):
    """A signature with `**keywords` binds any name, so only a call shows that one is known."""
    structured = StructuredOutputsParams(**defaults("StructuredOutputsParams", regex="a+"))
    params = SamplingParams(**defaults("SamplingParams", temperature=0, max_tokens=2, logprobs=1))
    chat, engine = [{"role": "user", "content": "Hi"}], defaults("LLM", device="cpu")
    with LLM(frozen("llama"), **engine) as llm:
        [result] = llm.chat(chat, **defaults("LLM.chat", sampling_params=params))
        text = llm.render_chat(chat)
        [raw] = llm.generate(text, **defaults("LLM.generate", sampling_params=params))
        assert llm.detokenize(llm.tokenize(text)).endswith(text)
        [delta, *_] = llm.stream(chat, params)
    [output] = result.outputs
    assert raw.outputs[0].digest == output.digest

    (source := tmp_path / "in.jsonl").write_text('{"prompt": "Hi"}\n')
    options = defaults("run_batch", sampling_params=params, **engine)
    summary = run_batch(frozen("llama"), source, tmp_path / "out.jsonl", **options)
    assert (summary.rows, summary.failed_rows) == (1, 0)
    options = defaults("ray.Predictor", sampling_params=params, **engine)
    assert list(Predictor(frozen("llama"), **options)({"prompt": ["Hi"]})["digest"]) == [
        output.digest
    ]

    logprob = output.logprobs[0][output.token_ids[0]]
    given = (structured, params, result, output, logprob, delta, summary)
    for name, fields in SURFACE["fields"].items():
        [instance] = [each for each in given if isinstance(each, cases.public(name))]
        assert [field for field in fields if not hasattr(instance, field)] == []


@pytest.mark.parametrize("subcommand", SURFACE["flags"])
def test_flags(subcommand):
    assert set(SURFACE["flags"][subcommand]) <= set(cases.flags(*subcommand.split()))


def test_routes(frozen):
    with cases.serving(frozen("llama")) as client:
        statuses = {route: cases.status(client, route) for route in SURFACE["routes"]}
    assert statuses == dict.fromkeys(SURFACE["routes"], 200)
