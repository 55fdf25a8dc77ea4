"""The newer architectures follow their own templates unasked, by every way in."""

import json
import re

import pytest

from samebits import LLM, SamplingParams, run_batch
from samebits.cli import main
from tests.chat.structured.helpers import allows, make_it_say, record, say, shaped, tool
from tests.chat.structured.test_published_templates import published
from tests.chat.structured.thinkers import WITH_CONTROLS, make_thinker
from tests.server.running import CHAT, running
from tests.support.pictures import user

_MARKED = '<tool_call>\n{"name": "f", "arguments": {"x": 6}}\n</tool_call>'
_TAGGED = "<tool_call>\n<function=f>\n<parameter=x>\n6\n</parameter>\n</function>\n</tool_call>"


@pytest.mark.parametrize(
    ("name", "text", "reasoning"),
    [
        ("mistral", '[TOOL_CALLS]f[ARGS]{"x": 6}', None),
        ("qwen3", f"<think>\nHm.\n</think>\n\n{_MARKED}", "Hm."),
        ("qwen3_5_text", f"Hm.\n</think>\n\n{_TAGGED}", "Hm."),
        ("gemma3_text", _MARKED, None),
    ],
)
def test_a_family_thinks_and_calls_in_its_own_way(llms, name, text, reasoning):
    tools = [tool("f", record(x={"type": "integer"}))]
    output, _ = say(llms(name), text, tools=tools, tool_choice="required")
    assert (output.text, output.reasoning) == ("", reasoning)
    assert output.tool_calls[0]["function"] == {"name": "f", "arguments": '{"x": 6}'}
    assert '"integer"' in llms(name).render_chat([user("Hi")], tools=tools)


def test_an_effort_of_none_leaves_no_room_to_think(llms):
    llm, params, text = llms("qwen3"), shaped(regex="yes"), "<think>Hm.</think>yes"
    assert allows(llm, text, params)
    assert not allows(llm, text, params, reasoning_effort="none")


def test_a_job_stores_thinking_apart_in_both_shapes(llms, tmp_path, monkeypatch):
    llm = llms("qwen3_5_text")
    make_it_say(monkeypatch, llm, "Hm.</think>Yes.", always=True)

    def stored(name, row, **settings):
        (tmp_path / f"{name}.jsonl").write_text(json.dumps(row))
        run_batch(llm, tmp_path / f"{name}.jsonl", tmp_path / f"{name}.out.jsonl", **settings)
        return json.loads((tmp_path / f"{name}.out.jsonl").read_text())

    plain = stored("plain", {"prompt": "Hi"})
    assert (plain["reasoning"], plain["text"]) == ("Hm.", "Yes.")
    assert "reasoning" not in stored("off", {"prompt": "Hi"}, reasoning_effort="none")
    row = {"custom_id": "a", "url": "/v1/chat/completions", "body": {"messages": [user("Hi")]}}
    (choice,) = stored("openai", row)["response"]["body"]["choices"]
    assert (choice["message"]["reasoning"], choice["digest"]) == ("Hm.", plain["digest"])


@pytest.mark.parametrize("effort", ["none", "low"])
def test_generate_prints_thinking_on_standard_error(llms, tiny, capsys, effort):
    flags = ["--device=cpu", "--max-tokens=6", f"--reasoning-effort={effort}"]
    with pytest.raises(SystemExit):
        main(["generate", str(tiny("qwen3_5_text")), "Hi", *flags])
    printed = capsys.readouterr()
    params = SamplingParams(max_tokens=6)
    (output,) = llms("qwen3_5_text").chat([user("Hi")], params, reasoning_effort=effort)[0].outputs
    assert bool(output.reasoning) == (effort == "low")
    assert printed.out == output.text + "\n"
    assert output.digest[:16] in printed.err
    assert "".join(filter(str.isalnum, output.reasoning or "")) in "".join(
        filter(str.isalnum, printed.err)
    )


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("gemma4_v5", "<|channel>thought\nHm.<channel|>So.<|tool_call>call:f{x:6}<tool_call|>"),
        (
            "gptoss",
            "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>commentary"
            '<|message|>So.<|end|><|start|>assistant to=functions.f<|message|>{"x":6}',
        ),
    ],
)
def test_a_thought_a_text_and_a_call_go_out_and_come_back(
    marker, tmp_path, monkeypatch, name, text
):
    make_it_say(monkeypatch, marker, text)
    tools, template = [tool("f", record(x={"type": "integer"}))], published(name)
    body = {"messages": [user("Hi")], "tools": tools}
    flat = {"tools": [{"type": "function", **tools[0]["function"]}]}
    with running(marker, chat_template=template) as server:
        (choice,) = server.answer(CHAT, **body)["choices"]
        deltas = [chunk["choices"][0]["delta"] for chunk in server.chunks(CHAT, **body)]
        items = server.answer("/v1/responses", input="Hi", **flat)["output"]
        result = {"type": "function_call_output", "call_id": items[-1]["call_id"], "output": "7"}
        again = server.answer("/v1/responses", input=[user("Hi"), *items, result], **flat)
    message, expected = choice["message"], {"reasoning": "Hm.", "content": "So."}
    assert {key: "".join(d.get(key) or "" for d in deltas) for key in expected} == expected
    assert expected.items() <= message.items()
    assert [item["content"][0]["text"] for item in items[:2]] == ["Hm.", "So."]
    assert items[2]["arguments"] == message["tool_calls"][0]["function"]["arguments"] == '{"x": 6}'

    result = {"role": "tool", "tool_call_id": items[2]["call_id"], "content": "7"}
    (direct,) = marker.chat([user("Hi"), message, result], tools=tools, chat_template=template)
    assert (again["digest"], direct.warnings) == (direct.outputs[0].digest, [])
    assert re.search(r"Hm\..*So\..*6.*7", direct.prompt, re.DOTALL)

    row = {"custom_id": "a", "url": CHAT, "body": body}
    (tmp_path / "in.jsonl").write_text(json.dumps(row))
    run_batch(marker, tmp_path / "in.jsonl", tmp_path / "out.jsonl", chat_template=template)
    assert json.loads((tmp_path / "out.jsonl").read_text())["response"]["body"]["choices"] == [
        choice
    ]


@pytest.mark.parametrize(("recipe", "name"), [("gemma4_text", "gemma4_v5"), ("gpt_oss", "gptoss")])
def test_their_own_architectures_think_call_and_keep_to_a_schema(tmp_path, recipe, name):
    folder = make_thinker(tmp_path, WITH_CONTROLS.build(), recipe)
    (folder / "chat_template.jinja").write_text(published(name), encoding="utf-8")
    schema, asked = record(x={"type": "boolean"}), {"seed": 1, "thinking_token_budget": 3}
    calling = {"tools": [tool("f", schema)], "tool_choice": tool("f"), "reasoning_effort": "high"}
    with LLM(folder, device="cpu") as llm:
        (called,) = llm.chat([user("Hi")], SamplingParams(**asked), **calling)[0].outputs
        params = SamplingParams(structured_outputs={"json": schema}, **asked)
        (answer,) = llm.chat([user("Hi")], params, reasoning_effort="high")[0].outputs
    for text in (called.tool_calls[0]["function"]["arguments"], answer.text):
        assert json.loads(text) in ({"x": True}, {"x": False})
