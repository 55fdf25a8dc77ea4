"""Wrong and oversized requests get a 4xx that names the cause."""

import contextlib
import json
import select

import pytest
import schemathesis
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from schemathesis.checks import not_a_server_error

from samebits import InvalidRequestError
from samebits.chat.prompts import images
from samebits.openai_api.bodies import ChatBody, CompletionBody
from samebits.openai_api.responses import ResponsesBody
from samebits.server import delivery, http_server, wire
from tests.server.running import (
    CHAT,
    RESPONSES,
    TEXT,
    held,
    image,
    refusal,
    running,
    turn,
    wait_for,
)
from tests.support.pictures import data_url, encoded, shape

HELLO = [{"role": "user", "content": "Hello"}]
CIRCLE = image(data_url(shape("circle", "red", (8, 8))))
FUZZING = {"deadline": None, "database": None, "derandomize": True}
FUZZING["suppress_health_check"] = list(HealthCheck)


@pytest.fixture(scope="module")
def small(llms):
    """Its context is short, so that a request with no max_tokens ends soon."""
    limits = {"max_body_mb": 0.1, "max_images": 2, "max_choices": 4, "max_queue": 6}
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
        ({"max_completion_tokens": -3}, "max_completion_tokens"),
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
    assert CHAT in refusal(small.client.post("/v1/moderations"), 404)["message"]
    for name in ("..%2Fapp.py", "vendor", "", "%00", "a" * 999):
        refusal(small.client.get(f"/page/{name}"), 404)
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


def test_what_a_string_holds_is_not_a_json_value(server):
    text = '\\",[{\\' * 700_000
    assert server.post(TEXT, prompt="a", max_tokens=1, user=text).status_code == 200


@settings(max_examples=200, **FUZZING)
@given(st.lists(st.text('",[{\\é'), min_size=1), st.booleans())
def test_the_limit_on_json_values_is_exact(monkeypatch, strings, escapes):
    body = bytearray(json.dumps({strings[0]: strings}, ensure_ascii=escapes).encode())
    monkeypatch.setattr(wire, "MAX_VALUES", len(strings) + 1)
    assert wire.parse_body(body) == {strings[0]: strings}
    monkeypatch.setattr(wire, "MAX_VALUES", len(strings))
    with pytest.raises(InvalidRequestError, match="JSON values"):
        wire.parse_body(body)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_body_saved_on_windows_is_read(small, encoding):
    response = small.client.post("/tokenize", content='{"prompt": "é"}'.encode(encoding))
    assert response.json() == small.answer("/tokenize", prompt="é")


def trickle(connection):
    """Sends a byte at a time until the server speaks or hangs up, and gives what it said."""
    with contextlib.suppress(ConnectionError):
        for _ in range(5_000):
            if select.select([connection], [], [], 0.01)[0]:
                return connection.recv(100)
            connection.sendall(b"a")
        pytest.fail("the server is still listening")
    return b""


@pytest.mark.parametrize("start", [1, 90_000])
def test_a_stalled_or_trickling_upload_is_ended(small, monkeypatch, start):
    monkeypatch.setattr(wire, "UPLOAD_SECONDS", 0.2)
    for wait in (trickle, lambda connection: connection.recv(100)):
        head = (f"POST {TEXT} HTTP/1.1", "Content-Length: 99999")
        with small.open_socket(*head, b" " * start) as connection:
            assert wait(connection).startswith(b"HTTP/1.1 408")
    small.wait_until_idle()


def test_unfinished_uploads_keep_nobody_out(small):
    """They are more than the queue has places, and they fill all the room for bodies."""
    with contextlib.ExitStack() as stack:
        for _ in range(20):
            head = (f"POST {TEXT} HTTP/1.1", "Content-Length: 99999")
            stack.enter_context(small.open_socket(*head, b" " * 80_000))
        wait_for(lambda: small.service.bodies.used == 1_600_000)
        assert len(small.answer(TEXT, prompt="a", n=4, max_tokens=2)["choices"]) == 4
        refusal(small.post(TEXT, prompt="a", user="a" * 80_000), 429)
    small.wait_until_idle()


@pytest.mark.parametrize(
    "before",
    [None, "GET /health HTTP/1.1\r\n", "POST /absent HTTP/1.1\r\nContent-Length: 99999\r\n"],
)
def test_endless_headers_and_refused_bodies_are_hung_up_on(small, monkeypatch, before):
    with small.connect() as connection:
        if before:
            connection.sendall(f"{before}Host: localhost\r\n\r\n".encode())
            while not connection.recv(999).endswith(b"}"):
                pass
        monkeypatch.setattr(http_server, "HEADER_SECONDS", 0.2)
        with small.connect() as silent, small.connect() as fresh:
            slow = connection if before else fresh
            slow.sendall(b"GET / HTTP/1.1\r\nName: ")
            assert trickle(slow) == silent.recv(100) == b""


def test_the_deadline_for_headers_does_not_end_a_long_answer(small, monkeypatch):
    monkeypatch.setattr(http_server, "HEADER_SECONDS", 1)
    with contextlib.ExitStack() as stack:
        with held(small.engine):
            asking = stack.enter_context(small.open_request(TEXT, prompt="a", max_tokens=2))
            assert stack.enter_context(small.connect()).recv(100) == b""  # a later deadline
        assert asking.recv(100).startswith(b"HTTP/1.1 200")
    small.wait_until_idle()


def test_a_client_that_never_reads_gives_its_memory_back(server, monkeypatch):
    monkeypatch.setattr(delivery, "UNREAD_SECONDS", 0.2)
    huge = {"text": ["a" * 999] * 50_000}
    monkeypatch.setattr(delivery.Call, "lazy_response", lambda *_, **__: huge)
    with server.open_request(TEXT, prompt="a", max_tokens=1, logprobs=1) as connection:
        assert connection.recv(12) == b"HTTP/1.1 200"
        server.wait_until_idle()


@pytest.mark.parametrize("stream", [False, True])
def test_results_count_at_admission(server, stream):
    body = {"messages": HELLO, "max_tokens": 20, "logprobs": True, "top_logprobs": 20}
    body |= {"stream": stream}
    with held(server.engine), server.open_request(CHAT, **body):
        wait_for(lambda: server.engine.is_busy)
        needed = server.service.memory.used
    server.wait_until_idle()
    assert needed > len(server.post(CHAT, ignore_eos=True, **body).content)
    with running(server.llm, max_memory_mb=needed * 3 // 2 / 1e6) as tight:
        with held(tight.engine), tight.open_request(CHAT, **body):
            wait_for(lambda: tight.engine.is_busy)
            assert refusal(tight.post(CHAT, **body), 429)["code"] == "queue_full"
            message = refusal(tight.post(CHAT, n=4, **body), 413)["message"]
            assert "--max-memory-mb" in message and "max_tokens" in message
        tight.wait_until_idle()
        assert tight.post(CHAT, **body).status_code == 200


def test_a_prompts_scores_count_once_for_each_choice(server):
    body = {"prompt": "the water " * 20, "n": 64, "max_tokens": 1, "prompt_logprobs": 5}
    size = len(server.post(TEXT, **body).content)
    with running(server.llm, max_memory_mb=size / 1e6) as tight:
        refusal(tight.post(TEXT, **body), 413)
        assert tight.post(TEXT, **body | {"n": 1}).status_code == 200


@pytest.mark.parametrize("path", [CHAT, "/tokenize"])
def test_pixels_count_before_they_are_decoded(server, monkeypatch, path):
    photo, larger = (encoded(shape("circle", "red", (side, side))) for side in (300, 400))
    needed = images.decoding_bytes(photo)

    def post(*files):
        parts = [image(data_url(content)) for content in files]
        return tight.post(
            path, messages=[turn(*parts)], **{"max_tokens": 1} if path == CHAT else {}
        )

    with running(server.llm, max_memory_mb=needed / 1e6) as tight:
        assert post(photo, photo).status_code == 200
        tight.wait_until_idle()
        monkeypatch.delattr(images, "_View")  # so that decoding would give another error
        error = refusal(post(larger), 413)
        assert error["param"] == "messages[0].content[0]" and "decoding" in error["message"]
        with tight.service.memory.share() as hold:
            hold(1)
            assert refusal(post(photo), 429)["code"] == "queue_full"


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


def _with_a_valid_prompt(case):
    case.body = case.body | {"prompt": "Hi", "model": None}
    return case


@pytest.mark.slow
def test_schemathesis_finds_no_server_error(small):
    schema = schemathesis.openapi.from_url(f"{small.url}/openapi.json")
    operations = [result.ok() for result in schema.get_all_operations()]
    answered = set()
    for operation in operations:
        cases = st.one_of(map(operation.as_strategy, schemathesis.GenerationMode))
        if operation.path == TEXT:  # few random prompts are valid, and only those reach the engine
            cases = operation.as_strategy().map(_with_a_valid_prompt) | cases

        @settings(max_examples=60, **FUZZING)
        @given(cases)
        def call(case):
            response = case.call_and_validate(checks=[not_a_server_error])
            answered.add((case.path, response.status_code))

        call()
    assert len(operations) == 17 and {(TEXT, 200), (TEXT, 400), (CHAT, 400)} <= answered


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
    (RESPONSES, dict.fromkeys([*ResponsesBody.model_fields, "metadata"]) | {"input": "a"}),
    (
        RESPONSES,
        {
            "input": [
                {"role": "user", "content": [{"type": "input_text", "text": "a"}]},
                {"type": "reasoning", "content": [{"text": "a"}]},
                {"type": "function_call", "call_id": "1", "name": "f", "arguments": "{}"},
                {"type": "function_call_output", "call_id": "1", "output": "a"},
            ],
            "tools": [{"type": "function", "name": "f", "parameters": {}}],
            "tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": []},
            "text": {"format": {"type": "json_schema", "schema": _SCHEMA}},
        },
    ),
]


def places(value):
    """Every (container, key) in a JSON value."""
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places(value[key])


@settings(max_examples=800, **FUZZING)
@given(st.sampled_from(_VALID), st.data())
def test_no_change_to_a_valid_body_gives_a_server_error(small, valid, data):
    """The spec leaves messages, tools and schemas open, so schemathesis seldom gets inside them."""
    path, limit = valid[0], "max_output_tokens" if valid[0] == RESPONSES else "max_tokens"
    body = json.loads(json.dumps(valid[1] | {limit: 3}))
    container, key = data.draw(st.sampled_from(list(places(body))))
    container[key] = data.draw(_JSON)
    response = small.post(path, **body)
    assert response.status_code in (200, 400, 404) and "internal_error" not in response.text


def test_text_counts_against_memory_before_it_is_tokenised(server, monkeypatch):
    text, cut = "a " * 1_900_000, {"truncate_prompt_tokens": 10}
    with running(server.llm, max_memory_mb=100) as tight:
        assert tight.answer(TEXT, prompt=text[:20_000], max_tokens=1, **cut)
        monkeypatch.setattr(tight.variant.tokenizer, "encode", None)
        for path, body in [
            ("/tokenize", {"prompt": text}),
            ("/tokenize", {"messages": [turn(text)]}),
            (TEXT, {"prompt": text} | cut),
            (CHAT, {"messages": [turn(text)]} | cut),
            (RESPONSES, {"input": text} | cut),
        ]:
            assert "--max-memory-mb" in refusal(tight.post(path, **body), 413)["message"]
        with tight.service.memory.share() as hold:  # as other such requests would
            hold(60_000_000)
            refusal(tight.post("/tokenize", prompt=text[:500_000]), 429)
        tight.wait_until_idle()
