"""LLVM that reads quantised blocks, by their format's description.

A panel's blocks are stored as the file has them, but transposed: each four-byte word of a block
lies beside the same word of the panel's other columns. A vector of words therefore holds one field
of many columns, and a word of codes holds four consecutive weights, as dot instructions take them.
"""

import functools
from collections.abc import Sequence
from typing import Any, Self

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import models, register_model

from samebits.device.cpu.native import call_intrinsic
from samebits.device.cpu.target import IS_X86, PANEL, REGISTER_LANES
from samebits.device.quantised.formats import Bits, Field, Format, Grid

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
BYTES = ir.VectorType(I8, 4 * REGISTER_LANES)
WORDS = ir.VectorType(I32, REGISTER_LANES)
FLOATS = ir.VectorType(ir.FloatType(), REGISTER_LANES)
EACH_BYTE = 0x01010101

Value = Any
"""An LLVM value. Unless a comment says otherwise, one register with a lane for each column."""


class BlockPointer(types.CPointer):  # type: ignore[misc]
    """To bytes. Its type carries the format, so a kernel is compiled for one format at a time."""

    def __init__(self, kind: Format) -> None:
        self.format = kind
        super().__init__(types.uint8)
        self.name = f"{kind.name}*"

    @property
    def key(self) -> str:
        return self.format.name


register_model(BlockPointer)(models.PointerModel)


@functools.cache
def units(kind: Format) -> list[range]:
    """The bytes of a block that move together: words, and `d` alone if it would be left over."""
    found: list[range] = []
    while (start := found[-1].stop if found else 0) < kind.size:
        found.append(
            range(start, start + (kind.size % 4 if start == kind.d and kind.size % 4 else 4))
        )
    return found


def each(number: float, kind: Any = WORDS) -> Value:
    return ir.Constant(kind, [number] * kind.count)


class Block:
    """One block of as many adjacent columns as a register has lanes, from `column` on."""

    def __init__(self, builder: Any, kind: Format, start: Value, column: int) -> None:
        self._b, self._kind, self._start, self._column = builder, kind, start, column
        self._factors: dict[int, Value] = {}

    def with_factors(self) -> Self:
        """Read d and m here, once for all its groups."""
        self._factors = {
            at: self._float(at) for at in (self._kind.d, self._kind.m) if at is not None
        }
        return self

    def codes(self, first: int) -> Value:
        """Four consecutive codes, in the bytes of each lane."""
        if self._kind.grid:
            return self._grid_codes(self._kind.grid, first)
        b, pieces, place = self._b, [], 0
        for bits, following in zip(self._kind.code(first), self._kind.code(first + 1), strict=True):
            if following.byte == bits.byte:  # a product spreads four adjacent bits over the bytes
                spread = b.mul(self._piece(bits._replace(width=4), 0, 1), each(0x204081 << place))
                pieces.append(b.and_(spread, each(EACH_BYTE << place)))
            else:
                pieces.append(self._piece(bits, place, EACH_BYTE))
            place += bits.width
        return functools.reduce(b.or_, pieces)

    def _grid_codes(self, grid: Grid, first: int) -> Value:
        """LLVM merges the readings that two halves of a row share."""
        b, signs = self._b, self._bits(grid.signs(first // 8))
        if first % 8 and sum(piece.width for piece in grid.signs(0)) == 7:
            parity = signs
            for distance in (4, 2, 1):
                parity = b.xor(parity, b.shl(parity, each(distance)))
            signs = b.or_(signs, b.and_(parity, each(0x80)))
        four = b.and_(b.lshr(signs, each(first % 8)), each(15))
        spread = b.and_(b.mul(four, each(0x204081 << 3)), each(EACH_BYTE << 3))
        row = b.lshr(self._grid_row(self._bits(self._kind.code(first))), each(first % grid.width))
        return b.or_(b.and_(row, each(7 * EACH_BYTE)), spread)

    def _grid_row(self, index: Value) -> Value:
        b, rows, name = self._b, self._kind.grid_rows, f"grid_{self._kind.name}"
        if name not in b.module.globals:
            content = ir.Constant(ir.ArrayType(I32, len(rows)), rows.tolist())
            cgutils.global_constant(b, name, content)
        found = ir.Constant(WORDS, None)
        for lane in map(I32, range(REGISTER_LANES)):
            place = b.gep(b.module.globals[name], [I32(0), b.extract_element(index, lane)])
            found = b.insert_element(found, b.load(place), lane)
        return found

    def look_up(self, table: Sequence[int], codes: Value) -> Value:
        """Each byte of `codes` picks one of 16 bytes."""
        entries = ir.Constant(BYTES, [*table] * (REGISTER_LANES // 4))
        name = {4: "aarch64.neon.tbl1.v16i8", 8: "x86.avx2.pshuf.b", 16: "x86.avx512.pshuf.b.512"}
        indices = self._b.bitcast(codes, BYTES)
        found = call_intrinsic(self._b, f"llvm.{name[REGISTER_LANES]}", BYTES, entries, indices)
        return self._b.bitcast(found, WORDS)

    def step(self, group: int) -> Value:
        kind, d = self._kind, self._float(self._kind.d)
        if kind.scale is None:
            return d
        scale = self._number(kind.scale, group, kind.scale_is_signed, kind.scale_zero)
        if kind.odd_unit:
            scale = self._b.fmul(scale, each(2 * kind.odd_unit, FLOATS))
            scale = self._b.fadd(scale, each(kind.odd_unit, FLOATS))
        return self._b.fmul(d, scale)

    def offset(self, group: int) -> Value | None:
        if (kind := self._kind).m is None:
            return None
        m = self._float(kind.m)
        if kind.minimum is None:
            return m
        return self._b.fmul(self._b.fneg(m), self._number(kind.minimum, group, False, 0))

    def values(self, group: int) -> list[Value]:
        """The group's weights in float32, exactly as `Quantised.dequantise` gives them."""
        b, kind, step, offset = self._b, self._kind, self.step(group), self.offset(group)
        values = []
        for first in range(group * kind.group, (group + 1) * kind.group, 4):
            codes = self.codes(first)
            codes = self.look_up(kind.table, codes) if kind.table else codes
            for byte in range(4):
                value = b.fmul(self._level(b.lshr(codes, each(8 * byte))), step)
                values.append(self._rounded(value if offset is None else b.fadd(value, offset)))
        return values

    def _level(self, code: Value) -> Value:
        """From the lowest byte of `code`."""
        b, kind = self._b, self._kind
        if kind.floats is None:
            return self._as_float(code, kind.signed or kind.table is not None, kind.zero)
        if kind.bits == 4:
            return self._pick(kind.floats, code)
        # An e4m3 float, moved into the fields of a float16, is 256 times too small.
        moved = b.and_(b.ashr(b.shl(code, each(24)), each(17)), each(0xBF80))
        return b.fmul(self._widened(moved), each(256.0, FLOATS))

    def _pick(self, table: Sequence[float], index: Value) -> Value:
        """By the low bits of `index`, from a table whose length is a power of two."""
        b, half = self._b, len(table) // 2
        if IS_X86 and len(table) == REGISTER_LANES:
            name = {8: "llvm.x86.avx2.permps", 16: "llvm.x86.avx512.permvar.sf.512"}[len(table)]
            return call_intrinsic(b, name, FLOATS, ir.Constant(FLOATS, [*table]), index)
        if not half:
            return each(table[0], FLOATS)
        is_high = b.icmp_unsigned("!=", b.and_(index, each(half)), each(0))
        return b.select(is_high, self._pick(table[half:], index), self._pick(table[:half], index))

    def _rounded(self, value: Value) -> Value:
        b = self._b
        if self._kind.rounded_to == "float16":
            return b.fpext(b.fptrunc(value, ir.VectorType(ir.HalfType(), REGISTER_LANES)), FLOATS)
        if self._kind.rounded_to == "bfloat16":  # to nearest, and ties to even
            bits = b.bitcast(value, WORDS)
            raised = b.add(b.add(bits, each(0x7FFF)), b.and_(b.lshr(bits, each(16)), each(1)))
            return b.bitcast(b.and_(raised, each(-0x10000)), FLOATS)
        return value

    def _word(self, byte: int) -> tuple[Value, int]:
        """The unit that holds this byte, and the bit at which the byte starts in it."""
        b, unit = self._b, next(unit for unit in units(self._kind) if byte in unit)
        place = b.gep(self._start, [I64(unit.start * PANEL + self._column * len(unit))])
        stored = ir.VectorType(ir.IntType(8 * len(unit)), REGISTER_LANES)
        word = b.load(b.bitcast(place, stored.as_pointer()), align=len(unit))
        return b.zext(word, WORDS), 8 * (byte - unit.start)

    def _piece(self, bits: Bits, place: int, copies: int) -> Value:
        """Moved to bit `place`. With `EACH_BYTE` for `copies`, also from the next three bytes."""
        b, (word, start) = self._b, self._word(bits.byte)
        distance = place - start - bits.shift
        moved = b.shl(word, each(distance)) if distance > 0 else b.lshr(word, each(-distance))
        return b.and_(moved, each((((1 << bits.width) - 1) << place) * copies))

    def _number(self, field: Field, index: int, is_signed: bool, zero: int) -> Value:
        return self._as_float(self._bits(field(index)), is_signed, zero)

    def _bits(self, pieces: Sequence[Bits]) -> Value:
        number, place = each(0), 0
        for bits in pieces:
            number, place = self._b.or_(number, self._piece(bits, place, 1)), place + bits.width
        return number

    def _as_float(self, byte: Value, is_signed: bool, zero: int) -> Value:
        b = self._b
        number = b.ashr(b.shl(byte, each(24)), each(24)) if is_signed else b.and_(byte, each(255))
        return b.sitofp(b.sub(number, each(zero)), FLOATS)

    def _float(self, byte: int) -> Value:
        if byte in self._factors:
            return self._factors[byte]
        b, (word, start) = self._b, self._word(byte)
        word = b.lshr(word, each(start))
        if self._kind.d_type == "exponent":  # the two lowest are subnormal
            normal = b.shl(b.sub(word, each(1)), each(23))
            is_low = b.icmp_unsigned("<", word, each(2))
            return b.bitcast(
                b.select(is_low, b.shl(b.add(word, each(1)), each(21)), normal), FLOATS
            )
        if self._kind.d_type == "float16":
            return self._widened(word)
        return b.bitcast(b.shl(word, each(16 * (self._kind.d_type == "bfloat16"))), FLOATS)

    def _widened(self, word: Value) -> Value:
        """The float16 in the low half of each lane."""
        low = self._b.trunc(word, ir.VectorType(I16, REGISTER_LANES))
        halves = self._b.bitcast(low, ir.VectorType(ir.HalfType(), REGISTER_LANES))
        return self._b.fpext(halves, FLOATS)
