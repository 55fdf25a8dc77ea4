"""Records today's digests, and says which changed. Run it after raising `NUMERICS_VERSION`:

    python -m tests.released.record [--check] [CASE ...]

With no case named, it also records those that `samebits check` compares. `--check` writes nothing,
and exits with 1 if a digest or a fingerprint's part is not the recorded one.
"""

import argparse
import json
import struct
import sys
import tempfile
from pathlib import Path

from samebits.audit import known_answers, quantised_answers
from samebits.checkpoint.fingerprint import NUMERICS_VERSION
from tests.released import cases
from tests.released.checkpoints import RECORDED, recorded, store
from tests.support.readers import READERS, make_reader

_WIDE = {"hidden_size": 256, "intermediate_size": 128, "num_attention_heads": 4, "head_dim": 64}


def record_layout(name, folder):
    """Everything of the other tests' tiny checkpoint but its weights."""
    from tests.support.checkpoints import make_checkpoint

    recipe, changes = ("llama", _WIDE) if name == "wide" else (name, {})
    files, shards = {}, {}
    make = make_reader if name in READERS else make_checkpoint
    for path in sorted(make(recipe, folder, **changes).rglob("*.*")):
        content, file = path.read_bytes(), path.relative_to(folder).as_posix()
        if path.suffix == ".safetensors":
            header = json.loads(content[8 : 8 + struct.unpack_from("<Q", content)[0]])
            shards[file] = {
                tensor: " ".join(map(str, [entry["dtype"], *entry["shape"]]))
                for tensor, entry in header.items()
                if tensor != "__metadata__"
            }
        elif path.suffix == ".jinja":
            files[file] = content.decode()
        else:
            files[file] = json.dumps(json.loads(content), separators=(",", ":"))
    store(f"layouts/{name}", {"files": files, "shards": shards})


def changes(before, now):
    return [
        f"{group}.{name}"
        for group in now
        for name in before.get(group, {}) | now[group]
        if before.get(group, {}).get(name) != now[group].get(name)
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(cases.CASES))
    parser.add_argument("--check", action="store_true")
    arguments, stored, differs = parser.parse_args(), recorded("answers"), False
    if unknown := set(arguments.cases) - set(cases.CASES):
        parser.error(f"no such case: {', '.join(unknown)}")
    for case in arguments.cases or cases.CASES:
        with tempfile.TemporaryDirectory() as scratch:
            layout = case.partition(":")[0]
            if not (RECORDED / f"layouts/{layout}.json").exists() and not arguments.check:
                record_layout(layout, Path(scratch, "random"))
            found = cases.answers(case, Path(scratch))
        changed = changes(stored.get(case, {}), found)
        print(f"{case}:", ", ".join(changed) or "same" if case in stored else "new", flush=True)
        stored[case], differs = found, differs or bool(changed)
        if not arguments.check:
            store("answers", {case: stored[case] for case in cases.CASES if case in stored})
    if arguments.check:
        sys.exit(differs)
    if not arguments.cases:
        whole = {"numerics_version": NUMERICS_VERSION, "digests": known_answers.compute()}
        quantised = {case: quantised_answers.digest(case) for case in quantised_answers.CASES}
        for file, content in [(known_answers.FILE, whole), (quantised_answers.FILE, quantised)]:
            file.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8", newline="\n")


if __name__ == "__main__":
    main()
