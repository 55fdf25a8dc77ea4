"""Which guesses a step checks: a grammar's, a copied passage's, the draft model's, or a repeat."""

from collections.abc import Sequence

from samebits.engine.drafts.model import DraftModel
from samebits.engine.limits import Limits
from samebits.engine.requests.ticket import Choice
from samebits.engine.scheduling.scheduler import Scheduler
from samebits.engine.scheduling.sequence import Chunk


def add_drafts(
    chunks: Sequence[Chunk[Choice]],
    scheduler: Scheduler[Choice],
    limits: Limits,
    model: DraftModel | None,
) -> None:
    """Repeats cost nothing to guess, and fill the rows that a small step computes almost free."""
    rows = sum(chunk.stop - chunk.start for chunk in chunks)
    spare, room = min(limits.spare_rows, limits.batched_tokens) - rows, limits.batched_tokens - rows
    longest: dict[Choice, int] = {}
    drafts: dict[Choice, list[int]] = {}
    for chunk in chunks:
        choice = chunk.sequence
        limit = min(limits.draft_tokens, choice.tokens_left - 1, room)
        if limit > 0 and scheduler.takes_draft(chunk):
            with choice.ticket.guard:
                drafts[choice], longest[choice] = choice.sampler.forced(), limit
    if model and only_decodes(chunks, limits):
        wanted = {
            choice: limit
            for choice, limit in longest.items()
            if not drafts[choice] and not (spare > 0 and choice.repeats.is_copying(choice.tokens))
        }
        drafts |= model.propose(wanted, scheduler.running, rows, room)
    for chunk in chunks:
        if (limit := min(longest.get(choice := chunk.sequence, 0), room)) > 0:
            with choice.ticket.guard:
                if not (draft := drafts[choice][:limit]) and spare > 0:
                    draft = choice.repeats.propose(choice.tokens, min(limit, spare))
                scheduler.add_draft(chunk, draft)
            spare, room = spare - len(chunk.draft), room - len(chunk.draft)


def only_decodes(chunks: Sequence[Chunk[Choice]], limits: Limits) -> bool:
    """Otherwise a step reads a prompt or an image, and has no time to spare."""
    return bool(chunks) and all(
        chunk.sequence.picks and chunk.stop - chunk.start <= limits.draft_tokens + 2
        for chunk in chunks
    )
