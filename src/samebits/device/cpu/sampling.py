"""From one row of logits to a token and its log-probability.

Probabilities become integer weights, so every sum behind top-p and the draw is exact.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from samebits.device.cpu import functions
from samebits.device.cpu.compiler import Kernel, inline, routine
from samebits.device.cpu.functions import INFINITY, exp2, first_lanes, lane_max, lane_sum, larger
from samebits.device.cpu.launcher import Launcher
from samebits.device.cpu.memory import Memory, Tensor
from samebits.device.cpu.native import Floats, Ints, Pointer, address_of, as_ints, as_words
from samebits.device.cpu.simd import LANES, fma, keep_lanes, load, splat, store
from samebits.device.numerics import FULL_WEIGHT, LARGEST_PENALISED, LOG2_E, RULED_OUT, SHARPEST
from samebits.device.protocol import NON_FINITE, NOTHING_ALLOWED, Draw, Penalties, Pick

_DIGIT_BITS = 11
_BUCKETS = 1 << _DIGIT_BITS
_RUN = 256  # tokens that the draw passes over at once


def sample(
    launcher: Launcher, memory: Memory, logits: Tensor, draws: Sequence[Draw], vocabulary: int
) -> list[Pick]:
    def upload(values: Any, dtype: Any = np.int64) -> int:
        return memory.holding(np.ascontiguousarray(values, dtype)).address if len(values) else 0

    most = max((draw.num_top for draw in draws), default=0)
    ids = np.zeros((len(draws), 2 + most), np.int64)  # token, rank, then the likeliest tokens
    values = np.zeros((len(draws), 2 + most), np.float32)  # their log-probabilities
    ids_at, values_at = upload(ids), upload(values, np.float32)
    launcher.need_scratch(16 * (logits.width + 2 * LANES) + 8 * _BUCKETS)
    for index, draw in enumerate(draws):
        bias_ids, bias = draw.bias or ((), ())
        penalties = draw.penalties or _NO_PENALTIES
        allowed = () if draw.allowed is None else draw.allowed
        (launcher.launch_beside if index else launcher.launch)(
            pick.plain,
            1,
            ids_at + index * ids.strides[0],
            values_at + index * values.strides[0],
            logits.address + 4 * draw.row * logits.stride,
            logits.width,
            min(draw.num_top, logits.width),
            -1 if draw.given is None else draw.given,
            vocabulary if draw.allowed is None else min(vocabulary, 32 * len(allowed)),
            *(len(bias_ids), upload(bias_ids), upload(bias, np.float32)),
            *(len(penalties.token_ids), upload(penalties.token_ids), upload(penalties.counts)),
            *(penalties.repetition, penalties.presence, penalties.frequency),
            *(len(draw.banned), upload(draw.banned), upload(allowed, np.int32)),
            int(draw.processed),
            *(draw.temperature, draw.top_k, draw.top_p, draw.min_p, draw.uniform),
        )
    launcher.flush()
    picks = []
    for draw, own_ids, own_values in zip(draws, ids.tolist(), values.tolist(), strict=True):
        end = 2 + min(draw.num_top, logits.width)
        top = list(zip(own_ids[2:end], own_values[2:end], strict=True))
        top = [each for each in top if not draw.processed or each[1] > RULED_OUT / 2]
        picks.append(Pick(own_ids[0], own_values[0], own_ids[1], top))
    return picks


_NO_PENALTIES = Penalties(np.zeros(0, np.int64), np.zeros(0, np.int64), 1.0, 0.0, 0.0)


class _Cut(NamedTuple):
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    uniform: float


@Kernel
def pick(
    task: int,
    scratch: Floats,
    ids: Ints,
    values: Floats,
    logits: Floats,
    width: int,
    num_top: int,
    token: int,
    vocabulary: int,
    num_biased: int,
    biased: Ints,
    bias: Floats,
    num_seen: int,
    seen: Ints,
    counts: Ints,
    repetition: float,
    presence: float,
    frequency: float,
    num_banned: int,
    banned: Ints,
    allowed: Ints,
    processed: int,
    cut: _Cut,
) -> None:
    normaliser = _normaliser(logits, width)
    if np.isnan(normaliser):
        ids[0] = NON_FINITE
        return
    if token < 0:
        edited = scratch
        functions.copy_vectors(edited, logits, width)
        for index in range(num_biased):
            edited[biased[index]] += bias[index]
        for index in range(num_seen):
            value = np.float64(edited[seen[index]])
            value = value * repetition if value < 0 else value / repetition
            loss = presence + frequency * counts[index] if counts[index] else 0.0
            edited[seen[index]] = min(value - loss, LARGEST_PENALISED)
        for index in range(num_banned):
            edited[banned[index]] = -INFINITY
        if address_of(allowed):
            words = as_words(allowed)
            for at in range(0, vocabulary, LANES):
                bits = words[at // 32] >> at % 32
                store(edited + at, keep_lanes(bits, load(edited + at), -INFINITY))
        token = _choose(edited, vocabulary, cut)
        if processed and token >= 0:
            _process(edited, vocabulary, width, cut.temperature)
            logits, normaliser = edited, _normaliser(edited, vocabulary)

    ids[0] = token
    if token >= 0:
        ids[1], values[0] = _rank(logits, width, token), logits[token] - normaliser
        _list_likeliest(ids + 2, logits, width, num_top)
        for place in range(2, 2 + num_top):
            values[place] = logits[ids[place]] - normaliser


@inline
def _normaliser(logits: Floats, width: int) -> float:
    """The log of the sum of the exponentials, in float64. NaN unless all logits are finite."""
    peak, masses, poison = _largest(logits, width), splat(0.0), splat(0.0)
    for at in range(0, width, LANES):
        own = load(logits + at)
        poison = fma(first_lanes(own, width - at, 0.0), 0.0, poison)
        masses = masses + first_lanes(exp2((own - peak) * LOG2_E), width - at, 0.0)
    if lane_sum(poison) != 0:
        return np.nan
    return peak + functions.log(np.float64(lane_sum(masses)))


@inline
def _process(scratch: Floats, size: int, width: int, temperature: float) -> None:
    """Turns what `_choose` has left into the logits that it drew from."""
    if temperature == 0:
        for token in range(size):
            scratch[token] = max(scratch[token], RULED_OUT)
    else:
        weights = as_ints(scratch + 2 * (-(-size // LANES) * LANES))
        factor = np.float32(min(1 / temperature, SHARPEST))
        for token in range(size):
            scratch[token] = -scratch[token] * factor if weights[token] else RULED_OUT
    for token in range(size, width):
        scratch[token] = RULED_OUT


@routine
def _largest(x: Floats, count: int) -> float:
    peaks = splat(-INFINITY)
    for at in range(0, count, LANES):
        peaks = larger(peaks, first_lanes(load(x + at), count - at, -INFINITY))
    return lane_max(peaks)


@inline
def _rank(logits: Floats, width: int, token: int) -> int:
    rank, own = 1, logits[token]
    for other in range(token):
        rank += logits[other] >= own
    for other in range(token + 1, width):
        rank += logits[other] > own
    return rank


@inline
def _list_likeliest(best: Ints, logits: Floats, width: int, count: int) -> None:
    floor = -INFINITY
    for token in range(width if count else 0):
        if logits[token] > floor:
            place = min(token, count - 1)
            while place > 0 and logits[best[place - 1]] < logits[token]:
                best[place] = best[place - 1]
                place -= 1
            best[place] = token
            if token >= count - 1:
                floor = logits[best[count - 1]]


@routine
def _choose(logits: Floats, size: int, cut: _Cut) -> int:
    """`logits` is the start of scratch, and is overwritten."""
    peak, (temperature, top_k, top_p, min_p, uniform) = _largest(logits, size), cut
    if peak == -INFINITY:
        return NOTHING_ALLOWED
    if temperature == 0:
        token = 0
        while logits[token] != peak:
            token += 1
        return token

    room = -(-size // LANES) * LANES
    ratios, weights = logits + room, as_ints(logits + 2 * room)
    sharpness = min(LOG2_E / temperature, SHARPEST)
    for at in range(0, size, LANES):
        gap = peak - load(logits + at)
        store(logits + at, gap)
        store(ratios + at, exp2(gap * -sharpness))
    # Gaps are not negative, so their bits sort as they do: the lower, the likelier.
    gaps, total = as_words(logits), 0
    for token in range(size):
        gaps[token] &= 0x7FFFFFFF
        weights[token] = int(ratios[token] * FULL_WEIGHT)
        total += weights[token]

    spare, buckets = as_words(ratios), weights + room
    if 0 < top_k < size:
        total = _keep_likeliest(gaps, weights, size, spare, buckets, top_k, False)
    if top_p < 1:
        mass = max(1, int(np.ceil(top_p * total)))
        total = _keep_likeliest(gaps, weights, size, spare, buckets, mass, True)
    least = int(min_p * FULL_WEIGHT)
    if least:
        for token in range(size):
            weights[token] *= weights[token] >= least
        total = _total(weights, size)
    return _token_at(weights, size, min(int(uniform * total), total - 1))


@inline
def _token_at(weights: Ints, size: int, cut: int) -> int:
    """The token whose share of the total weight holds `cut`."""
    token = 0
    while token + _RUN < size:
        passed = _total(weights + token, _RUN)
        if cut < passed:
            break
        cut, token = cut - passed, token + _RUN
    while cut >= weights[token]:
        cut, token = cut - weights[token], token + 1
    return token


@inline
def _total(weights: Ints, count: int) -> int:
    total = 0
    for index in range(count):
        total += weights[index]
    return total


@routine
def _keep_likeliest(
    gaps: Pointer, weights: Ints, size: int, close: Pointer, buckets: Ints, need: int, by_mass: bool
) -> int:
    """Keep the fewest likeliest tokens whose number or mass reaches `need`, and return their mass.

    There is no sort: the gap at the boundary is found digit by digit, from histograms. After the
    first digit, only the tokens that share it are looked at. They are listed in `close`.
    """
    _clear(buckets)
    for token in range(size):
        buckets[gaps[token] >> 2 * _DIGIT_BITS] += _share(weights[token], by_mass)
    boundary, need = _next_digit(buckets, need)
    count = 0
    for token in range(size):
        close[count] = token  # without a branch, which would often be mispredicted
        count += gaps[token] >> 2 * _DIGIT_BITS == boundary

    for shift in range(_DIGIT_BITS, -1, -_DIGIT_BITS):
        for index in range(count):
            gap, weight = gaps[close[index]] >> shift, weights[close[index]]
            if gap >> _DIGIT_BITS == boundary:
                buckets[gap & _BUCKETS - 1] += _share(weight, by_mass)
        digit, need = _next_digit(buckets, need)
        boundary = boundary << _DIGIT_BITS | digit

    for index in range(count):  # of those at the boundary, the lowest ids stay
        tied = close[index]
        if gaps[tied] == boundary and need > 0:
            need -= _share(weights[tied], by_mass)
        elif gaps[tied] == boundary:
            weights[tied] = 0
    total = 0
    for token in range(size):
        weights[token] *= gaps[token] <= boundary
        total += weights[token]
    return total


@inline
def _share(weight: int, by_mass: bool) -> int:
    return weight if by_mass else min(weight, 1)


@inline
def _next_digit(buckets: Ints, need: int) -> tuple[int, int]:
    """The bucket that meets `need`, and what the earlier ones leave of it. Empties them all."""
    digit = 0
    while digit < _BUCKETS - 1 and buckets[digit] < need:
        need, digit = need - buckets[digit], digit + 1
    _clear(buckets)
    return digit, need


@inline
def _clear(buckets: Ints) -> None:
    for digit in range(_BUCKETS):
        buckets[digit] = 0
