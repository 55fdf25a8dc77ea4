"""Quantised weights on the device: the bits of their blocks, in an order that suits a GPU.

Formats scatter their numbers in many ways. Loading gathers each kind of number into one plane or
two, so that kernels find it by arithmetic. The planes of a row lie end to end in 32-bit words, and
the rows are transposed, as [words of a row, columns of the product].

A quad is four consecutive codes, in the bytes of a word. In a plane of codes, a run takes `width`
words, and its quad q is in word `q % width`, from bit `q // width * width` of each byte. A
format with a grid has planes of its rows' indices and of signs instead.
"""

import functools
from dataclasses import dataclass

import numpy as np
import torch
import triton
import triton.language as tl

from samebits.device.cuda.device_io import blocks, empty, launch, upload
from samebits.device.quantised.formats import RUN, Field, FloatType, Format
from samebits.device.quantised.weight import FLOAT_TYPES, Quantised
from samebits.util.arrays import IntArray

_RUN = tl.constexpr(RUN)
_EMBEDDED_ROWS, _EMBEDDED_INPUTS = tl.constexpr(16), tl.constexpr(256)
_GATHERED_ROWS, _GATHERED_WORDS = tl.constexpr(32), tl.constexpr(16)


@dataclass(frozen=True)
class Plane:
    width: int  # bits of each entry, a power of two
    span: int  # weights that share an entry
    before: int  # bits that each block has in earlier planes


@dataclass(frozen=True)
class Scheme:
    """The constants of a `Format` that a kernel is compiled for. Its `repr` keys Triton's cache."""

    weights: int
    group: int
    codes: Plane
    high_codes: Plane | None
    signs: Plane | None  # with a grid: four or eight of each eight, then two more, then one
    high_signs: Plane | None
    top_signs: Plane | None
    factors: Plane  # d, and above it m, unless that is d
    scales: Plane | None  # a scale, and above it a minimum
    high_scales: Plane | None
    zero: int
    signed: bool
    has_table: bool
    low_table: int  # a table of integers, in the bytes of two int64
    high_table: int
    largest_input: int
    excess: int  # taken from each level, so that it fits an int8
    d_type: FloatType
    m_shift: int | None
    scale_bits: int
    scale_zero: int
    scale_is_signed: bool
    odd_unit: float | None
    has_minimum: bool
    rounded_to: FloatType


@dataclass(frozen=True)
class Packing:
    format: Format
    scheme: Scheme
    inputs: int
    levels: torch.Tensor | None  # the format's table, then the rows of its grid
    input_order: torch.Tensor | None


def load_packing(weight: Quantised, device: torch.device) -> Packing:
    kind, order = weight.format, weight.input_order
    levels = np.array(kind.table or kind.floats or (), np.float32 if kind.floats else np.int32)
    if kind.grid:
        levels = np.append(levels, kind.grid_rows.view(np.int32))
    return Packing(
        kind,
        _describe(kind)[0],
        weight.inputs,
        upload(levels, device) if levels.size else None,
        None if order is None else upload(order.astype(np.int32), device),
    )


@functools.cache
def _describe(kind: Format) -> tuple[Scheme, list[IntArray]]:
    """Also, for each plane, where in a block each of its bits comes from."""
    groups, d_bits = kind.weights // kind.group, 8 * np.dtype(FLOAT_TYPES[kind.d_type]).itemsize
    starts = dict.fromkeys(byte for byte in (kind.d, kind.m) if byte is not None)
    factors = np.array([[8 * byte + bit for byte in starts for bit in range(d_bits)]])
    scales = _bits_of(kind.scale, groups)
    both = np.hstack([scales, _bits_of(kind.minimum, groups)])
    both = both[:1] if (both == both[0]).all() else both

    planes: list[Plane | None] = []
    sources: list[IntArray] = []
    # Widths fall after the codes, so no entry straddles two words.
    stored = _bits_of(kind.code, kind.weights)[:: kind.grid.width if kind.grid else 1]
    low_signs, others = _split(_bits_of(kind.grid and kind.grid.signs, kind.weights // 8))
    for bits in [*_split(stored), low_signs, *_split(others), factors, *_split(both)]:
        (entries, width), before = bits.shape, sum(map(len, sources))
        planes.append(Plane(width, kind.weights // entries, before) if width else None)
        if width and entries == kind.weights:  # [run, quad // width, quad % width, byte, bit]
            bits = bits.reshape(-1, 8 // width, width, 4, width).transpose(0, 2, 3, 1, 4)
        sources.append(bits.ravel())
    codes, high_codes, signs, high_signs, top_signs, factor_plane, scale_plane, high_scales = planes
    assert codes and factor_plane
    has_table = bool(kind.table or kind.floats)
    low_table, high_table = np.array(kind.table or [0] * 16, np.int8).view("<i8").tolist()
    scheme = Scheme(
        weights=kind.weights,
        group=kind.group,
        codes=codes,
        high_codes=high_codes,
        signs=signs,
        high_signs=high_signs,
        top_signs=top_signs,
        factors=factor_plane,
        scales=scale_plane,
        high_scales=high_scales,
        zero=kind.zero,
        largest_input=kind.largest_input,
        signed=kind.signed,
        has_table=has_table,
        low_table=low_table,
        high_table=high_table,
        excess=0 if kind.signed or has_table else max(2**kind.bits - kind.zero - 128, 0),
        d_type=kind.d_type,
        m_shift=None if kind.m is None else d_bits * (kind.m != kind.d),
        scale_bits=scales.shape[1],
        scale_zero=kind.scale_zero,
        scale_is_signed=kind.scale_is_signed,
        odd_unit=kind.odd_unit,
        has_minimum=kind.minimum is not None,
        rounded_to=kind.rounded_to,
    )
    return scheme, sources


def _bits_of(field: Field | None, count: int) -> IntArray:
    """[count, bits of a number]: the place of each in a block."""
    pieces = [field(index) if field else () for index in range(count)]
    places = [[8 * at + low + i for at, low, width in own for i in range(width)] for own in pieces]
    return np.array(places, np.int64)


def _split(bits: IntArray) -> list[IntArray]:
    """The largest power of two of its bits, and the rest."""
    return np.hsplit(bits, [1 << bits.shape[1].bit_length() >> 1])


@functools.lru_cache(maxsize=16)
def _row_sources(kind: Format, row_bytes: int) -> IntArray:
    """[words, 32]: where in a stored row each bit comes from."""
    starts = np.arange(0, 8 * row_bytes, 8 * kind.size)[:, None]
    bits = np.concatenate([(starts + plane).ravel() for plane in _describe(kind)[1]])
    return np.pad(bits, (0, -len(bits) % 32)).astype(np.int32).reshape(-1, 32)


def words_in_a_row(weight: Quantised) -> int:
    return len(_row_sources(weight.format, weight.blocks.shape[1]))


def gather_planes(target: torch.Tensor, weight: Quantised) -> None:
    """`target` is [rows, words], with any strides."""
    (count, words), row_bytes = target.shape, weight.blocks.shape[1]
    stored, sources = (
        upload(values, target.device)
        for values in (weight.blocks, _row_sources(weight.format, row_bytes))
    )
    launch(
        _gather_planes, (blocks(count, _GATHERED_ROWS.value), blocks(words, _GATHERED_WORDS.value)),
        target, stored, sources, *target.stride(), row_bytes, count, words, num_warps=8,
    )  # fmt: skip


@triton.jit(do_not_specialize=["row_stride", "word_stride", "row_bytes", "count", "words"])
def _gather_planes(target, stored, sources, row_stride, word_stride, row_bytes, count, words):
    row = tl.program_id(0).to(tl.int64) * _GATHERED_ROWS + tl.arange(0, _GATHERED_ROWS)[:, None]
    word = tl.program_id(1).to(tl.int64) * _GATHERED_WORDS + tl.arange(0, _GATHERED_WORDS)[None, :]
    inside, bit = (row < count) & (word < words), tl.arange(0, 32)[None, None, :]
    source = tl.load(sources + word[:, :, None] * 32 + bit, (word < words)[:, :, None], 0)
    byte = tl.load(stored + row[:, :, None] * row_bytes + (source >> 3), inside[:, :, None], 0)
    gathered = tl.sum((byte.to(tl.int32) >> (source & 7) & 1) << bit, 2)
    tl.store(target + row * row_stride + word * word_stride, gathered, inside)


def embed(table: torch.Tensor, packing: Packing, rows: torch.Tensor) -> torch.Tensor:
    count, inputs = len(rows), packing.inputs
    out = empty((count, inputs), torch.float32, table.device)
    launch(
        _embed, (blocks(count, _EMBEDDED_ROWS.value), blocks(inputs, _EMBEDDED_INPUTS.value)),
        out, table, packing.levels, packing.input_order, rows, count, len(table), inputs,
        SCHEME=packing.scheme,
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["count"])
def _embed(out, table, levels, order, ids, count, columns, inputs, SCHEME: tl.constexpr):
    row = tl.program_id(0).to(tl.int64) * _EMBEDDED_ROWS + tl.arange(0, _EMBEDDED_ROWS)
    is_row, start = row < count, tl.program_id(1) * _EMBEDDED_INPUTS
    column = tl.load(ids + row, is_row, -1)
    values = dequantise(
        table + column, column >= 0, columns, levels, start, inputs, SCHEME, _EMBEDDED_INPUTS
    )
    k = start + tl.arange(0, _EMBEDDED_INPUTS)
    is_k = k < inputs
    if order is not None:
        k = tl.load(order + k, is_k, 0)
    tl.store(out + row[None, :] * inputs + k[:, None], values, is_k[:, None] & is_row[None, :])


# Below, `firsts` points at each column's first word, and `stride` parts one word from the next.
# Triton 3.6 passes a plane or a string to a function only once it is named as a `tl.constexpr`.


@triton.jit
def dequantise(
    firsts, is_column, stride, levels, start, inputs, SCHEME: tl.constexpr, K: tl.constexpr
):
    """[K, columns] exact weights from `start` on."""
    COLUMNS: tl.constexpr = firsts.shape[0]
    GROUPS: tl.constexpr = K // SCHEME.group
    quads = read_quads(firsts, is_column, stride, levels, start, inputs, SCHEME, K)
    codes = tl.permute(bytes_of(quads), (1, 0, 3, 2))
    codes = tl.reshape(codes, (GROUPS, SCHEME.group, COLUMNS)).to(tl.int32)
    if not SCHEME.signed:
        codes = (codes & 255) - SCHEME.zero
    if SCHEME.has_table:
        codes = tl.load(levels + codes)
    step, offset = read_factors(firsts, is_column, stride, start, inputs, SCHEME, GROUPS)
    values = codes.to(tl.float32) * step[:, None, :]
    if SCHEME.m_shift is not None:
        values += offset[:, None, :]
    if SCHEME.rounded_to == "bfloat16":
        values = values.to(tl.bfloat16).to(tl.float32)
    if SCHEME.rounded_to == "float16":
        values = values.to(tl.float16).to(tl.float32)
    return tl.reshape(values, (K, COLUMNS))


@triton.jit
def bytes_of(words):
    """As int8, along a new last axis."""
    even = tl.join(words.to(tl.int8), (words >> 16).to(tl.int8))
    both = tl.join(even, tl.join((words >> 8).to(tl.int8), (words >> 24).to(tl.int8)))
    return tl.reshape(both, (words.shape[0], words.shape[1], words.shape[2], 4))


@triton.jit
def read_quads(
    firsts, is_column, stride, levels, start, inputs, SCHEME: tl.constexpr, K: tl.constexpr
):
    """[quad, run, column]: the codes of `K` weights from `start` on."""
    CODES: tl.constexpr = SCHEME.codes
    HIGH_CODES: tl.constexpr = SCHEME.high_codes
    run = start // _RUN + tl.arange(0, K // _RUN)[:, None]
    inside = (run * _RUN < inputs) & is_column[None, :]
    row_blocks = tl.cdiv(inputs, SCHEME.weights)
    if SCHEME.signs is not None:
        k = start + 4 * tl.arange(0, K // 4)[:, None]
        within = (k // _RUN * _RUN < inputs) & is_column[None, :]
        quads = _grid_quads(firsts, within, stride, row_blocks, k, levels + 16, SCHEME)
        quads = tl.permute(tl.reshape(quads, (K // _RUN, 8, firsts.shape[0])), (1, 0, 2))
    else:
        quads = _plane_of_quads(firsts, inside, stride, row_blocks, run, CODES)
        if SCHEME.high_codes is not None:
            high = _plane_of_quads(firsts, inside, stride, row_blocks, run, HIGH_CODES)
            quads |= high << SCHEME.codes.width
    return quads


@triton.jit
def _grid_quads(firsts, inside, stride, row_blocks, k, grid, SCHEME: tl.constexpr):
    """[quad, column], for the quads that start at the weights `k`."""
    INDICES: tl.constexpr = SCHEME.codes
    HIGH_INDICES: tl.constexpr = SCHEME.high_codes
    SIGNS: tl.constexpr = SCHEME.signs
    HIGH_SIGNS: tl.constexpr = SCHEME.high_signs
    TOP_SIGNS: tl.constexpr = SCHEME.top_signs
    index = _entry(firsts, inside, stride, row_blocks, k, INDICES)
    if SCHEME.high_codes is not None:
        index |= _entry(firsts, inside, stride, row_blocks, k, HIGH_INDICES) << 8
    signs = _entry(firsts, inside, stride, row_blocks, k, SIGNS)
    if SCHEME.high_signs is not None:
        signs |= _entry(firsts, inside, stride, row_blocks, k, HIGH_SIGNS) << 4
        signs |= _entry(firsts, inside, stride, row_blocks, k, TOP_SIGNS) << 6
        parity = signs ^ signs << 4
        parity ^= parity << 2
        signs |= (parity ^ parity << 1) & 0x80
    spread = (signs >> k % 8 & 15) * (0x204081 << 3) & 0x08080808
    return tl.load(grid + index) >> k % SCHEME.codes.span & 0x07070707 | spread


@triton.jit
def _plane_of_quads(firsts, inside, stride, row_blocks, run, PLANE: tl.constexpr):
    WIDTH: tl.constexpr = PLANE.width
    word = row_blocks * (PLANE.before // 32) + run * WIDTH + tl.arange(0, WIDTH)[:, None, None]
    quads = tl.load(firsts[None, None, :] + word.to(tl.int64) * stride, inside[None, :, :], 0)
    if WIDTH < 8:
        shift = tl.arange(0, 8 // WIDTH)[:, None, None, None] * WIDTH
        quads = quads[None, :, :, :] >> shift & ((1 << WIDTH) - 1) * 0x01010101
        quads = tl.reshape(quads, (8, inside.shape[0], inside.shape[1]))
    return quads


@triton.jit
def read_factors(
    firsts, is_column, stride, start, inputs, SCHEME: tl.constexpr, GROUPS: tl.constexpr
):
    """The steps and any offsets of the groups from weight `start` on, as [group, column]."""
    FACTORS: tl.constexpr = SCHEME.factors
    SCALES: tl.constexpr = SCHEME.scales
    HIGH_SCALES: tl.constexpr = SCHEME.high_scales
    TYPE: tl.constexpr = SCHEME.d_type
    k = start + tl.arange(0, GROUPS)[:, None] * SCHEME.group
    inside, row_blocks = (k < inputs) & is_column[None, :], tl.cdiv(inputs, SCHEME.weights)
    factors = _entry(firsts, inside, stride, row_blocks, k, FACTORS)
    step = _float(factors, TYPE)
    offset = step
    if SCHEME.m_shift is not None:
        offset = _float(factors >> SCHEME.m_shift, TYPE)
    if SCHEME.scales is not None:
        both = _entry(firsts, inside, stride, row_blocks, k, SCALES)
        if SCHEME.high_scales is not None:
            high = _entry(firsts, inside, stride, row_blocks, k, HIGH_SCALES)
            both |= high << SCHEME.scales.width
        if SCHEME.scale_bits > 0:
            scale = both & (1 << SCHEME.scale_bits) - 1
            if SCHEME.scale_is_signed:
                scale = scale << 24 >> 24
            if SCHEME.odd_unit is not None:
                step *= (2 * scale + 1).to(tl.float32) * SCHEME.odd_unit
            else:
                step *= (scale - SCHEME.scale_zero).to(tl.float32)
        if SCHEME.has_minimum:  # Triton's negation would lose the sign of a zero
            offset *= (both >> SCHEME.scale_bits).to(tl.float32) * -1.0
    return step, offset


@triton.jit
def _entry(firsts, inside, stride, row_blocks, k, PLANE: tl.constexpr):
    bit = row_blocks * PLANE.before + k // PLANE.span * PLANE.width
    entry = tl.load(firsts[None, :] + (bit >> 5).to(tl.int64) * stride, inside, 0)
    if PLANE.width < 32:
        entry = entry >> (bit & 31) & (1 << PLANE.width) - 1
    return entry


@triton.jit
def _float(bits, TYPE: tl.constexpr):
    if TYPE == "float16":
        value = bits.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
    elif TYPE == "bfloat16":
        value = (bits << 16).to(tl.float32, bitcast=True)
    elif TYPE == "exponent":  # the two lowest are subnormal
        value = tl.where(bits < 2, (bits + 1) << 21, (bits - 1) << 23).to(tl.float32, bitcast=True)
    else:
        value = bits.to(tl.float32, bitcast=True)
    return value
