"""One file or folder for each family of models, and the list of them."""

from samebits.checkpoint.config import Config
from samebits.checkpoint.quantisers import find_quantiser
from samebits.errors import CheckpointError
from samebits.models.families import idefics3, llama, llama4, mllama, qwen2
from samebits.models.family import Architecture, Family
from samebits.models.rope import rope_settings

# Where a template shows the call formats of several, the first of these counts.
_FAMILIES: list[Family] = [each.FAMILY for each in (qwen2, llama4, llama, mllama, idefics3)]

ARCHITECTURES = {name: each for family in _FAMILIES for name, each in family.architectures.items()}
END_TOKENS = frozenset(token for family in _FAMILIES for token in family.end_tokens)
CALL_FORMATS = {sign: each for family in _FAMILIES for sign, each in family.call_formats.items()}


def text_config(config: Config) -> Config:
    return config.section("text_config") if "text_config" in config else config


def find_architecture(config: Config) -> Architecture:
    """For a config.json, refusing what it can before weights are fetched."""
    model_type = config.text("model_type")
    if model_type not in ARCHITECTURES:
        raise CheckpointError(
            f"the architecture {model_type!r} is not supported; "
            f"these are: {', '.join(sorted(ARCHITECTURES))}"
        )
    find_quantiser(config)
    rope_settings(text_config(config), default_theta=1.0)
    return ARCHITECTURES[model_type]
