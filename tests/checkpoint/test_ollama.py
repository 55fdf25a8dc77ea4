"""Models in Ollama's store. The reference is the same GGUF file, told the same in each request."""

import json
import re

import pytest

from samebits import LLM, CheckpointError, InvalidRequestError, SamplingParams
from samebits.checkpoint.ollama import store as ollama
from tests.checkpoint.loopback_hub import serving
from tests.support.gguf_files import GgufModel, convert
from tests.support.mmproj_files import convert_both, make_original
from tests.support.ollama_store import LIBRARY, store_model
from tests.support.pictures import noise, user
from tests.support.seams import open_source

SHORT = SamplingParams(max_tokens=6, temperature=0)
GO = "{{ range .Messages }}{{ .Content }}{{ end }}"
TEMPLATE = "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}"


@pytest.fixture(scope="module")
def converted(tiny):
    return convert(tiny("llama"))


@pytest.fixture(scope="module")
def file(converted, tmp_path_factory):
    return converted.write(tmp_path_factory.mktemp("gguf") / "tiny.gguf")


@pytest.fixture(scope="module")
def plain(file):
    with LLM(file, device="cpu") as llm:
        yield llm


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "ollama"))
    return tmp_path / "ollama"


@pytest.fixture
def put(store, file):
    def write(place=f"{LIBRARY}/tiny/1m", **layers):
        return store_model(store, place, **{"model": file} | layers)

    return write


def answer(llm, messages, params=SHORT):
    return llm.chat(messages, params)[0].outputs[0]


def refused(name, message, **options):
    with pytest.raises(CheckpointError, match=message):
        open_source(name, **options)


def test_a_stored_model_is_its_file(put, plain):
    put(template=GO, license="MIT", params={"num_ctx": 8, "mirostat": 0, "seed": -1})
    with LLM("tiny:1m", device="cpu") as llm:
        assert llm.fingerprint == plain.fingerprint
        assert answer(llm, [user("Hi")]).digest == answer(plain, [user("Hi")]).digest


@pytest.mark.parametrize(
    ("place", "names"),
    [
        (f"{LIBRARY}/tiny/latest", ["tiny:latest", "tiny", "TINY", f"{LIBRARY}/tiny"]),
        ("registry.ollama.ai/Me/Tiny/v1.2", ["Me/Tiny:v1.2", "me/tiny:V1.2"]),
        ("hf.co/owner/Tiny-GGUF/Q4_K_M", ["hf.co/owner/Tiny-GGUF:Q4_K_M"]),
        ("hf.co/owner/Tiny-GGUF/latest", ["hf.co/owner/Tiny-GGUF:latest", "hf.co/owner/Tiny-GGUF"]),
    ],
)
def test_names(put, store, place, names):
    put(place)
    assert [each.name for each in ollama.manifests()] == names[:1]
    for name in names:
        assert open_source(name).folder == store / "blobs"


def test_the_usual_stores(file, tmp_path, monkeypatch):
    monkeypatch.delenv("OLLAMA_MODELS")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(ollama, "_USUAL_STORES", (ollama._USUAL_STORES[0], str(tmp_path / "usr")))
    for store, names in {".ollama/models": ["both"], "usr": ["both", "system"]}.items():
        for name in names:
            store_model(tmp_path / store, f"{LIBRARY}/{name}/latest", model=file)
    assert open_source("both").folder == tmp_path / ".ollama/models/blobs"
    assert open_source("system").folder == tmp_path / "usr/blobs"


def test_a_folder_of_that_name_wins(put, store, converted, tmp_path, monkeypatch):
    put(), put(f"{LIBRARY}/tiny/latest")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "tiny").mkdir()
    refused("tiny", "has no config.json")
    assert open_source("tiny:1m").folder == store / "blobs"
    converted.write(tmp_path / "tiny" / "own-1m.gguf")
    assert open_source("tiny:1m").filename == open_source("tiny").filename == "own-1m.gguf"


def test_a_hub_name_with_no_tag_stays_the_hubs(put, tiny, tmp_path, monkeypatch):
    put("registry.ollama.ai/owner/model/latest"), put("registry.ollama.ai/owner/own/latest")
    with serving(tmp_path, monkeypatch) as hub:
        hub.publish(tiny("llama"))
        assert not open_source("owner/model").is_gguf
        assert open_source("owner/model:latest").is_gguf
        refused("owner/own", "Ollama has stored owner/own:latest")


def test_a_name_that_is_not_stored_gets_advice(put):
    put()
    refused("other:1m", "not in Ollama's store, and only `ollama pull`")
    refused("tiny:2m", "Ollama has stored tiny:1m")
    refused("tiny", "samebits list.*Ollama has stored tiny:1m")
    refused("tiny:1m", "revision applies to hub models", revision="main")


@pytest.mark.parametrize(
    ("params", "meant"),
    [
        ({"temperature": 3}, {"temperature": 3, "top_k": 40, "top_p": 0.9}),
        (
            {"top_k": 5, "min_p": 0.01},
            {"temperature": 0.8, "top_k": 5, "top_p": 0.9, "min_p": 0.01},
        ),
        ({"repeat_penalty": 9}, {"repetition_penalty": 9, "repeat_last_n": 64}),
        ({"presence_penalty": -2, "repeat_last_n": 1}, None),
    ],
)
def test_params_are_the_defaults_of_requests(put, plain, params, meant):
    put(params=params | {"num_predict": 90})
    own = SamplingParams(seed=1, ignore_eos=True, max_tokens=5, temperature=0, repeat_last_n=0)
    with LLM("tiny:1m", device="cpu") as llm:
        got = answer(llm, [user("Hi")], SamplingParams(seed=1, ignore_eos=True))
        assert answer(llm, [user("Hi")], own).digest == answer(plain, [user("Hi")], own).digest
    told = SamplingParams(seed=1, ignore_eos=True, max_tokens=90, **(meant or params))
    untold = SamplingParams(seed=1, ignore_eos=True, max_tokens=90)
    assert got.digest == answer(plain, [user("Hi")], told).digest
    assert got.digest != answer(plain, [user("Hi")], untold).digest


def test_stop_strings_end_an_answer(put, plain):
    text = answer(plain, [user("Hi")]).text
    put(params={"stop": [stop := text[len(text) // 2 :]], "num_predict": -1})
    with LLM("tiny:1m", device="cpu") as llm:
        assert answer(llm, [user("Hi")]).text == text.partition(stop)[0] != text


def test_params_that_are_not_applied_are_named(put):
    put(params={"seed": 7, "mirostat": 2, "mirostat_tau": 5, "new": 1, "num_gpu": 0})
    with pytest.warns(UserWarning, match="sets 'seed', 'mirostat', 'new', which"):
        LLM("tiny:1m", device="cpu").close()


def test_the_system_text_and_messages_open_each_chat(put, plain):
    turns = [{"role": "user", "content": "Who?"}, {"role": "assistant", "content": "Me."}]
    put(system="Be {{ brief }}.<|eot_id|>", messages=turns)
    stored, own = (
        {"role": "system", "content": t} for t in ("Be {{ brief }}.<|eot_id|>", "Rhyme.")
    )
    with LLM("tiny:1m", device="cpu") as llm:
        for sent, meant in [([], stored), ([own], own)]:
            expected = answer(plain, [meant, *turns, user("Hi")]).digest
            assert answer(llm, [*sent, user("Hi")]).digest == expected
        tools = [{"type": "function", "function": {"name": "f"}}]
        assert "Be {{ brief }}." in llm.render_chat(
            [user("Hi")], tools=tools, chat_template=TEMPLATE
        )
        with pytest.raises(InvalidRequestError, match=re.escape("messages[1].role")):
            llm.chat([user("Hi"), {"role": "nobody", "content": ""}])
        ours, theirs = llm.fingerprint.parts, plain.fingerprint.parts
    assert [part for part in ours if ours[part] != theirs[part]] == ["chat_template"]


def test_a_go_template_alone_is_refused_with_the_ways_out(put, converted, tiny, plain, tmp_path):
    keys = converted.keys | {"tokenizer.chat_template": None}
    bare = GgufModel(keys, converted.tensors).write(tmp_path / "bare.gguf")
    put(model=bare, template=GO)
    with LLM("tiny:1m", device="cpu") as llm:
        with pytest.raises(InvalidRequestError, match=r"only a template in Go.*--tokenizer"):
            llm.chat([user("Hi")])
        assert llm.render_chat([user("Hi")], chat_template=TEMPLATE) == "<user>Hi"
    with LLM("tiny:1m", device="cpu", tokenizer=str(tiny("llama"))) as llm:
        assert llm.render_chat([user("Hi")]) == plain.render_chat([user("Hi")])
    put(model=bare, template="{{ .Prompt }}")
    assert open_source("tiny:1m").read_text("chat_template.jinja") is None


def test_its_projector_is_used_or_said_not_to_be(put, file, tmp_path):
    text, tower = convert_both(make_original("idefics3", tmp_path / "original"))
    text, tower = text.write(tmp_path / "eye.gguf"), tower.write(tmp_path / "mmproj-eye.gguf")
    put(model=text, projector=tower)
    picture = [user(noise(30, 20), "What is this?")]
    with LLM("tiny:1m", device="cpu") as llm, LLM(text, device="cpu") as expected:
        assert answer(llm, picture).digest == answer(expected, picture).digest
    put(model=file, projector=tower)
    refusal = pytest.raises(InvalidRequestError, match=r"reads only text.*mmproj")
    with LLM("tiny:1m", device="cpu") as llm, refusal:
        llm.chat(picture)


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        ({"adapter": "x"}, "has an adapter in llama.cpp's format"),
        ({"tensor": "x"}, "a layer of type 'tensor'"),
        ({"params": "{"}, "params layer is not JSON"),
        ({"params": [1]}, r"params layer is \[1\]"),
        ({"params": {"top_p": 7}}, "in its Modelfile, top_p must be"),
        ({"messages": [{"role": "user", "content": "", "images": ["x"]}]}, "is not plain text"),
        ({"system": "x" * 5_000_000}, "no text of at most"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_layer_that_cannot_be_honoured_is_refused(put, layers, message):
    put(**layers)
    refused("tiny:1m", message)


def test_a_manifest_is_not_trusted(put, file):
    manifest = put()
    (layer,) = json.loads(manifest.read_text())["layers"]
    digests = [
        str(file),
        f"sha256:../../{file.name}",
        layer["digest"] + "/..",
        layer["digest"] + "\n",
    ]
    for layers, message in [
        *(([layer | {"digest": digest}], "for a digest") for digest in digests),
        ([layer | {"digest": "sha256:" + "0" * 64}], "model layer is missing"),
        ([layer | {"size": 5}], "bytes, not 5"),
        ([layer, layer], "several model layers"),
        (None, "no weights on this machine"),
        *((broken, "no valid layers") for broken in (5, ["x"], [{}], [layer | {"digest": 5}])),
    ]:
        manifest.write_text(json.dumps({"layers": layers}))
        refused("tiny:1m", message)
