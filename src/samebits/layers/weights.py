"""Checkpoint tensors by name, loaded onto a back end."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from samebits.checkpoint.tensors import Tensors
from samebits.device.protocol import Backend, Tensor
from samebits.device.quantised.int8 import to_int8, to_narrow
from samebits.device.quantised.weight import Quantised, StoredWeight
from samebits.errors import CheckpointError
from samebits.layers.linear import Linear
from samebits.layers.placements import Place, Placements
from samebits.util import portable_math
from samebits.util.arrays import FloatArray, IntArray, StoredArray

_AS_STORED = slice(None)
_STACK = re.compile(r".*?\.(?=\d+\.)")  # a name up to its first number, as in model.layers.


@dataclass(frozen=True)
class Weights:
    """The tensors under one prefix: `weights["mlp"]` is those under `mlp.`."""

    files: Tensors
    backend: Backend
    makes_int8: bool = False
    full_precision: bool = False
    predicts_tokens: bool = True  # otherwise no head is loaded
    narrow: bool = False  # if it makes int8, then `to_narrow`'s, which takes no adapter
    prefix: str = ""
    depth: float = 0.0
    placements: Placements = field(default_factory=Placements)

    def __getitem__(self, name: str) -> Self:
        return replace(self, prefix=f"{self.prefix}{name}.") if name else self

    def __contains__(self, name: str) -> bool:
        return self.prefix + name in self.files

    def exists(self) -> bool:
        return any(name.startswith(self.prefix) for name in self.files)

    def first_of(self, *names: str) -> Self:
        """The first prefix that the checkpoint uses, where layouts differ. "" is this one."""
        used = (name for name in names if self[name].exists())
        return self[next(used, names[0])]

    def at_depth(self, depth: float) -> Self:
        return replace(self, depth=depth)

    def read(self, name: str, *shape: int) -> StoredArray:
        self.placements.shapes[self.prefix + name] = shape
        return self.files.read(self.prefix + name, shape)

    def as_stored(self) -> Self:
        """For what is small and sensitive, such as a router: it is never quantised on loading."""
        return replace(self, makes_int8=False)

    def weight(self, name: str, outputs: int, inputs: int) -> StoredWeight:
        self.placements.shapes[self.prefix + name] = outputs, inputs
        return self.files.read_weight(self.prefix + name, outputs, inputs)

    def floats(self, name: str, *shape: int) -> FloatArray:
        return self.read(name, *shape).astype(np.float32)

    def vector(self, name: str, width: int) -> Tensor:
        return self.backend.tensor(self.floats(name, width)[None], self.depth)

    def gate(self, name: str) -> float:
        return portable_math.tanh(float(self.floats(name, 1)[0]))

    def matrix(
        self,
        parts: Sequence[StoredWeight] | Callable[[], Sequence[StoredWeight]],
        bias: FloatArray | None = None,
        *,
        gated: bool = False,
    ) -> Linear:
        """Of parts that come from tensors under this prefix. A function that reads them is not
        called if the matrix is already packed."""
        return self.placements.matrix(
            (self.prefix,), lambda: self._load(parts() if callable(parts) else parts, bias, gated)
        )

    def table(self, name: str, rows: int, width: int) -> Linear:
        """For `Linear.embed`, which reads a row's values in the order that they are stored."""

        def load() -> Linear:
            stored = self.weight(name, rows, width)
            if isinstance(stored, Quantised) and stored.input_order is not None:
                stored = stored.dequantise()
            return replace(self, narrow=False)._load([stored])

        matrix = self.placements.matrix((self.prefix + name,), load)
        place = Place(matrix, 0, 1, _AS_STORED, _AS_STORED, self.makes_int8)
        self.placements.places[self.prefix + name] = place
        return matrix

    def linear(
        self,
        outputs: Mapping[str, int],
        inputs: int,
        *,
        bias: bool = False,
        gated: bool = False,
        adjacent_pairs: Mapping[str, int] | None = None,
        orders: Mapping[str, IntArray] | None = None,
        input_order: IntArray | slice = _AS_STORED,
    ) -> Linear:
        """Linear layers that share an input, by name and width, as one matrix. The name "" is
        this prefix's own layer.

        `adjacent_pairs` gives the head size of each layer whose rope turns channel 2i with 2i + 1.
        Its outputs are reordered into halves, which leaves query-key products as they were and
        lets one rope serve all models. `orders` lists any other layer's outputs in a new order,
        and `input_order` the inputs of all.
        """
        known: dict[str, IntArray | slice] = dict(orders or {})
        for name, head_dim in (adjacent_pairs or {}).items():
            pairs = np.arange(outputs[name]).reshape(-1, head_dim // 2, 2)
            known[name] = pairs.swapaxes(1, 2).ravel()
        layers = [
            (self[name], width, known.get(name, _AS_STORED)) for name, width in outputs.items()
        ]

        def load() -> Linear:
            parts = [own.weight("weight", width, inputs)[order] for own, width, order in layers]
            if not isinstance(input_order, slice):
                parts = [_with_inputs(part, input_order) for part in parts]
            biases = [own.floats("bias", width)[order] for own, width, order in layers if bias]
            return self._load(parts, np.concatenate(biases) if bias else None, gated)

        matrix = self.placements.matrix(tuple(own.prefix for own, *_ in layers), load)
        for part, (own, _, order) in enumerate(layers):
            place = Place(matrix, part, len(layers), order, input_order, self.makes_int8)
            self.placements.places[f"{own.prefix}weight"] = place
        return matrix

    def leave_unread(self, *modules: str) -> None:
        """These may be stored, or adapted, but have no effect on any answer."""
        self.placements.unread += tuple(self[name].prefix for name in modules)

    def check_all_are_used(self) -> None:
        """After loading. A weight that was not read, in a stack of layers that was, shows that the
        config is another model's. Whole parts that are never run, such as `mtp`, may stay."""
        read = self.placements.shapes
        stacks = {found[0] for name in read if (found := _STACK.match(name))}
        for name in sorted(set(self.files) - read.keys()):
            stack, (module, _, kind) = _STACK.match(name), name.rpartition(".")
            if not stack or stack[0] not in stacks or kind not in ("weight", "bias"):
                continue
            if name.startswith(self.placements.unread):
                continue
            shape = read.get(f"{module}.weight")
            # AutoGPTQ gave every layer a bias, of zeros where it had none.
            if shape is None or self.files.read(name, shape[:1]).any():
                raise CheckpointError(
                    f"the checkpoint has the tensor {name}, which config.json does not describe, "
                    "so the answers would be wrong"
                )

    def _load(
        self, parts: Sequence[StoredWeight], bias: FloatArray | None = None, gated: bool = False
    ) -> Linear:
        mixes = self.makes_int8 and self.narrow and not any(isinstance(p, Quantised) for p in parts)
        if self.makes_int8:
            convert = to_narrow if mixes else to_int8
            parts = [part if isinstance(part, Quantised) else convert(part) for part in parts]
        matrix = self.backend.load_matrix(parts, bias, gated=gated, depth=self.depth)
        return Linear(self.backend, matrix, mixes_inputs=mixes)


def _with_inputs(stored: StoredWeight, columns: IntArray) -> StoredWeight:
    if not isinstance(stored, Quantised):
        return stored[:, columns]
    order = np.argsort(columns)  # its blocks stay whole, so it is the inputs that move
    own = stored.input_order
    return replace(stored, input_order=order if own is None else order[own])
