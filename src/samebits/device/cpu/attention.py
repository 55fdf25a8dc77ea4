"""Paged attention: one kernel for prefill, decoding, cross-attention and vision.

A query meets its keys in partitions that lie at fixed absolute positions, in ascending order, and
folds each into a running softmax. Which other queries share its task changes none of this.

Where there are fewer heads of keys than threads, a long context is split in two launches. The first
shares out the partitions, and finds their scores. The second shares out the values' channels, and
folds the scores in the same order.

For each block and head the cache holds keys as [channel][slot], so that scores run across keys,
and then values as [slot][channel], so that outputs run across channels.
"""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from samebits.device.cpu import functions
from samebits.device.cpu.compiler import Kernel, inline, routine
from samebits.device.cpu.functions import INFINITY, Rows, copy_vectors, exp2, row_of
from samebits.device.cpu.launcher import Launcher
from samebits.device.cpu.memory import Buffer, Memory, Tensor
from samebits.device.cpu.native import Floats, Ints, Stored, address_of, as_ints, like
from samebits.device.cpu.simd import LANES, lane, load, splat, store
from samebits.device.cpu.target import PANEL, TILE_ROWS
from samebits.device.cpu.tile import STRIDE, multiply
from samebits.device.numerics import LOG2_E, PARTITION
from samebits.device.protocol import BLOCK_SIZE, Visibility

MAX_HEAD_DIM = 512
_TASK_ROWS = 96

# A task keeps one row of scratch for each of its queries, with these fields.
_QUERY, _SCORES = 0, MAX_HEAD_DIM
_PEAK = _SCORES + PARTITION  # the largest score so far
_MASS = _PEAK + 1  # the sum of 2^(score - peak) so far
_RANGE = _PEAK + 2  # int64: the first key and the end; for a bias, also the position and the head
_OUTPUT = _TASK_ROWS * STRIDE  # for want of room, in as many rows after those

TOKENS_PER_STORE = 64
_SPLIT_BLOCKS = 32  # in a wider table, the context is long enough to repay a second launch
_SPLIT_CHANNELS = 32  # of 16-bit values, a cache line

_Span = tuple[int, int]


class Cache(NamedTuple):
    buffer: Buffer
    format: Any
    words: tuple[int, int, int, int]  # as `_Pages`


class Plan(NamedTuple):
    arrays: list[Buffer]  # the first three of `_Pieces`
    words: tuple[int, ...]  # as `_Pieces`
    parts: int  # into which each task would have to be split, to occupy every thread


class _Pages(NamedTuple):
    start: Stored
    kv_heads: int
    head_dim: int
    value_dim: int


class _Pieces(NamedTuple):
    pieces: Ints  # [pieces, 3]: sequence, first row, rows
    ranges: Ints  # [rows, 2]: first key, end
    tables: Ints
    table_width: int
    heads: int
    heads_per_task: int
    tasks: int


class _Bias(NamedTuple):
    table: Rows  # null if there is none
    radius: int
    positions: Ints
    sinks: Floats  # or null


class _Split(NamedTuple):
    scores: Rows  # [rows * heads, keys], or null if tasks are whole
    parts: int
    is_scoring: int


def padded(head_dim: int) -> int:
    return -(-head_dim // PANEL) * PANEL


def plan(memory: Memory, visibility: Visibility, heads: int, kv_heads: int, threads: int) -> Plan:
    """Heads that share keys go in one task, unless that would leave threads idle."""
    starts, group = visibility.query_starts.tolist(), heads // kv_heads
    sizes = [size for size in range(min(group, _TASK_ROWS), 0, -1) if group % size == 0]
    sequences, blocks = visibility.block_tables.shape
    per_task, parts = next((s for s in sizes if starts[-1] * heads // s >= threads), 1), 1
    if blocks >= _SPLIT_BLOCKS and per_task < sizes[0] and starts[-1]:
        per_task, parts = sizes[0], -(-threads * sizes[0] // (starts[-1] * heads))
    tokens = max(1, min(_TASK_ROWS // per_task, starts[-1] * heads // per_task // (2 * threads)))
    pieces = [
        (sequence, row, min(tokens, stop - row))
        for sequence, (start, stop) in enumerate(itertools.pairwise(starts))
        for row in range(start, stop, tokens)
    ]
    ranges = np.empty((starts[-1], 2), np.int64)
    ranges[:, 0], ranges[:, 1] = visibility.first_keys, visibility.end_keys
    # With room to grow, since a recorded pass fits only tables of its own width.
    tables = np.zeros((sequences, 1 << (blocks | 15).bit_length()), np.int64)
    tables[:, :blocks] = visibility.block_tables
    ordered = np.array(pieces[::-1], np.int64)  # the longest tend to be last
    arrays = [memory.holding(each) for each in (ordered, ranges, tables)]
    counts = (tables.shape[1], heads, per_task, len(pieces) * heads // per_task)
    return Plan(arrays, (*(each.address for each in arrays), *counts), parts)


def launch(
    launcher: Launcher,
    memory: Memory,
    queries: Tensor,
    cache: Cache,
    plan: Plan,
    bias: Sequence[int],
) -> Tensor:
    out, kernel = memory.empty(queries.rows, queries.width), attend[cache.format]
    *_, table_width, heads, _, tasks = plan.words
    arguments = (*out.words, *queries.words, *cache.words, *plan.words, *bias)
    if plan.parts == 1:
        launcher.launch(kernel, tasks, *arguments, 0, 0, 1, 0)
        return out
    scores = memory.empty(queries.rows * heads, table_width * BLOCK_SIZE)
    slices = min(plan.parts, -(-cache.words[2] // _SPLIT_CHANNELS))
    launcher.launch(kernel, tasks * plan.parts, *arguments, *scores.words, plan.parts, 1)
    launcher.launch(kernel, tasks * slices, *arguments, *scores.words, slices, 0)
    return out


@Kernel
def store_keys(
    task: int, scratch: Floats, stored: _Pages, keys: Rows, values: Rows, slots: Ints, rows: int
) -> None:
    cache, kv_heads, head_dim, value_dim = stored
    head, first = task % kv_heads, task // kv_heads * TOKENS_PER_STORE
    rounded = like(cache, address_of(scratch))
    for row in range(first, min(first + TOKENS_PER_STORE, rows)):
        block, slot = divmod(slots[row], BLOCK_SIZE)
        page = cache + (block * kv_heads + head) * BLOCK_SIZE * (head_dim + value_dim)
        copy_vectors(rounded, row_of(keys, row) + head * head_dim, head_dim)
        for channel in range(head_dim):
            page[channel * BLOCK_SIZE + slot] = rounded[channel]
        own_values = page + BLOCK_SIZE * head_dim + slot * value_dim
        copy_vectors(own_values, row_of(values, row) + head * head_dim, head_dim)


@Kernel
def attend(
    task: int,
    scratch: Floats,
    out: Rows,
    queries: Rows,
    stored: _Pages,
    work: _Pieces,
    bias: _Bias,
    split: _Split,
) -> None:
    cache, kv_heads, head_dim, value_dim = stored
    task, part = divmod(task, split.parts)
    lines = -(-value_dim // _SPLIT_CHANNELS)
    low = lines * part // split.parts * _SPLIT_CHANNELS
    channels = low, min(lines * (part + 1) // split.parts * _SPLIT_CHANNELS, value_dim)
    pieces, ranges, tables, table_width, heads, heads_per_task, tasks = work
    count = tasks * heads_per_task // heads  # pieces; one head's are adjacent, to reuse its keys
    piece, first_head = pieces + 3 * (task % count), task // count * heads_per_task
    table, first_token, rows = tables + piece[0] * table_width, piece[1], piece[2] * heads_per_task
    page_size = BLOCK_SIZE * (head_dim + value_dim)
    pages = _Pages(
        cache + first_head // (heads // kv_heads) * page_size, kv_heads, head_dim, value_dim
    )
    scale = LOG2_E / np.sqrt(head_dim)  # in units of log 2, so that the softmax needs only exp2
    for row in range(rows):
        token, head = first_token + row // heads_per_task, first_head + row % heads_per_task
        state, query = scratch + row * STRIDE, row_of(queries, token) + head * head_dim
        for channel in range(0, value_dim, LANES):
            store(state + _QUERY + channel, load(query + channel) * scale)
            store(state + _OUTPUT + channel, splat(0.0))
        state[_PEAK], state[_MASS] = -INFINITY, 0.0
        if address_of(bias.sinks):
            state[_PEAK], state[_MASS] = bias.sinks[head], 1.0
        own_range = as_ints(state + _RANGE)
        own_range[0], own_range[1] = ranges[2 * token], ranges[2 * token + 1]
        if address_of(bias.table.start):
            own_range[2], own_range[3] = bias.positions[token], head

    first, _, _, end = _extent(scratch, rows, 0, 1 << 62)
    for base in range(first // PARTITION * PARTITION, end, PARTITION):
        if split.is_scoring and base // PARTITION % split.parts != part:
            continue
        for top in range(0, rows, TILE_ROWS):
            tile, height = scratch + top * STRIDE, min(TILE_ROWS, rows - top)
            if split.is_scoring or not address_of(split.scores.start):
                _score(tile, height, base, pages, table)
            for row in range(top, top + height if address_of(split.scores.start) else 0):
                token, head = first_token + row // heads_per_task, first_head + row % heads_per_task
                own, kept = (
                    scratch + row * STRIDE + _SCORES,
                    row_of(split.scores, token * heads + head) + base,
                )
                copy_vectors(
                    kept if split.is_scoring else own, own if split.is_scoring else kept, PARTITION
                )
            if not split.is_scoring:
                _fold_partition(tile, height, base, pages, table, bias, channels)

    for row in range(0 if split.is_scoring else rows):
        token, head = first_token + row // heads_per_task, first_head + row % heads_per_task
        state, result = scratch + row * STRIDE, row_of(out, token) + head * head_dim
        for channel in range(channels[0], min(channels[1], head_dim), LANES):
            mean = load(state + _OUTPUT + channel) / state[_MASS]
            functions.store_first(result + channel, mean, head_dim - channel)


@inline
def _keys_within(state: Floats, low: int, high: int) -> tuple[int, int]:
    own = as_ints(state + _RANGE)
    return min(max(own[0], low), high), max(min(own[1], high), low)


@inline
def _extent(states: Floats, rows: int, low: int, high: int) -> tuple[int, int, int, int]:
    """Within [low, high): where any row's keys start, all have started, any end, and all have."""
    any_start, all_started, any_end, all_ended = high, low, high, low
    for row in range(rows):
        first, end = _keys_within(states + row * STRIDE, low, high)
        any_start, all_started = min(any_start, first), max(all_started, first)
        any_end, all_ended = min(any_end, end), max(all_ended, end)
    return any_start, all_started, any_end, all_ended


@inline
def _score(tile: Floats, rows: int, base: int, of_head: _Pages, table: Ints) -> None:
    pages, kv_heads, head_dim, value_dim = of_head
    block_stride = kv_heads * BLOCK_SIZE * (head_dim + value_dim)
    start, _, _, end = _extent(tile, rows, base, base + PARTITION)
    if start >= end:
        return
    key_step = address_of(pages + BLOCK_SIZE) - address_of(pages)
    for key in range(start // PANEL * PANEL, end, PANEL):
        keys = pages + table[key // BLOCK_SIZE] * block_stride + key % BLOCK_SIZE
        if key + BLOCK_SIZE < end:
            following = pages + table[key // BLOCK_SIZE + 1] * block_stride
        else:
            following = pages + table[start // BLOCK_SIZE] * block_stride + BLOCK_SIZE * head_dim
        scores, ahead = tile + _SCORES + (key - base), address_of(following)
        multiply(rows, scores, tile + _QUERY, keys, BLOCK_SIZE, head_dim, False, ahead, key_step)


@inline
def _fold_partition(
    tile: Floats, rows: int, base: int, of_head: _Pages, table: Ints, bias: _Bias, channels: _Span
) -> None:
    start, shared_start, shared_end, end = _extent(tile, rows, base, base + PARTITION)
    if start >= end:
        return
    for row in range(rows):
        first, last = _keys_within(tile + row * STRIDE, base, base + PARTITION)
        if address_of(bias.table.start):
            _add_bias(tile + row * STRIDE, base, first, last, bias)
        if first < last:
            _fold_scores(tile + row * STRIDE, first - base, last - base, of_head.value_dim)

    # A weight of 0 would not silence a NaN, so no row may touch a value outside its own range.
    # Keys that all rows see are mixed as a tile, and the ragged edges row by row, still ascending.
    shared_end = max(shared_start, shared_end)
    for row in range(rows if start < shared_start else 0):
        own = tile + row * STRIDE
        first, last = _keys_within(own, base, shared_start)
        _mix_values(own, 1, base, first, last, of_head, table, channels)
    _mix_values(tile, rows, base, shared_start, shared_end, of_head, table, channels)
    for row in range(rows if shared_end < end else 0):
        own = tile + row * STRIDE
        first, last = _keys_within(own, shared_end, end)
        _mix_values(own, 1, base, first, last, of_head, table, channels)


@routine
def _add_bias(state: Floats, base: int, first: int, end: int, bias: _Bias) -> None:
    own, radius = as_ints(state + _RANGE), bias.radius
    position, centre = own[2], row_of(bias.table, own[3]) + radius
    for key in range(first, end):
        state[_SCORES + key - base] += centre[min(max(key - position, -radius), radius)]


@inline
def _fold_scores(state: Floats, first: int, end: int, value_dim: int) -> None:
    """Turn scores [first, end) into weights, and rescale what came before to the new peak."""
    scores = state + _SCORES
    low, high = first // LANES * LANES, -(-end // LANES) * LANES
    for key in range(low, first):
        scores[key] = -INFINITY
    if end < high:
        last = scores + (high - LANES)
        store(last, functions.first_lanes(load(last), end - (high - LANES), -INFINITY))
    peaks = splat(state[_PEAK])
    for key in range(low, high, LANES):
        peaks = functions.larger(peaks, load(scores + key))
    peak, masses = functions.lane_max(peaks), splat(0.0)
    for key in range(low, high, LANES):
        weights = exp2(load(scores + key) - peak)
        store(scores + key, weights)
        masses = masses + weights
    fade = exp2(splat(state[_PEAK]) - peak)
    state[_PEAK], state[_MASS] = peak, lane(fade * state[_MASS] + functions.lane_sum(masses), 0)
    for channel in range(0, value_dim, LANES):
        store(state + _OUTPUT + channel, load(state + _OUTPUT + channel) * fade)


@routine
def _mix_values(
    tile: Floats,
    rows: int,
    base: int,
    key: int,
    end: int,
    of_head: _Pages,
    table: Ints,
    channels: _Span,
) -> None:
    pages, kv_heads, head_dim, value_dim = of_head
    values = pages + BLOCK_SIZE * head_dim
    block_stride = kv_heads * BLOCK_SIZE * (head_dim + value_dim)
    line = address_of(values + PANEL) - address_of(values)
    while key < end:
        block, slot = key // BLOCK_SIZE, key % BLOCK_SIZE
        depth = min(BLOCK_SIZE - slot, end - key)
        own = values + table[block] * block_stride + slot * value_dim
        following = values + table[block + 1 if key + depth < end else block] * block_stride
        for channel in range(channels[0], channels[1], PANEL):
            sums, weights = tile + _OUTPUT + channel, tile + _SCORES + (key - base)
            ahead = address_of(following + channel * BLOCK_SIZE)
            multiply(rows, sums, weights, own + channel, value_dim, depth, True, ahead, line)
        key += depth
