"""What Qwen2.5-VL's GGUF files hold."""

from dataclasses import replace
from typing import ClassVar

import numpy as np

from samebits.checkpoint.gguf.layout import WantedTensors
from samebits.checkpoint.gguf.projector import GATED_PARTS
from samebits.checkpoint.gguf.tensors import require
from samebits.device.quantised.weight import Quantised, StoredWeight, runs_of_one_format
from samebits.families.qwen2 import Qwen2Layout
from samebits.families.qwen3_vl.mmproj import MERGER, TOWER, JoiningFrames, QwenProjector
from samebits.util.arrays import StoredArray
from samebits.util.validation import Json

_FUSED = ".attn.qkv."
_THIRDS = ("", ".k", ".v")  # after the fused tensor's name
_PARTS = GATED_PARTS | {"ln1": "norm1", "ln2": "norm2", "attn_out": "attn.proj"}


class Qwen2VlLayout(Qwen2Layout):
    """Without images it is Qwen2, since a text token has the same position on all three axes."""

    def settings(self) -> Json:
        self.own.items("rope.dimension_sections")
        return super().settings()


class _JoiningThirds(JoiningFrames):
    """The file has queries, keys and values apart, which the checkpoint has in one tensor."""

    def read(self, name: str, shape: tuple[int, ...]) -> StoredArray:
        read = super().read
        if _FUSED not in name:
            return read(name, shape)
        return np.concatenate([read(name + each, (-1, *shape[1:])) for each in _THIRDS])

    def read_weight(self, name: str, outputs: int, inputs: int) -> StoredWeight:
        read = super().read_weight
        if _FUSED not in name:
            return read(name, outputs, inputs)
        parts = [read(name + each, outputs // 3, inputs) for each in _THIRDS]
        packed = [part for part in parts if isinstance(part, Quantised)]
        if len(packed) == len(parts) and len(runs_of_one_format(packed)) == 1:
            return replace(packed[0], blocks=np.concatenate([part.blocks for part in packed]))
        return self.read(name, (outputs, inputs))


class Qwen25VlProjector(QwenProjector):
    kind, least_image_tokens, tensor_reader = "qwen2.5vl_merger", 4, _JoiningThirds
    model_types: ClassVar = {"qwen2": "qwen2_5_vl"}
    norms_have_bias, uses_silu = False, (True,)

    def read_layers(self) -> None:
        """llama.cpp goes by the tensors, so a file that misstates the MLP's width works there."""
        super().read_layers()
        self.inner = require(self.header, "v.blk.0.ffn_gate.weight").shape[0]

    def tower_settings(self) -> Json:
        period = self.own.few("vision.n_wa_pattern")
        return super().tower_settings() | {
            "window_size": self.own.size("vision.window_size", 112),
            "fullatt_block_indexes": list(range(period - 1, self.layers, period)),
        }

    def tensors(self) -> WantedTensors:
        yield from self.frames()
        yield from self.encoder(f"{TOWER}.blocks", _PARTS)
        for part, third in zip("qkv", _THIRDS, strict=True):
            for each in self.encoder(f"{TOWER}.blocks", {f"attn_{part}": "attn.qkv"}):
                yield replace(each, ours=each.ours + third)
        ours = [f"merger.{part}" for part in ("ln_q", "mlp.0", "mlp.2")]
        yield from self.merging(ours, MERGER, self.width)
