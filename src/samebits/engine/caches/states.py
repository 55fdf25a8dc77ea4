"""The states of recurrent layers. One slot holds all that they know of a prefix.

A step reads a sequence's slot and writes a new one, so a state never changes. That makes each of
these exact, with nothing to copy or undo: sharing a state as a cached prefix, doing a step again
after a fault, and dropping a wrong draft.
"""

import contextlib
from collections.abc import Iterator, Sequence

from samebits.device.protocol import BLOCK_SIZE
from samebits.engine.caches.blocks import BlockPool
from samebits.engine.scheduling.sequence import Chunk, S, TokenSequence


class States:
    """There must be two slots for each running sequence."""

    def __init__(self, pool: BlockPool) -> None:
        self.pool = pool

    def resumable(self, sequence: TokenSequence, blocks: int) -> Iterator[int]:
        """The lengths, up to this many blocks, whose state is cached."""
        return (index + 1 for index in range(blocks) if sequence.block_hash(index) in self.pool)

    def resume(self, sequence: TokenSequence, blocks: int) -> None:
        if blocks:
            (sequence.state,) = self.pool.find([sequence.block_hash(blocks - 1)])
            self.pool.share([sequence.state])

    @contextlib.contextmanager
    def advancing(self, chunks: Sequence[Chunk[S]], always: bool = False) -> Iterator[list[int]]:
        """A slot for each chunk's new state, which its sequence takes over if all goes well."""
        targets = [self.pool.allocate() for _ in chunks]
        try:
            yield targets
            for chunk, target in zip(chunks, targets, strict=True):
                if always or not chunk.went_too_far:
                    self._take_over(chunk.sequence, target, chunk.stop)
        finally:
            self.pool.release(targets)

    @contextlib.contextmanager
    def restoring(self, sequences: Sequence[TokenSequence]) -> Iterator[None]:
        """Afterwards each has the state that it has now. That takes a third slot for each."""
        kept = {each: each.state for each in sequences if each.state is not None}
        self.pool.share(kept.values())
        try:
            yield
        finally:
            for sequence, slot in kept.items():
                self.release(sequence)
                sequence.state = slot

    def release(self, sequence: TokenSequence) -> None:
        if sequence.state is not None:
            self.pool.release([sequence.state])
        sequence.state = None

    def _take_over(self, sequence: TokenSequence, slot: int, position: int) -> None:
        self.release(sequence)
        self.pool.share([slot])
        sequence.state = slot
        if position in sequence.landmarks:
            self.pool.publish(slot, sequence.block_hash(position // BLOCK_SIZE - 1))
