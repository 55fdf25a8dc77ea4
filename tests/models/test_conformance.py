"""Every architecture is right, and gives the same bits in any company."""

import numpy as np
import pytest

from samebits import LLM
from samebits.device.cpu.backend import CpuBackend
from tests.support import conformance
from tests.support.checkpoints import MODELS, VISION_MODELS
from tests.support.reference import Reference
from tests.support.seams import variant_of
from tests.support.suites import VARIED_MODELS, slow_but

# The unified Gemma 4's image is one run of tokens that attend both ways, so no chunk ends in it.
CUT_IN_IMAGES = [name for name in VISION_MODELS if name != "gemma4_unified"]


@pytest.mark.parametrize("name", MODELS)
def test_matches_the_reference(tiny, name):
    conformance.check_truth(tiny(name), Reference(tiny(name)))


@pytest.mark.parametrize("dtype", ["auto", pytest.param("float32", marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", slow_but(MODELS, VARIED_MODELS))
def test_digests_equal_the_solo_run(tiny, name, dtype):
    coverage = conformance.check_invariance(tiny(name), dtype=dtype, seed=len(dtype))
    assert coverage.preemptions and coverage.cached_tokens
    assert coverage.accepted_drafts and coverage.rejected_drafts
    assert coverage.reruns
    assert bool(coverage.cuts_in_images) == (name in CUT_IN_IMAGES)


@pytest.mark.parametrize("name", MODELS)
def test_scoring_returns_the_generated_logprobs(llms, name):
    chat = conformance.conversations(name in VISION_MODELS)[1]
    conformance.check_scoring_equals_generation(llms(name), chat)


@pytest.mark.parametrize("name", CUT_IN_IMAGES)
def test_preemption_inside_an_image_changes_nothing(llms, name):
    conformance.check_preemption_inside_an_image(variant_of(llms(name)))


def test_an_order_dependent_kernel_is_caught(tiny, monkeypatch):
    """Like a library's matmul, this one splits its sum differently when there are many rows."""
    linear = CpuBackend.linear

    def regrouped(self, x, matrix, **options):
        if (
            x.rows < 8
            or matrix.gated
            or any(v is not None for v in options.values())
            or matrix.bias
        ):
            return linear(self, x, matrix, **options)
        whole = self.to_host(x)
        left = whole * (np.arange(x.width) < x.width // 2)
        first_half = linear(self, self.tensor(left), matrix)
        return linear(self, self.tensor(whole - left), matrix, residual=first_half)

    monkeypatch.setattr(CpuBackend, "linear", regrouped)
    conformance.check_truth(tiny("llama"), Reference(tiny("llama")))  # it is still accurate
    with pytest.raises(AssertionError, match="Limits"):
        conformance.check_invariance(tiny("llama"))
    with LLM(tiny("llama"), device="cpu", dtype="float32") as llm, pytest.raises(AssertionError):
        conformance.check_scoring_equals_generation(llm, conformance.conversations(False)[0])
