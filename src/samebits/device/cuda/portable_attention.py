"""Attention with the CPU's sequence of roundings, on the cache that `attention.store` fills.

Scores are independent, so one kernel works out every partition's at once. The sum of weighted
values is one chain through all of a query's keys, so a second kernel takes the partitions in turn.
Keys that a query cannot see get a weight of exactly 0, and every stored value is finite.
"""

import math

import torch
import triton
import triton.language as tl

from samebits.device import numerics
from samebits.device.cuda.attention import Bias, Cache, Plan, bias_of, own_lanes, partial_index
from samebits.device.cuda.device_io import INTERPRETED, blocks, empty, launch
from samebits.device.cuda.functions import LANES, chain, exp2, lane_sum
from samebits.device.protocol import BLOCK_SIZE

_PARTITION, _BLOCK_SIZE = tl.constexpr(numerics.PARTITION), tl.constexpr(BLOCK_SIZE)
_DEPTH = tl.constexpr(64 if INTERPRETED else 16)  # channels of a key in each step of a score
_INFINITY = tl.constexpr(math.inf)


def attend(
    queries: torch.Tensor, cache: Cache, plan: Plan, bias: Bias, sinks: torch.Tensor | None
) -> torch.Tensor:
    (_, kv_heads, head_dim), device = cache.values.shape, queries.device
    heads, tables = queries.shape[1] // head_dim, plan.on(device)
    out = empty(tuple(queries.shape), torch.float32, device)
    # Few lanes spread their channels over more programs, since each waits on one long chain.
    channels, warps = (32, 4) if plan.tile < 16 and not INTERPRETED else (128, 8)
    for wave, programs, whole in zip(plan.work.waves, tables.programs, tables.whole, strict=True):
        partials = wave.end_partial - wave.first_partial
        scores = empty((partials, heads, numerics.PARTITION), torch.float32, device)
        peaks = empty((partials, heads), torch.float32, device)
        shared = (tables.block_tables, tables.ranges, tables.block_tables.shape[1])
        sizes = (wave.first_partial, heads, kv_heads, head_dim)
        launch(
            _score_partition, (len(programs), kv_heads),
            scores, peaks, queries, cache.keys, programs, *shared, *sizes,
            queries.stride(0), numerics.LOG2_E / math.sqrt(head_dim), *bias,
            TILE=plan.tile, num_warps=warps,
        )  # fmt: skip
        launch(
            _mix_values, (len(whole), kv_heads, blocks(head_dim, channels)),
            out, scores, peaks, cache.values, sinks, whole, *shared, *sizes,
            TILE=plan.tile, CHANNELS=channels, num_warps=warps,
        )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["table_width", "first_partial", "heads", "kv_heads"])
def _score_partition(
    scores, peaks, queries, keys, programs, block_tables, ranges, table_width,
    first_partial, heads, kv_heads, dim, queries_stride, scale,
    bias, positions, RADIUS: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """In units of log 2, and -infinity where a query cannot see the key."""
    table, start, stop, row, head, is_lane, first_key, end_key = own_lanes(
        programs, block_tables, ranges, table_width, heads // kv_heads, TILE
    )
    if start == stop:  # padding
        return
    base, offset = start // _PARTITION * _PARTITION, tl.arange(0, _PARTITION)[None, :]
    position = base + offset
    has_block = (position // _BLOCK_SIZE >= start // _BLOCK_SIZE) & (
        position // _BLOCK_SIZE * _BLOCK_SIZE < stop
    )
    block = tl.load(table + position // _BLOCK_SIZE, has_block, 0).to(tl.int64)
    keys += (block * kv_heads + tl.program_id(1)) * dim * _BLOCK_SIZE + offset % _BLOCK_SIZE
    queries += (row * queries_stride + head * dim)[:, None]

    total = tl.full((TILE, _PARTITION), 0.0, tl.float32)
    for first in range(0, dim, _DEPTH):
        channel = first + tl.arange(0, _DEPTH)
        query = tl.load(queries + channel, is_lane[:, None] & (channel < dim), 0.0)
        inside = has_block & (channel < dim)[:, None]
        key = tl.load(keys + channel[:, None] * _BLOCK_SIZE, inside, 0.0)
        total = chain(query * scale, key.to(tl.float32), total)

    if RADIUS > 0:
        total += bias_of(bias, positions, row, head, is_lane, position, RADIUS)
    sees = (position >= first_key[:, None]) & (position < end_key[:, None])
    total = tl.where(sees, total, -_INFINITY)
    index, touches = partial_index(
        ranges, row, is_lane, first_key, end_key, base, first_partial, _PARTITION
    )
    index = index * heads + head
    tl.store(peaks + index, tl.max(total, 1), touches)
    tl.store(scores + index[:, None] * _PARTITION + offset, total, touches[:, None])


@triton.jit(do_not_specialize=["table_width", "first_partial", "heads", "kv_heads"])
def _mix_values(
    out, scores, peaks, values, sinks, programs, block_tables, ranges, table_width,
    first_partial, heads, kv_heads, dim, TILE: tl.constexpr, CHANNELS: tl.constexpr,
):  # fmt: skip
    table, start, stop, row, head, is_lane, first_key, end_key = own_lanes(
        programs, block_tables, ranges, table_width, heads // kv_heads, TILE
    )
    channel = tl.program_id(2) * CHANNELS + tl.arange(0, CHANNELS)[None, :]
    slot = tl.arange(0, _BLOCK_SIZE)
    values += (slot[:, None] * kv_heads + tl.program_id(1)) * dim + channel

    peak = tl.full((TILE,), -_INFINITY, tl.float32)
    mass = tl.full((TILE,), 0.0, tl.float32)
    if sinks is not None:
        peak, mass = tl.load(sinks + head), mass + 1.0
    mixed = tl.full((TILE, CHANNELS), 0.0, tl.float32)
    for base in range(start // _PARTITION * _PARTITION, stop, _PARTITION):
        index, touches = partial_index(
            ranges, row, is_lane, first_key, end_key, base, first_partial, _PARTITION
        )
        index = index * heads + head
        new_peak = tl.maximum(peak, tl.load(peaks + index, touches, -_INFINITY))
        fade = tl.where(touches, exp2(peak - new_peak), 1.0)
        peak, mixed = new_peak, mixed * fade[:, None]

        masses = tl.full((TILE, LANES), 0.0, tl.float32)
        own = scores + index[:, None] * _PARTITION + slot[None, :]
        first = tl.maximum(start, base) // _BLOCK_SIZE
        end = tl.cdiv(tl.minimum(stop, base + _PARTITION), _BLOCK_SIZE)
        for page in tl.range(first, end, num_stages=4):
            block = tl.load(table + page).to(tl.int64)
            value = tl.load(values + block * _BLOCK_SIZE * kv_heads * dim, channel < dim, 0.0)
            score = tl.load(own + (page * _BLOCK_SIZE - base), touches[:, None], 0.0)
            weights = tl.where(touches[:, None], exp2(score - peak[:, None]), 0.0)
            low, high = tl.split(tl.permute(tl.reshape(weights, (TILE, 2, LANES)), (0, 2, 1)))
            masses = masses + low + high
            mixed = chain(weights, value.to(tl.float32), mixed)
        mass = fade * mass + lane_sum(masses)

    place = ((row * heads + head) * dim)[:, None] + channel
    tl.store(out + place, tl.div_rn(mixed, mass[:, None]), is_lane[:, None] & (channel < dim))
