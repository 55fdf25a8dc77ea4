"""LLVM that the integer products share. Each run of 32 inputs has become a record."""

from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from samebits.device.cpu.blocks import FLOATS, I32, I64, WORDS, Value, each
from samebits.device.cpu.native import call_intrinsic
from samebits.device.cpu.target import CACHE_LINE, PANEL, REGISTER_LANES
from samebits.device.quantised.formats import RUN, Format

# A record has 32 int8 codes and their scale. Then, for each of the one or two groups, the integer
# at which its sum starts, which cancels the weights' bias, and the scaled sum of its codes.
SCALE, START, TOTAL, RECORD = 8, 9, 11, 13

# Prefetching is for reading, into the second-level cache, and far ahead: the words of a large block
# are not read in order, which misleads the processor's own prefetchers.
_HINTS, _BYTES_AHEAD = (I32(0), I32(2), I32(1)), 16384


def at(builder: Any, pointer: Value, index: Value, offset: int, kind: Any) -> Value:
    return builder.bitcast(
        builder.gep(pointer, [builder.add(index, I64(offset))]), kind.as_pointer()
    )


def field(b: Any, records: Value, row: Value, index: int, kind: Any = WORDS) -> Value:
    """One word of a row's record, in every lane."""
    number = b.load(at(b, records, b.mul(row, I64(RECORD)), index, kind.element))
    single = b.insert_element(ir.Constant(kind, None), number, I32(0))
    return b.shuffle_vector(single, single, each(0))


def fused(b: Any, *operands: Value) -> Value:
    return call_intrinsic(b, f"llvm.fma.v{REGISTER_LANES}f32", FLOATS, *operands)


def in_tiles(
    b: Any, rows: Value, heights: Sequence[int], add: Callable[[list[Value]], None]
) -> None:
    done = I64(0)
    for height in dict.fromkeys(heights):
        first, turns = done, b.udiv(b.sub(rows, done), I64(height))
        with cgutils.for_range(b, turns) as turn:
            top = b.add(first, b.mul(turn.index, I64(height)))
            add([b.add(top, I64(row)) for row in range(height)])
        done = b.add(done, b.mul(turns, I64(height)))


def prefetch_share(b: Any, kind: Format, start: Value, run: int) -> None:
    """This run's share of a block that lies ahead."""
    runs, lines = kind.weights // RUN, range(0, kind.size * PANEL, CACHE_LINE)
    for line in lines[len(lines) * run // runs : len(lines) * (run + 1) // runs]:
        address = b.gep(start, [I64(_BYTES_AHEAD + line)])
        call_intrinsic(b, "llvm.prefetch.p0", ir.VoidType(), address, *_HINTS)
