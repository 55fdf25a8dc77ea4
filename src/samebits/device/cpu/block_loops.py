"""What kernels do with one block of a panel: multiply rows by it in integers, or widen it.

For the integer product, each run of 32 inputs has become a record of `RECORD` words.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from samebits.device.cpu import dots
from samebits.device.cpu.blocks import FLOATS, I32, I64, WORDS, Block, Value, each
from samebits.device.cpu.native import call_intrinsic
from samebits.device.cpu.target import CACHE_LINE, PANEL, REGISTER_LANES, REGISTERS
from samebits.device.cpu.tile import STRIDE
from samebits.device.quantised.formats import NARROW, RUN, Format

# A record has 32 int8 codes and their scale. Then, for each of the one or two groups, the integer
# at which its sum starts, which cancels the weights' bias, and the scaled sum of its codes.
SCALE, START, TOTAL, RECORD = 8, 9, 11, 13

_COLUMNS_AT_ONCE = REGISTER_LANES * (REGISTERS // 16)  # a run of them takes half the registers
# Two rows' chains of dot instructions hide one another's latency. Plain AVX2 is faster with one.
_ROWS_AT_ONCE = 1 if dots.IS_PLAIN_AVX2 else 2
_ZEROS = each(0.0, ir.VectorType(ir.FloatType(), PANEL))
# Prefetching is for reading, into the second-level cache, and far ahead: the words of a large block
# are not read in order, which misleads the processor's own prefetchers.
_HINTS, _BYTES_AHEAD = (I32(0), I32(2), I32(1)), 16384


def _constant(of: Callable[[Format], int]) -> Any:
    def define(_: Any, panels: Any) -> Any:
        return types.int64(panels), lambda *_: I64(of(panels.format))

    return intrinsic(define)


block_weights = _constant(lambda kind: kind.weights)
block_bytes = _constant(lambda kind: kind.size * PANEL)


def _at(builder: Any, pointer: Value, index: Value, offset: int, kind: Any) -> Value:
    return builder.bitcast(
        builder.gep(pointer, [builder.add(index, I64(offset))]), kind.as_pointer()
    )


@intrinsic
def widen_block(_: Any, out: Any, block: Any) -> Any:
    """Write its weights as float32 [weights, PANEL]."""
    kind = block.format

    def emit(context: Any, b: Any, _: Any, values: Any) -> Any:
        for group in range(kind.weights // kind.group):
            for column in range(0, PANEL, REGISTER_LANES):
                widened = Block(b, kind, values[1], column).values(group)
                for k, value in enumerate(widened, group * kind.group):
                    b.store(value, _at(b, values[0], I64(k * PANEL), column, FLOATS), align=4)

    return types.void(out, block), emit


@intrinsic
def multiply_panel(_: Any, sums: Any, records: Any, rows: Any, panel: Any, count: Any) -> Any:
    """sums[rows, PANEL] = records[runs, rows] times the panel's `count` blocks.

    A run of weights is unpacked once, and every row streams past it. So the same code serves any
    number of rows, and a row's roundings cannot depend on that number.
    """
    kind = panel.format
    runs, lines = kind.weights // RUN, range(0, kind.size * PANEL, CACHE_LINE)

    def emit(context: Any, b: Any, _: Any, values: Any) -> Any:
        sums, records, rows, panel, count = values

        def multiply(sums: Value, rows: Value) -> None:
            with cgutils.for_range(b, rows) as row:
                b.store(
                    _ZEROS, _at(b, sums, b.mul(row.index, I64(STRIDE)), 0, _ZEROS.type), align=4
                )
            with cgutils.for_range(b, count) as loop:
                block = b.gep(panel, [b.mul(loop.index, I64(kind.size * PANEL))])
                for run in range(runs):
                    for line in lines[len(lines) * run // runs : len(lines) * (run + 1) // runs]:
                        address = b.gep(block, [I64(_BYTES_AHEAD + line)])
                        call_intrinsic(b, "llvm.prefetch.p0", ir.VoidType(), address, *_HINTS)
                    index = b.add(b.mul(loop.index, I64(runs)), I64(run))
                    own = b.gep(records, [b.mul(b.mul(index, rows), I64(RECORD))])
                    if kind is NARROW and dots.ADDS_SHORTS:
                        _in_tiles(b, rows, (4, 2, 1), partial(_add_narrow, b, block, sums, own))
                        continue
                    for left in range(0, PANEL, _COLUMNS_AT_ONCE):
                        _Run(b, kind, block, run, left).multiply(sums, own, rows)

        # For a single row, the loops over rows fold away.
        with b.if_else(b.icmp_signed("==", rows, I64(1))) as (single, several):
            with single:
                multiply(sums, I64(1))
            with several:
                multiply(sums, rows)

    return types.void(sums, records, types.int64, panel, types.int64), emit


class _Run:
    """32 weights of a few registers' worth of columns."""

    def __init__(self, builder: Any, kind: Format, start: Value, run: int, left: int) -> None:
        self._b, self._group = builder, kind.group
        self._has_bias = dots.bias(kind) != 0
        groups = range(run * RUN // kind.group, (run + 1) * RUN // kind.group)
        self._columns = {}
        for column in range(left, left + _COLUMNS_AT_ONCE, REGISTER_LANES):
            block = Block(builder, kind, start, column)
            self._columns[column] = [
                (dots.Weights(builder, kind, block, g), block.step(g), block.offset(g))
                for g in groups
            ]

    def multiply(self, sums: Value, records: Value, rows: Value) -> None:
        def add(own: list[Value]) -> None:
            results = [result for row in own for result in self._row(sums, records, row)]
            for value, place in results:
                self._b.store(value, place, align=4)

        _in_tiles(self._b, rows, (_ROWS_AT_ONCE, 1), add)

    def _row(self, sums: Value, records: Value, row: Value) -> list[tuple[Value, Value]]:
        """The definition of the integer product: see `Backend.linear`."""
        b, results, field = self._b, [], partial(_field, self._b, records, row)
        for column, groups in self._columns.items():
            place = _at(b, sums, b.mul(row, I64(STRIDE)), column, FLOATS)
            y, words = b.load(place, align=4), self._group // 4
            for half, (weights, step, offset) in enumerate(groups):
                inputs = [field(half * words + word) for word in range(words)]
                total = weights.dot(field(START + half) if self._has_bias else each(0), inputs)
                y = _fma(b, b.fmul(b.sitofp(total, FLOATS), field(SCALE, FLOATS)), step, y)
                if offset is not None:
                    y = _fma(b, field(TOTAL + half, FLOATS), offset, y)
            results.append((y, place))
        return results


def _add_narrow(b: Any, start: Value, sums: Value, records: Value, rows: list[Value]) -> None:
    """A tile's sums over half a run stay in registers, in 16 bits. They may wrap around on their
    way, since they start at what cancels the bias, and end within range."""
    blocks = {column: Block(b, NARROW, start, column) for column in range(0, PANEL, REGISTER_LANES)}
    halves = []
    for half in range(2):
        tile: dict[tuple[Value, int], Value] = {}
        for row in rows:
            first = b.bitcast(_field(b, records, row, START + half), dots.SHORTS)
            tile |= {(row, column): first for column in blocks}
        for word in range(4 * half, 4 * half + 4):
            weights = {
                column: _in_order(b, block.codes(4 * word)) for column, block in blocks.items()
            }
            for row in rows:
                four = _field(b, records, row, word)
                for column in blocks:
                    pairs = dots.pair_sums(b, weights[column], four)
                    tile[row, column] = _in_order(b, b.add(tile[row, column], pairs))
        halves.append({key: dots.word_sums(b, shorts) for key, shorts in tile.items()})
    totals = {
        key: _in_order(b, b.sitofp(b.add(first, halves[1][key]), FLOATS))
        for key, first in halves[0].items()
    }
    steps = {column: block.step(0) for column, block in blocks.items()}
    for row in rows:
        scale = _field(b, records, row, SCALE, FLOATS)
        for column in blocks:
            place = _at(b, sums, b.mul(row, I64(STRIDE)), column, FLOATS)
            y = _fma(b, b.fmul(totals[row, column], scale), steps[column], b.load(place, align=4))
            b.store(y, place, align=4)


def _in_order(b: Any, value: Value) -> Value:
    """LLVM may not move or regroup this. In its own order, multipliers wait on each other."""
    return b.asm(ir.FunctionType(value.type, [value.type]), "", "=v,0", [value], side_effect=True)


def _in_tiles(
    b: Any, rows: Value, heights: Sequence[int], add: Callable[[list[Value]], None]
) -> None:
    done = I64(0)
    for height in dict.fromkeys(heights):
        first, turns = done, b.udiv(b.sub(rows, done), I64(height))
        with cgutils.for_range(b, turns) as turn:
            top = b.add(first, b.mul(turn.index, I64(height)))
            add([b.add(top, I64(row)) for row in range(height)])
        done = b.add(done, b.mul(turns, I64(height)))


def _field(b: Any, records: Value, row: Value, index: int, kind: Any = WORDS) -> Value:
    """One word of a row's record, in every lane."""
    number = b.load(_at(b, records, b.mul(row, I64(RECORD)), index, kind.element))
    single = b.insert_element(ir.Constant(kind, None), number, I32(0))
    return b.shuffle_vector(single, single, each(0))


def _fma(b: Any, *operands: Value) -> Value:
    return call_intrinsic(b, f"llvm.fma.v{REGISTER_LANES}f32", FLOATS, *operands)
