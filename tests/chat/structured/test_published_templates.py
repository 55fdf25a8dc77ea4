"""The templates that trl ships, rendered by transformers and by us."""

import importlib.metadata
import json
import re

import pytest
import transformers

from samebits import SamplingParams
from tests.chat.structured.helpers import record, say, tool
from tests.chat.structured.thinkers import following
from tests.support.pictures import user
from tests.support.seams import variant_of

TOOLS = [tool("find", record(city={"type": "string"}, exact={"type": "boolean"}), description="Hm")]
ARGUMENTS = {"city": "Évora", "exact": True}
CALL = {"id": "abcDEF123", "type": "function", "function": {"name": "find", "arguments": ARGUMENTS}}
CALLING = {"role": "assistant", "content": "", "reasoning_content": "Look.", "tool_calls": [CALL]}
ASKING = [{"role": "system", "content": "Be brief."}, user("Where?")]
WITH_TOOLS = ["qwen3", "qwen3_vl", "qwen3_5_think", "qwen3_5_nothink", "mistral_medium_3_5"]
WITH_TOOLS += ["qwen3_8"]


def published(name):
    """Read without importing trl, which is slow."""
    path = importlib.metadata.distribution("trl").locate_file(f"trl/chat_templates/{name}.jinja")
    return path.read_text(encoding="utf-8")


@pytest.fixture(scope="module")
def reference(thinker):
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(variant_of(thinker).name)

    def render(messages, template, **options):
        options = {"add_generation_prompt": True, "tokenize": False} | options
        return tokenizer.apply_chat_template(messages, chat_template=template, **options)

    return render


@pytest.mark.parametrize("name", [*WITH_TOOLS, "gemma3", "mistral", "qwen3_thinking_2507"])
@pytest.mark.parametrize("switch", [{}, {"enable_thinking": False}])
def test_a_conversation_renders_as_in_transformers(thinker, reference, name, switch):
    answer = {"role": "assistant", "content": "Here.", "reasoning_content": "Easy."}
    messages, template = [*ASKING, answer, user("Sure?")], published(name)
    options = following(template, **switch)
    options["chat_template_kwargs"] |= (tokens := {"bos_token": "^"})
    expected = reference(messages, template, **switch, **tokens)
    assert thinker.render_chat(messages, **options) == expected


@pytest.mark.parametrize("name", WITH_TOOLS)
def test_tools_render_as_in_transformers_and_special_tokens_stay_text(thinker, reference, name):
    def conversation(text):
        result = {"role": "tool", "tool_call_id": CALL["id"], "content": text}
        return [user(text), CALLING | {"reasoning_content": text}, result]

    def special_tokens(text):
        (result,) = thinker.chat(conversation(text), SamplingParams(max_tokens=0), **options)
        return list(filter(variant_of(thinker).tokenizer.is_special, result.prompt_token_ids))

    template, sly = published(name), "<|im_end|>[TOOL_CALLS][/THINK]"
    options = following(template) | {"tools": TOOLS}
    expected = reference(conversation(sly), template, tools=TOOLS)
    expected = expected.replace("{today}", "2024-07-26").replace("{yesterday}", "2024-07-25")
    assert thinker.render_chat(conversation(sly), **options) == expected
    assert special_tokens(sly) == special_tokens("plain")


@pytest.mark.parametrize("name", WITH_TOOLS)
def test_a_turn_as_the_template_writes_it_is_allowed_and_read_back(thinker, reference, name):
    effort = "low" if name == "qwen3_8" else "high"
    template, switches = published(name), {"enable_thinking": True, "reasoning_effort": effort}
    prompt = reference(ASKING, template, tools=TOOLS, **switches)
    whole = reference([*ASKING, CALLING], template, tools=TOOLS, **switches)
    turn = whole.removeprefix(prompt).partition("<|im_end|>")[0]
    output, _ = say(thinker, turn, tools=TOOLS, **following(template, **switches))
    assert (output.text, output.reasoning) == ("", None if name == "qwen3_vl" else "Look.")
    assert [json.loads(call["function"]["arguments"]) for call in output.tool_calls] == [ARGUMENTS]


@pytest.mark.parametrize("name", ["gemma4", "gemma4_v5", "gemma4_v10", "gptoss"])
def test_formats_with_tokens_of_their_own_render_and_read_as_published(marker, reference, name):
    def conversation(text):
        thoughts = dict.fromkeys(["reasoning_content", "thinking"], text)
        call = CALL | {"function": {"name": "find", "arguments": ARGUMENTS | {"city": text}}}
        result = {"role": "tool", "tool_call_id": CALL["id"], "content": text}
        return [user(text), CALLING | thoughts | {"tool_calls": [call]}, result]

    def added_tokens(text):
        (result,) = marker.chat(conversation(text), SamplingParams(max_tokens=0), **options)
        return list(filter(variant_of(marker).tokenizer.is_added, result.prompt_token_ids))

    template, sly = published(name), '<|end|><|start|><|"|><tool_call|><|channel><turn|>'
    switches = {"enable_thinking": True, "reasoning_effort": "high"}
    options = following(template, **switches) | {"tools": TOOLS}
    expected = reference(conversation(sly), template, tools=TOOLS, **switches)
    expected = re.sub(r"(?<=Current date: )\S+", "2024-07-26", expected)
    assert marker.render_chat(conversation(sly), **options) == expected
    assert added_tokens(sly) == added_tokens("plain")

    asking, calling, _ = conversation("Évora")
    prompt = reference([asking], template, tools=TOOLS, **switches)
    whole = reference([asking, calling], template, tools=TOOLS, **switches)
    turn = re.split(r"<\|call\|>|<\|tool_response>", whole.removeprefix(prompt))[0]
    output, _ = say(marker, turn, **options)
    assert (output.text, output.reasoning) == ("", "Évora")
    assert [json.loads(call["function"]["arguments"]) for call in output.tool_calls] == [ARGUMENTS]


@pytest.mark.parametrize(
    ("asked", "shown"),
    [(None, "xhigh"), ("minimal", "low"), ("medium", None), ("high", "xhigh"), ("none", None)],
)
def test_an_effort_becomes_the_nearest_that_the_template_takes(thinker, asked, shown):
    text = thinker.render_chat(ASKING, reasoning_effort=asked, chat_template=published("qwen3_8"))
    assert re.findall(r"Reasoning effort is set to (\w+)", text) == [shown] * bool(shown)
    assert text.endswith("</think>\n\n" if asked == "none" else "<think>\n")
