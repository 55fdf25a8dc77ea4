"""All that samebits knows about one family of models."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from samebits.checkpoint.config import Config
from samebits.models.decoder import Decoder
from samebits.models.tiling import Tiler
from samebits.models.weights import Weights


@dataclass(frozen=True)
class Architecture:
    load: Callable[[Config, Weights], Decoder]
    tiler: type[Tiler] | None = None


@dataclass(frozen=True)
class CallFormat:
    """How a tool call is written: `{"name": ..., KEY: {...}}`, perhaps between two marks."""

    key: str
    opener: str | None = None
    closer: str | None = None
    needs_marks: bool = False  # otherwise the model also writes calls bare


@dataclass(frozen=True, kw_only=True)
class Family:
    """Fine-tunes borrow other families' templates, so end tokens and call formats are recognised
    in a checkpoint's tokenizer and template, whatever its architecture."""

    architectures: Mapping[str, Architecture]  # by `model_type`
    end_tokens: tuple[str, ...] = ()  # of a text, a turn or a message
    call_formats: Mapping[str, CallFormat] = field(default_factory=dict)  # by text in the template
