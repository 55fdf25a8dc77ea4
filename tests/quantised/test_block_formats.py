import gguf
import numpy as np
import pytest

from samebits.device.quantised.formats import GGUF
from samebits.device.quantised.int8 import to_int8
from tests.support.kernel_suite import FORMATS, assert_same_bits, weight
from tests.support.quantised import random_weight


@pytest.mark.parametrize("name", GGUF)
def test_values_are_those_of_the_gguf_package(name):
    stored = random_weight(GGUF[name], 40, 768)
    expected = gguf.dequantize(stored.blocks, gguf.GGMLQuantizationType[name])
    assert_same_bits(stored.dequantise(), expected)


@pytest.mark.parametrize("dtype", FORMATS)
def test_int8_on_loading_is_llama_cpps_q8_0(dtype):
    stored = weight(900, 96, dtype).T.copy().T  # input-major, as experts are
    stored[0], stored[1, :32] = 0, np.append(np.arange(31) + 0.5, 127)  # no peak; ties
    expected = gguf.quantize(stored.astype(np.float32), gguf.GGMLQuantizationType.Q8_0)
    np.testing.assert_array_equal(to_int8(stored).blocks, expected)
    np.testing.assert_array_equal(to_int8(stored[:, :70]).blocks[:, :68], expected[:, :68])


def test_every_exponent_of_mxfp4_is_that_of_the_gguf_package():
    stored = random_weight(GGUF["MXFP4"], 252, 32)  # the largest four overflow
    stored.blocks[:, 0] = np.arange(252)
    expected = gguf.dequantize(stored.blocks, gguf.GGMLQuantizationType.MXFP4)
    assert_same_bits(stored.dequantise(), expected)
