"""Who runs in each step. Integers and queues only: no tensors, and no prefill or decode phase."""

from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

from samebits.device.protocol import BLOCK_SIZE, blocks_for
from samebits.engine.caches.blocks import BlockPool
from samebits.engine.caches.states import States
from samebits.engine.caches.windows import Windows
from samebits.engine.scheduling.sequence import Chunk, S, TokenSequence

S_contra = TypeVar("S_contra", bound=TokenSequence, contravariant=True)


class Reservations(Protocol[S_contra]):
    """What a running sequence needs besides its blocks."""

    def catch_up(self, sequence: S_contra, running: Iterable[S_contra]) -> bool:
        """Give it what others have found out about its prefix. False if more is about to come."""

    def reserve(self, sequence: S_contra) -> bool:
        """Asked again when a sequence that stood aside starts. One `release` undoes both."""

    def is_ready(self, sequence: S_contra) -> bool:
        """Whether all that it needs from `computed` on has been made."""

    def release(self, sequence: S_contra) -> None: ...


@dataclass(eq=False)
class Scheduler(Generic[S]):
    """First come, first served. When blocks run out, the newest sequence gives up its own and is
    computed again later. Every sequence must fit the pool alone, so the oldest always advances.

    A sequence whose reservation is still being made stands aside, with no blocks, and lets others
    pass. Once ready, it is first in line.
    """

    pool: BlockPool
    reservations: Reservations[S]
    max_sequences: int
    prefix_caching: bool
    windows: Windows | None = None
    states: States | None = None
    preemptions: int = 0

    def __post_init__(self) -> None:
        self.running: list[S] = []
        self.aside: list[S] = []
        self.waiting: OrderedDict[S, None] = OrderedDict()  # a queue that any member can leave
        self._recent = [each for each in (self.windows, self.states) if each]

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
            self.reservations.release(sequence)
        else:
            self.waiting.pop(sequence, None)

    def schedule(self, budget: int) -> list[Chunk[S]]:
        """Spend the token budget closing the gap between each sequence's tokens and its cache."""
        chunks: list[Chunk[S]] = []
        while budget > 0 and (len(chunks) < len(self.running) or self._admit(budget)):
            sequence = self.running[len(chunks)]
            start = sequence.computed
            landmarks = [position for position in sequence.landmarks if position > start]
            stop = sequence.next_break(min(len(sequence.tokens), start + budget, *landmarks))
            trial = sequence.trial if stop == len(sequence.tokens) else ()
            if trial and self._recent and start < stop - 1:  # so that little has to be undone
                stop, trial = stop - 1, ()
            if not self._make_room(sequence, stop + len(trial)):
                break
            chunks.append(Chunk(sequence, start, stop + len(trial), trial))
            self._publish(sequence, stop)
            budget -= stop + len(trial) - start
        return chunks

    def takes_draft(self, chunk: Chunk[S]) -> bool:
        is_cheap = not self.states or chunk.stop - chunk.start == 1  # see `advance`
        return is_cheap and chunk.stop == len(chunk.sequence.tokens)

    def add_draft(self, chunk: Chunk[S], draft: list[int]) -> None:
        """Guessed tokens ride along if there are blocks for them. They are never published."""
        if self.takes_draft(chunk) and self.grow(chunk.sequence, chunk.stop + len(draft)):
            chunk.draft = tuple(draft)
            chunk.stop += len(draft)

    def advance(self, chunk: Chunk[S]) -> None:
        """The slots of a wrong draft are simply written again. A state that has taken one in is
        useless, so its whole chunk is computed again, from the state before it."""
        sequence = chunk.sequence
        is_lost = self.states and chunk.went_too_far
        sequence.computed = chunk.start if is_lost else min(chunk.stop, len(sequence.tokens) - 1)

    def take_back(self, chunks: Iterable[Chunk[S]]) -> None:
        """These were scheduled but not computed. Whoever counted on their blocks starts again."""
        unwritten: set[tuple[BlockPool, int]] = set()
        for chunk in chunks:
            offered = range(chunk.start // BLOCK_SIZE, chunk.sequence.published)
            unwritten |= self._held(chunk.sequence, offered)
        for pool, block in unwritten:
            pool.withdraw(block)
        for sequence in self.running[::-1]:
            if unwritten & self._held(sequence, range(len(sequence.blocks))):
                self._put_back(sequence)

    def _held(self, sequence: S, indices: range) -> set[tuple[BlockPool, int]]:
        held = {(self.pool, block) for block in sequence.blocks[indices.start : indices.stop]}
        if windows := self.windows:
            own = sequence.window_blocks
            held |= {(windows.pool, own[index]) for index in own if index in indices}
        return held

    def _make_room(self, sequence: S, stop: int) -> bool:
        """False if it is the newest, and so has had to give up its own blocks."""
        while not self.grow(sequence, stop):
            newest = self.running[-1]
            self._put_back(newest)
            self.preemptions += 1
            if newest is sequence:
                return False
        return True

    def _admit(self, budget: int) -> bool:
        while (sequence := self._first_in_line()) is not None:
            if self.prefix_caching and not self.reservations.catch_up(sequence, self.running):
                break
            reusable = sequence.first_needed // BLOCK_SIZE if self.prefix_caching else 0
            matched = self.pool.find(map(sequence.block_hash, range(reusable)))
            found = matched[: self._resumable(sequence, len(matched))]
            if not self._has_room(sequence, found, budget):
                break
            if not self.reservations.reserve(sequence):
                break
            self.waiting.pop(sequence, None)
            self.aside = [other for other in self.aside if other is not sequence]
            sequence.computed = len(found) * BLOCK_SIZE
            if self.reservations.is_ready(sequence):
                self._start(sequence, found, len(matched))
                return True
            self.aside.append(sequence)
        return False

    def _resumable(self, sequence: S, blocks: int) -> int:
        """The longest prefix within these blocks that every kind of layer can go on from."""
        lengths = set(range(blocks + 1))
        for each in self._recent:
            lengths &= {0, *each.resumable(sequence, blocks)}
        return max(lengths)

    def _has_room(self, sequence: S, found: list[int], budget: int) -> bool:
        new = blocks_for(len(sequence.tokens)) - len(found)
        at_once = min(new, blocks_for(budget))
        fits_window = not self.windows or self.windows.has_room(sequence, len(found), at_once)
        return fits_window and self.pool.can_take(found, new, must=not self.running)

    def _start(self, sequence: S, found: list[int], matched: int) -> None:
        self.pool.share(found)
        sequence.blocks, sequence.published = found, len(found)
        for each in self._recent:
            each.resume(sequence, len(found))
        if self.states and self.prefix_caching:
            # A state is as large as thousands of tokens' keys, so only two are kept: where this
            # prompt parts from an earlier one, and at its end, for its repeats and next turn.
            whole = (len(sequence.tokens) - 1) // BLOCK_SIZE
            sequence.landmarks = {matched * BLOCK_SIZE, whole * BLOCK_SIZE}
        if sequence.cached_at_start is None:
            sequence.cached_at_start = sequence.computed
        self.running.append(sequence)

    def _first_in_line(self) -> S | None:
        has_room = len(self.running) + len(self.aside) < self.max_sequences
        ready = filter(self.reservations.is_ready, self.aside)
        return next(ready, next(iter(self.waiting), None) if has_room else None)

    def grow(self, sequence: S, stop: int) -> bool:
        """Blocks for all its tokens, and a window that reaches `stop`."""
        missing = blocks_for(max(stop, len(sequence.tokens))) - len(sequence.blocks)
        if missing > 0 and not self.pool.can_take((), missing, must=len(self.running) == 1):
            return False
        sequence.blocks += [self.pool.allocate() for _ in range(missing)]
        return not self.windows or self.windows.slide(sequence, stop)

    def _publish(self, sequence: S, stop: int) -> None:
        """Offer blocks as soon as they are scheduled. Each layer stores all of a step's keys before
        it attends, so a later sequence in the same step can already share them."""
        while self.prefix_caching and sequence.published < stop // BLOCK_SIZE:
            index = sequence.published
            self.pool.publish(sequence.blocks[index], sequence.block_hash(index))
            if self.windows:
                self.windows.publish(sequence, index)
            sequence.published += 1

    def _put_back(self, sequence: S) -> None:
        self._evict(sequence)
        self.add(sequence)
        self.waiting.move_to_end(sequence, last=False)

    def _evict(self, sequence: S) -> None:
        self.running.remove(sequence)
        self.pool.release(sequence.blocks)
        for each in self._recent:
            each.release(sequence)
        self.reservations.release(sequence)
        sequence.blocks, sequence.computed = [], 0
