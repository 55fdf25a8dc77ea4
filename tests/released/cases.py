"""What was asked of the release, and is asked again of today's code. Only public names are used."""

import contextlib
import inspect
import io
import os
import re
import socket
import subprocess
import sys
import time
from unittest import mock

import httpx

import samebits
import samebits.cli
from samebits import LLM, SamplingParams
from tests.released.checkpoints import hash_bytes, picture

DTYPES = ("auto", "float32")
LIBRARIES = ("pillow", "tokenizers", "llguidance")  # whose versions a fingerprint holds
COMMANDS = ("generate", "chat", "serve", "batch", "check", "replay")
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
}


def answers(folder, dtype):
    """The engine's fingerprint, and the digests of each kind of request."""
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
    with LLM(folder, device="cpu", dtype=dtype, kv_cache_tokens=4096) as llm:
        results = {
            "greedy": llm.generate("The same bits, alone or in a batch.", greedy, use_tqdm=False),
            "sampled": llm.generate("Once upon a time", sampled, use_tqdm=False),
            "scored": llm.generate(long_prompt, scored, use_tqdm=False),
            "chat": llm.chat(chat, sampled, use_tqdm=False),
        }
        if (folder / "preprocessor_config.json").exists():
            parts = [{"type": "image", "image": picture(*size)} for size in ((48, 24), (13, 31))]
            content = [*parts, {"type": "text", "text": "Compare them."}]
            shown = [{"role": "user", "content": content}]
            results["images"] = llm.chat(shown, greedy, use_tqdm=False)
        digests = {case: [o.digest for o in result.outputs] for case, [result] in results.items()}
        return {"fingerprint": llm.fingerprint, "parts": llm.fingerprint.parts, "digests": digests}


def command(*arguments):
    """The exit status and standard output of `samebits`, run in this process."""
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        try:
            samebits.cli.main([str(argument) for argument in arguments])
        except SystemExit as stop:
            return stop.code, printed.getvalue()
    return 0, printed.getvalue()


def batch(job, model, source, target, *more):
    flags = [*JOBS[job][1], "--device", "cpu", *more]
    return command("batch", model, "-i", source, "-o", target, *flags)[0]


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
        "/tokenize": {"prompt": "Hi"},
        "/detokenize": {"tokens": [1]},
    }
    return client.request(method, path.format(name="tiny"), json=bodies.get(path)).status_code
