"""The task that keeps a prompt's final states."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from samebits import SamplingParams
from samebits.audit.stepping import new_engine, steps
from samebits.engine.requests.request import Pooling
from tests.support.reference import Reference
from tests.support.seams import variant_of

IDS = [(7 * i * i + 1) % 250 for i in range(75)]


@pytest.mark.parametrize("positions", [range(75), range(74, 75), range(1)], ids=str)
def test_pooled_states_are_right_whatever_runs_beside_or_before(llms, tiny, positions, monkeypatch):
    variant = variant_of(llms("llama", dtype="float32"))
    # This readout pools nothing, so that each position's state is compared.
    monkeypatch.setattr(variant.engine.model, "readout", lambda texts: [own for own, _ in texts])
    generating = variant.prepare_raw(IDS, SamplingParams(max_tokens=9))
    sampling = replace(generating.sampling, max_tokens=0)
    pooling = replace(
        generating, sampling=sampling, pooling=Pooling(positions, lambda states: states)
    )
    assert (generating.task, pooling.task) == ("generate", "pool")

    def states(others, arrival, **limits):
        tickets = list(map(variant.new_ticket, [pooling, *others]))
        (choice,) = tickets[0].choices
        list(steps(new_engine(variant, **limits), tickets, [arrival] + [0] * len(others)))
        return choice.pooled

    alone = states([], 0)
    with torch.no_grad():
        expected = Reference(tiny("llama")).model.model(torch.tensor([IDS])).last_hidden_state
    np.testing.assert_allclose(alone, expected[0, list(positions)], atol=1e-4)
    for arrival in (0, 8):
        assert states([generating], arrival, batched_tokens=13).tobytes() == alone.tobytes()
