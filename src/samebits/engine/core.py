"""The step loop: schedule, forward, sample, update. One thread at a time may use an engine."""

import contextlib
import itertools
import logging
import time
from collections import defaultdict
from collections.abc import Sequence

from samebits.adapters.slots import AdapterSlots
from samebits.adapters.version import WeightsVersion
from samebits.device.protocol import BLOCK_SIZE, blocks_for
from samebits.device.sharing import Share
from samebits.engine.caches.image_cache import ImageCache, Offload, on_new_thread
from samebits.engine.caches.scores import ScoreCache
from samebits.engine.counters import Counters
from samebits.engine.drafts.choosing import add_drafts, only_decodes
from samebits.engine.drafts.model import DraftModel
from samebits.engine.forward.batching import build_batch
from samebits.engine.forward.passes import Passes
from samebits.engine.forward.tasks import Head, conclude, output_positions
from samebits.engine.limits import Limits
from samebits.engine.requests.ticket import Choice, Ticket
from samebits.engine.scheduling.pools import new_caches, new_scheduler
from samebits.engine.scheduling.reservations import ChoiceReservations
from samebits.engine.scheduling.scheduler import Scheduler
from samebits.engine.scheduling.sequence import Chunk
from samebits.errors import CapacityError, MemoryRanOutError, SamebitsError
from samebits.util import machine

_NAP_SECONDS = 0.002  # while there is nothing to do but wait for pixels

_log = logging.getLogger("samebits")


class Engine:
    def __init__(
        self,
        version: WeightsVersion,
        limits: Limits,
        share: Share,
        offload: Offload = on_new_thread,
        draft_model: DraftModel | None = None,
    ) -> None:
        self.limits, self.share, self.counters = limits, share, Counters()
        self._backend, self._offload = version.backend, offload
        self._caches, self.draft_model = new_caches(version.decoder, limits), draft_model
        self.use(version)

    def use(self, version: WeightsVersion) -> None:
        """While idle, turn to these weights, and forget all that was computed with others."""
        self.version, self.model = version, version.decoder
        self.adapters = AdapterSlots(version, self.limits.adapters)
        self.images = ImageCache(
            self.adapters, self.limits.image_bytes, self._offload, self.counters
        )
        self._scores = ScoreCache()
        self._start_on_empty_caches()

    def _start_on_empty_caches(self) -> None:
        self.passes = Passes(self.model, self._caches, self.limits.recordings, self.counters)
        self._own_passes: dict[int, Passes] = {}  # by the slot of an adapter with its own decoder
        reservations = ChoiceReservations(self.images, self.adapters, self._scores)
        self.scheduler: Scheduler[Choice] = new_scheduler(self.model, self.limits, reservations)

    @property
    def is_busy(self) -> bool:
        return bool(self.scheduler.running or self.scheduler.aside or self.scheduler.waiting)

    def add(self, ticket: Ticket) -> None:
        with ticket.guard:
            self._make_room_for(len(ticket.request.prompt.token_ids))
            ticket.fingerprint = ticket.request.variant.fingerprint(self.version.digest)
            for choice in ticket.choices:
                self.scheduler.add(choice)

    def remove(self, ticket: Ticket) -> None:
        while ticket.choices:  # an empty list frees the ticket without waiting for the collector
            self.scheduler.remove(ticket.choices.pop())

    def check_fits(self, length: int) -> None:
        """Against the settings, whatever memory is free. Any thread may ask."""
        most = max(self.limits.most_cache_blocks, self.limits.cache_blocks) * BLOCK_SIZE
        if length > most:
            raise CapacityError(
                f"the request needs {length} tokens of cache, but the whole cache holds {most}. "
                "Raise kv_cache_tokens or kv_cache_memory_bytes"
            )

    def _make_room_for(self, length: int) -> None:
        """Between steps, see to it that a sequence of this length could run alone."""
        self.check_fits(length)
        blocks, pool = blocks_for(length), self.scheduler.pool
        if blocks <= pool.ever_used:
            return
        more = (blocks - pool.ever_used) * BLOCK_SIZE * self.model.footprint.token_bytes
        has_memory = not self.share.is_cpu or more <= machine.free_memory()
        if has_memory and blocks > pool.size:
            larger = self.limits.enlarged(self.model, blocks, self.share.free_memory())
            if has_memory := larger.cache_blocks >= blocks:
                self._replace_caches(larger)
        if not has_memory:
            raise MemoryRanOutError(
                f"there is no memory left for the {length} tokens of cache that the request needs. "
                "Free some, or use a smaller or quantised model"
            )

    def _replace_caches(self, limits: Limits) -> None:
        """Two sets may not fit side by side, so every sequence is computed again, as if it had
        been preempted."""
        sequences, preemptions = self.scheduler.sequences, self.scheduler.preemptions
        for sequence in sequences:
            self.scheduler.remove(sequence)
        self._caches = []
        self._start_on_empty_caches()  # recorded passes keep the old caches alive
        self._backend.synchronize()
        try:
            self._caches = new_caches(self.model, limits)
            self.share.cache_bytes += limits.cache_bytes(self.model)
            self.share.cache_bytes -= self.limits.cache_bytes(self.model)
            self.limits = limits
        finally:
            self._caches = self._caches or new_caches(self.model, self.limits)
            self._start_on_empty_caches()
            self.scheduler.preemptions = preemptions
            for sequence in sequences:
                self.scheduler.add(sequence)

    def step(self) -> None:
        """While an image is being encoded, it has half of the token budget."""
        budget = self._token_budget()
        has_encoded = self._encode_images(budget / 2)
        chunks = self.scheduler.schedule(budget - budget // 2 if has_encoded else budget)
        if not chunks and not has_encoded:
            time.sleep(_NAP_SECONDS)
            return
        add_drafts(chunks, self.scheduler, self.limits, self.draft_model)
        # Asked first, since the step gives a prompt its first token.
        drafter = self.draft_model
        is_timed, start = drafter and only_decodes(chunks, self.limits), time.perf_counter()
        self._update(self._compute_or_divide(chunks))
        if drafter and is_timed:
            rows = sum(chunk.stop - chunk.start for chunk in chunks)
            drafter.odds.note_step(rows, time.perf_counter() - start)
        self.counters.steps += 1

    def _token_budget(self) -> int:
        """One image is many whole steps of work, so steps are half as long while others wait."""
        choices = [*self.scheduler.running, *self.scheduler.aside]
        reads_image = any(
            c.request.prompt.spans and c.computed < len(c.request.prompt.token_ids) for c in choices
        )
        is_shared = reads_image and any(choice.picks for choice in choices)
        return max(self.limits.batched_tokens // (2 if is_shared else 1), 1)

    def _encode_images(self, tokens: float) -> bool:
        """Do as much work as that many tokens are, for the oldest choices that stand aside."""
        left = budget = int(tokens * self.model.shape.work_per_token)
        for choice in self.scheduler.aside:
            with choice.ticket.guard:
                left -= self.images.encode(choice, left)
                self._backend.synchronize()
            if choice.ticket.future.done():
                self.remove(choice.ticket)
                return True
            if left <= 0 or not self.images.is_ready(choice):
                break
        return left < budget

    def _compute_or_divide(self, chunks: list[Chunk[Choice]]) -> list[Chunk[Choice]]:
        """Work that breaks off is done again in halves, which gives the same bits. So a lack of
        memory usually passes, and a fault is left with its own request. Returns what was done."""
        done, pending, states = [], [chunks] if chunks else [], self.scheduler.states
        while pending:
            group = pending.pop()
            try:
                if len(apart := self._by_pass(group)) > 1:
                    pending += reversed(apart)
                    continue
                with contextlib.ExitStack() as stack:
                    self._compute(
                        group, stack.enter_context(states.advancing(group)) if states else []
                    )
                done += group
            except Exception as error:
                if isinstance(error, SamebitsError) and error.code == "closed":
                    raise
                if halves := _halves(group, isinstance(error, MemoryError)):
                    pending += reversed(halves)
                    continue
                if not isinstance(error, MemoryError):
                    _log.exception("a request broke off its step")
                group[0].sequence.ticket.fail(error)
                self.scheduler.take_back(itertools.chain(group, *pending))
                return [*done, *group]  # so that the update removes the failed ticket
        return done

    def _by_pass(self, chunks: list[Chunk[Choice]]) -> list[list[Chunk[Choice]]]:
        """All share one, but for adapters that replace tensors or add tokens."""
        groups: defaultdict[tuple[Passes, int], list[Chunk[Choice]]] = defaultdict(list)
        for chunk in chunks:
            choice = chunk.sequence
            groups[self._passes_for(choice), choice.request.variant.known_tokens].append(chunk)
        return list(groups.values())

    def _passes_for(self, choice: Choice) -> Passes:
        decoder, slot = self.adapters.decoder(choice.adapter), self.adapters.slot(choice.adapter)
        own = self._own_passes
        if decoder is self.model:
            own.pop(slot, None)
            return self.passes
        if slot not in own or own[slot].model is not decoder:
            own[slot] = Passes(decoder, self._caches, self.limits.recordings, self.counters)
        return own[slot]

    def _compute(self, chunks: Sequence[Chunk[Choice]], new_states: Sequence[int]) -> None:
        slots = [self.adapters.slot(chunk.sequence.adapter) for chunk in chunks]
        outputs, first = list(map(output_positions, chunks)), chunks[0].sequence
        batch = build_batch(chunks, outputs, self.images, new_states, slots)
        passes = self._passes_for(first)
        states = passes.forward(batch, self.version.corrected_matrices)
        known = first.request.variant.known_tokens
        conclude(Head(passes.model, states, batch, known, self.counters), chunks)
        self._backend.synchronize()

    def _update(self, chunks: Sequence[Chunk[Choice]]) -> None:
        for chunk in chunks:
            choice = chunk.sequence
            self.counters.computed_tokens += chunk.stop - chunk.start
            self.counters.drafted_tokens += 0 if choice.trial else len(chunk.draft)
            self._scores.offer(choice)
            if choice.request.task != "generate" and chunk.stop == len(choice.tokens):
                choice.finish("length")
            if choice.finish_reason:
                self.scheduler.remove(choice)
            else:
                self.scheduler.advance(chunk)
        for choice in (chunk.sequence for chunk in chunks):
            length = len(choice.tokens) + len(choice.trial)
            if not choice.finish_reason and length > BLOCK_SIZE * len(choice.blocks):
                with choice.ticket.guard:
                    self._make_room_for(length)
        for ticket in dict.fromkeys(chunk.sequence.ticket for chunk in chunks):
            choices = ticket.choices.copy()
            if ticket.future.done():
                self.remove(ticket)
            elif all(choice.finish_reason for choice in choices):
                self.remove(ticket)
                ticket.deliver(ticket, choices)


def _halves(chunks: list[Chunk[Choice]], may_cut: bool) -> list[list[Chunk[Choice]]]:
    """Smaller groups with the same work, or none. Drafts go, since some may have been accepted."""
    plain = [
        c if c.sequence.trial else Chunk(c.sequence, c.start, c.stop - len(c.draft)) for c in chunks
    ]
    if len(plain) > 1:
        return [plain[: len(plain) // 2], plain[len(plain) // 2 :]]
    if chunks[0].draft:
        return [] if plain[0].draft else [plain]
    choice, start, stop = plain[0].sequence, plain[0].start, plain[0].stop
    if may_cut and start < (middle := choice.next_break((start + stop) // 2)) < stop:
        return [[Chunk(choice, start, middle)], [Chunk(choice, middle, stop)]]
    return []
