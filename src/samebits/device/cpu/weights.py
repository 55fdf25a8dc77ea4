"""Weights, repacked once into panels of columns: [panel][k][PANEL], at their stored width.

Quantised ones become [panel][block][word][PANEL], as `blocks.py` reads them.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from samebits.device.cpu.blocks import units
from samebits.device.cpu.compiler import Kernel
from samebits.device.cpu.functions import Rows, row_of
from samebits.device.cpu.launcher import Launcher
from samebits.device.cpu.memory import GROUP, Buffer, Memory
from samebits.device.cpu.native import Floats, Ints, Stored, as_bytes, as_shorts, as_words, like
from samebits.device.cpu.simd import LANES, lane, load_panel
from samebits.device.cpu.target import PANEL
from samebits.device.quantised.weight import Quantised, StoredWeight, runs_of_one_format
from samebits.util.arrays import FloatArray, IntArray, StoredArray

_DEPTH_AT_ONCE = 256  # of a panel while packing, so that it stays in the first-level cache


@dataclass(frozen=True, slots=True)
class Matrix:
    panels: Buffer
    bias: Buffer | None  # float32, in the order of the packed columns
    format: Any  # a NumPy type, or a quantised `Format`
    inputs: int
    outputs: int
    widths: tuple[int, ...]  # of its parts
    groups: int
    gated: bool
    input_order: Buffer | None = None


@dataclass(frozen=True, slots=True)
class Joined:
    """Parts that are stored in different ways, so that each needs a product of its own."""

    parts: list[Matrix]
    gated: bool


@Kernel
def pack(panel: int, _: Floats, out: Stored, sources: Ints, steps: Ints, inputs: int) -> None:
    """`sources` has the address of each column's first value, and `steps` that of the next."""
    out = out + panel * inputs * PANEL
    for start in range(0, inputs, _DEPTH_AT_ONCE):
        for place in range(PANEL):
            source = like(out, sources[panel * PANEL + place])
            step = steps[panel * PANEL + place]
            for k in range(start, min(start + _DEPTH_AT_ONCE, inputs)):
                out[k * PANEL + place] = source[k * step]


@Kernel
def embed_rows(row: int, _: Floats, out: Rows, panels: Stored, inputs: int, ids: Ints) -> None:
    """An embedding is a packed column, so a tied head needs no second copy."""
    panel = panels + ids[row] // PANEL * inputs * PANEL
    for k in range(inputs):
        row_of(out, row)[k] = lane(load_panel(panel + k * PANEL), ids[row] % PANEL)


@Kernel
def pack_blocks(
    panel: int, _: Floats, out: Stored, sources: Ints, count: int, size: int, odd: int
) -> None:
    """`sources` has each column's first block. `odd` is the byte of a shorter unit, or -1."""
    columns, out = sources + panel * PANEL, as_bytes(out)
    for index in range(count):
        block, byte = out + (panel * count + index) * size * PANEL, 0
        while byte < size:
            unit, at = block + byte * PANEL, index * size + byte
            if byte == odd and size % 2:
                for column in range(PANEL):
                    unit[column] = like(out, columns[column] + at)[0]
            elif byte == odd:
                for column in range(PANEL):
                    as_shorts(unit)[column] = as_shorts(like(out, columns[column] + at))[0]
            else:
                for column in range(PANEL):
                    as_words(unit)[column] = as_words(like(out, columns[column] + at))[0]
            byte += size % 4 if byte == odd else 4


class Packer:
    def __init__(self, launcher: Launcher, memory: Memory) -> None:
        self._launcher, self._memory = launcher, memory

    def load(
        self, parts: Sequence[StoredWeight], bias: FloatArray | None, gated: bool
    ) -> Matrix | Joined:
        runs = runs_of_one_format(parts)
        if len(runs) == 1:
            return self._matrix(parts, bias, gated)
        ends = np.cumsum([sum(map(len, run)) for run in runs])
        biases = [None] * len(runs) if bias is None else np.split(bias, ends[:-1])
        return Joined([self._matrix(r, b, False) for r, b in zip(runs, biases, strict=True)], gated)

    def _matrix(self, parts: Sequence[Any], bias: FloatArray | None, gated: bool) -> Matrix:
        first, count, input_order = parts[0], sum(map(len, parts)), None
        order = _column_order(count, gated)
        if isinstance(first, Quantised):
            panels, stored = self._pack_quantised(parts, order), first.format
            if first.input_order is not None:
                input_order = self._memory.holding(np.array(first.input_order, np.int64))
        else:
            if len({part.dtype for part in parts}) > 1:
                parts = [part.astype(np.float32) for part in parts]
            panels, stored = self._pack_dense(parts, order), parts[0].dtype.type
        biases = None if bias is None else np.append(bias, np.float32(0))[order]
        return Matrix(
            panels=panels,
            bias=None if biases is None else self._memory.holding(biases),
            format=stored,
            inputs=first.shape[1],
            outputs=count // 2 if gated else count,
            widths=tuple(map(len, parts)),
            groups=len(order) // GROUP,
            gated=gated,
            input_order=input_order,
        )

    def _pack_dense(self, parts: Sequence[StoredArray], order: IntArray) -> Buffer:
        dtype, inputs = parts[0].dtype, parts[0].shape[1]
        zero = np.zeros((1, 1), dtype)  # the source of every padding column
        if dtype == ml_dtypes.bfloat16:  # paired as `load_panel` expects
            order = order.reshape(-1, 2, PANEL // 2).swapaxes(1, 2).ravel()
        sources = _row_addresses([*parts, zero])[order]
        steps = [np.full(len(part), part.strides[1] // dtype.itemsize) for part in parts]
        source_steps = np.concatenate([*steps, [0]])[order]
        panels = self._memory.lasting(len(order) * inputs * dtype.itemsize)
        arguments = (panels.address, sources.ctypes.data, source_steps.ctypes.data, inputs)
        self._launcher.launch(pack[dtype.type], len(order) // PANEL, *arguments)
        self._launcher.flush()
        return panels

    def _pack_quantised(self, parts: Sequence[Quantised], order: IntArray) -> Buffer:
        kind, row_bytes = parts[0].format, parts[0].blocks.shape[1]
        zeros = np.zeros((1, row_bytes), np.uint8)
        sources = _row_addresses([*(part.blocks for part in parts), zeros])[order]
        odd = next((unit.start for unit in units(kind) if len(unit) < 4), -1)
        panels = self._memory.lasting(len(order) * row_bytes)
        arguments = (panels.address, sources.ctypes.data, row_bytes // kind.size, kind.size, odd)
        self._launcher.launch(pack_blocks.plain, len(order) // PANEL, *arguments)
        self._launcher.flush()
        return panels


def _row_addresses(parts: Sequence[StoredArray]) -> IntArray:
    return np.concatenate([p.ctypes.data + p.strides[0] * np.arange(len(p)) for p in parts])


def _column_order(count: int, gated: bool) -> IntArray:
    """For each packed column, the output that it holds, or `count` for padding."""
    if not gated:
        return np.minimum(np.arange(-(-count // GROUP) * GROUP), count)
    half = count // 2
    gate = np.arange(-(-half // LANES) * LANES).reshape(-1, 1, LANES)
    return np.where(gate < half, gate + np.array([[0], [half]]), count).ravel()
