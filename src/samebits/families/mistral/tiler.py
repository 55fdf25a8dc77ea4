"""Mistral's images keep their shape, within a longest edge. A tile becomes one token."""

import math

from PIL import Image

from samebits.checkpoint.config import Config
from samebits.families.mistral.tower import TowerSettings
from samebits.layers.batch import TiledImage
from samebits.layers.tiling import Grid, Size, StretchingTiler

_MOST_TILES_ALONG_AN_EDGE = 128


class PixtralTiler(StretchingTiler):
    placeholder = slot_token = "[IMG]"
    optional = True
    adjustable = ("size",)
    resample = Image.Resampling.BICUBIC
    mean = (0.48145466, 0.4578275, 0.40821073)
    deviation = (0.26862954, 0.26130258, 0.27577711)

    def __init__(self, config: Config, settings: Config) -> None:
        shape = TowerSettings.read(config).shape
        self.side = shape.side * shape.patch
        super().__init__(config, settings)
        self._require_every_stage()
        settings.choice("do_center_crop", [False])
        self._trained_edge = config.section("vision_config").size("image_size", 1024)
        usual = {"longest_edge": 1024 if settings.values else self._trained_edge}
        size = settings.with_defaults({"size": usual}).section("size")
        self._edge = size.size("longest_edge", most=_MOST_TILES_ALONG_AN_EDGE * self.side)

    @property
    def identity(self) -> object:
        """None where the settings are those that config.json implies, as the published ones are.
        So a checkpoint has one fingerprint, with or without the file that repeats them."""
        implied = {
            "resample": type(self).resample,
            "rescale_factor": 1 / 255,
            "image_mean": list(self.mean),
            "image_std": list(self.deviation),
        }
        given = self.settings.with_defaults(implied).values
        is_implied = self._edge == self._trained_edge and all(
            given[key] == value for key, value in implied.items()
        )
        return None if is_implied else super().identity

    def read_side(self, tower: Config) -> int:
        return self.side  # the merge size is not in the tower's section

    def grid(self, size: Size) -> Grid:
        """An image is shrunk to the longest edge, and then stretched to whole tiles."""
        shrink = max(max(size) / self._edge, 1)
        columns, rows = (math.ceil(math.floor(edge / shrink) / self.side) or 1 for edge in size)
        return rows, columns

    def expand(self, image: TiledImage) -> str:
        return "[IMG_BREAK]".join(self.slot_token * run for run in self.runs(image)) + "[IMG_END]"

    def runs(self, image: TiledImage) -> list[int]:
        return [image.grid[1]] * image.grid[0]
