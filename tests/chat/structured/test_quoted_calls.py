"""Gemma 4's thoughts and calls, under its published template."""

import json

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from samebits import SamplingParams
from samebits.chat.grammars.schema import read_schema
from samebits.chat.tools.formats import format_of
from samebits.chat.tools.parser import CallParser
from tests.chat.structured.helpers import allows, make_it_say, record, say, shaped, tool
from tests.chat.structured.test_call_formats import NUMBER, STRING, TOOLS, arguments
from tests.chat.structured.test_published_templates import published
from tests.chat.structured.test_thinking import parts
from tests.chat.structured.test_tool_parser import check_streaming
from tests.support.pictures import user

TEMPLATE = published("gemma4_v5")
GEMMA = {"chat_template": TEMPLATE, "reasoning_effort": "high"}
THOUGHT = "<|channel>thought\nHm {.\n<channel|>"
QUOTE = '<|"|>'


def call(members, name="add"):
    """An apostrophe stands for the token."""
    return f"<|tool_call>call:{name}{{{members}}}<tool_call|>".replace("'", QUOTE)


ONE = call("x:6")


@pytest.mark.parametrize("hidden", [True, False])
def test_the_heading_is_no_part_of_a_thought(marker, hidden):
    params = SamplingParams(skip_special_tokens=hidden)
    for thought, expected in [
        (THOUGHT, "Hm {."),
        ("<|channel>thought\n<channel|>", None),
        ("<|channel>thought\nthought\n<channel|>", "thought"),
        ("<|channel>Hm.<channel|>", "Hm."),
        ("", None),
    ]:
        assert parts(*say(marker, f"{thought}Tea.", params, **GEMMA)) == (expected, "Tea.")


@pytest.mark.parametrize("hidden", [True, False])
@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Tea.[]", (None, "Tea.")),
        ("[][]Tea.", (None, "Tea.")),
        ("[Hm.]Tea[So.] or [€\n]not.[]", ("Hm.\nSo.\n€", "Tea or not.")),
        ("Tea.[So", ("So", "Tea.")),
    ],
)
def test_a_later_thought_is_no_part_of_the_answer(marker, hidden, text, expected):
    text = text.replace("[", "<|channel>thought\n").replace("]", "<channel|>")
    params = SamplingParams(skip_special_tokens=hidden)
    for end in ("", "<|channel>thought\n<channel|>"):  # a large model's, when switched off
        assert parts(*say(marker, text, params, chat_template=TEMPLATE + end)) == expected


def test_a_budget_starts_after_the_heading_and_a_schema_after_the_thought(marker):
    params = shaped({"thinking_token_budget": 2}, json=NUMBER)
    output, _ = say(marker, '<|channel>thought\nqq<channel|>{"x": 1}', params, **GEMMA)
    assert (output.reasoning, output.parsed) == ("qq", {"x": 1})
    assert not allows(marker, '<|channel>thought\nqqq<channel|>{"x": 1}', params, **GEMMA)
    params = shaped({"thinking_token_budget": 0}, regex="a")
    assert allows(marker, "<|channel>thought\n<channel|>a", params, **GEMMA)


def test_a_thought_is_open_after_a_result_even_if_text_came_with_the_call(marker, monkeypatch):
    calls = [{"id": "a", "function": {"name": "add", "arguments": '{"x": 6}'}}]
    turn = {"role": "assistant", "content": "Wait.", "reasoning": "Hm {.", "tool_calls": calls}
    messages = [user("Hi"), turn, {"role": "tool", "tool_call_id": "a", "content": "7"}]
    make_it_say(monkeypatch, marker, "So.<channel|>Seven.")
    (result,) = marker.chat(messages, tools=TOOLS, **GEMMA)
    response = f"<|tool_response>response:add{{value:{QUOTE}7{QUOTE}}}<tool_response|>"
    assert result.prompt.endswith(f"model\n{THOUGHT}Wait.{ONE}{response}<|channel>thought\n")
    assert (result.outputs[0].reasoning, result.outputs[0].text) == ("So.", "Seven.")


@pytest.mark.parametrize(
    ("text", "reasoning", "content", "count"),
    [
        (f"{THOUGHT}One moment.{ONE}{ONE}", "Hm {.", "One moment.", 2),
        (f"<|channel>thought\nGo.{ONE}", "Go.", "", 1),
        (THOUGHT + ONE.removeprefix("<|tool_call>"), "Hm {.", "", 1),
        (f"One.\n{ONE}\nTwo.{call(' x : 6 ')}", None, "One.\nTwo.", 2),
        (call("'x':6") + call('"x":6').removesuffix("<tool_call|>"), None, "", 2),
        (ONE + " " + ONE.removeprefix("<|tool_call>"), None, "", 2),
        ("I call: add\ncall: me", None, "I call: add\ncall: me", 0),
    ],
)
def test_calls_are_read_and_held_back_from_streams(marker, text, reasoning, content, count):
    output, events = say(marker, text, tools=TOOLS, **GEMMA)
    assert (parts(output, events), arguments(output)) == ((reasoning, content), [{"x": 6}] * count)


def test_each_switch_and_the_schema_are_enforced(marker):
    bad = [call("x:100"), call("x:6", "take"), call(""), call("x:6,x:6"), "call:add{x:100}"]
    texts = ["Hello", ONE, ONE * 2, "7", "call:add_none{}", *bad]
    for options, expected in [
        ({}, "yyyyynnnnn"),
        ({"parallel_tool_calls": False}, "yynyynnnnn"),
        ({"tool_choice": "required"}, "nyynynnnnn"),
        ({"tool_choice": tool("add")}, "nynnnnnnnn"),
        ({"params": shaped(regex=r"\d")}, "nyyyynnnnn"),
    ]:
        found = ["ny"[allows(marker, text, tools=TOOLS, **GEMMA, **options)] for text in texts]
        assert "".join(found) == expected, options


@pytest.mark.parametrize(
    ("schema", "values", "refused"),
    [
        (STRING, {f"'{t}'": t for t in ["", "7", ' a\n"b\\n"},é:']}, ["7", "a", '"a"']),
        ({"type": ["integer", "null"]}, {"-7": -7, "null": None}, ["'7'", "7.5"]),
        ({"type": "array", "items": STRING}, {"['a', ',']": ["a", ","], "[]": []}, ["[1]"]),
        (record(**{"a b": STRING}), {"{a b:'c'}": {"a b": "c"}}, ["{}", "{a:'c'}"]),
        (record(**{"a:b": {}}), {"{'a:b':1}": {"a:b": 1}}, ["{a:b:1}"]),
        ({"enum": ["1", "", 2]}, {"'1'": "1", "''": "", "2": 2}, ["1", "'2'"]),
        ({"enum": ["a", "bb"], "minLength": 2}, {"'bb'": "bb"}, ["'a'"]),
        ({}, {"{k:[1,'a',{}],'é':true}": {"k": [1, "a", {}], "é": True}}, ["{k}"]),
        ({"$ref": "#/$defs/list"}, {"[['cm'],'cm']": [["cm"], "cm"]}, ["['km']"]),
        (STRING | {"minLength": 2, "maxLength": 3}, {"'é<\n'": "é<\n"}, ["'a'", "'abcd'", "''"]),
        (STRING | {"pattern": r"\d"}, {"'a\n1b'": "a\n1b"}, ["'ab'"]),
        (STRING | {"format": "date"}, {"'2024-02-29'": "2024-02-29"}, ["'2023-02-29'"]),
        (STRING | {"format": "uri"}, {'"a:b"': "a:b"}, ["'a:b'", '"a b"']),
        ({"prefixItems": [STRING], "type": "array"}, {'["a",1]': ["a", 1]}, ["[1]"]),
    ],
)
def test_values_are_bound_by_the_schema_and_come_back_as_json(marker, schema, values, refused):
    nested = {"anyOf": [{"const": "cm"}, {"type": "array", "items": {"$ref": "#/$defs/list"}}]}
    tools = [tool("add", record(v=schema) | {"$defs": {"list": nested}}, strict=True)]
    for text, value in values.items():
        assert arguments(say(marker, call(f"v:{text}"), tools=tools, **GEMMA)[0]) == [{"v": value}]
    assert [t for t in refused if allows(marker, call(f"v:{t}"), tools=tools, **GEMMA)] == []


@pytest.mark.parametrize("gap", ["", " ", "\n\t", "\r\n  "])
def test_every_gap_that_may_stand_before_a_bare_call_is_read(marker, gap):
    bare = gap + ONE.removeprefix("<|tool_call>")
    output, events = say(marker, bare * 2, tools=TOOLS, tool_choice="required", **GEMMA)
    assert (parts(output, events), arguments(output)) == ((None, ""), [{"x": 6}] * 2)


def test_a_required_call_is_valid_whatever_is_sampled(marker):
    more = {"type": "object", "additionalProperties": {"type": "boolean"}}
    short = STRING | {"maxLength": 9}
    schema = record(a=short, b={"type": "array", "items": NUMBER}, c=more, d={"enum": ["x", 1]})
    bias = dict.fromkeys(marker.tokenize(f"{QUOTE}:}}]<tool_call|>"), 8.0)
    sampling = {"max_tokens": 400, "logit_bias": bias, "thinking_token_budget": 4}
    params = SamplingParams(n=4, seed=0, temperature=1.0, **sampling)
    options = GEMMA | {"tools": [tool("f", schema)], "tool_choice": tool("f")}
    for output in marker.chat([user("Hi")], params, use_tqdm=False, **options)[0].outputs:
        assert output.finish_reason == "tool_calls", output.text
        jsonschema.validate(*arguments(output), schema)


def parser(schema):
    return CallParser({"add": read_schema(schema, "tools")}, True, True, format_of(TEMPLATE))


def test_a_string_may_spell_the_mark():
    _, (found,) = parser(record(v=STRING)).split(call("v:'print(\"'\" + x)'"))
    assert json.loads(found.arguments) == {"v": f'print("{QUOTE}" + x)'}


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.lists(st.sampled_from([ONE, ONE[:-14], ONE[12:], QUOTE, "\n", "call:", "{", "Hi. "])))
def test_no_mixture_leaks_into_a_stream(pieces):
    check_streaming(parser(NUMBER), "".join(pieces[:4]))
