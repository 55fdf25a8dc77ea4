"""What a batch job costs beyond its engine.

python -m benchmarks.batch_jobs throughput   # run_batch beside LLM.chat on the same prompts
python -m benchmarks.batch_jobs memory       # the peak of embedding 10,000 and 100,000 texts
python -m benchmarks.batch_jobs update       # changing 100 of 100,000 rows, on a tiny model
"""

import argparse
import json
import random
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import psutil

from benchmarks.common import MINILM, SMOLLM, alternate
from samebits import LLM, SamplingParams, run_batch
from samebits.families import write_tiny_model

_TOPICS = ("tides", "bread", "chess", "glaciers", "violins", "bees", "bridges", "comets", "tea")


def make_rows(count: int, max_tokens: int) -> list[dict]:
    """Answers differ in length, so that rows finish out of order."""
    rng = random.Random(0)
    return [
        {
            "id": f"sku-{index}",
            "prompt": f"Note {index}: compare {' and '.join(rng.sample(_TOPICS, 2))}.",
            "sampling_params": {
                "seed": index,
                "temperature": 0.8,
                "max_tokens": rng.randint(1, max_tokens),
            },
        }
        for index in range(count)
    ]


def write_rows(path: Path, rows: list[dict]) -> Path:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return path


def throughput(arguments: argparse.Namespace, folder: Path) -> None:
    rows = make_rows(arguments.rows, arguments.max_tokens)
    source, target = write_rows(folder / "in.jsonl", rows), folder / "out.jsonl"
    results = []

    def chat(llm: LLM) -> None:
        conversations = [[{"role": "user", "content": row["prompt"]}] for row in rows]
        params = [SamplingParams(**row["sampling_params"]) for row in rows]
        results[:] = llm.chat(conversations, params, use_tqdm=False)

    def job(llm: LLM) -> None:
        target.unlink(missing_ok=True)
        run_batch(llm, source, target, use_tqdm=False)

    def timed(work: Callable[[LLM], None]) -> float:
        """On an engine of its own, so that no run finds another's prefixes in the cache."""
        with LLM(arguments.model, device=arguments.device) as llm:
            llm.generate("Warm up", SamplingParams(max_tokens=2), use_tqdm=False)
            start = time.perf_counter()
            work(llm)
            return time.perf_counter() - start

    contenders = {"LLM.chat": lambda: timed(chat), "run_batch": lambda: timed(job)}
    seconds = alternate(contenders, arguments.rounds)
    stored = [json.loads(line)["digest"] for line in target.read_bytes().splitlines()]
    assert stored == [result.outputs[0].digest for result in results], "the answers differ"
    tokens = sum(len(result.outputs[0].token_ids) for result in results)
    for name, median in seconds.items():
        print(f"{name}: {median:.2f} s, {tokens / median:.1f} tokens/s")
    print(
        f"run_batch has {seconds['LLM.chat'] / seconds['run_batch']:.1%} of LLM.chat's throughput"
    )


def measured(*arguments: object) -> str:
    """The time and the peak memory of a command."""
    start, peak = time.perf_counter(), 0
    with psutil.Popen([sys.executable, "-m", "samebits", *map(str, arguments)]) as job:
        while job.poll() is None:
            peak = max(peak, job.memory_info().rss)
            time.sleep(0.02)
    assert job.returncode == 0
    return f"{time.perf_counter() - start:.1f} s, {peak / 1e6:.0f} MB"


def short_rows(count: int) -> list[dict]:
    return [{"id": row["id"], "prompt": row["prompt"]} for row in make_rows(count, 1)]


def memory(_: argparse.Namespace, folder: Path) -> None:
    for count in (10_000, 100_000):
        source = write_rows(folder / "in.jsonl", short_rows(count))
        files = ["-i", source, "-o", folder / f"{count}.parquet"]
        print(f"{count:,} texts:", measured("embed", MINILM, *files, "--quantization=int8"))


def update(_: argparse.Namespace, folder: Path) -> None:
    (model := folder / "tiny").mkdir()
    write_tiny_model(model)
    for count in (10_000, 100_000):
        rows, source = short_rows(count), folder / "in.jsonl"
        job = ["batch", model, "-i", source, "-o", folder / f"{count}.jsonl", "--raw"]
        job += ["--temperature=0", "--max-tokens=8", "--ignore-eos", "--update"]
        write_rows(source, rows)
        print(f"{count:,} rows, first run:", measured(*job), flush=True)
        for row in random.Random(0).sample(rows, 100):
            row["prompt"] += " Be brief."
        write_rows(source, rows)
        print(f"{count:,} rows, 100 changed:", measured(*job), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    measures = parser.add_subparsers(required=True)
    measures.add_parser("memory").set_defaults(measure=memory)
    measures.add_parser("update").set_defaults(measure=update)
    speed = measures.add_parser("throughput")
    speed.add_argument("--model", default=SMOLLM)
    speed.add_argument("--device", default="cpu")
    speed.add_argument("--rows", type=int, default=200)
    speed.add_argument("--max-tokens", type=int, default=32)
    speed.add_argument("--rounds", type=int, default=3)
    speed.set_defaults(measure=throughput)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        arguments.measure(arguments, Path(folder))


if __name__ == "__main__":
    main()
