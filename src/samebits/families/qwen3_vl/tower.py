"""Qwen's vision tower, in which every patch of an image attends to every other."""

import functools
import math
from collections.abc import Sequence

import numpy as np

from samebits.checkpoint.config import Config
from samebits.device.protocol import Tensor
from samebits.layers import vision
from samebits.layers.bands import Bands, Patches, frequencies
from samebits.layers.batch import TiledImage
from samebits.layers.blocks import LayerNorm
from samebits.layers.decoder import InPieces
from samebits.layers.weights import Weights
from samebits.util.arrays import FloatArray, IntArray

_NAMES = vision.LayerNames(
    ("norm1", "norm2"), "attn", ["qkv"], "proj", ("linear_fc1", "linear_fc2")
)


def read_shape(config: Config, gated: bool = False) -> vision.VisionShape:
    """A tile is the square of patches that is merged into one token."""
    config.section("rope_parameters").choice("rope_type", ["axial", "default"])
    config.choice("in_channels", [3])
    shape = vision.read_vision_shape(
        config,
        heads=config.size("num_heads", 16),
        eps=1e-6,
        activation="silu" if gated else "gelu_pytorch_tanh",
        side=config.few("spatial_merge_size", 2),
        gated=gated,
    )
    if shape.width % (4 * shape.heads):
        raise config.fault("num_heads", "rope on two axes needs a head size that 4 divides")
    return shape


class Tower:
    """A token's features are its embedding and then, side by side, one for each of `taps`: the
    layers whose output is also merged."""

    def __init__(
        self, config: Config, weights: Weights, text_width: int, taps: Sequence[int] = ()
    ) -> None:
        self._backend = weights.backend
        self._shape = shape = read_shape(config)
        self._frames = config.few("temporal_patch_size", 2)
        convolution = weights["patch_embed.proj"].as_stored()
        kernel = convolution.read("weight", shape.width, 3, self._frames, shape.patch, shape.patch)
        bias = convolution.floats("bias", shape.width)
        self._patches = convolution.matrix([kernel.reshape(shape.width, -1)], bias)
        learned = config.size("num_position_embeddings", 2304)
        side = math.isqrt(learned)
        positions = weights.floats("pos_embed.weight", learned, shape.width)
        self._positions = positions[: side * side].reshape(side, side, shape.width)
        self._frequencies = frequencies(config, shape.head_dim // 2)
        self._layers = [
            vision.EncoderLayer(weights[f"blocks.{index}"], shape, _NAMES)
            for index in range(config.few("depth", 27))
        ]
        self._merger = _Merger(weights["merger"], shape, text_width, joins_first=False)
        self._taps = {
            layer: _Merger(
                weights[f"deepstack_merger_list.{index}"], shape, text_width, joins_first=True
            )
            for index, layer in enumerate(taps)
        }
        self._text_width = text_width

    def encoded_bytes(self, images: Sequence[TiledImage]) -> int:
        tokens = sum(image.num_tiles for image in images)
        return tokens * (1 + len(self._taps)) * self._text_width * 4

    def encode(
        self, images: Sequence[TiledImage], tiles: Sequence[FloatArray], adapter: int
    ) -> InPieces[Tensor]:
        (image,), (pixels,) = images, tiles
        bands = Bands(self._backend, self._shape, image, adapter)
        to_states = functools.partial(self._embed, image, adapter)
        yield from bands.embed(pixels, to_states, self._frequencies, self._frames)
        tapped = []
        for index, layer in enumerate(self._layers):
            yield from bands.through(layer)
            if merger := self._taps.get(index):
                tapped.append((yield from merger(bands)))
        embeddings = yield from self._merger(bands)
        del bands
        return self._backend.join_columns([embeddings, *tapped])

    def _embed(self, image: TiledImage, adapter: int, patches: Patches) -> Tensor:
        ops, shape = self._backend, self._shape
        pixels, rows, columns = patches
        down = _neighbours(rows, image.grid[0] * shape.side, len(self._positions))
        across = _neighbours(columns, image.grid[1] * shape.side, len(self._positions))
        positions = np.zeros((len(rows), shape.width), np.float32)
        for row, row_share in down:
            for column, column_share in across:
                positions += self._positions[row, column] * (row_share * column_share)[:, None]
        return self._patches(pixels, adapter, residual=ops.tensor(positions))


def _neighbours(places: IntArray, count: int, learned: int) -> list[tuple[IntArray, FloatArray]]:
    """The learned positions on either side of each of `count` places, and their shares in it.

    The first place lies on the first learned position, and the last on the last.
    """
    exact = (places * (learned - 1)).astype(np.float32) / np.float32(max(count - 1, 1))
    before = exact.astype(np.int64)
    past = exact - before.astype(np.float32)
    return [(before, 1 - past), (np.minimum(before + 1, learned - 1), past)]


class _Merger:
    """Joins a tile's patches into one token. The norm is of each patch, or of all once joined."""

    def __init__(
        self, weights: Weights, shape: vision.VisionShape, text_width: int, *, joins_first: bool
    ) -> None:
        self._joined, self._width = shape.width * shape.patches, text_width
        self._joins_first = joins_first
        span = self._joined if joins_first else shape.width
        self._norm = LayerNorm(weights["norm"], span, shape.eps)
        self._up = weights.linear({"linear_fc1": self._joined}, self._joined, bias=True)
        self._down = weights.linear({"linear_fc2": text_width}, self._joined, bias=True)

    def __call__(self, bands: Bands) -> InPieces[Tensor]:
        def to_tokens(x: Tensor) -> Tensor:
            x = self._norm(bands.join(x)) if self._joins_first else bands.join(self._norm(x))
            return self._down(self._up(x, bands.adapter, activation="gelu"), bands.adapter)

        return bands.merge(to_tokens, self._width, self._joined * (self._joined + self._width))
