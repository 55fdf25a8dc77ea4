"""MXFP4: each run of 32 weights is 16 bytes of 4-bit floats, and a byte for their exponent."""

import numpy as np

from samebits.checkpoint.config import Config
from samebits.checkpoint.quantisers.layer import Layer, pieces
from samebits.device.quantised.formats import GGUF, RUN
from samebits.device.quantised.weight import Quantised, StoredWeight

_LOW, _HIGH = np.uint64(0x0F0F0F0F0F0F0F0F), np.uint64(0xF0F0F0F0F0F0F0F0)


class Mxfp4:
    signs = ("weight_blocks",)

    def __init__(self, settings: Config) -> None:
        """It has none that bear on the values."""

    def read(self, layer: Layer) -> StoredWeight:
        """Here neighbours share a byte. In the blocks that it makes, weights j and j + 16 do."""
        kind, shape = GGUF["MXFP4"], (layer.outputs, pieces(layer.inputs, RUN))
        stored = layer.tensor("weight_blocks", (*shape, RUN // 2), "U8")
        blocks = np.empty((*shape, kind.size), np.uint8)
        blocks[..., 0] = exponents = layer.tensor("weight_scales", shape, "U8")
        if exponents.max() == 0xFF:
            raise layer.fault("weight_scales", "holds a NaN")
        for band in layer.bands():
            halves = stored[band].view(np.uint64)
            first, second = halves[..., 0], halves[..., 1]
            even, odd = first & _LOW | second << 4 & _HIGH, first >> 4 & _LOW | second & _HIGH
            pairs = even.view(np.uint8) | odd.view(np.uint8).astype(np.uint16) << 8
            blocks[band, :, 1:] = pairs.view(np.uint8).reshape(stored[band].shape)
        return Quantised(kind, blocks.reshape(layer.outputs, -1), layer.inputs)
