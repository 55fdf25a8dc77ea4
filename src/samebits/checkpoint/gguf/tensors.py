"""A GGUF file's tensors by transformers' names, mapped one at a time."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import ml_dtypes
import numpy as np

from samebits.checkpoint.config import Config
from samebits.device.quantised.formats import GGUF
from samebits.device.quantised.weight import Quantised, StoredWeight
from samebits.errors import CheckpointError
from samebits.util.arrays import FloatArray, IntArray, StoredArray
from samebits.util.validation import brief

FLOAT_TYPES = {"F32": np.float32, "F16": np.float16, "BF16": ml_dtypes.bfloat16}
ROPE_DIVISORS = "rope_freqs.weight"
# A file may hold these pairs as one tensor, with the rows of the second after the first's.
_JOINED = {
    ("attn_qkv", "attn_gate"): "attn_qkv_gate",
    ("ssm_beta", "ssm_alpha"): "ssm_beta_alpha",
    ("ffn_gate_exps", "ffn_up_exps"): "ffn_gate_up_exps",
}

_Shape = tuple[int, ...]


@dataclass(frozen=True)
class Stored:
    file: Path
    offset: int
    type: str
    shape: tuple[int, ...]  # as NumPy's

    @property
    def size(self) -> int:
        """In bytes."""
        if kind := GGUF.get(self.type):
            return math.prod(self.shape) // kind.weights * kind.size
        return math.prod(self.shape) * (4 if self.type == "F32" else 2)


@dataclass(frozen=True)
class Header:
    keys: Config
    tensors: dict[str, Stored]


@dataclass(frozen=True)
class Wanted:
    """A tensor that the file must hold, and how to undo its conversion."""

    ours: str  # transformers' name, with {} for the number of an expert
    theirs: str
    shape: _Shape  # in the file
    rows: IntArray | None = None  # for each of ours, the file's
    columns: IntArray | None = None
    restore: Callable[[FloatArray], FloatArray] | None = None


class GgufTensors:
    """The file must hold exactly the wanted tensors, apart from those under `ignored` prefixes."""

    def __init__(self, header: Header, tensors: Iterable[Wanted], ignored: Iterable[str]) -> None:
        self._found: dict[str, tuple[Stored, Wanted]] = {}
        wanted, skipped = {each.theirs: each for each in tensors}, (ROPE_DIVISORS, *ignored)
        unused = {name for name in header.tensors if not name.startswith(skipped)}
        for each in wanted.values():
            name, shape, first_row = _place(each, wanted, header)
            stored = require(header, name, shape)
            unused.discard(name)
            if len(shape) in (1, 4):  # a vector, or the kernel of a convolution
                self._found[each.ours] = stored, each
                continue
            own_shape = each.shape[-2:]
            if len(shape) == 2 and "{}" in each.ours:  # a vector for each expert
                shape, own_shape = (shape[0], 1, shape[1]), shape[1:]
            row_bytes = stored.size // math.prod(shape[:-1])
            for expert in range(math.prod(shape[:-2])):
                offset = stored.offset + (expert * shape[-2] + first_row) * row_bytes
                part = replace(stored, offset=offset, shape=own_shape)
                self._found[each.ours.format(expert)] = part, each
        if unused:
            raise CheckpointError(
                f"{header.keys.where} has the tensor {brief(min(unused))}, which its architecture "
                "does not use here, so the answers would be wrong"
            )

    def __contains__(self, name: str) -> bool:
        return name in self._found

    def __iter__(self) -> Iterator[str]:
        return iter(self._found)

    def read(self, name: str, shape: _Shape) -> StoredArray:
        stored, wanted = self._found[name]
        values = load(stored) if wanted.rows is None else load(stored)[wanted.rows]
        if wanted.columns is not None:
            values = values[:, wanted.columns]
        if wanted.restore:
            try:
                values = wanted.restore(values.astype(np.float32))
            except ValueError as error:
                raise CheckpointError(f"{stored.file.name}: {wanted.theirs} {error}") from None
        return values.reshape(shape)

    def read_weight(self, name: str, outputs: int, inputs: int) -> StoredWeight:
        stored, wanted = self._found[name]
        weight = _map(stored) if wanted.rows is None else _map(stored)[wanted.rows]
        if wanted.columns is None:
            return weight
        if isinstance(weight, Quantised):  # a block may span columns that move apart
            return replace(weight, input_order=np.argsort(wanted.columns))
        return weight.take(wanted.columns, axis=1)


def _place(each: Wanted, wanted: dict[str, Wanted], header: Header) -> tuple[str, _Shape, int]:
    """The name and shape of the tensor that holds it, and its first row there."""
    layer, _, part = each.theirs.removesuffix(".weight").rpartition(".")
    for pair, joined in _JOINED.items():
        if part in pair and (name := f"{layer}.{joined}.weight") in header.tensors:
            first, second = (wanted[f"{layer}.{half}.weight"].shape[-2] for half in pair)
            shape = (*each.shape[:-2], first + second, each.shape[-1])
            return name, shape, first * pair.index(part)
    return each.theirs, each.shape, 0


def require(header: Header, name: str, shape: _Shape | None = None) -> Stored:
    if (stored := header.tensors.get(name)) is None:
        raise CheckpointError(f"{header.keys.where} lacks the tensor {name}")
    # Converters differ in whether they store a single row as a matrix.
    if (shape and stored.shape not in (shape, (1, *shape))) or 0 in stored.shape:
        expected = f"the file's keys imply {list(shape)}" if shape else "it must not be empty"
        raise CheckpointError(
            f"{name} in {stored.file.name} has shape {list(stored.shape)}, but {expected}"
        )
    return stored


def load(stored: Stored) -> StoredArray:
    values = _map(stored)
    return (values.dequantise() if isinstance(values, Quantised) else values).reshape(stored.shape)


def _map(stored: Stored) -> StoredWeight:
    """Rows that view the file, which is unmapped when they are dropped."""
    data = np.memmap(stored.file, np.uint8, "r", stored.offset, stored.size)
    inputs = stored.shape[-1]
    if kind := GGUF.get(stored.type):
        blocks = np.asarray(data).reshape(-1, inputs // kind.weights * kind.size)
        return Quantised(kind, blocks, inputs)
    values: StoredArray = np.asarray(data).view(FLOAT_TYPES[stored.type])
    return values.reshape(-1, inputs)
