"""What requests make of a pass's final states: tokens, log-probabilities, or a pooled vector."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from samebits.device.protocol import NO_SLOT, Draw, Pick, Tensor
from samebits.engine.counters import Counters
from samebits.engine.forward.labels import Scales
from samebits.engine.requests.request import Tokens
from samebits.engine.requests.ticket import Choice, checked
from samebits.engine.scheduling.sequence import Chunk
from samebits.layers.batch import Batch
from samebits.layers.decoder import Decoder
from samebits.util.arrays import FloatArray

_SCORED_AT_ONCE = 64  # rows of logits, so that scoring memory does not grow with the prompt

Rows = Sequence[tuple[Chunk[Choice], range]]
"""Chunks, each with its rows among the batch's outputs."""


@dataclass(frozen=True)
class Head:
    model: Decoder
    states: Tensor  # of the batch's output rows
    batch: Batch
    known_tokens: int
    counters: Counters

    def logits(self, rows: Sequence[int]) -> Tensor:
        ops, slots, chosen = self.model.backend, self.batch.adapter_slots, np.array(rows, np.int64)
        adapters = NO_SLOT if slots is None else ops.indices(slots[self.batch.output_rows[chosen]])
        return self.model.logits(ops.take_rows(self.states, ops.indices(chosen)), adapters)

    def sample(self, logits: Tensor, draws: Sequence[Draw]) -> list[Pick]:
        return self.model.backend.sample(logits, draws, self.known_tokens)


def output_positions(chunk: Chunk[Choice]) -> list[int]:
    """Those whose final states its task needs, ascending."""
    return [position for positions, _ in _TASKS for position in positions(chunk)]


def conclude(head: Head, chunks: Sequence[Chunk[Choice]]) -> None:
    wanted: list[list[tuple[Chunk[Choice], range]]] = [[] for _ in _TASKS]
    row = 0
    for chunk in chunks:
        for own, (positions, _) in zip(wanted, _TASKS, strict=True):
            if count := len(positions(chunk)):
                own.append((chunk, range(row, row := row + count)))
    for own, (_, take) in zip(wanted, _TASKS, strict=True):
        if own:
            take(head, own)


def _scored(chunk: Chunk[Choice]) -> range:
    """The positions whose logits score the next prompt token."""
    choice = chunk.sequence
    stop = 0 if choice.request.pooling else min(chunk.stop, len(choice.tokens) - 1)
    return range(max(chunk.start, choice.first_needed), stop)


def _score(head: Head, own: Rows) -> None:
    wanted = [  # a choice, a prompt position, and the output row that predicts it
        (chunk.sequence, position + 1, row)
        for chunk, rows in own
        for position, row in zip(_scored(chunk), rows, strict=True)
    ]
    for start in range(0, len(wanted), _SCORED_AT_ONCE):
        group = wanted[start : start + _SCORED_AT_ONCE]
        draws = [
            Draw(i, given=c.tokens[position], num_top=c.request.sampling.prompt_logprobs or 0)
            for i, (c, position, _) in enumerate(group)
            if c.has_score(position)
        ]
        logits = head.logits([row for *_, row in group])
        picks = iter(head.sample(logits, draws))
        for choice, position, _ in group:
            with choice.ticket.guard:
                choice.add_score(next(picks) if choice.has_score(position) else None)


def _sampled(chunk: Chunk[Choice]) -> range:
    choice = chunk.sequence
    return range(len(choice.tokens) - 1, chunk.stop) if choice.tokens_left else range(0)


def _sample(head: Head, wanted: Rows) -> None:
    """Draw one token for each chunk, then another for each whose draft was right, and so on.

    Each draw sees the state that its predecessor left, exactly as if it had its own step.
    """
    logits = head.logits([row for _, rows in wanted for row in rows])
    first_rows = itertools.accumulate((len(rows) for _, rows in wanted), initial=0)
    active = [(chunk, row) for (chunk, _), row in zip(wanted, first_rows, strict=False)]
    accepted = 0
    while active:
        drawing, draws = [], []
        for chunk, row in active:
            if not chunk.sequence.ticket.future.done():
                with chunk.sequence.ticket.guard:
                    draws.append(chunk.sequence.sampler.draw(row + accepted))
                    drawing.append((chunk, row))
        picks = head.sample(logits, draws)
        active = []
        for (chunk, row), pick in zip(drawing, picks, strict=True):
            choice = chunk.sequence
            with choice.ticket.guard:
                if pick.token >= 0 and (scales := choice.sampler.scales_for(pick.token)):
                    _weigh(head, scales, logits, row + accepted, chunk.draft[accepted:])
                    choice.trial = scales.trial
                    if choice.trial:
                        continue
                    choice.sampler.take_label(scales)
                    (pick,) = head.sample(logits, [choice.sampler.draw(row + accepted)])
                choice.add_token(pick)
                head.counters.generated_tokens += 1
                was_guessed = chunk.draft[accepted : accepted + 1] == (pick.token,)
                if was_guessed and not choice.finish_reason:
                    active.append((chunk, row))
                elif chunk.draft:
                    choice.repeats.record(len(chunk.draft), accepted)
                    head.counters.accepted_tokens += accepted
        accepted += 1


def _weigh(head: Head, scales: Scales, logits: Tensor, row: int, computed: Tokens) -> None:
    """`row` predicts a label's first token, and the rows after it have taken in `computed`."""
    while runs := scales.wanted(computed):
        picks = head.sample(logits, [Draw(row + len(run) - 1, given=run[-1]) for run in runs])
        scales.note({run: checked(pick).logprob for run, pick in zip(runs, picks, strict=True)})


def _pooled(chunk: Chunk[Choice]) -> range:
    pooling = chunk.sequence.request.pooling
    if pooling is None or chunk.sequence.pooled is not None:
        return range(0)
    return range(
        max(chunk.start, chunk.sequence.first_needed), min(chunk.stop, pooling.positions.stop)
    )


def _pool(head: Head, wanted: Rows) -> None:
    states, readout = head.model.backend.to_host(head.states), head.model.readout
    whole: dict[Choice, tuple[FloatArray, range]] = {}
    for chunk, rows in wanted:
        choice, own = chunk.sequence, states[rows.start : rows.stop]
        assert choice.request.pooling
        if chunk.stop < (positions := choice.request.pooling.positions).stop:
            choice.states.append(own)
        else:
            whole[choice] = np.concatenate([*choice.states, own]), positions
    assert readout
    for choice, vector in zip(whole, readout([*whole.values()]) if whole else (), strict=True):
        choice.states, choice.pooled = [], vector


_TASKS = ((_scored, _score), (_sampled, _sample), (_pooled, _pool))
