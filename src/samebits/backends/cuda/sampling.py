"""Picking and scoring tokens on the device, one program a draw. Only the picks reach the host.

Probabilities become integer weights, whose sums are exact in any order. Top-k and top-p need no
sort: each is a search for the lowest key (see `ordering`) that is still kept.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
import triton
import triton.language as tl

from samebits.backends.cuda import rows
from samebits.backends.cuda.device_io import download, empty, launch, upload
from samebits.backends.cuda.logit_edits import edit_logits
from samebits.backends.cuda.ordering import ABOVE_ALL, BELOW_ALL, key_index, to_key
from samebits.backends.protocol import NON_FINITE, NOTHING_ALLOWED, Draw, Pick

_BLOCK, _WARPS = tl.constexpr(4096), 16
_TOP_WEIGHT = tl.constexpr(float(1 << 40))  # the likeliest token's, so 2^23 tokens fit in 63 bits
_INFINITY = tl.constexpr(math.inf)
_NON_FINITE, _NOTHING_ALLOWED = tl.constexpr(NON_FINITE), tl.constexpr(NOTHING_ALLOWED)
_COLDEST = 1e-37  # a lower temperature would vanish in float32


def sample(logits: torch.Tensor, draws: Sequence[Draw], vocabulary: int) -> list[Pick]:
    if not draws:
        return []
    logits = rows.dense(logits, torch.float32)
    device, width = logits.device, logits.shape[1]
    tokens = upload(np.array([draw.given or 0 for draw in draws], np.int64), device)
    if places := [i for i, draw in enumerate(draws) if draw.given is None]:
        _choose_tokens(tokens, places, logits, [draws[i] for i in places], min(vocabulary, width))

    asked = [(draw.row, min(draw.num_top, width)) for draw in draws]
    # A record holds the token, its log-probability and rank, then pairs of the same first two.
    record_size = 3 + 2 * max(num_top for _, num_top in asked)
    records = empty((len(draws), record_size), torch.int32, device)
    launch(
        _score, (len(draws),), records, logits, tokens, upload(np.array(asked, np.int64), device),
        record_size, width, num_warps=_WARPS,
    )  # fmt: skip
    table = download(records)
    picks = []
    for (_, num_top), whole, real in zip(
        asked, table.tolist(), table.view(np.float32).tolist(), strict=True
    ):
        if whole[0] < 0:
            picks.append(Pick(whole[0], 0.0, 0, []))
        else:
            top = [(whole[3 + 2 * i], real[4 + 2 * i]) for i in range(num_top)]
            picks.append(Pick(whole[0], real[1], whole[2], top))
    return picks


def _choose_tokens(
    tokens: torch.Tensor,
    places: Sequence[int],
    logits: torch.Tensor,
    draws: Sequence[Draw],
    vocabulary: int,
) -> None:
    settings = [
        (
            place,
            max(draw.temperature, _COLDEST) if draw.temperature > 0 else 0,
            draw.top_k if draw.top_k < vocabulary else 0,
            draw.top_p,
            draw.min_p,
            draw.uniform,
        )
        for place, draw in zip(places, draws, strict=True)
    ]
    launch(
        _choose, (len(draws),), tokens, edit_logits(logits, draws, vocabulary),
        upload(np.array(settings, np.float64), logits.device), vocabulary, num_warps=_WARPS,
    )  # fmt: skip


@triton.jit
def _load_keys(row, start, width):
    """A block of logits and their keys. A token that is ruled out has the key `BELOW_ALL`."""
    token = start + tl.arange(0, _BLOCK)
    values = tl.load(row + token, token < width, -_INFINITY)
    return values, tl.where(values > -_INFINITY, to_key(values, token), BELOW_ALL)


@triton.jit
def _best_below(row, width, limit):
    best = tl.full((_BLOCK,), BELOW_ALL, tl.int64)
    for start in range(0, width, _BLOCK):
        _, keys = _load_keys(row, start, width)
        best = tl.maximum(best, tl.where(keys < limit, keys, BELOW_ALL))
    return tl.max(best, 0)


@triton.jit
def _weigh(values, top, temperature):
    return (tl.exp((values - top) / temperature) * _TOP_WEIGHT).to(tl.int64)


@triton.jit
def _lowest_kept(row, width, low, high, target, top, temperature, BY_WEIGHT: tl.constexpr):
    """The highest key from `low` to `high` such that the keys from it up reach `target`, in
    number or in weight; or `low`. Each bound moves on to a key that occurs, which ends the search
    long before the bits of a key run out."""
    while low < high:
        pivot = high - (high - low) // 2
        reached = tl.full((_BLOCK,), 0, tl.int64)
        above = tl.full((_BLOCK,), ABOVE_ALL, tl.int64)
        below = tl.full((_BLOCK,), BELOW_ALL, tl.int64)
        for start in range(0, width, _BLOCK):
            values, keys = _load_keys(row, start, width)
            is_above = keys >= pivot
            if BY_WEIGHT:
                reached += tl.where(is_above, _weigh(values, top, temperature), 0)
            else:
                reached += is_above.to(tl.int64)
            above = tl.minimum(above, tl.where(is_above, keys, ABOVE_ALL))
            below = tl.maximum(below, tl.where(is_above, BELOW_ALL, keys))
        if tl.sum(reached, 0) >= target:
            low = tl.min(above, 0)
        else:
            high = tl.max(below, 0)
    return low


@triton.jit
def _kept_weights(row, start, width, top, temperature, lowest_key, lowest_weight):
    values, keys = _load_keys(row, start, width)
    weights = _weigh(values, top, temperature)
    return tl.where((keys >= lowest_key) & (weights >= lowest_weight), weights, 0)


@triton.jit
def _kept_mass(row, width, top, temperature, lowest_key, lowest_weight):
    mass = tl.full((_BLOCK,), 0, tl.int64)
    for start in range(0, width, _BLOCK):
        mass += _kept_weights(row, start, width, top, temperature, lowest_key, lowest_weight)
    return tl.sum(mass, 0)


@triton.jit
def _choose(tokens, edited, settings, width):
    draw = tl.program_id(0).to(tl.int64)
    row, own = edited + draw * width, settings + draw * 6
    temperature = tl.load(own + 1).to(tl.float32)
    best = _best_below(row, width, ABOVE_ALL)
    token = key_index(best)
    if best == BELOW_ALL:
        token = tl.full((), _NOTHING_ALLOWED, tl.int32)
    elif temperature > 0:
        top = tl.load(row + token)
        top_k, top_p = tl.load(own + 2).to(tl.int64), tl.load(own + 3)
        lowest = tl.full((), BELOW_ALL, tl.int64)
        if top_k > 0:
            lowest = _lowest_kept(row, width, lowest, best, top_k, top, temperature, False)
        if top_p < 1:
            mass = _kept_mass(row, width, top, temperature, lowest, 0)
            target = tl.ceil(mass.to(tl.float64) * top_p).to(tl.int64)
            lowest = _lowest_kept(row, width, lowest, best, target, top, temperature, True)
        lightest = tl.ceil(tl.load(own + 4) * _TOP_WEIGHT).to(tl.int64)
        mass = _kept_mass(row, width, top, temperature, lowest, lightest)
        cut = tl.minimum((mass.to(tl.float64) * tl.load(own + 5)).to(tl.int64), mass - 1)

        token = tl.full((), 0, tl.int32)  # counts the tokens whose mass ends at or before the cut
        for start in range(0, width, _BLOCK):
            if cut >= 0:
                weights = _kept_weights(row, start, width, top, temperature, lowest, lightest)
                token += tl.sum((tl.cumsum(weights, 0) <= cut).to(tl.int32), 0)
                cut -= tl.sum(weights, 0)
    tl.store(tokens + tl.load(own).to(tl.int64), token)


@triton.jit(do_not_specialize=["record_size"])
def _score(records, logits, tokens, asked, record_size, width):
    """Log-softmax, for the token and for the likeliest few."""
    draw = tl.program_id(0).to(tl.int64)
    record, row = records + draw * record_size, logits + tl.load(asked + 2 * draw) * width
    token = tl.load(tokens + draw).to(tl.int32)
    # A draw from a row of NaNs may have ended anywhere. It is reported as a failure below.
    logit = tl.load(row + token, (token >= 0) & (token < width), 0.0)
    key = to_key(logit, token)
    best = _best_below(row, width, ABOVE_ALL)
    top = tl.load(row + key_index(best), best > BELOW_ALL, 0.0)

    mass = tl.full((_BLOCK,), 0.0, tl.float32)
    ahead = tl.full((_BLOCK,), 0, tl.int32)
    finite = tl.full((_BLOCK,), 0, tl.int32)
    for start in range(0, width, _BLOCK):
        values, keys = _load_keys(row, start, width)
        mass += tl.exp(values - top)
        ahead += (keys > key).to(tl.int32)
        finite += (tl.abs(values) < _INFINITY).to(tl.int32)
    log_mass = tl.log(tl.sum(mass, 0))
    is_sound = tl.sum(finite, 0) == width
    tl.store(record, tl.where(is_sound, token, _NON_FINITE))
    tl.store(record + 1, (logit - top - log_mass).to(tl.int32, bitcast=True))
    tl.store(record + 2, tl.sum(ahead, 0) + 1)

    for place in range(tl.where(is_sound, tl.load(asked + 2 * draw + 1), 0).to(tl.int32)):
        if place > 0:
            best = _best_below(row, width, best)
        logprob = tl.load(row + key_index(best)) - top - log_mass
        tl.store(record + 3 + 2 * place, key_index(best))
        tl.store(record + 4 + 2 * place, logprob.to(tl.int32, bitcast=True))
