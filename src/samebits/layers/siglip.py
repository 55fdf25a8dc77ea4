"""The SigLIP vision tower, which encodes one square tile."""

import numpy as np

from samebits.checkpoint.config import Config
from samebits.device.protocol import Tensor
from samebits.layers import vision
from samebits.layers.blocks import LayerNorm
from samebits.layers.decoder import InPieces
from samebits.layers.weights import Weights
from samebits.util.arrays import FloatArray

_NAMES = vision.LayerNames(("layer_norm1", "layer_norm2"), output="out_proj")


def read_shape(config: Config) -> vision.VisionShape:
    return vision.read_vision_shape(
        config,
        heads=config.size("num_attention_heads", 12),
        eps=config.number("layer_norm_eps", 1e-6),
        activation="gelu_pytorch_tanh",
    )


class Tower:
    def __init__(self, config: Config, weights: Weights) -> None:
        self._backend = ops = weights.backend
        self.shape = shape = read_shape(config)
        embeddings = weights["embeddings"]
        self._patches = vision.patch_convolution(embeddings["patch_embedding"], shape, bias=True)
        positions = embeddings.floats("position_embedding.weight", shape.patches, shape.width)
        self._positions = ops.tensor(positions)
        self._layers = [
            vision.EncoderLayer(weights[f"encoder.layers.{index}"], shape, _NAMES)
            for index in range(config.few("num_hidden_layers", 12))
        ]
        self._norm = LayerNorm(weights["post_layernorm"], shape.width, shape.eps)
        self._attend = vision.PatchAttention(ops, shape, np.full(shape.patches, shape.patches))

    def __call__(self, tile: FloatArray, adapter: int) -> InPieces[Tensor]:
        """[patches, width], row-major."""
        pixels = self._backend.tensor(vision.cut_patches(tile, self.shape))
        x = self._patches(pixels, adapter, residual=self._positions)
        for layer in self._layers:
            x = yield from layer(x, self._attend, adapter)
        return self._norm(x)
