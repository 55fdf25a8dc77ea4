"""Products with quantised weights, against their definition and bit for bit."""

from dataclasses import replace

import numpy as np
import pytest

from samebits.device.cpu.backend import CpuBackend
from samebits.device.quantised.formats import GGUF, NARROW
from samebits.device.quantised.int8 import to_narrow
from tests.support import twins
from tests.support.kernel_suite import assert_same_bits, normal, weight
from tests.support.quantised import FORMATS, integer_product, random_weight
from tests.support.suites import slow_but

INTEGER_FORMATS = [kind for kind in FORMATS if not kind.floats]


@pytest.fixture(scope="module")
def backend():
    backend = CpuBackend(3)
    yield backend
    backend.close()


@pytest.fixture(scope="module")
def precise():
    backend = CpuBackend(2, full_precision=True)
    yield backend
    backend.close()


def product(backend, x, *parts, **options):
    """`x` lies between columns of NaN, which must not be read into the result."""
    wider = backend.tensor(np.pad(x, ((0, 0), (3, 300)), constant_values=np.nan))
    matrix = backend.load_matrix(parts, **options)
    return backend.to_host(backend.linear(backend.columns(wider, 3, 3 + x.shape[1]), matrix))


@pytest.mark.parametrize("kind", [*INTEGER_FORMATS, NARROW], ids=str)
def test_the_integer_product_is_its_definition_for_any_number_of_rows(backend, kind):
    for inputs, outputs in [(1280, 150), (77, 33)]:
        x, stored = (
            normal(205, inputs) * normal(205, inputs, seed=1),
            random_weight(kind, outputs, inputs),
        )
        expected = integer_product(x, stored)
        assert (
            np.abs(expected - twins.linear(x, [stored.dequantise()])).mean()
            < 0.02 * 127 / kind.largest_input
        )
        for rows in (1, 2, 3, 4, 7, 205):
            assert_same_bits(product(backend, x[-rows:], stored), expected[-rows:])


@pytest.mark.parametrize("kind", INTEGER_FORMATS, ids=str)
def test_the_largest_sums_do_not_saturate(backend, kind):
    stored = random_weight(kind, 4, kind.weights)
    for row, pattern in enumerate([0xFF, 0x00, 0x7F, 0x80]):
        stored.blocks[row, [b.byte for i in range(kind.weights) for b in kind.code(i)]] = pattern
    x = np.array([[1], [-1]], np.float32).repeat(kind.weights, axis=1)
    assert_same_bits(product(backend, x, stored), integer_product(x, stored))


@pytest.mark.parametrize("kind", slow_but(FORMATS, ["Q4_K", "Q8_0"]), ids=str)
def test_the_float_path_and_embeddings_use_exactly_the_dequantised_weights(precise, kind):
    for inputs, outputs in [(1280, 70), (77, 33)]:
        x, stored = normal(15, inputs), random_weight(kind, outputs, inputs)
        assert_same_bits(product(precise, x, stored), product(precise, x, stored.dequantise()))
        rows = np.array([outputs - 1, 0, 16, 17])
        embedded = precise.embed(precise.load_matrix([stored]), precise.indices(rows))
        assert_same_bits(precise.to_host(embedded), stored.dequantise()[rows])


def test_unusual_inputs_stay_in_their_own_rows(backend):
    x, stored = normal(8, 64), random_weight(GGUF["Q4_1"], 20, 64)
    x[0], x[1], x[2], x[3] = 0, 1e-42 * x[1], 1e-31 * x[2], 1e30 * x[3]
    x[5, 40], x[6, 0], x[7, 63] = np.nan, np.inf, -np.inf
    out = product(backend, x, stored)
    assert_same_bits(out[:5], integer_product(x[:5], stored))
    assert np.isnan(out[5:]).all()


@pytest.mark.parametrize("gated", [False, True])
def test_parts_in_different_formats_and_input_orders_are_each_their_own_product(backend, gated):
    x, order = normal(5, 256), np.random.default_rng(0).permutation(256)
    first = random_weight(GGUF["Q4_K"], 37, 256)
    others = [random_weight(GGUF[name], 37, 256, 1) for name in ("Q4_K", "Q6_K")]
    for second in [*others, replace(first, input_order=order), weight(37, 256)]:
        bias, is_dense = normal(74), isinstance(second, np.ndarray)
        alone = product(backend, x, second) if is_dense else integer_product(x, second)
        joined = np.concatenate([integer_product(x, first), alone], axis=1) + bias
        expected = product(backend, joined, *np.split(np.eye(74, dtype=np.float32), 2), gated=gated)
        assert_same_bits(product(backend, x, first, second, bias=bias, gated=gated), expected)


def test_the_largest_narrow_sums_stay_within_16_bits(backend):
    """Weights and inputs whose mixed values are all as large as can be, with any signs."""
    flat = np.sign(normal(40, 64))
    flat[0], flat[1], flat[2, 1:] = 1, -1, 1e-3
    stored = to_narrow(twins.mix_runs(flat).astype(np.float32))
    levels = np.abs(stored.unpack().levels).reshape(-1, 4, 2, 2)
    assert 500 < levels.sum(axis=(1, 3)).max() <= 511
    x = np.vstack([np.sign(flat), -np.sign(flat)]).astype(np.float32)
    assert_same_bits(product(backend, x, stored), integer_product(x, stored))


def test_the_smallest_exponents_are_read_exactly(backend):
    stored = random_weight(GGUF["MXFP4"], 4, 32)
    stored.blocks[:, 0] = 0, 1, 2, 200
    embedded = backend.embed(backend.load_matrix([stored]), backend.indices(np.arange(4)))
    assert_same_bits(backend.to_host(embedded), stored.dequantise())
