"""Mistral 3's images: the Pixtral tower, whose patches are merged in squares into tokens."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from samebits.checkpoint.config import Config
from samebits.device.protocol import Activation, Tensor
from samebits.errors import CheckpointError
from samebits.families.mistral.text import Mistral
from samebits.layers import vision
from samebits.layers.bands import Bands, Patches, frequencies
from samebits.layers.batch import TiledImage
from samebits.layers.decoder import InPieces, NormShape, RmsNorm, TextShape, text_section
from samebits.layers.weights import Weights
from samebits.util.arrays import FloatArray

_NAMES = vision.LayerNames(("attention_norm", "ffn_norm"), "attention", feed_forward="feed_forward")


class Mistral3(Mistral):
    """It reads only text if the tower is left out or not supported. The tiler tells why."""

    def __init__(self, config: Config, weights: Weights) -> None:
        super().__init__(text_section(config, tied=True), weights)
        tower = weights.first_of("vision_tower", "model.vision_tower")
        projector = weights.first_of("multi_modal_projector", "model.multi_modal_projector")
        settings = None
        with contextlib.suppress(CheckpointError):
            settings = TowerSettings.read(config)
        if settings and tower.exists() and projector.exists():
            self.vision = _Tower(settings, tower, projector, self.shape)


@dataclass(frozen=True, eq=False)
class TowerSettings:
    shape: vision.VisionShape  # a tile is the square of patches that is merged into one token
    layers: int
    turns: FloatArray
    projector_activation: Activation | None
    projector_bias: bool

    @classmethod
    def read(cls, config: Config) -> Self:
        tower = config.section("vision_config")
        tower.choice("model_type", ["pixtral"])
        tower.choice("num_channels", [3])
        tower.section("rope_parameters").choice("rope_type", ["axial", "default"])
        shape = vision.read_vision_shape(
            tower,
            heads=tower.few("num_attention_heads", 16),
            eps=1e-5,
            activation="gelu",
            side=config.few("spatial_merge_size", 2),
            gated=True,
        )
        if shape.head_dim % 4:
            problem = "rope on two axes needs a head size that 4 divides"
            raise tower.fault("num_attention_heads", problem)
        tower.choice("head_dim", [shape.head_dim])
        layers = tower.few("num_hidden_layers", 24)
        config.choice("vision_feature_layer", [-1, layers])
        return cls(
            shape=shape,
            layers=layers,
            turns=frequencies(tower, shape.head_dim).reshape(-1, 2).T,  # rows take every other one
            projector_activation=vision.read_activation(config, "projector_hidden_act", "gelu"),
            projector_bias=config.flag("multimodal_projector_bias", False),
        )


class _Tower:
    def __init__(
        self, settings: TowerSettings, tower: Weights, projector: Weights, text: TextShape
    ) -> None:
        shape, width, bias = settings.shape, settings.shape.width, settings.projector_bias
        self._backend, self._settings, self._text_width = tower.backend, settings, text.width
        self._patches = vision.patch_convolution(tower["patch_conv"], shape, bias=False)
        self._first_norm = RmsNorm(tower["ln_pre"], NormShape(width, shape.eps))
        self._layers = [
            vision.GatedEncoderLayer(tower[f"transformer.layers.{i}"], shape, _NAMES, bias=False)
            for i in range(settings.layers)
        ]
        self._last_norm = RmsNorm(projector["norm"], NormShape(width, text.eps))
        # The checkpoint has a channel's patches together, where we have a patch's channels.
        by_patch = np.arange(width * shape.patches).reshape(width, -1).T.ravel()
        self._merging = projector["patch_merger"].linear(
            {"merging_layer": width}, len(by_patch), input_order=by_patch
        )
        self._up = projector.linear({"linear_1": text.width}, width, bias=bias)
        self._down = projector.linear({"linear_2": text.width}, text.width, bias=bias)

    def encoded_bytes(self, images: Sequence[TiledImage]) -> int:
        return sum(image.num_tiles for image in images) * self._text_width * 4

    def encode(
        self, images: Sequence[TiledImage], tiles: Sequence[FloatArray], adapter: int
    ) -> InPieces[Tensor]:
        settings, shape, text_width = self._settings, self._settings.shape, self._text_width
        (image,), (pixels,) = images, tiles
        bands = Bands(self._backend, shape, image, adapter)

        def to_states(patches: Patches) -> Tensor:
            return self._first_norm(self._patches(patches.pixels, adapter))

        def to_tokens(x: Tensor) -> Tensor:
            x = self._merging(bands.join(self._last_norm(x)), adapter)
            x = self._up(x, adapter, activation=settings.projector_activation)
            return self._down(x, adapter)

        yield from bands.embed(pixels, to_states, settings.turns)
        for layer in self._layers:
            yield from bands.through(layer)
        work = shape.patches * shape.width**2 + text_width * (shape.width + text_width)
        return (yield from bands.merge(to_tokens, text_width, work))
