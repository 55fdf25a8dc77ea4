import math
from dataclasses import replace

import pytest

from samebits.comparison.difference import Difference, Kind, compare
from samebits.comparison.replies import Reply, Token
from samebits.comparison.responses import read_answer


def answer(*steps):
    """Each step maps one-letter tokens to log-probabilities, the chosen one first."""
    tokens = [Token(next(iter(step)), next(iter(step)), step) for step in steps]
    return Reply("".join(token.text for token in tokens), tokens, "length")


SURE = {"a": -0.001, "b": -8.0, "c": -9.0}
TORN = {"a": -0.7, "b": -0.75, "c": -4.0}
FLIPPED = {"b": -0.7, "a": -0.75, "c": -4.0}
ALIEN = {"x": -0.5, "y": -2.0, "z": -5.0}


@pytest.mark.parametrize(
    ("first", "second", "kind", "token", "gap"),
    [
        ([SURE, TORN], [SURE, TORN], Kind.SAME, None, 0),
        # Either of two tied tokens may end the list.
        ([SURE], [{"a": -0.001, "b": -8.0, "d": -9.0}], Kind.SAME, None, 0),
        ([SURE], [SURE | {"c": math.nextafter(-9.0, 0)}], Kind.DRIFT, None, 2**-49),
        ([SURE], [SURE | {"c": -12.0}], Kind.DRIFT, None, 3),
        # Nothing after a fork is comparable.
        ([SURE, TORN, SURE], [SURE, FLIPPED, ALIEN], Kind.DRIFT, 1, 0.05),
        ([SURE], [ALIEN], Kind.GROSS, 0, 8.5),
        ([SURE], [{"a": -2.5, "b": -2.6, "c": -2.7}], Kind.GROSS, None, 6.3),
        ([TORN], [{"a": -0.1, "b": -3.0, "c": -4.0}], Kind.GROSS, None, 2.25),
        ([SURE], [SURE | {"c": math.nan}], Kind.GROSS, None, math.inf),
        ([TORN], [{"b": -0.75, "a": -0.7, "c": -4.0}], Kind.SAMPLING, 0, 0),
        ([SURE], [{"c": -9.0, "a": -0.001, "b": -8.0}], Kind.GROSS, 0, 0),
        # An end token that is not listed.
        ([SURE, TORN], [SURE | {"c": -9.1}], Kind.DRIFT, 1, 0.1),
        ([SURE, TORN], [SURE], Kind.UNEXPLAINED, 1, 0),
        ([SURE], [], Kind.GROSS, 0, 0),
        # Only the chosen token is scored.
        ([{"a": -0.5}], [{"a": -0.51}], Kind.DRIFT, None, 0.01),
        ([{"a": -0.7}], [{"b": -0.7}], Kind.UNEXPLAINED, 0, 0),
        ([{"a": math.log(0.99)}], [{"b": math.log(0.5)}], Kind.GROSS, 0, math.log(50)),
    ],
)
def test_greedy_answers(first, second, kind, token, gap):
    expected = Difference(kind, token, pytest.approx(gap, abs=0, rel=1e-6))
    assert compare(answer(*first), answer(*second), greedy=True) == expected
    assert compare(answer(*second), answer(*first), greedy=True) == expected


def test_sampling_may_pick_a_token_far_below_the_list():
    unlikely = {"z": -15.0} | SURE | {"c": -9.01}
    difference = compare(answer(SURE), answer(unlikely), greedy=False)
    assert difference == Difference(Kind.DRIFT, 0, pytest.approx(0.01))


@pytest.mark.parametrize(
    ("change", "kind"),
    [
        ({"text": "another row's"}, Kind.GROSS),
        ({"finish_reason": "stop"}, Kind.UNEXPLAINED),
        ({"digest": "0"}, Kind.DRIFT),
        ({"cached_tokens": 16}, Kind.SAME),
    ],
)
def test_what_else_an_answer_holds(change, kind):
    assert compare(answer(SURE), replace(answer(SURE), **change), greedy=True).kind is kind


def chat_reply(message, content=None):
    return read_answer({"choices": [{"message": message, "logprobs": {"content": content}}]})


def test_reasoning_and_tool_calls_count_as_text_but_their_ids_do_not():
    def reply(call_id):
        call = {"id": call_id, "function": {"name": "f"}}
        return chat_reply({"reasoning_content": "Hm.", "content": None, "tool_calls": [call]})

    assert reply("1") == reply("2")
    assert reply("1").text == 'Hm.{"name": "f"}'


def test_scores_taken_after_a_zero_temperature_count_as_none():
    rivals = [{"token": "b", "logprob": -9999.0}, {"token": "c", "logprob": None}]
    entry = {"token": "a", "logprob": 0.0, "top_logprobs": rivals}
    assert chat_reply({"content": "a"}, [entry]).tokens is None


def test_parts_of_characters_are_told_apart_by_their_bytes():
    entries = [{"token": "\ufffd", "logprob": -1, "bytes": [byte]} for byte in (0xC3, 0xA9)]
    first, second = chat_reply({"content": "é"}, entries).tokens
    assert first.key != second.key
