"""Guesses by a smaller model, which follows each choice in a cache of its own."""

import contextlib
import logging
import math
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from samebits.device.protocol import Draw, Pick
from samebits.engine.counters import Counters
from samebits.engine.drafts.odds import Odds
from samebits.engine.forward.batching import text_batch
from samebits.engine.forward.passes import Passes
from samebits.engine.forward.tasks import Head
from samebits.engine.limits import Limits
from samebits.engine.requests.ticket import Choice
from samebits.engine.scheduling.pools import new_caches, new_scheduler
from samebits.engine.scheduling.scheduler import Scheduler
from samebits.engine.scheduling.sequence import Chunk, TokenSequence
from samebits.layers.decoder import Decoder

_USUAL_ANSWER = 128  # tokens, until an answer has proved longer
_USUAL_CHANCE = 0.7
_CONFIDENCES = 5  # kinds of guess, by the probability that the draft model gives it

_log = logging.getLogger("samebits")


class _Follower(TokenSequence):
    """It shares its choice's list of tokens. Guesses lie past them, and are never published."""

    def __init__(self, choice: Choice) -> None:
        super().__init__(choice.tokens, {}, choice.request.salt)
        self.samples = choice.request.sampling.temperature > 0
        self.guesses: list[Pick] = []
        self.guessed_from = 0


@dataclass
class _Draft:
    follower: _Follower
    longest: int
    tokens: list[int] = field(default_factory=list)
    chances: list[float] = field(default_factory=list)  # that it is right up to each token

    @property
    def chance(self) -> float:
        return self.chances[-1] if self.chances else 1.0


class _NoReservations:
    def catch_up(self, sequence: _Follower, running: Iterable[_Follower]) -> bool:
        return True

    def reserve(self, sequence: _Follower) -> bool:
        return True

    is_ready = reserve

    def release(self, sequence: _Follower) -> None:
        pass


class DraftModel:
    """It reads only text: no images, adapters or grammars. `context` is the longest that it takes,
    and its guesses are among the first `vocabulary` tokens."""

    def __init__(
        self, model: Decoder, limits: Limits, target: Decoder, context: int, vocabulary: int
    ) -> None:
        self.model, self.limits, self.odds = model, limits, Odds(limits.spare_rows)
        self._longest = min(context, limits.cache_tokens) - limits.draft_tokens
        self._vocabulary, self._counters = vocabulary, Counters()
        self._relative_work = model.shape.work_per_token / target.shape.work_per_token
        self._passes = Passes(model, new_caches(model, limits), limits.recordings, self._counters)
        self._start_afresh()

    def _start_afresh(self) -> None:
        self._followers: dict[int, _Follower] = {}  # by the id of the list that each shares
        self._scheduler: Scheduler[_Follower] = new_scheduler(
            self.model, self.limits, _NoReservations(), states_each=3
        )

    def propose(
        self, wanted: Mapping[Choice, int], running: Sequence[Choice], rows: int, room: int
    ) -> dict[Choice, list[int]]:
        """Drafts of up to the `wanted` lengths, and `room` tokens in all, for a step of `rows`."""
        try:
            self._catch_up_with(running)
            if not self.odds.begin(rows):
                return {}
            drafts, passes = self._draft(wanted, room)
        except Exception as error:  # whatever it is, the requests can do without guesses
            if not isinstance(error, MemoryError) and getattr(error, "code", "") != "closed":
                _log.exception("the draft model failed, and is no longer used")
                self._longest = 0
            self._start_afresh()
            return {}
        self.odds.end(rows, passes, [c for draft in drafts.values() for c in draft.chances])
        return {choice: draft.tokens for choice, draft in drafts.items()}

    def _catch_up_with(self, running: Sequence[Choice]) -> None:
        """Learn from the last guesses, and drop the followers that can be of no more use."""
        followed = (choice for choice in running if id(choice.tokens) in self._followers)
        kept = {id(choice.tokens) for choice in followed if self._can_follow(choice)}
        for key, follower in list(self._followers.items()):
            right = self._judge(follower)
            if key not in kept:
                self._scheduler.remove(self._followers.pop(key))
            elif follower.computed == follower.guessed_from and not self._scheduler.states:
                # Their keys are in the cache, but for the last guess's, which was never run.
                follower.computed = min(follower.computed + right, len(follower.tokens) - 1)

    def _judge(self, follower: _Follower) -> int:
        """How many of its guesses were both right and run."""
        guesses, follower.guesses, right = follower.guesses, [], 0
        for guess, token in zip(guesses, follower.tokens[follower.guessed_from :], strict=False):
            self.odds.note_guess(follower.samples, guess.token == token, _USUAL_CHANCE)
            kind, prior = _kind(follower, guess)
            self.odds.note_guess(kind, guess.token == token, prior)
            if guess.token != token:
                break
            right += 1
        return max(min(right, len(guesses) - 1), 0)

    def _can_follow(self, choice: Choice) -> bool:
        return (
            len(choice.tokens) <= self._longest
            and max(choice.tokens[self._known(choice) :], default=0) < self.model.embedding_rows
        )

    def _known(self, choice: Choice) -> int:
        follower = self._followers.get(id(choice.tokens))
        return follower.computed if follower else 0

    def _repays_reading(self, choice: Choice) -> bool:
        """A long prompt costs more to read than drafts can save on a short answer."""
        to_come = min(choice.tokens_left, max(len(choice.picks), _USUAL_ANSWER))
        unread = len(choice.tokens) - self._known(choice)
        return unread * self._relative_work <= to_come * self.limits.spare_rows / 3

    def _draft(self, wanted: Mapping[Choice, int], room: int) -> tuple[dict[Choice, _Draft], int]:
        """With the number of passes that they took."""
        odds, scheduler = self.odds, self._scheduler
        usual = {samples: odds.chance(samples, _USUAL_CHANCE) for samples in (False, True)}
        chances = {choice: usual[choice.request.sampling.temperature > 0] for choice in wanted}
        choices = [c for c in wanted if odds.is_worth_a_row(chances[c]) and self._repays_reading(c)]
        choices = list(filter(self._can_follow, choices))[:room]
        if not odds.is_worth_a_pass([chances[choice] for choice in choices]):
            return {}, 0
        drafts = {choice: _Draft(self._follower_of(choice), wanted[choice]) for choice in choices}
        chunks = [c for c in scheduler.schedule(self.limits.batched_tokens) if c.start < c.stop]
        picks, passes = self._run(chunks), 1
        for chunk in chunks:
            chunk.sequence.computed = chunk.sequence.guessed_from = chunk.stop
        growing = [d for d in drafts.values() if d.follower in picks]
        growing = [d for d in growing if d.follower.computed == len(d.follower.tokens)]
        with contextlib.ExitStack() as stack:
            if scheduler.states:
                stack.enter_context(scheduler.states.restoring([d.follower for d in growing]))
            while True:
                growing = [d for d in growing if self._extend(d, picks[d.follower])]
                room -= len(growing)
                hopes = {id(d): d.chance * usual[d.follower.samples] for d in growing}
                growing = [d for d in growing if odds.is_worth_a_row(hopes[id(d)])]
                growing = [d for d in growing if len(d.tokens) < d.longest][:room]
                chunks = [_after_guesses(d.follower) for d in growing]
                if not odds.is_worth_a_pass([hopes[id(d)] for d in growing]) or not all(
                    scheduler.grow(chunk.sequence, chunk.stop) for chunk in chunks
                ):
                    return drafts, passes
                picks, passes = self._run(chunks), passes + 1

    def _follower_of(self, choice: Choice) -> _Follower:
        if (key := id(choice.tokens)) not in self._followers:
            self._followers[key] = _Follower(choice)
            self._scheduler.add(self._followers[key])
        return self._followers[key]

    def _extend(self, draft: _Draft, guess: Pick) -> bool:
        """A guess that is not worth a row still shows, one step later, whether it was right."""
        if guess.token < 0:
            return False
        draft.follower.guesses.append(guess)
        chance = draft.chance * self.odds.chance(*_kind(draft.follower, guess))
        if is_taken := self.odds.is_worth_a_row(chance):
            draft.tokens.append(guess.token)
            draft.chances.append(chance)
        return is_taken

    def _run(self, chunks: Sequence[Chunk[_Follower]]) -> dict[_Follower, Pick]:
        """The likeliest token after each chunk. Every row is an output, so that passes recur."""
        if not chunks:
            return {}
        start, states = time.perf_counter(), self._scheduler.states
        with states.advancing(chunks, always=True) if states else contextlib.nullcontext() as slots:
            batch = text_batch(chunks, [range(c.start, c.stop) for c in chunks], slots or ())
            final_states = self._passes.forward(batch, 0)
            head = Head(self.model, final_states, batch, self._vocabulary, self._counters)
            logits = head.logits((batch.query_starts[1:] - 1).tolist())
            picks = head.sample(logits, [Draw(row) for row in range(len(chunks))])
        self.model.backend.synchronize()
        if len(batch.token_ids) <= 2 * len(chunks):  # not a prompt
            self.odds.note_pass(time.perf_counter() - start)
        return {chunk.sequence: pick for chunk, pick in zip(chunks, picks, strict=True)}


def _after_guesses(follower: _Follower) -> Chunk[_Follower]:
    stop = len(follower.tokens) + len(follower.guesses)
    return Chunk(follower, stop - 1, stop, (follower.guesses[-1].token,))


def _kind(follower: _Follower, guess: Pick) -> tuple[tuple[bool, int], float]:
    """And the chance to expect of that kind at first."""
    confidence = min(int(math.exp(guess.logprob) * _CONFIDENCES), _CONFIDENCES - 1)
    return (follower.samples, confidence), (confidence + 1.5) / (_CONFIDENCES + 1)
