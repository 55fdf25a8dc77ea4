"""A projection, not a measurement, of a workload's time on many threads.

    python -m benchmarks.projection [REQUESTS PROMPT NEW] [--model FILE] [--threads 16] [--rounds 3]

The engine cuts its work as it would for that many threads, and one thread runs and times each task.
A simulation then hands the tasks to whichever thread is free, with the measured costs of taking a
task, of a barrier and of waking a thread. Python's time stays serial. Memory is taken to keep up,
and a thread to be as fast as one alone, so a real machine will fall somewhat short.

As a check, it is compared with the real times on one thread and on all the cores here.
"""

import argparse
import ctypes
import heapq
import statistics
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

from benchmarks import llama_cpp
from benchmarks.common import random_prompts
from benchmarks.quantised import MODEL
from benchmarks.workloads import fixed, folder
from samebits import LLM, Device
from samebits.device.cpu import launcher
from samebits.device.cpu.compiler import Kernel
from samebits.device.cpu.memory import huge_pages, start_of
from samebits.device.cpu.native import Floats, pause
from samebits.util import machine

_Entry = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_void_p, ctypes.c_void_p)


@Kernel
def _idle(task: int, scratch: Floats, pauses: int) -> None:
    for _ in range(pauses):
        pause()


@dataclass
class Costs:
    """In seconds."""

    call: float  # of timing a task from Python
    task: float
    barrier: float
    waking: float  # of each further thread, at each program


@dataclass(eq=False)
class TimedWorkers(launcher.Workers):
    """They run every task on the caller's thread. A stage is the tasks between two barriers."""

    threads: int
    programs: list[list[list[float]]] = field(default_factory=list)
    seconds: float = 0.0

    def __post_init__(self) -> None:
        self._scratch = huge_pages(1 << 24)

    def run(self, program: Any, scratch_bytes: int) -> None:
        began, clock, scratch = time.perf_counter(), time.perf_counter, start_of(self._scratch)
        stages: dict[int, list[float]] = {}
        for kernel, tasks, waits_for, arguments in _commands(program):
            entry, stage = _Entry(kernel), stages.setdefault(waits_for, [])
            for task in range(tasks):
                start = clock()
                entry(task, scratch, arguments)
                stage.append(clock() - start)
        self.programs.append(list(stages.values()))
        self.seconds += clock() - began


def _commands(program: Any) -> Iterator[tuple[int, int, int, int]]:
    """Each one's kernel, tasks, barrier, and the address of its arguments."""
    at = launcher._HEADER
    while at < len(program):
        kernel, tasks, waits_for, words = program[at : at + launcher._ARGUMENTS].tolist()
        yield kernel, tasks, waits_for, start_of(program) + 8 * (at + launcher._ARGUMENTS)
        at += words


def measure_costs() -> Costs:
    def seconds(workers: launcher.Workers, launches: int, tasks: int, pauses: int = 0) -> float:
        queue, times = launcher.Launcher(workers, 64), []
        for _ in range(31):
            for _ in range(launches):
                queue.launch(_idle.plain, tasks, pauses)
            start = time.perf_counter()
            queue.flush()
            times.append(time.perf_counter() - start)
            time.sleep(0.001)
        return statistics.median(times)

    seconds(timed := TimedWorkers(1), 1, 1000)
    one, two = launcher.Workers(1), launcher.Workers(2)
    return Costs(
        call=statistics.median(timed.programs[-1][0]),
        task=2 * seconds(two, 1, 100_000) / 100_000,
        # Tasks must last, or one thread would take both.
        barrier=max(seconds(two, 5000, 2, 100) - seconds(one, 5000, 1, 100), 0) / 5000,
        waking=_waking_seconds(),
    )


def _waking_seconds() -> float:
    """From handing a sleeping thread its work until it runs."""
    with ThreadPoolExecutor(1) as pool:
        delays = []
        for _ in range(101):
            time.sleep(0.001)
            start = time.perf_counter()
            delays.append(pool.submit(time.perf_counter).result() - start)
    return statistics.median(delays)


def simulate(workers: TimedWorkers, costs: Costs) -> Counter[str]:
    """Seconds on `workers.threads` threads, by cause."""
    spent, threads = Counter[str](), workers.threads
    for stages in workers.programs:
        woken = min(threads, sum(map(len, stages)))
        free_at, now = [costs.waking * thread for thread in range(woken)], 0.0
        for stage in stages:
            free_at, work, ends = sorted(max(each, now) for each in free_at), 0.0, []
            for seconds in stage:
                work += (own := max(seconds - costs.call, 0))
                ends.append(free_at[0] + own + costs.task * (threads > 1))
                heapq.heapreplace(free_at, ends[-1])
            end = max(ends, default=now) + costs.barrier * (threads > 1)
            spent["tasks"] += work / threads
            spent["waiting"] += end - now - work / threads
            now = end
    return spent


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", nargs="*", type=int, default=[16, 64, 32])
    parser.add_argument("--model")
    parser.add_argument("--threads", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    model = arguments.model or llama_cpp.quantised(folder(MODEL), "SmolLM2-1.7B", "Q4_K_M")
    requests, prompt, new = arguments.shape
    prompts, costs = random_prompts([prompt] * requests), measure_costs()
    print(", ".join(f"{name} {1e6 * each:.2f} µs" for name, each in vars(costs).items()))

    def run(threads: int, workers: TimedWorkers | None) -> Counter[str]:
        device = Device("cpu", threads=threads)
        device._workers = lambda: workers
        with LLM(model, device=device, enable_prefix_caching=False, speculative_tokens=0) as llm:
            llm.generate(prompts[:1], fixed(2))
            if workers:
                workers.programs, workers.seconds = [], 0.0
            start = time.perf_counter()
            llm.generate(prompts, fixed(new), use_tqdm=False)
            seconds = time.perf_counter() - start
        if not workers:
            return Counter(all=seconds)
        return simulate(workers, costs) + Counter(Python=seconds - workers.seconds)

    def median(runs: list[Counter[str]]) -> Counter[str]:
        return sorted(runs, key=Counter.total)[len(runs) // 2]

    real = {threads: [] for threads in (1, machine.usable_cores())}
    projected = {threads: [] for threads in (*real, arguments.threads)}
    for _ in range(arguments.rounds):
        for threads, runs in projected.items():
            runs.append(run(threads, TimedWorkers(threads)))
            if threads in real:
                real[threads].append(run(threads, None))
    alone = median(projected[1]).total()
    for threads, runs in projected.items():
        seconds = (parts := median(runs)).total()
        causes = ", ".join(f"{cause} {each / seconds:.1%}" for cause, each in parts.items())
        print(f"{threads} threads, projected: {seconds:.2f} s ({causes})", end="")
        print(f", efficiency {alone / threads / seconds:.0%}", end="")
        measured = median(real[threads]).total() if threads in real else 0
        print(f"; measured {measured:.2f} s, {seconds / measured - 1:+.0%}" if measured else "")


if __name__ == "__main__":
    main()
