"""A stream that waits for the engine says so, in a way that the official clients pass over."""

import threading

import anthropic
import openai
import pytest

from samebits.anthropic_api import MessageEvents
from samebits.openai_api.responses import Events
from tests.support.seams import engine_of


@pytest.fixture
def beats(server, monkeypatch):
    """The engine waits until there have been two."""
    seen, enough, engine = [], threading.Event(), engine_of(server.llm)
    monkeypatch.setattr("samebits.server.delivery.QUIET_SECONDS", 0.01)
    monkeypatch.setattr(engine, "step", lambda step=engine.step: enough.wait(60) and step())
    for form in (Events, MessageEvents):

        def heartbeat(self, real=form.heartbeat):
            for event in real(self):
                seen.append(event["type"])
                if len(seen) == 2:
                    enough.set()
                yield event

        monkeypatch.setattr(form, "heartbeat", heartbeat)
    return seen


def test_messages(server, beats):
    asked = {"model": server.model, "max_tokens": 5, "extra_body": {"temperature": 0}}
    asked["messages"] = [{"role": "user", "content": "Hi"}]
    client = anthropic.Anthropic(base_url=server.url, api_key="unused")
    with client.messages.stream(**asked) as stream:
        text = stream.get_final_text()
    assert beats[:2] == ["ping"] * 2 and text == client.messages.create(**asked).content[0].text


def test_responses(server, beats):
    asked = {"model": server.model, "input": "Hi", "max_output_tokens": 5, "temperature": 0}
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused")
    with client.responses.stream(**asked) as stream:
        events = list(stream)
    assert [event.type for event in events[1:4]] == ["response.in_progress"] * 3
    assert events[-1].response.output_text == client.responses.create(**asked).output_text
