"""The architectures, each written once against the back-end protocol."""

from collections.abc import Callable

from samebits.checkpoint.config import Config
from samebits.errors import CheckpointError
from samebits.models.decoder import Decoder
from samebits.models.idefics3 import Idefics3
from samebits.models.llama import Llama
from samebits.models.llama4 import Llama4, Llama4Text
from samebits.models.mllama import Mllama
from samebits.models.qwen2 import Qwen2
from samebits.models.rope import rope_settings
from samebits.models.weights import Weights

Architecture = Callable[[Config, Weights], Decoder]

ARCHITECTURES: dict[str, Architecture] = {
    "llama": Llama,
    "qwen2": Qwen2,
    "mllama": Mllama,
    "llama4": Llama4,
    "llama4_text": Llama4Text,
    "idefics3": Idefics3,
}


def text_config(config: Config) -> Config:
    return config.section("text_config") if "text_config" in config else config


def find_architecture(config: Config) -> Architecture:
    """The model class for a config.json, refusing what it can before weights are fetched."""
    model_type = config.text("model_type")
    if model_type not in ARCHITECTURES:
        raise CheckpointError(
            f"the architecture {model_type!r} is not supported; "
            f"these are: {', '.join(ARCHITECTURES)}"
        )
    for place in (config, text_config(config)):
        for key in ("quantization_config", "quantization"):
            if key in place:
                method = place.section(key).text("quant_method", "an unnamed method")
                raise CheckpointError(
                    f"this checkpoint is quantised with {method}, which is not supported: "
                    "use its bfloat16, float16 or float32 original"
                )
    rope_settings(text_config(config), default_theta=1.0)
    return ARCHITECTURES[model_type]
