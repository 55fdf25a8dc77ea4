"""Draw docs/speed.svg from the results that `benchmarks.speed` kept: python -m benchmarks.chart"""

import json
from pathlib import Path

import matplotlib.pyplot as plt

_WORKLOADS = {
    "batch": "135M, 32 requests",
    "single": "135M, 1 request",
    "long_prompt": "135M, 4,096-token prompt",
    "batch_1b": "1B, 16 requests",
    "mixed": "135M, 64 mixed lengths",
    "image": "SmolVLM, 1 image",
    "start": "Start to first token",
}
_PEERS = {"Q8_0": "#9ecae1", "llama.cpp": "#3182bd", "transformers": "#e6893a"}


def main() -> None:
    results = json.loads(Path("build/speed.json").read_bytes())
    labels, ratios, colours = [], [], []
    for name, title in _WORKLOADS.items():
        for contender, seconds in results.get(name, {}).items():
            if colour := next((c for peer, c in _PEERS.items() if peer in contender), None):
                labels.append(f"{title}: {contender.partition(', flash')[0]}")
                ratios.append(seconds / results[name]["samebits"])
                colours.append(colour)
    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "samebits"}
    figure, axes = plt.subplots(figsize=(9, 0.3 * len(labels) + 1), layout="constrained")
    axes.bar_label(axes.barh(labels, ratios, color=colours), fmt="%.2f", padding=3)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel("The peer's time over samebits's; below 1 is a loss")
    figure.savefig("docs/speed.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
