"""A request inside the engine, and the state of each of its choices."""

import contextlib
import math
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from dataclasses import dataclass

from samebits.backends.protocol import NON_FINITE, NOTHING_ALLOWED, Pick
from samebits.engine.drafts import Drafter
from samebits.engine.request import Request, Spelling
from samebits.engine.sampler import Sampler
from samebits.engine.scheduler import TokenSequence
from samebits.engine.text import TextBuilder
from samebits.errors import CapacityError, GenerationError
from samebits.outputs import CompletionOutput, Logprob, RequestOutput, result_digest


@dataclass(frozen=True, slots=True)
class TokenEvent:
    """One generated token. `text` is what has become final, which may lag behind the tokens."""

    index: int
    token_id: int
    text: str
    logprobs: dict[int, Logprob] | None
    finish_reason: str | None


Listener = Callable[[TokenEvent], None]
"""Called on the engine's thread, so it must be quick. If it raises, its request fails."""


@dataclass(frozen=True)
class _Guard:
    """A fault in one request's own work, under `with job.guard`, fails that request alone."""

    future: Future[RequestOutput]

    def fail(self, error: BaseException) -> None:
        if isinstance(error, MemoryError):
            error = CapacityError("memory ran out. Lower max_num_batched_tokens or kv_cache_tokens")
        with contextlib.suppress(InvalidStateError):  # it was cancelled, or has failed already
            self.future.set_exception(error)

    def __enter__(self) -> None:
        pass

    def __exit__(self, _: object, error: BaseException | None, __: object) -> bool:
        if isinstance(error, Exception):
            self.fail(error)
        return isinstance(error, Exception)


class Job:
    def __init__(
        self,
        request: Request,
        listener: Listener | None,
        tokenizer: Spelling,
        vocabulary: int,
        fingerprint: str,
    ) -> None:
        self.request = request
        self.listener = listener
        self.tokenizer = tokenizer
        self.vocabulary = vocabulary
        self.future: Future[RequestOutput] = Future()  # stays pending, so it can be cancelled
        self.guard = _Guard(self.future)
        self.choices: list[Choice] = []
        self._fingerprint = fingerprint

    def start(self) -> None:
        self.choices = [Choice(self, index) for index in range(self.request.sampling.n)]

    def complete_if_finished(self) -> None:
        if all(choice.finish_reason for choice in self.choices) and not self.future.done():
            self.future.set_result(self._result())

    def fail(self, error: BaseException) -> None:
        self.guard.fail(error)

    def logprobs(self, pick: Pick) -> dict[int, Logprob]:
        """The picked token first, then the likeliest ones."""
        ranked = {pick.token: (pick.logprob, pick.rank)}
        ranked |= {token: (value, rank) for rank, (token, value) in enumerate(pick.top, 1)}
        decode = self.tokenizer.decode
        return {token: Logprob(*place, decode([token])) for token, place in ranked.items()}

    def _result(self) -> RequestOutput:
        prompt, first = self.request.prompt, self.choices[0]
        entries = scored = None
        if picks := first.prompt_picks:
            entries = [self.logprobs(pick) if pick else None for pick in picks]
            scored = [pick.logprob for pick in picks if pick]
        return RequestOutput(
            prompt=prompt.text,
            prompt_token_ids=list(prompt.token_ids),
            prompt_logprobs=entries,
            outputs=[choice.result(scored) for choice in self.choices],
            num_cached_tokens=first.cached_at_start or 0,
            seed=self.request.sampling.seed,
            fingerprint=self._fingerprint,
        )


class Choice(TokenSequence):
    def __init__(self, job: Job, index: int) -> None:
        prompt, sampling = job.request.prompt, job.request.sampling
        marks = {at: digest for span in prompt.spans for at, digest in span.marks().items()}
        super().__init__(list(prompt.token_ids), marks)
        self.job, self.request, self.index = job, job.request, index
        self.sampler = Sampler(job.request, index, job.vocabulary)
        self.drafter = Drafter()
        self.finish_reason: str | None = None
        # One entry for each prompt token scored so far. The first choice scores for all of them.
        scores_prompt = sampling.prompt_logprobs is not None and index == 0
        self.prompt_picks: list[Pick | None] | None = [None] if scores_prompt else None
        self._placeholders = prompt.placeholder_positions() if scores_prompt else set()
        self._picks: list[Pick] = []
        self._text = TextBuilder(sampling.stop)

    @property
    def first_needed(self) -> int:
        if self.prompt_picks and len(self.prompt_picks) < len(self.request.prompt.token_ids):
            return len(self.prompt_picks) - 1
        return len(self.tokens) - 1

    @property
    def tokens_left(self) -> int:
        return self.request.sampling.max_tokens - len(self._picks)

    def has_score(self, position: int) -> bool:
        """Image placeholders are given, not predicted, and some ids lie past the head."""
        return position not in self._placeholders and self.tokens[position] < self.job.vocabulary

    def add_score(self, pick: Pick | None) -> None:
        assert self.prompt_picks is not None
        self.prompt_picks.append(pick and _checked(pick))

    def add_token(self, pick: Pick) -> None:
        sampling, tokenizer, token = self.request.sampling, self.job.tokenizer, _checked(pick).token
        self.tokens.append(token)
        self._picks.append(pick)
        is_hidden = sampling.skip_special_tokens and tokenizer.is_special(token)
        piece = b"" if is_hidden else tokenizer.token_bytes(token)
        may_stop = len(self._picks) > sampling.min_tokens
        if token in sampling.end_tokens or self._text.add(piece, may_stop):
            self.finish("stop")
        elif self.tokens_left == 0:
            self.finish("length")
        else:
            self.sampler.advance(token)
        if listener := self.job.listener:
            logprobs = None if sampling.logprobs is None else self.job.logprobs(pick)
            listener(TokenEvent(self.index, token, self._text.take(), logprobs, self.finish_reason))

    def finish(self, reason: str) -> None:
        self.finish_reason = reason
        self._text.close()

    def result(self, prompt_logprobs: list[float] | None) -> CompletionOutput:
        assert self.finish_reason is not None
        picks, text = self._picks, self._text.text
        token_ids, values = [pick.token for pick in picks], [pick.logprob for pick in picks]
        wants_logprobs = self.request.sampling.logprobs is not None
        return CompletionOutput(
            index=self.index,
            text=text,
            token_ids=token_ids,
            logprobs=[self.job.logprobs(pick) for pick in picks] if wants_logprobs else None,
            cumulative_logprob=math.fsum(values),
            finish_reason=self.finish_reason,
            digest=result_digest(token_ids, values, text, self.finish_reason, prompt_logprobs),
        )


def _checked(pick: Pick) -> Pick:
    if pick.token == NON_FINITE:
        raise GenerationError(
            "the model produced non-finite logits. Its weights may be damaged, "
            "or its values may need dtype='float32'",
            code="non_finite_logits",
        )
    if pick.token == NOTHING_ALLOWED:
        raise GenerationError("the request's constraints leave no token to choose")
    return pick
