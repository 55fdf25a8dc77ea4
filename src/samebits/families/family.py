"""All that samebits knows about one family of models."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from samebits.checkpoint.config import Config
from samebits.checkpoint.gguf.conventions import Splitting
from samebits.checkpoint.gguf.layout import Layout
from samebits.checkpoint.gguf.projector import Projector
from samebits.checkpoint.source import Source
from samebits.layers.decoder import Decoder
from samebits.layers.rope import context_length
from samebits.layers.tiling import Tiler
from samebits.layers.weights import Weights
from samebits.util.validation import Json


@dataclass(frozen=True)
class Architecture:
    load: Callable[[Config, Weights], Decoder]
    tiler: type[Tiler] | None = None
    text_defaults: Mapping[str, Any] = field(default_factory=dict)
    tokenizer_class: str | None = None  # which transformers uses, whatever a checkpoint names
    context: Callable[[Config], int] = context_length  # of its text config
    is_encoder: bool = False  # it cannot generate
    # For checkpoints from before tokenizer.json: that file's text, made of their own.
    older_tokenizer: Callable[[Source], str | None] = lambda _: None

    def text_config(self, config: Config) -> Config:
        own = config.section("text_config") if "text_config" in config else config
        return own.with_defaults(self.text_defaults)


@dataclass(frozen=True)
class CallFormat:
    """How a tool call is written, perhaps between two marks. The styles are:

    object      {"name": "f", KEY: {...}}
    list        [{"name": "f", KEY: {...}}, ...], all calls after one opener
    name_first  f[ARGS]{...}
    tags        <function=f><parameter=x>value</parameter></function>
    quoted      call:f{x:1,y:QUOTEa stringQUOTE}
    channels    a message of its own, whose header has the opener and the name
    """

    key: str
    opener: str | None = None
    closer: str | None = None
    needs_marks: bool = False  # otherwise the model also writes calls bare
    style: Literal["object", "list", "name_first", "tags", "quoted", "channels"] = "object"
    id_length: int | None = None  # of a call's id, if the template insists on one
    tools_variable: str | None = None  # the template's own name for `tools`
    quote: str = ""
    # For a template that needs them changed: a tool's function, and a turn of text with calls.
    declared: Callable[[Json], Json] | None = None
    replayed: Callable[[Json], list[Json]] | None = None

    @property
    def is_plain(self) -> bool:
        return self == CallFormat(self.key, self.opener, self.closer, self.needs_marks)


TOOL_CALL_TAGS = CallFormat("arguments", "<tool_call>", "</tool_call>", needs_marks=True)


class ThinkingMarks(NamedTuple):
    opener: str
    closer: str
    heading: str = ""  # which follows the opener, and is no part of the thought
    recurs: bool = False  # the model may think again within its answer


class Published(NamedTuple):
    """The sampling settings that makers publish, for a checkpoint that has lost or never had them.
    Most GGUF files have none, and a thinking model that is decoded greedily tends to loop."""

    model_type: str  # its start
    sign: str  # text in the chat template, since one architecture serves several makers
    settings: Json


Mending = Callable[[bool, Collection[str]], Json]
"""From whether a tokenizer is byte-level, and its special tokens, to changes of tokenizer.json."""


@dataclass(frozen=True, kw_only=True)
class Family:
    """Fine-tunes borrow other families' templates, so end tokens, calls and thinking are
    recognised in a checkpoint's tokenizer and template, whatever its architecture."""

    architectures: Mapping[str, Architecture]  # by `model_type`
    gguf_layouts: Mapping[str, type[Layout]] = field(default_factory=dict)
    gguf_projectors: Sequence[type[Projector]] = ()
    gguf_splittings: Sequence[Splitting] = ()
    gguf_templates: Mapping[str, str] = field(default_factory=dict)  # which a file may only name
    mendings: Mapping[str, Mending] = field(default_factory=dict)  # by the tokenizer's class
    # Special whatever a file says. The end tokens count only in a vocabulary that has all these.
    control_tokens: Sequence[str] = ()
    end_tokens: Sequence[str] = ()  # of a text, a turn or a message
    call_formats: Mapping[str, CallFormat] = field(default_factory=dict)  # by text in the template
    thinking_marks: Sequence[ThinkingMarks] = ()
    # By text in a template that takes any reasoning effort: those that its models have learnt.
    efforts: Mapping[str, Sequence[str]] = field(default_factory=dict)
    sampling: Sequence[Published] = ()
