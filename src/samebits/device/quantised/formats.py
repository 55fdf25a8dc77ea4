"""Block formats, each described once. NumPy and every kernel read blocks by these descriptions.

A row of weights is a run of blocks. Within a block, weight i of group g stands for

    level(code(i)) * step(g) + offset(g)

where step = d * scale(g), and offset is nothing, m, or -m * minimum(g). In GGUF's types every
product is exact in float32.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

RUN = 32
"""Every block is a whole number of runs of this many weights, which is one group or two."""

SMALLEST_PEAK = 2.0**-100
"""A run of inputs that are all smaller has codes of 0, since 127 over its peak could overflow."""

FloatType = Literal["float16", "bfloat16", "float32", "exponent"]
"""An exponent is a byte e that stands for 2^(e - 128)."""


class Bits(NamedTuple):
    byte: int  # within the block
    shift: int
    width: int


Field = Callable[[int], Sequence[Bits]]
"""Where the number with this index lies, in pieces, the lowest bits first."""


class Grid(NamedTuple):
    """Codes that are not stored one by one. A stored code names a row of `Format.grid_rows`, which
    has the three low bits of several weights' codes, and a sign is each one's fourth bit."""

    width: int  # weights in a row: 4 or 8
    signs: Field  # of each eight weights. If it has seven bits, the eighth makes their count even


@dataclass(frozen=True, eq=False, kw_only=True)
class Format:
    """Codes 4j to 4j + 3 lie at one shift in consecutive bytes, or are adjacent bits of a byte."""

    name: str
    weights: int  # in a block
    size: int  # bytes of a block
    group: int = RUN  # weights that share a step: 16 or 32

    code: Field
    grid: Grid | None = None
    zero: int = 0  # a level is its code less this,
    signed: bool = False  # or its code as an int8,
    table: tuple[int, ...] | None = None  # or this entry, an int8,
    floats: tuple[float, ...] | None = None  # or this one, which rules out integer products

    d: int = 0  # its byte
    d_type: FloatType = "float16"  # and m's
    scale: Field | None = None
    scale_zero: int = 0
    scale_is_signed: bool = False
    odd_unit: float | None = None  # if given, a scale s stands for 2s + 1 times this
    m: int | None = None  # its byte
    minimum: Field | None = None
    rounded_to: FloatType = "float32"  # each weight, in the end; only with `floats`
    largest_input: int = 127  # the code of a run's peak, in an integer product

    @property
    def bits(self) -> int:
        return sum(piece.width for piece in self.code(0))

    @functools.cached_property
    def grid_rows(self) -> NDArray[np.uint32]:
        """The codes of a row's first four weights are the low halves of its bytes."""
        import gguf.quants  # slow to import, and only its files have grids

        assert self.grid and self.table
        (known := getattr(gguf.quants, self.name)).init_grid()
        magnitudes = known.grid.reshape(-1, self.grid.width // 4, 4, 1)
        codes = (magnitudes == np.array(self.table[:8])).argmax(axis=3)
        shifts = np.arange(0, self.grid.width, 4)[:, None] + np.arange(0, 32, 8)
        rows: NDArray[np.uint32] = (codes << shifts).sum(axis=(1, 2)).astype(np.uint32)
        return rows

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[Callable[[str], "Format"], tuple[str]]:
        return _named, (self.name,)


def _bytes(start: int) -> Field:
    return lambda i: [Bits(start + i, 0, 8)]


def _nibbles(start: int) -> Field:
    """In each run of 32, the low nibbles of 16 bytes and then the high ones."""
    return lambda i: [Bits(start + i // 32 * 16 + i % 16, i // 16 % 2 * 4, 4)]


def _five_bits(start: int) -> Field:
    return lambda i: [*_nibbles(start + 4)(i), Bits(start + i // 8, i % 8, 1)]


def _k_nibbles(start: int) -> Field:
    return lambda i: [Bits(start + i // 64 * 32 + i % 32, i // 32 % 2 * 4, 4)]


def _k_pairs(start: int) -> Field:
    return lambda i: [Bits(start + i // 128 * 32 + i % 32, i // 32 % 4 * 2, 2)]


def _k_singles(start: int) -> Field:
    return lambda i: [Bits(start + i % 32, i // 32, 1)]


def _k_six_bits(start: int, shift: int) -> Field:
    """Q4_K's and Q5_K's scales and minimums, which share bytes 4 to 15."""
    return lambda g: (
        [Bits(start + g, 0, 6)] if g < 4 else [Bits(8 + g, shift, 4), Bits(start + g - 4, 6, 2)]
    )


def _joined(low: Field, high: Field) -> Field:
    return lambda i: [*low(i), *high(i)]


def _bits_at(bit: int, width: int) -> list[Bits]:
    """From this bit of a block on, in one byte or two."""
    byte, shift = divmod(bit, 8)
    pieces = [Bits(byte, shift, min(width, 8 - shift)), Bits(byte + 1, 0, shift + width - 8)]
    return [piece for piece in pieces if piece.width > 0]


def _row(start: int, width: int) -> Field:
    """Numbers that lie end to end."""
    return lambda i: _bits_at(8 * start + width * i, width)


def _with_signs(*magnitudes: int) -> tuple[int, ...]:
    padded = (*magnitudes, *magnitudes[-1:] * (8 - len(magnitudes)))
    return (*padded, *(-each for each in padded))


def _gridded(*, width: int, index: Field, signs: Field, **others: Any) -> Format:
    return Format(weights=256, code=lambda i: index(i // width), grid=Grid(width, signs), **others)


_IQ2_LEVELS = _with_signs(8, 25, 43)
_IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_short = functools.partial(Format, weights=32)
_long = functools.partial(Format, weights=256)
_with_minimums = functools.partial(_long, scale=_k_six_bits(4, 0), m=2, minimum=_k_six_bits(8, 4))

_GGUF_FORMATS = (
    _short(name="Q8_0", size=34, code=_bytes(2), signed=True),
    _short(name="Q4_0", size=18, code=_nibbles(2), zero=8),
    _short(name="Q4_1", size=20, code=_nibbles(4), m=2),
    _short(name="Q5_0", size=22, code=_five_bits(2), zero=16),
    _short(name="Q5_1", size=24, code=_five_bits(4), m=2),
    _short(name="IQ4_NL", size=18, code=_nibbles(2), table=_IQ4_LEVELS),
    _long(
        name="Q2_K",
        size=84,
        group=16,
        code=_k_pairs(16),
        d=80,
        scale=lambda g: [Bits(g, 0, 4)],
        m=82,
        minimum=lambda g: [Bits(g, 4, 4)],
    ),
    _long(
        name="Q3_K",
        size=110,
        group=16,
        code=_joined(_k_pairs(32), _k_singles(0)),
        zero=4,
        d=108,
        scale=lambda g: [Bits(96 + g % 8, g // 8 * 4, 4), Bits(104 + g % 4, g // 4 * 2, 2)],
        scale_zero=32,
    ),
    _with_minimums(name="Q4_K", size=144, code=_k_nibbles(16)),
    _with_minimums(name="Q5_K", size=176, code=_joined(_k_nibbles(48), _k_singles(16))),
    _long(
        name="Q6_K",
        size=210,
        group=16,
        code=_joined(lambda i: [Bits(i // 128 * 64 + i % 64, i // 64 % 2 * 4, 4)], _k_pairs(128)),
        zero=32,
        d=208,
        scale=_bytes(192),
        scale_is_signed=True,
    ),
    _long(
        name="IQ4_XS",
        size=136,
        code=_nibbles(8),
        table=_IQ4_LEVELS,
        scale=lambda g: [Bits(4 + g // 2, g % 2 * 4, 4), Bits(2 + g // 4, g % 4 * 2, 2)],
        scale_zero=32,
    ),
    _gridded(
        name="IQ2_XXS",
        size=66,
        width=8,
        index=lambda i: [Bits(2 + i // 4 * 8 + i % 4, 0, 8)],
        signs=lambda i: _row(6 + i // 4 * 8, 7)(i % 4),
        table=_IQ2_LEVELS,
        scale=lambda g: [Bits(9 + 8 * g, 4, 4)],
        odd_unit=1 / 8,
    ),
    _gridded(
        name="IQ2_XS",
        size=74,
        group=16,
        width=8,
        index=lambda i: _bits_at(16 + 16 * i, 9),
        signs=lambda i: _bits_at(25 + 16 * i, 7),
        table=_IQ2_LEVELS,
        scale=_row(66, 4),
        odd_unit=1 / 8,
    ),
    _gridded(
        name="IQ2_S",
        size=82,
        group=16,
        width=8,
        index=_joined(_bytes(2), _row(66, 2)),
        signs=_bytes(34),
        table=_IQ2_LEVELS,
        scale=_row(74, 4),
        odd_unit=1 / 8,
    ),
    _gridded(
        name="IQ3_XXS",
        size=98,
        width=4,
        index=_bytes(2),
        signs=lambda i: _row(66 + i // 4 * 4, 7)(i % 4),
        table=_with_signs(4, 12, 20, 28, 36, 44, 52, 62),
        scale=lambda g: [Bits(69 + 4 * g, 4, 4)],
        odd_unit=1 / 4,
    ),
    _gridded(
        name="IQ3_S",
        size=110,
        width=4,
        index=_joined(_bytes(2), _row(66, 1)),
        signs=_bytes(74),
        table=_with_signs(*range(1, 16, 2)),
        scale=_row(106, 4),
        odd_unit=1.0,
    ),
    _short(
        name="MXFP4",
        size=17,
        code=_nibbles(1),
        table=_with_signs(0, 1, 2, 3, 4, 6, 8, 12),
        d_type="exponent",
    ),
)
GGUF = {each.name: each for each in _GGUF_FORMATS}


NARROW = _short(
    name="int8_narrow", size=36, code=_bytes(4), zero=128, d_type="float32", largest_input=64
)
"""Eight products add up within 16 bits, which is faster on x86 without VNNI.

The eight are those of weights 4j and 4j + 1 in half a run, or of 4j + 2 and 4j + 3. The magnitudes
of their levels add up to no more than `NARROW_SUM`.
"""
NARROW_SUM = 0x7FFF // NARROW.largest_input

# Formats for safetensors, whose readers arrange the blocks. Each block starts with d, padded to
# four bytes.

_NF4_LEVELS = (
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453),
    *(-0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0),
    *(0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224),
    *(0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
)


@functools.cache
def grouped(bits: int, weights: int, d_type: FloatType, *, has_zeros: bool = False) -> Format:
    """d * (code - 8) for 4 bits, d * int8 for 8, or with zeros d * (code - the byte after d)."""
    after_d = 4 if d_type == "float32" else 2
    start = 8 if has_zeros and after_d == 4 else 4
    return Format(
        name=f"int{bits}_{weights}_{d_type}{'_zeros' * has_zeros}",
        weights=weights,
        size=start + weights * bits // 8,
        code=_nibbles(start) if bits == 4 else _bytes(start),
        zero=8 if bits == 4 and not has_zeros else 0,
        signed=bits == 8 and not has_zeros,
        d_type=d_type,
        m=0 if has_zeros else None,
        minimum=(lambda _: [Bits(after_d, 0, 8)]) if has_zeros else None,
    )


@functools.cache
def nf4(rounded_to: FloatType) -> Format:
    return Format(
        name=f"NF4_{rounded_to}",
        weights=64,
        size=36,
        code=_nibbles(4),
        floats=_NF4_LEVELS,
        d_type="float32",
        rounded_to=rounded_to,
    )


@functools.cache
def fp8(weights: int) -> Format:
    """e4m3fn. Its reader refuses the two codes for NaN, so a kernel may make anything of them."""
    levels = np.arange(256, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn).astype(np.float32)
    return Format(
        name=f"FP8_{weights}",
        weights=weights,
        size=4 + weights,
        code=_bytes(4),
        floats=tuple(levels.tolist()),
        d_type="float32",
    )


def _named(name: str) -> Format:
    if known := {**GGUF, NARROW.name: NARROW}.get(name):
        return known
    parts: list[Any] = name.split("_")
    if parts[0] == "NF4":
        return nf4(parts[1])
    if parts[0] == "FP8":
        return fp8(int(parts[1]))
    return grouped(int(parts[0][3:]), int(parts[1]), parts[2], has_zeros=len(parts) > 3)
