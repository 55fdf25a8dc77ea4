"""What text encoders share. Their tokens attend both ways, and they predict none."""

from collections.abc import Callable
from dataclasses import replace

from samebits.checkpoint.config import Config
from samebits.device.protocol import Activation
from samebits.layers.decoder import Decoder, Layer, TextShape
from samebits.layers.weights import Weights

_GELUS: dict[str, Activation] = {
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}


def gelu_of(config: Config, key: str) -> Activation:
    config.choice(key, list(_GELUS))
    return _GELUS[config.text(key, "gelu")]


class Encoder(Decoder):
    both_ways = True

    def __init__(
        self, shape: TextShape, body: Weights, load_layer: Callable[[int, Weights], Layer]
    ) -> None:
        # Encoders have a few very large activations, which plain 8-bit codes serve badly.
        body = replace(body, predicts_tokens=False, narrow=True)
        super().__init__(replace(shape, tied=False), body, body, load_layer)
