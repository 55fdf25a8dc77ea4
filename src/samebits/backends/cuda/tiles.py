"""The blocks of outputs that one program of a matmul may compute, and the choice among them.

All tiles of a set have the same k-block, and at least 64 rows, below which Hopper would switch to
another instruction. The self-test confirms on each GPU that they agree.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from samebits.backends.cuda.device_io import INTERPRETED, blocks

FEWEST_ROWS = 64
BUSY_PROGRAMS = 96  # fewer would leave much of a large GPU idle


@dataclass(frozen=True)
class Tile:
    rows: int
    columns: int
    warps: int
    stages: int
    k: int = 64

    @property
    def settings(self) -> dict[str, int]:
        sizes = {"ROWS": self.rows, "COLUMNS": self.columns, "K": self.k}
        return {**sizes, "num_warps": self.warps, "num_stages": self.stages}


Tiles = Sequence[Tile]
"""Largest first. A small tile's work is reading weights, which takes many loads in flight."""

HOPPER = (
    Tile(128, 256, warps=8, stages=4),
    Tile(128, 128, warps=8, stages=4),
    Tile(128, 64, warps=4, stages=6),
    Tile(64, 128, warps=4, stages=4),
    Tile(64, 64, warps=4, stages=12),
    Tile(64, 32, warps=4, stages=16),
)
"""Their sizes won a sweep on an H200. Their stages need Hopper's 227 KB of shared memory."""
PORTABLE = (Tile(128, 128, warps=8, stages=3), Tile(64, 32, warps=4, stages=6))
"""Within 99 KB of shared memory, the least of any supported GPU."""
PACKED = (Tile(64, 128, warps=8, stages=1), Tile(64, 32, warps=4, stages=1))
"""For quantised weights; not tuned. More stages would buffer unpacked weights, at 4 bytes each."""
_FLOAT32 = (Tile(32, 64, warps=4, stages=2, k=32),)
_INTERPRETER = (PORTABLE[0], Tile(64, 256, warps=4, stages=1))  # which pays by the program


def tiles_for(capability: tuple[int, int], dtype: torch.dtype, packed: bool = False) -> Tiles:
    if INTERPRETED:
        return _INTERPRETER
    if dtype == torch.float32:
        return _FLOAT32
    if packed:
        return PACKED
    return HOPPER if capability == (9, 0) else PORTABLE


def choose_tile(tiles: Tiles, count: int, columns: int) -> Tile:
    """The largest that the rows half fill, and that still keeps the GPU busy."""
    for tile in tiles:
        programs = blocks(count, tile.rows) * blocks(columns, tile.columns)
        if tile.rows < max(2 * count, FEWEST_ROWS + 1) and programs >= BUSY_PROGRAMS:
            return tile
    return tiles[-1]
