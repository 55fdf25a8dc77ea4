"""Tensors in safetensors files, mapped one at a time so that loading holds no second copy."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import ml_dtypes
import numpy as np
from safetensors import SafetensorError, safe_open

from samebits.errors import CheckpointError
from samebits.quantised.weight import StoredWeight
from samebits.util.arrays import StoredArray

_DTYPES = {"BF16": ml_dtypes.bfloat16, "F16": np.float16, "F32": np.float32}


class Tensors(Protocol):
    """A checkpoint's tensors, by the names and in the layout that transformers gives them."""

    def __contains__(self, name: str) -> bool: ...

    def has_prefix(self, prefix: str) -> bool: ...

    def read(self, name: str, shape: tuple[int, ...]) -> StoredArray:
        """Its values, dequantised if need be."""

    def read_weight(self, name: str, outputs: int, inputs: int) -> StoredWeight:
        """A matrix as it is stored, quantised or not."""


def open_safetensors(files: Sequence[Path], config: Mapping[str, Any]) -> Tensors:
    return TensorFiles(files)


@dataclass(frozen=True)
class _Entry:
    file: Path
    offset: int
    dtype: str
    shape: tuple[int, ...]


class TensorFiles:
    def __init__(self, files: Sequence[Path]) -> None:
        self._entries = {name: entry for file in files for name, entry in _index(file).items()}

    def __contains__(self, name: str) -> bool:
        return name in self._entries

    def has_prefix(self, prefix: str) -> bool:
        return any(name.startswith(prefix) for name in self._entries)

    def read(self, name: str, shape: tuple[int, ...]) -> StoredArray:
        """A read-only view of the file, which is unmapped when the view is dropped."""
        entry = self._entries.get(name)
        if entry is None:
            raise CheckpointError(f"the checkpoint lacks the tensor {name}")
        if entry.dtype not in _DTYPES:
            raise CheckpointError(
                f"{name} is stored as {entry.dtype}. Quantised weights are not supported: "
                "use a bfloat16, float16 or float32 checkpoint"
            )
        if entry.shape != shape:
            raise CheckpointError(
                f"{name} in {entry.file.name} has shape {list(entry.shape)}, "
                f"but config.json implies {list(shape)}"
            )
        flat = np.memmap(entry.file, _DTYPES[entry.dtype], "r", entry.offset, math.prod(shape))
        return np.asarray(flat).reshape(shape)

    def read_weight(self, name: str, outputs: int, inputs: int) -> StoredWeight:
        return self.read(name, (outputs, inputs))


def float32_bytes(file: Path) -> int:
    return sum(4 * math.prod(each.shape) for each in _index(file).values() if each.dtype == "F32")


def _index(file: Path) -> dict[str, _Entry]:
    # The library checks the header against the file's length, but hands out only copies.
    try:
        with safe_open(file, framework="numpy"), file.open("rb") as stream:
            header_length = int.from_bytes(stream.read(8), "little")
            header = json.loads(stream.read(header_length))
    except (SafetensorError, OSError) as error:
        raise CheckpointError(
            f"{file} is truncated or is not a safetensors file ({error}). Download it again"
        ) from None
    header.pop("__metadata__", None)
    start = 8 + header_length
    return {
        name: _Entry(file, start + info["data_offsets"][0], info["dtype"], tuple(info["shape"]))
        for name, info in header.items()
    }
