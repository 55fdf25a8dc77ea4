"""`samebits list`, `pull` and `rm`, on a cache that the hub's own client fills."""

import io
import json
import re
import shutil
import sys

import huggingface_hub
import pytest
from huggingface_hub import constants

from samebits import LLM
from samebits.cli import main
from samebits.device.sharing import Share
from samebits.runtime import weight_cache
from samebits.util import progress
from tests.checkpoint.loopback_hub import NAME, serving
from tests.support.adapters import make_adapter
from tests.support.checkpoints import edited_copy
from tests.support.gguf_files import GgufModel, convert
from tests.support.mmproj_files import convert_both, make_original
from tests.support.ollama_store import LIBRARY, store_model

EYE, LORA, READER = "owner/Eye-GGUF", "owner/lora", "owner/reader"


@pytest.fixture(scope="module")
def published(tiny, tmp_path_factory):
    """Each repository's folder."""
    root = tmp_path_factory.mktemp("published")
    text, tower = convert_both(make_original("idefics3", root / "original"))
    for tag in ("Q4_K_M", "Q8_0"):
        own = GgufModel(text.keys | {"general.description": tag}, text.tensors)
        own.write(root / "eye" / f"Eye-{tag}.gguf", tensors_in_a_part=12 * (tag == "Q8_0"))
    tower.write(root / "eye" / "mmproj-Eye-F16.gguf")
    config = make_adapter(tiny("llama"), root / "lora") / "adapter_config.json"
    config.write_text(
        json.dumps(json.loads(config.read_text()) | {"base_model_name_or_path": NAME})
    )
    return {
        NAME: tiny("llama"),
        READER: tiny("gemma-embed"),
        EYE: root / "eye",
        LORA: root / "lora",
    }


@pytest.fixture
def hub(published, tmp_path, monkeypatch):
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "ollama"))
    (packed := tmp_path / "packed").mkdir()
    monkeypatch.setattr(weight_cache, "lasting_folder", lambda _: packed)
    with serving(tmp_path, monkeypatch) as hub:
        for name, folder in published.items():
            hub.publish(folder, name=name)
        yield hub


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture
def run(hub, capsys, monkeypatch):
    def samebits(*arguments, stdin=None, status=0):
        """Gives all that it printed."""
        monkeypatch.setattr(sys, "stdin", stdin or io.StringIO("y\n"))
        capsys.readouterr()
        with pytest.raises(SystemExit) as exited:
            main([*map(str, arguments), *["--device=cpu"] * (arguments[0] == "pull")])
        printed = "".join(capsys.readouterr())
        assert exited.value.code == status, printed
        return printed

    return samebits


@pytest.fixture
def listed(run, hub):
    def models(*flags):
        asked = []
        hub.before = asked.append
        lines = run("list", "--json", *flags).splitlines()
        assert asked == []
        return {row["name"]: row for row in (json.loads(x) for x in lines if x.startswith("{"))}

    return models


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "cache"


def folder_of(cache, name):
    return cache / f"models--{name.replace('/', '--')}"


def stored_bytes(*folders):
    files = (path for folder in folders for path in folder.rglob("*") if not path.is_symlink())
    return sum(file.stat().st_size for file in files if file.is_file())


def fingerprint(name, **settings):
    with LLM(name, device="cpu", **settings) as llm:
        return llm.fingerprint


@pytest.mark.parametrize(
    ("name", "full"),
    [(READER, False), (f"{EYE}:Q4_K_M", False), (f"{EYE}:Q8_0", True), (LORA, True)],
)
def test_pull_downloads_what_loading_does(run, hub, listed, tmp_path, monkeypatch, name, full):
    hub.full = full
    expected = fingerprint(name, download_dir=str(tmp_path / "loaded"))
    loaded, hub.downloads = hub.downloads, []
    assert "is on this machine" in run("pull", name)
    assert sorted(hub.downloads) == sorted(loaded)
    assert listed()[name]["runs"] and listed() == listed("--download-dir", tmp_path / "loaded")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert fingerprint(name) == expected


def test_pull_does_not_say_that_the_model_runs(hub, capsys, monkeypatch):
    monkeypatch.setattr("samebits.cli.pull.count_gpus", lambda: 0)
    with pytest.raises(SystemExit):
        main(["pull", NAME])
    printed = capsys.readouterr().err
    assert "is on this machine" in printed and "running on" not in printed


def test_pull_follows_the_flags_of_loading(run, hub, listed):
    run("pull", f"{EYE}:Q4_K_M", "--mmproj=none")
    assert hub.downloads == ["Eye-Q4_K_M.gguf"]
    hub.others["a/draft"] = hub.others[NAME]
    run("pull", NAME, "--draft-model=a/draft")
    hub.others[READER]["v1"] = hub.others[READER]["main"]
    run("pull", READER, "--revision=v1")
    running = {name: row["revision"] for name, row in listed().items() if row["runs"]}
    assert running == {"a/draft": None, f"{EYE}:Q4_K_M": None, NAME: None, READER: "v1"}
    assert f"{READER} --revision v1" in run("list")


def test_pull_refuses_before_the_weights(run, hub, tiny, tmp_path, monkeypatch):
    hub.publish(
        edited_copy(tiny("llama"), tmp_path / "odd", config={"model_type": "odd"}), name="a/odd"
    )
    assert "'odd' is not supported" in run("pull", "a/odd", status=2)
    model = convert(tiny("llama"))
    model.keys["tokenizer.ggml.pre"] = "odd"
    hub.publish(model.write(tmp_path / "gguf" / "odd-Q8_0.gguf").parent, name="a/odd-GGUF")
    assert "splitting text is not known" in run("pull", "a/odd-GGUF", status=2)
    assert "`ollama pull`" in run("pull", "tiny:1m", status=2)
    monkeypatch.setattr(Share, "free_memory", lambda _: 1000)
    for name in (NAME, EYE):
        assert "add --any-size" in run("pull", name, status=2)
    assert not [name for name in hub.downloads if name.endswith((".safetensors", ".gguf"))]
    run("pull", NAME, EYE, "--any-size")
    run("pull", "a/odd-GGUF", "--any-size", "--tokenizer", NAME)


def test_pull_refuses_a_model_that_lacks_a_stage(run, hub, published, tmp_path):
    lacking = shutil.copytree(published[READER], tmp_path / "lacking")
    next(lacking.glob("*/model.safetensors")).unlink()
    hub.publish(lacking, name="a/lacking")
    assert "Only safetensors are read" in run("pull", "a/lacking", status=2)
    assert "  no: it lacks" in run("list")


def test_a_pull_that_broke_off_is_told_and_finished(run, hub, listed, cache):
    hub.failing = {"mmproj-Eye-F16.gguf": 500, next(iter(shards(hub))): 500}
    hub.full = True
    assert "cannot download mmproj" in run("pull", EYE, status=2)
    assert "cannot download model" in run("pull", NAME, status=2)
    assert listed()[NAME]["is_partial"] and "not yet" in run("list")
    blob = next((folder_of(cache, NAME) / "blobs").iterdir())
    leftover, running = (blob.with_name(f"{n}.1a.incomplete") for n in (blob.name, "other"))
    leftover.touch(), running.touch()
    hub.failing = {}
    run("pull", EYE, NAME)
    assert listed()[NAME]["runs"] and listed()[f"{EYE}:Q4_K_M"]["takes_images"]
    assert running.exists() and not leftover.exists()


def shards(hub):
    return [name for name in hub.commits[hub.others[NAME]["main"]] if name.endswith("tensors")]


def test_list_tells_the_kinds_apart(run, hub, listed, published, cache, tmp_path):
    assert "no model is stored" in run("list")
    hub.full = True
    run("pull", LORA, READER, f"{EYE}:Q4_K_M", f"{EYE}:Q8_0")
    file, tower = (published[EYE] / n for n in ("Eye-Q4_K_M.gguf", "mmproj-Eye-F16.gguf"))
    store_model(tmp_path / "ollama", f"{LIBRARY}/eye/1m", model=file, projector=tower)
    store_model(tmp_path / "ollama", f"{LIBRARY}/eye/odd", model=file, params={"seed": 1})
    rows = listed()
    assert {n: (r["store"], r["task"], r["takes_images"], r["base"]) for n, r in rows.items()} == {
        NAME: ("hub", "generate", False, None),
        LORA: ("hub", "generate", False, NAME),
        READER: ("hub", "embed", False, None),
        f"{EYE}:Q4_K_M": ("hub", "generate", True, None),
        f"{EYE}:Q8_0": ("hub", "generate", True, None),
        "eye:1m": ("ollama", "generate", True, None),
        "eye:odd": ("ollama", "generate", False, None),
    }
    assert rows[NAME]["bytes"] == stored_bytes(folder_of(cache, NAME))
    both = file.stat().st_size + tower.stat().st_size
    assert rows["eye:1m"]["bytes"] == rows[f"{EYE}:Q4_K_M"]["bytes"] == both
    table = {line.split()[0]: " ".join(line.split()[3:]) for line in run("list").splitlines()}
    assert table[LORA] == f"hub adapter yes, on {NAME}"
    assert table["eye:odd"] == "ollama generate yes, without its seed"
    offered = run("chat", status=2)
    assert NAME in offered and "eye:1m" in offered and READER not in offered
    run("rm", "-y", NAME)
    assert listed()[LORA]["is_partial"] and listed()[LORA]["base"] == NAME


def test_no_entry_breaks_list_and_each_can_be_removed(run, hub, listed, tiny, cache, tmp_path):
    run("pull", NAME)
    shard, expected = shards(hub)[0], {}

    def copy(name, said):
        expected[name] = said
        folder = shutil.copytree(folder_of(cache, NAME), folder_of(cache, name), symlinks=True)
        return next((folder / "snapshots").iterdir())

    (copy("a/cut", "no: .*truncated") / shard).write_bytes(b"cut")
    (copy("a/gone", "not yet") / shard).resolve().unlink()
    (copy("a/json", "no: config.json of a/json is not valid JSON") / "config.json").write_text("{")
    (copy("a/deep", "no: it cannot be read") / "config.json").write_text("[" * 100_000)
    (copy("a/odd", "no: the architecture 'odd' is not supported$") / "config.json").write_text(
        '{"model_type": "odd"}'
    )
    (copy("a/other", "no: it has no config.json") / "config.json").unlink()
    (copy("a/refs", "yes").parents[1] / "refs" / "main").write_bytes(b"\xff")
    shutil.rmtree(copy("a/bare", "not yet").parent)
    copy("ownerless", "no: .*lacks its owner")
    (copy("a/mixed", "yes") / "x-Q8_0.gguf").write_bytes(b"GGUF")
    expected["a/mixed:Q8_0"] = "no: .*truncated"
    model = convert(tiny("llama"))
    model.keys["general.architecture"] = "\x1b[2Jodd"
    odd = model.write(tmp_path / "odd.gguf")
    store_model(tmp_path / "ollama", f"{LIBRARY}/odd/1m", model=odd)
    store_model(tmp_path / "ollama", f"{LIBRARY}/cut/\x1b[2J", model=odd).write_text("{")
    theirs = {"odd:1m": "no: general.architecture is '.*odd'$", r"cut:\x1b[2J": "no: .*is damaged"}
    table = {line.split()[0]: line for line in run("list").splitlines()[1:]}
    assert table.keys() == {NAME, *expected, *theirs} and "\x1b" not in "".join(table.values())
    for name, said in (expected | theirs).items():
        assert re.search(f"  {said}", table[name]), table[name]
    run("rm", "-y", *expected)
    assert [path.name for path in cache.glob("models--*")] == [folder_of(cache, NAME).name]


def test_rm_asks_first(run, cache):
    run("pull", NAME)
    before = stored_bytes(cache)
    assert f"frees {stored_bytes(folder_of(cache, NAME)) / 1e3:.0f} kB" in run("rm", NAME, status=2)
    for typed in ("n\n", "\n", ""):
        assert "Go on?" in run("rm", NAME, stdin=Terminal(typed), status=1)
    assert f"Did you mean {NAME}?" in run("rm", "-y", NAME, "owner/modle", status=2)
    assert stored_bytes(cache) == before
    run("rm", NAME, stdin=Terminal("y\n"))
    assert not folder_of(cache, NAME).exists()


@pytest.mark.parametrize("has_links", [True, False])
def test_rm_takes_only_the_named_quantisation(
    run, hub, listed, cache, tmp_path, monkeypatch, has_links
):
    monkeypatch.setattr(
        huggingface_hub.file_download, "are_symlinks_supported", lambda *_: has_links
    )
    monkeypatch.setattr(weight_cache, "SMALLEST_BYTES", 0)
    hub.full, packed = True, tmp_path / "packed"
    kept = fingerprint(f"{EYE}:Q4_K_M")
    before, own = stored_bytes(cache, packed), set(packed.iterdir())
    fingerprint(f"{EYE}:Q8_0"), fingerprint(f"{EYE}:Q8_0", mmproj="none")
    added = stored_bytes(cache, packed) - before
    assert len(set(packed.iterdir()) - own) == 2
    assert "no GGUF model named Q4" in run("rm", "-y", f"{EYE}:Q4", status=2)
    assert f"all of {EYE} (Q4_K_M, Q8_0)" in run("rm", EYE, status=2)
    assert f"freed {progress.size(added)}, of which" in run("rm", "-y", f"{EYE}:q8_0")
    assert (stored_bytes(cache, packed), set(packed.iterdir())) == (before, own)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert list(listed()) == [f"{EYE}:Q4_K_M"] and fingerprint(f"{EYE}:Q4_K_M") == kept
    run("rm", "-y", f"hf.co/{EYE}:Q4_K_M")
    assert not folder_of(cache, EYE).exists() and not list(packed.iterdir())


def test_rm_leaves_a_shared_file_to_its_last_repository(run, hub, published, listed, cache):
    shared = pytest.importorskip("huggingface_hub.utils._shared_blobs")
    hub.publish(published[EYE], name="a/Eye-GGUF")
    for name in (EYE, "a/Eye-GGUF"):
        run("pull", name, "--mmproj=none")
        (blob,) = (folder_of(cache, name) / "blobs").iterdir()
        size = blob.stat().st_size
        shared.publish_blob_to_shared_store(
            blob_path=str(blob), xet_hash="a" * 64, cache_dir=cache, expected_size=size
        )
        assert blob.is_symlink()
    assert "freed 0 kB" in run("rm", "-y", EYE)
    assert listed()["a/Eye-GGUF:Q4_K_M"]["runs"]
    assert f"freed {progress.size(size)}" in run("rm", "-y", "a/Eye-GGUF:Q4_K_M")
    assert stored_bytes(cache) < 1000


def test_rm_touches_nothing_that_is_not_the_caches(
    run, listed, published, cache, tmp_path, monkeypatch
):
    run("pull", NAME, READER, EYE)
    file, store = published[EYE] / "Eye-Q4_K_M.gguf", tmp_path / "ollama"
    for place in (f"{LIBRARY}/eye/1m", f"hf.co/{EYE}/Q4_K_M"):
        store_model(store, place, model=file)
    own = shutil.copytree(published[EYE], tmp_path / "own" / NAME)
    monkeypatch.chdir(tmp_path / "own")
    folder_of(cache, READER).rename(moved := tmp_path / "moved")
    folder_of(cache, READER).symlink_to(moved)
    before = stored_bytes(own, store, moved)
    for name in (NAME, f"{NAME}:Q4_K_M", own / file.name, "..", folder_of(cache, NAME)):
        assert "of your own" in run("rm", "-y", name, status=2)
    for name in ("eye:1m", f"hf.co/{EYE}:Q4_K_M"):
        assert f"`ollama rm {name}`" in run("rm", "-y", name, status=2)
    assert "by hand" in run("rm", "-y", READER, status=2)
    assert listed()[f"hf.co/{NAME}"]["runs"]  # the name that the folder leaves to the download
    # Links from the cache are removed, and never followed.
    (snapshot,) = (folder_of(cache, EYE) / "snapshots").iterdir()
    (blob := snapshot / (snapshot / file.name).readlink()).unlink()
    blob.symlink_to(next((store / "blobs").iterdir()))
    (snapshot.parent / "linked").symlink_to(own)
    assert "not the cache's own" in run("rm", "-y", f"{EYE}:Q8_0", status=2)
    run("rm", "-y", EYE, f"hf.co/{NAME}")
    assert stored_bytes(own, store, moved) == before
    assert list(cache.glob("models--*")) == [folder_of(cache, READER)]
