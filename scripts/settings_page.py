"""Write docs/settings.md from the settings' declarations. Run it after changing one."""

from dataclasses import fields
from pathlib import Path
from typing import get_args

from samebits.params import PoolingParams, SamplingParams
from samebits.settings import EngineSettings
from samebits.util.validation import Between

PAGE = Path(__file__).resolve().parents[1] / "docs" / "settings.md"


def page() -> str:
    return f"""\
# Settings

<!-- Written by scripts/settings_page.py. -->

On the command line each setting is a `--kebab-case` flag. There a mapping is JSON, a list of GPUs
has commas, and the flag of any other list repeats. `--json-schema FILE`, `--choice` (once for each)
and `--regex` stand for `structured_outputs`.

## Engine

The keywords of `LLM`, `run_batch` and `Predictor`. Those after `device` set speed, memory and
limits, never a result. See also [image settings](models.md#image-settings) and [GPUs](gpu.md).

{table(EngineSettings)}

`LLM` and `serve` also take a [`seed`](vllm.md#the-engines-seed). Settings that
[only tune vLLM](vllm.md) are accepted and have no effect.

## Sampling

The fields of `SamplingParams`. An unset one takes its value from the checkpoint's
`generation_config.json`, or else a neutral one. Logits pass through bias, penalties, masks,
temperature, top-k, top-p and min-p, in that order.

{table(SamplingParams)}

## Embedding, scoring and classifying

The fields of `PoolingParams`, which [`embed`, `score` and `classify`](embeddings.md) also take as
keywords. An unset one follows the checkpoint.

{table(PoolingParams)}
"""


def table(settings: type) -> str:
    rows = ["| Setting | Range | Default | Meaning |", "|---|---|---|---|"]
    for each in fields(settings):
        default = "" if each.default is None else f"`{each.default!r}`"
        meaning = each.metadata["help"]
        rows.append(f"| `{each.name}` | {bounds(each.type)} | {default} | {meaning} |")
    return "\n".join(rows)


def bounds(kind: object) -> str:
    """Of the last number in the annotation, which for a mapping is its values."""
    if isinstance(kind, Between):
        return f"From {kind.low:,}" if kind.high is None else f"{kind.low:,} to {kind.high:,}"
    return next(filter(None, map(bounds, reversed(get_args(kind)))), "")


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8", newline="\n")
