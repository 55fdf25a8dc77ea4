"""Llama 4's tiles, and the vision tower that encodes each of them alone."""

import numpy as np
from PIL import Image

from samebits.checkpoint.config import Config
from samebits.device.protocol import Tensor
from samebits.layers import rope, vision
from samebits.layers.batch import TiledImage
from samebits.layers.blocks import LayerNorm
from samebits.layers.decoder import InPieces
from samebits.layers.tiling import CanvasTiler, Grid, tile_grids
from samebits.layers.weights import Weights
from samebits.util.arrays import FloatArray


def load_vision(config: Config, weights: Weights, text_width: int) -> vision.TileFeatures:
    encoder = _Encoder(config.section("vision_config"), weights, text_width)
    return vision.TileFeatures(weights.backend, encoder, features_per_tile(config), text_width)


def features_per_tile(config: Config) -> int:
    section = config.section("vision_config")
    return _vision_shape(section).patches // _shuffle_block(section) ** 2


def _vision_shape(config: Config) -> vision.VisionShape:
    heads, eps = config.size("num_attention_heads"), config.number("norm_eps", 1e-5)
    return vision.read_vision_shape(config, heads=heads, eps=eps, activation="gelu")


def _shuffle_block(config: Config) -> int:
    return round(1 / config.number("pixel_shuffle_ratio", 0.5))


def _rotation(config: Config, shape: vision.VisionShape) -> FloatArray:
    """Half the pairs turn by column + 1 and half by row + 1. The class token, last, stays."""
    frequencies = rope.frequencies(rope.rope_settings(config, 10_000.0), shape.head_dim // 2)
    rows, columns = np.divmod(np.arange(shape.patches), shape.side)
    steps = np.zeros((shape.patches + 1, 2, 1), np.float32)
    steps[:-1, :, 0] = np.stack([columns + 1, rows + 1], axis=1)
    return rope.rotations((steps * frequencies).reshape(shape.patches + 1, -1))


class _Encoder:
    def __init__(self, config: Config, weights: Weights, text_width: int) -> None:
        self._backend = ops = weights.backend
        self._shape = shape = _vision_shape(config)
        self._block = _shuffle_block(config)
        tower, width, tokens = weights["vision_model"], shape.width, shape.patches + 1
        self._patches = tower.as_stored()["patch_embedding"].linear(
            {"linear": width}, 3 * shape.patch**2
        )
        self._class = tower.vector("class_embedding", width)
        self._positions = ops.tensor(tower.floats("positional_embedding_vlm", tokens, width))
        self._rotation = ops.tensor(_rotation(config, shape))
        self._first_norm = LayerNorm(tower["layernorm_pre"], width, shape.eps)
        self._layers = [
            vision.EncoderLayer(tower[f"model.layers.{index}"], shape, adjacent_pairs=True)
            for index in range(config.few("num_hidden_layers"))
        ]
        self._last_norm = LayerNorm(tower["layernorm_post"], width, shape.eps)
        inner, output = config.size("projector_input_dim"), config.size("projector_output_dim")
        self._mlp = [
            tower["vision_adapter.mlp"].linear({"fc1": inner}, width * self._block**2),
            tower["vision_adapter.mlp"].linear({"fc2": output}, inner),
        ]
        self._projection = weights["multi_modal_projector"].linear({"linear_1": text_width}, output)
        self._attend = vision.PatchAttention(ops, shape, np.full(tokens, tokens))

    def __call__(self, tile: FloatArray, adapter: int) -> InPieces[Tensor]:
        ops, shape = self._backend, self._shape
        pixels = np.pad(vision.cut_patches(tile, shape), ((0, 1), (0, 0)))  # a row for the class
        x = self._patches(ops.tensor(pixels), adapter)
        x = ops.put_rows(x, ops.indices(np.array([shape.patches])), self._class)
        x = self._first_norm(ops.add(x, self._positions))
        for layer in self._layers:
            x = yield from layer(x, self._attend, adapter, self._rotation)
        x = vision.pixel_shuffle(ops, self._last_norm(x), shape.side, self._block)
        for matrix in self._mlp:
            x = matrix(x, adapter, activation="gelu")
        return self._projection(x, adapter)


class Llama4Tiler(CanvasTiler):
    placeholder = "<|image|>"
    slot_token = "<|patch|>"
    adjustable = ("max_patches", "resize_to_max_canvas")

    def __init__(self, config: Config, settings: Config) -> None:
        super().__init__(config, settings)
        if settings.size("max_patches", 16) > 256:
            raise settings.fault("max_patches", "must be at most 256")
        self.grids = tile_grids(settings.size("max_patches", 16))
        self.fill_largest = settings.flag("resize_to_max_canvas", False)
        self._slots = self.slot_token * features_per_tile(config)

    def cut(self, pixels: Image.Image, grid: Grid) -> list[Image.Image]:
        tiles = super().cut(pixels, grid)
        return [*tiles, self._thumbnail(pixels)] if len(tiles) > 1 else tiles

    def expand(self, image: TiledImage) -> str:
        rows, columns = image.grid
        row = "<|tile_x_separator|>".join([self._slots] * columns) + "<|tile_y_separator|>"
        grid = row * rows if image.num_tiles > 1 else ""
        return f"<|image_start|>{grid}<|image|>{self._slots}<|image_end|>"
