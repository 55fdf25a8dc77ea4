"""Qwen's images keep their shape and resolution. A tile is the square that becomes one token."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from PIL import Image

from samebits.checkpoint.config import Config
from samebits.errors import InvalidRequestError
from samebits.families.qwen3_vl.tower import read_shape
from samebits.layers.batch import TiledImage
from samebits.layers.tiling import Grid, Size, StretchingTiler
from samebits.layers.vision import VisionShape
from samebits.util.arrays import IntArray

MAX_IMAGE_TOKENS = 16_384  # what the published max_pixels allows
_IN_SIZE = {"min_pixels": "shortest_edge", "max_pixels": "longest_edge"}  # they too are areas


def _bounds(settings: Config) -> dict[str, int]:
    """Those that are given, in either spelling."""
    size = settings.section("size")
    inside = {name: size.size(edge) for name, edge in _IN_SIZE.items() if edge in size}
    return inside | {name: settings.size(name) for name in _IN_SIZE if name in settings}


class QwenTiler(StretchingTiler):
    placeholder = slot_token = "<|image_pad|>"
    fences = ("<|vision_start|>", "<|vision_end|>")
    adjustable = ("max_pixels", "min_pixels", "size")
    resample = Image.Resampling.BICUBIC
    mean = (0.48145466, 0.4578275, 0.40821073)
    deviation = (0.26862954, 0.26130258, 0.27577711)

    def __init__(self, config: Config, settings: Config) -> None:
        super().__init__(config, settings)
        self._require_every_stage()
        shape = self.read_tower(config.section("vision_config"))
        settings.choice("patch_size", [shape.patch])
        settings.choice("merge_size", [shape.side])
        bounds = _bounds(settings)
        self._min_pixels = bounds.get("min_pixels", 56 * 56)
        self._max_pixels = bounds.get("max_pixels", 28 * 28 * 1280)
        if self._min_pixels > (limit := MAX_IMAGE_TOKENS * self.side**2):
            name = "min_pixels" if "min_pixels" in settings else "size"
            raise settings.fault(name, f"no image may have over {limit:,} pixels")

    @classmethod
    def overridden(cls, stored: Config, overrides: Config) -> Mapping[str, Any]:
        """A bound in one spelling replaces the stored one in the other, and leaves its partner."""
        if overrides.section("size").values.keys() - _IN_SIZE.values():
            raise overrides.fault("size", "it takes only shortest_edge and longest_edge")
        return {**stored.values, **_bounds(overrides)}

    def read_tower(self, tower: Config) -> VisionShape:
        return read_shape(tower)

    def read_side(self, tower: Config) -> int:
        shape = self.read_tower(tower)
        return shape.side * shape.patch

    def grid(self, size: Size) -> Grid:
        """The nearest whole tiles, after scaling in proportion to an area within the bounds."""
        side, area = self.side, size[0] * size[1]
        columns, rows = (round(edge / side) for edge in size)
        if rows * columns * side**2 > self._max_pixels:
            shrink = math.sqrt(area / self._max_pixels)
            columns, rows = (math.floor(edge / shrink / side) or 1 for edge in size)
        elif rows * columns * side**2 < self._min_pixels:
            growth = math.sqrt(self._min_pixels / area)
            columns, rows = (math.ceil(edge * growth / side) for edge in size)
        if rows * columns > MAX_IMAGE_TOKENS:
            raise InvalidRequestError(
                f"an image of {size[0]} x {size[1]} pixels would take {rows * columns:,} tokens, "
                f"and the limit is {MAX_IMAGE_TOKENS:,}. Use a smaller one, or a lower max_pixels "
                "in mm_processor_kwargs",
                param="image",
            )
        return rows, columns

    def expand(self, image: TiledImage) -> str:
        return self.slot_token * image.num_tiles

    def runs(self, image: TiledImage) -> list[int]:
        return [image.num_tiles]

    def axes(self, length: int, images: Sequence[TiledImage], starts: Sequence[int]) -> IntArray:
        """An image is one moment, over which its rows and columns count on from the text before.

        So it uses up only as many positions as its longer edge has tokens.
        """
        axes = np.repeat(np.arange(length)[:, None], 3, axis=1)
        for image, start in zip(images, starts, strict=True):
            stop = start + image.num_tiles
            axes[start:stop] = axes[start] + np.indices((1, *image.grid)).reshape(3, -1).T
            axes[stop:] -= image.num_tiles - max(image.grid)
        return axes
