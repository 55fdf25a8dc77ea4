"""Build the wheel, install it into a clean environment, and use it from outside the checkout,
with no model downloaded."""

import argparse
import contextlib
import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
import tomllib
import urllib.request
import venv
from collections.abc import Iterator
from pathlib import Path

from bootstrap import ROOT, python_of

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
PAGE = ROOT / "src/samebits/server/page"
QUESTIONS = ["Is the sea salty?", "Is snow warm?"]
SCHEMA = {"type": "object", "properties": {"yes": {"type": "boolean"}}, "required": ["yes"]}
SCHEMA["additionalProperties"] = False
PATIENCE = 900  # seconds for a step, which may download the model and compile kernels


def call(*command: object) -> None:
    print("$", *command, flush=True)
    subprocess.run([str(word) for word in command], check=True, timeout=PATIENCE)


def floors() -> list[str]:
    """Each requirement, pinned to the lowest version that it allows."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    return [re.sub(r">=([\w.]+)[^;]*", r"==\1", each) for each in project["dependencies"]]


def install(pins: list[str]) -> Path:
    venv.create("venv", with_pip=True)
    python = python_of(Path("venv").resolve())
    call(python, "-m", "pip", "wheel", "--quiet", "--no-deps", ROOT)
    call(python, "-m", "pip", "install", "--quiet", *Path().glob("samebits-*.whl"), *pins)
    return python


def check_pull_and_list(samebits: Path) -> None:
    call(samebits, "pull", MODEL, EMBEDDER)
    listed = subprocess.check_output([samebits, "list", "--json"], timeout=PATIENCE)
    found = [
        (each["name"], each["task"], each["runs"]) for each in map(json.loads, listed.splitlines())
    ]
    assert found == [(MODEL, "generate", True), (EMBEDDER, "embed", True)], listed


def check_batch_job(samebits: Path) -> str:
    """Gives the digest of the first answer."""
    Path("rows.csv").write_text("\n".join(["prompt", *QUESTIONS]), encoding="utf-8")
    Path("schema.json").write_text(json.dumps(SCHEMA), encoding="utf-8")
    flags = "-i rows.csv -o answers.jsonl --json-schema schema.json --temperature 0 --max-tokens 30"
    call(samebits, "batch", MODEL, *flags.split())
    lines = Path("answers.jsonl").read_text(encoding="utf-8").splitlines()
    answers = [json.loads(line) for line in lines]
    assert [type(json.loads(each["text"])["yes"]) for each in answers] == [bool, bool], answers
    return answers[0]["digest"]


def check_reranking(samebits: Path) -> None:
    """Users get a newer tokenizers than the tests do, and it frames a pair."""
    rows = ["query,document", "Is the sea salty?,Sea water has salt.", "Is the sea salty?,Snow."]
    Path("pairs.csv").write_text("\n".join(rows), encoding="utf-8")
    call(samebits, "batch", RERANKER, "-i", "pairs.csv", "-o", "scores.jsonl")
    lines = Path("scores.jsonl").read_text(encoding="utf-8").splitlines()
    fitting, other = (json.loads(line)["score"] for line in lines)
    assert fitting > 0 > other, lines


@contextlib.contextmanager
def serving(samebits: Path, *models: str) -> Iterator[str]:
    """Gives its address."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]

    def is_ready() -> bool:
        try:
            socket.create_connection(("127.0.0.1", port)).close()
        except ConnectionRefusedError:
            return False
        return True

    with subprocess.Popen([samebits, "serve", *models, "--port", str(port)]) as server:
        try:
            deadline = time.monotonic() + PATIENCE
            while not is_ready():
                assert server.poll() is None and time.monotonic() < deadline, "it did not start"
                time.sleep(0.5)
            yield f"http://127.0.0.1:{port}"
        finally:
            server.kill()


def check_page_and_chat(url: str, digest: str) -> None:
    def fetch(path: str, body: object = None) -> bytes:
        data, headers = body and json.dumps(body).encode(), {"Content-Type": "application/json"}
        request = urllib.request.Request(url + path, data, headers)
        with urllib.request.urlopen(request, timeout=PATIENCE) as response:
            return response.read()

    assert fetch("/") == (PAGE / "index.html").read_bytes()
    for file in PAGE.rglob("*"):
        if file.suffix in (".js", ".css", ".svg"):
            assert fetch(f"/page/{file.relative_to(PAGE).as_posix()}") == file.read_bytes()
    shape = {"type": "json_schema", "json_schema": {"name": "answer", "schema": SCHEMA}}
    body = {"model": MODEL, "messages": [{"role": "user", "content": QUESTIONS[0]}]}
    body |= {"response_format": shape, "temperature": 0, "max_tokens": 30}
    answer = json.loads(fetch("/v1/chat/completions", body))
    assert answer["choices"][0]["digest"] == digest, answer


def check_retrieval(python: Path, url: str) -> None:
    """It comes last, so that nothing else can lean on what LangChain installs."""
    call(python, "-m", "pip", "install", "--quiet", "langchain-openai")
    chain = [python, ROOT / "scripts" / "retrieval_chain.py", f"{url}/v1", MODEL, EMBEDDER]
    answer = subprocess.check_output(chain, text=True, timeout=PATIENCE)
    print(answer)
    assert "blue flowerpot" in answer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--floors", action="store_true", help="with the oldest dependencies; needs Python 3.11"
    )
    pins = floors() if parser.parse_args().floors else []
    os.environ.pop("PYTHONPATH", None)
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        os.environ |= dict.fromkeys(["HF_HUB_CACHE", "OLLAMA_MODELS"], str(Path(folder, "models")))
        os.environ["no_proxy"] = f"127.0.0.1,{os.environ.get('no_proxy', '')}"
        python = install(pins)
        call(python, "-m", "samebits.audit.known_answers")
        samebits = python.with_stem("samebits")
        check_pull_and_list(samebits)
        digest = check_batch_job(samebits)
        check_reranking(samebits)
        with serving(samebits, MODEL, EMBEDDER) as url:
            check_page_and_chat(url, digest)
            check_retrieval(python, url)
    print("The wheel works.", file=sys.stderr)


if __name__ == "__main__":
    main()
