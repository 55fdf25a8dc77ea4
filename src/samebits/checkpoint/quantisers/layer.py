"""The tensors of one quantised layer, and the settings that describe them, checked as read."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from samebits.checkpoint.config import Config
from samebits.checkpoint.tensor_files import FLOATS, TensorFiles
from samebits.errors import CheckpointError
from samebits.util.arrays import IntArray, StoredArray

T = TypeVar("T")

WHOLE = 1 << 40
"""As the size of a group: all the inputs, or all the outputs."""

_WEIGHTS_AT_ONCE = 1 << 18  # so that the intermediate arrays stay in the processor's cache


@dataclass(frozen=True)
class Layer:
    files: TensorFiles
    prefix: str
    outputs: int
    inputs: int

    def stored_name(self, name: str) -> str:
        return self.prefix + name

    def __contains__(self, name: str) -> bool:
        return self.stored_name(name) in self.files

    def shape_of(self, name: str) -> tuple[int, ...]:
        return self.files.entry(self.stored_name(name)).shape

    def dtype_of(self, name: str) -> str:
        return self.files.entry(self.stored_name(name)).dtype

    def tensor(self, name: str, shape: tuple[int, ...] | None, *dtypes: str) -> StoredArray:
        return self.files.view(self.stored_name(name), shape, dtypes)

    def words(self, name: str, *shape: int) -> StoredArray:
        return self.tensor(name, shape, "I32").view(np.uint32)

    def scales(self, name: str, *shape: int) -> StoredArray:
        scales = self.tensor(name, shape, *FLOATS)
        if not np.isfinite(scales.astype(np.float32)).all():
            raise self.fault(name, "holds a value that is not finite")
        return scales

    def groups(self, size: int, name: str | None = None) -> IntArray:
        """Each input's group: as the tensor `name` has them, or else in order."""
        if name is None:
            return np.arange(self.inputs) // size
        groups, count = self.tensor(name, (self.inputs,), "I32", "I64"), pieces(self.inputs, size)
        if groups.min() < 0 or groups.max() >= count:
            raise self.fault(name, f"names a group outside 0 to {count - 1}")
        return groups

    def bands(self) -> Iterator[slice]:
        """The outputs, a few at a time. Each band starts at a whole word of any packing."""
        height = 32 * pieces(_WEIGHTS_AT_ONCE, 32 * self.inputs)
        return (
            slice(top, min(top + height, self.outputs)) for top in range(0, self.outputs, height)
        )

    def fault(self, name: str, problem: str) -> CheckpointError:
        return CheckpointError(f"{self.stored_name(name)} {problem}")


@dataclass(frozen=True)
class StackedLayer(Layer):
    """One expert's share of tensors that hold all experts'. `prefix` names what would be their
    `weight`, and the others' names go on from it, as in `down_proj_scale_inv`."""

    expert: int
    is_input_major: bool

    def stored_name(self, name: str) -> str:
        return self.prefix + name.removeprefix("weight")

    def shape_of(self, name: str) -> tuple[int, ...]:
        return self._as_stored(super().shape_of(name)[1:])

    def tensor(self, name: str, shape: tuple[int, ...] | None, *dtypes: str) -> StoredArray:
        count = max(self.expert + 1, *super().shape_of(name)[:1], 0)
        whole = None if shape is None else (count, *self._as_stored(shape))
        own: StoredArray = super().tensor(name, whole, *dtypes)[self.expert, ...]
        return own.T.copy() if self.is_input_major else own

    def _as_stored(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return shape[::-1] if self.is_input_major else shape


def pieces(count: int, size: int) -> int:
    return -(-count // size)


def choice(settings: Config, key: str, default: T, supported: Sequence[T]) -> T:
    """A setting that changes the arithmetic or the layout."""
    value = settings.values[key] if key in settings else default
    value = value.lower() if isinstance(value, str) else value
    if value not in supported:
        stated = settings if key in settings else Config({key: default}, settings.where)
        raise stated.fault(key, f"only {' or '.join(map(repr, supported))} is supported")
    return supported[supported.index(value)]


def refuse(settings: Config, **features: str) -> None:
    """Each key, if it is set, turns on a feature that is not implemented."""
    for key, feature in features.items():
        if settings.values.get(key):
            raise settings.fault(key, f"samebits does not support {feature}")


def group_size(settings: Config, default: int | None = None) -> int:
    if settings.integer("group_size", default) == -1:
        return WHOLE
    return settings.size("group_size", default, WHOLE)


def tile_size(settings: Config, key: str) -> tuple[int, int]:
    """The outputs and inputs that share a scale."""
    match settings.items(key, [128, 128]):
        case [int(height), int(width)] if height > 0 and width > 0:
            return min(height, WHOLE), min(width, WHOLE)
    raise settings.fault(key, "must be two positive integers")
