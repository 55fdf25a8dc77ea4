"""The work of a tower that takes an image at its own size. Each tile becomes one token.

An image may have 65,536 patches. So it is worked on in bands of whole tiles, and only its states
and one layer's queries, keys and values exist in full.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

import numpy as np

from samebits.checkpoint.config import Config
from samebits.device.protocol import AttentionPlan, Backend, Indices, Tensor, blocks_for
from samebits.layers import rope, vision
from samebits.layers.batch import TiledImage
from samebits.layers.decoder import InPieces
from samebits.util.arrays import FloatArray, IntArray

TILES_IN_A_BAND = 256


def frequencies(tower: Config, channels: int) -> FloatArray:
    theta = tower.number("rope_theta", 10_000.0)
    theta = tower.section("rope_parameters").number("rope_theta", theta)
    settings = rope.rope_settings(Config({"rope_theta": theta}, tower.where), theta)
    return rope.frequencies(settings, channels)


class Patches(NamedTuple):
    """Those of one band, a tile after a tile."""

    pixels: Tensor  # [patches, 3 * frames * patch * patch]
    rows: IntArray  # in the image, counted in patches
    columns: IntArray


class Layer(Protocol):
    """The parts of a `vision.EncoderLayer` on either side of its attention."""

    mlp_work: int

    def project(self, x: Tensor, adapter: int, rotation: Tensor) -> list[Tensor]: ...

    def finish(self, x: Tensor, mixed: Tensor, adapter: int) -> Tensor: ...


class _Sight(NamedTuple):
    plan: AttentionPlan
    scores: int  # of one head


@dataclass
class _Band:
    x: Tensor  # [patches, width]
    tiles: IntArray  # their numbers in the image
    rotation: Tensor
    slots: Indices
    whole: _Sight
    windows: _Sight


class Bands:
    """One image, which is embedded, goes through layers, and is merged into tokens."""

    def __init__(
        self,
        backend: Backend,
        shape: vision.VisionShape,
        image: TiledImage,
        adapter: int,
        window: int | None = None,
    ) -> None:
        """Squares of `window` tiles a side are laid from the top left, and cut off by the edges.
        Tiles are taken a window after a window, so that each one's keys are a range."""
        self.adapter = adapter
        self._backend, self._shape, self._image = backend, shape, image
        self._patches = image.num_tiles * shape.patches
        self._cache = backend.new_cache(blocks_for(self._patches), shape.heads, shape.head_dim)
        self._bands: list[_Band] = []
        rows, columns = np.indices(image.grid).reshape(2, -1) // (window or max(image.grid))
        windows = rows * image.grid[1] + columns
        self._order = np.argsort(windows, kind="stable")
        self._windows = windows[self._order].repeat(shape.patches)  # of each slot, ascending

    def embed(
        self,
        pixels: FloatArray,
        to_states: Callable[[Patches], Tensor],
        turns: FloatArray,
        frames: int = 1,
    ) -> InPieces[None]:
        """Half of a head's pairs turn by the row, and half by the column. `turns` has the
        frequencies of both halves, or a row for each. The image is given as equal `frames`."""
        ops, shape, image = self._backend, self._shape, self._image
        for first in range(0, image.num_tiles, TILES_IN_A_BAND):
            tiles = self._order[first : first + TILES_IN_A_BAND]
            slots = np.arange(len(tiles) * shape.patches) + first * shape.patches
            tile, inside = tiles.repeat(shape.patches), slots % shape.patches
            rows = tile // image.grid[1] * shape.side + inside // shape.side
            columns = tile % image.grid[1] * shape.side + inside % shape.side

            channels = vision.cut_patches(pixels[tiles], shape).reshape(len(slots), 3, 1, -1)
            still = np.repeat(channels, frames, axis=2).reshape(len(slots), -1)
            x = to_states(Patches(ops.tensor(still), rows, columns))

            steps = np.stack([rows, columns], axis=1)[..., None].astype(np.float32)
            rotation = ops.tensor(rope.rotations((steps * turns).reshape(len(slots), -1)))
            self._bands.append(_Band(x, tiles, rotation, ops.indices(slots), *self._sights(slots)))
            yield still.size * shape.width

    def through(self, layer: Layer, in_windows: bool = False) -> InPieces[None]:
        """Every band's keys are stored before any band attends."""
        ops, width, waiting = self._backend, self._shape.width, []
        for band in self._bands:
            queries, keys, values = layer.project(band.x, self.adapter, band.rotation)
            ops.store(self._cache, keys, values, band.slots)
            waiting.append(queries)
            yield 3 * len(band.x) * width * width
        for band in self._bands:
            sight = band.windows if in_windows else band.whole
            mixed = ops.attend(waiting.pop(0), self._cache, sight.plan)
            band.x = layer.finish(band.x, mixed, self.adapter)
            yield len(band.x) * (width * width + layer.mlp_work) + 2 * width * sight.scores

    def merge(
        self, to_tokens: Callable[[Tensor], Tensor], width: int, work: int
    ) -> InPieces[Tensor]:
        """[tiles, width], row-major. `work` is the multiply-adds for one token."""
        ops = self._backend
        features = ops.zeros(self._image.num_tiles, width)
        for band in self._bands:
            features = ops.put_rows(features, ops.indices(band.tiles), to_tokens(band.x))
            yield len(band.tiles) * work
        return features

    def members(self, x: Tensor) -> list[Tensor]:
        """For each place in a tile, row-major, that patch of every tile."""
        ops, places = self._backend, np.arange(len(x)).reshape(-1, self._shape.patches).T
        return [ops.take_rows(x, ops.indices(rows)) for rows in places]

    def join(self, x: Tensor) -> Tensor:
        """Each tile's patches side by side."""
        return self._backend.join_columns(self.members(x))

    def _sights(self, slots: IntArray) -> tuple[_Sight, _Sight]:
        """What these patches attend to: the whole image, and their own windows."""

        def sight(firsts: IntArray, ends: IntArray) -> _Sight:
            seen = replace(vision.keys_in_order(self._patches, ends), first_keys=firsts)
            plan = self._backend.plan_attention(seen, self._shape.heads, self._shape.heads)
            return _Sight(plan, int((ends - firsts).sum()))

        whole = sight(np.zeros_like(slots), np.full(len(slots), self._patches))
        if not self._windows[-1]:  # there is only one
            return whole, whole
        own = self._windows[slots]
        firsts, ends = self._windows.searchsorted(own), self._windows.searchsorted(own, "right")
        return whole, sight(firsts, ends)
