"""A checkpoint that is read again while it runs, with some of its tensors replaced."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from samebits.checkpoint.tensor_files import unwrapped
from samebits.checkpoint.tensors import Tensors
from samebits.device.quantised.weight import Quantised, StoredWeight
from samebits.errors import CheckpointError
from samebits.util.arrays import StoredArray

_CONTAINERS = ("model", "language_model", "text_model", "multimodal_embedder")


def plain_name(name: str) -> str:
    """A tensor's or module's name without the containers that differ between a checkpoint, each
    release of transformers, and each class that can load it."""
    kept = ".".join(part for part in unwrapped(name).split(".") if part not in _CONTAINERS)
    kept = kept.replace("vision_embedder.", "embed_vision.")
    return kept.replace("vision_tower.vision_model.", "vision_tower.")


@dataclass(frozen=True)
class Overlay:
    """The replacements must already have the shapes that the model reads. A trainer may save over
    the files, whose new values must not be mixed with those loaded, so `states` has their own."""

    base: Tensors
    states: Mapping[Path, object] = field(default_factory=dict)
    replaced: Mapping[str, StoredWeight] = field(default_factory=dict)

    def with_tensors(self, tensors: Mapping[str, StoredWeight]) -> "Overlay":
        return Overlay(self.base, self.states, {**self.replaced, **tensors})

    def __contains__(self, name: str) -> bool:
        return name in self.replaced or name in self.base

    def __iter__(self) -> Iterator[str]:
        return iter(self.base)

    def read(self, name: str, shape: tuple[int, ...]) -> StoredArray:
        if (own := self.replaced.get(name)) is None:
            return self._unchanged(name).read(name, shape)
        values = own.dequantise() if isinstance(own, Quantised) else own
        if values.shape != shape:  # a family may try one layout and then another
            raise CheckpointError(f"{name} has shape {list(values.shape)}, not {list(shape)}")
        return values

    def read_weight(self, name: str, outputs: int, inputs: int) -> StoredWeight:
        own = self.replaced.get(name)
        return self._unchanged(name).read_weight(name, outputs, inputs) if own is None else own

    def _unchanged(self, name: str) -> Tensors:
        for file, state in self.states.items():
            if file_state(file) != state:
                raise CheckpointError(
                    f"{name} must be read again, but {file.name} has changed or gone since the "
                    "model was loaded. Load the model again"
                )
        return self.base


def file_state(file: Path) -> tuple[int, int] | None:
    try:
        status = file.stat()
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns
