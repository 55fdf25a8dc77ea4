"""LLM inference in which a request gets the same bits alone or in any batch.

The names in `__all__` are public and stay working. Everything else is internal.
"""

from samebits.async_llm import AsyncEngineArgs, AsyncLLM, AsyncLLMEngine
from samebits.errors import (
    CapacityError,
    CheckpointError,
    GenerationError,
    InvalidRequestError,
    SamebitsError,
)
from samebits.inputs import PromptType, TextPrompt, TokensPrompt
from samebits.jobs import BatchSummary, run_batch
from samebits.llm import LLM
from samebits.lora.request import LoRARequest
from samebits.outputs import CompletionOutput, Delta, Logprob, RequestOutput
from samebits.params import SamplingParams, StructuredOutputsParams

__all__ = [
    "LLM",
    "AsyncEngineArgs",
    "AsyncLLM",
    "AsyncLLMEngine",
    "BatchSummary",
    "CapacityError",
    "CheckpointError",
    "CompletionOutput",
    "Delta",
    "GenerationError",
    "InvalidRequestError",
    "LoRARequest",
    "Logprob",
    "PromptType",
    "RequestOutput",
    "SamebitsError",
    "SamplingParams",
    "StructuredOutputsParams",
    "TextPrompt",
    "TokensPrompt",
    "run_batch",
]
