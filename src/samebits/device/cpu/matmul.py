"""x @ weights.T, with bias, activation and residual applied while the sums are still in cache."""

import functools
from typing import NamedTuple

from samebits.device.cpu.compiler import Kernel, inline
from samebits.device.cpu.functions import PLAIN, Rows, activate, copy_vectors, gated, row_of
from samebits.device.cpu.memory import GROUP
from samebits.device.cpu.native import Floats, Stored, address_of
from samebits.device.cpu.simd import LANES, fma, load, store
from samebits.device.cpu.target import PANEL, TILE_ROWS
from samebits.device.cpu.tile import FEW_ROWS, ROW, STRIDE, multiply, multiply_in_turns

GATED = 8
"""Added to an activation, which then applies to each group's gate columns, times its up columns."""

Tile = tuple[int, int, int, int]
"""One task's outputs: their first row, height, first column and width."""
BARE = (0, PLAIN, 0, 0, 1.0)
"""The words of an `Ending` that leaves the sums as they are."""

BLOCK_ROWS = 96  # with ROW inputs each, they stay in the second-level cache
MAX_GROUPS = 16  # finer slices of columns stage the same inputs more often, and lose 3 to 5%
_MAX_GROUPS_IN_TURNS = 4
_STREAMING_DISTANCE = 4096  # bytes to prefetch ahead, where one tile uses each weight only once

SCRATCH_BYTES = 3 * BLOCK_ROWS * STRIDE * 4  # inputs, sums, and widened weights


class Ending(NamedTuple):
    """What becomes of a product's sums. `bias` and `residual` may be null."""

    bias: Floats
    activation: int
    residual: Rows
    scale: float


class Tiling(NamedTuple):
    """A product's output, whose rows have room for whole groups, and how it is cut into tasks."""

    blocks: int
    slices: int
    out: Rows
    rows: int
    groups: int


@functools.lru_cache(maxsize=1024)
def split(rows: int, groups: int, threads: int, takes_turns: bool) -> tuple[int, int]:
    """How many blocks of rows, and slices of columns, to make. Each pair is one task."""
    blocks = -(-rows // BLOCK_ROWS)
    return blocks, slices_for(blocks, groups, threads, takes_turns and rows <= FEW_ROWS)


def slices_for(blocks: int, groups: int, threads: int, in_turns: bool) -> int:
    most = _MAX_GROUPS_IN_TURNS if in_turns else MAX_GROUPS
    slices = max(-(-groups // most), -(-threads // max(blocks, 1)))
    while blocks * slices % threads and slices < groups and blocks * slices < 8 * threads:
        slices += 1
    return min(slices, groups)


@Kernel
def matmul(
    task: int, scratch: Floats, tiling: Tiling, x: Rows, panels: Stored, inputs: int, ending: Ending
) -> None:
    top, height, left, width = tile = own_tile(task, tiling)
    sums = scratch + BLOCK_ROWS * STRIDE
    _accumulate(
        sums, scratch, Rows(row_of(x, top), x.stride), height, panels + left * inputs, inputs, width
    )
    finish(sums, tile, tiling.out, ending)


@inline
def own_rows(block: int, blocks: int, rows: int) -> tuple[int, int]:
    """The first row of a block, and how many it has."""
    tiles = -(-rows // TILE_ROWS)
    top = tiles * block // blocks * TILE_ROWS
    return top, min(tiles * (block + 1) // blocks * TILE_ROWS, rows) - top


@inline
def own_tile(task: int, tiling: Tiling) -> Tile:
    blocks, slices, _, rows, groups = tiling
    top, height = own_rows(task % blocks, blocks, rows)
    left = groups * (task // blocks) // slices * GROUP
    return top, height, left, groups * (task // blocks + 1) // slices * GROUP - left


@inline
def stage(staged: Floats, x: Floats, x_stride: int, height: int, depth: int) -> None:
    for row in range(height):
        copy_vectors(staged + row * STRIDE, x + row * x_stride, depth)


@inline
def finish(sums: Floats, tile: Tile, out: Rows, ending: Ending) -> None:
    (top, height, left, width), (bias, activation, residual, scale) = tile, ending
    is_gated, function = activation >= GATED, activation & (GATED - 1)
    step = GROUP if is_gated else LANES
    for row in range(height):
        own = sums + row * STRIDE
        if address_of(bias):
            for column in range(0, width, LANES):
                store(own + column, load(own + column) + load(bias + left + column))
        place = left // 2 if is_gated else left
        for column in range(0, width, step):
            if is_gated:
                value = gated(load(own + column), load(own + column + LANES), function)
            else:
                value = activate(load(own + column), function)
            if address_of(residual.start):
                value = fma(value, scale, load(row_of(residual, top + row) + place))
            else:
                value = value * scale
            store(row_of(out, top + row) + place, value)
            place += LANES


@inline
def _accumulate(
    sums: Floats, staged: Floats, x: Rows, height: int, panels: Stored, inputs: int, width: int
) -> None:
    tiles = -(-height // TILE_ROWS)
    line = address_of(panels + PANEL) - address_of(panels)  # bytes of weights for one k
    passes = -(-inputs // ROW)
    for index in range(passes):
        start = inputs * index // passes
        depth = inputs * (index + 1) // passes - start
        stage(staged, x.start + start, x.stride, height, depth)
        if height <= FEW_ROWS:
            first, count = panels + start * PANEL, width // PANEL
            multiply_in_turns(height, sums, staged, first, inputs * PANEL, count, depth, index > 0)
            continue
        for column in range(0, width, PANEL):
            weights = panels + column * inputs + start * PANEL
            is_last = column + PANEL == width
            following = panels + (start + depth) * PANEL if is_last else weights + PANEL * inputs
            # Several tiles fetch the next panel evenly between them. One alone fetches a little
            # ahead of itself, and turns to the next panel only near the end of this one.
            own, done = sums + column, max(depth - _STREAMING_DISTANCE // line, 0) * (tiles == 1)
            if done:
                near = address_of(weights) + _STREAMING_DISTANCE
                multiply(height, own, staged, weights, PANEL, done, index > 0, near, line)
            rest, resume = weights + done * PANEL, index > 0 or done > 0
            far, step = address_of(following), -(-line // tiles)
            multiply(height, own, staged + done, rest, PANEL, depth - done, resume, far, step)
