"""Quantised weights, on a GPU or under the interpreter. See `test_interpreter.py`."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from samebits.device.cuda import cases, checks, gpus, opening, tiles
from samebits.device.cuda.backend import CudaBackend
from samebits.device.cuda.device_io import INTERPRETED
from samebits.device.quantised import formats
from samebits.device.quantised.formats import GGUF, NARROW
from samebits.errors import SamebitsError
from tests.cuda.helpers import through_experts
from tests.support import conformance
from tests.support.kernel_suite import assert_same_bits, normal, weight
from tests.support.quantised import FORMATS, integer_product, random_weight

INTEGER_FORMATS = [kind for kind in [*FORMATS, NARROW] if not kind.floats]


@pytest.fixture(scope="module")
def gpu():
    return gpus.named_gpus([0])[0]


@pytest.fixture(scope="module")
def backend(gpu):
    return CudaBackend([gpu], torch.bfloat16)


@pytest.fixture(scope="module")
def precise(gpu):
    return CudaBackend([gpu], torch.float32)


def product(backend, x, *parts, **options):
    """`x` lies between columns of NaN, which must not be read into the result."""
    wider = backend.tensor(np.pad(x, ((0, 0), (3, 300)), constant_values=np.nan))
    matrix = backend.load_matrix(parts, **options)
    return backend.to_host(backend.linear(backend.columns(wider, 3, 3 + x.shape[1]), matrix))


def shuffled(stored, seed=0):
    return replace(stored, input_order=np.random.default_rng(seed).permutation(stored.inputs))


def two_blocks(kind, outputs=19):
    """The second is padded."""
    return random_weight(kind, outputs, kind.weights + 21)


@pytest.mark.parametrize("kind", INTEGER_FORMATS, ids=str)
def test_the_integer_product_is_its_definition(backend, kind):
    stored = two_blocks(kind)
    x = normal(9, stored.inputs) * normal(9, stored.inputs, seed=1)
    for rows in (x, x[:1]):
        assert_same_bits(product(backend, rows, stored), integer_product(rows, stored))


@pytest.mark.parametrize("tile", tiles.INTEGER, ids=lambda tile: str(tile.rows))
def test_the_integer_product_spans_tiles(gpu, tile):
    x, stored = normal(tile.rows + 1, tile.k + 40), random_weight(GGUF["Q5_1"], 70, tile.k + 40)
    tiled = CudaBackend([gpu], torch.bfloat16, [tile])
    assert_same_bits(product(tiled, x, stored), integer_product(x, stored))


@pytest.mark.parametrize("kind", FORMATS, ids=str)
def test_float_products_and_embeddings_use_exactly_the_dequantised_weights(backend, precise, kind):
    stored = shuffled(two_blocks(kind))
    rows, table = np.array([18, 0, 16, 16]), precise.load_matrix([stored])
    embedded = precise.embed(table, precise.indices(rows))
    assert_same_bits(precise.to_host(embedded), stored.dequantise()[rows])
    x, stored = normal(3, stored.inputs), two_blocks(kind)
    for ops in [precise, backend] if kind.floats else [precise]:
        assert_same_bits(product(ops, x, stored), product(ops, x, stored.dequantise()))


@pytest.mark.parametrize("kind", FORMATS, ids=str)
def test_weights_take_no_more_than_their_stored_size(backend, kind):
    stored = random_weight(kind, 5, 512)
    assert backend.load_matrix([stored]).weight.untyped_storage().nbytes() <= stored.blocks.nbytes


def test_unusual_inputs_stay_in_their_own_rows(backend):
    x, stored = normal(9, 64), random_weight(GGUF["Q4_1"], 20, 64)
    x[0], x[1], x[2], x[3] = 0, 1e-42 * x[1], 1e-31 * x[2], 1e30 * x[3]
    x[4], x[4, ::32] = np.arange(64) - 30.5, 127  # ties
    x[5, 40], x[6, 0], x[7, 63], x[8] = np.nan, np.inf, -np.inf, np.nan
    out = product(backend, x, stored)
    assert_same_bits(out[:5], integer_product(x[:5], stored))
    assert np.isnan(out[5:]).all()
    for few in (slice(0, 3), slice(3, 6), slice(6, 9)):  # which go one by one
        np.testing.assert_array_equal(product(backend, x[few], stored), out[few])


@pytest.mark.parametrize("gated", [False, True])
def test_parts_in_different_formats_and_input_orders_are_each_their_own_product(
    backend, precise, gated
):
    x, bias, first = normal(5, 64), normal(38), random_weight(GGUF["Q4_0"], 19, 64)
    others = [random_weight(GGUF[name], 19, 64, 1) for name in ("Q4_0", "Q8_0")]
    for second in [*others, shuffled(first), weight(19, 64)]:
        is_dense = isinstance(second, np.ndarray)
        alone = product(backend, x, second) if is_dense else integer_product(x, second)
        expected = np.hstack([integer_product(x, first), alone]) + bias
        if gated:
            halves = np.split(np.eye(38, dtype=np.float32), 2)
            exact = torch.from_numpy(product(precise, expected, *halves, gated=True))
            expected = exact.bfloat16().float().numpy()
        assert_same_bits(product(backend, x, first, second, bias=bias, gated=gated), expected)


def test_experts_of_mixed_formats_and_input_orders_are_each_their_own_products(backend):
    def stored(kind, seed):
        return random_weight(kind, 32, 32, seed)

    q4, q8, nf4 = GGUF["Q4_1"], GGUF["Q8_0"], formats.nf4("bfloat16")
    experts = [
        [shuffled(stored(q4, 0), 0), shuffled(stored(q4, 1), 0), shuffled(stored(q8, 2), 1)],
        [stored(q4, 3), stored(q8, 4), stored(nf4, 5)],
        [shuffled(stored(q4, 6), 2), shuffled(stored(q4, 7), 2), shuffled(stored(q8, 8), 3)],
        [weight(32, 32, seed=seed) for seed in range(3)],
    ]
    loaded = [
        (backend.load_matrix([gate, up], gated=True), backend.load_matrix([down]))
        for gate, up, down in experts
    ]
    chosen = np.array([2, 0, 3, 1, 0, 2, 1])
    x = backend.tensor(normal(7, 32)).bfloat16().float()
    logits = backend.tensor(100 * np.eye(4)[chosen])  # whose sigmoid is 1
    each = [
        backend.to_host(backend.linear(backend.linear(x, gate_up), down, residual=x))
        for gate_up, down in loaded
    ]
    out = through_experts(backend, x, logits, loaded)
    assert_same_bits(backend.to_host(out), np.choose(chosen[:, None], each))


@pytest.mark.parametrize("kind", [GGUF["Q4_K"]] if INTERPRETED else FORMATS, ids=str)
def test_the_self_test_passes(gpu, kind):
    assert checks.find_faults(gpu, torch.bfloat16, kind) == []


def test_a_failed_self_test_names_the_format(gpu, monkeypatch):
    embed = CudaBackend.embed
    monkeypatch.setattr(CudaBackend, "embed", lambda *args: embed(*args) * 1.001)
    monkeypatch.setitem(cases.CASES, "experts", [])
    with pytest.raises(SamebitsError, match="for FP8_128 weights: embedding differs from the CPU"):
        opening.require_self_test.__wrapped__(gpu, torch.bfloat16, formats.fp8(128))


def test_native_digests_of_an_int8_model_with_experts_and_vision_equal_the_solo_run(tiny):
    size = {"trials": 1, "count": 2, "longest": 3, "chunks": [33], "seed": 9} if INTERPRETED else {}
    layouts = [{"device": "cuda"}] + [{"device": [0, 1]}] * (torch.cuda.device_count() > 1)
    settings = {"quantization": "int8", "arithmetic": "native"}
    conformance.check_invariance(tiny("llama4"), variants=layouts, **settings, **size)
