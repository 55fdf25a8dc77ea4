"""Grouped products at sizes that split into many tasks, and the layer that is built on them."""

import numpy as np
import pytest
from safetensors.numpy import save_file

from samebits.checkpoint.tensor_files import TensorFiles
from samebits.device.cpu.backend import CpuBackend
from samebits.device.protocol import NO_SLOT
from samebits.device.quantised.formats import GGUF
from samebits.errors import CheckpointError
from samebits.layers.experts import ExpertShape, RoutedExperts
from samebits.layers.weights import Weights
from tests.support import twins
from tests.support.kernel_suite import assert_same_bits, normal, weight
from tests.support.quantised import random_weight


@pytest.fixture(scope="module")
def backend():
    backend = CpuBackend(3)
    yield backend
    backend.close()


@pytest.mark.parametrize("rows", [0, 1, 5, 230])
@pytest.mark.parametrize("gated", [False, True])
def test_tall_and_wide_groups_have_the_bits_of_linear(backend, rows, gated):
    dense = weight(600, 300)
    q4, q6 = (random_weight(GGUF[name], 600, 300) for name in ("Q4_K", "Q6_K"))
    stored = [[q4, q6], [dense, dense[::-1]], [q6, q6[::-1]], [dense, q4]]
    matrices = [backend.load_matrix(parts[: 1 + gated], gated=gated) for parts in stored]
    x, logits = backend.tensor(normal(rows, 300)), normal(rows, 4) + np.float32([2, 1, 0, 0])
    routes = backend.route(backend.tensor(logits), 2, "softmax")
    grouped = backend.grouped_linear(x, backend.load_experts(matrices), routes)
    each = np.stack([backend.to_host(backend.linear(x, matrix)) for matrix in matrices], 1)
    expected = each[np.arange(rows)[:, None], twins.route(logits, 2, "softmax")[0]]
    assert_same_bits(backend.to_host(grouped), expected.reshape(-1, 600))


def saved_layer(backend, folder, layout, width, inner, renormalise=True):
    shapes = {"gate": (inner, width), "up": (inner, width), "down": (width, inner)}
    stored = [[weight(*s, seed=3 * e + i) for i, s in enumerate(shapes.values())] for e in range(5)]
    if layout == "linear layers":
        tensors = {
            f"experts.{index}.{name}_proj.weight": part
            for index, parts in enumerate(stored)
            for name, part in zip(shapes, parts, strict=True)
        }
    else:
        tensors = {
            "experts.gate_up_proj": np.stack([np.vstack(parts[:2]) for parts in stored]),
            "experts.down_proj": np.stack([parts[2] for parts in stored]),
        }
    if layout == "input-major":
        tensors = {name: stack.swapaxes(1, 2).copy() for name, stack in tensors.items()}
    save_file({**tensors, "gate.weight": weight(5, width)}, folder / "layer.safetensors")
    weights = Weights(TensorFiles([folder / "layer.safetensors"]), backend)
    return RoutedExperts(weights, ExpertShape(5, width, inner), 2, renormalise), stored, weights


@pytest.mark.parametrize("layout", ["linear layers", "stacked", "input-major"])
@pytest.mark.parametrize(("inner", "weighting"), [(12, "softmax"), (24, "renormalised")])
def test_every_layout_loads_even_if_a_stack_is_square(backend, tmp_path, layout, inner, weighting):
    layer, stored, _ = saved_layer(backend, tmp_path, layout, 24, inner, weighting != "softmax")
    x, residual = normal(7, 24), normal(7, 24, seed=1)
    out = backend.to_host(layer(backend.tensor(x), backend.tensor(residual), NO_SLOT))
    logits = twins.linear(x, [weight(5, 24)])
    expected = twins.routed_mlp(x, logits, stored, 2, weighting, residual, weighs_inputs=False)
    np.testing.assert_allclose(out, expected, atol=2e-5)


def test_a_stack_of_another_shape_is_refused_by_name(backend, tmp_path):
    *_, weights = saved_layer(backend, tmp_path, "stacked", 24, 10)
    with pytest.raises(CheckpointError, match=r"experts\.gate_up_proj .* \[5, 20, 24\]"):
        RoutedExperts(weights, ExpertShape(5, 24, 11), top_k=2, renormalise=True)


def test_a_recording_routes_each_reruns_own_rows(backend, tmp_path):
    layer, *_ = saved_layer(backend, tmp_path, "stacked", 24, 10)
    first = backend.tensor(normal(1, 24).repeat(9, axis=0))  # all to the same two experts
    _, recording = backend.record(lambda: layer(first, first, NO_SLOT), [first])
    other = backend.tensor(normal(9, 24))
    expected = backend.to_host(layer(other, other, NO_SLOT))
    assert_same_bits(backend.to_host(recording.rerun([other])), expected)
