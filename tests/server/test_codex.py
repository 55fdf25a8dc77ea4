"""Requests in the shape of Codex's: its labels, its kinds of tool, and its system messages."""

import json

import pytest

from tests.chat.structured.helpers import make_it_say
from tests.server.running import RESPONSES
from tests.server.test_responses import COLOUR, HELLO, respond

PATCH = '*** Begin Patch\n+print("é")\n*** End Patch'
PAINT = {"type": "function", "name": "paint", "strict": False, "parameters": COLOUR}
GRAMMAR = {"type": "grammar", "syntax": "lark", "definition": 'start: "*** Begin Patch" /.+/'}
ASKED = {
    "tools": [
        {"type": "web_search", "external_web_access": False},
        PAINT,
        {"type": "custom", "name": "apply_patch", "description": "Edits.", "format": GRAMMAR},
        {"type": "namespace", "name": "wall", "description": "For walls.", "tools": [PAINT]},
        {"type": "image_generation"},
    ],
    "tool_choice": "auto",
    "parallel_tool_calls": True,
    "reasoning": None,
    "store": False,
    "include": ["reasoning.encrypted_content"],
    "prompt_cache_key": "thread-1",
    "client_metadata": {"x-codex-installation-id": "1"},
    "seed": 1,
}

pytestmark = pytest.mark.slow


def prompt_of(server, monkeypatch, **body):
    variant, prompts = server.variant, []
    submit = variant.submit
    monkeypatch.setattr(
        variant, "submit", lambda one, *rest: prompts.append(one.prompt) or submit(one, *rest)
    )
    server.answer(RESPONSES, max_output_tokens=1, **body)
    return variant.tokenizer.decode(prompts[0].token_ids)


def test_each_kind_of_call_comes_back_as_it_was_declared_and_goes_in_again(server, monkeypatch):
    calls = [
        {"name": "paint", "parameters": {"colour": "red"}},
        {"name": "wall__paint", "parameters": {"colour": "blue"}},
        {"name": "apply_patch", "parameters": {"input": PATCH}},
    ]
    with monkeypatch.context() as patch:
        make_it_say(patch, server.llm, "".join(json.dumps(c, ensure_ascii=False) for c in calls))
        response = respond(server, input=HELLO, **ASKED)
    plain, inner, custom = items = response["output"]
    assert [(item["type"], item.get("namespace"), item["name"]) for item in items] == [
        ("function_call", None, "paint"),
        ("function_call", "wall", "paint"),
        ("custom_tool_call", None, "apply_patch"),
    ]
    assert [json.loads(item["arguments"])["colour"] for item in (plain, inner)] == ["red", "blue"]
    assert custom["input"] == PATCH
    grammar, hosted = response["warnings"]
    assert "tools[2]" in grammar and "'web_search', 'image_generation'" in hosted

    results = [
        {"type": f"{item['type']}_output", "call_id": item["call_id"], "output": f"result {rank}"}
        for rank, item in enumerate(items)
    ]
    prompt = prompt_of(server, monkeypatch, input=[*HELLO, *items, *results], **ASKED)
    assert all(json.dumps(call, ensure_ascii=False) in prompt for call in calls)
    assert all(text in prompt for text in ("result 0", "result 2", "For walls.", "lark grammar"))
    assert "web_search" not in prompt


def test_with_only_hosted_tools_the_answer_is_that_without_tools(server):
    asked = {"input": "Hello", "seed": 1, "max_output_tokens": 4}
    response = server.answer(RESPONSES, tools=[{"type": "web_search"}], **asked)
    assert response["digest"] == server.answer(RESPONSES, **asked)["digest"]
    assert "left out" in response["warnings"][0]
