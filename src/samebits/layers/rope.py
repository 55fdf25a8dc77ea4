"""Rotary position tables, built on the host with the same bits for every back end."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from samebits.checkpoint.config import Config
from samebits.util import portable_math
from samebits.util.arrays import FloatArray, IntArray

_TYPES = ("default", "linear", "llama3", "yarn")
_KNOWN_KEYS = (
    "rope_type type rope_theta partial_rotary_factor frequency_divisors factor low_freq_factor "
    "high_freq_factor max_position_embeddings original_max_position_embeddings beta_fast beta_slow "
    "truncate mscale mscale_all_dim attention_factor attn_factor extrapolation_factor finetuned "
    "mrope_section mrope_interleaved llama_4_scaling_beta"
)


def rope_settings(
    config: Config,
    default_theta: float,
    *,
    layer_type: str | None = None,
    partial: float | None = None,
    sections: Sequence[int] | None = None,
    interleaved: bool = True,
    proportional: bool = False,
) -> Config:
    """The published layout (`rope_theta`, `rope_scaling`) or transformers 5's, as the latter.

    A family asks for what it implements. `layer_type` picks one of the ropes that a config keeps
    by type of layer; `partial` and `sections` are its defaults for `partial_rotary_factor` and
    `mrope_section`. The three axes take a head's pairs in turn if `interleaved`, or else in runs.
    In `proportional` rope only a part of the pairs turn, at the whole head's frequencies.
    """
    given, theta_key = _given(config, layer_type)
    settings = Config(
        {
            "rope_theta": config.number(theta_key, default_theta),
            "rope_type": given.text("type", "default"),
            "partial_rotary_factor": config.number("partial_rotary_factor", partial or 1.0),
            "max_position_embeddings": config.values.get("max_position_embeddings"),
            **{key: value for key, value in given.values.items() if value is not None},
            "mrope_section": sections and given.items("mrope_section", list(sections)),
        },
        given.where,
    )
    if not interleaved:
        settings = settings.with_defaults({"mrope_interleaved": False})
        if settings.text("rope_type") == "mrope":  # as the first such models name the default
            settings = settings.with_values(rope_type="default")
    settings.choice("rope_type", _TYPES + ("proportional",) * proportional)
    if settings.text("rope_type") == "proportional":
        partial = 1.0
    settings.choice("extrapolation_factor", [1])
    settings.choice("mrope_interleaved", [interleaved])
    config.choice("rope_interleaved", [False])
    for key in given.values:
        if key in given and key not in _KNOWN_KEYS.split():
            raise given.fault(key, "that key is not supported")
    if settings.text("rope_type") == "yarn":  # transformers would let a second one win
        config.choice("original_max_position_embeddings", [original_length(settings)])
    if settings.number("rope_theta") <= 0:
        raise settings.fault("rope_theta", "must be positive")
    for place in (config, given):
        if partial is None and place.number("partial_rotary_factor", 1.0) != 1:
            raise place.fault("partial_rotary_factor", "only 1 is supported")
        if not 0 < place.number("partial_rotary_factor", 1.0) <= 1:
            raise place.fault("partial_rotary_factor", "must be above 0 and at most 1")
    if sections and [type(each) for each in settings.items("mrope_section")] != [int] * 3:
        raise settings.fault("mrope_section", "must be three integers")
    return settings


def _given(config: Config, layer_type: str | None) -> tuple[Config, str]:
    """The config's section on this rope, and the key under which older configs have its theta."""
    parameters = config.section("rope_parameters")
    if layer_type == "sliding_attention":  # `rope_scaling` is not for these layers
        return parameters.section(layer_type), "rope_local_base_freq"
    if layer_type:
        values = {**parameters.section(layer_type).values, **config.section("rope_scaling").values}
        return Config(values, f"the rope of {layer_type} in {config.where}"), "rope_theta"
    if any(isinstance(value, dict) for value in parameters.values.values()):
        raise config.fault("rope_parameters", "this architecture has one rope for all layers")
    return config.section("rope_scaling") if "rope_scaling" in config else parameters, "rope_theta"


def turning_channels(settings: Config, head_dim: int) -> int:
    """How many of a head's channels turn. The checkpoint has them first, in halves."""
    channels = int(head_dim * settings.number("partial_rotary_factor"))
    if not channels or channels % 2:
        raise settings.fault("partial_rotary_factor", f"must leave whole pairs of {head_dim}")
    return channels


def frequencies(settings: Config, channels: int) -> FloatArray:
    """Radians per position for each pair of channels, rounded to float32 as the references do."""
    theta = settings.number("rope_theta")
    exponents = np.arange(0, channels, 2, dtype=np.float32) / np.float32(channels)
    periods = [portable_math.power(theta, float(exponent)) for exponent in exponents]
    plain: FloatArray = np.reciprocal(np.array(periods, np.float32))
    if divisors := settings.items("frequency_divisors", []):  # how GGUF records Llama 3's scaling
        plain = np.divide(plain, np.array(divisors, np.float32), dtype=np.float32)
    match settings.text("rope_type"):
        case "linear":
            return np.divide(plain, settings.number("factor"), dtype=np.float32)
        case "proportional":
            return np.divide(plain, settings.number("factor", 1.0), dtype=np.float32)
        case "llama3":
            return np.array([_llama3(float(value), settings) for value in plain], np.float32)
        case "yarn":
            return _yarn(np.array(periods, np.float32), settings)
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


def original_length(settings: Config) -> int:
    """The context that the model was trained with before YaRN stretched it."""
    key = "original_max_position_embeddings"
    return settings.size(key if key in settings else "max_position_embeddings")


def _yarn_factor(settings: Config) -> float:
    if "factor" not in settings:
        return settings.size("max_position_embeddings") / original_length(settings)
    if settings.number("factor") <= 0:
        raise settings.fault("factor", "must be positive")
    return settings.number("factor")


def context_length(config: Config) -> int:
    """People switch YaRN on to stretch the context, and leave the config's own limit as it was."""
    limit = config.size("max_position_embeddings")
    given = config.section("rope_scaling" if "rope_scaling" in config else "rope_parameters")
    if given.text("rope_type", given.text("type", "default")) != "yarn":
        return limit
    settings = given.with_defaults({"max_position_embeddings": limit})
    return max(limit, int(original_length(settings) * _yarn_factor(settings)))


def _yarn(periods: FloatArray, settings: Config) -> FloatArray:
    """Pairs that turn often within the original context stay, and those that seldom do slow."""
    pairs, log = len(periods), portable_math.log
    if settings.number("rope_theta") <= 1:
        raise settings.fault("rope_theta", "YaRN needs more than 1")

    def pair_that_turns(key: str, default: float) -> float:
        if (turns := settings.number(key, default) or default) < 0:
            raise settings.fault(key, "must be positive")
        period = original_length(settings) / (turns * 2 * math.pi)
        return pairs * log(period) / log(settings.number("rope_theta"))

    low, high = pair_that_turns("beta_fast", 32.0), pair_that_turns("beta_slow", 1.0)
    if settings.flag("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, 2 * pairs - 1)
    ramp = (np.arange(pairs, dtype=np.float32) - np.float32(low)) / np.float32(high - low or 0.001)
    kept = 1 - ramp.clip(0, 1)
    slowed = 1 / (np.float32(_yarn_factor(settings)) * periods)
    return np.asarray(slowed * (1 - kept) + 1 / periods * kept, np.float32)


def _magnitude(settings: Config) -> float:
    """YaRN lengthens queries and keys as it turns them, which sharpens attention.
    `attention_factor` replaces that magnitude, and `attn_factor` multiplies it."""
    if settings.text("rope_type") != "yarn":
        return 1.0
    growth = 0.1 * portable_math.log(max(_yarn_factor(settings), 1.0))
    own, shared = settings.number("mscale", 0.0), settings.number("mscale_all_dim", 0.0)
    usual = (1 + own * growth) / (1 + shared * growth) if own and shared else 1 + growth
    return settings.number("attention_factor", usual * settings.number("attn_factor", 1.0))


def rotations(angles: FloatArray) -> FloatArray:
    """[rows, pairs] angles as the [rows, 2 * pairs] rotations that `Backend.rope` takes."""
    return np.concatenate(portable_math.cos_sin(angles), axis=1)


def _axes(settings: Config, pairs: int) -> IntArray:
    """Whether each pair of channels turns by time (0), row (1) or column (2)."""
    sections = settings.items("mrope_section", [])
    if not settings.flag("mrope_interleaved", True):
        if min(sections) < 0 or sum(sections) != pairs:
            raise settings.fault("mrope_section", f"must share out a head's {pairs} pairs")
        return np.repeat(np.arange(3), sections)
    axes = np.zeros(pairs, np.int64)
    for axis, count in enumerate(sections):
        axes[axis : 3 * count : 3] = axis
    return axes


class RopeTable:
    """Rotations by position. It grows with use, since a context limit may be ten million.

    Where only some channels turn, their pairs come first, and the others have cosine 1 and sine 0.
    """

    def __init__(self, settings: Config, head_dim: int) -> None:
        self.settings = settings
        channels = turning_channels(settings, head_dim)
        is_proportional = settings.text("rope_type") == "proportional"
        turning = frequencies(settings, head_dim if is_proportional else channels)[: channels // 2]
        still = (0, head_dim // 2 - len(turning))
        self._frequencies = np.pad(turning, still)
        magnitudes = np.full(len(turning), _magnitude(settings), np.float32)
        self._magnitudes = np.tile(np.pad(magnitudes, still, constant_values=1), 2)
        self._axes = np.tile(_axes(settings, head_dim // 2), 2)
        self._table = np.empty((0, head_dim), np.float32)

    def __getitem__(self, positions: IntArray) -> FloatArray:
        """[rows] positions, or [rows, 3] of time, row and column, to [rows, head_dim]."""
        known, needed = len(self._table), max(positions.ravel().tolist()) + 1
        if needed > known:
            new = np.arange(known, needed + max(256, needed // 8)).astype(np.float32)
            more = rotations(new[:, None] * self._frequencies) * self._magnitudes
            self._table = np.concatenate([self._table, more])
        if positions.ndim == 1:
            return self._table[positions]
        return np.take_along_axis(self._table, positions[:, self._axes], axis=0)


@dataclass(frozen=True)
class QueryGrowth:
    """Queries grow with the logarithm of the number of whole `period`s before them."""

    period: float
    strength: float
    first_position: int = 0

    def factors(self, positions: IntArray) -> FloatArray:
        floors = ((positions + self.first_position) // self.period).tolist()
        return np.array([[1 + self.strength * _log1p(floor)] for floor in floors], np.float32)


@functools.cache
def _log1p(x: float) -> float:
    return portable_math.log(1 + x)
