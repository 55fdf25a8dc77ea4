import gguf
import pytest

from samebits.quantised.formats import GGUF
from tests.support.kernel_suite import assert_same_bits
from tests.support.quantised import random_weight


@pytest.mark.parametrize("name", GGUF)
def test_values_are_those_of_the_gguf_package(name):
    stored = random_weight(GGUF[name], 40, 768)
    expected = gguf.dequantize(stored.blocks, gguf.GGMLQuantizationType[name])
    assert_same_bits(stored.dequantise(), expected)
