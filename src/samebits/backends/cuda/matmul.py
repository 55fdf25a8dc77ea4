"""Weights, and products with them.

Each output is one chain of tensor-core instructions over k, ascending, into one float32 sum.
Nothing is split along k. Only the tile of outputs grows with the batch: see `tiles`.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import triton
import triton.language as tl

from samebits.backends.cuda import rows
from samebits.backends.cuda.device_io import blocks, empty, launch, upload
from samebits.backends.cuda.tiles import Tiles, choose_tile
from samebits.backends.protocol import Activation
from samebits.util.arrays import FloatArray, StoredArray

_PIECE = 1 << 25  # values on their way to the device at once
_STORED_TYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}


@dataclass(frozen=True, eq=False)
class Matrix:
    """The rows of a gated matrix alternate, gate then up, so that each pair meets in one tile."""

    weight: torch.Tensor  # [columns of the product, inputs]
    bias: torch.Tensor | None
    gated: bool

    @property
    def outputs(self) -> int:
        return self.weight.shape[0] // (2 if self.gated else 1)


def load_matrix(
    parts: Sequence[StoredArray],
    bias: FloatArray | None,
    gated: bool,
    dtype: torch.dtype,
    device: torch.device,
) -> Matrix:
    """For float32 arithmetic, weights keep their stored width, and widen as they are read."""
    if dtype == torch.float32 and len({part.dtype for part in parts}) == 1:
        dtype = _STORED_TYPES[parts[0].dtype.name]
    weight = empty((sum(map(len, parts)), parts[0].shape[1]), dtype, device)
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
        return Matrix(weight, None, gated)
    bias = bias.reshape(2, -1).T.ravel() if gated else bias
    return Matrix(weight, upload(bias.astype(np.float32), device), gated)


def linear(
    x: torch.Tensor,
    matrix: Matrix,
    activation: Activation | None,
    residual: torch.Tensor | None,
    scale: float,
    dtype: torch.dtype,
    tiles: Tiles,
) -> torch.Tensor:
    """Operands are rounded to `dtype`, and so is a result that only feeds another product."""
    count, (columns, inputs) = x.shape[0], matrix.weight.shape
    is_hidden = (matrix.gated or activation is not None) and residual is None
    out = empty((count, matrix.outputs), dtype if is_hidden else torch.float32, x.device)
    if residual is not None:
        residual = rows.dense(residual, torch.float32)
    tile = choose_tile(tiles, count, columns)
    launch(
        _linear, (blocks(count, tile.rows), blocks(columns, tile.columns)),
        out, rows.dense(x, dtype), matrix.weight, matrix.bias, residual, float(scale),
        count, matrix.outputs, inputs, GATED=matrix.gated, ACTIVATION=activation, **tile.settings,
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["count"])
def _linear(
    out, x, weight, bias, residual, scale, count, outputs, inputs,
    GATED: tl.constexpr, ACTIVATION: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, K: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    multiply_tile(
        out, x, weight, bias, residual, scale, row, row < count, outputs, inputs,
        GATED, ACTIVATION, ROWS, COLUMNS, K,
    )  # fmt: skip


@triton.jit
def multiply_tile(
    out, x, weight, bias, residual, scale, row, is_row, outputs, inputs,
    GATED: tl.constexpr, ACTIVATION: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, K: tl.constexpr,
):  # fmt: skip
    """Compute the rows `row` of `out`, for the columns that grid axis 1 selects."""
    column = tl.program_id(1).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)
    is_column = column < (2 * outputs if GATED else outputs)
    k = tl.arange(0, K)
    left = x + row[:, None] * inputs + k[None, :]
    right = weight + column[None, :] * inputs + k[:, None]
    total = tl.full((ROWS, COLUMNS), 0.0, tl.float32)
    for start in range(0, inputs, K):
        is_k = k < inputs - start
        values = tl.load(left + start, is_row[:, None] & is_k[None, :], 0.0)
        weights = tl.load(right + start, is_k[:, None] & is_column[None, :], 0.0)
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
