"""vLLM's arguments: accepted, or refused together, in Python and on the command line."""

import copy
import json
import pickle
import subprocess
import sys

import pytest
from samebits.inputs import TextPrompt, TokensPrompt
from samebits.sampling_params import GuidedDecodingParams

from samebits import LLM, InvalidRequestError, SamplingParams, StructuredOutputsParams, run_batch
from samebits.cli import main, serve
from samebits.settings import EngineSettings
from tests.support.conformance import digests
from tests.support.pictures import user

SHORT = SamplingParams(temperature=0, max_tokens=8)


def test_an_everyday_script_gives_the_same_bits_with_no_torch(tiny, llms):
    script = """
import sys
from samebits import LLM, SamplingParams
llm = LLM(model=sys.argv[1], tensor_parallel_size=1, trust_remote_code=True, dtype="half", seed=0,
    swap_space=4, disable_log_stats=True, max_model_len="4K", enable_prefix_caching=None,
    kv_cache_dtype="auto", limit_mm_per_prompt={"image": 1}, device="cpu")
messages = [{"role": "user", "content": "Hi"}]
prompt = llm.get_tokenizer().apply_chat_template(
    messages, tokenize=False, add_generation_prompt=True)
params = SamplingParams(temperature=0, max_tokens=8, best_of=1, logits_processors=None)
for result in llm.generate([prompt] * 2, sampling_params=params, lora_request=None):
    print(result.request_id, result.finished, result.outputs[0].digest, result.fingerprint)
assert not {"torch", "transformers"} & set(sys.modules)
"""
    command = [sys.executable, "-c", script, str(tiny("llama"))]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    (expected,) = llms("llama").chat([user("Hi")], SHORT)
    ending = f"True {expected.outputs[0].digest} {expected.fingerprint}"
    assert printed.splitlines() == [f"0 {ending}", f"1 {ending}"]


@pytest.mark.parametrize(
    ("call", "names"),
    [
        (
            lambda _: LLM("m", tensor_parallel_size=2, swap_space=1, task="reward", top_p=1, x=0),
            ["tensor_parallel_size", "task", "top_p", "x"],
        ),
        (
            lambda _: LLM(
                "m",
                guided_decoding_backend="xgrammar",
                structured_outputs_config={"backend": "auto", "disable_any_whitespace": True},
            ),
            ["structured_outputs_config"],
        ),
        (
            lambda _: SamplingParams(best_of=3, detokenize=True, logits_processors=[id], x=0),
            ["best_of", "logits_processors", "x"],
        ),
        (
            lambda _: GuidedDecodingParams(regex="a", backend="any", structural_tag="{}", x=0),
            ["structural_tag", "x"],
        ),
        (lambda llm: llm.generate("Hi", top_k=1, priority=[0], x=0), ["top_k", "x"]),
        (lambda llm: llm.chat([user("Hi")], do_sample=True, x=0), ["do_sample", "x"]),
    ],
)
def test_one_error_names_every_refused_argument(llms, call, names):
    with pytest.raises(InvalidRequestError) as raised:
        call(llms("llama"))
    assert [line.split("'")[1] for line in str(raised.value).splitlines()] == names
    assert raised.value.param == names[0]


@pytest.mark.parametrize("name", ["banned_token_ids", "top_a", "sum_tokens", "length_decay"])
def test_another_feature_is_not_taken_for_a_misspelling(name):
    with pytest.raises(InvalidRequestError, match=f"has no setting '{name}'$"):
        SamplingParams(**{name: 1})


def test_a_refused_token_is_not_printed():
    with pytest.raises(InvalidRequestError, match="HF_TOKEN") as raised:
        LLM("m", hf_token="hf_secret")
    assert "secret" not in str(raised.value)


def test_older_spellings_make_the_same_params():
    guided = GuidedDecodingParams(json={}, backend="xgrammar", disable_any_whitespace=True)
    params = SamplingParams(n=2, best_of=2, guided_decoding=guided, bad_words=[])
    form = StructuredOutputsParams(json={}, whitespace_pattern="")
    assert params == SamplingParams(n=2, structured_outputs=form)
    assert pickle.loads(pickle.dumps(params)) == copy.deepcopy(params) == params
    with pytest.raises(InvalidRequestError, match="set one"):
        SamplingParams(guided_decoding=guided, structured_outputs=form)


@pytest.mark.parametrize(
    ("given", "count"),
    [("4k", 4000), ("4K", 4096), ("25.6k", 25600), ("1M", 2**20), ("77", 77), (-1, None)],
)
def test_counts_of_tokens(given, count):
    assert EngineSettings(max_model_len=given).max_model_len == count


def test_a_method_that_the_checkpoint_lacks_is_refused(tiny):
    with pytest.raises(InvalidRequestError, match="'awq', but the checkpoint is not stored"):
        LLM(tiny("llama"), device="cpu", quantization="awq_marlin")


def test_every_form_of_a_prompt(llms):
    llm = llms("llama")
    ids = llm.tokenize("Hi there")
    forms = [TextPrompt(prompt="Hi there"), TokensPrompt(prompt_token_ids=ids), ids]
    results = llm.generate(forms, SHORT) + llm.generate(ids, SHORT)
    results += llm.generate(prompt_token_ids=[ids], sampling_params=SHORT)
    assert digests(results) == digests(llm.generate(["Hi there"] * 5, SHORT))
    numbers = [int(result.request_id) for result in results]
    assert numbers == sorted(set(numbers))


class LoadingError(Exception):
    pass


@pytest.fixture
def served(monkeypatch):
    """What a `serve` line would load."""

    def stop(*arguments):
        raise LoadingError(*arguments)

    def run(line):
        with pytest.raises(LoadingError) as raised:
            main(["serve", "--port", "0", *line.split()])
        return raised.value.args

    monkeypatch.setattr(serve, "load_variant", stop)
    return run


@pytest.mark.parametrize(
    "line",
    [
        "a_b/c --max-model-len 4k --dtype half --seed 7",
        "--trust-remote-code a_b/c --max_model_len=4000 --dtype float16 --seed=7 -tp 1 -O3",
        "--tool-call-parser hermes --enable-auto-tool-choice --model a_b/c --max_model_len 4k "
        "--no-enforce-eager --gpu_memory_utilization 0.9 --limit-mm-per-prompt.image 2 "
        "--max-logprobs -1 --tensor-parallel-size=1 --dtype=half --seed 7 --disable-log-requests",
    ],
)
def test_a_serve_line(served, line):
    limits = {"gpu_memory_utilization": 0.9, "limit_mm_per_prompt": {"image": 2}}
    expected = EngineSettings(
        max_model_len=4000, dtype="float16", **limits if "-mm-" in line else {}
    )
    assert served(line) == ("a_b/c", expected, 7)


def test_one_error_names_every_refused_flag(capsys):
    line = "serve m -tp 2 --swap-space 4 --skip-tokenizer-init --ssl_keyfile k --max-model-length 4"
    with pytest.raises(SystemExit, match="2"):
        main(line.split())
    error = capsys.readouterr().err
    for part in ("--tensor-parallel-size set to 2", "--skip-tokenizer-init", "--ssl-keyfile"):
        assert part in error
    assert "did you mean --max-model-len?" in error and "swap" not in error


@pytest.mark.parametrize(
    ("flags", "answers"),
    [
        (["--choice", "--a_b", "--choice=c_d, e"], {"--a_b", "c_d, e"}),
        (["--regex", "[12]x"], {"1x", "2x"}),
    ],
)
def test_choice_and_regex(tiny, capsys, tmp_path, flags, answers):
    (source := tmp_path / "in.jsonl").write_text('{"prompt": "Hi"}\n')
    target, shared = tmp_path / "out.jsonl", [str(tiny("llama")), "--device=cpu", *flags]
    for line in (["generate", *shared, "Hi"], ["batch", *shared, "-i", source, "-o", target]):
        with pytest.raises(SystemExit, match="0"):
            main(list(map(str, line)))
    assert {capsys.readouterr().out.strip(), json.loads(target.read_text())["text"]} <= answers


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--choice a --regex b", "only one of --choice and --regex"),
        *[(f"--choice a{gap}b", "Repeat") for gap in ",| "],
        ("--regex=", "--regex is empty"),
    ],
)
def test_a_doubtful_constraint_is_refused(capsys, flags, message):
    with pytest.raises(SystemExit, match="2"):
        main(["generate", "m", "Hi", *flags.split()])
    assert message in capsys.readouterr().err


def test_a_job_records_the_new_fields_only_when_they_are_set(llms, tmp_path):
    (source := tmp_path / "in.jsonl").write_text('{"prompt": "Hi"}\n')
    llm, asked = llms("llama"), {"max_tokens": 3, "allowed_token_ids": [70]}
    run_batch(llm, source, target := tmp_path / "out.jsonl", SamplingParams(**asked))
    manifest = json.loads((tmp_path / "out.jsonl.manifest.json").read_text())
    assert manifest["settings"]["sampling_params"] == asked
    assert json.loads(target.read_text())["text"] == llm.detokenize([70] * 3)
    with pytest.raises(InvalidRequestError, match="bad_words was unset"):
        run_batch(llm, source, target, SamplingParams(**asked, bad_words=["a"]))


def test_a_key_of_our_own_flag_is_not_dropped(served, capsys):
    keyed = "m --mm-processor-kwargs.max_pixels 100"
    assert served(keyed)[1].mm_processor_kwargs == {"max_pixels": 100}
    with pytest.raises(SystemExit, match="2"):
        served(keyed + " --mm-processor-kwargs {}")
    assert "either whole or key by key" in capsys.readouterr().err


def test_a_list_of_sizes_is_passed_over_whole(served):
    assert served("--cudagraph-capture-sizes 1 2 4 m")[0] == "m"


def test_a_constraint_under_an_older_name_is_kept():
    expected, later = SamplingParams(structured_outputs={"regex": "a"}), SamplingParams()
    later.guided_decoding = GuidedDecodingParams(regex="a")
    assert later == expected == SamplingParams(guided_regex="a", guided_json=None)
    assert later.guided_decoding is later.structured_outputs
    with pytest.raises(InvalidRequestError, match=r"guided_regex .* set one"):
        SamplingParams(guided_regex="a", structured_outputs={"regex": "b"})
