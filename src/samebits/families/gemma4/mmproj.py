"""What Gemma 4's mmproj files hold. Many also have an encoder of audio, which is left unread."""

import math
from dataclasses import replace
from typing import ClassVar

import numpy as np

from samebits.checkpoint.gguf.layout import WantedTensors
from samebits.checkpoint.gguf.projector import GATED_PARTS, Projector, TextModel
from samebits.checkpoint.gguf.tensors import Header, Wanted, require
from samebits.families.gemma4.images import colours_first
from samebits.families.gemma4.tower import BOUNDS
from samebits.util.validation import Json

_KERNEL, _POSITIONS = "v.patch_embd.weight", "v.position_embd.weight"
_LINEARS = GATED_PARTS | {f"attn_{part}": f"self_attn.{part}_proj" for part in "qkv"}
_LINEARS["attn_out"] = "self_attn.o_proj"
_NORMS = {
    "ln1": "input_layernorm",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "attn_post_norm": "post_attention_layernorm",
    "ln2": "pre_feedforward_layernorm",
    "ffn_post_norm": "post_feedforward_layernorm",
}


class _Gemma4Projector(Projector):
    body = "model.language_model."
    needed_tokens = ("<|image>", "<|image|>", "<image|>")
    unread = ("clip.has_audio_encoder", "clip.audio.", "a.", "mm.a.")

    def __init__(self, header: Header, text: TextModel) -> None:
        """The patch kernel and the two tables of positions are each read as one matrix."""
        kernel, tables = require(header, _KERNEL), require(header, _POSITIONS)
        flat = {
            _KERNEL: replace(kernel, shape=(kernel.shape[0], math.prod(kernel.shape[1:]))),
            _POSITIONS: replace(tables, shape=(math.prod(tables.shape[:-1]), tables.shape[-1])),
        }
        self.positions = flat[_POSITIONS].shape[0] // 2
        super().__init__(replace(header, tensors=header.tensors | flat), text)

    def shared_settings(self) -> Json:
        self.pooling = self.own.few("vision.projector.scale_factor", 3)
        return {
            "patch_size": self.patch,
            "pooling_kernel_size": self.pooling,
            "rms_norm_eps": self.eps,
        }

    def image_settings(self) -> Json:
        return {"do_normalize": True}  # as llama.cpp does, with whatever values the file has

    def projection(self) -> Wanted:
        ours = "model.embed_vision.embedding_projection.weight"
        return Wanted(ours, "mm.input_projection.weight", (self.text_width, self.width))

    def table(self, ours: str) -> Wanted:
        return Wanted(ours, _POSITIONS, (2 * self.positions, self.width))

    def kernel(self, ours: str, patch: int) -> Wanted:
        columns = np.argsort(colours_first(patch))
        return Wanted(f"{ours}.weight", _KERNEL, (self.width, len(columns)), columns=columns)


class TowerProjector(_Gemma4Projector):
    kind = "gemma4v"
    model_types: ClassVar = {"gemma4_text": "gemma4"}
    linears_have_bias = norms_have_bias = False

    def settings(self) -> Json:
        self.check_rope_fits()
        own = {
            "head_dim": self.width // self.heads,
            "position_embedding_size": self.positions,
            "use_clipped_linears": "v.blk.0.attn_q.input_min" in self.header.tensors,
            "standardize": "v.std_bias" in self.header.tensors,
        }
        tokens = self.text.keys.items("tokenizer.ggml.tokens", [])
        padding = {"pad_token_id": tokens.index("<pad>")} if "<pad>" in tokens else {}
        return {
            "text_config": self.text.config | padding,
            "vision_config": self.tower_settings() | self.shared_settings() | own,
        }

    def tensors(self) -> WantedTensors:
        ours, tower = "model.vision_tower", self.config["vision_config"]
        yield self.kernel(f"{ours}.patch_embedder.input_proj", self.patch)
        yield self.table(f"{ours}.patch_embedder.position_embedding_table")
        yield from self.encoder(f"{ours}.encoder.layers", _NORMS)
        for each in self.encoder(f"{ours}.encoder.layers", _LINEARS):
            own, theirs = (name.removesuffix(".weight") for name in (each.ours, each.theirs))
            yield replace(each, ours=f"{own}.linear.weight")
            for bound in BOUNDS if tower["use_clipped_linears"] else ():
                yield Wanted(f"{own}.{bound}", f"{theirs}.{bound}", (1,))
        for name in ("std_bias", "std_scale") if tower["standardize"] else ():
            yield Wanted(f"{ours}.{name}", f"v.{name}", (self.width,))
        yield self.projection()


class UnifiedProjector(_Gemma4Projector):
    kind = "gemma4uv"
    model_types: ClassVar = {"gemma4_text": "gemma4_unified"}

    def read_layers(self) -> None:
        for key in ("block_count", "feed_forward_length", "attention.head_count"):
            self.own.one_of(f"vision.{key}", 0)

    def settings(self) -> Json:
        own = {"mm_embed_dim": self.width, "mm_posemb_size": self.positions}
        return {"vision_config": self.shared_settings() | own}

    def tensors(self) -> WantedTensors:
        ours, width = "model.vision_embedder", self.width
        yield (kernel := self.kernel(f"{ours}.patch_dense", self.patch * self.pooling))
        yield Wanted(f"{ours}.patch_dense.bias", "v.patch_embd.bias", (width,))
        of_pixels = self.norm(f"{ours}.patch_ln1", "v.patch_norm.1", kernel.shape[1])
        yield from (replace(each, rows=kernel.columns) for each in of_pixels)
        yield from self.norm(f"{ours}.patch_ln2", "v.patch_norm.2", width)
        yield from self.norm(f"{ours}.pos_norm", "v.patch_norm.3", width)
        table = self.table(f"{ours}.pos_embedding")
        yield replace(table, rows=np.arange(table.shape[0]).reshape(2, -1).T.ravel())
        yield self.projection()
