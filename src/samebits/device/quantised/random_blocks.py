"""Weights of random blocks in any format, for checking kernels."""

import hashlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

from samebits.device.quantised.formats import NARROW, Format
from samebits.device.quantised.weight import FLOAT_TYPES, Quantised


def hash_bytes(label: str, count: int) -> bytes:
    """Noise that every machine makes alike."""
    return hashlib.shake_256(label.encode()).digest(count)


def write_factors(
    kind: Format, blocks: NDArray[np.uint8], byte: int, factors: NDArray[Any]
) -> None:
    """Write `factors`, [outputs, blocks, 1], as the d or m that lies at this byte of each block."""
    if kind.d_type == "exponent":  # which has no sign
        factors = np.frexp(factors)[1] + 127
    stored = factors.astype(FLOAT_TYPES[kind.d_type]).view(np.uint8)
    blocks[..., byte : byte + stored.shape[-1]] = stored


def random_weight(
    kind: Format, outputs: int, inputs: int, seed: int = 0, gain: float = 1.0
) -> Quantised:
    """Every bit is random but those of d and m, which make the values about gain / sqrt(inputs)."""
    rng, count = np.random.default_rng([seed, outputs, inputs]), -(-inputs // kind.weights)
    blocks = rng.integers(0, 256, (outputs, count, kind.size), np.uint8)
    if kind.floats and kind.bits == 8:
        blocks[blocks & 0x7F == 0x7F] = 0  # NaN
    if kind is NARROW:
        blocks[..., 4:] = blocks[..., 4:] % 127 + (kind.zero - 63)

    def of_size(size: float) -> Quantised:
        for byte in sorted({kind.d} if kind.m is None else {kind.d, kind.m}):
            sizes = rng.uniform(0.5, 1.5, (outputs, count, 1))
            write_factors(kind, blocks, byte, sizes * rng.choice([-size, size], count)[:, None])
        return Quantised(kind, blocks.reshape(outputs, -1), inputs)

    spread = np.sqrt(np.mean(of_size(1).dequantise() ** 2))
    return of_size(gain / spread / np.sqrt(inputs))
