"""The unified model has no tower. Each tile's pixels are projected straight into one token."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from samebits.checkpoint.config import Config
from samebits.device.protocol import Tensor
from samebits.families.gemma4.images import Projection, Squares
from samebits.layers.batch import TiledImage
from samebits.layers.blocks import LayerNorm
from samebits.layers.decoder import InPieces, NormShape, Vision
from samebits.layers.weights import Weights
from samebits.util.arrays import FloatArray

_TILES_IN_A_PIECE = 16
_LAYER_NORM_EPS = 1e-5  # whatever the config says of its RMS norm


@dataclass(frozen=True)
class UnifiedSettings:
    squares: Squares
    shape: NormShape
    positions: int  # that are learned for each axis

    @classmethod
    def read(cls, tower: Config) -> Self:
        width, positions = tower.size("mm_embed_dim", 3840), tower.size("mm_posemb_size", 1120)
        squares = Squares.read(tower, positions)
        tower.choice("model_patch_size", [squares.patch * squares.side])
        tower.choice("output_proj_dims", [width])
        return cls(squares, NormShape(width, tower.number("rms_norm_eps", 1e-6)), positions)

    def load(self, weights: Weights, text_width: int) -> Vision | None:
        """None if the checkpoint leaves it out. The second names are those of a loaded model."""
        own = weights.first_of("model.vision_embedder", "model.embed_vision")
        projector = weights["model.embed_vision"].first_of("multimodal_embedder", "")
        is_whole = "pos_embedding" in own and projector.exists()
        return _Embedder(self, own, projector, text_width) if is_whole else None


class _Embedder:
    def __init__(
        self, settings: UnifiedSettings, weights: Weights, projector: Weights, text_width: int
    ) -> None:
        self._backend, self._text_width = weights.backend, text_width
        squares, width = settings.squares, settings.shape.width
        values = 3 * (squares.patch * squares.side) ** 2
        self._pixel_norm = LayerNorm(weights["patch_ln1"], values, _LAYER_NORM_EPS)
        self._dense = weights.as_stored().linear({"patch_dense": width}, values, bias=True)
        self._state_norm = LayerNorm(weights["patch_ln2"], width, _LAYER_NORM_EPS)
        table = weights.floats("pos_embedding", settings.positions, 2, width)
        self._across, self._down = table.swapaxes(0, 1)
        self._placed_norm = LayerNorm(weights["pos_norm"], width, _LAYER_NORM_EPS)
        self._projection = Projection(projector, settings.shape, text_width)
        self._work = width * (values + text_width)  # for one tile

    def encoded_bytes(self, images: Sequence[TiledImage]) -> int:
        return sum(image.num_tiles for image in images) * self._text_width * 4

    def encode(
        self, images: Sequence[TiledImage], tiles: Sequence[FloatArray], adapter: int
    ) -> InPieces[Tensor]:
        ops, (image,), (pixels,) = self._backend, images, tiles
        features = ops.zeros(image.num_tiles, self._text_width)
        for first in range(0, image.num_tiles, _TILES_IN_A_PIECE):
            own = np.arange(image.num_tiles)[first : first + _TILES_IN_A_PIECE]
            x = ops.tensor(pixels[own].transpose(0, 2, 3, 1).reshape(len(own), -1))
            x = self._state_norm(self._dense(self._pixel_norm(x), adapter))
            rows, columns = np.divmod(own, image.grid[1])
            x = self._placed_norm(ops.add(x, ops.tensor(self._across[columns] + self._down[rows])))
            features = ops.put_rows(features, ops.indices(own), self._projection(x, adapter))
            yield len(own) * self._work
        return features
