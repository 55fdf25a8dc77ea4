"""Our own exp, log and activations, and sums across lanes in one fixed order."""

import math
from typing import NamedTuple

from samebits.device import numerics
from samebits.device.cpu import simd
from samebits.device.cpu.compiler import inline
from samebits.device.cpu.native import Floats, Pointer
from samebits.device.cpu.simd import LANES, Vector, fma, if_less, lane, swap_lanes
from samebits.device.numerics import EXP2_CUTOFF, EXP2_ROUNDER, GATE_LIMIT, GATE_SLOPE, LOG2_E

INFINITY = math.inf

PLAIN, SILU, SIGMOID, GELU, GELU_TANH, TANH, CLAMPED = range(7)
_NAMES = (None, "silu", "sigmoid", "gelu", "gelu_tanh", "tanh", "clamped")
FUNCTIONS = {name: number for number, name in enumerate(_NAMES)}


class Rows(NamedTuple):
    start: Floats
    stride: int


@inline
def row_of(x: Rows, row: int) -> Floats:
    return x.start + row * x.stride


@inline
def _polynomial(x: Vector, coefficients: tuple[float, ...]) -> Vector:
    series = simd.splat(coefficients[0])
    for coefficient in coefficients[1:]:
        series = fma(x, series, coefficient)
    return series


@inline
def exp2(x: Vector) -> Vector:
    """2^x within 2e-7, for x up to 127. NaN stays NaN."""
    rounded = x + EXP2_ROUNDER
    series = _polynomial(x - (rounded - EXP2_ROUNDER), numerics.EXP2)
    return if_less(x, EXP2_CUTOFF, 0.0, series * simd.low_bits_as_exponent(rounded))


@inline
def log(x: float) -> float:
    """In float64, for finite x of at least 1."""
    halvings = 0
    while x > numerics.ROOT_2:
        x, halvings = x * 0.5, halvings + 1
    s = (x - 1.0) / (x + 1.0)
    series = 0.0
    for odd in range(15, 0, -2):  # log(x) = 2 atanh(s)
        series = series * s * s + 1.0 / odd
    return 2.0 * s * series + halvings * numerics.LN_2


@inline
def sigmoid(x: Vector) -> Vector:
    power = x * -LOG2_E
    return if_less(-EXP2_CUTOFF, power, 0.0, 1.0 / (1.0 + exp2(power)))


@inline
def gelu_tanh(x: Vector) -> Vector:
    return x * sigmoid(x * _polynomial(x * x, numerics.GELU_TANH))


@inline
def gelu(x: Vector) -> Vector:
    """With erf from Abramowitz and Stegun's formula 7.1.26, good to 1.5e-7."""
    t = 1.0 / fma(if_less(x, 0.0, 0.0 - x, x), numerics.ERF_SLOPE, 1.0)
    tail = t * _polynomial(t, numerics.ERF) * 0.5 * exp2(x * x * (-0.5 * LOG2_E))
    return x * if_less(x, 0.0, tail, 1.0 - tail)


@inline
def activate(x: Vector, function: int) -> Vector:
    if function == PLAIN:
        return x
    if function == SILU:
        return x * sigmoid(x)
    if function == SIGMOID:
        return sigmoid(x)
    if function == TANH:
        return sigmoid(x * 2.0) * 2.0 - 1.0
    return gelu(x) if function == GELU else gelu_tanh(x)


@inline
def clamp(x: Vector, low: float, high: float) -> Vector:
    return if_less(x, low, low, if_less(high, x, high, x))


@inline
def gated(gate: Vector, up: Vector, function: int) -> Vector:
    if function == CLAMPED:
        gate = if_less(GATE_LIMIT, gate, GATE_LIMIT, gate)
        return gate * sigmoid(gate * GATE_SLOPE) * (clamp(up, -GATE_LIMIT, GATE_LIMIT) + 1.0)
    return activate(gate, function) * up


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
    return x if count >= LANES else simd.keep_lanes((1 << count) - 1, x, fill)


@inline
def store_first(out: Floats, x: Vector, count: int) -> None:
    """Write no more than `count` lanes, since what follows may belong to another task."""
    if count >= LANES:
        simd.store(out, x)
    else:
        for index in range(count):
            out[index] = lane(x, index)


@inline
def copy_vectors(out: Pointer, source: Floats, count: int) -> None:
    """Copy `count` values, rounded up to whole vectors."""
    for start in range(0, count, LANES):
        simd.store(out + start, simd.load(source + start))
