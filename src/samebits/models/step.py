"""What the layers of one forward pass share, each prepared once."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from samebits.arrays import IntArray
from samebits.backends.protocol import AttentionPlan, Backend, Tensor, Visibility
from samebits.models.batch import Batch
from samebits.models.rope import RopeTable

T = TypeVar("T")


@dataclass(frozen=True)
class Reach:
    """How far back a token attends: to the start, within a fixed chunk, or within a window."""

    chunk: int | None = None
    window: int | None = None

    def first_keys(self, positions: IntArray) -> IntArray:
        if self.chunk is not None:
            return positions // self.chunk * self.chunk
        if self.window is not None:
            return np.maximum(positions - self.window + 1, 0)
        return np.zeros_like(positions)


class Step:
    def __init__(
        self, backend: Backend, batch: Batch, rope: RopeTable, heads: int, kv_heads: int
    ) -> None:
        self.batch = batch
        self.slots = backend.indices(batch.slots)
        self.rotation = backend.tensor(rope[batch.positions])
        self._backend = backend
        self._heads = (heads, kv_heads)
        self._prepared: dict[Hashable, Any] = {}

    def once(self, key: Hashable, prepare: Callable[[], T]) -> T:
        if key not in self._prepared:
            self._prepared[key] = prepare()
        prepared: T = self._prepared[key]
        return prepared

    def plan(self, reach: Reach, outputs_only: bool) -> AttentionPlan:
        """Causal attention for every row, or only for the batch's output rows."""

        def prepare() -> AttentionPlan:
            batch = self.batch
            starts, positions = batch.query_starts, batch.positions
            if outputs_only:
                starts = np.searchsorted(batch.output_rows, starts)
                positions = positions[batch.output_rows]
            first_keys = reach.first_keys(positions)
            visibility = Visibility(starts, batch.block_tables, first_keys, positions + 1)
            return self._backend.plan_attention(visibility, *self._heads)

        return self.once((reach, outputs_only), prepare)

    def output_rows(self, x: Tensor) -> Tensor:
        return self._backend.take_rows(x, self._backend.indices(self.batch.output_rows))
