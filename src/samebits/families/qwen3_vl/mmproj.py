"""What the mmproj files of Qwen3-VL and Qwen3.5 hold, and what Qwen2.5-VL's share with them."""

from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from samebits.checkpoint.gguf.layout import WantedTensors
from samebits.checkpoint.gguf.projector import Projector, TextModel
from samebits.checkpoint.gguf.tensors import GgufTensors, Wanted
from samebits.families.qwen3_vl.tiler import MAX_IMAGE_TOKENS
from samebits.util.arrays import StoredArray
from samebits.util.validation import Json

TOWER = "model.visual"
_KERNEL = f"{TOWER}.patch_embed.proj.weight"
MERGER = ("v.post_ln", "mm.0", "mm.2")
_PARTS = {
    "ln1": "norm1",
    "ln2": "norm2",
    "attn_qkv": "attn.qkv",
    "attn_out": "attn.proj",
    "ffn_up": "mlp.linear_fc1",
    "ffn_down": "mlp.linear_fc2",
}


class JoiningFrames(GgufTensors):
    """The file has a patch kernel for each of the two frames."""

    def read(self, name: str, shape: tuple[int, ...]) -> StoredArray:
        read = super().read
        if name != _KERNEL:
            return read(name, shape)
        frame = (*shape[:2], *shape[3:])
        return np.stack([read(name, frame), read(f"{name}.1", frame)], axis=2)


class QwenProjector(Projector):
    """The epsilon in its file is the text model's, which the tower does not use."""

    body, tensor_reader = "model.language_model.", JoiningFrames
    least_image_tokens: ClassVar[int]  # what the published min_pixels asks for
    needed_tokens = ("<|vision_start|>", "<|image_pad|>", "<|vision_end|>")

    @classmethod
    def fits_architecture(cls, text: TextModel) -> bool:
        """A plain Qwen has the same widths and tokens, but rope on one axis."""
        return (
            super().fits_architecture(text) and _key(text, "rope.dimension_sections") in text.keys
        )

    def settings(self) -> Json:
        self.check_rope_fits()
        self.merge = self.own.few("vision.spatial_merge_size", 2)
        text = self.text
        sections = text.keys.items(_key(text, "rope.dimension_sections"))[:3]
        rope = text.config["rope_parameters"] | {"mrope_section": sections}
        tower = {"depth": self.layers, "num_heads": self.heads, "spatial_merge_size": self.merge}
        return {
            "text_config": text.config | {"rope_parameters": rope},
            "vision_config": self.tower_settings() | tower,
        }

    def image_settings(self) -> Json:
        area = (self.merge * self.patch) ** 2  # of a token
        return {
            "min_pixels": self.own.size("vision.image_min_pixels", self.least_image_tokens * area),
            "max_pixels": self.own.size("vision.image_max_pixels", MAX_IMAGE_TOKENS * area),
        }

    def frames(self) -> WantedTensors:
        kernel = (self.width, 3, self.patch, self.patch)
        for frame in ("", ".1"):
            yield Wanted(_KERNEL + frame, f"v.patch_embd.weight{frame}", kernel)

    def merging(self, ours: Sequence[str], theirs: Sequence[str], span: int) -> WantedTensors:
        """A norm over `span` values, and two linear layers."""
        joined = self.width * self.merge**2
        yield from self.norm(f"{TOWER}.{ours[0]}", theirs[0], span)
        yield from self.linear(f"{TOWER}.{ours[1]}", theirs[1], joined, joined)
        yield from self.linear(f"{TOWER}.{ours[2]}", theirs[2], self.text_width, joined)


class Qwen3VlProjector(QwenProjector):
    kind, least_image_tokens = "qwen3vl_merger", 64
    model_types: ClassVar = {"qwen3": "qwen3_vl", "qwen3_moe": "qwen3_vl_moe"}

    def tower_settings(self) -> Json:
        self._taps = self._read_taps()
        own = {"num_position_embeddings": self.side**2, "deepstack_visual_indexes": self._taps}
        return super().tower_settings() | own

    def tensors(self) -> WantedTensors:
        width = self.width
        yield from self.frames()
        yield Wanted(f"{TOWER}.patch_embed.proj.bias", "v.patch_embd.bias", (width,))
        yield Wanted(f"{TOWER}.pos_embed.weight", "v.position_embd.weight", (self.side**2, width))
        yield from self.encoder(f"{TOWER}.blocks", _PARTS)
        parts = ("norm", "linear_fc1", "linear_fc2")
        yield from self.merging([f"merger.{part}" for part in parts], MERGER, width)
        for index, layer in enumerate(self._taps):
            ours = [f"deepstack_merger_list.{index}.{part}" for part in parts]
            theirs = [f"v.deepstack.{layer}.{part}" for part in ("norm", "fc1", "fc2")]
            yield from self.merging(ours, theirs, width * self.merge**2)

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
