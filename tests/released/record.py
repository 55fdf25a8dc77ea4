"""Writes `recorded/`. Run it only on the release that it describes, commit 0ba0e63:

    PYTHONPATH=CHECKOUT_OF_THE_RELEASE/src python -m tests.released.record

A test that fails against these files has found a break in compatibility. Recording them again from
later code would only hide it.
"""

import contextlib
import dataclasses
import json
import struct
import tempfile
from pathlib import Path

import samebits
from tests.released import cases
from tests.released.checkpoints import ARCHITECTURES, RECORDED, picture, write_checkpoint

_SCHEMA = {
    "type": "object",
    "properties": {"colour": {"enum": ["red", "green", "blue"]}, "round": {"type": "boolean"}},
    "required": ["colour", "round"],
    "additionalProperties": False,
}
_STRUCTURED = {"structured_outputs": {"json": _SCHEMA}, "max_tokens": 200}
_CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Café 東京"}]
_KINDS = [
    {"prompt": "Tell me about bread."},
    {"messages": _CHAT, "sampling_params": {"temperature": 0}, "note": [1, 2.5, None]},
    {"prompt": "Describe the square.", "sampling_params": _STRUCTURED},
    {"prompt": "What is this?", "image": "wide.png"},
    {"prompt": " "},
]
_MIXED = [
    *({"id": f"first-{number}"} | row for number, row in enumerate(_KINDS)),
    *_KINDS,
    {"prompt": "One, two", "sampling_params": {"n": 2, "logprobs": 1, "max_tokens": 3}},
]
_PRODUCTS = """sku,title,photo,sampling_params
007,"red, round cup",wide.png,
008,water jug,,"{""temperature"": 1.1}"
009,"a ""blue"" plate",tall.png,
010,green crêpe pan,tall.png,"{""temperature"": 1.1}"
011,bread knife,,
"""
_JSON_FORMAT = {"type": "json_schema", "json_schema": {"name": "shape", "schema": _SCHEMA}}
_OPENAI = [
    ("chat/completions", {"messages": _CHAT, "max_tokens": 8, "temperature": 1}),
    ("completions", {"prompt": "One, two", "max_tokens": 3, "temperature": 0, "logprobs": 1}),
    ("chat/completions", {"messages": _CHAT, "max_tokens": 200, "response_format": _JSON_FORMAT}),
    ("completions", {"prompt": "Water is", "max_tokens": 8, "temperature": 1, "n": 2}),
]


def store(name, content):
    path = RECORDED / f"{name}.json"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(json.dumps(content, indent=1).encode() + b"\n")


def record_layout(name, folder):
    """Everything of the other tests' tiny checkpoint but its weights."""
    from tests.support.checkpoints import make_checkpoint

    files, shards = {}, {}
    for path in sorted(make_checkpoint(name, folder).iterdir()):
        content = path.read_bytes()
        if path.suffix == ".safetensors":
            header = json.loads(content[8 : 8 + struct.unpack_from("<Q", content)[0]])
            shards[path.name] = {
                tensor: " ".join(map(str, [entry["dtype"], *entry["shape"]]))
                for tensor, entry in header.items()
                if tensor != "__metadata__"
            }
        else:
            files[path.name] = json.dumps(json.loads(content), separators=(",", ":"))
    store(f"layouts/{name}", {"files": files, "shards": shards})


def record_jobs():
    def lines(rows):
        return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)

    folder = RECORDED / "jobs"
    folder.mkdir()
    picture(32, 16).save(folder / "wide.png")
    picture(11, 25).save(folder / "tall.png")
    openai = [
        {"custom_id": f"c{i}", "method": "POST", "url": f"/v1/{url}", "body": {"model": "m"} | body}
        for i, (url, body) in enumerate(_OPENAI)
    ]
    inputs = {"mixed.jsonl": lines(_MIXED), "products.csv": _PRODUCTS}
    for job, text in (inputs | {"openai.jsonl": lines(openai)}).items():
        (source := folder / job).write_bytes(text.encode())
        model, _, half = cases.JOBS[job]
        assert cases.batch(job, model, source, folder / f"{source.stem}.finished.jsonl") < 2
        target = folder / f"{source.stem}.half.jsonl"
        assert cases.batch(job, model, source, target, "--limit", half) < 2
    for lock in folder.glob(".*"):
        lock.unlink()


def record_surface():
    names = [*samebits.__all__, "ray.Predictor"]
    errors = [name for name in names if name.endswith("Error")]
    methods = [f"LLM.{name}" for name in vars(samebits.LLM) if not name.startswith("_")]
    classes = [name for name in names if dataclasses.is_dataclass(cases.public(name))]
    with cases.serving("llama") as client:
        paths = client.get("/openapi.json").json()["paths"]
        routes = [f"{method.upper()} {path}" for path in paths for method in paths[path]]
        routes += ["GET /", "HEAD /", "GET /openapi.json"]
        assert {cases.status(client, route) for route in routes} == {200}
    surface = {
        "names": samebits.__all__,
        "error_bases": {n: [base.__name__ for base in cases.public(n).__mro__] for n in errors},
        "fields": {
            n: [field.name for field in dataclasses.fields(cases.public(n))] for n in classes
        },
        "arguments": {n: cases.arguments(n) for n in names + methods if n not in errors},
        "flags": {"": cases.flags()} | {name: cases.flags(name) for name in cases.COMMANDS},
        "routes": routes,
    }
    store("surface", surface)


def main():
    RECORDED.mkdir()  # fails if there is a recording already
    # Models are named by relative paths, which the manifests repeat.
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        answers = {}
        for name in ARCHITECTURES:
            record_layout(name, Path(scratch, "random", name))
            folder = write_checkpoint(name, Path(name))
            answers[name] = {dtype: cases.answers(folder, dtype) for dtype in cases.DTYPES}
        store("answers", answers)
        record_jobs()
        record_surface()


if __name__ == "__main__":
    main()
