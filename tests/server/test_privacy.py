"""With no setting changed, a client learns nothing of another's text, or of the server's disk."""

import itertools
import logging
import re
import subprocess
import sys

import httpx
import pytest

from samebits import InvalidRequestError
from samebits.server.observation import WithoutErrorTexts
from samebits.server.places import own_name
from samebits.server.settings import ServerSettings
from tests.chat.structured.helpers import make_it_say
from tests.server.running import (
    CHAT,
    PATIENCE,
    RESPONSES,
    TEXT,
    refusal,
    running,
    turn,
    wait_for,
)

NUMBERS = itertools.count()
FIELDS = ("user", "safety_identifier", "prompt_cache_key", "cache_salt")


def new_text():
    return f"{next(NUMBERS)} " + "the water is cold " * 12


def cached(server, path, text, source="127.0.0.1", headers=None, **fields):
    """On a connection of its own, so that the source's port differs every time."""
    body = {
        TEXT: {"prompt": text, "max_tokens": 1},
        CHAT: {"messages": [turn(text)], "max_tokens": 1},
        RESPONSES: {"input": text, "max_output_tokens": 1},
    }[path]
    transport = httpx.HTTPTransport(local_address=source)
    with httpx.Client(transport=transport, timeout=PATIENCE, trust_env=False) as client:
        usage = client.post(server.url + path, json=body | fields, headers=headers).json()["usage"]
    details = usage.get("prompt_tokens_details") or usage["input_tokens_details"]
    return details["cached_tokens"]


@pytest.fixture
def fresh(llms):
    """Its template starts with the client's text, so that any hit is a hit on that."""
    with running(llms("llama"), chat_template="{{ messages[0].content }}") as started:
        yield started


@pytest.mark.parametrize("path", [TEXT, CHAT, RESPONSES])
def test_only_the_same_client_hits_the_cache(fresh, path):
    text = new_text()
    clients = [
        {},
        *({field: value} for field in FIELDS for value in ("a", "b")),
        {"user": "a", "cache_salt": "b"},
        *({"headers": {"Authorization": f"Bearer {key}"}} for key in "ab"),
        *({"headers": {"X-Forwarded-For": f"127.0.0.{last}"}} for last in (2, 3)),
    ]
    if sys.platform != "darwin":  # which has only one loopback address
        clients += [
            {"source": "127.0.0.2"},
            {"source": "127.0.0.2", "headers": {"X-Forwarded-For": "127.0.0.2"}},
        ]
    assert [cached(fresh, path, text, **client) for client in clients] == [0] * len(clients)
    assert all(cached(fresh, path, text + "and then?", **client) for client in clients)


def test_a_client_keeps_its_cache_from_route_to_route(fresh):
    text = new_text()
    assert not cached(fresh, CHAT, text, user="a") and cached(fresh, RESPONSES, text, user="a")


@pytest.mark.parametrize("salt", ["", 3])
def test_a_wrong_salt_is_still_refused(fresh, salt):
    assert refusal(fresh.post(TEXT, prompt="a", cache_salt=salt), 400)["param"] == "cache_salt"


def test_no_answer_shows_where_the_model_lies(llms, tiny):
    folder = tiny("llama")
    with running(llms("llama")) as server:
        replies = [server.client.get(path) for path in ("/v1/models", "/metrics")]
        for model in (None, folder.name, str(folder)):
            replies.append(server.post(TEXT, model=model, prompt="a", max_tokens=1))
            replies.append(server.post(CHAT, model=model, messages=[turn("a")], max_tokens=1))
            replies.append(server.post(RESPONSES, model=model, input="a", max_output_tokens=1))
        assert {reply.json()["model"] for reply in replies[2:]} == {folder.name}
        replies.append(server.post(TEXT, model="other", prompt="a"))
    assert all(folder.name in reply.text for reply in replies)
    assert not any(folder.parent.name in reply.text for reply in replies)


def test_nor_does_an_error_about_the_checkpoint(llms, tiny, monkeypatch):
    folder = tiny("llama")

    def refuse(*_):
        raise InvalidRequestError(f"the tokenizer of {folder} has no such token")

    with running(llms("llama")) as server:
        monkeypatch.setattr(server.variant.tokenizer, "encode", refuse)
        for path in (TEXT, "/tokenize"):
            message = refusal(server.post(path, prompt="a"), 400)["message"]
            assert message == f"the tokenizer of {folder.name} has no such token"


def test_a_models_own_name(tmp_path, monkeypatch):
    (tmp_path / "models/small").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "models")
    for typed in ("small", "./small/", "../models/small", str(tmp_path / "models/small")):
        assert own_name(typed) == "small"
    assert own_name(".") == "models" and own_name("../models/small:Q8_0") == "small:Q8_0"
    assert [own_name(name) for name in ("org/big", "org/big:Q8_0")] == ["org/big", "org/big:Q8_0"]


def test_a_server_that_others_can_reach_or_change_makes_a_key():
    for exposed in ({"host": "0.0.0.0"}, {"host": "::"}, {"allow_lora_dir": "."}):
        assert ServerSettings(**exposed).lacks_key
        assert not ServerSettings(**exposed, api_key="mine").lacks_key
        assert not ServerSettings(**exposed, no_api_key=True).lacks_key
    assert not any(ServerSettings(host=host).lacks_key for host in ("localhost", "::1"))
    with pytest.raises(InvalidRequestError, match="cannot go with"):
        ServerSettings(api_key="mine", no_api_key=True)


def test_the_key_that_is_printed_opens_the_server(llms, tmp_path, caplog):
    caplog.set_level(logging.INFO, "samebits.server")
    with running(llms("llama"), allow_lora_dir=str(tmp_path)) as server:
        wait_for(lambda: "#key=" in caplog.text)
        (key,) = set(re.findall(r"(?:API key |#key=)(\w{32})", caplog.text))
        refusal(server.post("/v1/unload_lora_adapter", lora_name="a"), 401)
        server.client.headers["Authorization"] = f"Bearer {key}"
        assert server.answer(TEXT, prompt="a", max_tokens=1)
    with running(llms("llama"), allow_lora_dir=str(tmp_path), no_api_key=True) as server:
        assert server.answer(TEXT, prompt="a", max_tokens=1)


def test_the_log_quotes_no_answer_that_fails_its_schema(server, monkeypatch, caplog):
    caplog.set_level(logging.DEBUG, "samebits")
    make_it_say(monkeypatch, server.llm, "0.99999999999999999")  # as a float it is 1
    schema = {"type": "number", "exclusiveMaximum": 1}
    asked = {"messages": [turn("a")], "structured_outputs": {"json": schema}}
    refusal(server.post(CHAT, **asked), 422)
    wait_for(lambda: caplog.messages)
    (line,) = caplog.messages
    assert [word.partition("=")[0] for word in line.split()[5:]] == [
        *("invalid_answer", "prompt", "cached", "generated")
    ]


def test_a_traceback_shows_where_a_fault_lies_and_not_its_words(server, monkeypatch, caplog):
    def break_off(*_):
        try:
            {}["my " + "secret"]
        except KeyError as error:
            raise RuntimeError(error) from error

    monkeypatch.setattr(server.engine.model, "forward", break_off)
    refusal(server.post(TEXT, prompt="a"), 500)
    texts = [WithoutErrorTexts().formatException(r.exc_info) for r in caplog.records if r.exc_info]
    assert texts and not any("my secret" in text for text in texts)
    assert all(word in texts[-1] for word in ("in break_off", "KeyError", "RuntimeError"))


def test_a_command_prints_a_warning_as_one_plain_line():
    program = (
        "import atexit, warnings; from samebits.cli import main;"
        "atexit.register(lambda: warnings.warn('mind this')); main(['serve', '--help'])"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stderr == "samebits: warning: mind this\n" and "--no-api-key" in done.stdout
