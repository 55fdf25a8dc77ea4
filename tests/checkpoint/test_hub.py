"""Loading by name. The reference is the same checkpoint, loaded from its folder."""

import errno
import re
import shutil
import threading
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
from huggingface_hub import constants

from samebits import LLM, CapacityError, CheckpointError
from samebits.checkpoint.gguf import hub as gguf_hub
from samebits.checkpoint.hub import HubSource
from samebits.device.cpu import ahead
from samebits.util import machine
from tests.checkpoint.loopback_hub import LISTING, NAME, serving
from tests.support.checkpoints import edit_tensors, edited_copy, write_json
from tests.support.gguf_files import convert
from tests.support.seams import open_source

either_hub = pytest.mark.parametrize("full", [False, True], ids=["mirror", "full"])


@pytest.fixture
def folder(tiny, tmp_path):
    """A sharded model with optional files that count in its fingerprint."""
    folder = edited_copy(tiny("llama"), tmp_path / "model")
    write_json(folder / "generation_config.json", {"temperature": 0.5})
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }}")
    return folder


@pytest.fixture
def hub(folder, tmp_path, monkeypatch):
    with serving(tmp_path, monkeypatch) as hub:
        hub.publish(folder)
        yield hub


def parts(model=NAME, **settings):
    with LLM(model, device="cpu", **settings) as llm:
        return llm.fingerprint.parts


def refused(message, model=NAME, error=CheckpointError, **settings):
    with pytest.raises(error, match=message):
        parts(model, **settings)


def test_kernels_are_compiled_while_weights_download(hub, monkeypatch):
    asked, fetch = threading.Event(), HubSource._fetch
    formats = []

    def usual_kernels(names):
        formats.append(names)
        yield from real(names)
        asked.set()

    def slow_fetch(source, filename, **options):
        assert not filename.endswith(".safetensors") or asked.wait(300)
        fetch(source, filename, **options)

    real = ahead._usual_kernels
    monkeypatch.setattr(ahead, "_usual_kernels", usual_kernels)
    monkeypatch.setattr(HubSource, "_fetch", slow_fetch)
    assert parts() == parts()
    assert formats == [["bfloat16"]]  # and not at the second start


def add_tool_template(hub, folder):
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates/tool_use.jinja").write_text("{{ tools }}")
    hub.full = True
    hub.publish(folder)


@pytest.mark.parametrize(
    "traits", [{}, {"full": True}, {"lacking": 403}, {"serves_commits": False}], ids=str
)
def test_a_name_gives_the_model_and_downloads_it_once(hub, folder, traits):
    vars(hub).update(traits)
    assert parts() == parts() == parts(folder)
    assert len(hub.downloads) == len(set(hub.downloads))


def test_further_templates_come_from_the_listing(hub, folder):
    without = parts(folder)
    add_tool_template(hub, folder)
    hub.failing = {LISTING: 503}
    refused("cannot download the list of chat templates.*503")
    hub.failing = {}
    assert parts() == parts(folder) != without
    hub.failing = {LISTING: 429}
    assert parts() == parts(folder)


@either_hub
@pytest.mark.parametrize("status", [429, 500, 503, None])
@pytest.mark.parametrize("filename", ["generation_config.json", "chat_template.jinja"])
def test_a_failure_is_never_taken_for_a_files_absence(hub, folder, full, filename, status):
    hub.full, hub.failing = full, {filename: status}
    refused(f"cannot download {filename} of {NAME}: .*{status or 'connection'}")
    hub.failing = {"config.json": 503}  # and then all of it is away
    refused("cannot download tokenizer.json.*503")
    hub.failing = {}
    assert parts() == parts(folder)


def test_a_hub_that_starts_to_refuse_everything_lacks_nothing(hub):
    def block(filename):
        if filename == "chat_template.jinja":
            hub.failing = {filename: 403, "config.json": 403}

    hub.before = block
    refused("status 403 for chat_template.jinja")


def fill_by_transformers(hub):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    AutoTokenizer.from_pretrained(NAME)
    AutoModelForCausalLM.from_pretrained(NAME)


def fill_without_a_record_of_absences(hub):
    """As `snapshot_download` leaves it."""
    for filename in hub.commits[hub.branches["main"]]:
        huggingface_hub.hf_hub_download(NAME, filename)


@pytest.mark.parametrize("outage", ["offline", "unreachable", "failing", "logged out"])
@pytest.mark.parametrize(
    "fill", [lambda hub: parts(), fill_by_transformers, fill_without_a_record_of_absences]
)
def test_a_cached_model_loads_without_the_hub(hub, tiny, monkeypatch, capsys, fill, outage):
    hub.publish(folder := tiny("qwen2"))  # for shards, transformers needs a listing
    fill(hub)
    if outage == "offline":
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    elif outage == "unreachable":
        hub.stop()
    else:
        hub.failing = {"config.json": 503 if outage == "failing" else 401}
    capsys.readouterr()
    assert parts() == parts(folder)
    assert not capsys.readouterr().err


@either_hub
def test_what_a_model_lacks_is_remembered(hub, folder, full):
    for filename in ("generation_config.json", "chat_template.jinja"):
        (folder / filename).unlink()
    hub.full = full
    hub.publish(folder)
    expected = parts()
    hub.stop()
    assert parts() == expected


@pytest.mark.parametrize(
    "lost", ["generation_config.json", "chat_template.jinja", "tokenizer_config.json"]
)
def test_a_partly_cached_model_is_refused_if_it_might_answer_otherwise(
    hub, folder, tmp_path, monkeypatch, lost
):
    hub.publish(edited_copy(folder, tmp_path / "a", tokenizer_config={"chat_template": None}))
    for filename in hub.commits[hub.branches["main"]].keys() - {lost}:
        snapshot = Path(huggingface_hub.hf_hub_download(NAME, filename)).parent
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    refused(f"cannot download {lost} .*HF_HUB_OFFLINE.*load its folder, {re.escape(str(snapshot))}")


def test_what_is_not_cached_is_named_when_the_hub_is_away(hub, monkeypatch):
    open_source(NAME, None)
    hub.stop()
    refused("safetensors of owner/model: the connection to")
    refused(f"config.json of owner/other: the connection to {hub.url} failed", "owner/other")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    refused("not in the cache, and HF_HUB_OFFLINE is set", "owner/other")


@pytest.mark.parametrize("stored", [False, True])
def test_a_gated_model_loads_with_a_token(hub, folder, tmp_path, monkeypatch, stored):
    hub.full, hub.token = True, "hf_made_up"
    refused("it is gated. Accept its licence.*hf auth login")
    if stored:
        (tmp_path / "token").write_text(hub.token)
    else:
        monkeypatch.setenv("HF_TOKEN", hub.token)
    assert parts() == parts(folder)


def test_a_revision_is_a_branch_or_a_commit(hub, folder):
    first, commit = parts(folder), hub.branches["main"]
    hub.branches["v1"] = commit
    assert parts() == first
    (folder / "chat_template.jinja").unlink()
    hub.publish(folder)
    for _ in ("online", "offline"):
        assert parts(revision="v1") == parts(revision=commit) == first
        assert parts() == parts(folder) != first
        hub.stop()


@pytest.mark.parametrize("serves_commits", [True, False])
def test_a_push_during_the_download_mixes_no_commits(hub, folder, serves_commits):
    expected, hub.serves_commits = parts(folder), serves_commits
    (folder / "chat_template.jinja").write_text("newer")
    hub.before = lambda filename: filename == "chat_template.jinja" and hub.publish(folder)
    if serves_commits:
        assert parts() == expected
    else:
        refused("changed on the hub")


def test_a_missing_model_or_revision_is_named(hub):
    refused("hub has no config.json for it at revision main", "owner/other")
    refused("hub has no config.json for it at revision v9", revision="v9")
    hub.full = True
    refused("missing or private", "owner/other")
    refused("has no revision v9", revision="v9")


@either_hub
def test_a_repository_that_is_not_a_whole_model_is_named(hub, folder, full):
    hub.full, shard = full, max(folder.glob("*.safetensors"))
    for lost, message in [
        (shard.name, f"lacks {shard.name}"),
        ("model.safetensors.index.json", "shards only through that index$"),
        ("config.json", "no config.json"),
    ]:
        shutil.rmtree(constants.HF_HUB_CACHE, ignore_errors=True)
        (folder / lost).unlink()
        hub.publish(folder)
        refused(message)
    write_json(folder / "adapter_config.json", {"base_model_name_or_path": "a/base"})
    hub.publish(folder)
    refused("LoRA adapter")


def test_a_full_disk_is_named(hub, monkeypatch):
    def full(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(huggingface_hub.file_download, "http_get", full)
    refused("No space left on device. The cache is in .*cache, and HF_HOME moves it")


def test_a_model_too_large_is_refused_before_its_weights_are_fetched(hub, monkeypatch):
    monkeypatch.setattr(machine, "free_memory", lambda: 1000)
    refused("of weights, but only", error=CapacityError)
    assert not [name for name in hub.downloads if name.endswith(".safetensors")]


def test_float32_weights_count_as_half_where_they_will_be_rounded(hub, tiny, tmp_path):
    wide = edited_copy(tiny("qwen2"), tmp_path / "wide", config={"dtype": "float32"})
    edit_tensors(wide, lambda tensors: tensors.update({k: v.float() for k, v in tensors.items()}))
    hub.publish(wide)
    narrow = shutil.copytree(wide, tmp_path / "narrow")  # its config is wrong
    edit_tensors(narrow, lambda tensors: tensors.update({k: v.half() for k, v in tensors.items()}))
    expected = pytest.approx((narrow / "model.safetensors").stat().st_size, rel=0.02)
    for model in (NAME, wide, narrow):
        assert open_source(model, None).weight_bytes(halved=True) == expected
    assert open_source(NAME, None).weight_bytes() / 2 == expected


@pytest.mark.parametrize("offline", [False, True])
def test_a_tokenizer_by_name_needs_no_config_and_fetches_no_weights(hub, folder, tiny, offline):
    expected = parts(tiny("qwen2"), tokenizer=folder)
    (folder / "config.json").unlink()
    hub.publish(folder)
    if offline:
        parts(tiny("qwen2"), tokenizer=NAME)
        hub.stop()
    assert parts(tiny("qwen2"), tokenizer=NAME) == expected != parts(tiny("qwen2"))
    assert not [name for name in hub.downloads if name.endswith(".safetensors")]


GGUF_NAME = "owner/Tiny-GGUF"


@pytest.fixture
def ggufs(hub, tiny, tmp_path):
    """A published folder of models that differ, under the names that people give them."""
    folder, model = tmp_path / "ggufs", convert(tiny("llama"), lambda _: "BF16")
    for name in ("Tiny-Q4_K_M", "tiny.q8_0", "mmproj-Q4_K_M", "odd-BF16", "Q6_K/Tiny-Q6_K"):
        model.keys["general.name"] = name
        model.write(folder / f"{name}.gguf", tensors_in_a_part=12 if "/" in name else 0)
    write_json(folder / "config.json", {"model_type": "llama"})
    hub.name = GGUF_NAME
    hub.publish(folder)
    return folder


@pytest.mark.parametrize("traits", [{}, {"full": True}, {"lacking": 403}], ids=str)
def test_a_tag_fetches_only_its_model_which_then_loads_offline(hub, ggufs, traits):
    vars(hub).update(traits)
    split = [f"Q6_K/Tiny-Q6_K-0000{number}-of-00002.gguf" for number in (1, 2)]
    chosen = {
        "": ["Tiny-Q4_K_M.gguf"],
        ":Q8_0": ["tiny.q8_0.gguf"],
        ":odd-BF16.gguf": ["odd-BF16.gguf"],
        ":q6_k" if hub.full else f":{split[1]}": split,
    }
    expected = {tag: parts(ggufs / files[0]) for tag, files in chosen.items()}
    for tag, files in chosen.items():
        hub.downloads.clear()
        assert parts(GGUF_NAME + tag) == parts(f"hf.co/{GGUF_NAME}{tag}") == expected[tag]
        assert sorted(hub.downloads) == files
    hub.stop()
    assert {tag: parts(GGUF_NAME + tag) for tag in chosen} == expected
    refused("cannot download Q5_0 of owner/Tiny-GGUF: the connection", f"{GGUF_NAME}:Q5_0")


@pytest.mark.parametrize(
    ("full", "files"),
    [
        (True, ["Tiny-Q4_K_M", "Tiny-Q8_0", "mtp-Tiny-Q4_K_M", "Tiny-eagle3-Q4_K_M"]),
        (True, ["Tiny-Q8_0", "Tiny-BF16", "dflash-Tiny-Q4_K_M"]),
        (True, ["Tiny-UD-Q4_K_XL", "MTP/Tiny-Q8_0-MTP"]),
        (True, ["Tiny-MTP-Q4_K_M", "Tiny-Q8_0"]),
        (True, ["Tiny-Q5_0", "Tiny-Q6_K", "Tiny-A.imatrix", "A-mmproj-Q8_0"]),
        (True, ["Tiny-imatrix-Q4_K_M", "Tiny-imatrix-Q2_K", "imatrix"]),
        (False, ["Tiny-Q8_0", "Tiny-BF16"]),
    ],
    ids=str,
)
def test_without_a_tag_the_choice_is_llama_cpps(hub, tiny, tmp_path, full, files):
    model = convert(tiny("llama"), lambda _: "BF16")
    for name in files:
        model.write(tmp_path / f"ggufs/{name}.gguf")
    hub.name, hub.full = GGUF_NAME, full
    hub.publish(tmp_path / "ggufs")
    expected = parts(GGUF_NAME)
    assert hub.downloads == [f"{files[0]}.gguf"]
    hub.stop()
    assert parts(GGUF_NAME) == expected


def test_what_a_gguf_repository_lacks_is_named(hub, ggufs):
    refused("no Tiny-BF16.gguf .* does not list its files.*:FILE.gguf", f"{GGUF_NAME}:BF16")
    hub.full = True
    refused("no GGUF model named Q5_0.*Tiny-Q4_K_M.gguf, odd-BF16.gguf", f"{GGUF_NAME}:Q5_0")
    refused("missing or private", "owner/Other-GGUF")
    refused("has no revision v9", GGUF_NAME, revision="v9")
    max(ggufs.glob("Q6_K/*")).unlink()
    hub.publish(ggufs)
    refused("in 2 parts, but lacks Q6_K/Tiny-Q6_K-00002", f"{GGUF_NAME}:Q6_K")
    assert not hub.downloads


def test_a_gguf_repository_takes_a_token_a_revision_and_any_name(hub, ggufs, monkeypatch):
    file = ggufs / "Tiny-Q4_K_M.gguf"
    (ggufs / "config.json").unlink()
    first, commit = parts(file), hub.publish(ggufs, "v1")
    (ggufs / "odd-BF16.gguf").replace(file)
    hub.publish(ggufs)
    hub.name, hub.full, hub.token = NAME, True, "hf_made_up"
    refused("it is gated", f"{NAME}:Q4_K_M")
    monkeypatch.setenv("HF_TOKEN", hub.token)
    for offline in (False, True):
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline)
        assert parts(revision="v1") == parts(revision=commit) == first
        assert parts() == parts(file) != first


def test_a_gguf_file_is_fetched_only_if_it_will_fit(hub, ggufs, monkeypatch):
    size = (ggufs / "odd-BF16.gguf").stat().st_size
    name = f"{GGUF_NAME}:odd-BF16.gguf"
    assert open_source(name, None).weight_bytes(int8=True) == size * 17 // 32
    monkeypatch.setattr(machine, "free_memory", lambda: size - 1)
    refused("of weights, but only", name, error=CapacityError)
    assert not hub.downloads


def test_download_dir_replaces_the_cache(hub, folder, tmp_path, monkeypatch):
    settings = {"download_dir": tmp_path / "own", "tokenizer": NAME}
    assert parts(**settings) == parts(folder)
    assert list((tmp_path / "own").rglob("*.safetensors")) and not (tmp_path / "cache").exists()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert parts(**settings) == parts(folder)
    refused("not in the cache")


@pytest.mark.parametrize(
    ("keys", "tensors", "message"),
    [
        ({"general.architecture": "phi3"}, {}, "general.architecture is 'phi3'"),
        ({"llama.logit_scale": 2.0}, {}, "llama.logit_scale is 2.0"),
        ({}, {"blk.1.odd": (np.ones(50, np.uint8), "IQ1_S")}, "has type IQ1_S"),
    ],
)
def test_a_gguf_header_is_judged_before_the_download(
    hub, tiny, tmp_path, monkeypatch, keys, tensors, message
):
    model = convert(tiny("llama"), lambda _: "BF16")
    model.keys |= keys
    model.tensors |= tensors
    model.write(tmp_path / "ggufs/Tiny-Q4_K_M.gguf", tensors_in_a_part=12)
    hub.name = GGUF_NAME
    hub.publish(tmp_path / "ggufs")
    name = f"{GGUF_NAME}:Tiny-Q4_K_M-00001-of-00002.gguf"
    monkeypatch.setattr(gguf_hub, "_FIRST_HEAD_BYTES", 20_000)
    refused(message, name)
    assert not hub.downloads
    hub.ranges = False
    refused(message, name)
    assert hub.downloads


def test_a_gguf_header_longer_than_is_read_ahead_is_no_fault(hub, ggufs, monkeypatch):
    monkeypatch.setattr(gguf_hub, "_FIRST_HEAD_BYTES", 2000)
    assert parts(GGUF_NAME) == parts(ggufs / "Tiny-Q4_K_M.gguf")


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("llama", {"hidden_act": "relu"}, "hidden_act is 'relu'"),
        ("llama", {"is_causal": False}, "is_causal is False"),
        ("mistral", {"rope_parameters": {"rope_type": "longrope"}}, "rope_type is 'longrope'"),
        ("qwen3", {"partial_rotary_factor": 0.5}, "partial_rotary_factor is 0.5"),
        ("qwen3", {"layer_types": ["full_attention", "mamba"]}, "'mamba' is not supported"),
        ("smollm3", {"no_rope_layers": [1]}, "an item for each of the 3 layers"),
        ("idefics3", {"vision_config": {"hidden_act": "relu"}}, "hidden_act is 'relu'"),
        ("llama4", {"vision_config": {"hidden_act": "relu"}}, "hidden_act is 'relu'"),
        ("mllama", {"vision_config": {"hidden_act": "relu"}}, "hidden_act is 'relu'"),
    ],
    ids=str,
)
def test_what_is_not_implemented_is_refused_before_the_weights_come(
    hub, tiny, tmp_path, name, changes, message
):
    hub.publish(edited_copy(tiny(name), tmp_path / "odd", config=changes))
    refused(message)
    assert not [each for each in hub.downloads if each.endswith(".safetensors")]
