"""Finding, naming and refusing a GGUF model's mmproj."""

import json
import re

import gguf
import numpy as np
import pytest

from samebits import LLM, CapacityError, CheckpointError, InvalidRequestError, SamplingParams
from samebits.chat.templates.renderer import ChatRenderer
from samebits.device.sharing import Share
from samebits.runtime import weight_cache
from tests.checkpoint.loopback_hub import serving
from tests.jobs.files import cli, records, run
from tests.server.running import CHAT, running
from tests.support import conformance
from tests.support.gguf_files import GgufModel, convert
from tests.support.mmproj_files import convert_both, largest_gap, make_original, scored
from tests.support.pictures import data_url, noise, user
from tests.support.seams import open_source

SHORT = SamplingParams(temperature=1, seed=1, max_tokens=4)
PICTURE = [user(noise(30, 20), "What is this?")]
MODEL, OWN = "Eye-2B-Q4_K_M.gguf", "mmproj-Eye-2B-F16.gguf"
REPOSITORY = "owner/Eye-2B-GGUF"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return make_original("idefics3", tmp_path_factory.mktemp("mmproj") / "original")


@pytest.fixture(scope="module")
def pair(original):
    """Like SmolVLM's, its template reads only lists of parts, with a tower or without."""
    return convert_both(original, "Eye 2B Instruct")


@pytest.fixture
def file(pair, tmp_path):
    return pair[0].write(tmp_path / "models" / MODEL)


@pytest.fixture
def put(pair, file):
    """Write the mmproj beside the model, with changes. None removes a key or a tensor."""

    def write(name=OWN, keys=(), tensors=()):
        own = {k: v for k, v in (pair[1].tensors | dict(tensors)).items() if v is not None}
        return GgufModel(pair[1].keys | dict(keys), own).write(file.parent / name)

    return write


@pytest.fixture(scope="module")
def text_digests(pair, tmp_path_factory):
    with LLM(pair[0].write(tmp_path_factory.mktemp("alone") / MODEL), device="cpu") as llm:
        return of_text(llm)


def of_text(llm):
    results = llm.chat([[user("Hi")], [user("Two", "parts")]], SHORT) + llm.generate("Hi", SHORT)
    return conformance.digests(results)


def seen(model, **settings):
    """The projector's hash, and the digest of an answer about a picture."""
    with LLM(model, device="cpu", **settings) as llm:
        return llm.fingerprint.parts["mmproj"], llm.chat(PICTURE, SHORT)[0].outputs[0].digest


def check_is_blind(model, cause, text_digests, **settings):
    with LLM(model, device="cpu", **settings) as llm:
        assert of_text(llm) == text_digests
        assert "mmproj" not in llm.fingerprint.parts
        with pytest.raises(InvalidRequestError, match=f"reads only text.*{cause}") as refusal:
            llm.chat(PICTURE, SHORT)
    assert "/models" not in str(refusal.value)


def test_it_gives_the_originals_answers_in_any_company(original, file, put):
    put()
    assert largest_gap(scored(file), scored(original)) == 0
    conformance.check_invariance(file, trials=1, count=4, variants=[{}])


def test_it_changes_only_the_parts_of_the_fingerprint_that_images_use(file, put, text_digests):
    put()
    with LLM(file, device="cpu") as llm, LLM(file, device="cpu", mmproj="none") as without:
        assert of_text(llm) == text_digests
        changed = llm.fingerprint.parts.items() - without.fingerprint.parts.items()
    assert {name for name, _ in changed} == {"mmproj", "image_settings"}
    check_is_blind(file, "mmproj=none", text_digests, mmproj="none")


def test_another_projector_is_not_taken_from_the_weight_cache(pair, file, put, monkeypatch):
    monkeypatch.setattr(weight_cache, "SMALLEST_BYTES", 0)
    monkeypatch.setattr(weight_cache, "lasting_folder", lambda _: cache)
    (cache := file.parent / "cache").mkdir()
    doubled = {"mm.model.fc.weight": (2 * pair[1].tensors["mm.model.fc.weight"][0], "F32")}
    first, second = put("a.gguf"), put("b.gguf", tensors=doubled)
    before, other, again = (seen(file, mmproj=each) for each in (first, second, first))
    assert before == again and not set(before) & set(other)
    assert len(list(cache.iterdir())) == 2


def test_older_files_and_quantised_ones_are_read(pair, file, put):
    tensors, expected = pair[1].tensors, seen(file, mmproj=put("new.gguf"))[1]
    other = {"up": "down", "down": "up"}
    swapped = {re.sub("up|down", lambda m: other[m[0]], name): tensors[name] for name in tensors}
    keys = {"general.type": None, "clip.has_text_encoder": False}
    assert seen(file, mmproj=put("old.gguf", keys, swapped))[1] == expected

    name, kind = "mm.model.fc.weight", gguf.GGMLQuantizationType.Q8_0
    blocks = gguf.quantize(tensors[name][0], kind)
    twin = put("twin.gguf", tensors={name: (gguf.dequantize(blocks, kind), "F32")})
    small = put("small.gguf", tensors={name: (blocks, "Q8_0")})
    assert largest_gap(*(scored(file, [PICTURE], mmproj=each) for each in (small, twin))) < 1e-3


NAMELESS = {"general.name": None}


@pytest.mark.parametrize(
    "files",
    [
        {"mmproj-F16.gguf": {"general.name": "eye-2b-instruct"}},
        {"Eye-2B.mmproj-Q8_0.gguf": NAMELESS},
        {"mmproj-BF16.gguf": {}, "mmproj-F16.gguf": {}, "mmproj-F32.gguf": {}},
        {"mmproj-Eye-2B-f16.gguf": {}, "mmproj-Eye-2B-Q8_0.gguf": {}, "mmproj-BF16.gguf": {}},
        {"mmproj-model-f16.gguf": {}, "mmproj-BF16.gguf": {"general.name": "Ear"}},
    ],
    ids=str,
)
def test_the_models_own_is_found(file, put, files):
    first, *_ = (put(name, keys | {"general.url": name}) for name, keys in files.items())
    assert seen(file) == seen(file, mmproj=first)


def test_a_remark_on_the_precision_is_no_part_of_a_name(pair, file, put):
    own, model = put("mmproj-F16.gguf"), pair[0]
    title = {"general.name": f"{model.keys['general.name']} (smart Q4_0, lossless)"}
    remarked = GgufModel(model.keys | title, model.tensors).write(file.parent / "Eye-2B-Q4_0.gguf")
    assert seen(remarked) == seen(file, mmproj=own)


def test_it_is_found_above_a_tags_subfolder_and_named_from_there(pair, file, put):
    expected = seen(file, mmproj=put())
    pair[0].write(file.parent / "Q8_0/Eye-2B-Q8_0.gguf", tensors_in_a_part=12)
    assert seen(f"{file.parent}:Q8_0") == seen(file, mmproj=OWN) == expected


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({}, "none was found beside it"),
        ({"mmproj-Eye-2B-Medical-F16.gguf": {}}, "is named for another model"),
        ({OWN: {"general.name": "Eye 2B Medical"}}, "made for 'Eye 2B Medical'.*name it with"),
        ({OWN: {"general.name": "Eye 2B Instruct (Medical)"}}, "was made for"),
        ({"mmproj-F16.gguf": NAMELESS}, "does not say which model"),
        ({"mmproj-F16.gguf": {}, "mmproj-model-f16.gguf": {}}, "both mmproj-F16.gguf and mmproj-m"),
    ],
    ids=str,
)
def test_a_doubtful_one_is_used_only_when_named(file, put, text_digests, files, cause):
    written = [put(name, keys) for name, keys in files.items()]
    check_is_blind(file, cause, text_digests)
    assert all(seen(file, mmproj=each) for each in written)


ZEROS = np.zeros(40, np.float32), "F32"


@pytest.mark.parametrize(
    ("keys", "tensors", "cause"),
    [
        ({"general.architecture": "llama"}, {}, "an mmproj's is 'clip'"),
        ({"general.name": "Eye 2B Thinking"}, {}, "was made for 'Eye 2B Thinking'"),
        ({"clip.projector_type": "resampler"}, {}, "'resampler', but only these are supported"),
        ({"clip.vision.projection_dim": 96}, {}, "72 wide, so this is another model's"),
        ({"clip.has_audio_encoder": True}, {}, "clip.has_audio_encoder is True"),
        ({"clip.vision.window_size": 4}, {}, "window_size is 4, but that key is not supported"),
        ({"clip.vision.patch_size": None}, {}, "lacks clip.vision.patch_size"),
        ({"clip.vision.attention.head_count": 3}, {}, "must divide the width"),
        ({"clip.vision.projector.scale_factor": 3}, {}, "3 does not divide the 4 patches"),
        ({"clip.vision.image_mean": [0.5]}, {}, "must be three numbers"),
        ({"clip.vision.image_std": [0.5, 0.0, 0.5]}, {}, "must be positive"),
        ({"clip.vision.preproc_image_size": 9999}, {}, "at most 4096"),
        ({"clip.vision.block_count": 1}, {}, r"has the tensor 'v\.blk\.1\."),
        ({}, {"v.post_ln.bias": None}, "lacks the tensor v.post_ln.bias"),
        ({}, {"v.blk.0.ffn_up.bias": ZEROS}, r"has shape \[40\]"),
        ({}, {"v.post_ln.weight": ZEROS}, "v.post_ln.weight is all zeros"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_one_is_refused_if_named_and_else_passed_over(
    file, put, text_digests, keys, tensors, cause
):
    wrong = put(OWN, keys, tensors)
    with pytest.raises(CheckpointError, match=cause):
        LLM(file, device="cpu", mmproj=wrong)
    check_is_blind(file, cause, text_digests)


@pytest.mark.parametrize("kept", [0, 10, 300, -100])
def test_a_truncated_one_is_named(file, put, text_digests, kept):
    (cut := put()).write_bytes(cut.read_bytes()[:kept])
    with pytest.raises(CheckpointError, match=f"^mmproj: .*{OWN} is truncated or damaged"):
        LLM(file, device="cpu", mmproj=cut)
    check_is_blind(file, f": {OWN} is truncated", text_digests)


def test_a_text_model_of_the_same_shape_does_not_take_it(tiny, file, put):
    text = convert(tiny("llama")).write(file)
    with pytest.raises(CheckpointError, match=f"{OWN} needs the control token <image>"):
        LLM(text, device="cpu", mmproj=put())
    with pytest.raises(CheckpointError, match="the model is a qwen3, so this is another model's"):
        LLM(convert(tiny("qwen3")).write(file), device="cpu", mmproj=put())


def test_settings_that_cannot_apply_are_refused(original, file):
    with pytest.raises(InvalidRequestError, match="mmproj is for a GGUF model"):
        LLM(original, device="cpu", mmproj=OWN)
    for name in (OWN, file.parent / OWN, REPOSITORY):
        with pytest.raises(CheckpointError, match=r"^mmproj: there is no file"):
            LLM(file, device="cpu", mmproj=name)
    with pytest.raises(InvalidRequestError, match=r"takes no images.*none was found"):
        LLM(file, device="cpu", mm_processor_kwargs={"do_image_splitting": False})


def test_a_model_that_fits_only_without_it_still_loads(file, put, text_digests, monkeypatch):
    put()
    size, free_memory = open_source(file).weight_bytes(), Share.free_memory
    monkeypatch.setattr(Share, "free_memory", lambda s: free_memory(s) if s.weight_bytes else size)
    check_is_blind(file, f"with {OWN}, loading failed.*of memory is free", text_digests)
    with pytest.raises(CapacityError):
        LLM(file, device="cpu", mmproj=OWN)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with serving(tmp_path, monkeypatch) as hub:
        hub.name = REPOSITORY
        yield hub


@pytest.mark.parametrize("traits", [{}, {"full": True}, {"full": True, "ranges": False}], ids=str)
def test_a_repositorys_own_is_fetched_once_and_then_loads_offline(hub, file, put, traits):
    expected = seen(file, mmproj=put("mmproj-F16.gguf", NAMELESS))
    put("mmproj-F32.gguf")
    vars(hub).update(traits)
    hub.publish(file.parent)
    assert seen(REPOSITORY) == seen(REPOSITORY) == expected
    hub.stop()
    assert seen(REPOSITORY) == expected
    assert hub.downloads == [MODEL, "mmproj-F16.gguf"]


def test_one_on_the_hub_can_be_named(hub, file, put):
    expected = seen(file, mmproj=put("tower.gguf"))
    hub.publish(file.parent)
    assert seen(file, mmproj=f"{REPOSITORY}:tower.gguf") == expected
    assert seen(REPOSITORY, mmproj="tower.gguf") == expected
    with pytest.raises(CheckpointError, match=r"^mmproj: cannot download other\.gguf"):
        LLM(REPOSITORY, device="cpu", mmproj="other.gguf")
    hub.stop()
    assert seen(file, mmproj=f"{REPOSITORY}:tower.gguf") == expected


def test_a_named_one_that_does_not_fit_is_not_downloaded(hub, file, put):
    put("tower.gguf", {"clip.vision.projection_dim": 96})
    hub.publish(file.parent)
    for model, name in [(file, f"{REPOSITORY}:tower.gguf"), (REPOSITORY, "tower.gguf")]:
        with pytest.raises(CheckpointError, match=r"^mmproj: tower\.gguf.*another model's"):
            LLM(model, device="cpu", mmproj=name)
    assert hub.downloads == [MODEL]


def test_one_that_cannot_be_used_or_fetched_leaves_the_text(hub, file, put, text_digests):
    put("mmproj-BF16.gguf", {"clip.projector_type": "resampler"})
    hub.full = True
    hub.publish(file.parent)
    check_is_blind(REPOSITORY, "only these are supported", text_digests)
    put("mmproj-BF16.gguf")
    put("mmproj-F16.gguf")
    hub.publish(file.parent)
    hub.failing = {"mmproj-BF16.gguf": 503}
    check_is_blind(REPOSITORY, "cannot download mmproj-BF16.gguf", text_digests)
    assert set(hub.downloads) == {MODEL}


def test_a_job_records_it_and_is_replayed_with_it(file, put, tmp_path):
    rows, out, tower = tmp_path / "in.jsonl", tmp_path / "out.jsonl", put("tower.gguf")
    rows.write_text(json.dumps({"prompt": "What?", "image": data_url(noise(30, 20))}) + "\n")
    with pytest.raises(InvalidRequestError, match=r"has an image column.*none was found"):
        run(file, rows, tmp_path / "blind.jsonl", SHORT, image_column="image", device="cpu")
    summary = run(file, rows, out, SHORT, image_column="image", mmproj=tower, device="cpu")
    (engine,) = json.loads((tmp_path / "out.jsonl.manifest.json").read_bytes())["engines"]
    assert (summary.failed_rows, engine["settings"]["mmproj"]) == (0, str(tower))
    assert cli("replay", file, "-i", rows, "-o", out, "--device", "cpu") == 0
    assert cli("replay", file, "-i", rows, "-o", out, "--device", "cpu", "--mmproj", "none") != 0


def test_a_text_job_from_before_it_was_read_goes_on(file, put, tmp_path):
    rows, out = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    rows.write_text('{"prompt": "One"}\n{"prompt": "Two"}\n')
    run(file, rows, out, SHORT, limit=1, device="cpu")
    manifest = json.loads((path := tmp_path / "out.jsonl.manifest.json").read_bytes())
    del manifest["engines"][0]["settings"]["mmproj"]
    path.write_text(json.dumps(manifest))
    put()
    run(file, rows, out, SHORT, device="cpu")
    assert len({record["fingerprint"] for record in records(out)}) == 2
    assert cli("replay", file, "-i", rows, "-o", out, "--device", "cpu") == 0


def test_a_job_whose_template_was_given_strings_does_not_go_on(file, put, tmp_path, monkeypatch):
    rows, out = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    rows.write_text('{"prompt": "One"}\n{"prompt": "Two"}\n')
    with monkeypatch.context() as patch:
        patch.setattr(ChatRenderer, "needs_parts", lambda *_: False)
        run(file, rows, out, SHORT, limit=1, device="cpu")
    put()
    with pytest.raises(InvalidRequestError, match=r"fingerprint has changed.*chat_template"):
        run(file, rows, out, SHORT, device="cpu")


def test_a_server_offers_images_and_hides_where_it_lies(file, put, tmp_path):
    tower = put("../elsewhere/tower.gguf").resolve()
    image = {"type": "image_url", "image_url": {"url": data_url(noise(30, 20))}}
    with LLM(file, device="cpu", mmproj=tower) as llm, running(llm) as server:
        assert '"image"' in server.client.get("/v1/models").text
        assert server.answer(CHAT, messages=[{"role": "user", "content": [image]}], max_tokens=1)
        assert server.service.models.without_paths(f"in {tower}") == "in tower.gguf"
