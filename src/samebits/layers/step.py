"""What the layers of one forward pass take from its batch, each prepared once.

Layers read no values from a batch themselves: they name a recipe. That lets the engine record a
pass, and run it again on what the same recipes make of a later batch.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass

import numpy as np

from samebits.device.protocol import NO_SLOT, Backend, Indices, Input, Tensor, Visibility
from samebits.layers.batch import Batch
from samebits.layers.linear import Slots
from samebits.layers.rope import QueryGrowth, RopeTable
from samebits.util.arrays import FloatArray, IntArray

Recipe = Callable[[Batch], Input]
Rows = Callable[[Batch], IntArray]
Heads = tuple[int, int]  # of queries, and of keys


@dataclass(frozen=True)
class Reach:
    """How far back a token attends: to the start, within a fixed chunk, or within a window.

    One that attends `both_ways` sees its whole text, or `radius` tokens on either side. Otherwise
    only an image's tokens may see later ones, and not even those if it `is_causal`.
    """

    chunk: int | None = None
    window: int | None = None
    both_ways: bool = False
    radius: int | None = None
    is_causal: bool = False

    def first_keys(self, positions: IntArray) -> IntArray:
        if self.chunk is not None:
            return positions // self.chunk * self.chunk
        if self.window is not None:
            return np.maximum(positions - self.window + 1, 0)
        if self.radius is not None:
            return np.maximum(positions - self.radius, 0)
        return np.zeros(len(positions), np.int64)

    def end_keys(self, batch: Batch) -> IntArray:
        if not self.both_ways:
            is_causal = self.is_causal or batch.end_keys is None
            return batch.positions + 1 if is_causal else np.asarray(batch.end_keys)
        lengths = np.diff(batch.query_starts)  # each text is whole
        ends = np.repeat(lengths, lengths)
        return ends if self.radius is None else np.minimum(ends, batch.positions + self.radius + 1)


UNLIMITED, WHOLE_TEXT = Reach(), Reach(both_ways=True)


class Step:
    def __init__(self, backend: Backend, batch: Batch) -> None:
        self.recipes: dict[Hashable, Recipe] = {}
        self.encodings = [use.encoding for use in batch.images]
        self.image_rows = sum(len(use.rows) for use in batch.images)
        self._backend, self._batch = backend, batch
        self._inputs: dict[Hashable, Input] = {}

    def input(self, key: Hashable, recipe: Recipe) -> Input:
        if key not in self._inputs:
            self.recipes[key], self._inputs[key] = recipe, recipe(self._batch)
        return self._inputs[key]

    # Recipes outlive their step, so none of them may refer to it.

    def indices(self, key: Hashable, select: Callable[[Batch], IntArray]) -> Indices:
        ops = self._backend
        return self.input(key, lambda batch: ops.indices(select(batch)))

    def tensor(self, key: Hashable, select: Callable[[Batch], FloatArray]) -> Tensor:
        ops = self._backend
        return self.input(key, lambda batch: ops.tensor(select(batch)))

    def plan(self, key: Hashable, heads: Heads, select: Callable[[Batch], Visibility]) -> Input:
        ops = self._backend
        return self.input((key, heads), lambda batch: ops.plan_attention(select(batch), *heads))

    def cache_slots(self, reach: Reach) -> Indices:
        slides = reach.window is not None
        return self.indices(("slots", slides), lambda batch: batch.pages(slides).slots)

    def query_factors(self, growth: QueryGrowth) -> Tensor:
        return self.tensor(growth, lambda batch: growth.factors(batch.positions))

    def rotation(self, rope: RopeTable, last: bool = False) -> Tensor:
        """Of the rows that `kept_rows` gives."""
        every = self.tensor(rope, lambda b: rope[b.positions if b.axes is None else b.axes])
        return self.kept_rows(every, last)

    def runs(self) -> Indices:
        """Each sequence's rows and state slots, as recurrent operations take them."""
        return self.indices("runs", _runs)

    def attention_plan(self, reach: Reach, heads: Heads, outputs_only: bool) -> Input:
        """For every row, or only for the batch's output rows."""
        is_subset = outputs_only and not self._batch.outputs_every_row
        return self.plan((reach, is_subset), heads, lambda b: _visible(b, reach, is_subset))

    def kept_rows(self, x: Tensor, last: bool) -> Tensor:
        """The rows that a layer passes on. The last one keeps only the batch's output rows."""
        return self._backend.take_rows(x, self.indices("outputs", _output_rows)) if last else x

    def kept_positions(self, last: bool) -> Indices:
        return self.indices(
            ("positions", last), lambda b: b.positions[b.output_rows] if last else b.positions
        )

    def adapters(self, last: bool = False, rows: Rows | None = None) -> Slots:
        """Of these `rows`, or else of those that `kept_rows` gives."""
        if self._batch.adapter_slots is None:
            return NO_SLOT
        rows = _output_rows if last else rows
        return self.indices(("adapters", rows), lambda batch: _adapter_slots(batch, rows))

    def image_indices(self, use: int, field: str) -> Indices:
        """The `rows` or `parts` of one of the batch's image uses."""
        return self.indices((field, use), lambda batch: getattr(batch.images[use], field))


def _visible(batch: Batch, reach: Reach, outputs_only: bool) -> Visibility:
    starts, positions, ends = batch.query_starts, batch.positions, reach.end_keys(batch)
    if outputs_only:
        starts = np.searchsorted(batch.output_rows, starts)
        positions, ends = positions[batch.output_rows], ends[batch.output_rows]
    tables = batch.pages(reach.window is not None).block_tables
    return Visibility(starts, tables, reach.first_keys(positions), ends)


def _output_rows(batch: Batch) -> IntArray:
    return batch.output_rows


def _adapter_slots(batch: Batch, rows: Rows | None) -> IntArray:
    assert batch.adapter_slots is not None
    return batch.adapter_slots[rows(batch)] if rows else batch.adapter_slots


def _runs(batch: Batch) -> IntArray:
    assert batch.state_slots is not None
    starts = batch.query_starts
    return np.column_stack([starts[:-1], starts[1:], batch.state_slots]).ravel()
