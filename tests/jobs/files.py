"""Job files for the tests, and ways to run a job on them."""

import json
import sys
import time

import pytest

from samebits import SamplingParams, run_batch
from samebits.cli import main
from tests.support import pictures

SAMPLED = SamplingParams(temperature=1.0, max_tokens=8)
SCHEMA = {
    "type": "object",
    "properties": {"colour": {"enum": ["red", "green", "blue"]}, "round": {"type": "boolean"}},
    "required": ["colour", "round"],
    "additionalProperties": False,
}
MIXED = SamplingParams(temperature=0.9, top_p=0.95, max_tokens=24, seed=5)
MIXED_FLAGS = ("--temperature", 0.9, "--top-p", 0.95, "--max-tokens", 24, "--seed", 5)


def calling(arguments):
    call = {"id": "c", "type": "function", "function": {"name": "f", "arguments": arguments}}
    answer = {"role": "tool", "content": "Done", "tool_call_id": "c"}
    return [{"role": "user", "content": "Go"}, {"role": "assistant", "tool_calls": [call]}, answer]


def _offering(**properties):
    function = {"name": "f", "parameters": {"type": "object", "properties": properties}}
    tools = [{"type": "function", "function": function}]
    return {"messages": [{"role": "user", "content": "Go"}], "tools": tools}


def _constrained(**form):
    return {"prompt": "Go", "sampling_params": {"structured_outputs": form}}


UNEVEN = [  # in a typed column, each would gain the others' keys
    {"id": "count", "messages": calling({"a": 1})},
    {"id": "city", "messages": calling({"city": "Oslo"})},
    {"id": "text", **_offering(city={"type": "string"})},
    {"id": "optional", **_offering(unit={"enum": ["C", "F"], "default": None})},
    {"id": "schema", **_constrained(json={"type": "boolean"})},
    {"id": "enum", **_constrained(json={"enum": ["a", "b"]})},
    {"id": "choice", **_constrained(choice=["x", "y"])},
    {"id": "biased", "prompt": "Go", "sampling_params": {"logit_bias": {"5": 9}, "top_k": 4}},
    {"id": "other", "prompt": "Go", "sampling_params": {"logit_bias": {"6": 0.5}}},
]


def write_rows(path, rows):
    """A string is written as it is, so that a line can be broken."""
    lines = [row if isinstance(row, str) else json.dumps(row) for row in rows]
    path.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
    return path


def numbered(count):
    return [{"id": f"r{i}", "prompt": f"Tell me about the number {i}."} for i in range(count)]


def write_mixed_job(folder):
    """200 rows with images, schemas, several choices, and four kinds of bad row."""
    for index in range(5):
        pictures.noise(20 + 9 * index, 50 - 6 * index, index).save(folder / f"{index}.png")
    (folder / "damaged.png").write_bytes((folder / "0.png").read_bytes()[:200])
    rows = numbered(200)
    for index, row in enumerate(rows):
        row["prompt"] += " More." * (index % 13)
        if index % 3 == 0:
            row["images"] = [f"{(index + k) % 5}.png" for k in range(1 + index % 2)]
        if index % 4 == 0:
            row["sampling_params"] = {"structured_outputs": {"json": SCHEMA}, "max_tokens": 200}
        elif index % 11 == 0:
            row["sampling_params"] = {"n": 2, "logprobs": 1}
    rows[17] = '{"id": "r17", "prompt": "cut o'
    rows[61]["image"] = "absent.png"
    rows[110]["image"] = "damaged.png"
    rows[151]["prompt"] = None
    return write_rows(folder / "in.jsonl", rows)


def run(model, source, target, params=SAMPLED, **options):
    return run_batch(model, source, target, params, **{"use_tqdm": False} | options)


def records(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def cli(*arguments):
    """The exit status of the command, run in this process."""
    with pytest.raises(SystemExit) as stop:
        main([str(argument) for argument in arguments])
    return stop.value.code


def command(*arguments):
    return [sys.executable, "-m", "samebits", *map(str, arguments)]


def wait_for_rows(path, count, is_running, seconds=600):
    deadline = time.monotonic() + seconds
    while not path.exists() or path.read_bytes().count(b"\n") < count:
        assert is_running(), f"the job ended before it wrote {count} rows"
        if time.monotonic() > deadline:
            raise TimeoutError(f"the job did not write {count} rows in {seconds} seconds")
        time.sleep(0.005)
