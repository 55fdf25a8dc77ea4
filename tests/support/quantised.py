"""Random weights in every block format, and the integer product written from its definition."""

import numpy as np

from samebits.audit.quantised_answers import FORMATS as FORMATS
from samebits.device.quantised.random_blocks import random_weight as random_weight


def _fma(a, b, c):
    return (a.astype(np.longdouble) * b + c).astype(np.float32)


def integer_product(x, weight):
    levels, steps, offsets = weight.unpack()
    x = x if weight.input_order is None else x[:, weight.input_order]
    runs = np.pad(x, ((0, 0), (0, levels[0].size - x.shape[1]))).reshape(len(x), -1, 32)
    peaks, largest = np.abs(runs).max(axis=2), np.float32(weight.format.largest_input)
    inverses = np.where(peaks < 2.0**-100, 0, largest / np.maximum(peaks, 2.0**-100))
    codes = (
        np.rint(runs * inverses[..., None]).astype(np.int64).reshape(len(x), -1, levels.shape[2])
    )
    scales = (peaks / largest).repeat(32 // levels.shape[2], axis=1)
    y = np.zeros((len(x), len(weight)), np.float32)
    for group in range(levels.shape[1]):
        own, scale = codes[:, group], scales[:, group, None]
        y = _fma((own @ levels[:, group].T).astype(np.float32) * scale, steps[:, group], y)
        if offsets is not None:
            y = _fma(
                own.sum(axis=1, keepdims=True).astype(np.float32) * scale, offsets[:, group], y
            )
    return y
