"""The constants of the portable arithmetic, for both back ends. Changing one changes bits."""

LOG2_E = 1.4426950408889634
LN_2 = 0.6931471805599453
ROOT_2 = 1.4142135623730951

PARTITION = 256
"""Attention folds keys into its softmax this many at a time, at absolute positions."""

EXP2_ROUNDER = float(3 << 22) + 127
"""Added to a float32, this rounds it to an integer n and leaves n + 127 in the lowest bits."""
EXP2_CUTOFF = -86.5
"""Below e^-60 the result is exactly 0, because subnormal products are many times slower."""

# Polynomials, from the highest power down.
EXP2 = (1.5453163e-4, 1.3390863e-3, 9.6180826e-3, 5.5503571e-2, 2.4022651e-1, 6.9314719e-1, 1.0)
"""2^f, for f within a half of 0."""
GELU_TANH = (0.07135481627260025, 1.5957691216057308)
"""In x^2: the argument of the sigmoid, over x."""
ERF = (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592)
"""In t = 1 / (1 + ERF_SLOPE * |x|), by Abramowitz and Stegun's formula 7.1.26."""
ERF_SLOPE = 0.3275911 * 0.7071067811865476

GATE_LIMIT, GATE_SLOPE = 7.0, 1.702
"""Of the activation `clamped`."""

FULL_WEIGHT = float(1 << 40)
"""The likeliest token's weight in a draw. Tokens 2^40 times rarer are never drawn."""
LARGEST_PENALISED = 1e37
SHARPEST = 1e30
"""The most that log2(e) / temperature may be."""

RULED_OUT = -1e30
"""The processed logit of a token that cannot be drawn. It is finite, so that it can be scored."""
