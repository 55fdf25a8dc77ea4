"""Products with quantised weights, which stay packed: in integers, or widened as they are used."""

from typing import NamedTuple

from samebits.device.cpu import block_loops, dots
from samebits.device.cpu.compiler import Kernel, inline, routine
from samebits.device.cpu.functions import Rows, first_lanes, lane_max, lane_sum, larger, row_of
from samebits.device.cpu.matmul import BLOCK_ROWS, Ending, Tiling, finish, own_rows, own_tile, stage
from samebits.device.cpu.native import Floats, Ints, Stored, address_of, as_shorts, as_words
from samebits.device.cpu.records import RECORD, SCALE, START, TOTAL
from samebits.device.cpu.simd import (
    LANES,
    Vector,
    if_less,
    lane,
    load,
    splat,
    store,
    store_low_bytes,
    swap_lanes,
)
from samebits.device.cpu.target import PANEL, TILE_ROWS
from samebits.device.cpu.tile import ROW, STRIDE, multiply
from samebits.device.quantised.formats import RUN, SMALLEST_PEAK

_ROUNDER = float(3 << 22)  # added to a float32, it leaves the nearest integer in the lowest bits
_WIDENED_AT_ONCE = 256  # inputs of a panel, which then stay in the first-level cache


class Coding(NamedTuple):
    """What the weights' format asks of its inputs' records."""

    group: int
    bias: int
    largest: int
    short_span: int


@Kernel
def quantise_rows(
    task: int, _: Floats, tiling: Tiling, x: Rows, inputs: int, coding: Coding
) -> None:
    """Records lie as [run, row] within each block of rows."""
    blocks, slices, (records, runs), rows, _groups = tiling
    top, height = own_rows(task % blocks, blocks, rows)
    first, end = runs * (task // blocks) // slices, runs * (task // blocks + 1) // slices
    for row in range(height):
        for run in range(first, end):
            source, count = row_of(x, top + row) + run * RUN, inputs - run * RUN
            record = records + (top * runs + run * height + row) * RECORD
            quantise_run(record, source, count, coding)


@inline
def quantise_run(record: Floats, source: Floats, count: int, coding: Coding) -> None:
    """Inputs from `count` on are padding."""
    group, bias, largest, short_span = coding
    low = first_lanes(load(source), count, 0.0) if count > 0 else splat(0.0)
    high = first_lanes(load(source + LANES), count - LANES, 0.0) if count > LANES else splat(0.0)
    peak = splat(lane_max(larger(larger(low, 0.0 - low), larger(high, 0.0 - high))))
    inverse = if_less(peak, SMALLEST_PEAK, 0.0, largest / peak)
    low, high = low * inverse + _ROUNDER, high * inverse + _ROUNDER
    store_low_bytes(record, low)
    store_low_bytes(record + LANES // 4, high)
    low, high = low - _ROUNDER, high - _ROUNDER
    # A NaN or an infinity among the inputs is a NaN in their total, and so in the scale.
    if group == RUN:
        totals = (lane_sum(low + high), lane_sum(splat(0.0)))
    else:
        totals = (lane_sum(low), lane_sum(high))
    scale = lane(peak / largest + splat(totals[0] + totals[1]) * 0.0, 0)
    record[SCALE] = scale
    for half in range(2):
        as_words(record)[START + half] = -bias * int(totals[half])
        record[TOTAL + half] = totals[half] * scale
    if dots.ADDS_SHORTS and short_span and bias:
        _start_shorts(record + START, low + high if short_span == RUN else low, bias)
        _start_shorts(record + START + 1, high, bias)


@inline
def _start_shorts(word: Floats, codes: Vector, bias: int) -> None:
    """Write where a span's two 16-bit sums start."""
    codes = codes + swap_lanes(codes, 8)
    codes = codes + swap_lanes(codes, 4)
    codes = codes + swap_lanes(codes, 1)
    as_shorts(word)[0], as_shorts(word)[1] = (
        -bias * int(lane(codes, 0)),
        -bias * int(lane(codes, 2)),
    )


@Kernel
def integer_matmul(
    task: int, scratch: Floats, tiling: Tiling, x: Rows, panels: Stored, inputs: int, ending: Ending
) -> None:
    """As `matmul`, on the records that `quantise_rows` made. Their stride counts runs."""
    top, height, left, width = tile = own_tile(task, tiling)
    each, size = block_loops.block_weights(panels), block_loops.block_bytes(panels)
    count, records = x.stride * RUN // each, row_of(x, top * RECORD)
    for row in range(height):
        for column in range(0, width, LANES):
            store(scratch + row * STRIDE + column, splat(0.0))
    # One row waits for memory. Zen 3, unlike Zen 4, reads it faster from two panels in short turns.
    takes_turns = dots.IS_PLAIN_AVX2 and height == 1 and each == RUN
    apart, at_once = (width // 2, 1) if takes_turns else (width, count)
    spare = scratch + BLOCK_ROWS * STRIDE
    for first in range(0, apart, PANEL):
        block = 0
        while block < count:
            own, column = records + block * (each // RUN) * RECORD, first
            while column < width:
                start = panels + ((left + column) // PANEL * count + block) * size
                block_loops.multiply_panel(scratch + column, own, height, start, at_once, spare)
                column += apart
            block += at_once
    finish(scratch, tile, tiling.out, ending)


@Kernel
def widening_matmul(
    task: int, scratch: Floats, tiling: Tiling, x: Rows, panels: Stored, inputs: int, ending: Ending
) -> None:
    """The bits that `matmul` gives on the dequantised weights."""
    top, height, left, width = tile = own_tile(task, tiling)
    sums, widened = scratch + BLOCK_ROWS * STRIDE, scratch + 2 * BLOCK_ROWS * STRIDE
    each, size = block_loops.block_weights(panels), block_loops.block_bytes(panels)
    for start in range(0, inputs, ROW):
        stop = min(start + ROW, inputs)
        stage(scratch, row_of(x, top) + start, x.stride, height, stop - start)
        for column in range(0, width, PANEL):
            panel = panels + (left + column) // PANEL * -(-inputs // each) * size
            for k in range(start, stop, _WIDENED_AT_ONCE):
                depth, first = min(_WIDENED_AT_ONCE, stop - k), panel + k // each * size
                for index in range(-(-depth // each)):
                    _widen(widened + index * each * PANEL, first + index * size)
                ahead = address_of(first) + _WIDENED_AT_ONCE // each * size
                step, staged = -(-size // (each * -(-height // TILE_ROWS))), scratch + (k - start)
                multiply(height, sums + column, staged, widened, PANEL, depth, k > 0, ahead, step)
    finish(sums, tile, tiling.out, ending)


@routine
def _widen(out: Floats, block: Stored) -> None:
    block_loops.widen_block(out, block)


@Kernel
def embed_rows(
    row: int, scratch: Floats, out: Rows, panels: Stored, inputs: int, ids: Ints
) -> None:
    each, size = block_loops.block_weights(panels), block_loops.block_bytes(panels)
    count = -(-inputs // each)
    for index in range(count):
        _widen(scratch, panels + (ids[row] // PANEL * count + index) * size)
        for k in range(min(each, inputs - index * each)):
            row_of(out, row)[index * each + k] = scratch[k * PANEL + ids[row] % PANEL]


@Kernel
def reorder_inputs(row: int, _: Floats, out: Rows, x: Rows, order: Ints, count: int) -> None:
    for index in range(count):
        row_of(out, row)[index] = row_of(x, row)[order[index]]
