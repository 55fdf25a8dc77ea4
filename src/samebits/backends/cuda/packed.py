"""Quantised weights on the device, which kernels read by their format's description.

The blocks keep their bytes, but lie transposed, as [bytes of a row, columns of the product]. So
wherever a format keeps a number, the columns of a tile find theirs side by side.
"""

import functools
from dataclasses import dataclass

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import NDArray

from samebits.backends.cuda.device_io import blocks, empty, launch, upload
from samebits.quantised.formats import Field, FloatType, Format
from samebits.quantised.weight import Quantised

_EMBEDDED_ROWS, _EMBEDDED_INPUTS = tl.constexpr(16), tl.constexpr(256)


@dataclass(frozen=True)
class Scheme:
    """The constants of a `Format` that a kernel is compiled for. Its `repr` keys Triton's cache."""

    weights: int
    size: int
    group: int
    code_pieces: int
    zero: int
    signed: bool
    has_table: bool
    has_floats: bool
    excess: int  # taken from each level, so that it fits an int8
    d: int
    d_type: FloatType
    scale_pieces: int  # 0 where there is no such field
    scale_zero: int
    scale_is_signed: bool
    m: int | None
    minimum_pieces: int
    rounded_to: FloatType


@dataclass(frozen=True)
class Packing:
    scheme: Scheme
    inputs: int
    places: torch.Tensor  # see `_describe`
    input_order: torch.Tensor | None


def load_packing(weight: Quantised, device: torch.device) -> Packing:
    (scheme, places), order = _describe(weight.format), weight.input_order
    on_device = None if order is None else upload(order.astype(np.int32), device)
    return Packing(scheme, weight.inputs, upload(places, device), on_device)


@functools.cache
def _describe(kind: Format) -> tuple[Scheme, NDArray[np.int32]]:
    """The array is [entries, 2 pieces]: where each code of a block lies, then each group's scale,
    then each group's minimum. Any table of levels follows, as the first pieces."""
    groups = kind.weights // kind.group
    codes = _places(kind.code, kind.weights)
    scales, minimums = _places(kind.scale, groups), _places(kind.minimum, groups)
    levels = np.array(kind.table or kind.floats or (), np.float32 if kind.floats else np.int32)
    is_plain = not (kind.signed or levels.size)
    scheme = Scheme(
        weights=kind.weights,
        size=kind.size,
        group=kind.group,
        code_pieces=_pieces(codes),
        zero=kind.zero,
        signed=kind.signed,
        has_table=levels.size > 0,
        has_floats=kind.floats is not None,
        excess=max(2**kind.bits - kind.zero - 128, 0) if is_plain else 0,
        d=kind.d,
        d_type=kind.d_type,
        scale_pieces=_pieces(scales),
        scale_zero=kind.scale_zero,
        scale_is_signed=kind.scale_is_signed,
        m=kind.m,
        minimum_pieces=_pieces(minimums),
        rounded_to=kind.rounded_to,
    )
    return scheme, np.vstack([codes, scales, minimums, levels.view(np.int32)[:, None].repeat(2, 1)])


def _places(field: Field | None, count: int) -> NDArray[np.int32]:
    """A piece is its byte (16 bits), mask (8), place in the number (4) and shift (4)."""
    places = np.zeros((count, 2), np.int32)
    for index in range(count):
        place = 0
        for piece, (byte, shift, width) in enumerate(field(index) if field else ()):
            places[index, piece] = byte << 16 | (2**width - 1) << 8 | place << 4 | shift
            place += width
    return places


def _pieces(places: NDArray[np.int32]) -> int:
    return int(places.any(axis=0).sum())


def embed(table: torch.Tensor, packing: Packing, rows: torch.Tensor) -> torch.Tensor:
    count, inputs = len(rows), packing.inputs
    out = empty((count, inputs), torch.float32, table.device)
    launch(
        _embed, (blocks(count, _EMBEDDED_ROWS.value), blocks(inputs, _EMBEDDED_INPUTS.value)),
        out, table, packing.places, packing.input_order, rows, count, len(table), inputs,
        SCHEME=packing.scheme,
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["count"])
def _embed(out, table, places, order, ids, count, columns, inputs, SCHEME: tl.constexpr):
    row = tl.program_id(0).to(tl.int64) * _EMBEDDED_ROWS + tl.arange(0, _EMBEDDED_ROWS)
    is_row, start = row < count, tl.program_id(1) * _EMBEDDED_INPUTS
    values = dequantise(
        table + tl.load(ids + row, is_row, 0), is_row, columns, places, start, inputs,
        SCHEME, _EMBEDDED_INPUTS, _EMBEDDED_ROWS,
    )  # fmt: skip
    k = start + tl.arange(0, _EMBEDDED_INPUTS)
    is_k = k < inputs
    if order is not None:
        k = tl.load(order + k, is_k, 0)
    tl.store(out + row[None, :] * inputs + k[:, None], values, is_k[:, None] & is_row[None, :])


@triton.jit
def dequantise(
    firsts, is_column, stride, places, start, inputs,
    SCHEME: tl.constexpr, K: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """[K, COLUMNS] exact weights from `start` on. `firsts` points at each column's first byte."""
    GROUP: tl.constexpr = SCHEME.group
    k = start + tl.arange(0, K // GROUP)[:, None, None] * GROUP
    inside = (k < inputs) & is_column[None, None, :]
    block = find_block(firsts[None, None, :], stride, k, SCHEME)
    each = k + tl.arange(0, GROUP)[None, :, None]
    values = read_levels(block, inside, stride, places, each, SCHEME).to(tl.float32)
    values *= read_step(block, inside, stride, places, k, SCHEME)
    if SCHEME.m is not None:
        values += read_offset(block, inside, stride, places, k, SCHEME)
    if SCHEME.rounded_to == "bfloat16":
        values = values.to(tl.bfloat16).to(tl.float32)
    if SCHEME.rounded_to == "float16":
        values = values.to(tl.float16).to(tl.float32)
    return tl.reshape(values, (K, COLUMNS))


# Below, `k` counts the weights of a row, and `stride` parts one byte of a block from the next.
# Arguments may have any shapes that broadcast.


@triton.jit
def find_block(firsts, stride, k, SCHEME: tl.constexpr):
    return firsts + tl.cast(k // SCHEME.weights * SCHEME.size, tl.int64) * stride


@triton.jit
def read_levels(block, inside, stride, places, k, SCHEME: tl.constexpr):
    entry = places + 2 * (k % SCHEME.weights)
    levels = _number(block, inside, stride, entry, SCHEME.code_pieces, SCHEME.signed) - SCHEME.zero
    if SCHEME.has_table:
        table = places + 2 * (SCHEME.weights + 2 * SCHEME.weights // SCHEME.group)
        levels = tl.load(table + 2 * levels)
    if SCHEME.has_floats:
        levels = levels.to(tl.float32, bitcast=True)
    return levels


@triton.jit
def read_step(block, inside, stride, places, k, SCHEME: tl.constexpr):
    step = _float(block + SCHEME.d * stride, inside, stride, SCHEME)
    if SCHEME.scale_pieces > 0:
        entry = places + 2 * (SCHEME.weights + k % SCHEME.weights // SCHEME.group)
        scale = _number(block, inside, stride, entry, SCHEME.scale_pieces, SCHEME.scale_is_signed)
        step *= (scale - SCHEME.scale_zero).to(tl.float32)
    return step


@triton.jit
def read_offset(block, inside, stride, places, k, SCHEME: tl.constexpr):
    offset = _float(block + SCHEME.m * stride, inside, stride, SCHEME)
    if SCHEME.minimum_pieces > 0:
        entry = places + 2 * (
            SCHEME.weights + (SCHEME.weights + k % SCHEME.weights) // SCHEME.group
        )
        minimum = _number(block, inside, stride, entry, SCHEME.minimum_pieces, False)
        offset *= minimum.to(tl.float32) * -1.0  # Triton's negation loses the sign of a zero
    return offset


@triton.jit
def _number(block, inside, stride, entry, PIECES: tl.constexpr, SIGNED: tl.constexpr):
    number = 0
    for piece in tl.static_range(PIECES):
        place = tl.load(entry + piece)
        byte = tl.load(block + (place >> 16) * stride, inside, 0).to(tl.int32)
        number |= (byte >> (place & 15) & (place >> 8 & 255)) << (place >> 4 & 15)
    if SIGNED:
        number = number << 24 >> 24
    return number


@triton.jit
def _float(first, inside, stride, SCHEME: tl.constexpr):
    bits = tl.load(first, inside, 0).to(tl.int32)
    for byte in tl.static_range(1, 4 if SCHEME.d_type == "float32" else 2):
        bits |= tl.load(first + byte * stride, inside, 0).to(tl.int32) << 8 * byte
    if SCHEME.d_type == "float16":
        value = bits.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
    elif SCHEME.d_type == "bfloat16":
        value = (bits << 16).to(tl.float32, bitcast=True)
    else:
        value = bits.to(tl.float32, bitcast=True)
    return value
