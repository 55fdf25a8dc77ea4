"""The step loop: schedule, forward, sample, update. One thread at a time may use an engine."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from samebits.backends.protocol import Draw, Tensor
from samebits.engine.batching import build_batch, image_spans
from samebits.engine.blocks import BlockPool
from samebits.engine.image_cache import ImageCache
from samebits.engine.job import Choice, Job
from samebits.engine.limits import Limits
from samebits.engine.replays import Replays
from samebits.engine.scheduler import Chunk, Scheduler
from samebits.errors import CapacityError
from samebits.models.decoder import Decoder

_SCORED_AT_ONCE = 64  # rows of logits, so that scoring memory does not grow with the prompt


@dataclass
class Counters:
    """Totals since the engine started. Any thread may read them."""

    steps: int = 0
    computed_tokens: int = 0  # rows through the model, drafts included
    generated_tokens: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0


class Engine:
    def __init__(self, model: Decoder, limits: Limits, known_tokens: int) -> None:
        """Ids from `known_tokens` up only pad the head, and are never generated."""
        self.model = model
        self.limits = limits
        self.counters = Counters()
        self._backend = model.backend
        self._known_tokens = min(known_tokens, model.shape.vocabulary)
        self.replays = Replays(model, model.new_caches(limits.cache_blocks), limits.recordings)
        self._start_empty()

    @property
    def is_busy(self) -> bool:
        return bool(self.scheduler.running or self.scheduler.waiting)

    def add(self, job: Job) -> None:
        with job.guard:
            self.check_fits(len(job.request.prompt.token_ids))
            job.start()
            for choice in job.choices:
                self.scheduler.add(choice)

    def remove(self, job: Job) -> None:
        while job.choices:  # emptying the list frees the job without waiting for the collector
            self.scheduler.remove(job.choices.pop())

    def check_fits(self, length: int) -> None:
        if length > self.limits.cache_tokens:
            raise CapacityError(
                f"the request needs {length} tokens of cache, but the whole cache holds "
                f"{self.limits.cache_tokens}. Raise kv_cache_tokens"
            )

    def fail_running(self, error: BaseException) -> None:
        """Recover from a step that broke off."""
        for choice in self.scheduler.running:
            choice.job.fail(error)
        self._start_again()

    def step(self) -> None:
        chunks = self.scheduler.schedule()
        if not self._encode_images(chunks):
            self._start_again()
            return
        self._add_drafts(chunks)
        scored = [self._scored_positions(chunk) for chunk in chunks]
        sampled = [self._sampled_positions(chunk) for chunk in chunks]
        outputs = [[*a, *b] for a, b in zip(scored, sampled, strict=True)]
        batch = build_batch(chunks, outputs, self.images)
        states = self.replays.forward(batch)

        to_score, to_sample, row = [], [], 0
        for chunk, scores, samples in zip(chunks, scored, sampled, strict=True):
            to_score += [(chunk.sequence, p + 1, row + i) for i, p in enumerate(scores)]
            row += len(scores)
            if samples:
                to_sample.append((chunk, range(row, row + len(samples))))
            row += len(samples)
        self._score(states, to_score)
        self._sample(states, to_sample)
        self._backend.synchronize()
        self._update(chunks)

    def _encode_images(self, chunks: Sequence[Chunk[Choice]]) -> bool:
        """False if one could not be encoded, which fails its own request."""
        for chunk in chunks:
            try:
                for span, _, _ in image_spans(chunk):
                    self.images.encoding(span)
            except Exception as error:
                chunk.sequence.job.fail(error)
                return False
        return True

    def _add_drafts(self, chunks: Sequence[Chunk[Choice]]) -> None:
        """Guesses fill the rows that a small step computes almost for free."""
        limits, rows = self.limits, sum(chunk.stop - chunk.start for chunk in chunks)
        spare = min(limits.spare_rows, limits.batched_tokens) - rows
        room = limits.batched_tokens - rows
        for chunk in chunks if limits.draft_tokens else ():
            choice = chunk.sequence
            limit = min(limits.draft_tokens, choice.tokens_left - 1, room)
            if limit <= 0 or chunk.stop < len(choice.tokens):
                continue
            with choice.job.guard:
                matcher = choice.sampler.matcher
                draft = matcher.forced()[:limit] if matcher else []
                if not draft and spare > 0:
                    draft = choice.drafter.propose(choice.tokens, min(limit, spare))
                self.scheduler.add_draft(chunk, draft)
            spare, room = spare - len(chunk.draft), room - len(chunk.draft)

    def _scored_positions(self, chunk: Chunk[Choice]) -> range:
        """Those whose logits score the next prompt token."""
        choice = chunk.sequence
        return range(max(chunk.start, choice.first_needed), min(chunk.stop, len(choice.tokens) - 1))

    def _sampled_positions(self, chunk: Chunk[Choice]) -> range:
        choice = chunk.sequence
        return range(len(choice.tokens) - 1, chunk.stop) if choice.tokens_left else range(0)

    def _score(self, states: Tensor, wanted: Sequence[tuple[Choice, int, int]]) -> None:
        """`wanted` holds a choice, a prompt position, and the row of `states` that predicts it."""
        for start in range(0, len(wanted), _SCORED_AT_ONCE):
            group = wanted[start : start + _SCORED_AT_ONCE]
            draws = [
                Draw(i, given=c.tokens[position], num_top=c.request.sampling.prompt_logprobs or 0)
                for i, (c, position, _) in enumerate(group)
                if c.has_score(position)
            ]
            logits = self._logits(states, [row for *_, row in group])
            picks = iter(self._backend.sample(logits, draws, self._known_tokens))
            for choice, position, _ in group:
                with choice.job.guard:
                    choice.add_score(next(picks) if choice.has_score(position) else None)

    def _sample(self, states: Tensor, wanted: Sequence[tuple[Chunk[Choice], range]]) -> None:
        """Draw one token for each chunk, then another for each whose draft was right, and so on.

        Each draw sees the state that its predecessor left, exactly as if it had its own step.
        """
        logits = self._logits(states, [row for _, rows in wanted for row in rows])
        first_rows = itertools.accumulate((len(rows) for _, rows in wanted), initial=0)
        active = [(chunk, row) for (chunk, _), row in zip(wanted, first_rows, strict=False)]
        accepted = 0
        while active:
            drawing, draws = [], []
            for chunk, row in active:
                if not chunk.sequence.job.future.done():
                    with chunk.sequence.job.guard:
                        draws.append(chunk.sequence.sampler.draw(row + accepted))
                        drawing.append((chunk, row))
            picks = self._backend.sample(logits, draws, self._known_tokens)
            self.counters.generated_tokens += len(picks)
            active = []
            for (chunk, row), pick in zip(drawing, picks, strict=True):
                choice = chunk.sequence
                with choice.job.guard:
                    choice.add_token(pick)
                    was_guessed = chunk.draft[accepted : accepted + 1] == (pick.token,)
                    if was_guessed and not choice.finish_reason:
                        active.append((chunk, row))
                    elif chunk.draft:
                        choice.drafter.record(len(chunk.draft), accepted)
                        self.counters.accepted_tokens += accepted
            accepted += 1

    def _logits(self, states: Tensor, rows: Sequence[int]) -> Tensor:
        indices = self._backend.indices(np.array(rows, np.int64))
        return self.model.logits(self._backend.take_rows(states, indices))

    def _update(self, chunks: Sequence[Chunk[Choice]]) -> None:
        self.counters.steps += 1
        for chunk in chunks:
            choice = chunk.sequence
            self.counters.computed_tokens += chunk.stop - chunk.start
            self.counters.drafted_tokens += len(chunk.draft)
            if choice.request.sampling.max_tokens == 0 and chunk.stop == len(choice.tokens):
                choice.finish("length")
            if choice.finish_reason:
                self.scheduler.remove(choice)
                continue
            # The slots of rejected drafts are simply written again.
            choice.computed = min(chunk.stop, len(choice.tokens) - 1)
            with choice.job.guard:
                self.check_fits(len(choice.tokens))
        for job in dict.fromkeys(chunk.sequence.job for chunk in chunks):
            with job.guard:
                job.complete_if_finished()
            if job.future.done():
                self.remove(job)

    def _start_again(self) -> None:
        """Blocks of a step that did not run are published but unwritten, so none is kept."""
        choices = [*self.scheduler.running, *self.scheduler.waiting]
        self._start_empty()
        for choice in choices:
            choice.blocks = []
            if not choice.job.future.done():
                self.scheduler.add(choice)

    def _start_empty(self) -> None:
        limits = self.limits
        self.images = ImageCache(self.model.vision, limits.image_bytes)
        self.scheduler: Scheduler[Choice] = Scheduler(
            BlockPool(limits.cache_blocks),
            self.images,
            limits.sequences,
            limits.batched_tokens,
            limits.prefix_caching,
        )
