"""Check and time the CUDA back end on this machine's GPU: python -m benchmarks.gpu

Runs the kernel and conformance suites, then times random weights in Llama 3.1 8B's shape beside
transformers and, where it is installed, vLLM. It needs no network, and 16 GB of disk.
"""

import argparse
import functools
import importlib.util
import multiprocessing
import os
import random
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import torch
import transformers

from benchmarks.common import alternate, random_prompts
from benchmarks.random_model import SHAPES, random_model
from samebits import LLM, SamplingParams, backends
from samebits.checkpoint.source import open_source
from samebits.util.user_cache import cache_folder

Prompts = list[dict[str, list[int]]]
Generate = Callable[[Prompts, list[int]], list[int]]
"""Generates so many tokens after each prompt, greedily, and says how many it made."""

_SUITES = sorted(Path(__file__).parents[1].glob("tests/cuda/*_on_device.py"))
_TORCH_DEVICE = "cpu" if os.environ.get("TRITON_INTERPRET") == "1" else "cuda"
_CONTEXT = 2048


def samebits(model: Path, stack: ExitStack) -> Generate:
    settings = {"enable_prefix_caching": False, "speculative_tokens": 0}
    llm = stack.enter_context(LLM(model, device="cuda", max_model_len=_CONTEXT, **settings))
    return _vllm_style(llm, SamplingParams)


def vllm(model: Path, stack: ExitStack) -> Generate:
    import vllm

    llm = vllm.LLM(str(model), max_model_len=_CONTEXT, enable_prefix_caching=False)
    return _vllm_style(llm, vllm.SamplingParams)


def vllm_batch_invariant(model: Path, stack: ExitStack) -> Generate:
    os.environ["VLLM_BATCH_INVARIANT"] = "1"
    return vllm(model, stack)


def _vllm_style(llm: LLM, params: type[SamplingParams]) -> Generate:
    def generate(prompts: Prompts, new: list[int]) -> list[int]:
        each = [params(temperature=0, max_tokens=count, ignore_eos=True) for count in new]
        return [len(r.outputs[0].token_ids) for r in llm.generate(prompts, each, use_tqdm=False)]

    return generate


def _load_transformers(model: Path) -> transformers.PreTrainedModel:
    loaded = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.bfloat16)
    loaded.generation_config.eos_token_id = None
    return loaded.to(_TORCH_DEVICE)


def transformers_padded(model: Path, stack: ExitStack) -> Generate:
    loaded = _load_transformers(model)

    def generate(prompts: Prompts, new: list[int]) -> list[int]:
        rows = [torch.tensor(prompt["prompt_token_ids"]) for prompt in prompts]
        ids = torch.nn.utils.rnn.pad_sequence(rows, True, padding_side="left").to(_TORCH_DEVICE)
        output = loaded.generate(
            ids, attention_mask=ids != 0, max_new_tokens=max(new), do_sample=False, pad_token_id=0
        ).cpu()
        return [min(count, output.shape[1] - ids.shape[1]) for count in new]

    return generate


def transformers_continuous(model: Path, stack: ExitStack) -> Generate:
    settings = transformers.GenerationConfig(do_sample=False, eos_token_id=-1, pad_token_id=0)
    batching = transformers.ContinuousBatchingConfig(num_blocks=256, allow_block_sharing=False)
    manager = stack.enter_context(
        _load_transformers(model).continuous_batching_context_manager(
            generation_config=settings, continuous_batching_config=batching
        )
    )

    def generate(prompts: Prompts, new: list[int]) -> list[int]:
        for prompt, count in zip(prompts, new, strict=True):
            manager.add_request(prompt["prompt_token_ids"], max_new_tokens=count)
        return [len(manager.get_result(timeout=600).generated_tokens) for _ in prompts]

    return generate


def measure(
    load: Callable[[Path, ExitStack], Generate],
    model: Path,
    requests: int,
    longest: int,
    rounds: int,
) -> dict[str, float]:
    """Generated tokens a second, by workload."""
    rng = random.Random(0)
    lengths = [max(round(longest * 64 ** -rng.random()), 1) for _ in range(requests)]
    most = max(longest // 8, 2)
    workloads = {
        "mixed": (random_prompts(lengths), [rng.randint(max(most // 8, 1), most) for _ in lengths]),
        "single": (random_prompts([1]), [most]),
    }
    with ExitStack() as stack:
        generate = load(model, stack)
        for prompts, new in workloads.values():  # this also compiles
            assert sorted(generate(prompts, new)) == sorted(new)
        runs = {name: functools.partial(generate, *work) for name, work in workloads.items()}
        seconds = alternate(runs, rounds)
    return {name: sum(new) / seconds[name] for name, (_, new) in workloads.items()}


def bandwidth() -> float:
    """Bytes a second, read and written, in a large copy."""
    source = torch.zeros(1 << (30 if _TORCH_DEVICE == "cuda" else 24), device=_TORCH_DEVICE)
    target = source.clone()
    target[0].item()  # waits for the device
    start = time.perf_counter()
    for _ in range(20):
        target.copy_(source)
    target[0].item()
    return 20 * 2 * source.nbytes / (time.perf_counter() - start)


def in_own_process(work: Callable[..., object], *arguments: object) -> object:
    """Each engine takes most of the GPU, and gives it all back only when its process ends."""
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context) as pool:
        return pool.submit(work, *arguments).result()


def benchmark(model: Path, requests: int, longest: int, rounds: int) -> bool:
    """Whether every engine ran."""
    engines = [samebits, transformers_padded, transformers_continuous]
    if importlib.util.find_spec("vllm"):
        engines += [vllm, vllm_batch_invariant]
    rates, failures = {}, {}
    for load in engines:
        name = load.__name__.replace("_", " ")
        print(name, file=sys.stderr)
        try:
            rates[name] = in_own_process(measure, load, model, requests, longest, rounds)
        except Exception as error:  # the others' figures are still worth having
            failures[name] = error

    source, copy_rate = open_source(model, None), in_own_process(bandwidth)
    config, step_bytes = source.read_json("config.json"), source.weight_bytes()
    if not config.get("tie_word_embeddings"):  # a step reads one row of the embeddings
        step_bytes -= 2 * config["vocab_size"] * config["hidden_size"]
    device = torch.cuda.get_device_name() if _TORCH_DEVICE == "cuda" else "Triton interpreter"
    print(f"\n{device}, copying {copy_rate / 1e9:,.0f} GB/s. Generated tokens a second:")
    print(f"{'':26}{f'{requests} mixed':>12}{'1 request':>12}{'of bandwidth':>14}")
    for name, own in rates.items():
        share = own["single"] * step_bytes / copy_rate
        print(f"{name:26}{own['mixed']:12,.1f}{own['single']:12,.1f}{share:14.0%}")
    for name, error in failures.items():
        print(f"{name} failed: {error!r}")
    return not failures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["suites", "speed"])
    parser.add_argument("--model", type=Path, help="a 16-bit text checkpoint to time instead")
    parser.add_argument("--requests", type=int, default=64)
    parser.add_argument("--longest", type=int, default=1024, help="prompt; answers are an eighth")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    if _TORCH_DEVICE == "cuda" and not backends.count_gpus():
        parser.error("no NVIDIA GPU was found")
    os.environ |= {"HF_HUB_OFFLINE": "1", "VLLM_NO_USAGE_STATS": "1"}

    passed = True
    if arguments.only != "speed":
        passed = subprocess.run([sys.executable, "-m", "pytest", "-q", *_SUITES]).returncode == 0
    if arguments.only != "suites":
        model = arguments.model or random_model(SHAPES["8B"], cache_folder("benchmarks") / "8B")
        passed &= benchmark(model, arguments.requests, arguments.longest, arguments.rounds)
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
