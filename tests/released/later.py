"""Digests of the families and adapters that came after the first release.

`python -m tests.released.later [CASE ...]` exits with 1 if this machine's are not the recorded
ones. `--record` adds the cases that have none yet, and never changes one that has.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

from tests.released import cases, record
from tests.released.checkpoints import recorded, safetensors, write_checkpoint

FAMILIES = ("mistral", "smollm3", "qwen3_moe", "gemma3", "qwen3_vl", "qwen3_5_moe")
ADAPTERS = {"lora": {"use_rslora": True}, "dora": {"use_dora": True}}
CASES = (*FAMILIES, *ADAPTERS)
_RANK = 5


def write_adapter(name, folder):
    """On every linear layer of the first release's Llama."""
    base, tensors = write_checkpoint("llama", folder.with_name(f"{name}-base")), {}
    for shard in recorded("layouts/llama")["shards"].values():
        for tensor in (each for each in shard if each.endswith("_proj.weight")):
            _, outputs, inputs = shard[tensor].split()
            module = f"base_model.model.{tensor.removesuffix('.weight')}"
            tensors[f"{module}.lora_A.weight"] = f"F32 {_RANK} {inputs}"
            tensors[f"{module}.lora_B.weight"] = f"BF16 {outputs} {_RANK}"
            if name == "dora":
                tensors[f"{module}.lora_magnitude_vector"] = f"F32 {outputs}"
    config = {"peft_type": "LORA", "r": _RANK, "lora_alpha": 3} | ADAPTERS[name]
    config["base_model_name_or_path"] = str(base)
    folder.mkdir()
    (folder / "adapter_config.json").write_text(json.dumps(config))
    (folder / "adapter_model.safetensors").write_bytes(safetensors(tensors))
    return folder


def answers(case, parent):
    """With the fingerprint's parts that no library's version decides."""
    folder = (write_adapter if case in ADAPTERS else write_checkpoint)(case, parent / case)
    found = cases.answers(folder, "auto")
    parts = {name: part for name, part in found["parts"].items() if name not in cases.LIBRARIES}
    return {"parts": parts, "digests": found["digests"]}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--record", action="store_true")
    arguments, stored, differing = parser.parse_args(), recorded("later_answers"), []
    for case in arguments.cases or CASES:
        with tempfile.TemporaryDirectory() as scratch:
            if arguments.record and case not in stored:
                if case in FAMILIES:
                    record.record_layout(case, Path(scratch, "random"))
                stored[case] = answers(case, Path(scratch))
                record.store("later_answers", stored)
            elif answers(case, Path(scratch)) != stored[case]:
                differing.append(case)
        print(case, "differs" if case in differing else "matches", flush=True)
    sys.exit(bool(differing))


if __name__ == "__main__":
    main()
