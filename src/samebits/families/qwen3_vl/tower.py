"""Qwen's vision tower, in which every patch of an image attends to every other.

An image may have 65,536 patches. So it is worked on in bands of whole tiles, and only its states
and one layer's queries, keys and values exist in full.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from samebits.checkpoint.config import Config
from samebits.device.protocol import AttentionPlan, Cache, Indices, Tensor, blocks_for
from samebits.layers import rope, vision
from samebits.layers.batch import TiledImage
from samebits.layers.blocks import LayerNorm
from samebits.layers.decoder import InPieces
from samebits.layers.weights import Weights
from samebits.util.arrays import FloatArray, IntArray

TILES_IN_A_BAND = 256
_NAMES = vision.LayerNames(
    ("norm1", "norm2"), "attn", ["qkv"], "proj", ("linear_fc1", "linear_fc2")
)


def read_shape(config: Config) -> vision.VisionShape:
    """A tile is the square of patches that is merged into one token."""
    config.section("rope_parameters").choice("rope_type", ["axial", "default"])
    config.choice("in_channels", [3])
    shape = vision.read_vision_shape(
        config,
        heads=config.size("num_heads", 16),
        eps=1e-6,
        activation="gelu_pytorch_tanh",
        side=config.few("spatial_merge_size", 2),
    )
    if shape.width % (4 * shape.heads):
        raise config.fault("num_heads", "rope on two axes needs a head size that 4 divides")
    return shape


@dataclass
class _Band:
    x: Tensor  # [patches, width], a tile after a tile
    tiles: IntArray  # their numbers in the image
    rotation: Tensor
    slots: Indices
    plan: AttentionPlan
    adapter: int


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
        self._frequencies = _frequencies(config, shape)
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
        ops, shape = self._backend, self._shape
        (image,), (pixels,) = images, tiles
        patches = image.num_tiles * shape.patches
        bands = []
        for first in range(0, image.num_tiles, TILES_IN_A_BAND):
            own = np.arange(first, min(first + TILES_IN_A_BAND, image.num_tiles))
            bands.append(self._embed(image, own, pixels[own], adapter))
            yield len(own) * pixels[0].size * self._frames * shape.width

        cache = ops.new_cache(blocks_for(patches), shape.heads, shape.head_dim)
        tapped = []
        for index, layer in enumerate(self._layers):
            yield from self._through(layer, bands, cache)
            if merger := self._taps.get(index):
                tapped.append((yield from merger(bands, image.num_tiles)))
        embeddings = yield from self._merger(bands, image.num_tiles)
        del bands, cache
        return ops.join_columns([embeddings, *tapped])

    def _through(
        self, layer: vision.EncoderLayer, bands: Sequence[_Band], cache: Cache
    ) -> InPieces[None]:
        """Every band's keys are stored before any band attends."""
        ops, shape, width = self._backend, self._shape, self._shape.width
        waiting, patches = [], shape.patches * sum(len(band.tiles) for band in bands)
        for band in bands:
            queries, keys, values = layer.project(band.x, band.adapter, band.rotation)
            ops.store(cache, keys, values, band.slots)
            waiting.append(queries)
            yield 3 * len(band.tiles) * shape.patches * width * width
        for band in bands:
            band.x = layer.finish(
                band.x, ops.attend(waiting.pop(0), cache, band.plan), band.adapter
            )
            yield len(band.tiles) * shape.patches * width * (width + 2 * (patches + shape.inner))

    def _embed(self, image: TiledImage, tiles: IntArray, pixels: FloatArray, adapter: int) -> _Band:
        ops, shape = self._backend, self._shape
        slots = np.arange(len(tiles) * shape.patches) + tiles[0] * shape.patches
        tile, inside = np.divmod(slots, shape.patches)
        rows = tile // image.grid[1] * shape.side + inside // shape.side
        columns = tile % image.grid[1] * shape.side + inside % shape.side

        channels = vision.cut_patches(pixels, shape).reshape(len(slots), 3, 1, -1)
        still = np.repeat(channels, self._frames, axis=2).reshape(len(slots), -1)  # equal frames
        down = _neighbours(rows, image.grid[0] * shape.side, len(self._positions))
        across = _neighbours(columns, image.grid[1] * shape.side, len(self._positions))
        positions = np.zeros((len(slots), shape.width), np.float32)
        for row, row_share in down:
            for column, column_share in across:
                positions += self._positions[row, column] * (row_share * column_share)[:, None]
        x = self._patches(ops.tensor(still), adapter, residual=ops.tensor(positions))

        # Half of a head's pairs turn by the row, and half by the column.
        steps = np.stack([rows, columns], axis=1)[..., None].astype(np.float32)
        rotation = rope.rotations((steps * self._frequencies).reshape(len(slots), -1))
        patches = image.num_tiles * shape.patches
        sees_all = vision.keys_in_order(patches, np.full(len(slots), patches))
        plan = ops.plan_attention(sees_all, shape.heads, shape.heads)
        return _Band(x, tiles, ops.tensor(rotation), ops.indices(slots), plan, adapter)


def _frequencies(config: Config, shape: vision.VisionShape) -> FloatArray:
    theta = config.number("rope_theta", 10_000.0)
    theta = config.section("rope_parameters").number("rope_theta", theta)
    settings = rope.rope_settings(Config({"rope_theta": theta}, config.where), theta)
    return rope.frequencies(settings, shape.head_dim // 2)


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
        self._backend = weights.backend
        self._members = shape.patches
        self._joined, self._width = shape.width * shape.patches, text_width
        self._joins_first = joins_first
        span = self._joined if joins_first else shape.width
        self._norm = LayerNorm(weights["norm"], span, shape.eps)
        self._up = weights.linear({"linear_fc1": self._joined}, self._joined, bias=True)
        self._down = weights.linear({"linear_fc2": text_width}, self._joined, bias=True)

    def __call__(self, bands: Sequence[_Band], tokens: int) -> InPieces[Tensor]:
        ops = self._backend
        features = ops.zeros(tokens, self._width)
        for band in bands:
            count = len(band.tiles)
            if self._joins_first:
                x = self._norm(self._join(band.x, count))
            else:
                x = self._join(self._norm(band.x), count)
            x = self._down(self._up(x, band.adapter, activation="gelu"), band.adapter)
            features = ops.put_rows(features, ops.indices(band.tiles), x)
            yield count * self._joined * (self._joined + self._width)
        return features

    def _join(self, x: Tensor, tiles: int) -> Tensor:
        ops = self._backend
        members = np.arange(tiles * self._members).reshape(tiles, -1).T
        return ops.join_columns([ops.take_rows(x, ops.indices(rows)) for rows in members])
