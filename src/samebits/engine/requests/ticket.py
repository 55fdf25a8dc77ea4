"""A request inside the engine, and the state of each of its choices."""

import contextlib
import functools
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from dataclasses import dataclass
from typing import Any

from samebits.device.protocol import NON_FINITE, NOTHING_ALLOWED, Pick
from samebits.engine.drafts.repeats import Repeats
from samebits.engine.forward.sampler import Sampler
from samebits.engine.requests.picks import Picks, ranked_logprobs
from samebits.engine.requests.request import Request, Spelling
from samebits.engine.requests.text import TextBuilder
from samebits.engine.scheduling.sequence import TokenSequence
from samebits.errors import GenerationError, MemoryRanOutError, SamebitsError
from samebits.outputs import Logprob
from samebits.util.arrays import FloatArray


@dataclass(frozen=True, slots=True)
class TokenEvent:
    """One generated token. `text` is what has become final, which may lag behind the tokens."""

    index: int
    token_id: int
    text: str
    finish_reason: str | None
    pick: Pick | None  # if log-probabilities were asked for
    tokenizer: Spelling
    finished: "Choice | None"  # with its last token, for `Variant.result_of`
    reasoning: str = ""  # thinking that has become final, which `text` then leaves out

    @property
    def logprobs(self) -> dict[int, Logprob] | None:
        """Made when asked for, which must not be on the engine's thread."""
        pick, decode = self.pick, self.tokenizer.decode
        return ranked_logprobs(pick, lambda token: decode([token])) if pick else None


Listener = Callable[[TokenEvent], None]
"""Called on the engine's thread, so it must be quick. If it raises, its request fails."""


@dataclass(frozen=True)
class _Guard:
    """A fault in one request's own work, under `with ticket.guard`, fails that request alone."""

    future: Future[Any]
    texts: list[TextBuilder]  # of its choices

    def fail(self, error: BaseException) -> None:
        if isinstance(error, MemoryError):
            error = MemoryRanOutError("memory ran out. Try again, or lower kv_cache_tokens")
        if isinstance(error, SamebitsError) and any(each.text for each in self.texts):
            error.partial_texts = [each.text for each in self.texts]
        with contextlib.suppress(InvalidStateError):  # it was cancelled, or has failed already
            self.future.set_exception(error)

    def __enter__(self) -> None:
        pass

    def __exit__(self, _: object, error: BaseException | None, __: object) -> bool:
        if isinstance(error, Exception):
            self.fail(error)
        return isinstance(error, Exception)


class Ticket:
    """Made on the caller's thread. The engine passes its finished choices to `deliver`."""

    def __init__(
        self,
        request: Request,
        listener: Listener | None,
        deliver: Callable[["Ticket", list["Choice"]], None],
        request_id: str = "",
    ) -> None:
        self.request_id = request_id
        self.request = request
        self.listener = listener
        self.fingerprint = ""  # known once the engine takes it in
        self.deliver = deliver
        self.future: Future[Any] = Future()  # stays pending, so it can be cancelled
        self.choices = [Choice(self, index) for index in range(request.sampling.n)]
        self.guard = _Guard(self.future, [choice.text for choice in self.choices])

    def fail(self, error: BaseException) -> None:
        self.guard.fail(error)


class Choice(TokenSequence):
    def __init__(self, ticket: Ticket, index: int) -> None:
        prompt, sampling = ticket.request.prompt, ticket.request.sampling
        marks = {at: digest for span in prompt.spans for at, digest in span.marks().items()}
        super().__init__(list(prompt.token_ids), marks, ticket.request.salt)
        self.ticket, self.request, self.index = ticket, ticket.request, index
        self.adapter = ticket.request.variant.adapter
        self.repeats = Repeats()
        self.picks = Picks()
        self.text = TextBuilder(sampling.stop, sampling.keeps_stop)
        self._is_prelude = ticket.request.prelude()
        self.finish_reason: str | None = None
        self.states: list[FloatArray] = []  # of the positions to pool, a piece for each chunk
        self.pooled: FloatArray | None = None  # which takes their place
        # One entry for each prompt token scored so far. The first choice scores for all of them.
        self.prompt_picks: Picks | None = None
        self.new_scores: list[Pick | None] = []  # the last of those, not yet offered to others
        if sampling.prompt_logprobs is not None and index == 0:
            self.prompt_picks, self._placeholders = Picks(), prompt.placeholder_positions()
            self.add_score(None)

    @functools.cached_property
    def sampler(self) -> Sampler:
        """Made at the first draw, so that a waiting choice holds no copy of its grammar."""
        return Sampler(self.request, self.index, self.request.variant.vocabulary)

    @property
    def first_needed(self) -> int:
        if pooling := self.request.pooling:
            if self.pooled is not None:
                return len(self.tokens) - 1
            return pooling.positions.start + sum(map(len, self.states))
        if self.prompt_picks and len(self.prompt_picks) < len(self.request.prompt.token_ids):
            return len(self.prompt_picks) - 1
        return len(self.tokens) - 1

    def next_break(self, position: int) -> int:
        return self.request.prompt.next_break(position)

    @property
    def tokens_left(self) -> int:
        return self.request.sampling.max_tokens - len(self.picks)

    @property
    def stop_reason(self) -> int | str | None:
        by_token = self.picks and self.tokens[-1] in self.request.sampling.stop_tokens
        return self.tokens[-1] if by_token else self.text.stopped_by

    def has_score(self, position: int) -> bool:
        """Image placeholders are given, not predicted, and some ids lie past the head."""
        is_in_head = self.tokens[position] < self.request.variant.vocabulary
        return is_in_head and position not in self._placeholders

    def add_score(self, pick: Pick | None) -> None:
        assert self.prompt_picks is not None
        self.prompt_picks.append(pick and checked(pick))
        self.new_scores.append(pick)

    def add_token(self, pick: Pick) -> None:
        sampling, tokenizer = self.request.sampling, self.request.variant.tokenizer
        token = checked(pick).token
        self.tokens.append(token)
        self.picks.append(pick)
        is_hidden = sampling.skip_special_tokens and tokenizer.is_special(token)
        piece = b"" if is_hidden else tokenizer.token_bytes(token)
        may_stop = len(self.picks) > sampling.min_tokens
        if sampling.keeps_stop and token in sampling.stop_tokens:
            self.text.add(piece, may_stop=False)
        if token in sampling.end_tokens or self.text.add(piece, may_stop, self._is_prelude(token)):
            self.finish("stop")
        elif self.tokens_left == 0:
            self.finish("length")
        else:
            self.sampler.advance(token)
        if listener := self.ticket.listener:
            shown, text = None if sampling.logprobs is None else pick, self.text.take()
            reason, finished = self.finish_reason, self if self.finish_reason else None
            listener(TokenEvent(self.index, token, text, reason, shown, tokenizer, finished))

    def finish(self, reason: str) -> None:
        self.finish_reason = reason
        self.text.close()


def non_finite_error(what: str) -> GenerationError:
    return GenerationError(
        f"the model produced non-finite {what}. Its weights may be damaged, "
        "or its values may need dtype='float32'",
        code="non_finite_logits",
    )


def checked(pick: Pick) -> Pick:
    if pick.token == NON_FINITE:
        raise non_finite_error("logits")
    if pick.token == NOTHING_ALLOWED:
        raise GenerationError("the request's constraints leave no token to choose")
    return pick
