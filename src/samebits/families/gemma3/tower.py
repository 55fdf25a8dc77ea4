"""Gemma 3's images: each is squeezed into one square, encoded by SigLIP and averaged down."""

import math

from PIL import Image

from samebits.checkpoint.config import Config
from samebits.device.protocol import Tensor
from samebits.families.gemma3.text import Gemma3Text
from samebits.layers import siglip, vision
from samebits.layers.batch import TiledImage
from samebits.layers.decoder import InPieces, text_section
from samebits.layers.tiling import Grid, Size, Tiler
from samebits.layers.weights import Weights
from samebits.util.arrays import FloatArray

Box = tuple[int, int, int, int]  # left, top, right, bottom


class Gemma3(Gemma3Text):
    def __init__(self, config: Config, weights: Weights) -> None:
        self.longest_unbroken = features = _features_per_tile(config)
        super().__init__(text_section(config), weights)
        encoder = _Encoder(config, weights, self.shape.width)
        self.vision = vision.TileFeatures(self.backend, encoder, features, self.shape.width)


def _features_per_tile(config: Config) -> int:
    count = config.size("mm_tokens_per_image", 256)
    side, across = siglip.read_shape(config.section("vision_config")).side, math.isqrt(count)
    if across * across != count or side % across:
        raise config.fault("mm_tokens_per_image", f"must be the square of a divisor of {side}")
    return count


class _Encoder:
    def __init__(self, config: Config, weights: Weights, text_width: int) -> None:
        self._backend = ops = weights.backend
        names = ["vision_tower.vision_model", "vision_tower"]
        tower = weights.first_of(*names, *(f"model.{name}" for name in names))
        self._tower = siglip.Tower(config.section("vision_config"), tower)
        self._features = _features_per_tile(config)
        projector = weights.first_of("multi_modal_projector", "model.multi_modal_projector")
        width = self._tower.shape.width
        self._norm = ops.tensor(1 + projector.floats("mm_soft_emb_norm.weight", width)[None])
        projection = projector.read("mm_input_projection_weight", width, text_width)
        self._projection = projector.matrix([projection.T])

    def __call__(self, tile: FloatArray, adapter: int) -> InPieces[Tensor]:
        ops, shape = self._backend, self._tower.shape
        x = yield from self._tower(tile, adapter)
        block = shape.side // math.isqrt(self._features)
        mean = ops.zeros(self._features, shape.width)
        for member in vision.square_members(ops, x, shape.side, block):
            mean = ops.add(mean, member, 1 / block**2)
        return self._projection(ops.rms_norm(mean, self._norm, shape.eps), adapter)


class Gemma3Tiler(Tiler):
    """The whole picture comes first. Its grid is one row, of the crops that pan-and-scan adds."""

    placeholder = "<start_of_image>"
    slot_token = "<image_soft_token>"
    both_ways = True
    adjustable = (
        "do_pan_and_scan",
        "pan_and_scan_max_num_crops",
        "pan_and_scan_min_crop_size",
        "pan_and_scan_min_ratio_to_activate",
    )
    _MAX_CROPS = 64

    def __init__(self, config: Config, settings: Config) -> None:
        super().__init__(config, settings)
        self._require_every_stage()
        for edge in ("height", "width"):
            settings.section("size").choice(edge, [self.side])
        self.slot_token = settings.text("slot_token", self.slot_token)  # a GGUF file may lack it
        self._slots = _features_per_tile(config)
        self._pans = settings.flag("do_pan_and_scan", False)
        self._most_crops = settings.size("pan_and_scan_max_num_crops", 4)
        self._least_edge = settings.size("pan_and_scan_min_crop_size", 256)
        self._least_ratio = settings.number("pan_and_scan_min_ratio_to_activate", 1.2)
        if self._most_crops > self._MAX_CROPS:
            raise settings.fault("pan_and_scan_max_num_crops", f"must be at most {self._MAX_CROPS}")

    def grid(self, size: Size) -> Grid:
        return 1, len(self._crops(size))

    def count_tiles(self, grid: Grid) -> int:
        return 1 + grid[1]

    def cut(self, pixels: Image.Image, grid: Grid) -> list[Image.Image]:
        crops = (self._thumbnail(pixels.crop(box)) for box in self._crops(pixels.size))
        return [self._thumbnail(pixels), *crops]

    def expand(self, image: TiledImage) -> str:
        """The newlines are tokenised together with any that stand beside the placeholder."""
        tile = f"\n\n{self.placeholder}{self.slot_token * self._slots}<end_of_image>\n\n"
        if image.num_tiles == 1:
            return tile
        crops = " ".join([tile] * image.grid[1])
        return (  # the words that the model was trained with
            f"Here is the original image {tile} and here are some crops to help you see better "
            + crops
        )

    def runs(self, image: TiledImage) -> list[int]:
        return [self._slots] * image.num_tiles

    def _crops(self, size: Size) -> list[Box]:
        """Nearly square pieces along the longer edge."""
        (width, height), long, short = size, max(size), min(size)
        if not self._pans or long / short < self._least_ratio:
            return []
        count = min(math.floor(long / short + 0.5), long // self._least_edge)
        step = math.ceil(long / min(max(count, 2), self._most_crops))
        if min(step, short) < self._least_edge:
            return []
        ranges = [(start, min(start + step, long)) for start in range(0, long, step)]
        return [(a, 0, b, height) if width >= height else (0, a, width, b) for a, b in ranges]
