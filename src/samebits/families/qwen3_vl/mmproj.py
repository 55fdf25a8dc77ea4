"""What the mmproj files of Qwen3-VL and Qwen3.5 hold."""

from typing import ClassVar

import numpy as np

from samebits.checkpoint.gguf.layout import WantedTensors
from samebits.checkpoint.gguf.projector import Projector, TextModel
from samebits.checkpoint.gguf.tensors import GgufTensors, Wanted
from samebits.families.qwen3_vl.tiler import MAX_IMAGE_TOKENS
from samebits.util.arrays import StoredArray
from samebits.util.validation import Json

_TOWER = "model.visual"
_KERNEL = f"{_TOWER}.patch_embed.proj.weight"
_LEAST_IMAGE_TOKENS = 64  # what the published min_pixels asks for
_PARTS = {
    "ln1": "norm1",
    "ln2": "norm2",
    "attn_qkv": "attn.qkv",
    "attn_out": "attn.proj",
    "ffn_up": "mlp.linear_fc1",
    "ffn_down": "mlp.linear_fc2",
}


class _JoiningFrames(GgufTensors):
    """The file has a patch kernel for each of the two frames."""

    def read(self, name: str, shape: tuple[int, ...]) -> StoredArray:
        read = super().read
        if name != _KERNEL:
            return read(name, shape)
        frame = (*shape[:2], *shape[3:])
        return np.stack([read(name, frame), read(f"{name}.1", frame)], axis=2)


class Qwen3VlProjector(Projector):
    """The epsilon in its file is the text model's, which the tower does not use."""

    kind, body, tensor_reader = "qwen3vl_merger", "model.language_model.", _JoiningFrames
    model_types: ClassVar = {"qwen3": "qwen3_vl", "qwen3_moe": "qwen3_vl_moe"}
    needed_tokens = ("<|vision_start|>", "<|image_pad|>", "<|vision_end|>")

    @classmethod
    def fits_architecture(cls, text: TextModel) -> bool:
        """Plain Qwen3 has the same widths and tokens, but rope on one axis."""
        return (
            super().fits_architecture(text) and _key(text, "rope.dimension_sections") in text.keys
        )

    def settings(self) -> Json:
        self.check_rope_fits()
        self._merge, self._taps = self.own.few("vision.spatial_merge_size", 2), self._read_taps()
        text = self.text
        sections = text.keys.items(_key(text, "rope.dimension_sections"))[:3]
        rope = text.config["rope_parameters"] | {"mrope_section": sections}
        tower = {
            "depth": self.layers,
            "num_heads": self.heads,
            "spatial_merge_size": self._merge,
            "num_position_embeddings": self.side**2,
            "deepstack_visual_indexes": self._taps,
        }
        return {
            "text_config": text.config | {"rope_parameters": rope},
            "vision_config": self.tower_settings() | tower,
        }

    def image_settings(self) -> Json:
        area = (self._merge * self.patch) ** 2  # of a token
        return {
            "min_pixels": self.own.size("vision.image_min_pixels", _LEAST_IMAGE_TOKENS * area),
            "max_pixels": self.own.size("vision.image_max_pixels", MAX_IMAGE_TOKENS * area),
        }

    def tensors(self) -> WantedTensors:
        width, kernel = self.width, (self.width, 3, self.patch, self.patch)
        yield from self.linear(_KERNEL.removesuffix(".weight"), "v.patch_embd", *kernel)
        yield Wanted(f"{_KERNEL}.1", "v.patch_embd.weight.1", kernel)
        yield Wanted(f"{_TOWER}.pos_embed.weight", "v.position_embd.weight", (self.side**2, width))
        yield from self.encoder(f"{_TOWER}.blocks", _PARTS)
        yield from self._merger("merger", width, "v.post_ln", "mm.0", "mm.2")
        for index, layer in enumerate(self._taps):
            theirs = (f"v.deepstack.{layer}.{part}" for part in ("norm", "fc1", "fc2"))
            ours = f"deepstack_merger_list.{index}"
            yield from self._merger(ours, width * self._merge**2, *theirs)

    def _merger(self, ours: str, span: int, norm: str, up: str, down: str) -> WantedTensors:
        joined = self.width * self._merge**2
        yield from self.norm(f"{_TOWER}.{ours}.norm", norm, span)
        yield from self.linear(f"{_TOWER}.{ours}.linear_fc1", up, joined, joined)
        yield from self.linear(f"{_TOWER}.{ours}.linear_fc2", down, self.text_width, joined)

    def _read_taps(self) -> list[int]:
        key = "vision.is_deepstack_layers"
        flags = self.own.pattern(key, self.layers, 1)
        taps = [layer for layer, is_tapped in enumerate(flags) if is_tapped]
        taken = self.text.keys.integer(_key(self.text, "n_deepstack_layers"), 0)
        if len(taps) != taken:
            problem = f"the model takes {taken} such layers, so this is another model's mmproj"
            raise self.own.fault(key, problem)
        return taps


def _key(text: TextModel, name: str) -> str:
    return f"{text.keys.text('general.architecture')}.{name}"
