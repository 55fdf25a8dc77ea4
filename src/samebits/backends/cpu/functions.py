"""Our own exp, log and activations, and sums across lanes in one fixed order."""

import math

from samebits.backends.cpu.compiler import inline
from samebits.backends.cpu.native import Floats, Pointer
from samebits.backends.cpu.simd import (
    LANES,
    Vector,
    fma,
    if_less,
    keep_lanes,
    lane,
    load,
    low_bits_as_exponent,
    store,
    swap_lanes,
)

INFINITY = math.inf
LOG2_E = 1.4426950408889634
_LN_2 = 0.6931471805599453
# Added to a float32, this rounds it to an integer n and leaves n + 127 in the lowest bits.
_ROUNDER = float(3 << 22) + 127
# Below e^-60 the result is exactly 0, because subnormal products are many times slower.
_EXP2_CUTOFF = -86.5

PLAIN, SILU, SIGMOID, GELU, GELU_TANH = range(5)
FUNCTIONS = {None: PLAIN, "silu": SILU, "sigmoid": SIGMOID, "gelu": GELU, "gelu_tanh": GELU_TANH}


@inline
def exp2(x: Vector) -> Vector:
    """2^x within 2e-7, for x up to 127. NaN stays NaN."""
    rounded = x + _ROUNDER
    f = x - (rounded - _ROUNDER)
    series = fma(f, 1.5453163e-04, 1.3390863e-03)
    series = fma(f, series, 9.6180826e-03)
    series = fma(f, series, 5.5503571e-02)
    series = fma(f, series, 2.4022651e-01)
    series = fma(f, series, 6.9314719e-01)
    return if_less(x, _EXP2_CUTOFF, 0.0, fma(f, series, 1.0) * low_bits_as_exponent(rounded))


@inline
def log(x: float) -> float:
    """In float64, for finite x of at least 1."""
    halvings = 0
    while x > 1.4142135623730951:
        x, halvings = x * 0.5, halvings + 1
    s = (x - 1.0) / (x + 1.0)
    series = 0.0
    for odd in range(15, 0, -2):  # log(x) = 2 atanh(s)
        series = series * s * s + 1.0 / odd
    return 2.0 * s * series + halvings * _LN_2


@inline
def sigmoid(x: Vector) -> Vector:
    power = x * -LOG2_E
    return if_less(-_EXP2_CUTOFF, power, 0.0, 1.0 / (1.0 + exp2(power)))


@inline
def gelu_tanh(x: Vector) -> Vector:
    return x * sigmoid(x * fma(x * x, 0.07135481627260025, 1.5957691216057308))


@inline
def gelu(x: Vector) -> Vector:
    """With erf from Abramowitz and Stegun's formula 7.1.26, good to 1.5e-7."""
    t = 1.0 / fma(if_less(x, 0.0, 0.0 - x, x), 0.3275911 * 0.7071067811865476, 1.0)
    series = fma(t, 1.061405429, -1.453152027)
    series = fma(t, series, 1.421413741)
    series = fma(t, series, -0.284496736)
    series = fma(t, series, 0.254829592)
    tail = t * series * 0.5 * exp2(x * x * (-0.5 * LOG2_E))
    return x * if_less(x, 0.0, tail, 1.0 - tail)


@inline
def activate(x: Vector, function: int) -> Vector:
    if function == PLAIN:
        return x
    if function == SILU:
        return x * sigmoid(x)
    if function == SIGMOID:
        return sigmoid(x)
    return gelu(x) if function == GELU else gelu_tanh(x)


@inline
def larger(a: Vector, b: Vector) -> Vector:
    return if_less(a, b, b, a)


@inline
def lane_sum(x: Vector) -> float:
    x = x + swap_lanes(x, 8)
    x = x + swap_lanes(x, 4)
    x = x + swap_lanes(x, 2)
    total: float = lane(x + swap_lanes(x, 1), 0)
    return total


@inline
def lane_max(x: Vector) -> float:
    x = larger(x, swap_lanes(x, 8))
    x = larger(x, swap_lanes(x, 4))
    x = larger(x, swap_lanes(x, 2))
    largest: float = lane(larger(x, swap_lanes(x, 1)), 0)
    return largest


@inline
def first_lanes(x: Vector, count: int, fill: float) -> Vector:
    """`x` with `fill` in the lanes from `count` on."""
    return x if count >= LANES else keep_lanes((1 << count) - 1, x, fill)


@inline
def store_first(out: Floats, x: Vector, count: int) -> None:
    """Write no more than `count` lanes, since what follows may belong to another task."""
    if count >= LANES:
        store(out, x)
    else:
        for index in range(count):
            out[index] = lane(x, index)


@inline
def copy_vectors(out: Pointer, source: Floats, count: int) -> None:
    """Copy `count` values, rounded up to whole vectors."""
    for start in range(0, count, LANES):
        store(out + start, load(source + start))
