"""One folder for each family of models, and what they know between them."""

import contextlib
from collections.abc import Set
from importlib import import_module
from pathlib import Path
from typing import Any, NoReturn

from samebits.checkpoint.config import Config
from samebits.checkpoint.gguf.conventions import Conventions
from samebits.checkpoint.quantisers import find_quantiser
from samebits.checkpoint.source import GENERATION, Source
from samebits.errors import CheckpointError
from samebits.families.family import Architecture, Family
from samebits.layers.weights import Weights

# Where a checkpoint shows the signs of several, the first of these counts.
_NAMES = """qwen3_5 qwen2_5_vl qwen2 qwen3 qwen3_vl smollm3 gemma4 gemma3 gpt_oss llama4 llama
    mllama idefics3 mistral bert modernbert"""
_FAMILIES: list[Family] = [import_module(f"{__name__}.{name}").FAMILY for name in _NAMES.split()]

ARCHITECTURES = {name: each for family in _FAMILIES for name, each in family.architectures.items()}
CALL_FORMATS = {sign: each for family in _FAMILIES for sign, each in family.call_formats.items()}
THINKING_MARKS = tuple(marks for family in _FAMILIES for marks in family.thinking_marks)
EFFORTS = {sign: each for family in _FAMILIES for sign, each in family.efforts.items()}
MENDINGS = {name: each for family in _FAMILIES for name, each in family.mendings.items()}
NAMED_TEMPLATES = {n: text for family in _FAMILIES for n, text in family.gguf_templates.items()}
GGUF = Conventions(
    {name: each for family in _FAMILIES for name, each in family.gguf_layouts.items()},
    [each for family in _FAMILIES for each in family.gguf_splittings],
    [each for family in _FAMILIES for each in family.gguf_projectors],
)


def known_tokens(added: Set[str]) -> tuple[set[str], set[str]]:
    """Among a vocabulary's added tokens: those that must be special, and those that end a turn."""
    own = [family for family in _FAMILIES if added >= {*family.control_tokens}]
    controls = {token for family in own for token in family.control_tokens}
    return controls, {token for family in own for token in family.end_tokens}


def write_tiny_model(folder: Path) -> int:
    """One that reaches nearly every kernel, for `samebits check`. Returns the side of its tiles."""
    from samebits.families.llama4 import tiny

    tiny.write_checkpoint(folder)
    return tiny.TILE


def generation_config(source: Source, config: Config) -> Config:
    """The checkpoint's own, over its family's settings if it does not say how to sample."""
    own = Config(source.read_json(GENERATION), GENERATION)
    if source.says_how_to_sample():
        return own
    if config.flag("do_sample", False):  # older releases of transformers kept these settings there
        return config
    stored = source.read_json("tokenizer_config.json").get("chat_template")
    template = source.read_text("chat_template.jinja") or str(stored)
    for model_type, sign, settings in (each for family in _FAMILIES for each in family.sampling):
        if config.text("model_type", "").startswith(model_type) and sign in template:
            return own.with_defaults({"do_sample": True, **settings})
    return own


def is_encoder(config: Config) -> bool:
    known = ARCHITECTURES.get(config.text("model_type", ""))
    return known is not None and known.is_encoder


def find_architecture(config: Config, generates: bool = True) -> Architecture:
    """For a config.json, refusing what it can before weights are fetched.

    The model is loaded up to its first tensor. So a family states what it does not implement once,
    by reading its config before it reads any weight.
    """
    model_type = config.text("model_type")
    if model_type not in ARCHITECTURES:
        raise CheckpointError(
            f"the architecture {model_type!r} is not supported; "
            f"these are: {', '.join(sorted(ARCHITECTURES))}"
        )
    find_quantiser(config)
    ARCHITECTURES[model_type].text_config(config).choice("is_causal", [True])
    nothing: Any = _Unfetched()
    with contextlib.suppress(_NeedsWeightsError):
        ARCHITECTURES[model_type].load(config, Weights(nothing, nothing, predicts_tokens=generates))
    return ARCHITECTURES[model_type]


class _NeedsWeightsError(Exception):
    pass


class _Unfetched:
    """Stands for the tensors and the back end, and ends the loading when either is used."""

    def __getattr__(self, *_: object) -> NoReturn:
        raise _NeedsWeightsError

    __contains__ = __iter__ = __getattr__
