"""The one multiply-add loop, which matmul and attention share.

Each output is one chain of fused multiply-adds over k, ascending. Lanes run across outputs, never
across k, so the tile's shape cannot change a bit. A chain may pause in memory and go on later.
"""

from samebits.backends.cpu.compiler import inline, routine
from samebits.backends.cpu.native import Floats, Stored, prefetch
from samebits.backends.cpu.simd import fma, load_panel, panel_registers, splat_panel, store
from samebits.backends.cpu.target import TILE_ROWS

ROW = 1024
"""Values in a row of scratch."""
STRIDE = ROW + 16
"""From one row of scratch to the next: constant, so that a tile needs a single pointer, and one
cache line more than a power of two, so that its rows fall in different cache sets."""


@inline
def _multiply_rows(
    rows: int,
    sums: Floats,
    a: Floats,
    b: Stored,
    b_stride: int,
    depth: int,
    resume: bool,
    ahead: int,
    ahead_step: int,
) -> None:
    tile = panel_registers(TILE_ROWS)
    for row in range(rows):
        tile[row] = load_panel(sums + row * STRIDE) if resume else splat_panel(0.0)
    for k in range(depth):
        prefetch(ahead + k * ahead_step)
        columns = load_panel(b + k * b_stride)
        for row in range(rows):
            tile[row] = fma(a[row * STRIDE + k], columns, tile[row])
    for row in range(rows):
        store(sums + row * STRIDE, tile[row])


@routine
def multiply(
    rows: int,
    sums: Floats,
    a: Floats,
    b: Stored,
    b_stride: int,
    depth: int,
    resume: bool,
    ahead: int,
    ahead_step: int,
) -> None:
    """sums[rows, PANEL] (+)= a[rows, depth] @ b[depth, PANEL], with `sums` and `a` in scratch.

    For each k of each tile it prefetches another `ahead_step` bytes, starting at address `ahead`.
    """
    while rows > 0:
        # Each call has a constant row count, so LLVM unrolls it and keeps the sums in registers.
        if rows >= TILE_ROWS and rows != TILE_ROWS + 4:
            done = TILE_ROWS
            _multiply_rows(TILE_ROWS, sums, a, b, b_stride, depth, resume, ahead, ahead_step)
        elif rows >= 8 and TILE_ROWS > 8:
            done = 8
            _multiply_rows(8, sums, a, b, b_stride, depth, resume, ahead, ahead_step)
        elif rows >= 6:
            done = 6
            _multiply_rows(6, sums, a, b, b_stride, depth, resume, ahead, ahead_step)
        elif rows >= 4:
            done = 4
            _multiply_rows(4, sums, a, b, b_stride, depth, resume, ahead, ahead_step)
        elif rows == 3:
            done = 3
            _multiply_rows(3, sums, a, b, b_stride, depth, resume, ahead, ahead_step)
        elif rows == 2:
            done = 2
            _multiply_rows(2, sums, a, b, b_stride, depth, resume, ahead, ahead_step)
        else:
            done = 1
            _multiply_rows(1, sums, a, b, b_stride, depth, resume, ahead, ahead_step)
        rows, sums, a = rows - done, sums + done * STRIDE, a + done * STRIDE
        ahead += depth * ahead_step
