"""Guessing tokens from the text so far."""

from samebits.engine.drafts.repeats import Repeats


def test_drafts_grow_on_hits_and_pause_after_a_miss():
    drafter, tokens = Repeats(), [*range(30), 0, 1, 2, 3]
    draft = drafter.propose(tokens, 8)
    assert draft == list(range(4, 4 + len(draft))) != []
    drafter.record(len(draft), len(draft))
    assert len(drafter.propose(tokens, 8)) > len(draft)
    drafter.record(8, 0)
    assert drafter.propose(tokens, 8) == []
    assert drafter.propose([*tokens, 4], 8)[:1] == [5]  # the guess that was not run came true
