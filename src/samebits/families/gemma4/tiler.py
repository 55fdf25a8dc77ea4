"""Gemma 4's images keep their shape, and grow or shrink to a budget. A tile becomes one token."""

import math
from typing import ClassVar

from PIL import Image

from samebits.checkpoint.config import Config
from samebits.errors import CheckpointError
from samebits.families.gemma4.images import BUDGETS, images_attend_both_ways
from samebits.families.gemma4.tower import TowerSettings
from samebits.families.gemma4.unified import UnifiedSettings
from samebits.layers.batch import TiledImage
from samebits.layers.tiling import Grid, Size, StretchingTiler


class Gemma4Tiler(StretchingTiler):
    placeholder = slot_token = "<|image|>"
    optional = True
    adjustable = ("max_soft_tokens",)
    resample = Image.Resampling.BICUBIC
    encoder: ClassVar[type[TowerSettings | UnifiedSettings]] = TowerSettings

    def __init__(self, config: Config, settings: Config) -> None:
        self._squares = squares = self.read_encoder(config).squares
        for stage in ("do_resize", "do_rescale"):
            settings.choice(stage, [True])
        if settings.flag("do_normalize", False):
            settings.choice("image_mean", [[0, 0, 0]])
            settings.choice("image_std", [[1, 1, 1]])
        # The stored settings leave pixels from 0 to 1, and the reference's tower then centres them.
        super().__init__(config, settings.with_values(image_mean=None, image_std=None))
        settings.choice("patch_size", [squares.patch])
        settings.choice("pooling_kernel_size", [squares.side])
        settings.choice("max_soft_tokens", BUDGETS)
        self._budget = settings.size("max_soft_tokens", 280)
        if self._budget > squares.longest:
            problem = f"the model has positions for only {squares.longest} tokens in a row"
            raise settings.fault("max_soft_tokens", problem)
        self.both_ways = images_attend_both_ways(config)

    @classmethod
    def read_encoder(cls, config: Config) -> TowerSettings | UnifiedSettings:
        if "vision_config" not in config:
            raise CheckpointError(f"{config.where} lacks vision_config")
        return cls.encoder.read(config.section("vision_config"))

    def read_side(self, tower: Config) -> int:
        return self._squares.side * self._squares.patch

    def grid(self, size: Size) -> Grid:
        """The whole tiles within the picture, once it is scaled to the budget's area."""
        scale = math.sqrt(self._budget * self.side**2 / (size[0] * size[1]))
        columns, rows = (math.floor(scale * edge / self.side) for edge in size)
        if rows and columns:
            return rows, columns
        strip = min(max(size) // min(size), self._budget)
        return (strip, 1) if rows else (1, strip)

    def expand(self, image: TiledImage) -> str:
        return f"<|image>{self.slot_token * image.num_tiles}<image|>"

    def runs(self, image: TiledImage) -> list[int]:
        return [image.num_tiles]


class UnifiedTiler(Gemma4Tiler):
    mean, deviation = (0.0, 0.0, 0.0), (1.0, 1.0, 1.0)
    encoder = UnifiedSettings
