"""CPU speed beside llama.cpp and transformers: python -m benchmarks.speed [WORKLOAD ...]

Speculation and prefix caching are off unless a workload names them. Results are printed, and kept
in a JSON file from which `python -m benchmarks.chart` draws.
"""

import argparse
import json
from pathlib import Path

from benchmarks.workloads import WORKLOADS, Bench
from samebits.util import machine


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=", ".join(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--output", type=Path, default=Path("build/speed.json"))
    arguments = parser.parse_args()
    if unknown := set(arguments.workloads) - set(WORKLOADS):
        parser.error(f"no such workload: {', '.join(unknown)}")

    bench = Bench(machine.usable_cores(), arguments.rounds)
    arguments.output.parent.mkdir(parents=True, exist_ok=True)
    results = json.loads(arguments.output.read_bytes()) if arguments.output.exists() else {}
    for name in arguments.workloads or WORKLOADS:
        workload = WORKLOADS[name]
        results[name] = seconds = workload(bench)
        print(f"\n{name}: {workload.__doc__}")
        for contender, own in seconds.items():
            ratio = own / seconds["samebits"]
            remark = f"{ratio:.0%} reached" if contender == "limit" else f"{ratio:.2f}x"
            print(f"  {contender:58} {own:8.3f} s  {remark}", flush=True)
        arguments.output.write_text(json.dumps(results, indent=1), encoding="utf-8")


if __name__ == "__main__":
    main()
