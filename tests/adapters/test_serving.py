"""A request's `model` chooses its adapter. The reference is Python's `lora_request`."""

import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from samebits import LoRARequest, SamplingParams
from samebits.cli import main
from samebits.server.http_server import HttpServer
from tests.server.running import CHAT, RESPONSES, TEXT, held, refusal, running, wait_for
from tests.support.adapters import ADDED

LOAD, UNLOAD = "/v1/load_lora_adapter", "/v1/unload_lora_adapter"
HELLO = [{"role": "user", "content": "Hello"}]
ASKED = {"temperature": 1, "seed": 3, "max_tokens": 6}


@pytest.fixture(scope="module")
def places(adapter):
    return {"base": None, "org/plain": adapter("plain"), "planner": adapter("added tokens")}


@pytest.fixture(scope="module")
def server(llms, places):
    modules = [f"{name}={place}" for name, place in places.items() if place]
    with running(llms("llama"), served_model_name="base", lora_modules=modules) as started:
        yield started


@pytest.fixture
def allowed(adapter, tmp_path):
    for seed in (0, 1):
        shutil.copytree(adapter("plain", seed), tmp_path / f"allowed/step-{seed}")
    return tmp_path / "allowed"


@pytest.fixture
def loading(llms, allowed):
    flags = {"allow_lora_dir": str(allowed), "max_served_loras": 2, "api_key": "key"}
    with running(llms("llama"), served_model_name="base", **flags) as started:
        started.client.headers["Authorization"] = "Bearer key"
        yield started


def expected(call, prompt, place):
    (result,) = call(
        prompt, SamplingParams(**ASKED), lora_request=place and LoRARequest("a", 1, place)
    )
    return result.fingerprint, result.outputs[0].digest


def bits(answer):
    return answer["system_fingerprint"], answer["choices"][0]["digest"]


def chat(server, model):
    return bits(server.answer(CHAT, model=model, messages=HELLO, **ASKED))


def listed(server):
    return {card["id"]: card for card in server.client.get("/v1/models").json()["data"]}


def test_model_chooses_on_every_route(server, places):
    cards = listed(server)
    assert list(cards) == list(places)
    assert len({card["system_fingerprint"] for card in cards.values()}) == 3
    for name, place in places.items():
        fingerprint, digest = wanted = expected(server.llm.chat, HELLO, place)
        assert chat(server, name) == wanted
        chunks = server.chunks(CHAT, model=name, messages=HELLO, **ASKED)
        assert bits(chunks[-1]) == wanted and {chunk["model"] for chunk in chunks} == {name}
        text = server.answer(TEXT, model=name, prompt="Hello", **ASKED)
        assert bits(text) == expected(server.llm.generate, "Hello", place)
        asked = {"temperature": 1, "seed": 3, "max_output_tokens": 6}
        response = server.answer(RESPONSES, model=name, input="Hello", **asked)
        assert (response["system_fingerprint"], response["digest"]) == (fingerprint, digest)
        assert text["model"] == response["model"] == name
        card = server.client.get(f"/v1/models/{name}").json()
        assert card == cards[name] and card["system_fingerprint"] == fingerprint
        assert (card["parent"], card["root"]) == (("base", place.name) if place else (None, "base"))
    assert chat(server, None) == chat(server, "base")


def test_an_adapter_has_its_own_tokenizer_and_template(server):
    (token,) = server.answer("/tokenize", model="planner", prompt=ADDED[0])["tokens"][-1:]
    assert server.answer("/detokenize", model="planner", tokens=[token])["prompt"] == ADDED[0]
    assert server.answer("/tokenize", model="planner", messages=HELLO)["tokens"][-1] == token
    assert token not in server.answer("/tokenize", prompt=ADDED[0])["tokens"]
    forced = server.answer(
        CHAT, model="planner", messages=HELLO, max_tokens=1, logit_bias={token: 100}
    )
    assert forced["choices"][0]["message"]["content"] == ADDED[0]


@pytest.mark.parametrize("path", [CHAT, TEXT, RESPONSES, "/tokenize", "/detokenize"])
def test_a_misspelt_name_never_gets_the_base(server, places, path):
    for name in ("Planner", "plain", "planner ", str(places["planner"]), ["planner"]):
        error = refusal(server.post(path, model=name), 404)
        assert error["code"] == "model_not_found" and "'planner'" in error["message"]


def test_loading_is_off_by_default(server, places):
    for path in (LOAD, UNLOAD):
        response = server.post(path, lora_name="planner", lora_path=str(places["planner"]))
        assert "--allow-lora-dir" in refusal(response, 403)["message"]
    assert list(listed(server)) == list(places)


def test_loading_replacing_and_unloading(loading, allowed):
    first, second = (expected(loading.llm.chat, HELLO, allowed / f"step-{n}") for n in (0, 1))
    assert first[0] != second[0] and first[1] != second[1]
    card = loading.answer(LOAD, lora_name="policy", lora_path="step-0")
    assert card == listed(loading)["policy"] and chat(loading, "policy") == first

    shutil.copytree(allowed / "step-1", allowed / "step-0", dirs_exist_ok=True)
    again = {"lora_name": "policy", "lora_path": str(allowed / "step-0")}
    assert "load_inplace" in refusal(loading.post(LOAD, **again), 400)["message"]
    assert chat(loading, "policy") == first
    loading.answer(LOAD, lora_name="other", lora_path="step-1")
    third = loading.post(LOAD, lora_name="third", lora_path="step-1")
    assert refusal(third, 400)["code"] == "too_many_adapters"
    loading.answer(LOAD, **again, load_inplace=True)
    assert chat(loading, "policy") == second

    (allowed / "step-0/adapter_model.safetensors").write_bytes(b"half saved")
    error = refusal(loading.post(LOAD, **again | {"lora_path": "step-0"}, load_inplace=True), 400)
    assert error["code"] == "invalid_adapter" and str(allowed) not in error["message"]
    assert chat(loading, "policy") == second

    loading.answer(UNLOAD, lora_name="policy")
    assert list(listed(loading)) == ["base", "other"]
    refusal(loading.post(CHAT, model="policy", messages=HELLO), 404)
    refusal(loading.post(UNLOAD, lora_name="policy"), 404)
    for name in ("base", "", "a\nb", "x" * 300):
        body = {"lora_name": name, "lora_path": "step-1", "load_inplace": True}
        assert refusal(loading.post(LOAD, **body), 400)["param"] == "lora_name"
        assert refusal(loading.post(UNLOAD, lora_name=name), 400)["param"] == "lora_name"
    del loading.client.headers["Authorization"]
    refusal(loading.post(LOAD, lora_name="third", lora_path="step-1"), 401)
    refusal(loading.post(UNLOAD, lora_name="other"), 401)


def test_running_requests_keep_their_adapter(loading, allowed):
    wanted = [expected(loading.llm.chat, HELLO, allowed / f"step-{n}") for n in (0, 1)]
    with ThreadPoolExecutor(2) as pool:
        with held(loading.engine) as gate:
            answers = []
            for step in (0, 1):
                loading.answer(
                    LOAD, lora_name="policy", lora_path=f"step-{step}", load_inplace=True
                )
                answers.append(pool.submit(chat, loading, "policy"))
                wait_for(lambda: len(list(loading.engine.scheduler.sequences)) == len(answers))
                gate.allow(1)
            loading.answer(UNLOAD, lora_name="policy")
            shutil.rmtree(allowed)
            assert not any(answer.done() for answer in answers)
        assert [answer.result() for answer in answers] == wanted


@pytest.mark.skipif(os.name == "nt", reason="links need a privilege")
def test_nothing_is_loaded_from_elsewhere(loading, allowed, tmp_path, monkeypatch):
    outside = shutil.copytree(allowed / "step-0", tmp_path / "allowed-too")
    (allowed / "link").symlink_to(outside)
    (allowed / "loop").symlink_to("loop")
    for name in ("adapter_model.safetensors", "additional_chat_templates/tool_use.jinja"):
        file = shutil.copytree(outside, allowed / name.split("_")[0]) / name
        file.parent.mkdir(exist_ok=True)
        file.unlink(missing_ok=True)
        file.symlink_to(outside / "adapter_model.safetensors")
    os.mkfifo(shutil.copytree(outside, allowed / "pipe") / "chat_template.jinja")
    opened = []
    with monkeypatch.context() as patch:
        patch.setattr(loading.variant, "with_adapter", opened.append)
        paths = [str(outside), "../allowed-too", "step-0/../../allowed-too", "link", "loop", "pipe"]
        for path in [*paths, "adapter", "additional", "owner/model", "~", "a\0", "x" * 5000]:
            error = refusal(loading.post(LOAD, lora_name="a", lora_path=path), 400)
            assert error["code"] == "adapter_not_allowed", path
    assert not opened
    (allowed / "latest").symlink_to("step-1")
    assert loading.answer(LOAD, lora_name="a", lora_path="latest")["root"] == "latest"


def serve(*arguments):
    with pytest.raises(SystemExit) as stop:
        main(["serve", "--device", "cpu", "--port", "0", *map(str, arguments)])
    return stop.value.code


def test_the_flag_takes_vllms_forms(tiny, adapter, monkeypatch):
    found, place = [], str(adapter("plain"))
    monkeypatch.setattr(HttpServer, "serve_until_stopped", lambda s: found.append(s.service.models))
    as_json = json.dumps({"name": "b=c", "path": place, "base_model_name": "any"})
    flags = ["--enable-lora", "--lora-modules", f"a={place}", as_json, tiny("llama")]
    assert serve(*flags, f"--lora_modules=d={place}", f"e={place}", "--max-lora-rank", 64) == 0
    assert [each.name for each in found[0].all()[1:]] == ["a", "b=c", "d", "e"]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--lora-modules", "folder"], "takes NAME=PATH"),
        (["--lora-modules", '{"name": "a"'], "not valid JSON"),
        (["--lora-modules", '{"name": "a", "path": "b", "rank": 1}'], "takes NAME=PATH"),
        (["--lora-modules", "=b"], "printable characters"),
        (["--lora-modules", "a=b", "a=c"], "'a' twice"),
        (["--lora-modules", "a=absent"], "--lora-modules a: absent is neither"),
        (["--lora-modules", "a=b", "--served-model-name", "a"], "the server's own model"),
        (["--allow-lora-dir", ""], "takes a folder"),
    ],
)
def test_an_operators_mistake_is_explained(tiny, capsys, flags, words):
    assert serve(tiny("llama"), *flags) == 2
    assert words in capsys.readouterr().err
