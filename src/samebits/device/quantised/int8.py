"""Quantising a weight as it loads, to the blocks of llama.cpp's Q8_0 or to narrow ones."""

import numpy as np

from samebits.device.quantised.formats import GGUF, NARROW, NARROW_SUM, RUN
from samebits.device.quantised.weight import Quantised
from samebits.util.arrays import FloatArray, StoredArray

_BLOCK = np.dtype([("d", np.float16), ("codes", np.int8, RUN)])
_VALUES_AT_ONCE = 1 << 16  # so that the intermediate arrays stay in the processor's cache


def to_int8(weight: StoredArray) -> Quantised:
    outputs, inputs = weight.shape
    blocks = np.empty((outputs, -(-inputs // RUN)), _BLOCK)
    rows = _VALUES_AT_ONCE // inputs + 1
    for top in range(0, outputs, rows):
        own = blocks[top : top + rows]
        values = np.zeros((len(own), own.shape[1] * RUN), np.float32)
        values[:, :inputs] = weight[top : top + rows]
        runs = values.reshape(*own.shape, RUN)
        with np.errstate(all="ignore"):  # a weight that is not finite leaves a d that is not
            d = np.abs(runs).max(axis=2, keepdims=True) / np.float32(127)
            runs *= np.where(np.isfinite(1 / d), 1 / d, 0)
            runs += np.copysign(np.nextafter(np.float32(0.5), 0), runs)  # ties go away from zero
            own["d"], own["codes"] = d[..., 0], runs
    return Quantised(GGUF["Q8_0"], blocks.view(np.uint8), inputs)


def to_narrow(weight: StoredArray) -> Quantised:
    """For inputs that have been through `Backend.mix_runs`."""
    outputs, inputs = weight.shape
    whole, values = inputs // RUN * RUN, np.zeros((outputs, -(-inputs // RUN) * RUN), np.float32)
    values[:, :inputs] = weight
    blocks = np.empty(
        (outputs, values.shape[1] // RUN), [("d", np.float32), ("codes", np.uint8, RUN)]
    )
    with np.errstate(all="ignore"):  # a weight that is not finite leaves a d that is not
        # Mixing twice gives RUN times as much.
        values[:, :whole] = _mixed(values[:, :whole]) / np.float32(RUN)
        runs = values.reshape(*blocks.shape, RUN)
        sizes = np.abs(runs).reshape(*blocks.shape, 2, 4, 2, 2)  # [..., half, j, eight, pair]
        sums = sum(sizes[..., j, :, pair] for j in range(4) for pair in range(2))
        room = np.float32(NARROW_SUM - 4)  # rounding can add a half to each of the eight
        d = np.maximum(np.abs(runs).max(axis=2) / np.float32(127), np.max(sums, axis=(2, 3)) / room)
        runs *= np.where(np.isfinite(1 / d), 1 / d, 0)[..., None]
        blocks["d"], blocks["codes"] = d, np.rint(runs) + NARROW.zero
    return Quantised(NARROW, blocks.view(np.uint8), inputs)


def _mixed(values: FloatArray) -> FloatArray:
    x = values
    for distance in (1, 2, 4, 8, 16):
        pairs = x.reshape(-1, 2, distance)
        x = np.stack([pairs[:, 0] + pairs[:, 1], pairs[:, 0] - pairs[:, 1]], axis=1)
    return x.reshape(values.shape)
