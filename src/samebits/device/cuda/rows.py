"""Kernels with no long sum in them: copies, gathers, scaling, gating, mixing and rope.

Inputs may be column views. Rows are counted in 64 bits, so offsets may pass 2^31.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from samebits.device.cuda.device_io import blocks, empty, launch
from samebits.device.cuda.functions import activate, add_scaled, clamp, gated
from samebits.device.quantised.formats import RUN

_ROWS, _COLUMNS, _RUN = tl.constexpr(16), tl.constexpr(256), tl.constexpr(RUN)


def copy(
    target: torch.Tensor,
    source: torch.Tensor,
    target_rows: torch.Tensor | None = None,
    source_rows: torch.Tensor | None = None,
) -> torch.Tensor:
    """`target[target_rows] = source[source_rows]`, in the target's type. See `NO_ROW`."""
    count, width = (source if source_rows is None else target).shape
    launch(
        _copy, grid(count, width), target, source, target_rows, source_rows,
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


def spread(
    x: torch.Tensor,
    dtype: torch.dtype,
    repeat: int = 1,
    factors: torch.Tensor | None = None,
    orders: torch.Tensor | None = None,
    chosen: torch.Tensor | None = None,
) -> torch.Tensor:
    """Row i is row `i // repeat` of `x` times `factors[i]`, with its columns in `orders`, or
    in `orders[chosen[i]]`."""
    out = empty((len(x) * repeat, x.shape[1]), dtype, x.device)
    launch(
        _spread, grid(*out.shape), out, x, factors, orders, chosen, x.stride(0), *out.shape, repeat
    )
    return out


def conclude(
    values: torch.Tensor,
    function: str | None,
    factors: torch.Tensor | None,
    dtype: torch.dtype,
    portable: bool,
    residual: torch.Tensor | None = None,
    scale: float = 1.0,
) -> torch.Tensor:
    """`residual + scale * (function(values) * factors)`, with the bits that a product ends with.
    `values` and `factors` may have any strides, and `residual` is dense."""
    out, other = _like(values, dtype), values if factors is None else factors
    launch(
        _conclude, grid(*out.shape), out, values, factors, residual,
        *values.stride(), *other.stride(), *out.shape, float(scale),
        FUNCTION=function, PORTABLE=portable,
    )  # fmt: skip
    return out


def add(x: torch.Tensor, y: torch.Tensor, scale: float, portable: bool) -> torch.Tensor:
    return conclude(y, None, None, torch.float32, portable, dense(x, torch.float32), scale)


def scale_and_clamp(x: torch.Tensor, factor: float, low: float, high: float) -> torch.Tensor:
    out, numbers = _like(x), map(float, (factor, low, high))
    launch(_scale_and_clamp, grid(*x.shape), out, x, x.stride(0), *x.shape, *numbers)
    return out


def mix_runs(x: torch.Tensor) -> torch.Tensor:
    out = _like(x, torch.float32)
    launch(_mix_runs, grid(*x.shape), out, x, x.stride(0), *x.shape)
    return out


def rope(x: torch.Tensor, rotation: torch.Tensor) -> torch.Tensor:
    out, (count, width) = _like(x), x.shape
    launch(
        _rope, grid(count, width // 2), out, x, rotation, x.stride(0), rotation.stride(0),
        count, width, HALF=rotation.shape[1] // 2,
    )  # fmt: skip
    return out


def _like(x: torch.Tensor, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    return empty(tuple(x.shape), dtype, x.device)


def grid(count: int, width: int) -> tuple[int, int]:
    return blocks(count, _ROWS.value), blocks(width, _COLUMNS.value)


@triton.jit
def own_tile(count, width):
    row = tl.program_id(0).to(tl.int64) * _ROWS + tl.arange(0, _ROWS)[:, None]
    column = tl.program_id(1) * _COLUMNS + tl.arange(0, _COLUMNS)[None, :]
    return row, column, (row < count) & (column < width)


@triton.jit(do_not_specialize=["count"])
def _copy(target, source, target_rows, source_rows, target_stride, source_stride, count, width):
    row, column, inside = own_tile(count, width)
    target_row, source_row = row, row
    if target_rows is not None:
        target_row = tl.load(target_rows + row, row < count, 0)
    if source_rows is not None:
        source_row = tl.load(source_rows + row, row < count, 0)
    inside &= target_row >= 0
    values = tl.load(source + source_row * source_stride + column, inside & (source_row >= 0), 0.0)
    tl.store(target + target_row * target_stride + column, values.to(tl.float32), inside)


@triton.jit(do_not_specialize=["count", "repeat"])
def _spread(out, x, factors, orders, chosen, x_stride, count, width, repeat):
    row, column, inside = own_tile(count, width)
    source = column
    if orders is not None:
        if chosen is not None:
            orders += tl.load(chosen + row, row < count, 0) * width
        source = tl.load(orders + column, column < width, 0)
    values = tl.load(x + row // repeat * x_stride + source, inside).to(tl.float32)
    if factors is not None:
        values *= tl.load(factors + row, row < count)
    tl.store(out + row * width + column, values, inside)


@triton.jit(do_not_specialize=["count"])
def _conclude(
    out, values, factors, residual, values_stride, values_step, factors_stride, factors_step,
    count, width, scale, FUNCTION: tl.constexpr, PORTABLE: tl.constexpr,
):  # fmt: skip
    row, column, inside = own_tile(count, width)
    total = tl.load(values + row * values_stride + column * values_step, inside).to(tl.float32)
    if factors is None:
        total = activate(total, FUNCTION, PORTABLE)
    else:
        factors += row * factors_stride + column * factors_step
        total = gated(total, tl.load(factors, inside).to(tl.float32), FUNCTION, PORTABLE)
    place = row * width + column
    if residual is None:
        total *= scale
    else:
        total = add_scaled(tl.load(residual + place, inside), total, scale, PORTABLE)
    tl.store(out + place, total, inside)


@triton.jit(do_not_specialize=["count"])
def _scale_and_clamp(out, x, x_stride, count, width, factor, low, high):
    row, column, inside = own_tile(count, width)
    values = tl.load(x + row * x_stride + column, inside).to(tl.float32) * factor
    tl.store(out + row * width + column, clamp(values, low, high), inside)


@triton.jit(do_not_specialize=["count"])
def _rope(out, x, rotation, x_stride, rotation_stride, count, width, HALF: tl.constexpr):
    row, pair, inside = own_tile(count, width // 2)
    angle = rotation + row * rotation_stride + pair % HALF
    cosine, sine = tl.load(angle, inside), tl.load(angle + HALF, inside)
    column = pair // HALF * (2 * HALF) + pair % HALF
    first = tl.load(x + row * x_stride + column, inside).to(tl.float32)
    second = tl.load(x + row * x_stride + column + HALF, inside).to(tl.float32)
    tl.store(out + row * width + column, first * cosine - second * sine, inside)
    tl.store(out + row * width + column + HALF, second * cosine + first * sine, inside)


@triton.jit(do_not_specialize=["count"])
def _mix_runs(out, x, x_stride, count, width):
    row, column, inside = own_tile(count, width)
    given = tl.load(x + row * x_stride + column, inside, 0.0).to(tl.float32)
    mixed = given
    for level in tl.static_range(5):
        mixed = _mix_pairs(mixed, 1 << level)
    tl.store(
        out + row * width + column, tl.where(column < width // _RUN * _RUN, mixed, given), inside
    )


@triton.jit
def _mix_pairs(x, DISTANCE: tl.constexpr):
    pairs = tl.reshape(x, (_ROWS * _COLUMNS // (2 * DISTANCE), 2, DISTANCE))
    a, b = tl.split(tl.permute(pairs, (0, 2, 1)))
    return tl.reshape(tl.permute(tl.join(a + b, a - b), (0, 2, 1)), (_ROWS, _COLUMNS))
