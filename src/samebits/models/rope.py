"""Rotary position tables, built on the host with the same bits for every back end."""

import math

import numpy as np

from samebits.checkpoint.config import Config
from samebits.util import portable_math
from samebits.util.arrays import FloatArray, IntArray


def rope_settings(config: Config, default_theta: float) -> Config:
    """The published layout (`rope_theta`, `rope_scaling`) or transformers 5's, as the latter."""
    given = config.section("rope_scaling" if "rope_scaling" in config else "rope_parameters")
    defaults = {
        "rope_theta": config.number("rope_theta", default_theta),
        "rope_type": given.text("type", "default"),
    }
    settings = Config({**defaults, **given.values}, given.where)
    if settings.text("rope_type") not in ("default", "linear", "llama3"):
        raise settings.fault("rope_type", "only 'default', 'linear' and 'llama3' are supported")
    if settings.number("rope_theta") <= 0:
        raise settings.fault("rope_theta", "must be positive")
    for place in (config, settings):
        if place.number("partial_rotary_factor", 1.0) != 1:
            raise place.fault("partial_rotary_factor", "only 1 is supported")
    return settings


def frequencies(settings: Config, head_dim: int) -> FloatArray:
    """Radians per position for each pair of channels, rounded to float32 as the references do."""
    theta = settings.number("rope_theta")
    exponents = np.arange(0, head_dim, 2, dtype=np.float32) / np.float32(head_dim)
    periods = [portable_math.power(theta, float(exponent)) for exponent in exponents]
    plain: FloatArray = np.reciprocal(np.array(periods, np.float32))
    if divisors := settings.items("frequency_divisors", []):  # how GGUF records any scaling
        plain = np.divide(plain, np.array(divisors, np.float32), dtype=np.float32)
    match settings.text("rope_type"):
        case "linear":
            return np.divide(plain, settings.number("factor"), dtype=np.float32)
        case "llama3":
            return np.array([_llama3(float(value), settings) for value in plain], np.float32)
    return plain


def _llama3(frequency: float, settings: Config) -> float:
    low, high = settings.number("low_freq_factor"), settings.number("high_freq_factor")
    turns = settings.size("original_max_position_embeddings") * frequency / (2 * math.pi)
    slowed = frequency / settings.number("factor")
    if turns >= high:
        return frequency
    if turns <= low:  # where low equals high, as in Scout, nothing is left to blend
        return slowed
    blend = (turns - low) / (high - low)
    return blend * frequency + (1 - blend) * slowed


def rotations(angles: FloatArray) -> FloatArray:
    """[rows, pairs] angles as the [rows, 2 * pairs] rotations that `Backend.rope` takes."""
    return np.concatenate(portable_math.cos_sin(angles), axis=1)


class RopeTable:
    """Rotations by position. It grows with use, since a context limit may be ten million."""

    def __init__(self, settings: Config, head_dim: int) -> None:
        self._frequencies = frequencies(settings, head_dim)
        self._table = np.empty((0, head_dim), np.float32)

    def __getitem__(self, positions: IntArray) -> FloatArray:
        known, needed = len(self._table), max(positions.tolist()) + 1
        if needed > known:
            new = np.arange(known, needed + max(256, needed // 8)).astype(np.float32)
            self._table = np.concatenate([self._table, rotations(new[:, None] * self._frequencies)])
        return self._table[positions]
