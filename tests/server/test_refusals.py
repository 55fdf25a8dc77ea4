"""Wrong and oversized requests get a 4xx that names the cause."""

import json

import pytest
import schemathesis
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from schemathesis.checks import not_a_server_error

from samebits.openai_api.bodies import ChatBody, CompletionBody
from samebits.server import wire
from tests.server.running import CHAT, TEXT, held, image, refusal, running, turn, wait_for
from tests.support.pictures import data_url, shape

HELLO = [{"role": "user", "content": "Hello"}]
CIRCLE = image(data_url(shape("circle", "red", (8, 8))))
FUZZING = {"deadline": None, "database": None, "derandomize": True}
FUZZING["suppress_health_check"] = list(HealthCheck)


@pytest.fixture(scope="module")
def small(llms):
    """Its context is short, so that a request with no max_tokens ends soon."""
    limits = {"max_body_bytes": 100_000, "max_images": 2, "max_choices": 4, "max_queue": 6}
    with running(llms("mllama", max_model_len=160), **limits) as started:
        yield started


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({"messages": None}, "messages"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "robot", "content": "Hi"}]}, "messages[0].role"),
        ({"messages": [turn({"type": "input_audio"})]}, "messages[0].content[0]"),
        ({"messages": [turn("a", image("data:image/png;base64,AAAA"))]}, "messages[0].content[1]"),
        ({"messages": [turn({"type": "image", "image": [1]})]}, "messages[0].content[0]"),
        ({"messages": [{"role": "user", "content": "\ud800"}]}, "messages[0].content"),
        ({"messages": [turn(CIRCLE, CIRCLE), turn(CIRCLE)]}, "messages"),
        ({"messages": [turn("x" * 200)]}, "prompt"),
        ({"temperature": -1}, "temperature"),
        ({"temperature": "0.5"}, "temperature"),
        ({"n": 5}, "n"),
        ({"stream": "yes"}, "stream"),
        ({"stream_options": {"usage": True}}, "stream_options.usage"),
        ({"max_completion_tokens": -1}, "max_completion_tokens"),
        ({"top_logprobs": 3}, "top_logprobs"),
        ({"logprobs": True, "top_logprobs": 21}, "top_logprobs"),
        ({"stop": ["x"] * 65}, "stop"),
        ({"logit_bias": {"999999": 1}}, "logit_bias"),
        ({"response_format": {"type": "json_schema"}}, "response_format.json_schema"),
        ({"response_format": {"type": "xml"}}, "response_format.type"),
        (
            {"response_format": {"type": "json_object"}, "structured_outputs": {"regex": "a"}},
            "structured_outputs",
        ),
        ({"tool_choice": "required"}, "tool_choice"),
    ],
)
@pytest.mark.parametrize("stream", [False, True])
def test_a_wrong_field_is_named(small, body, param, stream):
    response = small.post(CHAT, **{"messages": HELLO, "stream": stream} | body)
    assert refusal(response, 400)["param"] == param


@pytest.mark.parametrize(
    ("prompt", "param"),
    [
        ("", "prompt"),
        ([], "prompt"),
        ([1, "a"], "prompt"),
        ([{"prompt": "a", "multi_modal_data": {"image": "a.png"}}], "prompt"),
        ([[1], [10**6]], "prompt[1]"),
        (["a"] * 5, "prompt"),
    ],
)
def test_a_wrong_prompt_is_named(small, prompt, param):
    assert refusal(small.post(TEXT, prompt=prompt), 400)["param"] == param


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "not valid JSON"),
        (b'{"prompt": "\xff"}', "not valid JSON"),
        (b'{"prompt": "a", "top_p": NaN}', "NaN"),
        (b'{"prompt": "a", "top_p": 1e999}', "top_p"),
        (b'{"prompt": "a", "seed": ' + b"9" * 5000 + b"}", "not valid JSON"),
        (b"[]", "JSON object"),
        (b'{"metadata": ' + b"[" * 64 + b"]" * 64 + b"}", "nested over 64"),
        (b"[" * 50_000, "nested over 64"),
    ],
    ids=lambda value: str(value[:30]),
)
def test_a_wrong_body(small, content, words):
    assert words in refusal(small.client.post(TEXT, content=content), 400)["message"]


def test_wrong_routes_and_methods(small):
    assert CHAT in refusal(small.client.post("/v1/responses"), 404)["message"]
    refusal(small.client.get("/page/..%2Fapp.py"), 404)
    response = small.client.get(CHAT)
    assert refusal(response, 405) and response.headers["allow"] == "POST"


def test_a_large_body_is_refused_before_it_is_sent(small):
    with small.open_socket(f"POST {TEXT} HTTP/1.1", "Content-Length: 100001") as connection:
        assert connection.recv(100).startswith(b"HTTP/1.1 413")
    refusal(small.client.post(TEXT, content=bytes(20_000_000)), 413)  # by one that sends on
    in_pieces = small.client.post(TEXT, content=iter([b" " * 60_000] * 2))
    assert "100,000 bytes" in refusal(in_pieces, 413)["message"]


def test_too_much_text_or_json_is_refused_before_it_is_worked_on(server):
    text = "data:" + "a" * 4_000_000
    for path, body in [
        (TEXT, {"prompt": text}),
        (CHAT, {"messages": [turn(text)]}),
        (CHAT, {"messages": HELLO, "chat_template_kwargs": {"url": text}}),
        ("/tokenize", {"prompt": text}),
    ]:
        assert "4,000,000" in refusal(server.post(path, **body), 413)["message"]
    assert "JSON values" in refusal(server.post(TEXT, prompt=[0] * 2_000_000), 413)["message"]


def test_a_stalled_upload_gives_its_place_back(small, monkeypatch):
    monkeypatch.setattr(wire, "IDLE_UPLOAD_SECONDS", 0.05)
    with small.open_socket(f"POST {TEXT} HTTP/1.1", "Content-Length: 9", b"{") as connection:
        assert connection.recv(100).startswith(b"HTTP/1.1 408")
    small.wait_until_idle()


def test_a_full_queue_answers_429_at_once(small):
    body = {"prompt": "a", "max_tokens": 2}
    with held(small.engine), small.open_request(TEXT, n=4, **body) as first:
        wait_for(lambda: small.places_taken == 4)
        assert refusal(small.post(TEXT, n=3, **body), 429)["code"] == "queue_full"
        with small.open_request(TEXT, n=2, **body):
            wait_for(lambda: small.places_taken == 6)
            response = small.post(TEXT, **body)
            assert refusal(response, 429) and response.headers["retry-after"] == "1"
            assert small.client.get("/health").status_code == 200
        first.close()
        small.wait_until_idle()
    assert len(small.answer(TEXT, n=4, **body)["choices"]) == 4


def test_schemathesis_finds_no_server_error(small):
    schema = schemathesis.openapi.from_url(f"{small.url}/openapi.json")
    operations = [result.ok() for result in schema.get_all_operations()]
    answered = set()
    for operation in operations:
        cases = st.one_of(map(operation.as_strategy, schemathesis.GenerationMode))

        @settings(max_examples=60, **FUZZING)
        @given(cases)
        def call(case):
            response = case.call_and_validate(checks=[not_a_server_error])
            answered.add((case.path, response.status_code))

        call()
    assert len(operations) == 8 and {(TEXT, 200), (TEXT, 400), (CHAT, 400)} <= answered


_WORDS = "type text image_url url role user assistant content function name parameters arguments"
_WORDS += " json regex choice grammar json_schema schema object properties required $ref # auto"
_STRINGS = st.sampled_from([*_WORDS.split(), "", "\ud800", "\0", "<|image|>", "{}", "data:,"])
_SCALARS = _STRINGS | st.sampled_from([None, True, 0, 1, 2, -1, 0.5, 1e-320, 1e308, 2**64, 10**400])
_JSON = st.recursive(
    _SCALARS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(_STRINGS, inner),
    max_leaves=6,
)
_CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
_SCHEMA = {"type": "object", "properties": {"a": {"enum": [1]}}, "required": ["a"]}
_VALID = [
    (TEXT, dict.fromkeys(CompletionBody.model_fields) | {"prompt": [[1, 2], "a"], "echo": True}),
    (CHAT, dict.fromkeys(ChatBody.model_fields) | {"messages": [turn(CIRCLE, "a")]}),
    (CHAT, {"messages": [{"role": "assistant", "tool_calls": [_CALL]}, turn("a")]}),
    (CHAT, {"messages": HELLO, "structured_outputs": {"json": _SCHEMA, "whitespace_pattern": " "}}),
    (
        CHAT,
        {
            "messages": HELLO,
            "tools": [{"type": "function", "function": {"name": "f", "parameters": {}}}],
            "tool_choice": {"type": "function", "function": {"name": "f"}},
        },
    ),
]


def places(value):
    """Every (container, key) in a JSON value."""
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places(value[key])


@settings(max_examples=600, **FUZZING)
@given(st.sampled_from(_VALID), st.data())
def test_no_change_to_a_valid_body_gives_a_server_error(small, valid, data):
    """The spec leaves messages, tools and schemas open, so schemathesis seldom gets inside them."""
    path, body = valid[0], json.loads(json.dumps(valid[1] | {"max_tokens": 3}))
    container, key = data.draw(st.sampled_from(list(places(body))))
    container[key] = data.draw(_JSON)
    response = small.post(path, **body)
    assert response.status_code in (200, 400, 404) and "internal_error" not in response.text
