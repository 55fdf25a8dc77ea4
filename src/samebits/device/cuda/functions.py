"""The CPU's exp, log, activations and sums, rounding for rounding.

Triton's `/` and `sqrt` are approximate in float32 and exact in float64. `tl.sum` may group its
terms in any way, so on floats it is only ever given two.
"""

import triton
import triton.language as tl

from samebits.device import numerics
from samebits.device.cuda import interpreter
from samebits.device.cuda.device_io import interpreted_as

LANES = tl.constexpr(16)
LOG2_E = tl.constexpr(numerics.LOG2_E)
_LN_2, _ROOT_2 = tl.constexpr(numerics.LN_2), tl.constexpr(numerics.ROOT_2)
_ROUNDER, _CUTOFF = tl.constexpr(numerics.EXP2_ROUNDER), tl.constexpr(numerics.EXP2_CUTOFF)
_EXP2, _GELU_TANH = tl.constexpr(numerics.EXP2), tl.constexpr(numerics.GELU_TANH)
_ERF, _ERF_SLOPE = tl.constexpr(numerics.ERF), tl.constexpr(numerics.ERF_SLOPE)
_GATE_LIMIT, _GATE_SLOPE = tl.constexpr(numerics.GATE_LIMIT), tl.constexpr(numerics.GATE_SLOPE)


@interpreted_as(interpreter.chain)
@triton.jit
def chain(left, right, total):
    """`total + left @ right` in float32, as one chain of fused multiply-adds over k, ascending.

    Triton promises no order, but compiles such a product to that chain. It is also the one way to
    take a tensor's elements in turn. It needs k of at least 16, so callers pad with zeros.
    """
    return tl.dot(left, right, total, input_precision="ieee")


@triton.jit
def chain_each(left, right, total):
    """A chain of its own for each of `total`'s values: the operands are [values, k]."""
    return tl.reshape(chain(left[:, None, :], right[:, :, None], total[:, None, None]), total.shape)


@triton.jit
def lane_sum(x):
    """[rows, LANES] to [rows], by halves."""
    for level in tl.static_range(1, 5):
        x = tl.sum(tl.reshape(x, (x.shape[0], 2, LANES >> level)), 1)
    return tl.reshape(x, (x.shape[0],))


@triton.jit
def exp2(x):
    rounded = x + _ROUNDER
    f = x - (rounded - _ROUNDER)
    series = tl.fma(f, _EXP2[0], _EXP2[1])
    for term in tl.static_range(2, 7):
        series = tl.fma(f, series, _EXP2[term])
    power = (rounded.to(tl.int32, bitcast=True) << 23).to(tl.float32, bitcast=True)
    return tl.where(x < _CUTOFF, 0.0, series * power)


@triton.jit
def log(x):
    """Of a float64 from 1 to 2^64. Anything else gives some number, and soon."""
    halvings = 0
    while (x > tl.full((), _ROOT_2, tl.float64)) & (halvings < 64):
        x, halvings = x * 0.5, halvings + 1
    s = (x - 1.0) / (x + 1.0)
    series = tl.full((), 0.0, tl.float64)
    for odd in tl.static_range(15, 0, -2):
        series = series * s * s + tl.full((), 1.0 / odd, tl.float64)
    return 2.0 * s * series + tl.cast(halvings, tl.float64) * tl.full((), _LN_2, tl.float64)


@triton.jit
def sigmoid(x, PORTABLE: tl.constexpr):
    if PORTABLE:
        power = x * -LOG2_E
        result = tl.where(power > -_CUTOFF, 0.0, tl.div_rn(1.0, 1.0 + exp2(power)))
    else:
        result = tl.sigmoid(x)
    return result


@triton.jit
def activate(x, FUNCTION: tl.constexpr, PORTABLE: tl.constexpr):
    if FUNCTION == "sigmoid":
        x = sigmoid(x, PORTABLE)
    if FUNCTION == "silu":
        x *= sigmoid(x, PORTABLE)
    if FUNCTION == "tanh":
        x = sigmoid(x * 2.0, PORTABLE) * 2.0 - 1.0
    if FUNCTION == "gelu":
        x = _gelu(x) if PORTABLE else 0.5 * x * (1 + tl.erf(x * 0.7071067811865476))
    if FUNCTION == "gelu_tanh":  # (1 + tanh(u)) / 2 is sigmoid(2u)
        if PORTABLE:
            x *= sigmoid(x * tl.fma(x * x, _GELU_TANH[0], _GELU_TANH[1]), True)
        else:
            x *= tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    return x


@triton.jit
def clamp(x, low, high):
    return tl.where(x < low, low, tl.where(x > high, high, x))


@triton.jit
def gated(gate, up, FUNCTION: tl.constexpr, PORTABLE: tl.constexpr):
    if FUNCTION == "clamped":
        gate = tl.where(gate > _GATE_LIMIT, _GATE_LIMIT, gate)
        gate *= sigmoid(gate * _GATE_SLOPE, PORTABLE)
        up = clamp(up, -_GATE_LIMIT, _GATE_LIMIT) + 1.0
    return activate(gate, FUNCTION, PORTABLE) * up


@triton.jit
def _gelu(x):
    t = tl.div_rn(1.0, tl.fma(tl.abs(x), _ERF_SLOPE, 1.0))
    series = tl.fma(t, _ERF[0], _ERF[1])
    for term in tl.static_range(2, 5):
        series = tl.fma(t, series, _ERF[term])
    tail = t * series * 0.5 * exp2(x * x * (-0.5 * LOG2_E))
    return x * tl.where(x < 0, tail, 1.0 - tail)


@triton.jit
def add_scaled(x, y, scale, PORTABLE: tl.constexpr):
    return tl.fma(y, scale, x) if PORTABLE else x + y * scale
