"""What a caller may ask of an engine. `LLM`, the command line and docs/settings.md follow this."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, fields
from decimal import Decimal
from typing import Annotated, Any, Literal, Self

from samebits import foreign
from samebits.params import SamplingParams
from samebits.util.validation import (
    Between,
    check_fields,
    check_integer,
    check_names,
    field_error,
    setting,
)

INSIDE_SAMPLING_PARAMS = {
    each.name: f"it goes inside SamplingParams({each.name}=...)" for each in fields(SamplingParams)
}
NO_MMPROJ = "none"
_DTYPES = {"half": "float16", "float": "float32"}
_ROUND_COUNT = re.compile(r"(\d{1,15}(?:\.\d{1,9})?)([kKmMgG]?)")
_UNITS = {"": 1, "k": 1000, "K": 1024, "m": 1000**2, "M": 1024**2, "g": 1000**3, "G": 1024**3}

ROUND_COUNTS = (
    "max_model_len",
    "max_num_batched_tokens",
    "kv_cache_tokens",
    "kv_cache_memory_bytes",
    "weight_cache_bytes",
)
"""Settings that may be text, such as 4k."""

_Size = Annotated[int, Between(1)]
_StoredMethod = Literal[
    "awq", "bitsandbytes", "compressed-tensors", "fbgemm_fp8", "fp8", "gptq", "mxfp4"
]


@dataclass(frozen=True, kw_only=True)
class ModelSettings:
    """Those that can change a result, and that a batch job therefore records."""

    revision: str | None = setting("A hub branch, tag or commit; `main` by default.")
    tokenizer: str | None = setting(
        "A hub name or folder whose tokenizer and chat template replace the model's."
    )
    mmproj: str | None = setting(
        "A GGUF model's vision file: a path, `owner/repo:FILE.gguf`, or `none`. By default it is "
        "the model's own, from beside it."
    )
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = setting(
        "On a CPU, `auto`, `bfloat16` and `float16` (or `half`) are all weights as stored, float32 "
        "arithmetic and a float16 cache. `float32` rounds nothing below float32.",
        "auto",
    )
    quantization: Literal["int8", _StoredMethod] | None = setting(
        "`int8` quantises 16- and 32-bit weights as they load. Quantised ones need no setting: "
        "a method such as `awq` only checks that the checkpoint has it."
    )
    max_model_len: _Size | None = setting(
        "The context limit; the model's by default. `4k` is 4,000 and `4K` is 4,096."
    )
    mm_processor_kwargs: Mapping[str, Any] | None = setting("Image settings.")
    logprobs_mode: Literal["raw_logprobs", "processed_logprobs"] = setting(
        "`processed_logprobs` reports those that tokens were drawn with: after bias, penalties, "
        "masks, temperature, `top_k`, `top_p` and `min_p`.",
        "raw_logprobs",
    )


@dataclass(frozen=True, kw_only=True)
class EngineSettings(ModelSettings):
    """The keyword arguments of `LLM`. Those after `device` change no result."""

    arithmetic: Literal["auto", "portable", "native"] = setting(
        "On a GPU, `portable` gives the CPU's bits and `native` that GPU's own. `auto` is "
        "`portable` for quantised models. On a CPU it changes nothing.",
        "auto",
    )
    device: Any = setting(
        "`auto`, `cpu`, `cuda`, `cuda:1`, a list of GPUs, or a shared `Device`.", "auto"
    )
    threads: Annotated[int, Between(1, 1024)] | None = setting(
        "CPU threads; by default the physical cores, within container limits."
    )
    max_num_seqs: _Size | None = setting("Sequences in a step; on a CPU 48 to 256, by threads.")
    max_num_batched_tokens: _Size | None = setting(
        "Tokens in a step; on a CPU 576 to 2,304, by threads."
    )
    kv_cache_tokens: _Size | None = setting(
        "A limit on the cache, which otherwise grows while memory allows. A request that outgrows "
        "it fails, and is never shortened."
    )
    kv_cache_memory_bytes: _Size | None = setting("The same limit in bytes, as in `4G`.")
    gpu_memory_utilization: Annotated[float, Between(0.001, 1)] | None = setting(
        "The most that the engine takes of each GPU's memory. On a CPU it changes nothing."
    )
    limit_mm_per_prompt: Mapping[str, Any] | None = setting(
        'With `{"image": 2}`, a prompt that has more images is refused.'
    )
    enable_prefix_caching: bool = setting("Reuse shared prefixes, in blocks of 32 tokens.", True)
    draft_model: str | None = setting(
        "A smaller model with the same vocabulary, whose guesses make a few requests faster."
    )
    speculative_tokens: Annotated[int, Between(0, 64)] | None = setting(
        "The longest draft, from `draft_model`, repeats in the context or a grammar; 8 by default."
    )
    max_loras: Annotated[int, Between(1, 1024)] = setting(
        "Adapters in a step. Requests with others wait for a place.", 16
    )
    weight_cache_bytes: Annotated[int, Between(0)] | None = setting(
        "A limit on the disk cache of packed weights, from which a CPU starts sooner; `20G` by "
        "default. With 0 it is not used."
    )
    download_dir: str | None = setting("A folder for hub files, instead of the hub's own cache.")

    def __post_init__(self) -> None:
        values = vars(self)
        for name in ("tokenizer", "mmproj", "draft_model", "download_dir"):
            if isinstance(values[name], os.PathLike):  # a manifest holds only JSON
                values[name] = os.fspath(values[name])
        values.update({name: round_count(values[name]) for name in ROUND_COUNTS})
        dtype = str(self.dtype).removeprefix("torch.")
        values["dtype"] = _DTYPES.get(dtype, dtype)
        if isinstance(method := values["quantization"], str):  # vLLM's may also name a kernel
            values["quantization"] = None if method == "gguf" else method.removesuffix("_marlin")
        if values["enable_prefix_caching"] is None:
            values["enable_prefix_caching"] = True
        check_fields(self)
        if self.draft_model is not None and self.speculative_tokens == 0:
            raise field_error("draft_model", "cannot guess anything with speculative_tokens=0")
        if self.most_images is not None:
            check_integer("limit_mm_per_prompt", self.most_images, 0)
        kinds = map(str, self.limit_mm_per_prompt or ())
        check_names("limit_mm_per_prompt", kinds, ["image", "video", "audio"], {})

    @classmethod
    def from_keywords(cls, owner: str, keywords: Mapping[str, Any]) -> Self:
        """They may have been pasted from another engine's examples."""
        table = {**INSIDE_SAMPLING_PARAMS, **foreign.ENGINE}
        return cls(**foreign.keep_known(owner, keywords, cls.__dataclass_fields__, table))

    @property
    def most_images(self) -> int | None:
        limit: Any = (self.limit_mm_per_prompt or {}).get("image")
        return limit.get("count") if isinstance(limit, Mapping) else limit  # vLLM has both forms

    @property
    def reports_processed(self) -> bool:
        return self.logprobs_mode == "processed_logprobs"

    @property
    def full_precision(self) -> bool:
        """Whether nothing may be rounded below float32."""
        return self.dtype == "float32"


def round_count(given: object) -> object:
    if given in (-1, "-1", "auto"):
        return None
    if isinstance(given, str) and (found := _ROUND_COUNT.fullmatch(given)):
        return int(Decimal(found[1]) * _UNITS[found[2]])
    return given
