"""Clients of /v1/responses on their defaults, used as docs/clients.md says.

A tiny model is made to say each turn. Its digest still depends on every token of its prompt.
"""

import asyncio
import functools
import json
from typing import Literal

import openai
import pytest
from pydantic import BaseModel

from tests.server.running import CHAT, running
from tests.support.seams import variant_of

RED_CIRCLE = {"kind": "circle", "colour": "red"}
QUESTION = "What is in box 7?"
SAMPLED = {"temperature": 1.0, "seed": 3, "stop": ["e"]}
STREAMED_OR_NOT = pytest.mark.parametrize("streams", [False, True])

pytestmark = pytest.mark.slow


class Shape(BaseModel):
    kind: Literal["circle", "square"]
    colour: Literal["red", "green", "blue"]


def look(box: int) -> str:
    """Look into a box."""
    return f"box {box} holds a red circle"


def calling(name, **arguments):
    return json.dumps({"name": name, "parameters": arguments})


@pytest.fixture(scope="module")
def server(llms):
    """Its model's name has a slash, as a hub id has."""
    with running(llms("mllama"), served_model_name="org/tiny") as started:
        yield started


@pytest.fixture(autouse=True)
def environment(server, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", f"{server.url}/v1")
    monkeypatch.setenv("OPENAI_API_KEY", "unused")
    monkeypatch.setenv("OPENAI_DEFAULT_MODEL", server.model)
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")
    for name in ("LANGSMITH", "LANGCHAIN"):
        monkeypatch.setenv(f"{name}_TRACING", "false")
        monkeypatch.setenv(f"{name}_TRACING_V2", "false")


@pytest.fixture(scope="module")
def run():
    """One loop for all, since the clients keep their connections."""
    with asyncio.Runner() as runner:
        yield runner.run


def chat_digest(server, **body):
    messages = [{"role": "user", "content": QUESTION}]
    return server.answer(CHAT, messages=messages, **body)["choices"][0]["digest"]


async def ask_pydantic_ai(agent, streams):
    if not streams:
        result = await agent.run(QUESTION)
        return result.output, result
    async with agent.run_stream(QUESTION) as result:
        return await result.get_output(), result


async def ask_agents_sdk(streams, **settings):
    from agents import Agent, Runner

    agent = Agent(name="Assistant", **settings)
    if not streams:
        return await Runner.run(agent, QUESTION)
    result = Runner.run_streamed(agent, QUESTION)
    async for _ in result.stream_events():
        pass
    return result


def ask_langchain(model, messages, streams):
    if not streams:
        return model.invoke(messages)
    first, *others = model.stream(messages)
    return sum(others, first)


@STREAMED_OR_NOT
def test_openai(server, script, streams):
    def respond(**body):
        if not streams:
            return client.responses.parse(model=server.model, **body)
        with client.responses.stream(model=server.model, **body) as stream:
            return stream.get_final_response()

    with openai.OpenAI() as client:
        response = respond(input=QUESTION, extra_body=SAMPLED)
        assert (response.digest, response.seed) == (chat_digest(server, **SAMPLED), 3)

        prompts = script(calling("Shape", **RED_CIRCLE), json.dumps(RED_CIRCLE))
        body = {"tools": [openai.pydantic_function_tool(Shape)], "text_format": Shape}
        (call,) = respond(input=QUESTION, **body).output
        result = {"type": "function_call_output", "call_id": call.call_id, "output": "drawn"}
        answer = respond(input=[{"role": "user", "content": QUESTION}, call, result], **body)
    assert call.parsed_arguments == answer.output_parsed == Shape(**RED_CIRCLE)
    assert calling("Shape", **RED_CIRCLE) in prompts[1] and "drawn" in prompts[1]


def test_openai_raises_an_error_that_comes_in_a_stream(server, script):
    script("0.99999999999999999")
    asked = {"structured_outputs": {"json": {"type": "number", "exclusiveMaximum": 1}}}
    with openai.OpenAI() as client, pytest.raises(openai.APIError, match="does not fit"):
        list(client.responses.create(input=QUESTION, stream=True, extra_body=asked))


@STREAMED_OR_NOT
def test_pydantic_ai(server, script, run, streams):
    from pydantic_ai import Agent, NativeOutput
    from pydantic_ai.models.openai import OpenAIResponsesModel

    class Model(OpenAIResponsesModel):
        def _process_provider_details(self, response):
            return response.metadata

    agent = Agent(Model(server.model), model_settings={"extra_body": SAMPLED})
    _, result = run(ask_pydantic_ai(agent, streams))
    assert result.response.provider_details["samebits_digest"] == chat_digest(server, **SAMPLED)

    for output_type, last_turn, expected in [
        (str, "A circle.", "A circle."),
        (Shape, calling("final_result", **RED_CIRCLE), Shape(**RED_CIRCLE)),
        (NativeOutput(Shape), json.dumps(RED_CIRCLE), Shape(**RED_CIRCLE)),
    ]:
        prompts = script(calling("look", box=7), last_turn)
        agent = Agent(
            f"openai:{server.model}",
            instructions="Be brief.",
            tools=[look],
            output_type=output_type,
        )
        output, result = run(ask_pydantic_ai(agent, streams))
        assert output == expected and result.response.provider_response_id.startswith("resp_")
        assert len(prompts) == 2 and look(7) in prompts[1] and "Be brief." in prompts[1]


@STREAMED_OR_NOT
def test_agents_sdk(server, script, run, streams):
    from agents import ModelSettings, function_tool

    settings = {
        "model": f"openai/{server.model}",
        "model_settings": ModelSettings(extra_body=SAMPLED),
    }
    item = run(ask_agents_sdk(streams, **settings)).raw_responses[-1].output[-1]
    assert (item.digest, item.seed) == (chat_digest(server, **SAMPLED), 3)

    for output_type, last_turn, expected in [
        (None, "A circle.", "A circle."),
        (Shape, json.dumps(RED_CIRCLE), Shape(**RED_CIRCLE)),
    ]:
        prompts = script(calling("look", box=7), last_turn)
        settings = {"instructions": "Be brief.", "tools": [function_tool(look)]}
        result = run(ask_agents_sdk(streams, output_type=output_type, **settings))
        assert result.final_output == expected
        assert len(prompts) == 2 and look(7) in prompts[1] and "Be brief." in prompts[1]


@STREAMED_OR_NOT
@pytest.mark.parametrize("use_responses_api", [False, True])
def test_langchain(server, script, streams, use_responses_api):
    from langchain_core.messages import ToolMessage
    from langchain_openai import ChatOpenAI

    ask = functools.partial(ask_langchain, streams=streams)
    model = ChatOpenAI(model=server.model, use_responses_api=use_responses_api)
    message = ask(model.bind(extra_body=SAMPLED), QUESTION)
    chat = server.answer(CHAT, messages=[{"role": "user", "content": QUESTION}], **SAMPLED)
    assert message.text == chat["choices"][0]["message"]["content"]
    if use_responses_api:
        assert message.response_metadata["metadata"] == {
            "samebits_digest": chat["choices"][0]["digest"],
            "samebits_seed": "3",
            "samebits_date": "2024-07-26",
            "samebits_fingerprint": chat["system_fingerprint"],
        }

    prompts = script(calling("look", box=7), "A circle.", json.dumps(RED_CIRCLE))
    message = ask(model.bind_tools([look]), QUESTION)
    (call,) = message.tool_calls
    result = ToolMessage(look(**call["args"]), tool_call_id=call["id"])
    assert ask(model.bind_tools([look]), [QUESTION, message, result]).text == "A circle."
    assert calling("look", box=7) in prompts[1] and look(7) in prompts[1]
    assert ask(model.with_structured_output(Shape), QUESTION) == Shape(**RED_CIRCLE)


def test_a_clients_tool_round_trip_has_the_same_digests_by_either_route(
    server, script, run, monkeypatch
):
    import agents
    import pydantic_ai
    from langchain_core.messages import ToolMessage
    from langchain_openai import ChatOpenAI

    variant, futures = variant_of(server.llm), []
    real = variant.submit

    def submit(*arguments):
        futures.append(real(*arguments))
        return futures[-1]

    def digests(provider, model_class, use_responses_api):
        futures.clear()
        agent = pydantic_ai.Agent(f"{provider}:{server.model}", tools=[look])
        run(ask_pydantic_ai(agent, False))
        model = model_class(server.model, openai.AsyncOpenAI())
        run(ask_agents_sdk(False, model=model, tools=[agents.function_tool(look)]))
        model = ChatOpenAI(model=server.model, use_responses_api=use_responses_api)
        model = model.bind_tools([look], strict=True)
        message = model.invoke(QUESTION)
        result = ToolMessage(look(7), tool_call_id=message.tool_calls[0]["id"])
        model.invoke([QUESTION, message, result])
        return [future.result().outputs[0].digest for future in futures]

    monkeypatch.setattr(variant, "submit", submit)
    script(calling("look", box=7), "A circle.")
    by_chat = digests("openai-chat", agents.OpenAIChatCompletionsModel, False)
    assert digests("openai", agents.OpenAIResponsesModel, True) == by_chat
    assert len(by_chat) == 6 and len(set(by_chat)) > 2


@STREAMED_OR_NOT
class TestAModelThatThinks:
    """Each client is given the thinking, and sends it back with a tool's result."""

    @pytest.fixture
    def server(self, thinking_server):
        return thinking_server

    @pytest.fixture(autouse=True)
    def round_trip(self, script):
        call = json.dumps({"name": "look", "arguments": {"box": 7}})
        prompts = script(
            f"<think>\nOpen it.\n</think>\n\n<tool_call>\n{call}\n</tool_call>",
            "<think>\nSeen.\n</think>\n\nA circle.",
        )
        yield
        assert len(prompts) == 2 and "Open it." in prompts[1] and look(7) in prompts[1]

    def test_pydantic_ai(self, server, run, streams):
        from pydantic_ai import Agent

        agent = Agent(f"openai:{server.model}", tools=[look])
        output, result = run(ask_pydantic_ai(agent, streams))
        assert output == "A circle."
        assert result.response.parts[0].provider_details["raw_content"] == ["Seen."]

    def test_agents_sdk(self, run, streams):
        from agents import function_tool

        result = run(ask_agents_sdk(streams, tools=[function_tool(look)]))
        assert result.final_output == "A circle."
        assert result.new_items[-2].raw_item.content[0].text == "Seen."

    def test_langchain(self, server, streams):
        from langchain_core.messages import ToolMessage
        from langchain_openai import ChatOpenAI

        model = ChatOpenAI(model=server.model, reasoning={"summary": "auto"}).bind_tools([look])
        message = ask_langchain(model, QUESTION, streams)
        result = ToolMessage(look(7), tool_call_id=message.tool_calls[0]["id"])
        thought, answer = ask_langchain(model, [QUESTION, message, result], streams).content_blocks
        assert (thought["reasoning"], answer["text"]) == ("Seen.", "A circle.")
