"""Random weights in every block format, and the integer product written from its definition."""

import numpy as np

from samebits.audit.quantised_answers import FORMATS as FORMATS
from samebits.quantised.weight import FLOAT_TYPES, Quantised


def random_weight(kind, outputs, inputs, seed=0):
    """Every bit is random but those of d and m, which make the values about 1 / sqrt(inputs)."""
    rng, count = np.random.default_rng([seed, outputs, inputs]), -(-inputs // kind.weights)
    blocks = rng.integers(0, 256, (outputs, count, kind.size), np.uint8)
    if kind.floats and kind.bits == 8:
        blocks[blocks & 0x7F == 0x7F] = 0  # NaN

    def with_factors(size):
        for byte in {kind.d, kind.m} - {None}:
            factors = (
                rng.uniform(0.5, 1.5, (outputs, count, 1))
                * rng.choice([-size, size], count)[:, None]
            )
            stored = factors.astype(FLOAT_TYPES[kind.d_type]).view(np.uint8)
            blocks[..., byte : byte + stored.shape[-1]] = stored
        return Quantised(kind, blocks.reshape(outputs, -1), inputs)

    spread = np.sqrt(np.mean(with_factors(1).dequantise() ** 2))
    return with_factors(1 / spread / np.sqrt(inputs))


def _fma(a, b, c):
    return (a.astype(np.longdouble) * b + c).astype(np.float32)


def integer_product(x, weight):
    levels, steps, offsets = weight.unpack()
    x = x if weight.input_order is None else x[:, weight.input_order]
    runs = np.pad(x, ((0, 0), (0, levels[0].size - x.shape[1]))).reshape(len(x), -1, 32)
    peaks = np.abs(runs).max(axis=2)
    inverses = np.where(peaks < 2.0**-100, 0, np.float32(127) / np.maximum(peaks, 2.0**-100))
    codes = (
        np.rint(runs * inverses[..., None]).astype(np.int64).reshape(len(x), -1, levels.shape[2])
    )
    scales = (peaks / np.float32(127)).repeat(32 // levels.shape[2], axis=1)
    y = np.zeros((len(x), len(weight)), np.float32)
    for group in range(levels.shape[1]):
        own, scale = codes[:, group], scales[:, group, None]
        y = _fma((own @ levels[:, group].T).astype(np.float32) * scale, steps[:, group], y)
        if offsets is not None:
            y = _fma(
                own.sum(axis=1, keepdims=True).astype(np.float32) * scale, offsets[:, group], y
            )
    return y
