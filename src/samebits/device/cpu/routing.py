"""Choosing each row's experts, listing each expert's rows, and adding up what they return.

Choice `r * top_k + j` is row r's j-th best expert.
"""

from dataclasses import dataclass
from typing import NamedTuple

from samebits.device.cpu import functions, rowwise
from samebits.device.cpu.compiler import Kernel, inline
from samebits.device.cpu.functions import INFINITY, Rows, exp2, row_of
from samebits.device.cpu.launcher import Launcher
from samebits.device.cpu.matmul import BLOCK_ROWS, own_rows
from samebits.device.cpu.memory import Buffer, Memory, Tensor
from samebits.device.cpu.native import Floats, Ints, address_of, as_ints
from samebits.device.cpu.simd import LANES, fma, lane, load, splat, store
from samebits.device.numerics import LOG2_E
from samebits.device.protocol import Weighting

_SIGMOID, _SOFTMAX, _RENORMALISED = range(3)
_WEIGHTINGS = {"sigmoid": _SIGMOID, "softmax": _SOFTMAX, "renormalised": _RENORMALISED}
_ROWS_PER_TASK = 8

EXPERT, TOP, HEIGHT, BLOCK = range(4)
"""A block is up to BLOCK_ROWS choices of one expert, which lie together in `Routes.order`."""


class _Choices(NamedTuple):
    chosen: Ints  # [rows, top_k]
    rows: int
    top_k: int
    experts: int


@dataclass(frozen=True, slots=True)
class Routes:
    rows: int
    top_k: int
    weights: Buffer  # float32 [choices]
    order: Buffer  # [choices], sorted by expert
    blocks: Buffer  # [most_blocks, BLOCK]; the spare ones have no height
    most_blocks: int


def route(
    launcher: Launcher,
    memory: Memory,
    logits: Tensor,
    top_k: int,
    weighting: Weighting,
    factors: Tensor | None,
) -> Routes:
    rows, experts, choices = logits.rows, logits.width, logits.rows * top_k
    most_blocks = min(choices, experts + choices // BLOCK_ROWS)
    chosen, order, weights = (memory.recycled(size * choices) for size in (8, 8, 4))
    blocks = memory.recycled(8 * BLOCK * most_blocks)
    launcher.need_scratch(8 * experts)
    made, tasks = (chosen.address, rows, top_k, experts), -(-rows // _ROWS_PER_TASK)
    weighing = _WEIGHTINGS[weighting], 0 if factors is None else factors.address
    launcher.launch(_choose.plain, tasks, *made, weights.address, *logits.words, *weighing)
    launcher.launch(_sort.plain, 1, *made, order.address, blocks.address, most_blocks)
    return Routes(rows, top_k, weights, order, blocks, most_blocks)


def add_routed(
    launcher: Launcher, memory: Memory, residual: Tensor, y: Tensor, routes: Routes, weighted: bool
) -> Tensor:
    out, weights = memory.empty(routes.rows, y.width), routes.weights.address if weighted else 0
    return rowwise.launch(
        launcher, _add_routed, out, out.rows, residual, *y.words, weights, routes.top_k
    )


@Kernel
def _choose(
    task: int,
    scratch: Floats,
    made: _Choices,
    weights: Floats,
    logits: Rows,
    weighting: int,
    factors: Floats,
) -> None:
    chosen, rows, top_k, experts = made
    for row in rowwise.own_rows(task, rows, _ROWS_PER_TASK):
        own, best, shares = row_of(logits, row), chosen + row * top_k, weights + row * top_k
        _find_best(best, scratch, own, experts, top_k)
        peak, total = own[best[0]], splat(0.0)
        if weighting == _SOFTMAX:
            for at in range(0, experts, LANES):
                powers = exp2((load(own + at) - peak) * LOG2_E)
                total = total + functions.first_lanes(powers, experts - at, 0.0)
            total = splat(functions.lane_sum(total))
        elif weighting == _RENORMALISED:
            for rank in range(top_k):
                total = total + exp2((splat(own[best[rank]]) - peak) * LOG2_E)
        for rank in range(top_k):
            logit = splat(own[best[rank]])
            if weighting == _SIGMOID:
                shares[rank] = lane(functions.sigmoid(logit), 0)
            else:
                shares[rank] = lane(exp2((logit - peak) * LOG2_E) / total, 0)
            if address_of(factors):
                shares[rank] *= factors[best[rank]]


@inline
def _find_best(best: Ints, scores: Floats, logits: Floats, experts: int, top_k: int) -> None:
    """By insertion. An expert passes only those that it beats, so a tie goes to the earlier one."""
    for expert in range(experts):
        score = logits[expert] if logits[expert] > -INFINITY else -INFINITY  # NaN too comes last
        place = min(expert, top_k)
        while place > 0 and score > scores[place - 1]:
            if place < top_k:
                best[place], scores[place] = best[place - 1], scores[place - 1]
            place -= 1
        if place < top_k:
            best[place], scores[place] = expert, score


@Kernel
def _sort(
    _: int, scratch: Floats, made: _Choices, order: Ints, blocks: Ints, most_blocks: int
) -> None:
    """By counting: `places` holds each expert's number of choices, and then its next place."""
    places, chosen, choices, experts = (
        as_ints(scratch),
        made.chosen,
        made.rows * made.top_k,
        made.experts,
    )
    for expert in range(experts):
        places[expert] = 0
    for choice in range(choices):
        places[chosen[choice]] += 1
    start = used = 0
    for expert in range(experts):
        count, places[expert] = places[expert], start
        pieces = -(-count // BLOCK_ROWS)
        for piece in range(pieces):
            top, height = own_rows(piece, pieces, count)
            block = blocks + (used + piece) * BLOCK
            block[EXPERT], block[TOP], block[HEIGHT] = expert, start + top, height
        start, used = start + count, used + pieces
    for spare in range(used, most_blocks):
        blocks[spare * BLOCK + HEIGHT] = 0
    for choice in range(choices):
        order[places[chosen[choice]]] = choice
        places[chosen[choice]] += 1


@Kernel
def _add_routed(
    task: int, _: Floats, work: rowwise.RowWork, y: Rows, weights: Floats, top_k: int
) -> None:
    for row in rowwise.own_rows(task, work.rows, work.per_task):
        for at in range(0, work.width, LANES):
            total = load(row_of(work.x, row) + at)
            for choice in range(row * top_k, (row + 1) * top_k):
                weight = weights[choice] if address_of(weights) else 1.0
                total = fma(load(row_of(y, choice) + at), weight, total)
            store(row_of(work.out, row) + at, total)
