"""One server for several models. The reference for bits is each model alone, in Python."""

import contextlib
import random
import shutil
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
from prometheus_client.parser import text_string_to_metric_families

from samebits import LLM, LoRARequest, SamplingParams
from samebits.cli import main
from samebits.device.cpu.backend import CpuBackend
from samebits.runtime.pinned import PinnedModel
from samebits.server.http_server import HttpServer
from samebits.server.places import models_in
from tests.checkpoint.loopback_hub import NAME, serving
from tests.server.running import (
    CHAT,
    PATIENCE,
    RESPONSES,
    TEXT,
    held,
    refusal,
    running_several,
    turn,
    wait_for,
)
from tests.support.adapters import make_adapter
from tests.support.checkpoints import edit_tensors, edited_copy
from tests.support.gguf_files import convert
from tests.support.mmproj_files import convert_both, make_original
from tests.support.ollama_store import LIBRARY, store_model
from tests.support.seams import engine_of, open_source

EMBED = "/v1/embeddings"
ASKED = {"temperature": 1, "seed": 3, "max_tokens": 4}


def weights_of(place):
    return open_source(place).weight_bytes()


def solo(llm, prompt="Hi", lora=None, **asked):
    (result,) = llm.generate(prompt, SamplingParams(**ASKED | asked), lora_request=lora)
    return result.fingerprint, result.outputs[0].digest


def bits(server, model, prompt="Hi", **asked):
    answer = server.answer(TEXT, model=model, prompt=prompt, **ASKED | asked)
    return answer["system_fingerprint"], answer["choices"][0]["digest"]


def cards(server):
    return {card["id"]: card for card in server.client.get("/v1/models").json()["data"]}


def loaded(server):
    return "".join(name for name, card in cards(server).items() if card["loaded"])


def metric(server, name):
    """By model."""
    families = text_string_to_metric_families(server.client.get("/metrics").text)
    samples = [s for family in families for s in family.samples if s.name == f"samebits_{name}"]
    return {sample.labels.get("model"): sample.value for sample in samples}


def variant(server, name):
    return server.service.models.named(name).ready


@pytest.fixture
def abc(tiny, tmp_path):
    return [shutil.copytree(tiny("llama"), tmp_path / "models" / name) for name in "abc"]


def with_room_for(count, places, engine=None, seed=None, **settings):
    size = int((count + 0.9) * weights_of(places[0]))
    return running_several(places, engine, seed, model_memory=str(size), **settings)


@pytest.fixture
def pool():
    with ThreadPoolExecutor(8) as threads:
        yield threads


@contextlib.contextmanager
def in_use(server, name, pool):
    """By a request that cannot end yet. Gives its future."""
    bits(server, name)
    with held(variant(server, name).engine):
        answer = pool.submit(bits, server, name)
        wait_for(lambda: variant(server, name).engine.is_busy)
        yield answer


def wait_until_waiting(server, name, count=1):
    wait_for(lambda: metric(server, "model_waiting_requests")[name] == count)


def test_a_thousand_mixed_requests_with_room_for_two(tiny, llms, tmp_path, monkeypatch):
    quantised = convert(tiny("qwen2")).write(tmp_path / "q.gguf")
    places = [tiny("llama"), quantised, tiny("bert-embed")]
    chat, text, embedder = (place.name for place in places)
    prompts = [f"the water is {'warm ' * count}" for count in (0, 1, 5, 20, 70)]
    cases = []  # a route, a body, and its digest
    with LLM(quantised, device="cpu") as other:
        for seed, prompt in enumerate(prompts):
            asked = ASKED | {"seed": seed, "max_tokens": 1 + seed}
            (answer,) = llms("llama").chat([turn(prompt)], SamplingParams(**asked))
            body = {"model": chat, "messages": [turn(prompt)], **asked}
            cases.append((CHAT, body, answer.outputs[0].digest))
            body = {"model": text, "prompt": prompt, **asked}
            cases.append((TEXT, body, solo(other, prompt, **asked)[1]))
            (vector,) = llms("bert-embed").embed(prompt)
            cases.append((EMBED, {"model": embedder, "input": prompt}, vector.digest))
    budget = sum(map(weights_of, places)) - 1
    assert all(1.25 * (budget - weights_of(place)) < budget for place in places)

    engines, peaks, load = weakref.WeakSet(), [], PinnedModel.load

    def watched_load(*arguments):
        """Engines count for as long as anything keeps them in memory."""
        engines.add((new := load(*arguments)).engine)
        peaks.append(sum(engine.share.taken_bytes for engine in engines))
        return new

    def ask(number):
        chance = random.Random(number)
        path, body, digest = chance.choice(cases)
        if chance.random() < 0.15:
            endless = {} if path == EMBED else {"max_tokens": 100, "stream": True}
            with server.open_request(path, **body | endless) as leaving:
                if chance.random() < 0.5:
                    assert leaving.recv(12) == b"HTTP/1.1 200"
        if path != EMBED and chance.random() < 0.3:
            answer = server.chunks(path, **body)[-1]
        else:
            answer = server.answer(path, **body)
        (item,) = answer["data" if path == EMBED else "choices"]
        assert (answer["model"], item["digest"]) == (body["model"], digest)
        peaks.append(sum(each.taken_bytes for each in server.service.rota.residents))

    monkeypatch.setattr(PinnedModel, "load", watched_load)
    with running_several(places, model_memory=str(budget)) as server:
        with ThreadPoolExecutor(48) as clients:
            list(clients.map(ask, range(1000)))
        wait_for(lambda: not server.places_taken)
        assert not server.service.memory.used and not server.service.bodies.used
        assert 'status="5' not in server.client.get("/metrics").text
        assert sum(metric(server, "model_loads_total").values()) > 10
        assert max(peaks) <= budget and len(engines) <= 2


def test_the_idle_model_that_was_used_longest_ago_leaves(abc, llms):
    with with_room_for(2, abc) as server:
        assert loaded(server) == "" and server.client.get("/health").status_code == 200
        for name, expected in zip("abacbb", ["a", "ab", "ab", "ac", "bc", "bc"], strict=True):
            assert bits(server, name) == solo(llms("llama"))
            assert loaded(server) == expected
        assert metric(server, "model_loads_total") == {"a": 1, "b": 2, "c": 1}
        assert metric(server, "model_loaded") == {"a": 0, "b": 1, "c": 1}
        assert metric(server, "generated_tokens_total") == {"a": 8, "b": 12, "c": 4}
        wait_for(lambda: metric(server, "answer_seconds_count") == {"a": 2, "b": 3, "c": 1})
        assert metric(server, "model_memory_bytes")["a"] == 0


def test_a_model_that_leaves_keeps_nothing_in_memory(abc):
    with with_room_for(1, abc) as server:
        server.answer(CHAT, messages=[turn("Hi")], structured_outputs={"regex": "a+"}, **ASKED)
        refusal(server.post(CHAT, messages=[turn("Hi")], logit_bias={10**6: 1}), 400)
        own = variant(server, "a")
        parts = [weakref.ref(part) for part in (own.engine.model, own.engine, own.tokenizer)]
        del own
        bits(server, "b")
        assert [part() for part in parts] == [None] * 3


def test_a_model_in_use_stays_and_others_pass_it(abc, llms, pool):
    with with_room_for(2, abc) as server:
        with in_use(server, "a", pool) as answer:
            for name in "bcb":
                bits(server, name)
                assert loaded(server) == f"a{name}"
        assert answer.result() == solo(llms("llama"))


def test_a_model_that_is_never_idle_takes_its_turn(abc, llms, pool):
    with with_room_for(1, abc) as server:
        with in_use(server, "a", pool) as first:
            second = pool.submit(bits, server, "b")
            wait_until_waiting(server, "b")
            third = pool.submit(bits, server, "a")  # which would keep it busy
            wait_until_waiting(server, "a")
        assert {each.result() for each in (first, second, third)} == {solo(llms("llama"))}
        assert metric(server, "model_loads_total") == {"a": 2, "b": 1, "c": 0}


def test_a_client_that_leaves_the_line_holds_nobody_up(abc, pool):
    with with_room_for(1, abc) as server:
        with in_use(server, "a", pool):
            with server.open_request(TEXT, model="b", prompt="Hi"):
                wait_until_waiting(server, "b")
                behind = pool.submit(server.answer, "/tokenize", model="a", prompt="Hi")
                wait_until_waiting(server, "a")
            assert behind.result(PATIENCE)["tokens"]
        wait_for(lambda: not server.places_taken)
        assert metric(server, "model_loads_total") == {"a": 1, "b": 0, "c": 0}


def test_a_stop_ends_those_who_wait(abc, pool):
    with with_room_for(1, abc) as server, in_use(server, "a", pool):
        waiting = pool.submit(server.post, TEXT, model="b", prompt="Hi")
        wait_until_waiting(server, "b")
        server.http.should_exit = True
        assert refusal(waiting.result(), 503)["code"] == "closed"


def test_others_are_answered_during_a_load_that_its_client_has_left(abc, llms, monkeypatch):
    begun, may_end, load = threading.Event(), threading.Event(), PinnedModel.load
    with with_room_for(2, abc) as server:
        bits(server, "a")
        monkeypatch.setattr(
            PinnedModel, "load", lambda *a: (begun.set(), may_end.wait(PATIENCE), load(*a))[-1]
        )
        with server.open_request(TEXT, model="b", prompt="Hi"):
            assert begun.wait(PATIENCE)
        assert bits(server, "a") == solo(llms("llama")) and loaded(server) == "a"
        wait_for(lambda: not server.places_taken)
        may_end.set()
        bits(server, "a")
        bits(server, "c")
        assert "c" in loaded(server) and len(loaded(server)) == 2


def test_long_requests_wait_for_the_cache_that_a_neighbour_holds(abc, llms, pool):
    """Each needs the other model to leave, while both are in use."""
    per_token = engine_of(llms("llama")).model.footprint.token_bytes
    prompt = [5] * (weights_of(abc[0]) // per_token)
    expected = solo(llms("llama"), {"prompt_token_ids": prompt})
    with with_room_for(2, abc) as server:
        with in_use(server, "a", pool), in_use(server, "b", pool):
            answers = [pool.submit(bits, server, name, prompt) for name in "ab"]
            wait_for(lambda: sum(metric(server, "model_waiting_requests").values()) == 2)
        assert [answer.result() for answer in answers] == [expected] * 2
        assert len(loaded(server)) == 1


def test_by_default_models_that_fit_together_all_stay(abc, monkeypatch):
    monkeypatch.setattr(CpuBackend, "free_memory", lambda _: int(5.2 * weights_of(abc[0])))
    with running_several(abc) as server:
        for name in "abc":
            bits(server, name)
        assert loaded(server) == "abc"
        (budget,) = metric(server, "memory_budget_bytes").values()
        assert sum(metric(server, "model_memory_bytes").values()) <= budget


@pytest.mark.parametrize("free_at_start", [1.3, 100])
def test_by_default_a_model_may_have_all_that_is_free(abc, llms, monkeypatch, free_at_start):
    """It is over the budget, or other programs have taken memory since the start."""

    def free_memory(_):
        return int(free * size) - sum(each.taken_bytes for each in residents)

    free, size, residents = free_at_start, weights_of(abc[0]), []
    monkeypatch.setattr(CpuBackend, "free_memory", free_memory)
    with running_several(abc) as server:
        free, residents = 1.3, server.service.rota.residents
        for name in "ab":
            assert bits(server, name) == solo(llms("llama")) and loaded(server) == name


def test_a_model_that_cannot_load_harms_no_other(abc, tiny, llms, tmp_path):
    lacking = edited_copy(tiny("llama"), tmp_path / "lacking", config={"num_hidden_layers": 3})
    cut = edited_copy(tiny("llama"), tmp_path / "cut")
    next(cut.glob("*.safetensors")).write_bytes(b"half")
    (tmp_path / "junk.gguf").write_bytes(b"junk")
    causes = {
        "junk.gguf": ("bad_checkpoint", "GGUF"),
        "cut": ("bad_checkpoint", "truncated"),
        tiny("mllama").name: ("out_of_memory", "Raise --model-memory"),
    }
    places = [abc[0], lacking, cut, tmp_path / "junk.gguf", tiny("mllama")]
    with with_room_for(0.4, places) as server:
        assert "lacks the tensor" in refusal(server.post(TEXT, model="lacking"), 400)["message"]
        assert bits(server, "a") == solo(llms("llama"))
        for name, (code, words) in (causes | {"lacking": ("bad_checkpoint", "lacks")}).items():
            error = refusal(server.post(TEXT, model=name, prompt="Hi"), 400)
            assert error["code"] == code and words in error["message"]
            assert f"{name} cannot be loaded" in error["message"] == cards(server)[name]["error"]
            assert tmp_path.parent.name not in error["message"]
        assert loaded(server) == "a" and server.client.get("/health").status_code == 200
        shutil.copytree(tiny("llama"), lacking, dirs_exist_ok=True)
        assert bits(server, "lacking") == solo(llms("llama"))
        assert "error" not in cards(server)["lacking"]


def test_an_engine_that_has_stopped_fails_health_until_it_is_replaced(abc, llms):
    with with_room_for(2, abc) as server:
        bits(server, "b")
        variant(server, "b").close()
        refusal(server.client.get("/health"), 503)
        assert bits(server, "a") == bits(server, "b") == solo(llms("llama"))
        assert server.client.get("/health").status_code == 200


def test_without_a_name_the_first_model_for_the_job_answers(tiny, llms):
    names = ["bert-embed", "mllama", "llama", "bert-score"]
    embedder, seeing, plain, scorer = (tiny(name).name for name in names)
    with running_several(map(tiny, names), {"max_model_len": 1000}) as server:
        before = cards(server)
        assert refusal(server.post(CHAT, model=embedder), 400)["code"] == "unsupported_task"
        assert scorer in refusal(server.post(TEXT, model="other"), 404)["message"]
        assert loaded(server) == ""
        assert server.answer(EMBED, input="Hi")["model"] == embedder
        assert server.answer("/v1/rerank", query="a", documents=["b"])["model"] == scorer
        assert server.answer(RESPONSES, input="Hi", max_output_tokens=1)["model"] == seeing
        typed = str(tiny("llama"))
        assert (
            server.answer(RESPONSES, model=typed, input="a", max_output_tokens=1)["model"] == plain
        )
        after = cards(server)
    own = [llms("bert-embed"), *(llms(n, max_model_len=1000) for n in names[1:3]), llms(names[3])]
    assert [card["system_fingerprint"] for card in after.values()] == [m.fingerprint for m in own]
    unloaded = {"loaded": False, "system_fingerprint": None}
    assert before == {name: card | unloaded for name, card in after.items()}
    assert [card["task"] for card in before.values()] == ["embed", "generate", "generate", "score"]
    assert before[seeing]["input_modalities"] == ["text", "image"]


def test_a_gguf_file_that_is_replaced_is_read_afresh(abc, tiny, tmp_path):
    file = convert(abc[0]).write(tmp_path / "model.gguf")
    with running_several([file, abc[0]]) as server:
        convert(tiny("qwen2")).write(file)
        with LLM(file, device="cpu") as llm:
            assert bits(server, None) == solo(llm)


def test_a_reload_keeps_the_seed_and_tells_of_changed_files(abc, llms):
    with with_room_for(1, abc, seed=5) as server:
        first = bits(server, "a", seed=None)
        bits(server, "b")
        assert bits(server, "a", seed=None) == first == solo(llms("llama", seed=5), seed=None)
        bits(server, "b")
        edit_tensors(abc[0], lambda tensors: [each.mul_(2) for each in tensors.values()])
        assert cards(server)["a"]["system_fingerprint"] is None
        with LLM(abc[0], device="cpu") as changed:
            assert bits(server, "a") == solo(changed) and changed.fingerprint != first[0]
        shutil.rmtree(abc[1])
        assert "no longer has" in refusal(server.post(TEXT, model="b"), 400)["message"]


@pytest.mark.parametrize("as_gguf", [False, True])
def test_nothing_is_asked_of_the_hub_after_the_start(abc, tiny, tmp_path, monkeypatch, as_gguf):
    published = tmp_path / "published"
    if as_gguf:
        convert(abc[0]).write(published / "model-Q8_0.gguf")
    else:
        shutil.copytree(abc[0], published)
    with LLM(published, device="cpu") as llm:
        expected = solo(llm)
    with serving(tmp_path, monkeypatch) as hub:
        hub.full, asked = True, []
        hub.publish(published)
        with running_several([NAME, abc[0]], model_memory=str(10**8)) as server:
            hub.publish(tiny("qwen2"))
            hub.before = asked.append
            for _ in range(2):
                assert bits(server, NAME) == expected
                variant(server, NAME).close()
            refusal(server.post(TEXT, model="owner/other", prompt="Hi"), 404)
    assert not asked


def test_adapters_outlast_their_model_and_their_files(abc, tiny, llms, tmp_path):
    place = make_adapter(tiny("llama"), tmp_path / "allowed/tuned")
    expected = solo(llms("llama"), lora=LoRARequest("tuned", 1, place))
    flags = {"allow_lora_dir": str(place.parent), "no_api_key": True}
    with with_room_for(1, abc, **flags) as server:
        body = {"lora_name": "tuned", "lora_path": "tuned"}
        assert refusal(server.post("/v1/load_lora_adapter", **body), 400)["param"] == "model"
        assert server.answer("/v1/load_lora_adapter", model="b", **body)["parent"] == "b"
        shutil.rmtree(place)
        engine = weakref.ref(variant(server, "b").engine)
        bits(server, "a")
        assert loaded(server) == "a" and engine() is None
        assert bits(server, "tuned") == expected and loaded(server) == "btuned"
        bits(server, "c")
        server.answer("/v1/unload_lora_adapter", lora_name="tuned")
        assert list(cards(server)) == list("abc") and loaded(server) == "c"


def test_an_ollama_name_keeps_its_modelfile_on_every_route(abc, tmp_path, monkeypatch):
    monkeypatch.setenv("OLLAMA_MODELS", str(store := tmp_path / "ollama"))
    file = convert(abc[0]).write(tmp_path / "tiny.gguf")
    store_model(store, f"{LIBRARY}/tiny/1m", model=file, system="Be brief.")
    with LLM("tiny:1m", device="cpu") as llm:
        (expected,) = llm.chat([turn("Hi")], SamplingParams(**ASKED))
    with running_several([abc[0], "tiny:1m"]) as server:
        body = {"model": "tiny:1m", "messages": [turn("Hi")]}
        count = server.answer("/v1/messages/count_tokens", **body)["input_tokens"]
        answer = server.answer("/v1/messages", **body, **ASKED)
    assert count == len(expected.prompt_token_ids)
    assert (answer["model"], answer["digest"]) == ("tiny:1m", expected.outputs[0].digest)


def test_an_ollama_name_may_have_latest_or_not(abc, tmp_path, monkeypatch):
    monkeypatch.setenv("OLLAMA_MODELS", str(store := tmp_path / "ollama"))
    monkeypatch.chdir(abc[0].parent)
    file = convert(abc[0]).write(tmp_path / "tiny.gguf")
    for name in ("library/bare", "library/tagged", "library/a", "me/own"):
        store_model(store, f"registry.ollama.ai/{name}/latest", model=file)
    with running_several(["bare", "tagged:latest", "a", "me/own:latest"]) as server:
        for asked, id_ in {"bare:latest": "bare", "tagged": "tagged:latest"}.items():
            assert server.answer(TEXT, model=asked, prompt="Hi", **ASKED)["model"] == id_
        for other in ("bare:1m", "a:latest", "me/own"):  # `a` is a folder, and `me/own` the hub's
            refusal(server.post(TEXT, model=other, prompt="Hi"), 404)


def test_an_ollama_model_that_is_refused_harms_no_other(abc, tmp_path, monkeypatch):
    monkeypatch.setenv("OLLAMA_MODELS", str(store := tmp_path / "ollama"))
    store_model(store, f"{LIBRARY}/cloud/latest", license="MIT")
    with running_several(["cloud", abc[0]]) as server:
        assert "has no weights on this machine" in cards(server)["cloud"]["error"]
        assert server.answer(TEXT, prompt="Hi", **ASKED)["model"] == "a"


def test_a_fault_shows_no_folder_that_has_a_space_in_its_name(abc, tmp_path):
    own = shutil.copytree(abc[0], tmp_path / "home of secrets" / "own")
    (junk := own.with_name("junk.gguf")).write_bytes(b"junk")
    with running_several([own, junk]) as server:
        next(own.glob("*.safetensors")).write_bytes(b"half")
        for name in ("own", "junk.gguf"):
            assert "secrets" not in refusal(server.post(TEXT, model=name), 400)["message"]


@pytest.mark.parametrize("name", ["eye", f"{NAME}:Q8_0"])
def test_a_reload_keeps_the_projector(abc, tmp_path, monkeypatch, name):
    monkeypatch.setenv("OLLAMA_MODELS", str(store := tmp_path / "ollama"))
    text, tower = convert_both(make_original("idefics3", tmp_path / "original"))
    file = text.write(tmp_path / "eye" / "model-Q8_0.gguf")
    projector = tower.write(file.with_name("mmproj-model-F16.gguf"))
    store_model(store, f"{LIBRARY}/eye/latest", model=file, projector=projector)
    with LLM(file, mmproj=str(projector), device="cpu") as llm:
        expected = solo(llm)
    with serving(tmp_path, monkeypatch) as hub:
        hub.full = True
        hub.publish(file.parent)
        with running_several([name, abc[0]]) as server:
            for _ in range(2):
                assert bits(server, name) == expected
                assert cards(server)[name]["input_modalities"] == ["text", "image"]
                variant(server, name).close()


def test_a_folder_of_models(tmp_path):
    def folder(name, *files):
        for file in files:
            (tmp_path / name / file).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name / file).touch()
        found = models_in(str(tmp_path / name))
        return [each.removeprefix(f"{tmp_path}/").replace("\\", "/") for each in found]

    many = folder(
        "many",
        *("B.gguf", "mmproj-B.gguf", "c-00001-of-00002.gguf", "c-00002-of-00002.gguf", "notes.txt"),
        *("a/config.json", "a/model.safetensors", "a/copy.gguf", "d/x.gguf", "d/mmproj.gguf"),
        *("e/Q4_0.gguf", "e/Q8_0.gguf", "lora/adapter_config.json", ".hidden/config.json"),
    )
    expected = ["a", "B.gguf", "c-00001-of-00002.gguf", "d", "e/Q4_0.gguf", "e/Q8_0.gguf"]
    assert many == [f"many/{name}" for name in expected]
    assert folder("many/e:Q8_0") == ["many/e:Q8_0"] and folder("many/d") == ["many/d"]
    assert folder("trained", "model.safetensors", "step-1/model.safetensors") == ["trained"]
    assert folder("tuned", "adapter_config.json", "merged/config.json") == ["tuned"]
    assert folder("single", "only/config.json") == ["single/only"]
    assert folder("empty", "notes.txt") == ["empty"]


def serve(*arguments):
    with pytest.raises(SystemExit) as stop:
        main(["serve", "--device", "cpu", "--port", "0", *map(str, arguments)])
    return stop.value.code


def test_flags_go_to_the_only_model_that_generates(abc, tiny, tmp_path, monkeypatch):
    def look(server):
        models = server.service.models
        found.append([models.card(each) for each in models.all()])
        assert models.named(None).ready.engine.draft_model

    found, place = [], make_adapter(tiny("llama"), tmp_path / "tuned")
    monkeypatch.setattr(HttpServer, "serve_until_stopped", look)
    flags = ["--chat-template", "{{ messages }}", "--draft-model", abc[1]]
    flags += ["--lora-modules", f"tuned={place}"]
    assert serve(tiny("bert-embed"), abc[0], *flags) == serve(abc[0], *flags) == 0
    several, alone = ([card | {"created": 0, "created_at": 0} for card in each] for each in found)
    assert several[1:] == alone and not several[0]["loaded"]


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("", "name a model"),
        ("models models/a", "would both have the id 'a'"),
        ("models/a absent.gguf", "there is no file absent.gguf"),
        ("models --served-model-name x", "--served-model-name is about one model, but 3"),
        ("models --tokenizer models/a", "--tokenizer is about one model"),
        ("models --revision main", "--revision is about one model"),
        ("models --chat-template {{x}}", "--chat-template is about one model that generates"),
        ("models --lora-modules x=y", "of these 3 do"),
        ("models --draft-model models/a", "--draft-model is about one"),
        ("models --mmproj x.gguf", "--mmproj is about one"),
        ("models --model-memory 8GB", "takes a size such as 8G"),
        ("models --model-memory 8", "none of the models can be served"),
        ("models/a --model-memory 8", "Raise --model-memory"),
    ],
)
def test_an_operators_mistake_is_explained(abc, tmp_path, monkeypatch, capsys, line, words):
    monkeypatch.chdir(tmp_path)
    assert serve(*line.split()) == 2
    assert words in capsys.readouterr().err
