"""The integer product that `Backend.linear` defines, with the CPU's sequence of roundings.

Sums of bytes are exact, so neither the tile nor the instruction can change a bit. A tile of rows
takes one run after another through the tensor cores. One row would leave those idle and wait on
memory, so it sums many runs side by side, and only then takes them in turn.
"""

import torch
import triton
import triton.language as tl

from samebits.device.cuda import interpreter
from samebits.device.cuda.device_io import blocks, empty, interpreted_as, launch
from samebits.device.cuda.functions import chain_each
from samebits.device.cuda.packed import Scheme, bytes_of, read_factors, read_quads
from samebits.device.quantised.formats import RUN, SMALLEST_PEAK

_RUN, _RUNS_AT_ONCE = tl.constexpr(RUN), tl.constexpr(64)
_SMALLEST_PEAK = tl.constexpr(SMALLEST_PEAK)
_ROUNDER = tl.constexpr(float(3 << 22))  # added to a float32, it leaves the nearest integer lowest
_EACH_BYTE, _SIGNS = tl.constexpr(0x01010101), tl.constexpr(0x80808080 - (1 << 32))


def quantise(x: torch.Tensor, scheme: Scheme) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Each row's codes, each run's scale, and each group's sum of codes times that scale."""
    count, inputs = x.shape
    runs = blocks(inputs, RUN)
    codes = empty((count, runs * RUN), torch.int8, x.device)
    scales = empty((count, runs), torch.float32, x.device)
    sums = empty((count, runs * RUN // scheme.group), torch.float32, x.device)
    launch(
        _quantise, (blocks(scales.numel(), _RUNS_AT_ONCE.value),),
        codes, scales, sums, x, x.stride(0), count, inputs, runs,
        GROUP=scheme.group, LARGEST=scheme.largest_input,
    )  # fmt: skip
    return codes, scales, sums


@triton.jit(do_not_specialize=["count"])
def _quantise(
    codes,
    scales,
    sums,
    x,
    x_stride,
    count,
    inputs,
    runs,
    GROUP: tl.constexpr,
    LARGEST: tl.constexpr,
):
    run = tl.program_id(0).to(tl.int64) * _RUNS_AT_ONCE + tl.arange(0, _RUNS_AT_ONCE)[:, None]
    row, lane = run // runs, tl.arange(0, _RUN)[None, :]
    is_row, k = row < count, run % runs * _RUN + lane
    values = tl.load(x + row * x_stride + k, is_row & (k < inputs), 0.0)
    rounded, scale, totals = _round(values, GROUP, LARGEST)
    tl.store(codes + run * _RUN + lane, rounded, is_row)
    tl.store(scales + run, scale, is_row)
    part = tl.arange(0, _RUN // GROUP)[None, :]
    tl.store(sums + run * (_RUN // GROUP) + part, totals.to(tl.float32) * scale, is_row)


@triton.jit
def _round(values, GROUP: tl.constexpr, LARGEST: tl.constexpr):
    """For [runs, RUN] inputs: their codes, the scales as [runs, 1], and the groups' sums."""
    values = values.to(tl.float32)
    magnitudes = values.to(tl.int32, bitcast=True) & 0x7FFFFFFF  # among which a NaN is the largest
    peak = tl.max(magnitudes, 1, keep_dims=True).to(tl.float32, bitcast=True)
    inverse = tl.where(peak < _SMALLEST_PEAK, 0.0, tl.div_rn(1.0 * LARGEST, peak))
    codes = (values * inverse + _ROUNDER).to(tl.int32, bitcast=True).to(tl.int8)
    totals = tl.sum(tl.reshape(codes.to(tl.int32), (values.shape[0], _RUN // GROUP, GROUP)), 2)
    return codes, tl.div_rn(peak, 1.0 * LARGEST) + peak * 0.0, totals  # infinity becomes NaN


@triton.jit
def _levels(quads, SCHEME: tl.constexpr):
    """Each byte's level, less the scheme's excess."""
    if SCHEME.has_table:
        low, high = (
            tl.full((), SCHEME.low_table, tl.int64),
            tl.full((), SCHEME.high_table, tl.int64),
        )
        levels = tl.full(quads.shape, 0, tl.int32)
        for shift in tl.static_range(0, 32, 8):
            entries = tl.where(quads >> shift & 8 == 0, low, high)
            levels |= ((entries >> (quads >> shift & 7) * 8).to(tl.int32) & 255) << shift
    elif SCHEME.zero + SCHEME.excess > 0:  # by way of 128 more, so that no byte borrows
        levels = (quads + (128 - SCHEME.zero - SCHEME.excess) * _EACH_BYTE) ^ _SIGNS
    else:
        levels = quads
    return levels


@triton.jit
def multiply_rows(
    codes, scales, sums, row, is_row, firsts, is_column, stride, table, inputs,
    SCHEME: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """[rows, columns], from what `quantise` made.

    It is worked out transposed, which leaves each thread the factors of few columns to unpack.
    """
    COLUMNS: tl.constexpr = firsts.shape[0]
    PARTS: tl.constexpr = _RUN // SCHEME.group
    runs, lane = tl.cdiv(inputs, _RUN), tl.arange(0, _RUN)[:, None]
    first_run, is_row = row[None, :] * runs, is_row[None, :]
    codes, scales, sums = (
        codes + first_run * _RUN + lane,
        scales + first_run,
        sums + first_run * PARTS,
    )
    total = tl.full((COLUMNS, row.shape[0]), 0.0, tl.float32)
    for run in tl.range(runs, num_stages=STAGES):  # which makes every load run ahead
        quads = read_quads(firsts, is_column, stride, table, run * _RUN, inputs, SCHEME, _RUN)
        levels = _levels(quads, SCHEME)
        own = tl.load(codes + run * _RUN, is_row, 0)
        scale = tl.load(scales + run, is_row, 0.0)
        for part in tl.static_range(PARTS):
            kept = levels
            if PARTS > 1:  # the instruction takes a whole run
                kept = tl.where(tl.arange(0, 8)[:, None, None] // 4 == part, levels, 0)
            weights = tl.reshape(tl.permute(bytes_of(kept), (2, 1, 0, 3)), (COLUMNS, _RUN))
            products = tl.dot(weights, own, out_dtype=tl.int32)
            if SCHEME.excess > 0:
                group = tl.where(lane // SCHEME.group == part, own.to(tl.int32), 0)
                products += SCHEME.excess * tl.sum(group, 0, keep_dims=True)
            k = run * _RUN + part * SCHEME.group
            step, offset = read_factors(firsts, is_column, stride, k, inputs, SCHEME, 1)
            total = tl.fma(products.to(tl.float32) * scale, tl.trans(step), total)
            if SCHEME.m_shift is not None:
                code_sum = tl.load(sums + (run * PARTS + part), is_row, 0.0)
                total = tl.fma(code_sum, tl.trans(offset), total)
    return tl.trans(total)


@triton.jit
def multiply_row(
    x, firsts, is_column, stride, table, inputs,
    SCHEME: tl.constexpr, K: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """[1, columns], for the row at `x`. Quantising it here saves a launch."""
    COLUMNS: tl.constexpr = firsts.shape[0]
    RUNS: tl.constexpr = K // _RUN
    PARTS: tl.constexpr = _RUN // SCHEME.group
    GROUPS: tl.constexpr = RUNS * PARTS
    k = tl.arange(0, RUNS)[:, None] * _RUN + tl.arange(0, _RUN)[None, :]
    total = tl.full((COLUMNS,), 0.0, tl.float32)
    for start in tl.range(0, inputs, K, num_stages=STAGES):
        values = tl.load(x[:, None] + start + k, k < inputs - start, 0.0)
        quads = read_quads(firsts, is_column, stride, table, start, inputs, SCHEME, K)
        step, offset = read_factors(firsts, is_column, stride, start, inputs, SCHEME, GROUPS)

        codes, scale, code_sums = _round(values, SCHEME.group, SCHEME.largest_input)
        scale = tl.reshape(tl.broadcast_to(scale, (RUNS, PARTS)), (GROUPS, 1))
        code_sums = tl.reshape(code_sums, (GROUPS, 1))
        own = (tl.reshape(codes, (RUNS, 8, 4)).to(tl.int32) & 255) << 8 * tl.arange(0, 4)
        own = tl.broadcast_to(tl.trans(tl.sum(own, 2))[:, :, None], quads.shape)
        products = _dot_bytes(_levels(quads, SCHEME), own)
        products = tl.sum(tl.reshape(products, (PARTS, 8 // PARTS, RUNS, COLUMNS)), 1)
        products = tl.reshape(tl.permute(products, (1, 0, 2)), (GROUPS, COLUMNS))

        terms = (products + SCHEME.excess * code_sums).to(tl.float32) * scale
        if SCHEME.m_shift is not None:
            code_sums = tl.broadcast_to(code_sums.to(tl.float32) * scale, terms.shape)
            terms, step = _alternate(terms, code_sums), _alternate(step, offset)
        total = chain_each(tl.trans(terms), tl.trans(step), total)
    return total[None, :]


@triton.jit
def _alternate(even, odd):
    both = tl.permute(tl.join(even, odd), (0, 2, 1))
    return tl.reshape(both, (2 * even.shape[0], even.shape[1]))


@interpreted_as(interpreter.dot_bytes)
@triton.jit
def _dot_bytes(left, right):
    """For each pair of words, the sum of the products of their signed bytes."""
    return tl.inline_asm_elementwise(
        "dp4a.s32.s32 $0, $1, $2, 0;", "=r,r,r", [left, right], tl.int32, is_pure=True, pack=1
    )
