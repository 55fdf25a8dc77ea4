"""gpt-oss's turns of several messages, under its published template."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from samebits import InvalidRequestError, SamplingParams
from samebits.families import known_tokens
from tests.chat.structured.helpers import allows, ask, make_it_say, record, say, shaped, tool
from tests.chat.structured.test_published_templates import published
from tests.chat.structured.test_thinking import parts
from tests.support.conformance import digests
from tests.support.pictures import user
from tests.support.seams import variant_of

HARMONY = {"chat_template": published("gptoss")}
NUMBER = record(x={"type": "integer", "maximum": 99})
OFFER = HARMONY | {"tools": [tool("add", NUMBER), tool("add_none")]}
NEXT = "<|end|><|start|>assistant"
THINK, FINAL, ASIDE = (f"<|channel|>{c}<|message|>" for c in ("analysis", "final", "commentary"))
THOUGHT = f"{THINK}Hm {{.{NEXT}"
CALL = '<|channel|>commentary to=functions.add <|constrain|>json<|message|>{"x":6}'


@pytest.mark.parametrize("hidden", [True, False])
@pytest.mark.parametrize(
    ("text", "reasoning", "answer"),
    [
        (f"{THINK} Café,\n\nor tea?\n{NEXT}{FINAL} Tea.\n", "Café,\n\nor tea?", " Tea.\n"),
        (f"{FINAL}Tea.", None, "Tea."),
        (f"{THINK}a{NEXT}{ASIDE}b{NEXT}{THINK}c{NEXT}{FINAL}d<|end|>", "a\nc", "b\nd"),
        (f"<|channel|>commentary to=assistant{THINK}a<|start|>assistant{FINAL}b", "a", "b"),
        (f"<|channel|>We see.{NEXT}<|channel|>final <|constrain|>JSON<|message|>1", "We see.", "1"),
        ("<|channel|>final Hello", None, "Hello"),
        ("Hello", None, "Hello"),
        ("<|channel|>analysis to=python code<|message|>f(1)", None, "to=python f(1)"),
    ],
)
def test_messages_go_where_their_headers_say(marker, hidden, text, reasoning, answer):
    spoken = say(marker, text, SamplingParams(skip_special_tokens=hidden), **HARMONY)
    assert parts(*spoken) == (reasoning, answer)


def test_thinking_is_counted_with_its_marks_and_stops_wait_for_the_answer(marker):
    params = SamplingParams(stop=["\n", "assistant", "final", "lA"])
    output, events = say(marker, f"{THINK}a\nb{NEXT}{FINAL}A.\nB.", params, **HARMONY)
    assert parts(output, events) == ("a\nb", "A.")
    assert marker.detokenize(output.token_ids[: output.reasoning_tokens]) == f"{THINK}a\nb<|end|>"


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.data())
def test_streamed_pieces_add_up_for_any_tokens(marker, data):
    pieces = [THINK, FINAL, NEXT, NEXT, CALL[:-7], "<|channel|>", "<|message|>", *" a\nb€"]
    text = "".join(data.draw(st.lists(st.sampled_from(pieces), max_size=8)))
    params = SamplingParams(
        stop=data.draw(st.sampled_from([None, ["\nb", "a<"], [" a", "e|>\n"]])),
        max_tokens=data.draw(st.integers(1, 60)),
        skip_special_tokens=data.draw(st.booleans()),
    )
    reasoning, answer = parts(*say(marker, text, params, **HARMONY))
    assert reasoning is None or reasoning == reasoning.strip()
    assert "<|channel|>" not in f"{reasoning}{answer}"


def test_the_turn_ends_with_a_return_or_a_call_and_other_models_keep_theirs(marker):
    ends = set(map(marker.detokenize, zip(variant_of(marker).defaults.end_tokens)))
    assert {"<|return|>", "<|call|>", "<turn|>", "<|tool_response>"} <= ends
    assert "<|end|>" not in ends
    controls, ends = known_tokens({"<|end|>", "<|call|>", "<|return|>", "<|tool_response>"})
    assert not controls and not ends & {"<|call|>", "<|return|>", "<|tool_response>"}


def test_tools_are_refused_if_the_vocabulary_lacks_the_marks(thinker):
    with pytest.raises(InvalidRequestError, match=r"needs the token <\|start\|>"):
        ask(thinker, **OFFER)


@pytest.mark.parametrize(
    ("constraint", "answer", "parsed"),
    [({"json": NUMBER}, '{"x": 1}', {"x": 1}), ({"regex": r"\d+"}, "42", "42")],
)
def test_a_constraint_binds_only_the_final_message(marker, constraint, answer, parsed):
    params = shaped(**constraint)
    for header in (FINAL, "<|channel|>final <|constrain|>json<|message|>"):
        output, events = say(marker, THOUGHT + header + answer, params, **HARMONY)
        assert (parts(output, events), output.parsed) == (("Hm {.", answer), parsed)
    assert allows(marker, FINAL + answer, params, **HARMONY)
    for wrong in (answer, f"{THINK}Hm", THOUGHT, ASIDE + answer, f"{FINAL}So {answer}", CALL):
        assert not allows(marker, wrong, params, **HARMONY), wrong


@pytest.mark.parametrize(
    "header",
    [
        "<|channel|>commentary to=functions.add <|constrain|>json",
        "<|channel|>commentary to=functions.add<|constrain|>json",
        "<|channel|>commentary to=functions.add",
        "<|channel|>analysis to=functions.add code",
        " to=functions.add<|channel|>commentary json",
        "<|channel|>commentary to=functions.add<|channel|>commentary <|constrain|>json",
    ],
)
def test_a_call_is_read_with_its_recipient_on_either_side(marker, header):
    text = f'{THOUGHT}{ASIDE}One moment.{NEXT}{header}<|message|>{{\n  "x": 6\n}}'
    output, events = say(marker, text, **OFFER)
    assert parts(output, events) == ("Hm {.", "One moment.")
    assert [c["function"] for c in output.tool_calls] == [{"name": "add", "arguments": '{"x": 6}'}]
    assert output.finish_reason == events[-1].finish_reason == "tool_calls"


def test_each_switch_and_the_schema_are_enforced(marker):
    bad = [CALL.replace("6", "100"), CALL.replace("add", "take"), CALL.replace("functions.", "")]
    texts = [f"{FINAL}Hi", f"{FINAL}7", CALL, f"{ASIDE}So.{NEXT}{CALL}", *bad]
    for options, expected in [
        ({}, "yyyynnn"),
        ({"tool_choice": "required"}, "nnynnnn"),
        ({"tool_choice": tool("add")}, "nnynnnn"),
        ({"tool_choice": tool("add_none")}, "nnnnnnn"),
        ({"params": shaped(regex=r"\d")}, "nyynnnn"),
    ]:
        found = ["ny"[allows(marker, THOUGHT + text, **OFFER, **options)] for text in texts]
        assert "".join(found) == expected, options


@pytest.mark.parametrize("budget", [0, 5])
@pytest.mark.parametrize("constraint", [{}, {"regex": "[ab]{3}"}])
def test_a_budget_closes_the_thought_and_allows_no_other(marker, budget, constraint):
    sampling = {"thinking_token_budget": budget}
    params = shaped(sampling, **constraint) if constraint else SamplingParams(**sampling)
    thought = f"{THINK}{'q' * budget}{NEXT}" * bool(budget)
    assert parts(*say(marker, f"{thought}{FINAL}aba", params, **HARMONY))[1] == "aba"
    for wrong in (f"{THINK}{'q' * (budget + 1)}{NEXT}", thought + THINK + NEXT):
        assert not allows(marker, f"{wrong}{FINAL}aba", params, **HARMONY)


def test_whatever_is_sampled_is_valid_and_the_same_in_any_batch(marker):
    bias = dict.fromkeys(marker.tokenize("<|end|><|channel|>}a"), 4.0)
    sampling = {"temperature": 1.0, "max_tokens": 300, "logit_bias": bias}
    sampling["thinking_token_budget"] = 9
    for constraint, options in [
        ({"regex": "[ab]{5}"}, HARMONY),
        ({"choice": ["tea", "water"]}, HARMONY),
        ({"regex": "a"}, OFFER | {"tool_choice": "required"}),
    ]:
        params = [shaped(sampling | {"seed": seed}, **constraint) for seed in range(4)]
        together = marker.chat([[user("Hi")]] * 4, params, use_tqdm=False, **options)
        alone = [marker.chat([user("Hi")], each, use_tqdm=False, **options)[0] for each in params]
        assert digests(together) == digests(alone)
        outputs = [result.outputs[0] for result in together]
        assert all(output.tool_calls or output.parsed == output.text != "" for output in outputs)
        assert all(bool(output.probs) == ("choice" in constraint) for output in outputs)
        assert any(output.reasoning for output in outputs)


def test_an_answer_is_continued_within_its_message(marker, monkeypatch):
    messages = [user("Hi"), {"role": "assistant", "content": "It is "}]
    options = HARMONY | {"continue_final_message": True}
    (output,) = marker.chat(messages, shaped(regex="to[pn]"), **options)[0].outputs
    assert output.text in ("top", "ton")
    with pytest.raises(InvalidRequestError, match="continue_final_message"):
        marker.chat(messages, **options | OFFER, tool_choice="required")
    make_it_say(monkeypatch, marker, " to be", always=True)
    assert marker.chat(messages, **options)[0].outputs[0].text == " to be"


@pytest.mark.parametrize(
    ("asked", "shown"),
    [(None, "medium"), ("none", "low"), ("minimal", "low"), ("medium", "medium"), ("max", "high")],
)
def test_the_prompt_has_an_effort_that_was_learnt_and_a_fixed_date(marker, asked, shown):
    text = marker.render_chat([user("Hi")], reasoning_effort=asked, **HARMONY)
    assert f"Current date: 2024-07-26\n\nReasoning: {shown}\n" in text


def test_what_the_template_would_refuse_or_drop_is_shown(marker):
    calls = [{"id": n, "function": {"name": n, "arguments": "{}"}} for n in ("add", "add_none")]
    results = [{"role": "tool", "tool_call_id": c["id"], "content": "r"} for c in calls]
    turn = {"role": "assistant", "content": "Wait.", "reasoning": "Hm.", "tool_calls": calls}
    tools = [tool("add", record(x={"enum": [1, 2], "default": 1}))]
    text = marker.render_chat([user("Hi"), turn, *reversed(results)], tools=tools, **HARMONY)
    assert "x: any, // default: 1" in text
    exchanges = (
        f" to=functions.{name}<|channel|>commentary json<|message|>{{}}<|call|>"
        f"<|start|>functions.{name} to=assistant{ASIDE}{json.dumps('r')}{NEXT}"
        for name in ("add", "add_none")
    )
    assert text.endswith(f"Hi{NEXT}{THINK}Hm.\n\nWait.{NEXT}{''.join(exchanges)}")
