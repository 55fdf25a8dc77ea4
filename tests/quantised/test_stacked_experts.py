"""Quantised tensors that hold all of a layer's experts: right, and packed in memory."""

import pytest
import torch
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from samebits import LLM, CheckpointError
from samebits.device.cpu.backend import CpuBackend
from tests.quantised.writers import fp8
from tests.support import conformance
from tests.support.checkpoints import edit_tensors, edited_copy, make_checkpoint
from tests.support.reference import Reference

_STACKS = ("gate_up_proj", "down_proj")


def as_mxfp4(name, stack):
    """Random codes in the shape of an input-major stack, and transformers' reading of them."""
    experts, inputs, outputs = stack.shape
    shape, generator = (experts, outputs, inputs // 32), torch.Generator().manual_seed(outputs)
    blocks = torch.randint(256, (*shape, 16), generator=generator, dtype=torch.uint8)
    scales = torch.randint(121, 124, shape, generator=generator, dtype=torch.uint8)
    stored = {f"{name}_blocks": blocks, f"{name}_scales": scales}
    return stored, convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)


def as_fp8(name, stack):
    written, values = zip(*map(fp8().write, stack), strict=True)
    stored = {
        name + key.removeprefix("weight"): torch.stack([each[key] for each in written])
        for key in written[0]
    }
    return stored, torch.stack(values).float()


def quantised(source, folder, write, config):
    """The checkpoint, and a twin with its values."""

    def replace_stacks(pick):
        def edit(tensors):
            for name in [name for name in tensors if name.endswith(_STACKS)]:
                tensors |= pick(name, *write(name, tensors.pop(name)))

        return edit

    model = edited_copy(source, folder / "model", config={"quantization_config": config})
    twin = edited_copy(source, folder / "twin")
    edit_tensors(twin, replace_stacks(lambda name, _, values: {name: values.contiguous()}))
    return edit_tensors(model, replace_stacks(lambda _, stored, __: stored)), twin


@pytest.fixture(scope="module")
def mxfp4(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mxfp4")
    source = make_checkpoint("gpt_oss", folder / "source", hidden_size=96, intermediate_size=96)
    return quantised(source, folder, as_mxfp4, {"quant_method": "mxfp4"})


@pytest.fixture
def formats(monkeypatch):
    """Those of the experts that are loaded."""
    seen, load = set(), CpuBackend.load_experts

    def noting(self, matrices):
        seen.update(str(each.format) for each in matrices)
        return load(self, matrices)

    monkeypatch.setattr(CpuBackend, "load_experts", noting)
    return seen


def test_mxfp4_is_right_invariant_and_packed(mxfp4, formats):
    model, twin = mxfp4
    conformance.check_truth(model, Reference(twin), max_tokens=8, quantization="mxfp4")
    conformance.check_invariance(model, trials=2, variants=[{"threads": 3}])
    assert formats == {"MXFP4"}


@pytest.mark.parametrize("name", ["gemma4_moe", "llama4_text"], ids=["output-major", "input-major"])
def test_fp8_is_right_and_packed(tmp_path, formats, name):
    widths = dict.fromkeys(["hidden_size", "intermediate_size", "moe_intermediate_size"], 256)
    source = make_checkpoint(name, tmp_path / "source", **widths)
    model, twin = quantised(source, tmp_path, as_fp8, fp8().config)
    conformance.check_truth(model, Reference(twin), count=1, max_tokens=8)
    assert formats == {"FP8_128"}


@pytest.mark.parametrize(
    ("change", "message"),
    [(lambda scales: scales.fill_(255), "holds a NaN"), (lambda scales: scales[:3], "has shape")],
)
def test_a_damaged_stack_is_named(mxfp4, tmp_path, change, message):
    name = "model.layers.1.mlp.experts.down_proj_scales"

    def damage(tensors):
        tensors[name] = change(tensors[name])

    with pytest.raises(CheckpointError, match=f"{name} .*{message}"):
        LLM(edit_tensors(edited_copy(mxfp4[0], tmp_path / "model"), damage), device="cpu")


def test_new_codes_for_a_stack_are_refused_and_not_dropped(mxfp4):
    name = "model.layers.0.mlp.experts.down_proj_blocks"
    with LLM(mxfp4[0], device="cpu") as llm, pytest.raises(CheckpointError, match=name):
        llm.load_weights([(name, torch.zeros(7, 96, 3, 16))])
