"""Kernels with no sum in them: copies, gathers, scaling, gating and rope.

Inputs may be column views. Rows are counted in 64 bits, so offsets may pass 2^31.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from samebits.backends.cuda.device_io import blocks, empty, launch

_ROWS, _COLUMNS = tl.constexpr(16), tl.constexpr(256)


def copy(
    target: torch.Tensor,
    source: torch.Tensor,
    target_rows: torch.Tensor | None = None,
    source_rows: torch.Tensor | None = None,
) -> torch.Tensor:
    """`target[target_rows] = source[source_rows]`, in the target's type."""
    count, width = (source if source_rows is None else target).shape
    launch(
        _copy, _grid(count, width), target, source, target_rows, source_rows,
        target.stride(0), source.stride(0), count, width,
    )  # fmt: skip
    return target


def dense(x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """`x` with no gaps between its rows, so that its alignment follows from its width alone."""
    if x.dtype == dtype and x.stride(0) == x.shape[1] and x.storage_offset() == 0:
        return x
    return copy(_like(x, dtype), x)


def join(parts: Sequence[torch.Tensor]) -> torch.Tensor:
    widths = [part.shape[1] for part in parts]
    out = empty((len(parts[0]), sum(widths)), torch.float32, parts[0].device)
    for target, part in zip(torch.split(out, widths, dim=1), parts, strict=True):
        copy(target, part)
    return out


def reorder(
    x: torch.Tensor, orders: torch.Tensor, chosen: torch.Tensor | None = None
) -> torch.Tensor:
    """`x[:, orders]`, or with `chosen`, each row's columns in `orders[chosen[row]]`."""
    out = _like(x, x.dtype)
    launch(_reorder, _grid(*x.shape), out, x, orders, chosen, x.stride(0), *x.shape)
    return out


def gate(gates: torch.Tensor, ups: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """`silu(gates) * ups`, as a gated product ends. Both are dense float32."""
    out = _like(gates, dtype)
    launch(_gate, _grid(*out.shape), out, gates, ups, *out.shape)
    return out


def add(x: torch.Tensor, y: torch.Tensor, scale: float) -> torch.Tensor:
    out = _like(x)
    launch(_add, _grid(*x.shape), out, x, y, x.stride(0), y.stride(0), *x.shape, float(scale))
    return out


def scale(x: torch.Tensor, factors: torch.Tensor) -> torch.Tensor:
    out = _like(x)
    launch(_scale, _grid(*x.shape), out, x, factors, x.stride(0), factors.stride(0), *x.shape)
    return out


def rope(x: torch.Tensor, rotation: torch.Tensor) -> torch.Tensor:
    out, (count, width) = _like(x), x.shape
    launch(
        _rope, _grid(count, width // 2), out, x, rotation, x.stride(0), rotation.stride(0),
        count, width, HALF=rotation.shape[1] // 2,
    )  # fmt: skip
    return out


def _like(x: torch.Tensor, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    return empty(tuple(x.shape), dtype, x.device)


def _grid(count: int, width: int) -> tuple[int, int]:
    return blocks(count, _ROWS.value), blocks(width, _COLUMNS.value)


@triton.jit
def _tile(count, width):
    row = tl.program_id(0).to(tl.int64) * _ROWS + tl.arange(0, _ROWS)[:, None]
    column = tl.program_id(1) * _COLUMNS + tl.arange(0, _COLUMNS)[None, :]
    return row, column, (row < count) & (column < width)


@triton.jit(do_not_specialize=["count"])
def _copy(target, source, target_rows, source_rows, target_stride, source_stride, count, width):
    row, column, inside = _tile(count, width)
    target_row, source_row = row, row
    if target_rows is not None:
        target_row = tl.load(target_rows + row, row < count, 0)
    if source_rows is not None:
        source_row = tl.load(source_rows + row, row < count, 0)
    values = tl.load(source + source_row * source_stride + column, inside)
    tl.store(target + target_row * target_stride + column, values.to(tl.float32), inside)


@triton.jit(do_not_specialize=["count"])
def _reorder(out, x, orders, chosen, x_stride, count, width):
    row, column, inside = _tile(count, width)
    if chosen is not None:
        orders += tl.load(chosen + row, row < count, 0) * width
    source = tl.load(orders + column, column < width, 0)
    tl.store(out + row * width + column, tl.load(x + row * x_stride + source, inside), inside)


@triton.jit(do_not_specialize=["count"])
def _gate(out, gates, ups, count, width):
    row, column, inside = _tile(count, width)
    place = row * width + column
    gate = tl.load(gates + place, inside)
    tl.store(out + place, gate * tl.sigmoid(gate) * tl.load(ups + place, inside), inside)


@triton.jit(do_not_specialize=["count"])
def _add(out, x, y, x_stride, y_stride, count, width, factor):
    row, column, inside = _tile(count, width)
    left = tl.load(x + row * x_stride + column, inside).to(tl.float32)
    right = tl.load(y + row * y_stride + column, inside).to(tl.float32)
    tl.store(out + row * width + column, left + right * factor, inside)


@triton.jit(do_not_specialize=["count"])
def _scale(out, x, factors, x_stride, factors_stride, count, width):
    row, column, inside = _tile(count, width)
    values = tl.load(x + row * x_stride + column, inside).to(tl.float32)
    factor = tl.load(factors + row * factors_stride, row < count).to(tl.float32)
    tl.store(out + row * width + column, values * factor, inside)


@triton.jit(do_not_specialize=["count"])
def _rope(out, x, rotation, x_stride, rotation_stride, count, width, HALF: tl.constexpr):
    row, pair, inside = _tile(count, width // 2)
    angle = rotation + row * rotation_stride + pair % HALF
    cosine, sine = tl.load(angle, inside), tl.load(angle + HALF, inside)
    column = pair // HALF * (2 * HALF) + pair % HALF
    first = tl.load(x + row * x_stride + column, inside).to(tl.float32)
    second = tl.load(x + row * x_stride + column + HALF, inside).to(tl.float32)
    tl.store(out + row * width + column, first * cosine - second * sine, inside)
    tl.store(out + row * width + column + HALF, second * cosine + first * sine, inside)
