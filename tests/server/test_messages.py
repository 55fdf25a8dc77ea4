"""/v1/messages gives what /v1/chat/completions gives, in the anthropic package's own types."""

import json
from typing import Literal

import anthropic
import pytest
from anthropic.types import ErrorResponse, Message, ModelInfo, RawMessageStreamEvent
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel, TypeAdapter

from samebits.anthropic_api import MessagesBody
from samebits.anthropic_api.translation import Translation
from tests.chat.structured.helpers import make_it_say, tool
from tests.server.running import CHAT, MESSAGES, image, refusal, running, strict_json, turn
from tests.server.test_refusals import places
from tests.server.test_responses import CIRCLE, COLOUR, HELLO, TOOLS, said
from tests.support.pictures import user

COUNT = f"{MESSAGES}/count_tokens"
EVENT = TypeAdapter(RawMessageStreamEvent)
CACHED = {"cache_control": {"type": "ephemeral"}}
SOURCE = {"type": "base64", "media_type": "image/png", "data": CIRCLE.partition(",")[2]}
PICTURE = {"type": "image", "source": SOURCE}
OWN_TOOLS = [
    {"input_schema": COLOUR, "description": "Uses a colour.", "name": name}
    for name in ("paint", "mix")
]
DEFERRED = [OWN_TOOLS[0], OWN_TOOLS[1] | {"defer_loading": True}]
USE = {"type": "tool_use", "id": "1", "name": "paint", "input": {"colour": "red"}}
CALL = {"name": "paint", "arguments": '{"colour": "red"}'}
CALLED = {"role": "assistant", "tool_calls": [{"id": "1", "type": "function", "function": CALL}]}
THOUGHT = {"type": "thinking", "thinking": "", "signature": "samebits:YQ=="}
STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}


def text(words, **others):
    return {"type": "text", "text": words, **others}


def linked(url):
    return {"type": "image", "source": {"type": "url", "url": url}}


def system(content, **others):
    return {"role": "system", "content": content, **others}


def assistant(content):
    return {"role": "assistant", "content": content}


def after_use(*more, **result):
    block = {"type": "tool_result", "tool_use_id": "1", **result}
    return [*HELLO, assistant([USE]), *said(block, *more)]


def after_call(content, *more):
    return [*HELLO, CALLED, {"role": "tool", "tool_call_id": "1", "content": content}, *more]


def change(kind, name):
    return {"type": kind, "tool": {"type": "tool_reference", "name": name}}


def events(server, **body):
    response = server.post(MESSAGES, stream=True, **body)
    assert response.status_code == 200, response.text
    *frames, rest = response.text.split("\n\n")
    found = [strict_json(frame.partition("\ndata: ")[2]) for frame in frames]
    assert [frame.partition("\n")[0] for frame in frames] == [f"event: {e['type']}" for e in found]
    assert not rest
    return found


def respond(server, **body):
    """The plain answer, once a stream has been seen to build up the same one."""
    plain = server.answer(MESSAGES, **body)
    Message.model_validate(plain, strict=True)
    start, *steps, end, stop = found = events(server, **body)
    assert all(EVENT.validate_python(e, strict=True).type == e["type"] for e in found)
    assert (start["type"], stop["type"]) == ("message_start", "message_stop")
    assert end["delta"].items() <= plain.items() and end["digest"] == plain["digest"]
    assert end["timing"].keys() == plain["timing"].keys()
    assert end.get("warnings") == plain.get("warnings")
    assert prompt_tokens(start["message"]) == prompt_tokens(end) == prompt_tokens(plain)
    blocks = []
    for step in steps:
        if step["type"] == "content_block_start":
            blocks.append(block := step["content_block"])
        assert step["index"] == len(blocks) - 1
        if step["type"] == "content_block_stop":
            if "partial_json" in block:
                block["input"] = json.loads(block.pop("partial_json"))
            block = None
        for key in step.get("delta", {}).keys() - {"type"}:
            block[key] = block.get(key, "") + step["delta"][key]
    assert blocks == plain["content"] and block is None
    return plain


def prompt_tokens(message):
    return message["usage"]["input_tokens"] + message["usage"]["cache_read_input_tokens"]


def assert_same(message, chat):
    (choice,), blocks = chat["choices"], message["content"]
    assert message["digest"] == choice["digest"]
    assert "".join(b.get("text", "") for b in blocks) == (choice["message"]["content"] or "")
    assert [(b["id"], b["name"], b["input"]) for b in blocks if b["type"] == "tool_use"] == [
        (call["id"], call["function"]["name"], json.loads(call["function"]["arguments"]))
        for call in choice["message"].get("tool_calls", [])
    ]
    assert all(message[name] == chat[name] for name in ("seed", "date", "system_fingerprint"))
    assert prompt_tokens(message) == chat["usage"]["prompt_tokens"]
    assert message["usage"]["output_tokens"] == chat["usage"]["completion_tokens"]
    reason = "stop_sequence" if choice["stop_reason"] else STOP_REASONS[choice["finish_reason"]]
    assert (message["stop_reason"], message["stop_sequence"]) == (reason, choice["stop_reason"])


def their_refusal(response, status, kind):
    assert response.json()["type"] == "error"
    error = refusal(response, status)
    assert error["type"] == kind
    return error


SAME_REQUESTS = {
    "text": ({}, {}),
    "system": ({"system": "Be brief."}, {"messages": [system("Be brief."), *HELLO]}),
    "what Claude Code adds": (
        {
            "system": [text("x-anthropic-billing-header: cch=1;"), text("Be brief.", **CACHED)],
            "messages": [*said(text("Hello", **CACHED)), system([text("It is late.")])],
            "metadata": {"user_id": "a"},
            "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
            **CACHED,
        },
        {"messages": [system("Be brief."), *HELLO, system("It is late.")]},
    ),
    "a billing line in a string": (
        {"system": "x-anthropic-billing-header: cch=2;\nBe brief."},
        {"messages": [system("Be brief."), *HELLO]},
    ),
    "system messages for one turn": (
        {"messages": [m for n in "ab" for m in (*HELLO, system(n, clear_at="next_user_message"))]},
        {"messages": [*HELLO, *HELLO, system("b")]},
    ),
    "images": (
        {"messages": said(PICTURE, linked(CIRCLE), text("?"))},
        {"messages": [turn(image(CIRCLE), image(CIRCLE), "?")]},
    ),
    "prefill": (
        {"messages": [*HELLO, assistant("Well,")]},
        {"messages": [*HELLO, assistant("Well,")], "continue_final_message": True},
    ),
    "empty prefill": ({"messages": [*HELLO, assistant("")]}, {}),
    "sampling": ({"top_k": 9, "top_p": 0.9}, {"top_k": 9, "top_p": 0.9}),
    "no tokens": ({"max_tokens": 0}, {"max_tokens": 0}),
    "schema": (
        {"output_config": {"format": {"type": "json_schema", "schema": COLOUR}}, "max_tokens": 60},
        {"structured_outputs": {"json": COLOUR}, "max_tokens": 60},
    ),
    "schema, as it was once sent": (
        {"output_format": {"type": "json_schema", "schema": COLOUR}},
        {"structured_outputs": {"json": COLOUR}},
    ),
    "one tool": (
        {"tools": DEFERRED, "tool_choice": {"type": "tool", "name": "mix"}, "max_tokens": 80},
        {"tools": TOOLS, "tool_choice": tool("mix"), "max_tokens": 80},
    ),
    "any tool": (
        {"tools": OWN_TOOLS, "tool_choice": {"type": "any"}},
        {"tools": TOOLS, "tool_choice": "required"},
    ),
    "no tool": ({"tools": OWN_TOOLS, "tool_choice": {"type": "none"}}, {}),
    "a tool's other keys": (
        {"tools": [{"name": "f", "input_schema": {}, "strict": True, "input_examples": [{}]}]},
        {
            "tools": [
                {
                    "type": "function",
                    "function": {
                        "name": "f",
                        "description": "Examples of input: [{}]",
                        "parameters": {},
                        "strict": True,
                    },
                }
            ]
        },
    ),
    "a result with an image, and words after it": (
        {"messages": after_use(text("And?"), content=[PICTURE, text("done")])},
        {"messages": after_call([image(CIRCLE), "done"], user("And?"))},
    ),
    "an empty result": ({"messages": after_use()}, {"messages": after_call("")}),
    "a failed call": (
        {"messages": after_use(content="no paint", is_error=True)},
        {"messages": after_call("Error: no paint")},
    ),
    "a deferred tool": ({"tools": DEFERRED}, {"tools": TOOLS[:1]}),
    "one that a result loads": (
        {
            "tools": DEFERRED,
            "messages": after_use(content=[{"type": "tool_reference", "tool_name": "mix"}]),
        },
        {"tools": TOOLS, "messages": after_call("The tool mix can now be called.")},
    ),
    "tools that come and go": (
        {
            "tools": DEFERRED,
            "messages": [
                *HELLO,
                system([change("tool_addition", "mix")]),
                system([change("tool_removal", "paint")]),
            ],
        },
        {
            "tools": TOOLS[1:],
            "messages": [
                *HELLO,
                system("The tool mix can now be called."),
                system("The tool paint can no longer be called."),
            ],
        },
    ),
}


@pytest.mark.parametrize("name", SAME_REQUESTS)
def test_a_request_gives_the_same_digest_and_count_by_either_route(server, name):
    shared = {"messages": HELLO, "seed": 5, "temperature": 1.1, "max_tokens": 4}
    asked, as_chat = (shared | each for each in SAME_REQUESTS[name])
    message = respond(server, **asked)
    assert_same(message, server.answer(CHAT, **as_chat))
    assert server.answer(COUNT, **asked) == {"input_tokens": prompt_tokens(message)}


def test_a_stop_sequence_is_named(server, script):
    script("One, two, three.")
    message = respond(server, messages=HELLO, stop_sequences=["four", " two"], seed=1)
    assert message["content"] == [text("One,")] and message["stop_sequence"] == " two"
    assert_same(message, server.answer(CHAT, messages=HELLO, stop=["four", " two"], seed=1))


def test_calls_follow_the_text(server, script):
    calls = [json.dumps({"name": name, "parameters": USE["input"]}) for name in ("paint", "mix")]
    script("Let me see. " + "".join(calls))
    message = respond(server, messages=HELLO, tools=OWN_TOOLS, seed=1)
    assert_same(message, server.answer(CHAT, messages=HELLO, tools=TOOLS, seed=1))
    assert [block["type"] for block in message["content"]] == ["text", "tool_use", "tool_use"]


@pytest.mark.parametrize("is_single", [False, True])
def test_parallel_calls_can_be_switched_off(is_single):
    choice = {"type": "any", "disable_parallel_tool_use": is_single}
    body = MessagesBody.read({"messages": HELLO, "tools": OWN_TOOLS, "tool_choice": choice})
    assert Translation(body).chat["parallel_tool_calls"] is not is_single


@pytest.mark.parametrize("display", ["summarized", "omitted"])
def test_thinking_is_a_block_that_can_be_sent_back(thinking_server, monkeypatch, display):
    server, as_chat = thinking_server, {"seed": 1, "enable_thinking": True}
    body = {"seed": 1, "thinking": {"type": "adaptive", "display": display}}
    make_it_say(monkeypatch, server.llm, "<think>\nOne, twö.\n</think>\n\nThree.", always=True)
    message = respond(server, messages=HELLO, **body)
    chat = server.answer(CHAT, messages=HELLO, **as_chat)
    assert_same(message, chat)
    thought, answer = message["content"]
    assert thought["thinking"] == ("" if display == "omitted" else "One, twö.")
    assert thought["signature"] and answer == text("Three.")
    counted = chat["usage"]["completion_tokens_details"]["reasoning_tokens"]
    assert message["usage"]["output_tokens_details"] == {"thinking_tokens": counted}

    unread = assistant([{"type": "redacted_thinking", "data": "abc"}, thought, answer])
    later = respond(server, messages=[*HELLO, unread, *HELLO], **body)
    turns = [*HELLO, chat["choices"][0]["message"], *HELLO]
    assert_same(later, server.answer(CHAT, messages=turns, **as_chat))
    assert "left out" in later["warnings"][0] and "warnings" not in message
    (cut,) = respond(server, messages=HELLO, max_tokens=4, **body)["content"]
    assert cut["type"] == "thinking"


def test_thinking_is_switched_and_has_a_budget(thinking_server):
    opened = [*HELLO, assistant("<think>\n")]
    pairs = [
        (
            {"thinking": {"type": "disabled"}, "output_config": {"effort": "high"}},
            {"enable_thinking": False},
        ),
        ({"output_config": {"effort": "high"}}, {"reasoning_effort": "high"}),
        ({"messages": opened}, {"messages": opened, "continue_final_message": True}),
        (
            {"messages": opened, "thinking": {"type": "enabled", "budget_tokens": 2}},
            {"messages": opened, "continue_final_message": True, "thinking_token_budget": 2},
        ),
    ]
    shared, digests = {"messages": HELLO, "seed": 1, "max_tokens": 8}, set()
    for asked, as_chat in pairs:
        message = respond(thinking_server, **shared | asked)
        assert_same(message, thinking_server.answer(CHAT, **shared | as_chat))
        digests.add(message["digest"])
    assert len(digests) == len(pairs)


def test_a_full_context_is_told_from_max_tokens_and_counting_goes_beyond_it(llms):
    with running(llms("llama", max_model_len=128), chat_template="{{ messages[0].content }}") as s:
        body = {"messages": HELLO, "ignore_eos": True, "seed": 1}
        full = respond(s, max_tokens=32_000, **body)
        assert full["stop_reason"] == "model_context_window_exceeded"
        exact = respond(s, max_tokens=full["usage"]["output_tokens"], **body)
        assert exact["stop_reason"] == "max_tokens"
        long = [user("the water is cold " * 200)]
        assert s.answer(COUNT, messages=long)["input_tokens"] > 128
        error = their_refusal(s.post(MESSAGES, messages=long), 400, "invalid_request_error")
        assert error["message"].startswith("prompt is too long")


def test_a_cache_is_shared_by_key_and_user_whichever_header_has_the_key(server):
    def cached(number, headers, **fields):
        billing = text(f"x-anthropic-billing-header: cch={number};")
        body = {"system": [billing, text("the water is cold " * 12)], "messages": HELLO, **fields}
        response = server.client.post(MESSAGES, json=body | {"max_tokens": 1}, headers=headers)
        return response.json()["usage"]["cache_read_input_tokens"]

    assert not cached(1, {"x-api-key": "a"}) and not cached(2, {"x-api-key": "b"})
    assert cached(3, {"x-api-key": "a"}) == cached(4, {"Authorization": "Bearer a"}) > 0
    users = [cached(5, {"x-api-key": "a"}, metadata={"user_id": name}) for name in "aba"]
    assert users[:2] == [0, 0] and users[2]


@pytest.mark.parametrize(
    ("body", "param", "words"),
    [
        ({"messages": None}, "messages", "is required"),
        ({"messages": []}, "messages", "must be a list"),
        ({"messages": ["Hi"]}, "messages[0]", "role and content"),
        ({"messages": [{"role": "tool", "content": "Hi"}]}, "messages[0].role", "'tool'"),
        ({"messages": [{"role": "user"}]}, "messages[0].content", "list of blocks"),
        ({"messages": [user("\ud800")]}, "messages[0].content", "Unicode"),
        ({"messages": [CALLED]}, "messages[0].tool_calls", "no setting 'tool_calls'"),
        ({"messages": said({"type": "document"})}, "messages[0].content[0]", "'document'"),
        ({"messages": said(USE)}, "messages[0].content[0]", "'tool_use'"),
        ({"messages": said(text("a", colour=1))}, "messages[0].content[0].colour", "'colour'"),
        (
            {"messages": said(PICTURE | {"source": {"type": "file", "file_id": "f"}})},
            "messages[0].content[0]",
            '"base64"',
        ),
        ({"messages": after_use(linked("a.png"))}, "messages[2].content[1]", "--allow-image"),
        (
            {"messages": after_use(content=[PICTURE | {"source": SOURCE | {"data": "AAAA"}}])},
            "messages[2].content[0].content[0]",
            "image",
        ),
        ({"messages": after_use(is_error="no")}, "messages[2].content[0].is_error", "true or"),
        ({"messages": after_use(tool_use_id=None)}, "messages[2].content[0]", "tool_use_id"),
        ({"messages": [*HELLO, assistant([USE])]}, "messages[1]", "tool_result must follow"),
        ({"messages": [assistant([USE | {"input": "{}"}])]}, "messages[0].content[0]", "object"),
        (
            {"messages": [assistant([THOUGHT | {"signature": "samebits:?"}])]},
            "messages[0].content[0].signature",
            "damaged",
        ),
        (
            {"messages": [system([change("tool_addition", "f")])]},
            "messages[0].content[0].tool",
            "not among the tools",
        ),
        ({"system": [PICTURE]}, "system[0]", "'image'"),
        ({"tools": [{"type": "web_search_20250305"}]}, "tools[0]", "'web_search_20250305'"),
        ({"tools": [{"name": "f"}]}, "tools[0]", "input_schema"),
        ({"tools": OWN_TOOLS[:1] * 2}, "tools[1].name", "repeats"),
        ({"tools": [DEFERRED[1], {"name": "a b", "input_schema": {}}]}, "tools[1].name", "ASCII"),
        ({"tools": [{"name": "f", "input_schema": 3}]}, "tools[0].input_schema", "JSON Schema"),
        ({"tool_choice": {"type": "any"}}, "tool_choice", "no tools"),
        ({"tool_choice": {"type": "tool"}}, "tool_choice.name", "must be set"),
        ({"tool_choice": {"type": "tool", "name": "f"}}, "tool_choice", "not among the tools"),
        ({"thinking": {"type": "between_tools"}}, "thinking.type", "between_tools"),
        ({"thinking": {"type": "enabled", "budget_tokens": -5}}, "thinking.budget_tokens", "-5"),
        ({"output_config": {"task_budget": {}}}, "output_config.task_budget", "not a known"),
        (
            {"output_config": {"format": {"type": "json_schema", "schema": {"type": "colour"}}}},
            "output_config.format.schema",
            "colour",
        ),
        ({"stop_sequences": ["a"] * 65}, "stop_sequences", "up to 64"),
        ({"stop": ["a"]}, "stop", "use stop_sequences"),
        ({"n": 2}, "n", CHAT),
        ({"container": "c"}, "container", "no setting"),
        ({"mcp_servers": [{"name": "a"}]}, "mcp_servers", "cannot honour"),
        ({"context_management": {"edits": [{"type": "compact"}]}}, "context_management", "cannot"),
    ],
)
def test_an_error_names_the_field_as_the_client_wrote_it(server, body, param, words):
    response = server.post(MESSAGES, **{"messages": HELLO, "system": "Hi", "stream": True} | body)
    error = their_refusal(response, 400, "invalid_request_error")
    ErrorResponse.model_validate(response.json())
    assert error["param"] == param and words in error["message"]


def test_every_layer_refuses_in_anthropics_shape(server):
    with running(server.llm, api_key="key") as locked:
        client = locked.client
        their_refusal(locked.post(COUNT, messages=HELLO), 401, "authentication_error")
        versioned = client.get("/v1/models", headers={"anthropic-version": "2023-06-01"})
        their_refusal(versioned, 401, "authentication_error")
        assert "type" not in client.get("/v1/models").json()
        client.headers["x-api-key"] = "key"
        foreign = client.post(MESSAGES, headers={"Origin": "http://other.test"})
        their_refusal(foreign, 403, "permission_error")
        their_refusal(locked.post(MESSAGES, messages=HELLO, model="other"), 404, "not_found_error")
        their_refusal(client.post(f"{MESSAGES}/batches"), 404, "not_found_error")
        their_refusal(client.get(MESSAGES), 405, "invalid_request_error")
        their_refusal(client.post(MESSAGES, content="{"), 400, "invalid_request_error")
        long = locked.post(COUNT, messages=[user("a" * 4_000_001)])
        their_refusal(long, 413, "request_too_large")


_ODD = [None, True, -1, 1e308, "", "\ud800", "text", "tool_use", [], [[]], [{}], {}, {"type": []}]
_VALID = [asked for asked, _ in SAME_REQUESTS.values() if asked] + [
    {"messages": [*HELLO, assistant([THOUGHT, text("a")])], "thinking": {"type": "adaptive"}}
]


@pytest.mark.slow
@settings(max_examples=300, derandomize=True, database=None, deadline=None)
@given(st.sampled_from(_VALID), st.sampled_from([MESSAGES, COUNT]), st.data())
def test_no_change_to_a_valid_body_gives_a_server_error(server, valid, path, data):
    body = json.loads(json.dumps(valid))
    container, key = data.draw(st.sampled_from(list(places(body))))
    container[key] = data.draw(st.sampled_from(_ODD))
    response = server.post(path, **{"messages": HELLO} | body | {"max_tokens": 1})
    assert response.status_code in (200, 400), response.text


@pytest.fixture
def client(server):
    with anthropic.Anthropic(base_url=server.url, api_key="unused", max_retries=0) as opened:
        yield opened


@pytest.mark.parametrize("streams", [False, True])
def test_the_anthropic_package_runs_a_tool_and_sends_back_its_result(
    server, client, script, streams
):
    @anthropic.beta_tool
    def look(box: int) -> str:
        """Look into a box."""
        return f"box {box} holds a red circle"

    prompts = script('{"name": "look", "parameters": {"box": 7}}', "A red circle.")
    asked = {"model": server.model, "max_tokens": 100, "messages": HELLO, "betas": ["any-beta"]}
    answer = client.beta.messages.tool_runner(tools=[look], stream=streams, **asked).until_done()
    assert (answer.content[0].text, answer.stop_reason) == ("A red circle.", "end_turn")
    assert len(prompts) == 2 and "box 7 holds a red circle" in prompts[1]


def test_it_lists_models_counts_parses_and_takes_its_own_answers_back(server, client):
    class Roof(BaseModel):
        colour: Literal["red", "blue"]

    (model,) = client.models.list()
    assert ModelInfo.model_validate(model.to_dict()) == client.models.retrieve(server.model)
    asked = {"model": model.id, "messages": HELLO}
    answer = client.messages.parse(
        output_format=Roof, max_tokens=60, extra_body={"seed": 1}, **asked
    )
    assert isinstance(answer.parsed_output, Roof) and (len(answer.digest), answer.seed) == (64, 1)
    count = client.messages.count_tokens(**asked).input_tokens
    assert count == answer.usage.input_tokens + answer.usage.cache_read_input_tokens
    turns = [*HELLO, assistant(answer.content), *HELLO]
    assert client.messages.count_tokens(model=model.id, messages=turns).input_tokens > count


def test_it_raises_on_a_failure_in_mid_stream(server, client, monkeypatch):
    make_it_say(monkeypatch, server.llm, "0.99999999999999999")  # as a float it is 1
    form = {"type": "json_schema", "schema": {"type": "number", "exclusiveMaximum": 1}}
    body = {"model": server.model, "messages": HELLO, "output_config": {"format": form}}
    plain = server.post(MESSAGES, **body)
    assert their_refusal(plain, 422, "invalid_request_error")["code"] == "invalid_answer"
    stream = client.messages.create(stream=True, max_tokens=60, **body)
    with pytest.raises(anthropic.APIStatusError) as raised:
        list(stream)
    assert raised.value.body == plain.json()
