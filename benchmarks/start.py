"""Seconds from the start of a warm process to its first token.

    python -m benchmarks.start [--ik FOLDER] [--rounds 9]

FOLDER holds ik_llama.cpp's `llama-cli`. It is run as it comes, and with the flags that start it
soonest. Every process continues the same text by one token.
"""

import argparse
import compileall
import functools
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path

import samebits
from benchmarks import ik_llama_cpp, llama_cpp
from benchmarks.common import alternate
from benchmarks.quantised import MODEL
from benchmarks.random_model import SHAPES, random_q4_k_m
from benchmarks.workloads import folder
from samebits.util import machine
from samebits.util.user_cache import cache_folder

_TEXT = "The tides rise and fall because"
_TEXT_FOR_8B = " w w w w w w"  # as many tokens, in its made-up vocabulary


def first_output(command: Sequence[object]) -> float:
    start = time.perf_counter()
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(list(map(str, command)), cwd=ik_llama_cpp.LOGS, **pipes) as process:
        assert process.stdout.read(1), f"{command} printed nothing"
        seconds = time.perf_counter() - start
        process.communicate()
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ik", type=Path, metavar="FOLDER")
    parser.add_argument("--rounds", type=int, default=9)
    arguments = parser.parse_args()
    compileall.compile_dir(Path(samebits.__file__).parent, quiet=1)  # as pip does
    small = llama_cpp.quantised(folder(MODEL), "SmolLM2-1.7B", "Q4_K_M")
    large = random_q4_k_m(SHAPES["8B"], cache_folder("benchmarks") / "8B-Q4_K_M.gguf")
    commands: dict[str, list[object]] = {}
    for name, file, text in [("1.7B", small, _TEXT), ("8B", large, _TEXT_FOR_8B)]:
        ours = [sys.executable, "-m", "samebits", "generate", file, text, "--raw", "--max-tokens=1"]
        commands[f"samebits, {name}"] = ours
        commands[f"samebits, {name}, no weight cache"] = [*ours, "--weight-cache-bytes=0"]
        if arguments.ik:
            flags = ["-p", text, "-n", 1, "-t", machine.usable_cores(), "--no-display-prompt"]
            theirs = [arguments.ik.resolve() / "llama-cli", "-m", file, *flags]
            commands[f"ik_llama.cpp, {name}, soonest"] = [*theirs, "-c", 512, "--no-warmup"]
            if file == small:  # it would allocate the other's whole context, of 17 GB
                commands[f"ik_llama.cpp, {name}"] = theirs
    contenders = {name: functools.partial(first_output, each) for name, each in commands.items()}
    alternate(contenders, 1)
    for name, seconds in alternate(contenders, arguments.rounds).items():
        print(f"{name}: {seconds:.2f} s")


if __name__ == "__main__":
    main()
