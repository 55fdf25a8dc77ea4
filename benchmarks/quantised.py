"""Quantised speed and memory beside the fastest peer, on the same files.

    python -m benchmarks.quantised [WORKLOAD ...] [--types Q4_K_M,Q4_0,Q8_0] [--ik FOLDER]

The files are SmolLM2-1.7B-Instruct, converted and quantised by llama.cpp's own programs. FOLDER
holds ik_llama.cpp's `llama-batched-bench`. Prefix caching is off, and so is speculation but in
`drafted`.
"""

import argparse
import functools
import json
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

from benchmarks import ik_llama_cpp, limits, llama_cpp
from benchmarks.common import SMOLLM, alternate, random_prompts
from benchmarks.workloads import engine, fixed, folder
from samebits import LLM
from samebits.util import machine

MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
Shape = tuple[int, int, int]  # requests, tokens in, tokens out
SHAPES = {"batch": (16, 64, 32), "single": (1, 128, 64), "long_prompt": (1, 2048, 32)}
_QUESTIONS = (
    "Write a short story about a lighthouse keeper.",
    "Explain how vaccines work.",
    "Write a letter to a friend about a summer spent in the mountains.",
)
_PEAK = """
import json, os, sys
from samebits import LLM, SamplingParams
llm = LLM(sys.argv[1], device="cpu", kv_cache_tokens=1024)
prompt = {"prompt_token_ids": list(range(1000, 2000))}
llm.generate(prompt, SamplingParams(max_tokens=1))
cache = 1024 * llm._variant.engine.model.footprint.bytes_for(1, 1, 0)
peak = next(line for line in open("/proc/self/status") if line.startswith("VmHWM")).split()[1]
print(json.dumps([1024 * int(peak), cache]), flush=True)
os._exit(0)
"""


def peers(file: Path, shape: Shape, ik: Path | None) -> dict[str, Callable[[], float]]:
    """Each at its fastest setting in a smaller trial. `ik` has ik_llama.cpp's programs."""
    threads, (requests, prompt, new) = machine.usable_cores(), shape
    settings = [llama_cpp.Setting(file.stem, flash) for flash in ("on", "off")]
    engines = [{f"llama.cpp, {s}": functools.partial(llama_cpp.run, file, s) for s in settings}]
    if ik:
        run = functools.partial(ik_llama_cpp.run, ik, file)
        engines.append(
            {f"ik_llama.cpp, {s}": functools.partial(run, s) for s in ik_llama_cpp.SETTINGS}
        )
    trial, chosen = (threads, min(requests, 8), min(prompt, 1024), min(new, 16)), {}
    for runs in engines:
        trials = alternate({name: functools.partial(runs[name], *trial) for name in runs}, rounds=1)
        best = min(trials, key=trials.__getitem__)
        chosen[best] = functools.partial(runs[best], threads, *shape)
    return chosen


def report(title: str, seconds: dict[str, float]) -> None:
    own = seconds.pop("samebits")
    others = (f"{other} {each:.2f} s, {each / own:.2f}x" for other, each in seconds.items())
    print(f"{title}: {own:.2f} s; {'; '.join(others)}", flush=True)


def throughput(
    file: Path, shape: Shape, rounds: int, ik: Path | None = None, with_16_bits: bool = False
) -> None:
    requests, prompt, new = shape
    prompts, llm = random_prompts([prompt] * requests), engine(str(file))
    contenders = peers(file, shape, ik)
    contenders["samebits"] = lambda: llm.generate(prompts, fixed(new), use_tqdm=False)
    if with_16_bits:
        dense = engine(MODEL)
        contenders["16 bits"] = lambda: dense.generate(prompts, fixed(new), use_tqdm=False)
    report(f"{file.stem}, {requests} x {prompt} in, {new} out", alternate(contenders, rounds))


def drafted(file: Path, rounds: int, ik: Path | None) -> None:
    """Greedy prose, one request at a time, prompts included. The peers have no draft model."""
    small = llama_cpp.quantised(folder(SMOLLM), "SmolLM2-135M", "Q8_0")
    plain = engine(str(file))
    llm = LLM(file, device="cpu", enable_prefix_caching=False, draft_model=small)
    for question in _QUESTIONS:
        chat = [{"role": "user", "content": question}]
        (result,), (expected,) = (each.chat(chat, fixed(128)) for each in (llm, plain))
        assert result.outputs == expected.outputs
        contenders = peers(file, (1, len(result.prompt_token_ids), 128), ik)
        contenders["samebits"] = functools.partial(llm.chat, chat, fixed(128))
        contenders["without drafts"] = functools.partial(plain.chat, chat, fixed(128))
        report(f"{file.stem}, {question!r}", alternate(contenders, rounds))
    counters = llm._variant.engine.counters
    print(f"  {counters.accepted_tokens / counters.drafted_tokens:.0%} of guesses were right")


def decoding(file: Path, rounds: int) -> None:
    """The share of the bandwidth: 63 steps, each of which reads the file and the cache once."""
    threads, (prompt,), llm = machine.usable_cores(), random_prompts([128]), engine(str(file))
    read = 63 * (file.stat().st_size + 160 * llm._variant.engine.model.footprint.bytes_for(1, 1, 0))

    def ours() -> float:
        times: list[float] = []
        request = llm._variant.prepare_raw(prompt, fixed(64))
        llm._variant.submit(request, lambda _: times.append(time.perf_counter())).result()
        return times[-1] - times[0]

    contenders: dict[str, Callable[[], object]] = {"samebits": ours}
    for flash in ("on", "off"):
        run = functools.partial(llama_cpp.run, file, llama_cpp.Setting(file.stem, flash), threads)
        contenders[f"llama.cpp, {flash}"] = functools.partial(run, 1, 128, 64, part="t_tg")
    seconds = alternate(contenders | {"limit": lambda: read / limits.bandwidth(threads)}, rounds)
    limit = seconds.pop("limit")
    shares = "; ".join(f"{n} {63 / s:.1f} tokens/s, {limit / s:.0%}" for n, s in seconds.items())
    print(f"{file.stem} decoding: {shares} of {read / limit / 1e9:.1f} GB/s", flush=True)


def memory(file: Path) -> None:
    """The peak, on a prompt that fills the cache."""
    command = [sys.executable, "-c", _PEAK, str(file)]
    peak, cache = json.loads(subprocess.run(command, check=True, capture_output=True).stdout)
    sizes = {"file": file.stat().st_size, "cache": cache, "peak": peak}
    print(f"{file.stem}:", ", ".join(f"{name} {size / 1e9:.2f} GB" for name, size in sizes.items()))


def main() -> None:
    names = [*SHAPES, "drafted", "decoding", "memory"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=", ".join(names))
    parser.add_argument("--types", default="Q4_K_M,Q4_0,Q8_0")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--ik", type=Path, metavar="FOLDER")
    parser.add_argument("--16-bits", dest="dense", action="store_true", help="time those too")
    arguments = parser.parse_args()
    if unknown := set(arguments.workloads) - set(names):
        parser.error(f"no such workload: {', '.join(unknown)}")
    for kind in arguments.types.split(","):
        file = llama_cpp.quantised(folder(MODEL), "SmolLM2-1.7B", kind)
        for name in arguments.workloads or names:
            if name in SHAPES:
                throughput(file, SHAPES[name], arguments.rounds, arguments.ik, arguments.dense)
            elif name == "drafted":
                drafted(file, arguments.rounds, arguments.ik)
            elif name == "decoding":
                decoding(file, arguments.rounds)
            else:
                memory(file)


if __name__ == "__main__":
    main()
