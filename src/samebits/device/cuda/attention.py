"""The paged cache, and native attention, whose two binaries serve prefill, decoding and vision.

A program steps through keys in tiles at fixed positions. Keys that a query cannot see get a weight
of exactly 0, so a tile that is visited only for a neighbour's sake leaves its sums as they were.
That needs every stored value to be finite, which `store` sees to.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl

from samebits.device.cuda import device_io
from samebits.device.cuda.attention_plan import SPLIT, Work, divide_work
from samebits.device.cuda.device_io import INTERPRETED, blocks, empty, launch, power_of_two, upload
from samebits.device.numerics import PARTITION
from samebits.device.protocol import BLOCK_SIZE, Visibility
from samebits.util.arrays import IntArray

TILE = 64  # lanes in a program, and keys in each of its steps
FLOAT32_TILE = TILE if INTERPRETED else 32  # without tensor cores, no more fit in registers
PORTABLE_TILES = (4, 64 if INTERPRETED else 32)  # lanes, for decoding and for prompts
WAVE_HEADS = 1 << 19  # partial results held at once, counted by head: 268 MB at a head size of 128
_WIDEST = 256  # channels that a program holds at once; a wider head takes several programs
_BLOCK_SIZE, _SPLIT = tl.constexpr(BLOCK_SIZE), tl.constexpr(SPLIT)
_HEADS_TOGETHER = tl.constexpr(256 if INTERPRETED else 16)  # in a program that stores or merges
_INFINITY = tl.constexpr(math.inf)
_LOWEST = tl.constexpr(float(np.finfo(np.float32).min))


@dataclass(frozen=True)
class Cache:
    keys: torch.Tensor  # as the values, or if portable [blocks, kv_heads, head_dim, BLOCK_SIZE]
    values: torch.Tensor  # [slots, kv_heads, head_dim]


class Bias(NamedTuple):
    table: torch.Tensor
    positions: torch.Tensor
    radius: int  # 0 if there is no bias


@dataclass(frozen=True)
class _Tables:
    block_tables: torch.Tensor
    ranges: torch.Tensor
    programs: list[torch.Tensor]  # for each wave
    whole: list[torch.Tensor]  # only if portable


class Plan:
    def __init__(
        self, visibility: Visibility, heads: int, kv_heads: int, dtype: torch.dtype, portable: bool
    ) -> None:
        group, self._portable = heads // kv_heads, portable
        if portable:
            narrow, wide = PORTABLE_TILES
            lanes_each = len(visibility.end_keys) * group / max(len(visibility.block_tables), 1)
            self.tile = narrow if lanes_each <= 2 * narrow else wide
        else:
            self.tile = FLOAT32_TILE if dtype == torch.float32 else TILE
        split = PARTITION if portable else SPLIT
        self.work = divide_work(visibility, group, self.tile, split, WAVE_HEADS // heads)
        self._block_tables: IntArray = visibility.block_tables.astype(np.int32)
        self._tables: dict[torch.device, _Tables] = {}

    def __len__(self) -> int:
        return len(self.work.ranges)

    def on(self, device: torch.device) -> _Tables:
        if device not in self._tables:
            self._tables[device] = _Tables(
                upload(self._block_tables, device),
                upload(self.work.ranges, device),
                [upload(wave.programs, device) for wave in self.work.waves],
                [upload(wave.whole, device) for wave in self.work.waves if self._portable],
            )
        return self._tables[device]

    def make_room(self, rows: int, device: torch.device) -> None:
        """Pad a plan of one wave, so that those of the steps to come fit its tables and grid."""
        (wave,), (sequences, width) = self.work.waves, self._block_tables.shape
        spare = rows - len(self)  # each of which may come to be a sequence of its own
        programs, whole = (  # with no lanes
            _padded(table, (_room_for(len(table) + spare, 4), 5))
            for table in (wave.programs, wave.whole)
        )
        wave = replace(wave, end_row=rows, programs=programs, whole=whole)
        wave = replace(wave, end_partial=_room_for(wave.end_partial + spare, 4))
        self.work = Work(_padded(self.work.ranges, (rows, 4)), [wave])
        room = max(rows, sequences), _room_for(width, 64)
        self._block_tables = _padded(self._block_tables, room)
        self._tables.clear()
        self.on(device)

    def take_over(self, other: "Plan", device: torch.device) -> bool:
        """Fill the tables on `device` with the work of `other`, if it fits."""
        if len(other.work.waves) != 1 or other.tile != self.tile:
            return False
        (wave,), (new,), tables = self.work.waves, other.work.waves, self.on(device)
        pairs = [(tables.block_tables, other._block_tables), (tables.ranges, other.work.ranges)]
        pairs += [(tables.programs[0], new.programs), *((own, new.whole) for own in tables.whole)]
        if new.end_partial > wave.end_partial or any(
            len(table) > len(own) or table.shape[1] > own.shape[1] for own, table in pairs
        ):
            return False
        for own, table in pairs:
            device_io.overwrite(own, _padded(table, tuple(own.shape)))
        return True


def _room_for(count: int, at_least: int) -> int:
    return max(power_of_two(count + 1), at_least)


def _padded(table: IntArray, shape: tuple[int, ...]) -> IntArray:
    padded = np.zeros(shape, table.dtype)
    padded[: table.shape[0], : table.shape[1]] = table
    return padded


def new_cache(
    count: int,
    kv_heads: int,
    head_dim: int,
    dtype: torch.dtype,
    portable: bool,
    device: torch.device,
) -> Cache:
    shape = (count * BLOCK_SIZE, kv_heads, head_dim)
    keys = empty((count, kv_heads, head_dim, BLOCK_SIZE) if portable else shape, dtype, device)
    return Cache(keys, empty(shape, dtype, device).zero_())


def store(cache: Cache, keys: torch.Tensor, values: torch.Tensor, slots: torch.Tensor) -> None:
    count, (_, kv_heads, head_dim) = keys.shape[0], cache.values.shape
    launch(
        _store, (blocks(count * kv_heads, _HEADS_TOGETHER.value),),
        cache.keys, cache.values, keys, values, slots, keys.stride(0), values.stride(0), count,
        KV_HEADS=kv_heads, DIM=head_dim, PADDED=power_of_two(head_dim),
        PORTABLE=cache.keys.dim() == 4,
    )  # fmt: skip


def attend(
    queries: torch.Tensor, cache: Cache, plan: Plan, bias: Bias, sinks: torch.Tensor | None
) -> torch.Tensor:
    (_, kv_heads, head_dim), device = cache.keys.shape, queries.device
    heads, tables = queries.shape[1] // head_dim, plan.on(device)
    padded, sizes = max(power_of_two(head_dim), 16), {"HEADS": heads, "DIM": head_dim}
    width = min(padded, _WIDEST)
    out = empty(tuple(queries.shape), cache.keys.dtype, device)
    for wave, programs in zip(plan.work.waves, tables.programs, strict=True):
        partials = wave.end_partial - wave.first_partial
        sums = empty((partials, heads, head_dim), torch.float32, device)
        scales = empty((partials, heads, 2), torch.float32, device)  # top score, total weight
        launch(
            _attend_split, (len(wave.programs), kv_heads, blocks(head_dim, width)),
            sums, scales, queries, cache.keys, cache.values,
            tables.block_tables, tables.ranges, programs,
            queries.stride(0), tables.block_tables.shape[1], wave.first_partial,
            math.log2(math.e) / math.sqrt(head_dim), *bias,
            KV_HEADS=kv_heads, WIDTH=width, TILE=plan.tile, **sizes,
            num_stages=2 if head_dim <= 128 else 1,
        )  # fmt: skip
        results = (wave.end_row - wave.first_row) * heads
        launch(
            _merge_splits, (blocks(results, _HEADS_TOGETHER.value),),
            out, sums, scales, sinks, tables.ranges, wave.first_row, wave.end_row,
            wave.first_partial, PADDED=padded, **sizes,
        )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["count"])
def _store(
    cached_keys, cached_values, keys, values, slots, keys_stride, values_stride, count,
    KV_HEADS: tl.constexpr, DIM: tl.constexpr, PADDED: tl.constexpr, PORTABLE: tl.constexpr,
):  # fmt: skip
    index = tl.program_id(0).to(tl.int64) * _HEADS_TOGETHER + tl.arange(0, _HEADS_TOGETHER)[:, None]
    row, channel = index // KV_HEADS, tl.arange(0, PADDED)[None, :]
    column = index % KV_HEADS * DIM + channel
    slot = tl.load(slots + row, row < count, -1)
    inside = (slot >= 0) & (channel < DIM)
    key = tl.load(keys + row * keys_stride + column, inside, 0.0).to(tl.float32)
    value = tl.load(values + row * values_stride + column, inside, 0.0).to(tl.float32)
    value = value.to(cached_values.dtype.element_ty).to(tl.float32)
    # Zero times infinity is NaN, which would reach queries that cannot see this slot. A NaN in the
    # key instead reaches exactly those that can.
    is_finite = tl.abs(value) < _INFINITY
    place = slot * (KV_HEADS * DIM) + column
    tl.store(cached_values + place, tl.where(is_finite, value, 0.0), inside)
    if PORTABLE:
        place = (slot // _BLOCK_SIZE * (KV_HEADS * DIM) + column) * _BLOCK_SIZE + slot % _BLOCK_SIZE
    tl.store(cached_keys + place, tl.where(is_finite, key, value - value), inside)


@triton.jit
def own_lanes(programs, block_tables, ranges, table_width, group, TILE: tl.constexpr):
    """This program's block table and range of keys. Then, for each lane, its row and head, whether
    it is one at all, and its own range."""
    program = programs + tl.program_id(0).to(tl.int64) * 5
    table = block_tables + tl.load(program).to(tl.int64) * table_width
    lane = tl.load(program + 1) + tl.arange(0, TILE)
    is_lane = lane < tl.load(program + 2)
    row, head = (lane // group).to(tl.int64), tl.program_id(1) * group + lane % group
    first_key = tl.load(ranges + row * 4, is_lane, 0).to(tl.int32)
    end_key = tl.load(ranges + row * 4 + 1, is_lane, 0).to(tl.int32)
    return table, tl.load(program + 3), tl.load(program + 4), row, head, is_lane, first_key, end_key


@triton.jit
def partial_index(ranges, row, is_lane, first_key, end_key, key, first_partial, SIZE: tl.constexpr):
    """Each lane's partial result for the split that holds `key`, and whether it has one."""
    split = key // SIZE
    touches = is_lane & (first_key // SIZE <= split) & (split * SIZE < end_key)
    partial = tl.load(ranges + row * 4 + 2, is_lane, 0) + split - first_key // SIZE
    return partial - first_partial, touches


@triton.jit
def bias_of(table, positions, row, head, is_lane, key, RADIUS: tl.constexpr):
    """[lanes, keys]"""
    distance = key - tl.load(positions + row, is_lane, 0)[:, None]
    column = tl.minimum(tl.maximum(distance, -RADIUS), RADIUS) + RADIUS
    return tl.load(table + head[:, None] * (2 * RADIUS + 1) + column)


@triton.jit(do_not_specialize=["table_width", "first_partial"])
def _attend_split(
    sums, scales, queries, keys, values, block_tables, ranges, programs,
    queries_stride, table_width, first_partial, score_scale, bias, positions, RADIUS: tl.constexpr,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, WIDTH: tl.constexpr,
    TILE: tl.constexpr,
):  # fmt: skip
    """Unnormalised attention over one split, for WIDTH channels. Scores are in powers of two."""
    table, start, stop, row, head, is_lane, first_key, end_key = own_lanes(
        programs, block_tables, ranges, table_width, HEADS // KV_HEADS, TILE
    )
    if start == stop:  # padding
        return

    kv_head = tl.program_id(1)
    channel = tl.arange(0, WIDTH)[None, :]
    query_start = (queries + row * queries_stride + head * DIM)[:, None]
    if DIM > WIDTH:
        channel += tl.program_id(2) * WIDTH
    else:
        query = _channels(query_start, is_lane, channel, DIM).to(keys.dtype.element_ty)

    top = tl.full((TILE,), _LOWEST, tl.float32)  # finite, so that top - top is 0
    total = tl.full((TILE,), 0.0, tl.float32)
    mixed = tl.full((TILE, WIDTH), 0.0, tl.float32)
    for tile_start in range(start // TILE * TILE, stop, TILE):
        position = tile_start + tl.arange(0, TILE)
        is_key = (position >= start) & (position < stop)
        block = tl.load(table + position // _BLOCK_SIZE, is_key, 0).to(tl.int64)
        slot = block * _BLOCK_SIZE + position % _BLOCK_SIZE
        place = ((slot * KV_HEADS + kv_head) * DIM)[:, None]
        if DIM > WIDTH:
            scores = tl.full((TILE, TILE), 0.0, tl.float32)
            for first in range(0, DIM, WIDTH // 2):
                part = first + tl.arange(0, WIDTH // 2)[None, :]
                key = _channels(keys + place, is_key, part, DIM)
                own = _channels(query_start, is_lane, part, DIM).to(key.dtype)
                scores = tl.dot(own, tl.trans(key), scores, input_precision="ieee")
        else:
            key = _channels(keys + place, is_key, channel, DIM)
            scores = tl.dot(query, tl.trans(key), input_precision="ieee")
        value = _channels(values + place, is_key, channel, DIM)

        scores *= score_scale
        if RADIUS > 0:
            scores += bias_of(bias, positions, row, head, is_lane, position[None, :], RADIUS)
        sees = (position[None, :] >= first_key[:, None]) & (position[None, :] < end_key[:, None])
        scores = tl.where(sees, scores, -_INFINITY)
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights, shrink = tl.exp2(scores - new_top[:, None]), tl.exp2(top - new_top)
        top, total = new_top, total * shrink + tl.sum(weights, 1)
        mixed = tl.dot(weights.to(value.dtype), value, mixed * shrink[:, None], "ieee")

    index, touches = partial_index(
        ranges, row, is_lane, first_key, end_key, start, first_partial, _SPLIT
    )
    index = index * HEADS + head
    tl.store(scales + index * 2, top, touches)  # all of a head's programs write the same
    tl.store(scales + index * 2 + 1, total, touches)
    tl.store(sums + index[:, None] * DIM + channel, mixed, touches[:, None] & (channel < DIM))


@triton.jit
def _channels(starts, is_row, channel, DIM: tl.constexpr):
    return tl.load(starts + channel, is_row[:, None] & (channel < DIM), 0.0)


@triton.jit(do_not_specialize=["first_row", "end_row", "first_partial"])
def _merge_splits(
    out, sums, scales, sinks, ranges, first_row, end_row, first_partial,
    HEADS: tl.constexpr, DIM: tl.constexpr, PADDED: tl.constexpr,
):  # fmt: skip
    index = tl.program_id(0).to(tl.int64) * _HEADS_TOGETHER + tl.arange(0, _HEADS_TOGETHER)
    row, head = first_row + index // HEADS, index % HEADS
    is_row = row < end_row
    first = tl.load(ranges + row * 4 + 2, is_row, 0)
    splits = (tl.load(ranges + row * 4 + 3, is_row, 0) - first).to(tl.int32)
    channel = tl.arange(0, PADDED)[None, :]
    is_channel = channel < DIM

    top = tl.full((_HEADS_TOGETHER,), _LOWEST, tl.float32)
    total = tl.full((_HEADS_TOGETHER,), 0.0, tl.float32)
    if sinks is not None:
        top, total = tl.load(sinks + head), total + 1.0
    mixed = tl.full((_HEADS_TOGETHER, PADDED), 0.0, tl.float32)
    for split in range(tl.max(splits, 0)):
        has = split < splits  # a row that has run out adds zero, and is multiplied by one
        place = (first - first_partial + split) * HEADS + head
        its_top = tl.load(scales + place * 2, has, _LOWEST)
        its_total = tl.load(scales + place * 2 + 1, has, 0.0)
        its_sums = tl.load(sums + place[:, None] * DIM + channel, has[:, None] & is_channel, 0.0)
        new_top = tl.maximum(top, its_top)
        shrink, weight = tl.exp2(top - new_top), tl.exp2(its_top - new_top)
        top, total = new_top, total * shrink + its_total * weight
        mixed = mixed * shrink[:, None] + its_sums * weight[:, None]

    # Adding those zeros may have changed the sign of a zero.
    result = tl.where(mixed == 0, 0.0, mixed) / total[:, None]
    place = ((row * HEADS + head) * DIM)[:, None] + channel
    tl.store(out + place, result, is_row[:, None] & is_channel)
