"""What is recorded, and asked again of today's code. Only public names are used."""

import contextlib
import inspect
import io
import os
import re
import socket
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import httpx

import samebits
import samebits.cli
from samebits import LLM, SamplingParams, StructuredOutputsParams
from tests.released import checkpoints
from tests.released.checkpoints import hash_bytes, picture
from tests.support.readers import READERS, ask

_LLAMAS = ("llama", "qwen2", "llama4_text", "mllama", "llama4", "idefics3")
FAMILIES = (
    *_LLAMAS,
    *("mistral", "smollm3", "qwen3", "qwen3_moe", "qwen3_vl", "qwen3_vl_moe", "gemma3"),
    *("gemma3_text", "qwen3_5", "qwen3_5_moe", "qwen3_5_text", "qwen3_5_moe_text"),
    *("mistral3", "qwen2_5_vl", "gemma4_text", "gemma4_moe", "gpt_oss"),
    *("gemma4", "gemma4_unified"),
)
_SETTINGS = {"float32": {"dtype": "float32"}, "int8": {"quantization": "int8"}}
_QUANTISED = ("awq", "gptq", "nf4", "fp8", "compressed")
_IN_GGUF = ("llama", "qwen2", "llama4_text", "mistral", "qwen3", "gemma3_text", "qwen3_5_moe_text")
# A layout, and after a colon its setting, adapter or format. `wide` is a Llama that fills blocks.
CASES = (
    *FAMILIES,
    *(f"{name}:float32" for name in _LLAMAS),
    *("llama:lora", "llama:dora", "llama:int8", "qwen3_moe:int8"),
    *(f"{name}:gguf-BF16" for name in _IN_GGUF),
    *("gemma4_text:gguf-BF16", "gpt_oss:gguf-BF16", "gemma4_moe:int8"),
    *(f"wide:{form}" for form in ("gguf-Q8_0", "gguf-Q4_0", *_QUANTISED)),
    *("bert-pooled", "bert-score", "distilbert-classify", "mpnet-embed", "mpnet-embed:int8"),
    *("modernbert-score", "modernbert-score:int8", "qwen3-score", "gemma-embed"),
)
_LIBRARIES = ("pillow", "tokenizers", "llguidance")  # whose versions a fingerprint holds
_SCHEMA = {
    "type": "object",
    "properties": {"colour": {"enum": ["red", "green", "blue"]}, "round": {"type": "boolean"}},
    "required": ["colour", "round"],
    "additionalProperties": False,
}

# By the name of its input: a job's model, its flags, and how many rows its first half has.
JOBS = {
    "mixed.jsonl": ("mllama", ["--temperature", "0.9", "--max-tokens", "12", "--seed", "5"], 5),
    "products.csv": (
        "idefics3",
        [
            *("--id-column", "sku", "--image-column", "photo", "--system", "Be brief."),
            *("--template", "Name the {title}.", "--temperature", "0", "--max-tokens", "10"),
        ],
        3,
    ),
    "openai.jsonl": ("qwen2", ["--seed", "3"], 2),
    "reviews.csv": ("llama", ["--template", "Judge: {review}", "--choice=good", "--choice=bad"], 2),
    "tuned.jsonl": ("llama", ["--lora-column", "adapter", "--lora-modules", "a=lora"], 2),
}


def answers(case, parent):
    """The digests of each kind of request, and the fingerprint's parts that no library decides."""
    name, _, variant = case.partition(":")
    model = base = checkpoints.write_checkpoint(name, parent / name)
    unstable = _LIBRARIES
    if variant in ("lora", "dora"):
        model = checkpoints.write_adapter(variant, base, parent / variant)
    elif variant.startswith("gguf-"):
        model = checkpoints.write_gguf(variant.removeprefix("gguf-"), base, parent / "model.gguf")
        unstable = (*_LIBRARIES, "weights")  # a library lays out the file
    elif variant in _QUANTISED:
        model = checkpoints.write_quantised(variant, base, parent)
        unstable = (*_LIBRARIES, "weights", "config")
    with LLM(model, device="cpu", kv_cache_tokens=4096, **_SETTINGS.get(variant, {})) as llm:
        if name in READERS:
            digests = {"vectors": [result.digest for result in ask(llm, READERS[name].task)]}
        else:
            digests = _digests(llm, takes_images=(base / "preprocessor_config.json").exists())
    return {
        "parts": {k: v for k, v in llm.fingerprint.parts.items() if k not in unstable},
        "digests": digests,
    }


def _digests(llm, takes_images):
    asked = SamplingParams(thinking_token_budget=3)
    chat, labels = [{"role": "user", "content": "Hi"}], ["1", "10", "yes", "not sure"]
    digests = {
        kind: [o.digest for o in r.outputs] for kind, [r] in _results(llm, takes_images).items()
    }
    return digests | {"labels": [llm.choose(chat, labels, asked, use_tqdm=False)[0].digest]}


def _results(llm, takes_images):
    greedy = SamplingParams(temperature=0, max_tokens=24, ignore_eos=True)
    sampled = SamplingParams(
        n=2,
        seed=7,
        temperature=1.3,
        top_k=40,
        top_p=0.9,
        min_p=0.03,
        presence_penalty=0.3,
        frequency_penalty=0.2,
        repetition_penalty=1.1,
        max_tokens=24,
    )
    scored = SamplingParams(temperature=0, max_tokens=4, prompt_logprobs=0)
    turns = [("system", "Be brief."), ("user", "Hi"), ("assistant", "Yes?"), ("user", "Café 東京")]
    chat = [{"role": role, "content": content} for role, content in turns]
    long_prompt = {"prompt_token_ids": list(hash_bytes("prompt", 300))}
    structured = StructuredOutputsParams(json=_SCHEMA)
    typed = SamplingParams(temperature=0, max_tokens=24, structured_outputs=structured)
    tools = [{"type": "function", "function": {"name": "paint", "parameters": _SCHEMA}}]
    results = {
        "greedy": llm.generate("The same bits, alone or in a batch.", greedy, use_tqdm=False),
        "sampled": llm.generate("Once upon a time", sampled, use_tqdm=False),
        "scored": llm.generate(long_prompt, scored, use_tqdm=False),
        "chat": llm.chat(chat, sampled, use_tqdm=False),
        "schema": llm.chat(chat, typed, use_tqdm=False),
        "tools": llm.chat(chat, sampled, tools=tools, tool_choice="required", use_tqdm=False),
    }
    if takes_images:
        parts = [{"type": "image", "image": picture(*size)} for size in ((48, 24), (13, 31))]
        content = [*parts, {"type": "text", "text": "Compare them."}]
        results["images"] = llm.chat([{"role": "user", "content": content}], greedy, use_tqdm=False)
    return results


def command(*arguments):
    """The exit status and standard output of `samebits`, run in this process."""
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        try:
            samebits.cli.main([str(argument) for argument in arguments])
        except SystemExit as stop:
            return stop.code, printed.getvalue()
    return 0, printed.getvalue()


def write_job_models():
    """In the working folder, since manifests repeat the paths."""
    for name in {model for model, _, _ in JOBS.values()}:
        checkpoints.write_checkpoint(name, Path(name))
    checkpoints.write_adapter("lora", "llama", Path("lora"))


def batch(source, target, *more):
    """The exit status of the job that has this input."""
    model, flags, _ = JOBS[source.name]
    return command("batch", model, "-i", source, "-o", target, *flags, "--device", "cpu", *more)[0]


def flags(*subcommand):
    """Those that start a line of the help."""
    with mock.patch.dict(os.environ, COLUMNS="300"):
        text = re.sub(r"\x1b\[[\d;]*m", "", command(*subcommand, "--help")[1])
    starts = re.findall(r"^[│| *]+((?:--?[a-z][a-z-]* +)+)", text, re.MULTILINE)
    return sorted(" ".join(starts).split())


def public(name):
    """Such as `LLM`, `LLM.chat` or `ray.Predictor`."""
    import samebits.ray  # only here, so that digests can be checked without Ray

    found = samebits
    for part in name.split("."):
        found = getattr(found, part)
    return found


def arguments(name):
    """The names that may be given by position, and every default."""
    listed = inspect.signature(public(name)).parameters.values()
    defaults = {p.name: p.default for p in listed if p.default is not p.empty}
    return {
        "positional": [p.name for p in listed if p.kind is p.POSITIONAL_OR_KEYWORD],
        "defaults": {k: v for k, v in defaults.items() if isinstance(v, str | int | None)},
    }


@contextlib.contextmanager
def serving(folder):
    """A client of `samebits serve`, whose model is called `tiny`."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    options = ["--device", "cpu", "--port", str(port), "--served-model-name", "tiny"]
    with (
        subprocess.Popen([sys.executable, "-m", "samebits", "serve", folder, *options]) as server,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=240, trust_env=False) as client,
    ):
        try:
            while True:
                assert server.poll() is None, "the server ended"
                with contextlib.suppress(httpx.ConnectError):
                    client.get("/health")
                    break
                time.sleep(0.1)
            yield client
        finally:
            server.kill()


def status(client, route):
    """Of a valid request to a route such as `POST /tokenize`."""
    method, path = route.split()
    short = {"model": "tiny", "max_tokens": 1}
    bodies = {
        "/v1/chat/completions": short | {"messages": [{"role": "user", "content": "Hi"}]},
        "/v1/completions": short | {"prompt": "Hi"},
        "/v1/responses": {"model": "tiny", "input": "Hi", "max_output_tokens": 1},
        "/tokenize": {"prompt": "Hi"},
        "/detokenize": {"tokens": [1]},
    }
    return client.request(method, path.format(name="tiny"), json=bodies.get(path)).status_code
