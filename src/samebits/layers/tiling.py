"""Cutting a picture into tiles, and writing it into the prompt."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Protocol

import numpy as np
from PIL import Image

from samebits.checkpoint.config import Config
from samebits.checkpoint.source import Source
from samebits.errors import CheckpointError, InvalidRequestError
from samebits.layers.batch import TiledImage
from samebits.util.arrays import FloatArray, IntArray
from samebits.util.validation import check_names

Size = tuple[int, int]  # width, height
Grid = tuple[int, int]  # rows, columns


class Pixels(Protocol):
    """A picture that is decoded only when its pixels are needed."""

    @property
    def digest(self) -> bytes: ...

    @property
    def size(self) -> Size: ...

    def pixels(self) -> Image.Image: ...


class Tiler(ABC):
    placeholder: ClassVar[str]
    """What stands for one image in a raw prompt or a rendered chat."""
    slot_token: str
    """The token that binds to an image, once placeholders are expanded."""
    fences: ClassVar[tuple[str, str]] = ("", "")
    """What a chat template prints on either side of the placeholder."""
    cross_attends: ClassVar[bool] = False
    both_ways = False
    """Whether each run of slots attends to all of itself."""
    optional: ClassVar[bool] = False
    """Whether the model is a text model first. It then needs no image settings, loads without a
    tower that can run, and has a text model's template and messages wherever there is no image."""
    adjustable: ClassVar[tuple[str, ...]] = ()
    """The settings that `mm_processor_kwargs` may change."""
    resample = Image.Resampling.BILINEAR
    mean: ClassVar[tuple[float, ...]] = (0.5, 0.5, 0.5)
    deviation: ClassVar[tuple[float, ...]] = (0.5, 0.5, 0.5)

    def __init__(self, config: Config, settings: Config) -> None:
        self.settings = settings
        self.side = self.read_side(config.section("vision_config"))
        self.resample = Image.Resampling(settings.integer("resample", self.resample))
        levels = np.arange(256) * settings.number("rescale_factor", 1 / 255)
        mean = np.array(settings.items("image_mean", list(self.mean)), np.float32)
        deviation = np.array(settings.items("image_std", list(self.deviation)), np.float32)
        self._normalised = (levels.astype(np.float32) - mean[:, None]) / deviation[:, None]

    @classmethod
    def overridden(cls, stored: Config, overrides: Config) -> Mapping[str, Any]:
        return {**stored.values, **overrides.values}

    @property
    def identity(self) -> object:
        """What the fingerprint covers of the settings."""
        return self.settings.values

    def read_side(self, tower: Config) -> int:
        """A tile's side, in pixels."""
        return tower.size("image_size")

    def tile(self, picture: Pixels) -> TiledImage:
        grid = self.grid(picture.size)

        def load_tiles() -> FloatArray:
            tiles = np.stack([np.asarray(tile) for tile in self.cut(picture.pixels(), grid)])
            return np.stack([self._normalised[c][tiles[..., c]] for c in range(3)], axis=1)

        return TiledImage(picture.digest, grid, self.count_tiles(grid), load_tiles)

    def count_tiles(self, grid: Grid) -> int:
        count = grid[0] * grid[1]
        has_thumbnail = count > 1 and not self.cross_attends
        return count + has_thumbnail

    @abstractmethod
    def grid(self, size: Size) -> Grid: ...

    @abstractmethod
    def cut(self, pixels: Image.Image, grid: Grid) -> list[Image.Image]: ...

    @abstractmethod
    def expand(self, image: TiledImage) -> str:
        """The text that replaces the image's placeholder."""

    def runs(self, image: TiledImage) -> list[int] | None:
        """The lengths of the unbroken runs that its slots must form. None if any will do."""
        return None

    def axes(
        self, length: int, images: Sequence[TiledImage], starts: Sequence[int]
    ) -> IntArray | None:
        """`Prompt.axes` for `length` tokens, where each image's slots begin at its start."""
        return None

    def _require_every_stage(self) -> None:
        for stage in ("do_resize", "do_rescale", "do_normalize"):
            self.settings.choice(stage, [True])

    def _split(self, canvas: Image.Image, grid: Grid) -> list[Image.Image]:
        """Row-major tiles. Where they reach past the picture, they are black."""
        side = self.side
        corners = [(column * side, row * side) for row, column in np.ndindex(grid)]
        return [canvas.crop((x, y, x + side, y + side)) for x, y in corners]

    def _thumbnail(self, pixels: Image.Image) -> Image.Image:
        return pixels.resize((self.side, self.side), self.resample)


class StretchingTiler(Tiler):
    """The picture is stretched to fill its grid, and has no thumbnail."""

    def count_tiles(self, grid: Grid) -> int:
        return grid[0] * grid[1]

    def cut(self, pixels: Image.Image, grid: Grid) -> list[Image.Image]:
        canvas = pixels.resize((grid[1] * self.side, grid[0] * self.side), self.resample)
        return self._split(canvas, grid)


class CanvasTiler(Tiler):
    """Meta's scheme: fit the picture, in proportion, into the grid that scales it least."""

    grids: list[Grid]
    fill_largest = False

    def grid(self, size: Size) -> Grid:
        width, height = size
        scales = {g: min(g[0] * self.side / height, g[1] * self.side / width) for g in self.grids}
        enlarging = [scale for scale in scales.values() if scale >= 1]
        best = min(enlarging) if enlarging and not self.fill_largest else max(scales.values())
        return min((g for g in self.grids if scales[g] == best), key=math.prod)

    def cut(self, pixels: Image.Image, grid: Grid) -> list[Image.Image]:
        width, height = pixels.size
        box_width, box_height = grid[1] * self.side, grid[0] * self.side
        if not self.fill_largest:
            box_width = min(max(width, self.side), box_width)
            box_height = min(max(height, self.side), box_height)
        across, down = box_width / width, box_height / height
        if across < down:
            size = (box_width, min(math.floor(height * across) or 1, box_height))
        else:
            size = (min(math.floor(width * down) or 1, box_width), box_height)
        return self._split(pixels.resize(size, self.resample), grid)


def tile_grids(max_tiles: int) -> list[Grid]:
    """Every grid of at most `max_tiles` tiles, in the order of Llama 3.2's aspect-ratio ids."""
    sides = range(1, max_tiles + 1)
    return [(rows, columns) for rows in sides for columns in sides if rows * columns <= max_tiles]


def open_tiler(
    kind: type[Tiler] | None, source: Source, config: Config, overrides: Mapping[str, Any]
) -> Tiler | None:
    """None for a model that takes no images."""
    if kind is None:
        if overrides:
            raise InvalidRequestError(
                "mm_processor_kwargs was given, but this model takes no images",
                param="mm_processor_kwargs",
            )
        return None
    choices = f"this model takes {', '.join(kind.adjustable) or 'none'}"
    check_names(
        "mm_processor_kwargs", overrides, kind.adjustable, dict.fromkeys(overrides, choices)
    )
    stored = source.read_json("processor_config.json").get("image_processor")
    stored = stored or source.read_json("preprocessor_config.json")
    if not stored and not kind.optional:
        raise CheckpointError(f"{source.name} has no preprocessor_config.json")
    tiler = kind(config, Config(stored, "preprocessor_config.json"))
    if not overrides:
        return tiler
    try:
        merged = kind.overridden(tiler.settings, Config(overrides, "mm_processor_kwargs"))
        return kind(config, Config(merged, "mm_processor_kwargs"))
    except CheckpointError as error:
        raise InvalidRequestError(str(error), param="mm_processor_kwargs") from None
