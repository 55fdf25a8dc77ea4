"""What a caller may ask of an engine. `LLM`, the command line and docs/settings.md follow this."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Annotated, Any, Literal, Self

from samebits.params import SamplingParams
from samebits.util.validation import Between, check_fields, check_names, field_error, setting

_FOREIGN_NAMES = {
    **{
        each.name: f"it goes inside SamplingParams({each.name}=...)"
        for each in fields(SamplingParams)
    },
    "torch_dtype": "use dtype",
    "device_map": "use device",
    "tensor_parallel_size": "use device, which takes a list of GPUs to spread layers over",
    "pipeline_parallel_size": "use device, which takes a list of GPUs to spread layers over",
    "token": "log in with `hf auth login`, or set HF_TOKEN",
}
# vLLM scripts pass these, and they ask for nothing that changes a result here.
_HARMLESS_NAMES = ("gpu_memory_utilization", "enforce_eager", "trust_remote_code")

_Size = Annotated[int, Between(1)]


@dataclass(frozen=True, kw_only=True)
class ModelSettings:
    """Those that can change a result, and that a batch job therefore records."""

    revision: str | None = setting("A hub branch, tag or commit; `main` by default.")
    tokenizer: str | None = setting(
        "A hub name or folder whose tokenizer and chat template replace the model's."
    )
    dtype: Literal["auto", "bfloat16", "float32"] = setting(
        "On a CPU, `auto` or `bfloat16` is weights as stored, float32 arithmetic and a float16 "
        "cache. `float32` rounds nothing below float32.",
        "auto",
    )
    quantization: Literal["int8"] | None = setting(
        "`int8` quantises 16- and 32-bit weights as they load. Quantised ones need no setting."
    )
    max_model_len: _Size | None = setting("The context limit; the model's by default.")
    mm_processor_kwargs: Mapping[str, Any] | None = setting("Image settings.")


@dataclass(frozen=True, kw_only=True)
class EngineSettings(ModelSettings):
    """The keyword arguments of `LLM`. Those after `device` change only speed and memory."""

    device: Any = setting("`auto`, `cpu`, `cuda`, `cuda:1`, or a list of GPUs.", "auto")
    threads: Annotated[int, Between(1, 1024)] | None = setting(
        "CPU threads; by default the physical cores, within container limits."
    )
    max_num_seqs: _Size | None = setting("Sequences in a step; on a CPU 48 to 256, by threads.")
    max_num_batched_tokens: _Size | None = setting(
        "Tokens in a step; on a CPU 576 to 2,304, by threads."
    )
    kv_cache_tokens: _Size | None = setting(
        "The cache; by default one context or 1,024 a sequence, within 60% of free memory. A "
        "request that outgrows all of it fails, and is never shortened."
    )
    enable_prefix_caching: bool = setting("Reuse shared prefixes, in blocks of 32 tokens.", True)
    speculative_tokens: Annotated[int, Between(0, 64)] | None = setting(
        "The longest draft, from repeats in the context or from a grammar; 8 by default."
    )

    def __post_init__(self) -> None:
        if isinstance(self.tokenizer, os.PathLike):  # a manifest holds only JSON
            object.__setattr__(self, "tokenizer", os.fspath(self.tokenizer))
        check_fields(self)

    @classmethod
    def from_keywords(cls, owner: str, keywords: Mapping[str, Any]) -> Self:
        """They may have been pasted from another engine's examples."""
        own = [each.name for each in fields(cls)]
        check_names(owner, keywords, [*own, *_HARMLESS_NAMES], _FOREIGN_NAMES)
        if keywords.get("trust_remote_code"):
            raise field_error(
                "trust_remote_code", "must be False: samebits never runs code from a checkpoint"
            )
        return cls(**{name: keywords[name] for name in keywords.keys() & own})

    @property
    def full_precision(self) -> bool:
        """Whether nothing may be rounded below float32."""
        return self.dtype == "float32"
