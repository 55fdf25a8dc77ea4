"""The integer product on x86 without VNNI, for formats whose sums fit in 16 bits.

A tile of rows shares each load of weights, and a panel's columns each load of inputs.
"""

import itertools
from collections.abc import Iterator
from functools import partial
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from samebits.device.cpu import dots
from samebits.device.cpu.blocks import FLOATS, I64, WORDS, Block, Value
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
from samebits.device.cpu.target import PANEL, REGISTER_LANES
from samebits.device.cpu.tile import STRIDE
from samebits.device.quantised.formats import RUN, Format

_COLUMNS = range(0, PANEL, REGISTER_LANES)
_HEIGHTS = (4, 3, 2, 1)  # of tiles; 5 and 6 are no faster


def add_by_tiles(
    b: Any, kind: Format, start: Value, sums: Value, records: Value, rows: Value, spare: Value
) -> None:
    """Only the unpacking differs by run, so that the code stays in the processor's cache."""
    blocks = [Block(b, kind, start, column).with_factors() for column in _COLUMNS]
    unpacked = _Unpacked(b, kind, spare)
    with cgutils.for_range(b, I64(kind.weights // RUN)) as loop:
        for run in _cases(b, loop.index, kind.weights // RUN):
            prefetch_share(b, kind, start, run)
            unpacked.write(blocks, run)
        own = b.gep(records, [b.mul(b.mul(loop.index, rows), I64(RECORD))])
        in_tiles(b, rows, _HEIGHTS, partial(_add_tile, b, kind, unpacked, sums, own))


def _cases(b: Any, index: Value, count: int) -> Iterator[int]:
    """The code that is emitted for each number runs only if `index` is that number."""
    end = b.append_basic_block()
    switch = b.switch(index, end)
    for case in range(count):
        switch.add_case(I64(case), own := b.append_basic_block())
        b.position_at_end(own)
        yield case
        b.branch(end)
    b.position_at_end(end)


class _Unpacked:
    """A run of a panel in memory. Each reading gives a value for each register of columns."""

    def __init__(self, builder: Any, kind: Format, memory: Value) -> None:
        self._b, self._kind, self._memory = builder, kind, memory

    def write(self, blocks: list[Block], run: int) -> None:
        def store(line: int, values: list[Value]) -> None:
            for place, value in zip(self._places(line, values[0].type), values, strict=True):
                self._b.store(value, place, align=4)

        for word in range(RUN // 4):
            first = run * RUN + 4 * word
            store(word, [dots.biased_levels(self._b, self._kind, each, first) for each in blocks])
        for half in range(groups := RUN // self._kind.group):
            store(8 + half, [block.step(run * groups + half) for block in blocks])
            if self._kind.m is not None:
                store(10 + half, [block.offset(run * groups + half) for block in blocks])

    def codes(self, word: int) -> list[Value]:
        return self._load(word, WORDS)

    def steps(self, half: int) -> list[Value]:
        return self._load(8 + half, FLOATS)

    def offsets(self, half: int) -> list[Value]:
        return self._load(10 + half, FLOATS)

    def _load(self, line: int, kind: Any) -> list[Value]:
        return [self._b.load(place, align=4) for place in self._places(line, kind)]

    def _places(self, line: int, kind: Any) -> list[Value]:
        return [at(self._b, self._memory, I64(line * PANEL), left, kind) for left in _COLUMNS]


def _add_tile(
    b: Any,
    kind: Format,
    run: _Unpacked,
    sums: Value,
    records: Value,
    rows: list[Value],
) -> None:
    """The sums that `Backend.linear` defines. Over a span they stay in registers, in 16 bits. They
    may wrap around on their way, since they start at what cancels the bias, and end in range."""
    span, words = dots.short_span(kind) // 4, kind.group // 4
    cells = list(itertools.product(rows, range(len(_COLUMNS))))
    for half in range(RUN // kind.group):
        totals: dict[tuple[Value, int], Value] = {}
        for first in range(half * words, (half + 1) * words, span):
            tile: dict[tuple[Value, int], Value] = {}
            for row in rows if dots.bias(kind) else ():
                start = b.bitcast(field(b, records, row, START + first // span), dots.SHORTS)
                tile |= {cell: start for cell in cells if cell[0] is row}
            for word in range(first, first + span):
                weights = [_in_order(b, each) for each in run.codes(word)]
                for row in rows:
                    four = field(b, records, row, word)
                    for column, own in enumerate(weights):
                        _accumulate(b, tile, (row, column), dots.pair_sums(b, own, four))
            for cell in cells:
                _accumulate(b, totals, cell, dots.word_sums(b, tile[cell]))
        steps, offsets = run.steps(half), None if kind.m is None else run.offsets(half)
        for row in rows:
            scale = field(b, records, row, SCALE, FLOATS)
            total = offsets and field(b, records, row, TOTAL + half, FLOATS)
            for column, left in enumerate(_COLUMNS):
                place = at(b, sums, b.mul(row, I64(STRIDE)), left, FLOATS)
                scaled = b.fmul(b.sitofp(totals[row, column], FLOATS), scale)
                y = fused(b, scaled, steps[column], b.load(place, align=4))
                b.store(fused(b, total, offsets[column], y) if offsets else y, place, align=4)


def _accumulate(b: Any, sums: dict[Any, Value], key: Any, value: Value) -> None:
    sums[key] = _in_order(b, b.add(sums[key], value) if key in sums else value)


def _in_order(b: Any, value: Value) -> Value:
    """LLVM may not move or regroup this. In its own order, multipliers wait on each other."""
    return b.asm(ir.FunctionType(value.type, [value.type]), "", "=v,0", [value], side_effect=True)
