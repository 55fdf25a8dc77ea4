"""LLVM for exact sums of byte products, by whichever instructions the processor has.

The sums are integers far below 2^24, so every way of reaching them gives the same bits.
"""

import functools
from collections.abc import Sequence
from typing import Any

from llvmlite import ir

from samebits.device.cpu.blocks import BYTES, EACH_BYTE, I16, WORDS, Block, Value, each
from samebits.device.cpu.native import call_intrinsic
from samebits.device.cpu.target import FEATURES, IS_X86, REGISTER_LANES
from samebits.device.quantised.formats import NARROW, RUN, Format

_WIDE = REGISTER_LANES == 16
_HAS_VNNI = ("avx512vnni" if _WIDE else "avxvnni") in FEATURES
SHORTS = ir.VectorType(I16, 2 * REGISTER_LANES)
IS_PLAIN_AVX2 = IS_X86 and not _WIDE and not _HAS_VNNI
ADDS_SHORTS = IS_X86 and not _HAS_VNNI


def pair_sums(builder: Any, word: Value, four: Value) -> Value:
    """In each 16 bits, the sum of two products of unsigned weights and signed inputs."""
    name = "llvm.x86.avx512.pmaddubs.w.512" if _WIDE else "llvm.x86.avx2.pmadd.ub.sw"
    return call_intrinsic(builder, name, SHORTS, *(builder.bitcast(x, BYTES) for x in (word, four)))


def word_sums(builder: Any, shorts: Value, factor: int = 1) -> Value:
    name = "llvm.x86.avx512.pmaddw.d.512" if _WIDE else "llvm.x86.avx2.pmadd.wd"
    return call_intrinsic(builder, name, WORDS, shorts, each(factor, SHORTS))


def short_span(kind: Format) -> int:
    """How many adjacent weights' products add up within two 16-bit sums, or 0 if not even 16 do.
    Only x86 without VNNI has a use for that."""
    products = 0x7FFF // (_largest_level(kind) * kind.largest_input)
    if kind is NARROW:
        products = 8
    return (
        min(kind.group, RUN if products >= 16 else RUN // 2) if ADDS_SHORTS and products >= 8 else 0
    )


def _largest_level(kind: Format) -> int:
    if kind.table:
        return max(map(abs, kind.table))
    return max(kind.zero, (1 << kind.bits) - 1 - kind.zero)


def _moves_signs(kind: Format) -> bool:
    """Without VNNI, products are added in pairs, and two of 255 * 127 would overflow 16 bits.

    So AVX2 multiplies a full byte's magnitude, and gives its sign to the input, which is never
    -128. AVX-512 has no instruction for that, and multiplies each half of the byte.
    """
    return IS_PLAIN_AVX2 and not short_span(kind)


def bias(kind: Format) -> int:
    """What a weight's byte has over its level. x86 multiplies unsigned weights, and ARM signed."""
    is_unsigned = IS_X86 and not _moves_signs(kind)
    if kind.table and short_span(kind):
        return _largest_level(kind)
    if kind.signed or kind.table:
        return 128 * is_unsigned
    return kind.zero - 128 * (kind.bits == 8 and not is_unsigned)


def biased_levels(builder: Any, kind: Format, block: Block, first: int) -> Value:
    """Of four consecutive weights, in the bytes of each lane."""
    codes = block.codes(first)
    if kind.table:
        return block.look_up([level + bias(kind) for level in kind.table], codes)
    return codes if bias(kind) == kind.zero else builder.xor(codes, each(0x80 * EACH_BYTE))


class Weights:
    """A group's levels as bytes, unpacked into registers once for all rows. Not for formats that
    have a `short_span`."""

    def __init__(self, builder: Any, kind: Format, block: Block, group: int) -> None:
        self._b = b = builder
        firsts = range(group * kind.group, (group + 1) * kind.group, 4)
        words = [biased_levels(b, kind, block, first) for first in firsts]
        self._words = words
        self._signed: list[Value] = []
        if _moves_signs(kind):
            self._signed, self._words = words, [self._times_sign(word, word) for word in words]
        elif ADDS_SHORTS:
            mask = each(0x0F * EACH_BYTE)
            self._words = [b.and_(word, mask) for word in words]
            self._high_nibbles = [b.and_(b.lshr(word, each(4)), mask) for word in words]

    def dot(self, total: Value, inputs: Sequence[Value]) -> Value:
        """Add each lane's products with `inputs`, which have four int8 in every lane."""
        if not ADDS_SHORTS:
            for word, four in zip(self._words, inputs, strict=True):
                total = self._add_four(total, word, four)
            return total
        if self._signed:
            inputs = [self._times_sign(*pair) for pair in zip(inputs, self._signed, strict=True)]
            return self._add_by_pairs(total, self._words, inputs, 128, 1)
        total = self._add_by_pairs(total, self._high_nibbles, inputs, 15, 16)
        return self._add_by_pairs(total, self._words, inputs, 15, 1)

    def _times_sign(self, word: Value, of: Value) -> Value:
        operands = [self._b.bitcast(value, BYTES) for value in (word, of)]
        return call_intrinsic(self._b, "llvm.x86.avx2.psign.b", BYTES, *operands)

    def _add_four(self, total: Value, word: Value, four: Value) -> Value:
        b, operands = self._b, [self._b.bitcast(value, BYTES) for value in (word, four)]
        if IS_X86:
            name = f"llvm.x86.avx512.vpdpbusd.{32 * REGISTER_LANES}"
            return call_intrinsic(b, name, WORDS, total, *operands)
        if "dotprod" in FEATURES:
            return call_intrinsic(b, "llvm.aarch64.neon.sdot.v4i32.v16i8", WORDS, total, *operands)
        for shift in range(0, 32, 8):
            pair = (b.ashr(b.shl(value, each(shift)), each(24)) for value in (word, four))
            total = b.add(total, b.mul(*pair))
        return total

    def _add_by_pairs(
        self, total: Value, words: list[Value], inputs: Sequence[Value], largest: int, factor: int
    ) -> Value:
        """Sums of two products stay in 16 bits for as long as they cannot overflow."""
        b, at_once = self._b, 0x7FFF // (2 * 127 * largest)
        pairs = [pair_sums(b, word, four) for word, four in zip(words, inputs, strict=True)]
        for start in range(0, len(pairs), at_once):
            shorts = functools.reduce(b.add, pairs[start : start + at_once])
            total = b.add(total, word_sums(b, shorts, factor))
        return total
