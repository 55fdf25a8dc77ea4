"""What kernels do with one block of a panel: multiply rows by it in integers, or widen it."""

from collections.abc import Callable
from functools import partial
from typing import Any

from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from samebits.device.cpu import dots
from samebits.device.cpu.blocks import FLOATS, I64, Block, Value, each
from samebits.device.cpu.records import (
    RECORD,
    SCALE,
    START,
    TOTAL,
    at,
    field,
    fused,
    in_tiles,
    prefetch_share,
)
from samebits.device.cpu.short_tiles import add_by_tiles
from samebits.device.cpu.target import PANEL, REGISTER_LANES, REGISTERS
from samebits.device.cpu.tile import STRIDE
from samebits.device.quantised.formats import RUN, Format

_COLUMNS_AT_ONCE = REGISTER_LANES * (REGISTERS // 16)  # a run of them takes half the registers
# Two rows' chains of dot instructions hide one another's latency. Plain AVX2 is faster with one.
_ROWS_AT_ONCE = 1 if dots.IS_PLAIN_AVX2 else 2


def _constant(of: Callable[[Format], int]) -> Any:
    def define(_: Any, panels: Any) -> Any:
        return types.int64(panels), lambda *_: I64(of(panels.format))

    return intrinsic(define)


block_weights = _constant(lambda kind: kind.weights)
block_bytes = _constant(lambda kind: kind.size * PANEL)


@intrinsic
def widen_block(_: Any, out: Any, block: Any) -> Any:
    """Write its weights as float32 [weights, PANEL]."""
    kind = block.format

    def emit(context: Any, b: Any, _: Any, values: Any) -> Any:
        for group in range(kind.weights // kind.group):
            for column in range(0, PANEL, REGISTER_LANES):
                widened = Block(b, kind, values[1], column).values(group)
                for k, value in enumerate(widened, group * kind.group):
                    b.store(value, at(b, values[0], I64(k * PANEL), column, FLOATS), align=4)

    return types.void(out, block), emit


@intrinsic
def multiply_panel(
    _: Any, sums: Any, records: Any, rows: Any, panel: Any, count: Any, spare: Any
) -> Any:
    """sums[rows, PANEL] += records[runs, rows] times `count` blocks, from `panel` on.

    A run of weights is unpacked once, into registers or `spare`, and every row streams past it. So
    the same code serves any number of rows, and a row's roundings cannot depend on that number.
    """
    kind = panel.format
    runs, add_block = kind.weights // RUN, add_by_tiles if dots.short_span(kind) else _add_by_rows

    def emit(context: Any, b: Any, _: Any, values: Any) -> Any:
        sums, records, rows, panel, count, spare = values

        def multiply(rows: Value) -> None:
            with cgutils.for_range(b, count) as loop:
                start = b.gep(panel, [b.mul(loop.index, I64(kind.size * PANEL))])
                own = b.gep(records, [b.mul(b.mul(loop.index, rows), I64(runs * RECORD))])
                add_block(b, kind, start, sums, own, rows, spare)

        if dots.IS_PLAIN_AVX2 or dots.short_span(kind):  # code of its own is no faster there
            return multiply(rows)
        # For a single row, the loops over rows fold away.
        with b.if_else(b.icmp_signed("==", rows, I64(1))) as (single, several):
            with single:
                multiply(I64(1))
            with several:
                multiply(rows)

    return types.void(sums, records, types.int64, panel, types.int64, spare), emit


def _add_by_rows(
    b: Any, kind: Format, start: Value, sums: Value, records: Value, rows: Value, _: Value
) -> None:
    for run in range(kind.weights // RUN):
        own = b.gep(records, [b.mul(rows, I64(run * RECORD))])
        prefetch_share(b, kind, start, run)
        for left in range(0, PANEL, _COLUMNS_AT_ONCE):
            _Run(b, kind, start, run, left).multiply(sums, own, rows)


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

        in_tiles(self._b, rows, (_ROWS_AT_ONCE, 1), add)

    def _row(self, sums: Value, records: Value, row: Value) -> list[tuple[Value, Value]]:
        """The definition of the integer product: see `Backend.linear`."""
        b, results, own = self._b, [], partial(field, self._b, records, row)
        for column, groups in self._columns.items():
            place = at(b, sums, b.mul(row, I64(STRIDE)), column, FLOATS)
            y, words = b.load(place, align=4), self._group // 4
            for half, (weights, step, offset) in enumerate(groups):
                inputs = [own(half * words + word) for word in range(words)]
                total = weights.dot(own(START + half) if self._has_bias else each(0), inputs)
                y = fused(b, b.fmul(b.sitofp(total, FLOATS), own(SCALE, FLOATS)), step, y)
                if offset is not None:
                    y = fused(b, own(TOTAL + half, FLOATS), offset, y)
            results.append((y, place))
        return results
