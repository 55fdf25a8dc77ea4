"""A quantised matrix on the host, and its exact values."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from samebits.device.quantised.formats import Field, FloatType, Format
from samebits.util.arrays import FloatArray, IntArray, StoredArray

FLOAT_TYPES: dict[FloatType, Any] = {
    "float16": np.float16,
    "bfloat16": ml_dtypes.bfloat16,
    "float32": np.float32,
    "exponent": np.uint8,
}


class Unpacked(NamedTuple):
    levels: NDArray[Any]  # [outputs, groups, group]: int16, or float32 for a format of floats
    steps: FloatArray  # [outputs, groups]
    offsets: FloatArray | None


@dataclass(frozen=True)
class Quantised:
    """Like an array [outputs, inputs] that can only be indexed by rows."""

    format: Format
    blocks: NDArray[np.uint8]  # [outputs, bytes], each row contiguous; often a view of the file
    inputs: int  # a last block that reaches past them is padded with weights of any finite value
    input_order: IntArray | None = None  # the input that each stored weight of a row multiplies

    @property
    def shape(self) -> tuple[int, int]:
        return len(self), self.inputs

    def __len__(self) -> int:
        return len(self.blocks)

    def __getitem__(self, rows: slice | IntArray) -> Self:
        return replace(self, blocks=self.blocks[rows])

    def unpack(self) -> Unpacked:
        """In stored order, padding included."""
        kind, blocks = self.format, self.blocks.reshape(-1, self.format.size)
        groups = kind.weights // kind.group

        def numbers(field: Field, count: int, is_signed: bool = False) -> NDArray[np.int16]:
            pieces, place = np.zeros((len(blocks), count), np.int16), np.zeros(count, np.int16)
            places = [[*field(index), (0, 0, 0)][:2] for index in range(count)]
            for byte, shift, width in np.array(places, np.int64).transpose(1, 2, 0):
                mask = ((1 << width) - 1).astype(np.uint8)
                pieces |= (blocks[:, byte] >> shift.astype(np.uint8) & mask) << place
                place += width.astype(np.int16)
            return pieces.astype(np.int8).astype(np.int16) if is_signed else pieces

        def per_group(byte: int) -> FloatArray:
            dtype = np.dtype(FLOAT_TYPES[kind.d_type])
            stored = blocks[:, byte : byte + dtype.itemsize].copy().view(dtype)
            if kind.d_type == "exponent":
                stored = np.ldexp(1.0, stored.astype(np.int32) - 128)
            return np.repeat(np.asarray(stored, np.float32), groups, axis=1)

        levels: NDArray[Any] = numbers(kind.code, kind.weights, kind.signed) - kind.zero
        if grid := kind.grid:
            at, signs = np.arange(kind.weights), numbers(grid.signs, kind.weights // 8)
            if sum(piece.width for piece in grid.signs(0)) == 7:
                signs |= (np.bitwise_count(signs) & 1) << 7
            levels = kind.grid_rows[levels] >> at % 4 * 8 + at % grid.width // 4 * 4 & 7
            levels |= (signs[:, at // 8] >> at % 8 & 1) << 3
        if table := kind.table or kind.floats:
            levels = np.array(table, np.int16 if kind.table else np.float32)[levels]
        steps, offsets = per_group(kind.d), None if kind.m is None else per_group(kind.m)
        if kind.scale and kind.odd_unit:
            steps *= (2 * numbers(kind.scale, groups) + 1) * np.float32(kind.odd_unit)
        elif kind.scale:
            steps *= numbers(kind.scale, groups, kind.scale_is_signed) - kind.scale_zero
        if kind.minimum and offsets is not None:
            offsets = -(offsets * numbers(kind.minimum, groups))
        return Unpacked(
            levels.reshape(len(self), -1, kind.group),
            steps.reshape(len(self), -1),
            None if offsets is None else offsets.reshape(len(self), -1),
        )

    def dequantise(self) -> FloatArray:
        levels, steps, offsets = self.unpack()
        values = levels * steps[..., None]
        if offsets is not None:
            values += offsets[..., None]
        rounded = values.astype(FLOAT_TYPES[self.format.rounded_to]).astype(np.float32)
        stored: FloatArray = rounded.reshape(len(self), -1)[:, : self.inputs]
        return stored if self.input_order is None else stored[:, np.argsort(self.input_order)]


StoredWeight = StoredArray | Quantised
"""A matrix as a checkpoint holds it."""


def runs_of_one_format(parts: Sequence[StoredWeight]) -> list[list[Any]]:
    """Adjacent parts that one product can serve. All unquantised types count as one format."""

    def storage(part: StoredWeight) -> object:
        if not isinstance(part, Quantised):
            return None
        return part.format, None if part.input_order is None else part.input_order.tolist()

    return [list(run) for _, run in itertools.groupby(parts, storage)]
