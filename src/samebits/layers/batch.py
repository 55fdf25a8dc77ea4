"""What the engine hands a model for one step."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from samebits.util.arrays import FloatArray, IntArray


@dataclass(frozen=True)
class TiledImage:
    """An image as a vision encoder takes it. The pixels are made only if they must be encoded."""

    digest: bytes  # of the decoded pixels
    grid: tuple[int, int]  # rows and columns of tiles
    num_tiles: int  # a thumbnail included
    load_tiles: Callable[[], FloatArray]  # [tiles, 3, side, side], normalised


@dataclass(frozen=True)
class ImageUse:
    """The rows of a batch that use one encoding, and which part of it each row uses.

    Where features replace placeholders, `parts` counts rows of features. Under cross-attention it
    counts images: the row sees the images of the encoding up to and including that one.
    """

    encoding: Any
    rows: IntArray
    parts: IntArray


@dataclass(frozen=True)
class Pages:
    """Where a batch's keys and values lie in a cache."""

    slots: IntArray  # [rows]
    block_tables: IntArray  # [sequences, blocks]


@dataclass(frozen=True)
class Batch:
    """Tokens of many sequences on one flat axis. Nothing is padded, and no position is shared."""

    token_ids: IntArray  # [rows]
    positions: IntArray  # [rows]
    slots: IntArray  # [rows]: where each token's key and value go in the cache
    query_starts: IntArray  # [sequences + 1]
    block_tables: IntArray  # [sequences, blocks]
    output_rows: IntArray  # ascending: the rows whose logits somebody needs
    images: Sequence[ImageUse] = ()
    windows: Pages | None = None  # for sliding layers, if they have blocks of their own
    state_slots: IntArray | None = None  # [sequences, 2]: the state to read, or -1, and to write
    axes: IntArray | None = None  # [rows, 3]: places for rope, where they are not `positions`
    end_keys: IntArray | None = None  # [rows], where some row also attends to later ones
    second_texts: IntArray | None = None  # [rows]: 1 in the second text of a pair, if any row is
    adapter_slots: IntArray | None = None  # [rows], if any row has an adapter

    def pages(self, is_sliding: bool) -> Pages:
        return self.windows if is_sliding and self.windows else Pages(self.slots, self.block_tables)

    @property
    def outputs_every_row(self) -> bool:
        return len(self.output_rows) == len(self.token_ids)
