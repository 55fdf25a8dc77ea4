"""What Gemma 4's two ways of encoding an image share."""

from typing import NamedTuple, Self

import numpy as np

from samebits.checkpoint.config import Config
from samebits.device.protocol import Tensor
from samebits.layers.decoder import NormShape, RmsNorm
from samebits.layers.weights import Weights
from samebits.util.arrays import IntArray

BUDGETS = (70, 140, 280, 560, 1120)
"""The most tokens of an image, as the models were trained."""


class Squares(NamedTuple):
    """A tile is the square of patches that becomes one token."""

    patch: int  # pixels along a patch's side
    side: int  # patches along a tile's side
    longest: int  # tiles along an image's edge, as far as positions are learned

    @classmethod
    def read(cls, tower: Config, longest: int = BUDGETS[-1]) -> Self:
        patch, side = tower.few("patch_size", 16), tower.few("pooling_kernel_size", 3)
        return cls(patch, side, min(longest, BUDGETS[-1]))


def colours_first(patch: int) -> IntArray:
    """For each value of a patch that has a colour after a colour, its place in one that has a pixel
    after a pixel, as the checkpoints' weights take them."""
    return np.arange(3 * patch * patch).reshape(-1, 3).T.ravel()


def images_attend_both_ways(config: Config) -> bool:
    usual = "vision" if config.text("model_type") == "gemma4_unified" else None
    text = config.section("text_config")
    return bool(text.values.get("use_bidirectional_attention", usual) == "vision")


class Projection:
    """From an image's states into the text model's, which takes them unscaled."""

    def __init__(self, weights: Weights, shape: NormShape, text_width: int) -> None:
        self._norm = RmsNorm(weights, shape, np.ones(shape.width, np.float32))
        self._matrix = weights.linear({"embedding_projection": text_width}, shape.width)

    def __call__(self, x: Tensor, adapter: int) -> Tensor:
        return self._matrix(self._norm(x), adapter)
