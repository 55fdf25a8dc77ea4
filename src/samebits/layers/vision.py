"""The parts that vision encoders share."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from samebits.checkpoint.config import FEW, Config
from samebits.device.protocol import Activation, Backend, Tensor, Visibility, blocks_for
from samebits.layers.batch import TiledImage
from samebits.layers.blocks import GatedMlp, LayerNorm, split_columns
from samebits.layers.decoder import InPieces, NormShape, RmsNorm
from samebits.layers.linear import Linear
from samebits.layers.weights import Weights
from samebits.util.arrays import FloatArray, IntArray

_ACTIVATIONS: dict[str, Activation] = {"gelu": "gelu", "gelu_pytorch_tanh": "gelu_tanh"}


@dataclass(frozen=True)
class VisionShape:
    width: int
    inner: int
    heads: int
    patch: int  # pixels along a patch's side
    side: int  # patches along a tile's side
    eps: float
    activation: Activation | None  # None for the silu of a gated MLP

    @property
    def head_dim(self) -> int:
        return self.width // self.heads

    @property
    def patches(self) -> int:
        return self.side * self.side


def read_activation(config: Config, key: str, usual: str, gated: bool = False) -> Activation | None:
    name, known = config.text(key, usual), [*["silu"] * gated, *_ACTIVATIONS]
    if name not in known:
        raise config.fault(key, f"only {', '.join(known[:-1])} and {known[-1]} are supported")
    return _ACTIVATIONS.get(name)


def read_vision_shape(
    config: Config,
    *,
    heads: int,
    eps: float,
    activation: str,
    side: int | None = None,
    gated: bool = False,
) -> VisionShape:
    """`activation` is the architecture's default. `side` is for one that has no `image_size`, and
    `gated` for one of `GatedEncoderLayer`s."""
    function = read_activation(config, "hidden_act", activation, gated)
    patch, width = config.few("patch_size"), config.size("hidden_size")
    if width % heads:
        raise config.fault("hidden_size", f"the {heads} heads must divide it")
    return VisionShape(
        width=width,
        inner=config.size("intermediate_size"),
        heads=heads,
        patch=patch,
        side=side or config.size("image_size", most=FEW * patch) // patch,
        eps=eps,
        activation=function,
    )


def cut_patches(tiles: FloatArray, shape: VisionShape) -> FloatArray:
    """[tiles, 3, pixels, pixels] to [tiles * patches, 3 * patch * patch], channel-major."""
    pixels = shape.side * shape.patch
    grid = tiles[..., :pixels, :pixels].reshape(-1, 3, *(shape.side, shape.patch) * 2)
    return grid.transpose(0, 2, 4, 1, 3, 5).reshape(-1, 3 * shape.patch * shape.patch)


def patch_convolution(weights: Weights, shape: VisionShape, *, bias: bool) -> Linear:
    """A convolution whose stride is its size, as a matrix over `cut_patches`."""
    kernel = weights.read("weight", shape.width, 3, shape.patch, shape.patch)
    biases = weights.floats("bias", shape.width) if bias else None
    return weights.as_stored().matrix([kernel.reshape(shape.width, -1)], biases)


def square_members(ops: Backend, x: Tensor, side: int, block: int) -> list[Tensor]:
    """For each place in a block x block square, row-major, that patch of all a tile's squares."""
    patches = np.arange(side * side).reshape(side, side)
    corners = [patches[row::block, column::block] for row, column in np.ndindex(block, block)]
    return [ops.take_rows(x, ops.indices(rows.ravel())) for rows in corners]


def pixel_shuffle(ops: Backend, x: Tensor, side: int, block: int) -> Tensor:
    """Join each block x block square of a tile's patches, in row, column, channel order."""
    return ops.join_columns(square_members(ops, x, side, block))


def keys_in_order(count: int, end_keys: IntArray) -> Visibility:
    """One sequence whose `count` keys fill a cache from its start."""
    return Visibility(
        query_starts=np.array([0, len(end_keys)]),
        block_tables=np.arange(blocks_for(count))[None],
        first_keys=np.zeros_like(end_keys),
        end_keys=end_keys,
    )


class PatchAttention:
    """Attention among one set of patches, where patch i sees the first `end_keys[i]`.

    It is the text model's paged kernel over a cache that each layer overwrites, so no score matrix
    is ever built.
    """

    def __init__(self, backend: Backend, shape: VisionShape, end_keys: IntArray) -> None:
        count = len(end_keys)
        self.patches = count
        self._backend = backend
        self._cache = backend.new_cache(blocks_for(count), shape.heads, shape.head_dim)
        self._slots = backend.indices(np.arange(count))
        self._plan = backend.plan_attention(
            keys_in_order(count, end_keys), shape.heads, shape.heads
        )

    def __call__(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        self._backend.store(self._cache, keys, values, self._slots)
        return self._backend.attend(queries, self._cache, self._plan)


class LayerNames(NamedTuple):
    """What a checkpoint calls the parts of an `EncoderLayer`."""

    norms: Sequence[str] = ("input_layernorm", "post_attention_layernorm")
    attention: str = "self_attn"
    qkv: Sequence[str] = ("q_proj", "k_proj", "v_proj")  # or one name, if they are stored fused
    output: str = "o_proj"
    mlp: Sequence[str] = ("fc1", "fc2")  # unless it is gated
    feed_forward: str = "mlp"


_USUAL = LayerNames()


_Mlp = Callable[[Tensor, Tensor, int, float], Tensor]
"""From its input, the residual, the adapter, and the scale of what it adds."""


class EncoderLayer:
    _mlp_matrices = 2

    def __init__(
        self,
        weights: Weights,
        shape: VisionShape,
        names: LayerNames = _USUAL,
        *,
        bias: bool = True,
        adjacent_pairs: bool = False,
        gated: bool = False,
    ) -> None:
        """`bias` is the attention's, and a gated MLP's. A plain MLP always has one."""
        width, attention = shape.width, weights[names.attention]
        self.mlp_work = self._mlp_matrices * width * shape.inner  # for one row
        self._backend, self._shape = weights.backend, shape
        self._norms = [self._load_norm(weights[name]) for name in names.norms]
        widths = dict.fromkeys(names.qkv, 3 * width // len(names.qkv))
        paired = dict.fromkeys(names.qkv[:2], shape.head_dim) if adjacent_pairs else None
        self._qkv = attention.linear(widths, width, bias=bias, adjacent_pairs=paired)
        self._output = attention.linear({names.output: width}, width, bias=bias)
        self._mlp = self._load_mlp(weights[names.feed_forward], names, bias)
        self._gates = [weights.gate(name) if gated else 1.0 for name in ("gate_attn", "gate_ffn")]

    def __call__(
        self, x: Tensor, attend: PatchAttention, adapter: int, rotation: Tensor = None
    ) -> InPieces[Tensor]:
        width, rows = self._shape.width, attend.patches
        x = self.finish(x, attend(*self.project(x, adapter, rotation)), adapter)
        yield rows * (2 * width * (2 * width + rows) + self.mlp_work)
        return x

    def project(self, x: Tensor, adapter: int, rotation: Tensor) -> list[Tensor]:
        """Queries, keys and values."""
        ops, width = self._backend, self._shape.width
        *both, values = split_columns(ops, self._qkv(self._norms[0](x), adapter), *[width] * 3)
        return [*(own if rotation is None else ops.rope(own, rotation) for own in both), values]

    def finish(self, x: Tensor, mixed: Tensor, adapter: int) -> Tensor:
        x = self._output(mixed, adapter, residual=x, scale=self._gates[0])
        return self._mlp(self._norms[1](x), x, adapter, self._gates[1])

    def _load_norm(self, weights: Weights) -> Callable[[Tensor], Tensor]:
        return LayerNorm(weights, self._shape.width, self._shape.eps)

    def _load_mlp(self, weights: Weights, names: LayerNames, bias: bool) -> _Mlp:
        shape = self._shape
        up = weights.linear({names.mlp[0]: shape.inner}, shape.width, bias=True)
        down = weights.linear({names.mlp[1]: shape.width}, shape.inner, bias=True)

        def mlp(x: Tensor, residual: Tensor, adapter: int, scale: float) -> Tensor:
            inner = up(x, adapter, activation=shape.activation)
            return down(inner, adapter, residual=residual, scale=scale)

        return mlp


class GatedEncoderLayer(EncoderLayer):
    """With a text model's RMS norms and gated MLP."""

    _mlp_matrices = 3

    def _load_norm(self, weights: Weights) -> Callable[[Tensor], Tensor]:
        return RmsNorm(weights, NormShape(self._shape.width, self._shape.eps))

    def _load_mlp(self, weights: Weights, names: LayerNames, bias: bool) -> _Mlp:
        shape = self._shape
        return GatedMlp(weights, shape.width, shape.inner, bias=bias, activation=shape.activation)


@dataclass(frozen=True)
class TileFeatures:
    """A `Vision` whose tiles are encoded one by one, into features that replace placeholders."""

    backend: Backend
    encode_tile: Callable[[FloatArray, int], InPieces[Tensor]]
    rows_per_tile: int
    width: int

    def encode(
        self, images: Sequence[TiledImage], tiles: Sequence[FloatArray], adapter: int
    ) -> InPieces[Tensor]:
        ops, count = self.backend, self.rows_per_tile
        features = ops.zeros(sum(map(len, tiles)) * count, self.width)
        for index, tile in enumerate(itertools.chain(*tiles)):
            own = yield from self.encode_tile(tile, adapter)
            features = ops.put_rows(features, ops.indices(np.arange(count) + index * count), own)
        return features

    def encoded_bytes(self, images: Sequence[TiledImage]) -> int:
        return sum(image.num_tiles for image in images) * self.rows_per_tile * self.width * 4
