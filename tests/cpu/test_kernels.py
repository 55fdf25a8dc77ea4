import numpy as np
import pytest

from samebits.device.cpu.backend import CpuBackend
from samebits.device.cpu.memory import start_of
from samebits.device.cpu.target import TILE_ROWS
from samebits.device.protocol import Visibility
from samebits.util import portable_math
from tests.support import twins
from tests.support.kernel_suite import FORMATS, KernelSuite, Paged, assert_same_bits, normal, weight


@pytest.fixture(scope="module", params=[1, 3], ids=["1 thread", "3 threads"])
def backend(request):
    backend = CpuBackend(request.param, full_precision=True)
    yield backend
    backend.close()


class TestCpu(KernelSuite):
    @pytest.mark.parametrize("dtype", FORMATS)
    @pytest.mark.parametrize(("inputs", "outputs"), [(7, 20), (77, 330), (2101, 150)])
    def test_linear_gives_the_same_bits_for_every_height_of_tile(
        self, backend, dtype, inputs, outputs
    ):
        x, parts = normal(2 * TILE_ROWS + 3, inputs), [weight(outputs, inputs, dtype)]
        matrix = backend.load_matrix(parts)
        whole = backend.to_host(backend.linear(backend.tensor(x), matrix))
        self.check(whole, twins.linear(x, parts))
        for rows in range(1, len(x)):
            some = backend.to_host(backend.linear(backend.tensor(x[:rows]), matrix))
            assert_same_bits(some, whole[:rows])

    def test_activations_over_their_whole_range(self, backend):
        x = np.append(np.linspace(-12, 12, 4001), [-1e9, -200, -88, 88, 200, 1e9])
        x, one = x.astype(np.float32)[:, None], np.ones((1, 1), np.float32)
        for parts, activation in [([one], "gelu"), ([one], "gelu_tanh"), ([one, one], None)]:
            gated = activation is None
            matrix = backend.load_matrix(parts, gated=gated)
            out = backend.to_host(backend.linear(backend.tensor(x), matrix, activation=activation))
            expected = twins.linear(x, parts, None, gated, activation)
            np.testing.assert_allclose(out, expected, rtol=1e-6, atol=1e-6)


def test_the_default_cache_rounds_to_float16_and_nothing_else_does():
    queries, keys, values = (normal(50, 24, seed=seed) for seed in range(3))
    firsts, ends = np.zeros(50, int), np.arange(50) + 1
    backend = CpuBackend(1)
    out = Paged(backend, [keys], [values], 2, 12).attend(queries, [0, 50], firsts, ends)
    rounded = (keys.astype(np.float16), values.astype(np.float16))
    np.testing.assert_allclose(out, twins.attention(queries, *rounded, firsts, ends, 12), atol=2e-6)


def test_the_address_of_any_array_is_the_one_that_numpy_gives():
    read_only, empty = np.frombuffer(bytes(8), np.int32), np.empty((0, 3))
    for array in (normal(3, 5), normal(3, 5)[1:], read_only, empty):
        assert start_of(array) == array.ctypes.data


def test_portable_math_agrees_with_libm():
    angles = np.concatenate([normal(5000) * 10, np.abs(normal(5000)) * 1e7])
    cosines, sines = portable_math.cos_sin(angles)
    np.testing.assert_allclose(cosines, np.cos(angles.astype(np.float64)), rtol=0, atol=4e-8)
    np.testing.assert_allclose(sines, np.sin(angles.astype(np.float64)), rtol=0, atol=4e-8)
    for x in (1e-3, 0.7, 5.0, 5e5):
        assert portable_math.log(x) == pytest.approx(np.log(x), rel=1e-14)
        assert portable_math.tanh(-x) == pytest.approx(np.tanh(-x), rel=1e-14)
        assert portable_math.power(x, 0.3) == pytest.approx(x**0.3, rel=1e-14)


@pytest.mark.parametrize(("heads", "kv_heads", "head_dim"), [(4, 1, 512), (6, 2, 72), (2, 1, 6)])
def test_attention_that_is_split_over_threads_keeps_its_bits(heads, kv_heads, head_dim):
    keys, values = (normal(1300, kv_heads * head_dim, seed=seed) for seed in (1, 2))
    queries, ends = 2 * normal(3, heads * head_dim), np.array([1279, 1280, 1281])
    whole, split = (Paged(CpuBackend(t), [keys], [values], heads, head_dim) for t in (1, 11))
    for rows, firsts in [(1, 0 * ends), (3, 0 * ends), (3, ends - 513)]:
        arguments = (queries[:rows], [0, rows], firsts[:rows], ends[:rows])
        visibility = Visibility(np.array([0, rows]), split.tables, *arguments[2:])
        assert split.backend.plan_attention(visibility, heads, kv_heads).parts > 1
        assert_same_bits(split.attend(*arguments), whole.attend(*arguments))
