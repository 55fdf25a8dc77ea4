"""Who runs in each step. Integers and queues only: no tensors, and no prefill or decode phase."""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

from samebits.backends.protocol import BLOCK_SIZE
from samebits.engine.blocks import BlockPool


class TokenSequence:
    """Tokens, and how many of them have their keys and values in the cache."""

    def __init__(self, tokens: list[int], marks: Mapping[int, bytes]) -> None:
        self.tokens = tokens
        self.computed = 0
        self.blocks: list[int] = []
        self.published = 0  # blocks offered to the prefix cache
        self.cached_at_start: int | None = None
        self._marks = marks  # by position: what else a token stands for, such as an image
        self._hashes: list[bytes] = []

    @property
    def first_needed(self) -> int:
        """The first position whose logits are wanted. The cache holds none, so it must be run."""
        return len(self.tokens) - 1

    def block_hash(self, index: int) -> bytes:
        """Of everything up to the end of a full block."""
        while len(self._hashes) <= index:
            start = len(self._hashes) * BLOCK_SIZE
            chain = hashlib.sha256(self._hashes[-1] if self._hashes else bytes(32))
            chain.update(array("I", self.tokens[start : start + BLOCK_SIZE]))
            for place in range(BLOCK_SIZE):
                if mark := self._marks.get(start + place):
                    chain.update(bytes([place]) + mark)
            self._hashes.append(chain.digest())
        return self._hashes[index]


S = TypeVar("S", bound=TokenSequence)
S_contra = TypeVar("S_contra", bound=TokenSequence, contravariant=True)


@dataclass(slots=True)
class Chunk(Generic[S]):
    """The positions of one sequence that a step computes. Any past its tokens hold `draft`."""

    sequence: S
    start: int
    stop: int
    draft: tuple[int, ...] = ()

    @property
    def tokens(self) -> list[int]:
        return [*self.sequence.tokens[self.start : self.stop], *self.draft]


class Reservations(Protocol[S_contra]):
    """What a running sequence needs besides its blocks."""

    def reserve(self, sequence: S_contra) -> bool: ...

    def is_ready(self, sequence: S_contra) -> bool:
        """Whether all that it needs from `computed` on has been made."""

    def release(self, sequence: S_contra) -> None: ...


class Scheduler(Generic[S]):
    """First come, first served. When blocks run out, the newest sequence gives up its own and is
    computed again later. Every sequence must fit the pool alone, so the oldest always advances.

    A sequence whose reservation is still being made stands aside, with no blocks, and lets others
    pass. Once ready, it is first in line.
    """

    def __init__(
        self,
        pool: BlockPool,
        reservations: Reservations[S],
        max_sequences: int,
        prefix_caching: bool,
    ) -> None:
        self.pool = pool
        self.running: list[S] = []
        self.aside: list[S] = []
        self.waiting: OrderedDict[S, None] = OrderedDict()  # a queue that any member can leave
        self.preemptions = 0
        self.max_sequences = max_sequences
        self._reservations = reservations
        self._prefix_caching = prefix_caching

    @property
    def sequences(self) -> list[S]:
        return [*self.running, *self.aside, *self.waiting]

    def add(self, sequence: S) -> None:
        self.waiting[sequence] = None

    def remove(self, sequence: S) -> None:
        if sequence.blocks:
            self._evict(sequence)
        elif sequence in self.aside:
            self.aside.remove(sequence)
            self._reservations.release(sequence)
        else:
            self.waiting.pop(sequence, None)

    def schedule(self, budget: int) -> list[Chunk[S]]:
        """Spend the token budget closing the gap between each sequence's tokens and its cache."""
        chunks = []
        for sequence in self._runnable():
            stop = min(len(sequence.tokens), sequence.computed + budget)
            chunks.append(Chunk(sequence, sequence.computed, stop))
            self._publish(sequence, stop)
            budget -= stop - sequence.computed
            if budget == 0:
                break
        return chunks

    def add_draft(self, chunk: Chunk[S], draft: list[int]) -> None:
        """Guessed tokens ride along if there are blocks for them. They are never published."""
        if self._grow(chunk.sequence, chunk.stop + len(draft)):
            chunk.draft = tuple(draft)
            chunk.stop += len(draft)

    def take_back(self, chunks: Iterable[Chunk[S]]) -> None:
        """These were scheduled but not computed. Whoever counted on their blocks starts again."""
        unwritten = set()
        for chunk in chunks:
            unwritten.update(
                chunk.sequence.blocks[chunk.start // BLOCK_SIZE : chunk.sequence.published]
            )
        for block in unwritten:
            self.pool.withdraw(block)
        for sequence in self.running[::-1]:
            if not unwritten.isdisjoint(sequence.blocks):
                self._put_back(sequence)

    def _runnable(self) -> Iterator[S]:
        """Sequences that have blocks for all their tokens, admitted only as they are asked for."""
        index = 0
        while index < len(self.running) or self._admit():
            sequence = self.running[index]
            while not self._grow(sequence, len(sequence.tokens)):
                newest = self.running[-1]
                self._put_back(newest)
                self.preemptions += 1
                if newest is sequence:
                    return
            yield sequence
            index += 1

    def _admit(self) -> bool:
        while (sequence := self._first_in_line()) is not None:
            reusable = sequence.first_needed // BLOCK_SIZE if self._prefix_caching else 0
            found = self.pool.find(map(sequence.block_hash, range(reusable)))
            new = -(-len(sequence.tokens) // BLOCK_SIZE) - len(found)
            if not self.pool.can_take(found, new) or not self._reservations.reserve(sequence):
                break
            self.waiting.pop(sequence, None)
            self.aside = [other for other in self.aside if other is not sequence]
            sequence.computed = len(found) * BLOCK_SIZE
            if not self._reservations.is_ready(sequence):
                self.aside.append(sequence)
                continue
            self.pool.share(found)
            sequence.blocks, sequence.published = found, len(found)
            if sequence.cached_at_start is None:
                sequence.cached_at_start = sequence.computed
            self.running.append(sequence)
            return True
        return False

    def _first_in_line(self) -> S | None:
        has_room = len(self.running) + len(self.aside) < self.max_sequences
        ready = filter(self._reservations.is_ready, self.aside)
        return next(ready, next(iter(self.waiting), None) if has_room else None)

    def _grow(self, sequence: S, length: int) -> bool:
        missing = -(-length // BLOCK_SIZE) - len(sequence.blocks)
        if missing > self.pool.available:
            return False
        sequence.blocks += [self.pool.allocate() for _ in range(missing)]
        return True

    def _publish(self, sequence: S, stop: int) -> None:
        """Offer blocks as soon as they are scheduled. Each layer stores all of a step's keys before
        it attends, so a later sequence in the same step can already share them."""
        while self._prefix_caching and sequence.published < stop // BLOCK_SIZE:
            index = sequence.published
            self.pool.publish(sequence.blocks[index], sequence.block_hash(index))
            sequence.published += 1

    def _put_back(self, sequence: S) -> None:
        self._evict(sequence)
        self.add(sequence)
        self.waiting.move_to_end(sequence, last=False)

    def _evict(self, sequence: S) -> None:
        self.running.remove(sequence)
        self.pool.release(sequence.blocks)
        self._reservations.release(sequence)
        sequence.blocks, sequence.computed = [], 0
