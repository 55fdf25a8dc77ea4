"""What a caller may ask of an engine."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

from samebits.checks import brief, check_flag, check_integer, check_names, check_text
from samebits.errors import InvalidRequestError

_FOREIGN_NAMES = {
    "torch_dtype": "use dtype",
    "device_map": "use device",
    "tensor_parallel_size": "use device, which takes a list of GPUs to spread layers over",
    "pipeline_parallel_size": "use device, which takes a list of GPUs to spread layers over",
    "seed": "set seed in SamplingParams; an engine has no random state",
    "quantization": "only bfloat16, float16 and float32 weights are supported",
    "token": "log in with `hf auth login`, or set HF_TOKEN",
}
# vLLM scripts pass these, and they ask for nothing that changes a result here.
_HARMLESS_NAMES = ("gpu_memory_utilization", "enforce_eager", "trust_remote_code")


@dataclass(frozen=True, kw_only=True)
class EngineSettings:
    """The keyword arguments of `LLM`. None means a default that suits the model and machine."""

    revision: str | None = None
    device: str | Sequence[str | int] = "auto"
    dtype: str = "auto"
    max_model_len: int | None = None
    mm_processor_kwargs: Mapping[str, Any] | None = None
    # The rest change speed and memory, never a result.
    threads: int | None = None
    max_num_seqs: int | None = None
    max_num_batched_tokens: int | None = None
    kv_cache_tokens: int | None = None
    enable_prefix_caching: bool = True
    speculative_tokens: int | None = None

    def __post_init__(self) -> None:
        if self.revision is not None:
            check_text("revision", self.revision)
        if self.dtype not in ("auto", "bfloat16", "float32"):
            raise InvalidRequestError(
                f"dtype must be 'auto', 'bfloat16' or 'float32', not {brief(self.dtype)}",
                param="dtype",
            )
        if not isinstance(self.mm_processor_kwargs, Mapping | None):
            raise InvalidRequestError(
                "mm_processor_kwargs must be a dict", param="mm_processor_kwargs"
            )
        for name in ("max_model_len", "max_num_seqs", "max_num_batched_tokens", "kv_cache_tokens"):
            if getattr(self, name) is not None:
                check_integer(name, getattr(self, name), 1)
        if self.threads is not None:
            check_integer("threads", self.threads, 1, 1024)
        if self.speculative_tokens is not None:
            check_integer("speculative_tokens", self.speculative_tokens, 0, 64)
        check_flag("enable_prefix_caching", self.enable_prefix_caching)

    @property
    def full_precision(self) -> bool:
        """Whether nothing may be rounded below float32."""
        return self.dtype == "float32"


def check_other_keywords(keywords: Mapping[str, object]) -> None:
    """Vet the arguments of `LLM` that are not settings, as pasted from other engines' examples."""
    known = [field.name for field in fields(EngineSettings)]
    check_names("LLM", keywords, [*known, *_HARMLESS_NAMES], _FOREIGN_NAMES)
    if keywords.get("trust_remote_code"):
        raise InvalidRequestError(
            "trust_remote_code must be False: samebits never runs code from a checkpoint",
            param="trust_remote_code",
        )
