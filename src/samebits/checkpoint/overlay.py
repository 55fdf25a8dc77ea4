"""A checkpoint with some of its tensors replaced."""

from collections.abc import Mapping

from samebits.checkpoint.tensors import Tensors
from samebits.errors import CheckpointError
from samebits.quantised.weight import Quantised, StoredWeight
from samebits.util.arrays import StoredArray

_CONTAINERS = ("model", "language_model", "text_model")


def plain_name(name: str) -> str:
    """A tensor's or module's name without the containers that differ between a checkpoint, each
    release of transformers, and each class that can load it."""
    kept = ".".join(part for part in name.split(".") if part not in _CONTAINERS)
    return kept.replace("vision_tower.vision_model.", "vision_tower.")


class Overlay:
    """The replacements must already have the shapes that the model reads."""

    def __init__(self, tensors: Tensors, replaced: Mapping[str, StoredWeight]) -> None:
        self._base: Tensors = tensors
        self._replaced = dict(replaced)
        if isinstance(tensors, Overlay):  # so that tensors that are replaced again are freed
            self._base, self._replaced = tensors._base, tensors._replaced | self._replaced

    def __contains__(self, name: str) -> bool:
        return name in self._replaced or name in self._base

    def has_prefix(self, prefix: str) -> bool:
        return self._base.has_prefix(prefix)

    def read(self, name: str, shape: tuple[int, ...]) -> StoredArray:
        if (own := self._replaced.get(name)) is None:
            return self._base.read(name, shape)
        values = own.dequantise() if isinstance(own, Quantised) else own
        if values.shape != shape:  # a family may try one layout and then another
            raise CheckpointError(f"{name} has shape {list(values.shape)}, not {list(shape)}")
        return values

    def read_weight(self, name: str, outputs: int, inputs: int) -> StoredWeight:
        own = self._replaced.get(name)
        return self._base.read_weight(name, outputs, inputs) if own is None else own
