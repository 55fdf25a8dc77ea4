"""Scheduled chunks, laid out on the one flat token axis that a model takes."""

from collections.abc import Iterator, Sequence

import numpy as np

from samebits.arrays import IntArray
from samebits.backends.protocol import BLOCK_SIZE
from samebits.engine.image_cache import ImageCache
from samebits.engine.job import Choice
from samebits.engine.request import ImageSpan
from samebits.engine.scheduler import Chunk
from samebits.models.batch import Batch, ImageUse


def build_batch(
    chunks: Sequence[Chunk[Choice]], outputs: Sequence[Sequence[int]], images: ImageCache
) -> Batch:
    """`outputs` holds, for each chunk, the positions whose logits are needed."""
    lengths = [chunk.stop - chunk.start for chunk in chunks]
    query_starts = np.cumsum([0, *lengths])
    shifts = (query_starts[:-1] - [chunk.start for chunk in chunks]).tolist()  # row - position
    positions = np.arange(query_starts[-1]) - np.repeat(shifts, lengths)

    longest = max(len(chunk.sequence.blocks) for chunk in chunks)
    block_tables = np.zeros((len(chunks), longest), np.int64)
    for table, chunk in zip(block_tables, chunks, strict=True):
        table[: len(chunk.sequence.blocks)] = chunk.sequence.blocks
    blocks = block_tables[np.repeat(np.arange(len(chunks)), lengths), positions // BLOCK_SIZE]

    output_rows = [p + shift for own, shift in zip(outputs, shifts, strict=True) for p in own]
    return Batch(
        token_ids=np.array([token for chunk in chunks for token in chunk.tokens]),
        positions=positions,
        slots=blocks * BLOCK_SIZE + positions % BLOCK_SIZE,
        query_starts=query_starts,
        block_tables=block_tables,
        output_rows=np.array(output_rows, np.int64),
        images=[
            ImageUse(images.encoding(span), own + shift, parts)
            for chunk, shift in zip(chunks, shifts, strict=True)
            for span, own, parts in image_spans(chunk)
        ],
    )


def image_spans(chunk: Chunk[Choice]) -> Iterator[tuple[ImageSpan, IntArray, IntArray]]:
    """Each span that the chunk uses, with the positions that do and the part that each uses."""
    for span in chunk.sequence.request.prompt.spans:
        positions, parts = span.uses(chunk.start, chunk.stop)
        if len(positions):
            yield span, positions, parts
