"""How each vision family cuts a picture into tiles, and writes it into the prompt."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np
from PIL import Image

from samebits.arrays import FloatArray
from samebits.checkpoint.config import Config
from samebits.checkpoint.source import Source
from samebits.checks import check_names
from samebits.errors import CheckpointError, InvalidRequestError
from samebits.models import idefics3, llama4_vision
from samebits.models.batch import TiledImage
from samebits.models.mllama_vision import tile_grids
from samebits.prompts.images import Picture

Size = tuple[int, int]  # width, height
Grid = tuple[int, int]  # rows, columns


class Tiler(ABC):
    placeholder: ClassVar[str]
    """What stands for one image in a raw prompt or a rendered chat."""
    slot_token: ClassVar[str]
    """The token that binds to an image, once placeholders are expanded."""
    cross_attends: ClassVar[bool] = False
    adjustable: ClassVar[tuple[str, ...]] = ()
    """The settings that `mm_processor_kwargs` may change."""
    resample = Image.Resampling.BILINEAR

    def __init__(self, config: Config, settings: Config) -> None:
        self.settings = settings
        self.side = config.section("vision_config").size("image_size")
        self.resample = Image.Resampling(settings.integer("resample", self.resample))
        levels = np.arange(256) * settings.number("rescale_factor", 1 / 255)
        mean = np.array(settings.items("image_mean", [0.5] * 3), np.float32)
        deviation = np.array(settings.items("image_std", [0.5] * 3), np.float32)
        self._normalised = (levels.astype(np.float32) - mean[:, None]) / deviation[:, None]

    def tile(self, picture: Picture) -> TiledImage:
        grid = self.grid(picture.size)

        def load_tiles() -> FloatArray:
            tiles = np.stack([np.asarray(tile) for tile in self.cut(picture.pixels(), grid)])
            return np.stack([self._normalised[c][tiles[..., c]] for c in range(3)], axis=1)

        count = grid[0] * grid[1]
        has_thumbnail = count > 1 and not self.cross_attends
        return TiledImage(picture.digest, grid, count + has_thumbnail, load_tiles)

    @abstractmethod
    def grid(self, size: Size) -> Grid: ...

    @abstractmethod
    def cut(self, pixels: Image.Image, grid: Grid) -> list[Image.Image]: ...

    @abstractmethod
    def expand(self, image: TiledImage) -> str:
        """The text that replaces the image's placeholder."""

    def _split(self, canvas: Image.Image, grid: Grid) -> list[Image.Image]:
        """Row-major tiles. Where they reach past the picture, they are black."""
        side = self.side
        corners = [(column * side, row * side) for row, column in np.ndindex(grid)]
        return [canvas.crop((x, y, x + side, y + side)) for x, y in corners]

    def _thumbnail(self, pixels: Image.Image) -> Image.Image:
        return pixels.resize((self.side, self.side), self.resample)


class _CanvasTiler(Tiler):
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


class MllamaTiler(_CanvasTiler):
    placeholder = slot_token = "<|image|>"
    cross_attends = True

    def __init__(self, config: Config, settings: Config) -> None:
        super().__init__(config, settings)
        self.grids = tile_grids(config.section("vision_config").size("max_num_tiles", 4))

    def expand(self, image: TiledImage) -> str:
        return self.placeholder


class Llama4Tiler(_CanvasTiler):
    placeholder = "<|image|>"
    slot_token = "<|patch|>"
    adjustable = ("max_patches", "resize_to_max_canvas")

    def __init__(self, config: Config, settings: Config) -> None:
        super().__init__(config, settings)
        if settings.size("max_patches", 16) > 256:
            raise settings.fault("max_patches", "must be at most 256")
        self.grids = tile_grids(settings.size("max_patches", 16))
        self.fill_largest = settings.flag("resize_to_max_canvas", False)
        self._slots = self.slot_token * llama4_vision.features_per_tile(config)

    def cut(self, pixels: Image.Image, grid: Grid) -> list[Image.Image]:
        tiles = super().cut(pixels, grid)
        return [*tiles, self._thumbnail(pixels)] if len(tiles) > 1 else tiles

    def expand(self, image: TiledImage) -> str:
        rows, columns = image.grid
        row = "<|tile_x_separator|>".join([self._slots] * columns) + "<|tile_y_separator|>"
        grid = row * rows if image.num_tiles > 1 else ""
        return f"<|image_start|>{grid}<|image|>{self._slots}<|image_end|>"


class Idefics3Tiler(Tiler):
    placeholder = slot_token = "<image>"
    adjustable = ("do_image_splitting", "do_resize", "size")
    resample = Image.Resampling.LANCZOS
    _FENCE = "<fake_token_around_image>"
    _MAX_EDGE = 4096

    def __init__(self, config: Config, settings: Config) -> None:
        super().__init__(config, settings)
        self._splits = settings.flag("do_image_splitting", True)
        self._resizes = settings.flag("do_resize", True)
        self._longest_edge = settings.section("size").size("longest_edge", 4 * self.side)
        if self._longest_edge > self._MAX_EDGE:
            raise settings.fault("size", f"its longest_edge must be at most {self._MAX_EDGE}")
        self._slots = self.slot_token * idefics3.features_per_tile(config)

    def grid(self, size: Size) -> Grid:
        if not self._splits:
            return 1, 1
        width, height = self._first_size(size)
        if width >= height:
            columns = math.ceil(width / self.side)
            return math.ceil(int(columns * self.side / (width / height)) / self.side) or 1, columns
        rows = math.ceil(height / self.side)
        return rows, math.ceil(int(rows * self.side * (width / height)) / self.side) or 1

    def cut(self, pixels: Image.Image, grid: Grid) -> list[Image.Image]:
        pixels = pixels.resize(self._first_size(pixels.size), self.resample)
        canvas = pixels.resize((grid[1] * self.side, grid[0] * self.side), self.resample)
        return [canvas] if grid == (1, 1) else [*self._split(canvas, grid), self._thumbnail(canvas)]

    def expand(self, image: TiledImage) -> str:
        whole = f"{self._FENCE}<global-img>{self._slots}{self._FENCE}"
        if image.num_tiles == 1:
            return whole
        rows, columns = (range(1, count + 1) for count in image.grid)
        lines = [
            "".join(f"{self._FENCE}<row_{row}_col_{column}>{self._slots}" for column in columns)
            for row in rows
        ]
        return "\n".join([*lines, "", whole])

    def _first_size(self, size: Size) -> Size:
        """The longest edge brought to its setting, and the other rounded up to even."""
        if not self._resizes:
            return size
        edge, ratio = self._longest_edge, size[0] / size[1]
        other = int(edge / ratio) if ratio >= 1 else int(edge * ratio)
        other = max(other + other % 2, 1)
        return (edge, other) if ratio >= 1 else (other, edge)


_TILERS: dict[str, type[Tiler]] = {
    "mllama": MllamaTiler,
    "llama4": Llama4Tiler,
    "idefics3": Idefics3Tiler,
}


def open_tiler(source: Source, config: Config, overrides: Mapping[str, Any]) -> Tiler | None:
    """None for a model that takes no images."""
    kind = _TILERS.get(config.text("model_type"))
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
    if not stored:
        raise CheckpointError(f"{source.name} has no preprocessor_config.json")
    tiler = kind(config, Config(stored, "preprocessor_config.json"))
    if not overrides:
        return tiler
    try:
        return kind(config, Config({**stored, **overrides}, "mm_processor_kwargs"))
    except CheckpointError as error:
        raise InvalidRequestError(str(error), param="mm_processor_kwargs") from None
