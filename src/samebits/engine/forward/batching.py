"""Scheduled chunks, laid out on the one flat token axis that a model takes."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate, chain

import numpy as np

from samebits.device.protocol import BLOCK_SIZE, NO_SLOT, blocks_for
from samebits.engine.caches.image_cache import ImageCache
from samebits.engine.requests.request import ImageSpan
from samebits.engine.requests.ticket import Choice
from samebits.engine.scheduling.sequence import Chunk, S
from samebits.layers.batch import Batch, ImageUse, Pages
from samebits.util.arrays import IntArray

Chunks = Sequence[Chunk[Choice]]


def build_batch(
    chunks: Chunks,
    outputs: Sequence[Sequence[int]],
    images: ImageCache,
    new_states: Sequence[int],
    adapter_slots: Sequence[int],
) -> Batch:
    """`text_batch`, with all else that the requests bring."""
    batch = text_batch(chunks, outputs, new_states)
    starts, has_adapters = batch.query_starts, max(adapter_slots) != NO_SLOT
    return replace(
        batch,
        images=[
            ImageUse(images.encoding(span), own + (starts[index] - chunk.start), parts)
            for index, chunk in enumerate(chunks)
            for span, own, parts in _image_spans(chunk)
        ],
        axes=_axes(chunks),
        end_keys=_end_keys(chunks),
        second_texts=_second_texts(chunks),
        adapter_slots=np.repeat(adapter_slots, np.diff(starts)) if has_adapters else None,
    )


def text_batch(
    chunks: Sequence[Chunk[S]], outputs: Sequence[Sequence[int]], new_states: Sequence[int]
) -> Batch:
    """`outputs` holds, for each chunk, the positions whose logits are needed.

    This works on lists. A step's weights push all code out of the processor's caches, after which
    each distinct NumPy function costs tens of microseconds.
    """
    query_starts = [0, *accumulate(chunk.stop - chunk.start for chunk in chunks)]
    shifts = [row - chunk.start for row, chunk in zip(query_starts, chunks, strict=False)]
    tables = [chunk.sequence.blocks for chunk in chunks]
    block_tables = np.zeros((len(chunks), max(map(len, tables))), np.int64)
    for row, blocks in enumerate(tables):
        block_tables[row, : len(blocks)] = blocks
    return Batch(
        token_ids=_joined(chunk.tokens for chunk in chunks),
        positions=_joined(range(chunk.start, chunk.stop) for chunk in chunks),
        slots=_joined(run for chunk in chunks for run in _slots(chunk, chunk.sequence.blocks)),
        query_starts=np.array(query_starts, np.int64),
        block_tables=block_tables,
        output_rows=_joined(
            [position + shift for position in own]
            for own, shift in zip(outputs, shifts, strict=True)
        ),
        windows=_windows(chunks) if chunks[0].sequence.window_blocks else None,
        state_slots=_state_slots(chunks, new_states) if new_states else None,
    )


def _windows(chunks: Sequence[Chunk[S]]) -> Pages:
    """No query reaches the table's entries before its window."""
    held = [chunk.sequence.window_blocks for chunk in chunks]
    tables = np.zeros((len(chunks), max(map(max, held)) + 1), np.int64)
    for row, blocks in enumerate(held):
        tables[row, min(blocks) : max(blocks) + 1] = list(blocks.values())
    return Pages(_joined(chain.from_iterable(map(_slots, chunks, held))), tables)


def _state_slots(chunks: Sequence[Chunk[S]], new_states: Sequence[int]) -> IntArray:
    old = [-1 if chunk.sequence.state is None else chunk.sequence.state for chunk in chunks]
    return np.array(list(zip(old, new_states, strict=True)), np.int64)


def _axes(chunks: Chunks) -> IntArray | None:
    if all(chunk.sequence.request.prompt.axes is None for chunk in chunks):
        return None
    return np.concatenate([c.sequence.request.prompt.axes_between(c.start, c.stop) for c in chunks])


def _end_keys(chunks: Chunks) -> IntArray | None:
    if not any(chunk.sequence.request.prompt.unbroken for chunk in chunks):
        return None
    return _joined(map(c.sequence.next_break, range(c.start + 1, c.stop + 1)) for c in chunks)


def _second_texts(chunks: Chunks) -> IntArray | None:
    starts = [chunk.sequence.request.prompt.second_text for chunk in chunks]
    if not any(starts):
        return None
    pairs = zip(chunks, starts, strict=True)
    return np.concatenate([np.arange(c.start, c.stop) >= (at or c.stop) for c, at in pairs]).astype(
        np.int64
    )


def _image_spans(chunk: Chunk[Choice]) -> Iterator[tuple[ImageSpan, IntArray, IntArray]]:
    """Each span that the chunk uses, with the positions that do and the part that each uses."""
    for span in chunk.sequence.request.prompt.spans:
        positions, parts = span.uses(chunk.start, chunk.stop)
        if len(positions):
            yield span, positions, parts


def _slots(chunk: Chunk[S], blocks: Sequence[int] | Mapping[int, int]) -> Iterator[range]:
    """Where its positions lie in the cache: one run for each block."""
    for index in range(chunk.start // BLOCK_SIZE, blocks_for(chunk.stop)):
        first = index * BLOCK_SIZE
        shift = blocks[index] * BLOCK_SIZE - first
        yield range(max(first, chunk.start) + shift, min(first + BLOCK_SIZE, chunk.stop) + shift)


def _joined(parts: Iterable[Iterable[int]]) -> IntArray:
    return np.array(list(chain.from_iterable(parts)), np.int64)
