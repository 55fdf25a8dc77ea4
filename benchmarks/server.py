"""What serving costs: throughput beside the Python API's, and memory over many requests.

python -m benchmarks.server [--only throughput|memory]
"""

import argparse
import asyncio
import base64
import contextlib
import io
import itertools
import json
import random
import subprocess
import sys
import threading
from collections.abc import Iterable, Iterator
from typing import Any

import psutil
from PIL import Image

from benchmarks.common import SMOLLM, alternate, random_prompts
from samebits import LLM, SamplingParams

Json = dict[str, Any]


@contextlib.contextmanager
def serving(model: str, *flags: str) -> Iterator[tuple[int, psutil.Process]]:
    """`samebits serve` in its own process, on a free loopback port."""
    command = [sys.executable, "-m", "samebits", "serve", model, "--port", "0", *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            for line in process.stderr:
                if "API at" in line:
                    break
                print(line, end="", file=sys.stderr)
            else:
                sys.exit("the server did not start")
            threading.Thread(target=process.stderr.read, daemon=True).start()
            yield int(line.rpartition(":")[2].partition("/")[0]), psutil.Process(process.pid)
        finally:
            process.terminate()


async def post(port: int, body: Json) -> bytes:
    """A bare client, since it shares its cores with the server. One with `leaves` hangs up."""
    path = "/v1/chat/completions" if "messages" in body else "/v1/completions"
    leaves = body.pop("leaves", False)
    content = json.dumps(body).encode()
    head = f"POST {path} HTTP/1.0\r\nHost: localhost\r\nContent-Length: {len(content)}\r\n\r\n"
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    with contextlib.closing(writer):
        writer.write(head.encode() + content)
        return await (reader.readline() if leaves else reader.read())


def send_all(port: int, bodies: Iterable[Json], clients: int) -> list[bytes]:
    async def client() -> None:
        for index, body in waiting:
            responses[index] = await post(port, body)

    async def everyone() -> None:
        await asyncio.gather(*(client() for _ in range(clients)))

    waiting, responses = enumerate(bodies), {}
    asyncio.run(everyone())
    return [responses[index] for index in sorted(responses)]


def digest_in(response: bytes) -> str:
    return response.partition(b'"digest":"')[2][:64].decode()


def throughput(options: argparse.Namespace) -> None:
    prompts = random_prompts([options.prompt_tokens] * options.clients)
    settings = {"max_tokens": options.max_tokens, "ignore_eos": True, "temperature": 1, "seed": 0}
    digests = set()

    def python() -> None:
        results = llm.generate(prompts, SamplingParams(**settings), use_tqdm=False)
        digests.add(tuple(result.outputs[0].digest for result in results))

    def http(stream: bool) -> None:
        bodies = [{"prompt": p["prompt_token_ids"], "stream": stream, **settings} for p in prompts]
        digests.add(tuple(map(digest_in, send_all(port, bodies, options.clients))))

    # Without the prefix cache, every round does the same work.
    with (
        LLM(options.model, enable_prefix_caching=False) as llm,
        serving(options.model, "--no-enable-prefix-caching") as (port, _),
    ):
        llm.generate("Warm up", SamplingParams(**settings | {"max_tokens": 2}), use_tqdm=False)
        send_all(port, [{"prompt": "Warm up", **settings, "max_tokens": 2}], 1)
        ways = {"Python": python, "HTTP": lambda: http(False), "HTTP, streamed": lambda: http(True)}
        seconds = alternate(ways, options.rounds)
    if len(digests) != 1:
        sys.exit("the ways in gave different digests")
    tokens = options.clients * options.max_tokens
    print("| Way in | Seconds | Generated tokens/s | Share of Python's |\n|---|---|---|---|")
    for name, own in seconds.items():
        print(f"| {name} | {own:.2f} | {tokens / own:.0f} | {seconds['Python'] / own:.0%} |")


def mixed_traffic(with_images: bool) -> Iterator[Json]:
    rng = random.Random(0)
    for number in itertools.count():
        body = {"prompt": rng.choices(range(200), k=rng.randint(1, 17)), "max_tokens": 2}
        question = [{"type": "text", "text": str(number)}]
        if with_images and number % 5 == 4:
            Image.frombytes("RGB", (64, 64), rng.randbytes(64 * 64 * 3)).save(
                file := io.BytesIO(), "PNG"
            )
            url = "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
            question.append({"type": "image_url", "image_url": {"url": url}})
        yield [
            body | {"echo": True, "logprobs": 5, "prompt": body["prompt"][:3]},
            body | {"stream": True, "structured_outputs": {"regex": f"[a-z]{{9}}{number}"}},
            body | {"stream": True, "max_tokens": 1000, "leaves": True},
            body | {"top_p": 2},
            {"messages": [{"role": "user", "content": question}], "max_tokens": 2},
        ][number % 5]


def memory(options: argparse.Namespace) -> None:
    """The cache is small, so that it is full, and all its pages are touched, from the first row."""
    traffic, part = mixed_traffic(options.images), options.requests // 5
    with serving(options.model, "--kv-cache-tokens", "1024") as (port, process):
        print("| Requests | Resident MB |\n|---|---|")
        for done in range(part, options.requests + 1, part):
            responses = send_all(port, itertools.islice(traffic, part), options.clients)
            if (statuses := {response.split()[1] for response in responses}) != {b"200", b"400"}:
                sys.exit(f"unexpected statuses: {statuses}")
            print(f"| {done:,} | {process.memory_info().rss / 1e6:.1f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOLLM)
    parser.add_argument("--only", choices=["throughput", "memory"])
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--prompt-tokens", type=int, default=32)
    parser.add_argument("--max-tokens", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--requests", type=int, default=2000, help="for the memory run")
    parser.add_argument("--images", action="store_true", help="in the memory run's chats")
    options = parser.parse_args()
    for measure in (throughput, memory):
        if options.only in (None, measure.__name__):
            measure(options)


if __name__ == "__main__":
    main()
