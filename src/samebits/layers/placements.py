"""What loading made of each tensor, so that adapters and new weights can find their places."""

from collections import Counter
from collections.abc import Callable, Collection, Hashable
from dataclasses import dataclass, field

from samebits.layers.linear import Linear
from samebits.util.arrays import IntArray


@dataclass(frozen=True)
class Place:
    """Where a linear layer or a table went: into one of the parts of a matrix."""

    matrix: Linear
    part: int
    parts: int
    output_order: IntArray | slice
    input_order: IntArray | slice
    made_int8: bool


@dataclass
class Placements:
    """With an `earlier` load of the same model, matrices that have not `changed` are shared. Those
    that are `ready` are not loaded at all."""

    earlier: "Placements | None" = None
    changed: Collection[str] = ()
    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)  # of every tensor read
    places: dict[str, Place] = field(default_factory=dict)  # by the weight's name
    matrices: dict[Hashable, Linear] = field(default_factory=dict)
    ready: dict[Hashable, Linear] = field(default_factory=dict)
    unread: tuple[str, ...] = ()  # the prefixes of modules that are never run
    _counts: Counter[tuple[str, ...]] = field(default_factory=Counter)

    def matrix(self, prefixes: tuple[str, ...], load: Callable[[], Linear]) -> Linear:
        """The next matrix that is made from tensors whose names start with these."""
        key = prefixes, self._counts[prefixes]
        self._counts[prefixes] += 1
        known = self.earlier.matrices if self.earlier else {}
        is_shared = key in known and not any(name.startswith(prefixes) for name in self.changed)
        found = known[key] if is_shared else self.ready.pop(key, None)
        self.matrices[key] = found or load()
        return self.matrices[key]

    def close(self) -> None:
        """Let go of the earlier load, whose replaced matrices can then be freed."""
        if self.earlier:
            self.shapes = self.earlier.shapes | self.shapes
        self.earlier, self.changed = None, ()
