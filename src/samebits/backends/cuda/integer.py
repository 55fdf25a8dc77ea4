"""The integer product that `Backend.linear` defines, with the CPU's sequence of roundings.

A tensor core's int8 sums are exact, so neither the tile nor the instruction can change a bit.
"""

import torch
import triton
import triton.language as tl

from samebits.backends.cuda.device_io import blocks, empty, launch
from samebits.backends.cuda.packed import Scheme, find_block, read_levels, read_offset, read_step
from samebits.quantised.formats import RUN, SMALLEST_PEAK

_RUN, _RUNS_AT_ONCE = tl.constexpr(RUN), tl.constexpr(64)
_SMALLEST_PEAK = tl.constexpr(SMALLEST_PEAK)
_ROUNDER = tl.constexpr(float(3 << 22))  # added to a float32, it leaves the nearest integer lowest


def quantise(x: torch.Tensor, scheme: Scheme) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Each row's codes, each run's scale and each group's sum of codes, padded to whole blocks."""
    count, inputs = x.shape
    padded = blocks(inputs, scheme.weights) * scheme.weights
    codes = empty((count, padded), torch.int8, x.device)
    scales = empty((count, padded // RUN), torch.float32, x.device)
    sums = empty((count, padded // scheme.group), torch.int32, x.device)
    launch(
        _quantise, (blocks(scales.numel(), _RUNS_AT_ONCE.value),),
        codes, scales, sums, x, x.stride(0), count, inputs, padded // RUN, GROUP=scheme.group,
    )  # fmt: skip
    return codes, scales, sums


@triton.jit(do_not_specialize=["count"])
def _quantise(codes, scales, sums, x, x_stride, count, inputs, runs, GROUP: tl.constexpr):
    run = tl.program_id(0).to(tl.int64) * _RUNS_AT_ONCE + tl.arange(0, _RUNS_AT_ONCE)[:, None]
    row, lane = run // runs, tl.arange(0, _RUN)[None, :]
    is_row, k = row < count, run % runs * _RUN + lane
    values = tl.load(x + row * x_stride + k, is_row & (k < inputs), 0.0).to(tl.float32)
    magnitudes = values.to(tl.int32, bitcast=True) & 0x7FFFFFFF  # among which a NaN is the largest
    peak = tl.max(magnitudes, 1, keep_dims=True).to(tl.float32, bitcast=True)
    largest = tl.full(peak.shape, 127.0, tl.float32)
    inverse = tl.where(peak < _SMALLEST_PEAK, 0.0, tl.div_rn(largest, peak))
    rounded = (values * inverse + _ROUNDER).to(tl.int32, bitcast=True).to(tl.int8)
    tl.store(codes + run * _RUN + lane, rounded, is_row)
    tl.store(scales + run, tl.div_rn(peak, largest) + peak * 0.0, is_row)  # infinity becomes NaN
    for part in tl.static_range(_RUN // GROUP):
        own = tl.where(lane // GROUP == part, rounded.to(tl.int32), 0)
        tl.store(sums + run * (_RUN // GROUP) + part, tl.sum(own, 1, keep_dims=True), is_row)


@triton.jit
def integer_product(
    total, codes, scales, sums, row, is_row, firsts, is_column, stride, places, inputs,
    SCHEME: tl.constexpr,
):  # fmt: skip
    """`total`, [rows, columns], plus the product. `firsts` points at each column's first byte."""
    GROUP: tl.constexpr = SCHEME.group
    row, is_row, inside = row[:, None], is_row[:, None], is_column[None, :]
    padded, lane = tl.cdiv(inputs, SCHEME.weights) * SCHEME.weights, tl.arange(0, _RUN)
    for start in range(0, padded, _RUN):
        block = find_block(firsts[None, :], stride, start, SCHEME)
        levels = read_levels(block, inside, stride, places, start + lane[:, None], SCHEME)
        levels = (levels - SCHEME.excess).to(tl.int8)
        run = tl.load(codes + row * padded + start + lane[None, :], is_row, 0)
        scale = tl.load(scales + row * (padded // _RUN) + start // _RUN, is_row, 0.0)
        for part in tl.static_range(_RUN // GROUP):
            k, own = start + part * GROUP, run
            if GROUP < _RUN:  # the instruction takes a whole run
                own = tl.where(lane[None, :] // GROUP == part, run, tl.zeros_like(run))
            code_sum = tl.load(sums + row * (padded // GROUP) + k // GROUP, is_row, 0)
            products = tl.dot(own, levels, out_dtype=tl.int32) + SCHEME.excess * code_sum
            step = read_step(block, inside, stride, places, k, SCHEME)
            total = _fma(products.to(tl.float32) * scale, step, total)
            if SCHEME.m is not None:
                offset = read_offset(block, inside, stride, places, k, SCHEME)
                total = _fma(code_sum.to(tl.float32) * scale, offset, total)
    return total


@triton.jit
def _fma(left, right, total):
    return tl.fma(tl.broadcast_to(left, total.shape), tl.broadcast_to(right, total.shape), total)
