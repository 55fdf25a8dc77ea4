"""What the mmproj files of Mistral 3 hold."""

from dataclasses import replace
from typing import ClassVar

from samebits.checkpoint.gguf.layout import WantedTensors, rows_in_halves
from samebits.checkpoint.gguf.projector import Projector
from samebits.checkpoint.gguf.tensors import Wanted
from samebits.errors import CheckpointError
from samebits.util.validation import Json

_LAYERS = "vision_tower.transformer.layers"
_TURNING = {f"attn_{part}": f"attention.{part}_proj" for part in "qk"}
_PARTS = {
    "ln1": "attention_norm",
    "ln2": "ffn_norm",
    "attn_v": "attention.v_proj",
    "attn_out": "attention.o_proj",
    **{f"ffn_{part}": f"feed_forward.{part}_proj" for part in ("gate", "up", "down")},
}


class PixtralProjector(Projector):
    kind, body, head = "pixtral", "language_model.model.", "language_model.lm_head."
    model_types: ClassVar = {"llama": "mistral3", "ministral3": "mistral3"}
    needed_tokens = ("[IMG]", "[IMG_BREAK]", "[IMG_END]")
    unread = ("v.token_embd.img_break",)  # a copy of the text model's
    linears_have_bias = norms_have_bias = False
    uses_silu = (False, True)

    def settings(self) -> Json:
        own, text = self.own, self.text.config
        if "mm.patch_merger.weight" not in self.header.tensors:
            raise CheckpointError(
                f"{self.header.keys.where} does not merge patches, like the first Pixtral's. Only "
                "Mistral 3's tower is supported"
            )
        self.check_rope_fits()
        if text["model_type"] == "llama":  # as the files of Mistral Small are laid out
            text = text | {"model_type": "mistral", "sliding_window": None}
        tower = {
            "hidden_act": "silu" if self.is_silu else "gelu",
            "rope_theta": own.number("rope.freq_base", 10_000.0),
        }
        return {
            "text_config": text,
            "vision_config": self.tower_settings() | tower,
            "spatial_merge_size": own.few("vision.spatial_merge_size"),
            "multimodal_projector_bias": "mm.1.bias" in self.header.tensors,
        }

    def image_settings(self) -> Json:
        edge = self.own.size("vision.preproc_image_size", self.image_size)
        return {"size": {"longest_edge": edge}}

    def tensors(self) -> WantedTensors:
        width, ours = self.width, "multi_modal_projector"
        kernel = (width, 3, self.patch, self.patch)
        yield from self.linear("vision_tower.patch_conv", "v.patch_embd", *kernel)
        yield from self.norm("vision_tower.ln_pre", "v.pre_ln", width)
        yield from self.encoder(_LAYERS, _PARTS)
        rows = rows_in_halves(width, width // self.heads)
        yield from (replace(each, rows=rows) for each in self.encoder(_LAYERS, _TURNING))
        yield from self.norm(f"{ours}.norm", "mm.input_norm", width)
        joined = width * self.config["spatial_merge_size"] ** 2
        yield from self.linear(
            f"{ours}.patch_merger.merging_layer", "mm.patch_merger", width, joined
        )
        for number, inputs in ((1, width), (2, self.text_width)):
            own, theirs = f"{ours}.linear_{number}", f"mm.{number}"
            yield from self.linear(own, theirs, self.text_width, inputs)
            if self.config["multimodal_projector_bias"]:
                yield Wanted(f"{own}.bias", f"{theirs}.bias", (self.text_width,))
