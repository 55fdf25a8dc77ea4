"""A projection, not a measurement, of a workload's time on many threads.

    python -m benchmarks.projection [REQUESTS PROMPT NEW] [--model FILE] [--threads 16] [--rounds 3]

The engine cuts its work as it would for that many threads, and one thread runs and times each task.
A simulation then hands the tasks to whichever thread is free. It adds the measured delay of waking
each thread, and assumed costs of a task and a barrier. Python's time stays serial. Memory is taken
to keep up, and a thread to be as fast as one alone, so a real machine will fall somewhat short.

As a check, it also projects to one thread and to the cores here. A shared machine's speed changes
by the second, so each program of launches is timed in both ways by turns.
"""

import argparse
import ctypes
import heapq
import statistics
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from benchmarks import llama_cpp
from benchmarks.common import random_prompts
from benchmarks.quantised import MODEL
from benchmarks.workloads import fixed, folder
from samebits import LLM, Device
from samebits.device.cpu import launcher
from samebits.device.cpu.memory import huge_pages, start_of
from samebits.util import machine

_Entry = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_void_p, ctypes.c_void_p)
_TASK_SECONDS, _BARRIER_SECONDS = 1e-7, 2e-6  # a cache line between cores, and one to all of them

Stages = list[list[float]]
"""The seconds of a program's tasks, between one barrier and the next."""


class TimedWorkers(launcher.Workers):
    """They run every program several times, which leaves the same results."""

    def __init__(self, threads: int, rounds: int) -> None:
        self.threads, self._rounds, self._own_scratch = threads, rounds, huge_pages(1 << 24)
        self._real = launcher.Workers(threads) if threads <= machine.usable_cores() else None
        self.reset()

    def reset(self) -> None:
        self.programs: list[Stages] = []
        self.real_seconds = self.own_seconds = 0.0

    def run(self, program: Any, scratch_bytes: int) -> None:
        began, timed, real = time.perf_counter(), [], []
        for _ in range(self._rounds):
            timed.append(self._time_tasks(program))
            if self._real:
                start = time.perf_counter()
                self._real.run(program.copy(), scratch_bytes)
                real.append(time.perf_counter() - start)
        stages = zip(*timed, strict=True)
        self.programs.append([np.median(rounds, axis=0).tolist() for rounds in stages])
        self.real_seconds += statistics.median(real or [0])
        self.own_seconds += time.perf_counter() - began

    def _time_tasks(self, program: Any) -> Stages:
        clock, scratch = time.perf_counter, start_of(self._own_scratch)
        stages: dict[int, list[float]] = {}
        for kernel, tasks, waits_for, arguments in _commands(program):
            entry, stage = _Entry(kernel), stages.setdefault(waits_for, [])
            for task in range(tasks):
                start = clock()
                entry(task, scratch, arguments)
                stage.append(clock() - start)
        return list(stages.values())


def _commands(program: Any) -> Iterator[tuple[int, int, int, int]]:
    """Each one's kernel, tasks, barrier, and the address of its arguments."""
    at = launcher._HEADER
    while at < len(program):
        kernel, tasks, waits_for, words = program[at : at + launcher._ARGUMENTS].tolist()
        yield kernel, tasks, waits_for, start_of(program) + 8 * (at + launcher._ARGUMENTS)
        at += words


def _waking_seconds() -> float:
    """From handing a sleeping thread its work until it runs."""
    with ThreadPoolExecutor(1) as pool:
        delays = []
        for _ in range(101):
            time.sleep(0.001)
            start = time.perf_counter()
            delays.append(pool.submit(time.perf_counter).result() - start)
    return statistics.median(delays)


def simulate(stages: Stages, threads: int, waking: float) -> float:
    """The seconds of one program."""
    woken, now = min(threads, sum(map(len, stages))), 0.0
    free_at = [waking * thread for thread in range(woken)]
    for stage in filter(None, stages):
        free_at, ends = sorted(max(each, now) for each in free_at), []
        for seconds in stage:
            ends.append(free_at[0] + seconds + _TASK_SECONDS * (threads > 1))
            heapq.heapreplace(free_at, ends[-1])
        now = max(ends) + _BARRIER_SECONDS * (threads > 1)
    return now


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", nargs="*", type=int, default=[16, 64, 32])
    parser.add_argument("--model")
    parser.add_argument("--threads", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    model = arguments.model or llama_cpp.quantised(folder(MODEL), "SmolLM2-1.7B", "Q4_K_M")
    requests, prompt, new = arguments.shape
    prompts, waking = random_prompts([prompt] * requests), _waking_seconds()
    for threads in dict.fromkeys([1, machine.usable_cores(), arguments.threads]):
        device, workers = Device("cpu", threads=threads), TimedWorkers(threads, arguments.rounds)
        device._workers = lambda own=workers: own
        with LLM(model, device=device, enable_prefix_caching=False, speculative_tokens=0) as llm:
            llm.generate(random_prompts([1] * requests), fixed(3), use_tqdm=False)
            workers.reset()
            start = time.perf_counter()
            llm.generate(prompts, fixed(new), use_tqdm=False)
            python = time.perf_counter() - start - workers.own_seconds
        tasks = sum(sum(map(sum, stages)) for stages in workers.programs)
        seconds = python + sum(simulate(each, threads, waking) for each in workers.programs)
        waiting = seconds - python - tasks / threads
        line = f"{threads} threads, projected: {seconds:.2f} s, efficiency "
        line += f"{(tasks + python) / threads / seconds:.0%} (waiting {waiting / seconds:.0%}, "
        line += f"Python {python / seconds:.0%})"
        if workers.real_seconds:
            measured = python + workers.real_seconds
            line += f"; measured {measured:.2f} s, {seconds / measured - 1:+.1%}"
        print(line, flush=True)


if __name__ == "__main__":
    main()
