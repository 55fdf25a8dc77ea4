"""Choosing each row's experts, listing each expert's rows, and adding up what they return.

Choice `r * top_k + j` is row r's j-th best expert.
"""

import math
from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from samebits.device.cuda import rows
from samebits.device.cuda.device_io import INTERPRETED, blocks, empty, launch, power_of_two
from samebits.device.cuda.functions import LANES, LOG2_E, exp2, lane_sum, sigmoid
from samebits.device.cuda.ordering import BELOW_ALL, key_index, to_key
from samebits.device.cuda.rows import own_tile
from samebits.device.protocol import Weighting

_ROUTED_ROWS, _GROUPED_CHOICES = tl.constexpr(64 if INTERPRETED else 4), tl.constexpr(1024)
_INFINITY = tl.constexpr(math.inf)


@dataclass(frozen=True)
class Routes:
    top_k: int
    chosen: torch.Tensor  # [choices]: the experts
    weights: torch.Tensor  # [choices]
    members: torch.Tensor  # [experts, choices]: each expert's choices, then nothing of meaning
    sizes: torch.Tensor  # [experts]


def route(
    logits: torch.Tensor,
    top_k: int,
    weighting: Weighting,
    factors: torch.Tensor | None,
    portable: bool,
) -> Routes:
    (count, experts), device = logits.shape, logits.device
    choices = count * top_k
    chosen, members, sizes = (
        empty(shape, torch.int32, device) for shape in [(choices,), (experts, choices), (experts,)]
    )
    weights = empty((choices,), torch.float32, device)
    launch(
        _route, (blocks(count, _ROUTED_ROWS.value),),
        chosen, weights, logits, factors, logits.stride(0), count, experts, top_k,
        PADDED=power_of_two(experts), RANKS=power_of_two(top_k), WEIGHTING=weighting,
        PORTABLE=portable,
    )  # fmt: skip
    launch(_group, (experts if count else 0,), members, sizes, chosen, choices)
    return Routes(top_k, chosen, weights, members, sizes)


def add_routed(
    residual: torch.Tensor, y: torch.Tensor, routes: Routes, weighted: bool
) -> torch.Tensor:
    out = empty(tuple(residual.shape), torch.float32, y.device)
    launch(
        _add_routed, rows.grid(*out.shape), out, residual, y, routes.weights if weighted else None,
        residual.stride(0), y.stride(0), *out.shape, routes.top_k,
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["count", "top_k"])
def _route(
    chosen, weights, logits, factors, stride, count, experts, top_k,
    PADDED: tl.constexpr, RANKS: tl.constexpr, WEIGHTING: tl.constexpr, PORTABLE: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * _ROUTED_ROWS + tl.arange(0, _ROUTED_ROWS)[:, None]
    is_row, logits = row < count, logits + row * stride
    expert, rank = tl.arange(0, PADDED)[None, :], tl.arange(0, RANKS)[None, :]
    scores = tl.load(logits + expert, is_row & (expert < experts), 0.0).to(tl.float32)
    scores = tl.where(scores > -_INFINITY, scores, -_INFINITY)  # NaN too comes last
    keys = tl.where(expert < experts, to_key(scores, expert), BELOW_ALL)
    peak = _logit(logits, key_index(tl.max(keys, 1, keep_dims=True)), is_row)

    best = tl.full((_ROUTED_ROWS, RANKS), 0, tl.int32)
    total = tl.full((_ROUTED_ROWS, 1), 0.0, tl.float32)
    for place in range(top_k):
        key = tl.max(keys, 1, keep_dims=True)
        keys = tl.where(keys == key, BELOW_ALL, keys)
        best = tl.where(rank == place, key_index(key), best)
        if WEIGHTING == "renormalised":
            total += exp2((_logit(logits, key_index(key), is_row) - peak) * LOG2_E)
    if WEIGHTING == "softmax":
        lanes = tl.full((_ROUTED_ROWS, LANES), 0.0, tl.float32)
        for start in range(0, experts, LANES):
            each = start + tl.arange(0, LANES)[None, :]
            powers = exp2((_logit(logits, each, is_row & (each < experts)) - peak) * LOG2_E)
            lanes += tl.where(each < experts, powers, 0.0)
        total = lane_sum(lanes)[:, None]

    own, inside = _logit(logits, best, is_row), is_row & (rank < top_k)
    if WEIGHTING == "sigmoid":
        shares = sigmoid(own, PORTABLE)
    else:
        shares = tl.div_rn(exp2((own - peak) * LOG2_E), total)
    if factors is not None:
        shares *= tl.load(factors + best, inside, 0.0)
    tl.store(chosen + row * top_k + rank, best, inside)
    tl.store(weights + row * top_k + rank, shares, inside)


@triton.jit
def _logit(logits, expert, inside):
    return tl.load(logits + expert, inside, 0.0).to(tl.float32)


@triton.jit(do_not_specialize=["count"])
def _group(members, sizes, chosen, count):
    expert = tl.program_id(0)
    size = 0
    for start in range(0, count, _GROUPED_CHOICES):
        choice = start + tl.arange(0, _GROUPED_CHOICES)
        is_member = tl.load(chosen + choice, choice < count, -1) == expert
        place = size + tl.cumsum(is_member.to(tl.int32), 0) - 1
        tl.store(members + expert.to(tl.int64) * count + place, choice, is_member)
        size += tl.sum(is_member.to(tl.int32), 0)
    tl.store(sizes + expert, size)


@triton.jit(do_not_specialize=["count", "top_k"])
def _add_routed(out, residual, y, weights, residual_stride, y_stride, count, width, top_k):
    row, column, inside = own_tile(count, width)
    total = tl.load(residual + row * residual_stride + column, inside, 0.0).to(tl.float32)
    for rank in range(top_k):
        choice = row * top_k + rank
        values = tl.load(y + choice * y_stride + column, inside, 0.0).to(tl.float32)
        if weights is None:
            total += values
        else:
            total = tl.fma(values, tl.load(weights + choice, row < count, 0.0), total)
    tl.store(out + row * width + column, total, inside)
