"""Weights, and products with them.

Each output is one chain of tensor-core instructions over k, ascending, into one float32 sum.
Nothing is split along k. Only the tile of outputs grows with the batch: see `tiles`. Quantised
weights join that chain as they are unpacked, or else are multiplied as `integer` says.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import triton
import triton.language as tl

from samebits.backends.cuda import rows
from samebits.backends.cuda.device_io import blocks, empty, launch, upload
from samebits.backends.cuda.integer import integer_product, quantise
from samebits.backends.cuda.packed import Packing, Scheme, dequantise, load_packing
from samebits.backends.cuda.tiles import Tile, Tiles, choose_tile
from samebits.backends.protocol import Activation
from samebits.quantised.weight import Quantised, StoredWeight, runs_of_one_format
from samebits.util.arrays import FloatArray

_PIECE = 1 << 25  # values on their way to the device at once
_STORED_TYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}


@dataclass(frozen=True, eq=False)
class Matrix:
    """The rows of a gated matrix alternate, gate then up, so that each pair meets in one tile."""

    weight: torch.Tensor  # [columns of the product, inputs], or bytes of blocks with a `packing`
    bias: torch.Tensor | None
    gated: bool
    packing: Packing | None = None

    @property
    def device(self) -> torch.device:
        return self.weight.device

    @property
    def outputs(self) -> int:
        return self.weight.shape[0] // (2 if self.gated else 1)

    @property
    def scheme(self) -> Scheme | None:
        return self.packing.scheme if self.packing else None

    @property
    def places(self) -> torch.Tensor | None:
        return self.packing.places if self.packing else None

    @property
    def input_order(self) -> torch.Tensor | None:
        return self.packing.input_order if self.packing else None


@dataclass(frozen=True, eq=False)
class Joined:
    """Parts that differ in format or input order, and so are each their own product."""

    parts: Sequence[Matrix]
    gated: bool

    @property
    def device(self) -> torch.device:
        return self.parts[0].device


@dataclass(frozen=True)
class Arithmetic:
    dtype: torch.dtype  # of the operands of float products, and of results that only feed products
    tiles: Tiles
    packed_tiles: Tiles

    def tile(self, matrix: Matrix, count: int, columns: int) -> Tile:
        return choose_tile(self.packed_tiles if matrix.packing else self.tiles, count, columns)

    def operands(self, x: torch.Tensor, matrix: Matrix) -> Sequence[torch.Tensor | None]:
        """The `x`, `scales` and `sums` of `multiply_tile`."""
        if matrix.scheme and not matrix.scheme.has_floats and self.dtype != torch.float32:
            return quantise(x, matrix.scheme)
        return rows.dense(x, self.dtype), None, None


def load_matrix(
    parts: Sequence[StoredWeight],
    bias: FloatArray | None,
    gated: bool,
    dtype: torch.dtype,
    device: torch.device,
) -> Matrix | Joined:
    """For float32 arithmetic, weights keep their stored width, and widen as they are read."""
    if len(runs := runs_of_one_format(parts)) > 1:
        ends = np.cumsum([sum(map(len, run)) for run in runs])
        biases = [None] * len(runs) if bias is None else np.split(bias, ends[:-1])
        pairs = zip(runs, biases, strict=True)
        return Joined([_load_run(run, own, False, dtype, device) for run, own in pairs], gated)
    return _load_run(parts, bias, gated, dtype, device)


def _load_run(
    run: Sequence[StoredWeight],
    bias: FloatArray | None,
    gated: bool,
    dtype: torch.dtype,
    device: torch.device,
) -> Matrix:
    parts = [part.blocks if isinstance(part, Quantised) else part for part in run]
    columns, width = sum(map(len, parts)), parts[0].shape[1]
    if isinstance(run[0], Quantised):
        packing = load_packing(run[0], device)
        weight = empty((width, columns), torch.uint8, device).T
    else:
        if dtype == torch.float32 and len({part.dtype for part in parts}) == 1:
            dtype = _STORED_TYPES[parts[0].dtype.name]
        packing, weight = None, empty((columns, width), dtype, device)
    if gated:
        targets = weight.view(len(parts[0]), 2, -1).unbind(1)
    else:
        targets = torch.split(weight, list(map(len, parts)))
    for target, part in zip(targets, parts, strict=True):
        if part.strides[0] < part.strides[1]:  # the device transposes far faster than the host
            target, part = target.T, part.T
        step = max(_PIECE // part.shape[1], 1)
        for start in range(0, len(part), step):
            piece = part[start : start + step]
            target.narrow(0, start, len(piece)).copy_(upload(piece, device))
    if bias is None:
        return Matrix(weight, None, gated, packing)
    bias = bias.reshape(2, -1).T.ravel() if gated else bias
    return Matrix(weight, upload(bias.astype(np.float32), device), gated, packing)


def linear(
    x: torch.Tensor,
    matrix: Matrix | Joined,
    activation: Activation | None,
    residual: torch.Tensor | None,
    scale: float,
    arithmetic: Arithmetic,
) -> torch.Tensor:
    if isinstance(matrix, Joined):
        assert residual is None and scale == 1, "fused layers feed no residual stream"
        parts = [linear(x, part, activation, None, 1.0, arithmetic) for part in matrix.parts]
        return rows.gate(parts[0], parts[1], arithmetic.dtype) if matrix.gated else rows.join(parts)
    (count, inputs), columns = x.shape, len(matrix.weight)
    is_hidden = (matrix.gated or activation is not None) and residual is None
    out = empty((count, matrix.outputs), arithmetic.dtype if is_hidden else torch.float32, x.device)
    if residual is not None:
        residual = rows.dense(residual, torch.float32)
    if matrix.input_order is not None:
        x = rows.reorder(x, matrix.input_order)
    tile = arithmetic.tile(matrix, count, columns)
    launch(
        _linear, (blocks(count, tile.rows), blocks(columns, tile.columns)),
        out, *arithmetic.operands(x, matrix), matrix.weight, matrix.places, matrix.bias, residual,
        float(scale), count, matrix.outputs, inputs,
        SCHEME=matrix.scheme, GATED=matrix.gated, ACTIVATION=activation, **tile.settings,
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["count"])
def _linear(
    out, x, scales, sums, weight, places, bias, residual, scale, count, outputs, inputs,
    SCHEME: tl.constexpr, GATED: tl.constexpr, ACTIVATION: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, K: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    multiply_tile(
        out, x, scales, sums, weight, places, bias, residual, scale, row, row < count,
        outputs, inputs, SCHEME, GATED, ACTIVATION, ROWS, COLUMNS, K,
    )  # fmt: skip


@triton.jit
def multiply_tile(
    out, x, scales, sums, weight, places, bias, residual, scale, row, is_row, outputs, inputs,
    SCHEME: tl.constexpr, GATED: tl.constexpr, ACTIVATION: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, K: tl.constexpr,
):  # fmt: skip
    """Compute the rows `row` of `out`, for the columns that grid axis 1 selects."""
    column = tl.program_id(1).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)
    columns = 2 * outputs if GATED else outputs
    is_column = column < columns
    total = tl.full((ROWS, COLUMNS), 0.0, tl.float32)
    if scales is not None:
        total = integer_product(
            total, x, scales, sums, row, is_row, weight + column, is_column, columns, places,
            inputs, SCHEME,
        )  # fmt: skip
    else:
        k = tl.arange(0, K)
        left = x + row[:, None] * inputs + k[None, :]
        right = weight + column[None, :] * inputs + k[:, None]
        for start in range(0, inputs, K):
            is_k = k < inputs - start
            values = tl.load(left + start, is_row[:, None] & is_k[None, :], 0.0)
            if places is None:
                weights = tl.load(right + start, is_k[:, None] & is_column[None, :], 0.0)
            else:
                weights = dequantise(
                    weight + column, is_column, columns, places, start, inputs, SCHEME, K, COLUMNS
                )
            total = tl.dot(values, weights.to(values.dtype), total, input_precision="ieee")

    if bias is not None:
        total += tl.load(bias + column, is_column, 0.0)[None, :]
    if GATED:
        gate, up = tl.split(tl.reshape(total, (ROWS, COLUMNS // 2, 2)))
        total = gate * tl.sigmoid(gate) * up
        column = tl.program_id(1).to(tl.int64) * (COLUMNS // 2) + tl.arange(0, COLUMNS // 2)
    if ACTIVATION == "gelu":
        total = 0.5 * total * (1 + tl.erf(total * 0.7071067811865476))
    if ACTIVATION == "gelu_tanh":  # (1 + tanh(u)) / 2 is sigmoid(2u)
        total *= tl.sigmoid(1.5957691216057308 * (total + 0.044715 * total * total * total))

    place = row[:, None] * outputs + column[None, :]
    inside = is_row[:, None] & (column < outputs)[None, :]
    total *= scale
    if residual is not None:
        total += tl.load(residual + place, inside)
    tl.store(out + place, total, inside)
