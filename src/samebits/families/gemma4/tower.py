"""Gemma 4's tower. Its layers are like the text model's, and a tile's patches are averaged."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from samebits.checkpoint.config import Config
from samebits.device.protocol import Tensor
from samebits.families.gemma4.images import Projection, Squares, colours_first
from samebits.layers.bands import Bands, Patches, frequencies
from samebits.layers.batch import TiledImage
from samebits.layers.decoder import InPieces, NormShape, RmsNorm, Vision
from samebits.layers.vision import VisionShape, read_vision_shape
from samebits.layers.weights import Weights
from samebits.util.arrays import FloatArray, IntArray

BOUNDS = ("input_min", "input_max", "output_min", "output_max")
_DEFAULTS = {"hidden_size": 768, "intermediate_size": 3072, "patch_size": 16, "head_dim": 64}

_Gating = Callable[[Tensor, int], Tensor]


@dataclass(frozen=True, eq=False)
class TowerSettings:
    squares: Squares
    shape: VisionShape
    layers: int
    positions: int  # that are learned for each axis
    turns: FloatArray
    is_clipped: bool
    is_standardised: bool

    @classmethod
    def read(cls, tower: Config) -> Self:
        tower = tower.with_defaults(_DEFAULTS).with_values(hidden_act=None)
        tower.choice("hidden_activation", ["gelu_pytorch_tanh"])
        tower.section("rope_parameters").choice("rope_type", ["axial", "default"])
        positions = tower.size("position_embedding_size", 10_240)
        squares = Squares.read(tower, positions // tower.few("pooling_kernel_size", 3))
        shape = read_vision_shape(
            tower,
            heads=tower.few("num_attention_heads", 12),
            eps=tower.number("rms_norm_eps", 1e-6),
            activation="gelu_pytorch_tanh",
            side=squares.side,
        )
        if shape.head_dim % 4:
            problem = "rope on two axes needs a head size that 4 divides"
            raise tower.fault("num_attention_heads", problem)
        tower.choice("head_dim", [shape.head_dim])
        tower.choice("num_key_value_heads", [shape.heads])
        return cls(
            squares=squares,
            shape=shape,
            layers=tower.few("num_hidden_layers", 16),
            positions=positions,
            turns=frequencies(tower.with_defaults({"rope_theta": 100.0}), shape.head_dim // 2),
            is_clipped=tower.flag("use_clipped_linears", False),
            is_standardised=tower.flag("standardize", False),
        )

    def load(self, weights: Weights, text_width: int) -> Vision | None:
        """None if the checkpoint leaves it out."""
        tower = weights.first_of("model.vision_tower", "vision_tower")
        projector = weights.first_of("model.embed_vision", "embed_vision")
        is_whole = tower.exists() and projector.exists()
        return _Tower(self, tower, projector, text_width) if is_whole else None


class _Tower:
    def __init__(
        self, settings: TowerSettings, tower: Weights, projector: Weights, text_width: int
    ) -> None:
        self._backend, self._settings, self._text_width = tower.backend, settings, text_width
        shape, width, embedder = settings.shape, settings.shape.width, tower["patch_embedder"]
        order = colours_first(shape.patch)
        self._patches = embedder.as_stored().linear(
            {"input_proj": width}, len(order), input_order=order
        )
        table = embedder.read("position_embedding_table", 2, settings.positions, width)
        reached = settings.squares.longest * shape.side
        self._across, self._down = table[:, :reached].astype(np.float32)
        self._layers = [
            _Layer(tower[f"encoder.layers.{index}"], shape, settings.is_clipped)
            for index in range(settings.layers)
        ]
        self._centre, self._spread = np.zeros(width, np.float32), np.ones(width, np.float32)
        if settings.is_standardised:
            self._centre, self._spread = (
                tower.floats(f"std_{n}", width) for n in ("bias", "scale")
            )
        self._projection = Projection(projector, NormShape(width, shape.eps), text_width)

    def encoded_bytes(self, images: Sequence[TiledImage]) -> int:
        return sum(image.num_tiles for image in images) * self._text_width * 4

    def encode(
        self, images: Sequence[TiledImage], tiles: Sequence[FloatArray], adapter: int
    ) -> InPieces[Tensor]:
        ops, shape, (image,), (pixels,) = self._backend, self._settings.shape, images, tiles
        bands = Bands(ops, shape, image, adapter)

        def to_states(patches: Patches) -> Tensor:
            positions = self._across[patches.columns] + self._down[patches.rows]
            return self._patches(patches.pixels, adapter, residual=ops.tensor(positions))

        def to_tokens(x: Tensor) -> Tensor:
            """The mean of a tile's patches, times the root of the width."""
            count = len(x) // shape.patches
            pooled = ops.tensor(np.tile(-self._centre, (count, 1)))
            for member in bands.members(x):
                pooled = ops.add(pooled, member, math.sqrt(shape.width) / shape.patches)
            spread = ops.tensor(np.tile(self._spread, (count, 1)))
            return self._projection(ops.gate(pooled, spread), adapter)

        yield from bands.embed(pixels, to_states, self._settings.turns)
        for layer in self._layers:
            yield from bands.through(layer)
        return (yield from bands.merge(to_tokens, self._text_width, shape.width * self._text_width))


class _Layer:
    def __init__(self, weights: Weights, shape: VisionShape, is_clipped: bool) -> None:
        width, inner, attention = shape.width, shape.inner, weights["self_attn"]
        self._backend, self.mlp_work = weights.backend, 3 * width * inner
        # A head of the checkpoint's is two small ones, which turn by the column and by the row. In
        # ours, each half has its pairs for the row and then those for the column.
        in_head = np.arange(shape.head_dim).reshape(2, 2, -1)[::-1].swapaxes(0, 1).ravel()
        order = np.arange(width).reshape(shape.heads, -1)[:, in_head].ravel()
        self._qkv = [
            _Linear(attention[f"{part}_proj"], width, width, is_clipped, own)
            for part, own in zip("qkv", (order, order, None), strict=True)
        ]
        self._output = _Linear(attention["o_proj"], width, width, is_clipped)
        self._gated = (_clipped_gating if is_clipped else _gating)(weights["mlp"], shape)
        self._down = _Linear(weights["mlp.down_proj"], width, inner, is_clipped)

        norm = NormShape(width, shape.eps)
        query, key = (RmsNorm.factors(attention[f"{n}_norm"], norm, shape.head_dim) for n in "qk")
        query *= np.float32(math.sqrt(shape.head_dim))  # by which attention divides, unlike Gemma
        of_heads = query[in_head], key[in_head], np.ones_like(key)
        self._head_norms = [RmsNorm(attention, norm, factors) for factors in of_heads]
        self._before_attention = RmsNorm(weights["input_layernorm"], norm)
        self._after_attention = RmsNorm(weights["post_attention_layernorm"], norm)
        self._before_mlp = RmsNorm(weights["pre_feedforward_layernorm"], norm)
        self._after_mlp = RmsNorm(weights["post_feedforward_layernorm"], norm)

    def project(self, x: Tensor, adapter: int, rotation: Tensor) -> list[Tensor]:
        x, parts = self._before_attention(x), zip(self._qkv, self._head_norms, strict=True)
        *both, values = (norm(linear(x, adapter)) for linear, norm in parts)
        return [*(self._backend.rope(own, rotation) for own in both), values]

    def finish(self, x: Tensor, mixed: Tensor, adapter: int) -> Tensor:
        add = self._backend.add
        x = add(x, self._after_attention(self._output(mixed, adapter)))
        inner = self._gated(self._before_mlp(x), adapter)
        return add(x, self._after_mlp(self._down(inner, adapter)))


class _Linear:
    """In the smaller models, each has bounds of its own for its inputs and its outputs."""

    def __init__(
        self,
        weights: Weights,
        outputs: int,
        inputs: int,
        is_clipped: bool,
        order: IntArray | None = None,
    ) -> None:
        orders = None if order is None else {"linear": order}
        self._matrix = weights.linear({"linear": outputs}, inputs, orders=orders)
        self._bounds = [float(weights.floats(name)) for name in BOUNDS if is_clipped]

    def __call__(self, x: Tensor, adapter: int) -> Tensor:
        if not (bounds := self._bounds):
            return self._matrix(x, adapter)
        clamp = self._matrix.backend.clamp
        return clamp(self._matrix(clamp(x, *bounds[:2]), adapter), *bounds[2:])


def _gating(weights: Weights, shape: VisionShape) -> _Gating:
    both = dict.fromkeys(("gate_proj.linear", "up_proj.linear"), shape.inner)
    return functools.partial(weights.linear(both, shape.width, gated=True), activation="gelu_tanh")


def _clipped_gating(weights: Weights, shape: VisionShape) -> _Gating:
    """A clamp stands between the product and its activation, so they cannot be one operation."""
    gate, up = (
        _Linear(weights[name], shape.inner, shape.width, True) for name in ("gate_proj", "up_proj")
    )
    ops = weights.backend
    return lambda x, adapter: ops.gate(up(x, adapter), gate(x, adapter), "gelu_tanh")
