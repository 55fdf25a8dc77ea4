"""Kernels in which each row stands alone: norms, rope, sums and copies."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from samebits.device.cpu.compiler import Kernel, inline
from samebits.device.cpu.functions import (
    Rows,
    activate,
    clamp,
    copy_vectors,
    first_lanes,
    gated,
    lane_sum,
    row_of,
    store_first,
)
from samebits.device.cpu.launcher import Launcher
from samebits.device.cpu.memory import Memory, Tensor
from samebits.device.cpu.native import Floats, Ints, address_of
from samebits.device.cpu.simd import LANES, Vector, fma, keep_lanes, load, splat, store, swap_lanes
from samebits.device.quantised.formats import RUN

_LEAST_VALUES, _MOST_VALUES = 1 << 11, 1 << 14  # of a task: enough to outweigh taking it


class RowWork(NamedTuple):
    rows: int
    per_task: int
    out: Rows
    x: Rows
    width: int


def values_per_task(values: int, threads: int) -> int:
    return min(max(values // threads, _LEAST_VALUES), _MOST_VALUES)


def launch(
    launcher: Launcher, kernel: Kernel, out: Tensor, rows: int, x: Tensor, *arguments: float
) -> Tensor:
    per_task = -(-values_per_task(rows * x.width, launcher.threads) // x.width)
    work = (rows, per_task, *out.words, *x.words, x.width)
    launcher.launch(kernel.plain, -(-rows // per_task), *work, *arguments)
    return out


def join_columns(launcher: Launcher, memory: Memory, parts: Sequence[Tensor]) -> Tensor:
    out, left = memory.empty(parts[0].rows, sum(part.width for part in parts)), 0
    for part in parts:
        launch(launcher, copy_rows, out.columns(left, left + part.width), part.rows, part, 0, 0)
        left += part.width
    return out


@inline
def own_rows(task: int, rows: int, per_task: int) -> range:
    return range(task * per_task, min((task + 1) * per_task, rows))


@inline
def _inverse_deviation(x: Floats, count: int, centre: float, eps: float) -> float:
    squares = splat(0.0)
    for start in range(0, count, LANES):
        offsets = first_lanes(load(x + start) - centre, count - start, 0.0)
        squares = fma(offsets, offsets, squares)
    inverse: float = 1.0 / np.sqrt(lane_sum(squares) / count + eps)  # IEEE rounds roots exactly
    return inverse


@Kernel
def rms_norm(task: int, _: Floats, work: RowWork, weight: Floats, span: int, eps: float) -> None:
    for row in own_rows(task, work.rows, work.per_task):
        for left in range(0, work.width, span):
            source, result = row_of(work.x, row) + left, row_of(work.out, row) + left
            inverse = _inverse_deviation(source, span, 0.0, eps)
            for at in range(0, span, LANES):
                store_first(result + at, load(source + at) * inverse * load(weight + at), span - at)


@Kernel
def layer_norm(
    task: int, _: Floats, work: RowWork, weight: Floats, bias: Floats, eps: float
) -> None:
    for row in own_rows(task, work.rows, work.per_task):
        source, total = row_of(work.x, row), splat(0.0)
        for at in range(0, work.width, LANES):
            total = total + first_lanes(load(source + at), work.width - at, 0.0)
        mean = lane_sum(total) / work.width
        inverse = _inverse_deviation(source, work.width, mean, eps)
        for at in range(0, work.width, LANES):
            normal = (load(source + at) - mean) * inverse
            store(row_of(work.out, row) + at, fma(normal, load(weight + at), load(bias + at)))


@Kernel
def rope(task: int, _: Floats, work: RowWork, rotation: Rows, half: int) -> None:
    for row in own_rows(task, work.rows, work.per_task):
        own = row_of(rotation, row)
        for left in range(0, work.width, 2 * half):
            source, result = row_of(work.x, row) + left, row_of(work.out, row) + left
            for at in range(0, half, LANES):
                cosine, sine = load(own + at), load(own + half + at)
                a, b = load(source + at), load(source + half + at)
                store_first(result + at, a * cosine - b * sine, half - at)
                store_first(result + half + at, b * cosine + a * sine, half - at)


@inline
def _signs(positive_lanes: int) -> Vector:
    return keep_lanes(positive_lanes, splat(1.0), -1.0)


@inline
def _mix_lanes(x: Vector) -> Vector:
    x = fma(x, _signs(0x5555), swap_lanes(x, 1))
    x = fma(x, _signs(0x3333), swap_lanes(x, 2))
    x = fma(x, _signs(0x0F0F), swap_lanes(x, 4))
    return fma(x, _signs(0x00FF), swap_lanes(x, 8))


@Kernel
def mix_runs(task: int, _: Floats, work: RowWork) -> None:
    whole = work.width // RUN * RUN
    for row in own_rows(task, work.rows, work.per_task):
        source, result = row_of(work.x, row), row_of(work.out, row)
        for at in range(0, whole, RUN):
            low, high = _mix_lanes(load(source + at)), _mix_lanes(load(source + at + LANES))
            store(result + at, low + high)
            store(result + at + LANES, low - high)
        copy_vectors(result + whole, source + whole, work.width - whole)


@Kernel
def add(task: int, _: Floats, work: RowWork, y: Rows, scale: float) -> None:
    for row in own_rows(task, work.rows, work.per_task):
        for at in range(0, work.width, LANES):
            total = fma(load(row_of(y, row) + at), scale, load(row_of(work.x, row) + at))
            store(row_of(work.out, row) + at, total)


@Kernel
def gate(task: int, _: Floats, work: RowWork, gates: Rows, function: int) -> None:
    for row in own_rows(task, work.rows, work.per_task):
        for at in range(0, work.width, LANES):
            value = gated(load(row_of(gates, row) + at), load(row_of(work.x, row) + at), function)
            store(row_of(work.out, row) + at, value)


@Kernel
def scale_and_clamp(
    task: int, _: Floats, work: RowWork, factor: float, low: float, high: float
) -> None:
    for row in own_rows(task, work.rows, work.per_task):
        for at in range(0, work.width, LANES):
            value = clamp(load(row_of(work.x, row) + at) * factor, low, high)
            store(row_of(work.out, row) + at, value)


@Kernel
def scale_rows(task: int, _: Floats, work: RowWork, factors: Rows, function: int) -> None:
    for row in own_rows(task, work.rows, work.per_task):
        factor = activate(splat(row_of(factors, row)[0]), function)
        for at in range(0, work.width, LANES):
            store(row_of(work.out, row) + at, load(row_of(work.x, row) + at) * factor)


@Kernel
def copy_rows(task: int, _: Floats, work: RowWork, targets: Ints, sources: Ints) -> None:
    """out[targets[i]] = x[sources[i]], where a null list stands for i itself."""
    for row in own_rows(task, work.rows, work.per_task):
        result = row_of(work.out, targets[row] if address_of(targets) else row)
        source = row_of(work.x, sources[row] if address_of(sources) else row)
        for at in range(0, work.width, LANES):
            store_first(result + at, load(source + at), work.width - at)
