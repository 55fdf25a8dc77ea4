"""Finished choices, made into results away from the engine's thread."""

import contextlib
import math
import queue
import threading
from concurrent.futures import InvalidStateError
from typing import Any

import numpy as np

from samebits.engine.forward.labels import probabilities
from samebits.engine.requests.picks import ranked_logprobs
from samebits.engine.requests.ticket import Choice, Ticket, non_finite_error
from samebits.outputs import CompletionOutput, PoolingRequestOutput, RequestOutput, result_digest

_QUICK_VALUES = 10_000  # log-probabilities; that many take some 20 ms to format


class ResultMaker:
    """One thread takes the quick results in turn. Any other gets a thread, and delays nobody."""

    def __init__(self) -> None:
        self._inbox: queue.SimpleQueue[tuple[Ticket, list[Choice]] | None] = queue.SimpleQueue()
        self._large = threading.Lock()  # each busy thread makes the engine wait longer for the GIL
        threading.Thread(target=self._serve, name="samebits-results", daemon=True).start()

    def deliver_later(self, ticket: Ticket, choices: list[Choice]) -> None:
        self._inbox.put((ticket, choices))

    def deliver(self, ticket: Ticket, choices: list[Choice]) -> None:
        with ticket.guard:
            with self._large if _is_large(choices) else contextlib.nullcontext():
                if ticket.future.cancelled():
                    return
                result: Any = (_pooled if ticket.request.pooling else self._result)(ticket, choices)
            with contextlib.suppress(InvalidStateError):  # it was cancelled meanwhile
                ticket.future.set_result(ticket.request.read(result))

    def result_of(self, choice: Choice) -> RequestOutput:
        return choice.request.read(self._result(choice.ticket, [choice]))

    def close(self) -> None:
        """Results that are already due are still delivered."""
        self._inbox.put(None)

    def _serve(self) -> None:
        while self._start(self._inbox.get()):
            pass

    def _start(self, finished: tuple[Ticket, list[Choice]] | None) -> bool:
        if finished is None:
            return False
        ticket, choices = finished
        if ticket.request.grammar or _is_large(choices):  # a user's validator may take any time
            with ticket.guard:
                name = "samebits-result"
                threading.Thread(target=self.deliver, args=finished, name=name, daemon=True).start()
        else:
            self.deliver(ticket, choices)
        return True

    def _result(self, ticket: Ticket, choices: list[Choice]) -> RequestOutput:
        prompt, first, spell = ticket.request.prompt, choices[0], ticket.request.variant.spell
        entries = scored = None
        if picks := list(first.prompt_picks or ()):
            entries = [ranked_logprobs(pick, spell) if pick else None for pick in picks]
            scored = [pick.logprob for pick in picks if pick]
        return RequestOutput(
            prompt=prompt.text,
            prompt_token_ids=list(prompt.token_ids),
            prompt_logprobs=entries,
            outputs=[self._output(choice, scored) for choice in choices],
            num_cached_tokens=first.cached_at_start or 0,
            seed=ticket.request.sampling.seed,
            fingerprint=ticket.fingerprint,
            date=ticket.request.date,
            request_id=ticket.request_id,
        )

    def _output(self, choice: Choice, prompt_logprobs: list[float] | None) -> CompletionOutput:
        assert choice.finish_reason is not None
        picks, text = [pick for pick in choice.picks if pick], choice.text.text
        token_ids, values = [pick.token for pick in picks], [pick.logprob for pick in picks]
        spell = choice.request.variant.spell
        wants_logprobs = choice.request.sampling.logprobs is not None
        weighed = choice.sampler.label_likelihoods if choice.request.labels and picks else None
        return CompletionOutput(
            index=choice.index,
            text=text,
            token_ids=token_ids,
            logprobs=[ranked_logprobs(p, spell) for p in picks] if wants_logprobs else None,
            cumulative_logprob=math.fsum(values),
            finish_reason=choice.finish_reason,
            digest=result_digest(token_ids, values, text, choice.finish_reason, prompt_logprobs),
            stop_reason=choice.stop_reason,
            probs=weighed and probabilities(weighed),
            label_logprobs=weighed,
        )


def _pooled(ticket: Ticket, choices: list[Choice]) -> PoolingRequestOutput[Any]:
    request, vector = ticket.request, choices[0].pooled
    assert request.pooling and vector is not None
    if not np.isfinite(vector).all():
        raise non_finite_error("values")
    return PoolingRequestOutput(
        outputs=request.pooling.finish(vector),
        prompt_token_ids=list(request.prompt.token_ids),
        truncated_tokens=request.prompt.truncated_tokens,
        fingerprint=ticket.fingerprint,
        request_id=ticket.request_id,
    )


def _is_large(choices: list[Choice]) -> bool:
    kept = [picks for choice in choices for picks in (choice.picks, choice.prompt_picks) if picks]
    return sum(picks.values for picks in kept) > _QUICK_VALUES
