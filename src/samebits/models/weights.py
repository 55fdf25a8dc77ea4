"""Checkpoint tensors by name, loaded onto a back end."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from samebits.backends.protocol import Backend, Matrix, Tensor
from samebits.checkpoint.tensors import Tensors
from samebits.quantised.int8 import to_int8
from samebits.quantised.weight import Quantised, StoredWeight
from samebits.util import portable_math
from samebits.util.arrays import FloatArray, IntArray, StoredArray


@dataclass(frozen=True)
class Weights:
    """The tensors under one prefix: `weights["mlp"]` is those under `mlp.`."""

    files: Tensors
    backend: Backend
    makes_int8: bool = False
    full_precision: bool = False
    prefix: str = ""
    depth: float = 0.0

    def __getitem__(self, name: str) -> Self:
        return replace(self, prefix=f"{self.prefix}{name}.")

    def __contains__(self, name: str) -> bool:
        return self.prefix + name in self.files

    def first_of(self, *names: str) -> Self:
        """The first prefix that the checkpoint uses, where layouts differ."""
        used = (name for name in names if self.files.has_prefix(f"{self.prefix}{name}."))
        return self[next(used, names[0])]

    def at_depth(self, depth: float) -> Self:
        return replace(self, depth=depth)

    def read(self, name: str, *shape: int) -> StoredArray:
        return self.files.read(self.prefix + name, shape)

    def as_stored(self) -> Self:
        """For what is small and sensitive, such as a router: it is never quantised on loading."""
        return replace(self, makes_int8=False)

    def weight(self, name: str, outputs: int, inputs: int) -> StoredWeight:
        return self.files.read_weight(self.prefix + name, outputs, inputs)

    def floats(self, name: str, *shape: int) -> FloatArray:
        return self.read(name, *shape).astype(np.float32)

    def vector(self, name: str, width: int) -> Tensor:
        return self.backend.tensor(self.floats(name, width)[None], self.depth)

    def gate(self, name: str) -> float:
        return portable_math.tanh(float(self.floats(name, 1)[0]))

    def matrix(
        self, parts: Sequence[StoredWeight], bias: FloatArray | None = None, *, gated: bool = False
    ) -> Matrix:
        if self.makes_int8:
            parts = [part if isinstance(part, Quantised) else to_int8(part) for part in parts]
        return self.backend.load_matrix(parts, bias, gated=gated, depth=self.depth)

    def table(self, name: str, rows: int, width: int) -> Matrix:
        """For `Backend.embed`, which reads a row's values in the order that they are stored."""
        stored = self.weight(name, rows, width)
        if isinstance(stored, Quantised) and stored.input_order is not None:
            stored = stored.dequantise()
        return self.matrix([stored])

    def linear(
        self,
        outputs: Mapping[str, int],
        inputs: int,
        *,
        bias: bool = False,
        gated: bool = False,
        adjacent_pairs: Mapping[str, int] | None = None,
        orders: Mapping[str, IntArray] | None = None,
    ) -> Matrix:
        """Linear layers that share an input, by name and width, as one matrix.

        `adjacent_pairs` gives the head size of each layer whose rope turns channel 2i with 2i + 1.
        Its outputs are reordered into halves, which leaves query-key products as they were and
        lets one rope serve all models. `orders` lists any other layer's outputs in a new order.
        """
        parts, biases = [], []
        for name, width in outputs.items():
            order: IntArray | slice = (orders or {}).get(name, slice(None))
            if head_dim := (adjacent_pairs or {}).get(name):
                order = np.arange(width).reshape(-1, head_dim // 2, 2).swapaxes(1, 2).ravel()
            parts.append(self.weight(f"{name}.weight", width, inputs)[order])
            biases += [self.floats(f"{name}.bias", width)[order]] if bias else []
        return self.matrix(parts, np.concatenate(biases) if bias else None, gated=gated)
