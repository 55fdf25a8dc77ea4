"""Qwen2.5-VL's tower. In all but a few layers, a patch attends only within its square window."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from samebits.checkpoint.config import Config
from samebits.device.protocol import Tensor
from samebits.families.qwen3_vl.tiler import QwenTiler
from samebits.families.qwen3_vl.tower import read_shape
from samebits.layers import vision
from samebits.layers.bands import Bands, Patches, frequencies
from samebits.layers.batch import TiledImage
from samebits.layers.decoder import InPieces, NormShape, RmsNorm
from samebits.layers.weights import Weights
from samebits.util.arrays import FloatArray

_NAMES = vision.LayerNames(("norm1", "norm2"), "attn", ["qkv"], "proj")


@dataclass(frozen=True, eq=False)
class TowerSettings:
    shape: vision.VisionShape
    frames: int
    turns: FloatArray
    window: int  # tiles along its side
    in_windows: Sequence[bool]  # for each layer

    @classmethod
    def read(cls, config: Config) -> Self:
        config.choice("in_chans", [3])
        shape = read_shape(config.with_defaults({"patch_size": 14}), gated=True)
        tile = shape.side * shape.patch
        if not (window := config.size("window_size", 112) // tile):
            raise config.fault("window_size", f"must hold a token's {tile} pixels")
        whole = config.items("fullatt_block_indexes", [7, 15, 23, 31])
        if any(type(index) is not int for index in whole):
            raise config.fault("fullatt_block_indexes", "must be a list of integers")
        return cls(
            shape=shape,
            frames=config.few("temporal_patch_size", 2),
            turns=frequencies(config, shape.head_dim // 2),
            window=window,
            in_windows=[index not in whole for index in range(config.few("depth", 32))],
        )


class Qwen25Tiler(QwenTiler):
    def read_tower(self, tower: Config) -> vision.VisionShape:
        return TowerSettings.read(tower).shape


class Tower:
    def __init__(self, settings: TowerSettings, weights: Weights, text_width: int) -> None:
        self._backend, self._settings, self._text_width = weights.backend, settings, text_width
        shape, convolution = settings.shape, weights["patch_embed.proj"].as_stored()
        patch = 3, settings.frames, shape.patch, shape.patch
        kernel = convolution.read("weight", shape.width, *patch)
        self._patches = convolution.matrix([kernel.reshape(shape.width, -1)])
        self._layers = [
            vision.GatedEncoderLayer(weights[f"blocks.{index}"], shape, _NAMES)
            for index in range(len(settings.in_windows))
        ]
        merger, joined = weights["merger"], shape.width * shape.patches
        self._norm = RmsNorm(merger["ln_q"], NormShape(shape.width, shape.eps))
        self._up = merger.linear({"mlp.0": joined}, joined, bias=True)
        self._down = merger.linear({"mlp.2": text_width}, joined, bias=True)
        self._merging_work = joined * (joined + text_width)

    def encoded_bytes(self, images: Sequence[TiledImage]) -> int:
        return sum(image.num_tiles for image in images) * self._text_width * 4

    def encode(
        self, images: Sequence[TiledImage], tiles: Sequence[FloatArray], adapter: int
    ) -> InPieces[Tensor]:
        settings, (image,), (pixels,) = self._settings, images, tiles
        bands = Bands(self._backend, settings.shape, image, adapter, settings.window)

        def to_states(patches: Patches) -> Tensor:
            return self._patches(patches.pixels, adapter)

        def to_tokens(x: Tensor) -> Tensor:
            inner = self._up(bands.join(self._norm(x)), adapter, activation="gelu")
            return self._down(inner, adapter)

        yield from bands.embed(pixels, to_states, settings.turns, settings.frames)
        for layer, in_windows in zip(self._layers, settings.in_windows, strict=True):
            yield from bands.through(layer, in_windows)
        return (yield from bands.merge(to_tokens, self._text_width, self._merging_work))
