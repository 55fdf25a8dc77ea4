"""A draft model changes no bit, and is used only while it gains time."""

import json
import shutil

import pytest

from samebits import LLM, LoRARequest, SamplingParams, StructuredOutputsParams
from samebits.engine.drafts.odds import Odds
from samebits.errors import CheckpointError, InvalidRequestError
from tests.support.adapters import make_adapter
from tests.support.conformance import check_invariance, words
from tests.support.pictures import user
from tests.support.seams import engine_of

GREEDY = SamplingParams(temperature=0, max_tokens=60, ignore_eos=True)


@pytest.fixture
def eager(monkeypatch):
    """A tiny model is no faster than its drafter, which would soon be left alone."""
    monkeypatch.setattr(Odds, "is_worth_a_row", lambda _, chance: True)
    monkeypatch.setattr(Odds, "is_worth_a_pass", lambda _, chances: bool(chances))


@pytest.mark.parametrize(
    "name", ["llama", "gemma3_text", "gemma4_text", "qwen3_5_text", "idefics3"]
)
def test_drafted_requests_have_their_solo_bits(tiny, eager, name):
    """The drafter is the model itself in int8: mostly right if greedy, and otherwise wrong."""
    coverage = check_invariance(tiny(name), trials=6, draft_model=tiny(name), variants=[{}])
    assert coverage.accepted_drafts > 50 and coverage.rejected_drafts > 20


@pytest.mark.parametrize("name", ["llama", "gemma3_text", "gemma4_text", "gpt_oss", "qwen3_5_text"])
def test_the_drafters_cache_follows_its_requests(tiny, llms, eager, monkeypatch, name):
    """With the model's own weights, it is wrong only if it has lost track."""
    monkeypatch.setattr("samebits.device.sharing.Share.is_cpu", False)  # which keeps its 16 bits
    monkeypatch.setattr("samebits.engine.drafts.repeats.Repeats._find", lambda *_: None)
    prompts = [words(count, count) for count in (3, 30, 70)]
    with LLM(tiny(name), device="cpu", draft_model=tiny(name), speculative_tokens=3) as llm:
        results, counters = llm.generate(prompts, GREEDY), engine_of(llm).counters
        assert llm.fingerprint == llms(name).fingerprint
    assert [r.outputs for r in results] == [r.outputs for r in llms(name).generate(prompts, GREEDY)]
    assert counters.accepted_tokens == counters.drafted_tokens > 120


def test_schemas_and_adapters_keep_their_bits(tiny, llms, eager, tmp_path):
    options = {"adds_tokens": True, "modules_to_save": ["embed_tokens", "lm_head"]}
    adapters = [
        None,
        LoRARequest("plain", 1, str(make_adapter(tiny("llama"), tmp_path / "plain"))),
        LoRARequest("added", 2, str(make_adapter(tiny("llama"), tmp_path / "added", **options))),
    ]
    schema = {"type": "object", "properties": {"a": {"type": "string"}}, "required": ["a"]}
    constrained = StructuredOutputsParams(json=schema)
    drafted = llms("llama", draft_model=tiny("llama"))
    for adapter in adapters:
        for params in (
            GREEDY,
            SamplingParams(seed=1, max_tokens=40, structured_outputs=constrained),
        ):
            ours, plain = (
                llm.chat([user(words(9))], params, lora_request=adapter)[0]
                for llm in (drafted, llms("llama"))
            )
            assert (ours.outputs, ours.fingerprint) == (plain.outputs, plain.fingerprint)
    assert engine_of(drafted).counters.accepted_tokens > 20


def test_a_drafter_that_fails_harms_no_request(tiny, llms, eager, monkeypatch, caplog):
    with LLM(tiny("llama"), device="cpu", draft_model=tiny("llama")) as llm:
        monkeypatch.setattr(engine_of(llm).draft_model.model, "forward", lambda *_: 1 / 0)
        (result,) = llm.generate("Hi", GREEDY)
    assert result.outputs == llms("llama").generate("Hi", GREEDY)[0].outputs
    assert caplog.text.count("the draft model failed") == 1


def test_a_drafter_with_a_shorter_context_stops_there(tiny, llms, eager, tmp_path):
    short = shutil.copytree(tiny("llama"), tmp_path / "short")
    config = json.loads((short / "config.json").read_bytes())
    (short / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 40}))
    with LLM(tiny("llama"), device="cpu", draft_model=short) as llm:
        (result,) = llm.generate("Hi", GREEDY)
    assert result.outputs == llms("llama").generate("Hi", GREEDY)[0].outputs


def test_what_cannot_draft_is_refused_by_name(tiny, tmp_path):
    other = shutil.copytree(tiny("llama"), tmp_path / "other")
    definition = json.loads((other / "tokenizer.json").read_bytes())
    ids = definition["model"]["vocab"]
    ids["a"], ids["b"] = ids["b"], ids["a"]
    (other / "tokenizer.json").write_text(json.dumps(definition))
    causes = {
        other: "another vocabulary: its token .* is 'b', where the model's is 'a'",
        tiny("bert-embed"): "cannot generate",
        tmp_path / "absent": "neither a folder",
    }
    for drafter, cause in causes.items():
        with pytest.raises(CheckpointError, match=f"draft_model .*{drafter.name}: .*{cause}"):
            LLM(tiny("llama"), device="cpu", draft_model=drafter)
    with pytest.raises(InvalidRequestError, match="draft_model is of no use"):
        LLM(tiny("bert-embed"), device="cpu", draft_model=tiny("llama"))
    with pytest.raises(InvalidRequestError, match="speculative_tokens=0"):
        LLM(tiny("llama"), draft_model=tiny("llama"), speculative_tokens=0)


def draft_length(odds, requests, step_seconds, pass_seconds, chance):
    """Of the last of many steps, for guesses that are each right with this chance."""
    odds.note_step(requests, 10.0)  # the first step compiles
    for _ in range(60):
        odds.begin(requests)
        chances = []
        while len(chances) < 8 and odds.is_worth_a_pass([chance ** (len(chances) + 1)] * requests):
            chances.append(chance ** (len(chances) + 1))
            odds.note_pass(pass_seconds)
        odds.end(requests, len(chances), chances * requests)
        rows = requests * (1 + len(chances))
        odds.note_step(rows, step_seconds(rows))
    return len(chances)


def test_drafts_follow_luck_load_and_the_drafters_cost():
    def step(rows):
        return max(0.050 + 0.002 * rows, 0.008 * rows)

    by_luck = [draft_length(Odds(6), 1, step, 0.007, chance) for chance in (0.1, 0.6, 0.9)]
    assert 0 == by_luck[0] < by_luck[1] < by_luck[2]
    assert draft_length(Odds(6), 16, step, 0.015, 0.8) == 0
    assert draft_length(Odds(6), 1, step, 0.050, 0.8) == 0


def test_a_drafter_that_was_given_up_is_tried_again():
    odds = Odds(6)
    odds.note_step(1, 0.05)
    for _ in range(100):
        odds.note_guess("kind", False, 0.7)
    chances = []
    for _ in range(300):
        odds.begin(1)
        chances.append(odds.chance("kind", 0.7))
        odds.end(1, 0, [])
    assert chances[0] < 0.05 and chances[-1] == 0.7
