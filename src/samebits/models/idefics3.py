"""Idefics3 and SmolVLM: a SigLIP encoder whose features replace placeholders in a Llama."""

import numpy as np

from samebits.arrays import FloatArray
from samebits.backends.protocol import Tensor
from samebits.checkpoint.config import Config
from samebits.models import vision
from samebits.models.decoder import InPieces
from samebits.models.llama import Llama
from samebits.models.weights import Weights


class Idefics3(Llama):
    def __init__(self, config: Config, weights: Weights) -> None:
        text = config.section("text_config")
        if text.text("model_type", "llama") != "llama":
            raise text.fault("model_type", "only 'llama' is supported inside idefics3")
        tied = {"tie_word_embeddings": config.flag("tie_word_embeddings", False)}
        super().__init__(Config({**text.values, **tied}, text.where), weights, "model.text_model")
        width = self.shape.width
        encoder = _Encoder(config, weights["model"], width)
        self.vision = vision.TileFeatures(self.backend, encoder, features_per_tile(config), width)


def _vision_shape(config: Config) -> vision.VisionShape:
    section = config.section("vision_config")
    return vision.read_vision_shape(
        section,
        heads=section.size("num_attention_heads", 16),
        eps=section.number("layer_norm_eps", 1e-6),
        activation="gelu_pytorch_tanh",
    )


def features_per_tile(config: Config) -> int:
    return _vision_shape(config).patches // config.size("scale_factor", 2) ** 2


class _Encoder:
    def __init__(self, config: Config, weights: Weights, text_width: int) -> None:
        self._backend = weights.backend
        self._shape = shape = _vision_shape(config)
        self._block = config.size("scale_factor", 2)
        tower = weights["vision_model"]
        embeddings = tower["embeddings"]
        self._patches = vision.patch_convolution(embeddings["patch_embedding"], shape, bias=True)
        positions = embeddings.floats("position_embedding.weight", shape.patches, shape.width)
        self._positions = self._backend.tensor(positions)
        self._layers = [
            vision.EncoderLayer(
                tower[f"encoder.layers.{index}"],
                shape,
                norms=("layer_norm1", "layer_norm2"),
                output="out_proj",
            )
            for index in range(config.section("vision_config").size("num_hidden_layers", 12))
        ]
        self._norm = vision.LayerNorm(tower["post_layernorm"], shape.width, shape.eps)
        self._projection = weights["connector.modality_projection"].linear(
            {"proj": text_width}, shape.width * self._block**2
        )
        self._attend = vision.PatchAttention(
            self._backend, shape, np.full(shape.patches, shape.patches)
        )

    def __call__(self, tile: FloatArray) -> InPieces[Tensor]:
        ops, shape = self._backend, self._shape
        pixels = ops.tensor(vision.cut_patches(tile, shape))
        x = ops.linear(pixels, self._patches, residual=self._positions)
        for layer in self._layers:
            x = yield from layer(x, self._attend)
        x = vision.pixel_shuffle(ops, self._norm(x), shape.side, self._block)
        return ops.linear(x, self._projection)
