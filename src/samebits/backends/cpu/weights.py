"""Weights, repacked once into panels of columns: [panel][k][PANEL], at their stored width."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from samebits.backends.cpu.compiler import Kernel
from samebits.backends.cpu.launcher import Launcher
from samebits.backends.cpu.memory import Buffer, Memory
from samebits.backends.cpu.native import Floats, Ints, Stored, like
from samebits.backends.cpu.simd import LANES, lane, load_panel
from samebits.backends.cpu.target import PANEL
from samebits.util.arrays import FloatArray, IntArray, StoredArray

GROUP = 2 * LANES
"""Columns are padded to whole groups. A gated one is LANES gate columns, then their up columns."""

_DEPTH_AT_ONCE = 256  # of a panel while packing, so that it stays in the first-level cache


@dataclass(frozen=True, slots=True)
class Matrix:
    panels: Buffer
    bias: Buffer | None  # float32, in the order of the packed columns
    format: Any
    inputs: int
    outputs: int
    groups: int
    gated: bool
    panel_bytes: int


@Kernel
def _pack(panel: int, _: Floats, out: Stored, sources: Ints, steps: Ints, inputs: int) -> None:
    """`sources` has the address of each column's first value, and `steps` that of the next."""
    out = out + panel * inputs * PANEL
    for start in range(0, inputs, _DEPTH_AT_ONCE):
        for place in range(PANEL):
            source = like(out, sources[panel * PANEL + place])
            step = steps[panel * PANEL + place]
            for k in range(start, min(start + _DEPTH_AT_ONCE, inputs)):
                out[k * PANEL + place] = source[k * step]


@Kernel
def embed_rows(
    row: int, _: Floats, out: Floats, stride: int, panels: Stored, inputs: int, ids: Ints
) -> None:
    """An embedding is a packed column, so a tied head needs no second copy."""
    panel = panels + ids[row] // PANEL * inputs * PANEL
    for k in range(inputs):
        out[row * stride + k] = lane(load_panel(panel + k * PANEL), ids[row] % PANEL)


def pack(
    launcher: Launcher,
    memory: Memory,
    parts: Sequence[StoredArray],
    bias: FloatArray | None,
    gated: bool,
) -> Matrix:
    if len({part.dtype for part in parts}) > 1:
        parts = [part.astype(np.float32) for part in parts]
    dtype, inputs = parts[0].dtype, parts[0].shape[1]
    zero = np.zeros((1, 1), dtype)  # the source of every padding column
    addresses = [part.ctypes.data + part.strides[0] * np.arange(len(part)) for part in parts]
    steps = [np.full(len(part), part.strides[1] // dtype.itemsize) for part in parts]
    count = sum(map(len, parts))
    order = _column_order(count, gated)
    stored_order = order
    if dtype == ml_dtypes.bfloat16:  # paired as `load_panel` expects
        stored_order = order.reshape(-1, 2, PANEL // 2).swapaxes(1, 2).ravel()
    sources = np.concatenate([*addresses, [zero.ctypes.data]])[stored_order]
    source_steps = np.concatenate([*steps, [0]])[stored_order]

    panels = memory.lasting(len(order) * inputs * dtype.itemsize)
    arguments = (panels.address, sources.ctypes.data, source_steps.ctypes.data, inputs)
    launcher.launch(_pack[dtype.type], len(order) // PANEL, *arguments)
    launcher.flush()
    return Matrix(
        panels=panels,
        bias=None if bias is None else memory.holding(np.append(bias, np.float32(0))[order]),
        format=dtype.type,
        inputs=inputs,
        outputs=count // 2 if gated else count,
        groups=len(order) // GROUP,
        gated=gated,
        panel_bytes=inputs * PANEL * dtype.itemsize,
    )


def _column_order(count: int, gated: bool) -> IntArray:
    """For each packed column, the output that it holds, or `count` for padding."""
    if not gated:
        return np.minimum(np.arange(-(-count // GROUP) * GROUP), count)
    half = count // 2
    gate = np.arange(-(-half // LANES) * LANES).reshape(-1, 1, LANES)
    return np.where(gate < half, gate + np.array([[0], [half]]), count).ravel()
