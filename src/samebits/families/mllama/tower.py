"""Llama 3.2 Vision's encoder, in which all the tiles of an image attend together.

The references lay an image out as a fixed number of tile slots, each padded to a multiple of 8
tokens. Real tokens attend to all of that padding, and padding attends only to real tokens. We put
the real tokens first and the padding after, so that each token's keys are one range.
"""

import numpy as np

from samebits.checkpoint.config import Config
from samebits.device.protocol import Tensor
from samebits.layers import vision
from samebits.layers.batch import TiledImage
from samebits.layers.blocks import LayerNorm
from samebits.layers.decoder import InPieces
from samebits.layers.linear import Linear
from samebits.layers.tiling import CanvasTiler, tile_grids
from samebits.layers.weights import Weights
from samebits.util.arrays import FloatArray, IntArray

_OUTER_NORM_EPS = 1e-5


def _vision_shape(config: Config) -> vision.VisionShape:
    heads, eps = config.size("attention_heads"), config.number("norm_eps", 1e-5)
    return vision.read_vision_shape(config, heads=heads, eps=eps, activation="gelu")


class MllamaTiler(CanvasTiler):
    placeholder = slot_token = "<|image|>"
    cross_attends = True

    def __init__(self, config: Config, settings: Config) -> None:
        super().__init__(config, settings)
        _vision_shape(config.section("vision_config"))  # to refuse it before the download
        self.grids = tile_grids(config.section("vision_config").few("max_num_tiles", 4))

    def expand(self, image: TiledImage) -> str:
        return self.placeholder


class _GatedTable:
    """Embeddings by aspect ratio, `rows_each` for each, that are added in under a gate."""

    def __init__(
        self, weights: Weights, name: str, ratios: int, rows_each: int, width: int
    ) -> None:
        self._backend = weights.backend
        self._rows_each = rows_each
        table = weights.read(f"{name}.weight", ratios, rows_each * width)
        self._table = weights.as_stored().matrix([table.reshape(-1, width)])
        self.gate = weights.gate("gate")

    def add_to(self, x: Tensor, ratio: int, rows: IntArray) -> Tensor:
        ops = self._backend
        embeddings = self._table.embed(ops.indices(ratio * self._rows_each + rows))
        return ops.add(x, embeddings, self.gate)


class Encoder:
    def __init__(self, config: Config, weights: Weights, text_width: int) -> None:
        self._backend = weights.backend
        self._shape = shape = _vision_shape(config)
        self._slots = config.few("max_num_tiles", 4)
        self._tokens = shape.patches + 1  # in a tile, its class token first
        grids = config.items("supported_aspect_ratios", tile_grids(self._slots))
        self._ratio_ids = {tuple(grid): index + 1 for index, grid in enumerate(grids)}
        self._taps: list[int] = config.items("intermediate_layers_indices")
        tower, width = weights.first_of("vision_model", "model.vision_model"), shape.width

        def table(prefix: str, name: str, rows_each: int) -> _GatedTable:
            return _GatedTable(tower[prefix], name, len(grids) + 1, rows_each, width)

        def layers(prefix: str, count: str, gated: bool) -> list[vision.EncoderLayer]:
            scopes = [tower[f"{prefix}.layers.{index}"] for index in range(config.few(count))]
            return [vision.EncoderLayer(scope, shape, bias=False, gated=gated) for scope in scopes]

        self._patches = vision.patch_convolution(tower["patch_embedding"], shape, bias=False)
        self._class = tower.vector("class_embedding", width)
        self._tile_before = table("pre_tile_positional_embedding", "embedding", self._slots)
        self._tile_after = table("post_tile_positional_embedding", "embedding", self._slots)
        self._tile_positions = table(
            "gated_positional_embedding", "tile_embedding", self._slots * self._tokens
        )
        positions = tower.read("gated_positional_embedding.embedding", self._tokens, width)
        self._positions = tower.as_stored().matrix([positions])
        self._first_norm = LayerNorm(tower["layernorm_pre"], width, _OUTER_NORM_EPS)
        self._local_layers = layers("transformer", "num_hidden_layers", gated=False)
        self._middle_norm = LayerNorm(tower["layernorm_post"], width, _OUTER_NORM_EPS)
        self._global_layers = layers("global_transformer", "num_global_layers", gated=True)
        if not all(tap in range(len(self._local_layers)) for tap in self._taps):
            raise config.fault("intermediate_layers_indices", "each must name an encoder layer")
        projector = weights.first_of("multi_modal_projector", "model.multi_modal_projector")
        self._projection = self._load_projection(projector, text_width)

    def feature_rows(self, image: TiledImage) -> int:
        return image.num_tiles * self._tokens

    def __call__(self, image: TiledImage, tiles: FloatArray, adapter: int) -> InPieces[Tensor]:
        """[feature rows, text width]: the real tiles only."""
        ops, ratio, real = self._backend, self._ratio_ids[image.grid], self.feature_rows(image)
        slots = np.arange(self._slots)
        slot_of_row = np.concatenate([slots.repeat(self._tokens), slots.repeat(-self._tokens % 8)])
        total = len(slot_of_row)
        embedded_rows = ops.indices(np.arange(self._slots * self._tokens))
        x = ops.zeros(total, self._shape.width)
        x = ops.put_rows(x, embedded_rows, self._embed(image, tiles, adapter))

        end_keys = np.where(np.arange(total) < real, total, real)
        attend = vision.PatchAttention(ops, self._shape, end_keys)
        real_rows = ops.indices(np.arange(real))
        tapped = {}
        for index, layer in enumerate(self._local_layers):
            if index in self._taps:  # the layer's input, as in Meta's reference
                tapped[index] = ops.take_rows(x, real_rows)
            x = yield from layer(x, attend, adapter)
        x = self._tile_after.add_to(self._middle_norm(x), ratio, slot_of_row)
        for layer in self._global_layers:
            x = yield from layer(x, attend, adapter)
        states = [ops.take_rows(x, real_rows), *(tapped[index] for index in self._taps)]
        return self._projection(ops.join_columns(states), adapter)

    def _embed(self, image: TiledImage, tiles: FloatArray, adapter: int) -> Tensor:
        """[slots * tokens, width]. Unused slots hold pixels that are zero after normalising."""
        ops, shape, ratio = self._backend, self._shape, self._ratio_ids[image.grid]
        patches = vision.cut_patches(tiles, shape)
        pixels = np.zeros((self._slots, self._tokens, patches.shape[1]), np.float32)
        pixels[: image.num_tiles, 1:] = patches.reshape(image.num_tiles, shape.patches, -1)
        rows = np.arange(self._slots * self._tokens)
        slot, place = np.divmod(rows, self._tokens)

        x = self._patches(ops.tensor(pixels.reshape(len(rows), -1)), adapter)
        x = self._tile_before.add_to(x, ratio, slot)
        classes = ops.take_rows(self._class, ops.indices(np.zeros(self._slots, np.int64)))
        x = ops.put_rows(x, ops.indices(rows[place == 0]), classes)
        positions = self._positions.embed(ops.indices(place))
        x = ops.add(x, positions, 1 - self._tile_positions.gate)
        return self._first_norm(self._tile_positions.add_to(x, ratio, rows))

    def _load_projection(self, weights: Weights, text_width: int) -> Linear:
        """The checkpoint interleaves the tapped states channel by channel. Reordering the
        weight's columns once lets us lay the states side by side."""
        width, taps = self._shape.width, len(self._taps)
        tapped = width + np.arange(width * taps).reshape(width, taps).T.ravel()
        columns = np.concatenate([np.arange(width), tapped])
        return weights.linear({"": text_width}, len(columns), bias=True, input_order=columns)
