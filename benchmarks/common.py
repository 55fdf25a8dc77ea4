"""Timing on a noisy machine: contenders take turns, and each is judged by its median."""

import random
import statistics
import sys
import time
from collections.abc import Callable, Mapping

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"


def alternate(contenders: Mapping[str, Callable[[], object]], rounds: int = 3) -> dict[str, float]:
    """Median seconds of each. A contender that returns a float has timed itself."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, run in contenders.items():
            start = time.perf_counter()
            own = run()
            times[name].append(own if isinstance(own, float) else time.perf_counter() - start)
            print(f"  {name}: {times[name][-1]:.3f} s", file=sys.stderr, flush=True)
    return {name: statistics.median(seconds) for name, seconds in times.items()}


def random_prompts(lengths: list[int], seed: int = 0) -> list[dict[str, list[int]]]:
    """Distinct prompts of ordinary token ids."""
    rng = random.Random(seed)
    return [{"prompt_token_ids": rng.choices(range(1000, 30000), k=length)} for length in lengths]
