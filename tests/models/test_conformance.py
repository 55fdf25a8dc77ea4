"""Every architecture is right, and gives the same bits in any company."""

import pytest

from tests.support import conformance
from tests.support.checkpoints import MODELS, VISION_MODELS
from tests.support.reference import Reference


@pytest.mark.parametrize("name", MODELS)
def test_matches_the_reference(tiny, name):
    conformance.check_truth(tiny(name), Reference(tiny(name)))


@pytest.mark.parametrize("dtype", ["auto", "float32"])
@pytest.mark.parametrize("name", MODELS)
def test_digests_equal_the_solo_run(tiny, name, dtype):
    coverage = conformance.check_invariance(tiny(name), dtype=dtype, seed=len(dtype))
    assert coverage.preemptions and coverage.cached_tokens
    assert coverage.accepted_drafts and coverage.rejected_drafts
    assert bool(coverage.cuts_in_images) == (name in VISION_MODELS)


@pytest.mark.parametrize("name", MODELS)
def test_scoring_returns_the_generated_logprobs(llms, name):
    chat = conformance.conversations(name in VISION_MODELS)[1]
    conformance.check_scoring_equals_generation(llms(name), chat)
