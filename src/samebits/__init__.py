"""LLM inference in which a request gets the same bits alone or in any batch.

The names in `__all__` are public and stay working. Everything else is internal.
"""

from samebits import vllm
from samebits.adapters.request import LoRARequest
from samebits.device.sharing import Device
from samebits.errors import (
    CapacityError,
    CheckpointError,
    GenerationError,
    InvalidRequestError,
    SamebitsError,
)
from samebits.jobs import BatchSummary, run_batch
from samebits.llm import LLM
from samebits.outputs import (
    ClassificationOutput,
    CompletionOutput,
    Delta,
    EmbeddingOutput,
    LabelOutput,
    Logprob,
    PoolingRequestOutput,
    RequestOutput,
    ScoringOutput,
)
from samebits.params import PoolingParams, PromptType, SamplingParams, StructuredOutputsParams
from samebits.vllm.async_llm import AsyncEngineArgs, AsyncLLM, AsyncLLMEngine
from samebits.vllm.inputs import TextPrompt, TokensPrompt

__path__ += vllm.__path__

__all__ = [
    "LLM",
    "AsyncEngineArgs",
    "AsyncLLM",
    "AsyncLLMEngine",
    "BatchSummary",
    "CapacityError",
    "CheckpointError",
    "ClassificationOutput",
    "CompletionOutput",
    "Delta",
    "Device",
    "EmbeddingOutput",
    "GenerationError",
    "InvalidRequestError",
    "LabelOutput",
    "LoRARequest",
    "Logprob",
    "PoolingParams",
    "PoolingRequestOutput",
    "PromptType",
    "RequestOutput",
    "SamebitsError",
    "SamplingParams",
    "ScoringOutput",
    "StructuredOutputsParams",
    "TextPrompt",
    "TokensPrompt",
    "run_batch",
]
