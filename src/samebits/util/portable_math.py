"""Transcendental functions for constants and tables, with the same bits on every machine.

libm and NumPy differ between platforms in the last place. Scalars go through `decimal`, which is
integer arithmetic; arrays use only +, -, * and /, which IEEE 754 defines exactly.
"""

import math
from decimal import Context, Decimal

import numpy as np

from samebits.util.arrays import FloatArray

_DECIMAL = Context(prec=40)

# pi/2 in three parts. The first two have 24 bits, so their multiples below 2**29 are exact.
_HALF_PI = (1.570796251296997, 7.549789415861596e-08, 5.390302858158119e-15)
_SINE = [(-1) ** k / math.factorial(2 * k + 1) for k in range(8)]
_COSINE = [(-1) ** k / math.factorial(2 * k) for k in range(8)]


def log(x: float) -> float:
    return float(_DECIMAL.ln(Decimal(x)))


def exp(x: float) -> float:
    return float(_DECIMAL.exp(Decimal(x)))


def power(base: float, exponent: float) -> float:
    return float(_DECIMAL.exp(_DECIMAL.multiply(_DECIMAL.ln(Decimal(base)), Decimal(exponent))))


def tanh(x: float) -> float:
    growth = _DECIMAL.exp(Decimal(2 * max(-40.0, min(x, 40.0))))
    return float(_DECIMAL.divide(_DECIMAL.subtract(growth, 1), _DECIMAL.add(growth, 1)))


def tanh_of_each(values: FloatArray) -> FloatArray:
    """Computed in float64 and rounded once."""
    small = np.clip(values.astype(np.float64), -20, 20) / 32
    growth = np.zeros_like(small)  # exp(2 x) - 1, at first of x / 64
    for order in range(16, 0, -1):
        growth = (growth + 1) * small / order
    for _ in range(6):
        growth *= growth + 2
    return (growth / (growth + 2)).astype(np.float32)


def cos_sin(angles: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Cosines and sines of float32 angles, computed in float64 and rounded once."""
    rest = angles.astype(np.float64)
    quarter_turns = np.rint(rest * (2 / math.pi))
    for part in _HALF_PI:
        rest = rest - quarter_turns * part
    square = rest * rest
    sine, cosine = np.zeros_like(rest), np.zeros_like(rest)
    for sine_term, cosine_term in zip(_SINE[::-1], _COSINE[::-1], strict=True):
        sine = sine * square + sine_term
        cosine = cosine * square + cosine_term
    sine = sine * rest
    quadrant = quarter_turns.astype(np.int64) % 4
    return (
        np.choose(quadrant, [cosine, -sine, -cosine, sine]).astype(np.float32),
        np.choose(quadrant, [sine, cosine, -sine, -cosine]).astype(np.float32),
    )
