"""Products with weights.

Each output is one chain over k, ascending, into one float32 sum: natively of tensor-core
instructions, and portably of fused multiply-adds. Nothing is split along k. Only the tile of
outputs grows with the batch: see `tiles`. Quantised weights join that chain as they are unpacked,
or else are multiplied as `integer` says.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import triton
import triton.language as tl

from samebits.device.cuda import rows
from samebits.device.cuda.device_io import blocks, empty, launch
from samebits.device.cuda.functions import activate, add_scaled, chain, gated
from samebits.device.cuda.integer import multiply_row, multiply_rows, quantise
from samebits.device.cuda.packed import dequantise
from samebits.device.cuda.tiles import Product, Tile, Tiles, choose_tile, tiles_for
from samebits.device.cuda.weights import Joined, Matrix
from samebits.device.protocol import Activation
from samebits.device.quantised.formats import Format


@dataclass(frozen=True)
class Arithmetic:
    capability: tuple[int, int]
    cache_dtype: torch.dtype  # float32 means full precision, which rules out integer products
    portable: bool
    only_tiles: Tiles = ()

    @property
    def dtype(self) -> torch.dtype:
        """Of the operands of float products, and of results that only feed products."""
        return torch.float32 if self.portable else self.cache_dtype

    def product(self, stored: Format | str | None) -> Product:
        if not isinstance(stored, Format):
            return "dense"
        return "unpacked" if stored.floats or self.cache_dtype == torch.float32 else "integer"

    def tiles(self, stored: Format | str | None) -> Tiles:
        product = self.product(stored)
        return self.only_tiles or tiles_for(self.capability, self.dtype, product, self.portable)

    def prepare(
        self, x: torch.Tensor, matrix: Matrix, count: int, columns: int
    ) -> tuple[Tile, Sequence[torch.Tensor | None], dict[str, Any]]:
        """The tile for that many rows and columns. Then the `x`, `scales` and `sums` of
        `multiply_tile`, and the constants that follow from the matrix and the tile."""
        scheme, product = matrix.scheme, self.product(matrix.stored)
        tile = choose_tile(self.tiles(matrix.stored), count, columns)
        constants = {"SCHEME": scheme, "INTEGER": product == "integer", "PORTABLE": self.portable}
        operands: Sequence[torch.Tensor | None]
        if scheme and product == "integer":
            is_alone = tile.rows == 1
            operands = (rows.dense(x, x.dtype), None, None) if is_alone else quantise(x, scheme)
        else:
            operands = rows.dense(x, self.dtype), None, None
        return tile, operands, constants | tile.settings


def linear(
    x: torch.Tensor,
    matrix: Matrix | Joined,
    activation: Activation | None,
    residual: torch.Tensor | None,
    scale: float,
    arithmetic: Arithmetic,
    correct: Callable[[torch.Tensor, torch.Tensor], None] | None = None,
) -> torch.Tensor:
    """`correct(y, x)` changes the bare product. It and a joined matrix need the ending apart."""
    function = activation or ("silu" if matrix.gated else None)
    feeds_a_product = function not in (None, "tanh") and residual is None
    dtype = arithmetic.dtype if feeds_a_product else torch.float32
    if residual is not None:
        residual = rows.dense(residual, torch.float32)
    if isinstance(matrix, Matrix) and not correct:
        out = empty((len(x), matrix.outputs), dtype, x.device)
        _multiply(out, x, matrix, arithmetic, function, residual, scale)
        return out

    widths = [len(part.weight) for part in matrix.parts]
    y = empty((len(x), sum(widths)), torch.float32, x.device)
    for own, part in zip(torch.split(y, widths, 1), matrix.parts, strict=True):
        bare = replace(part, gated=False, bias=None if correct else part.bias)
        _multiply(own, x, bare, arithmetic)
    if correct:
        correct(y, x)
        if biases := [own.bias.view(1, -1) for own in matrix.parts if own.bias is not None]:
            bias = rows.join(biases) if len(biases) > 1 else biases[0]
            y = rows.add(y, bias.expand_as(y), 1.0, arithmetic.portable)
    ups = None
    if matrix.gated:
        y, ups = y.chunk(2, 1) if isinstance(matrix, Joined) else y.unflatten(1, (-1, 2)).unbind(2)
    if not function and residual is None and scale == 1:
        return y
    return rows.conclude(y, function, ups, dtype, arithmetic.portable, residual, scale)


def _multiply(
    out: torch.Tensor,
    x: torch.Tensor,
    matrix: Matrix,
    arithmetic: Arithmetic,
    function: str | None = None,
    residual: torch.Tensor | None = None,
    scale: float = 1.0,
) -> None:
    (count, inputs), columns = x.shape, len(matrix.weight)
    if matrix.input_order is not None:
        x = rows.spread(x, x.dtype, orders=matrix.input_order)
    tile, operands, constants = arithmetic.prepare(x, matrix, count, columns)
    launch(
        _linear, (blocks(count, tile.rows), blocks(columns, tile.columns)),
        out, *operands, matrix.weight, matrix.levels, matrix.bias, residual,
        float(scale), count, out.stride(0), matrix.outputs, inputs,
        GATED=matrix.gated, FUNCTION=function, **constants,
    )  # fmt: skip


@triton.jit(do_not_specialize=["count"])
def _linear(
    out, x, scales, sums, weight, levels, bias, residual, scale, count, out_stride, outputs, inputs,
    SCHEME: tl.constexpr, INTEGER: tl.constexpr, PORTABLE: tl.constexpr, GATED: tl.constexpr,
    FUNCTION: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, K: tl.constexpr,
    STAGES: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    total = multiply_tile(
        x, scales, sums, weight, levels, row, row < count, outputs * (1 + GATED), inputs,
        SCHEME, INTEGER, PORTABLE, COLUMNS, K, STAGES,
    )  # fmt: skip
    finish_tile(
        out, total, bias, residual, scale, row, row < count, out_stride, outputs,
        GATED, FUNCTION, PORTABLE,
    )  # fmt: skip


@triton.jit
def multiply_tile(
    x, scales, sums, weight, levels, row, is_row, columns, inputs,
    SCHEME: tl.constexpr, INTEGER: tl.constexpr, PORTABLE: tl.constexpr,
    COLUMNS: tl.constexpr, K: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """The rows `row` of `x`, times the columns that grid axis 1 selects."""
    column = tl.program_id(1).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)
    is_column, firsts = column < columns, weight + column
    if scales is not None:
        total = multiply_rows(
            x, scales, sums, row, is_row, firsts, is_column, columns, levels, inputs, SCHEME, STAGES
        )
    elif INTEGER:
        total = multiply_row(
            x + row * inputs, firsts, is_column, columns, levels, inputs, SCHEME, K, STAGES
        )
    else:
        total, k = tl.full((row.shape[0], COLUMNS), 0.0, tl.float32), tl.arange(0, K)
        left = x + row[:, None] * inputs + k[None, :]
        right = weight + column[None, :] * inputs + k[:, None]
        for start in range(0, inputs, K):
            is_k = k < inputs - start
            values = tl.load(left + start, is_row[:, None] & is_k[None, :], 0.0)
            if weight.dtype.element_ty == tl.int32:
                weights = dequantise(firsts, is_column, columns, levels, start, inputs, SCHEME, K)
            else:
                weights = tl.load(right + start, is_k[:, None] & is_column[None, :], 0.0)
            if PORTABLE:
                total = chain(values, weights.to(tl.float32), total)
            else:
                total = tl.dot(values, weights.to(values.dtype), total, input_precision="ieee")
    return total


@triton.jit
def finish_tile(
    out, total, bias, residual, scale, row, is_row, out_stride, outputs,
    GATED: tl.constexpr, FUNCTION: tl.constexpr, PORTABLE: tl.constexpr,
):  # fmt: skip
    COLUMNS: tl.constexpr = total.shape[1]
    column = tl.program_id(1).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)
    if bias is not None:
        total += tl.load(bias + column, column < outputs * (1 + GATED), 0.0)[None, :]
    if GATED:
        gate, up = tl.split(tl.reshape(total, (total.shape[0], COLUMNS // 2, 2)))
        total = gated(gate, up, FUNCTION, PORTABLE)
        column = tl.program_id(1).to(tl.int64) * (COLUMNS // 2) + tl.arange(0, COLUMNS // 2)
    else:
        total = activate(total, FUNCTION, PORTABLE)

    place = row[:, None] * out_stride + column[None, :]
    inside = is_row[:, None] & (column < outputs)[None, :]
    if residual is None:
        total *= scale
    else:
        total = add_scaled(tl.load(residual + place, inside), total, scale, PORTABLE)
    tl.store(out + place, total, inside)
