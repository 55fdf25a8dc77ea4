"""What an mmproj file holds, in the terms of the whole checkpoint that it was converted from.

It has a vision tower, and the projection from that tower's features into one text model.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from typing import ClassVar, NamedTuple, TypeVar

from samebits.checkpoint.config import FEW, Config
from samebits.checkpoint.gguf.keys import OwnKeys
from samebits.checkpoint.gguf.layout import WantedTensors
from samebits.checkpoint.gguf.tensors import GgufTensors, Header, Wanted
from samebits.errors import CheckpointError
from samebits.util.arrays import FloatArray
from samebits.util.validation import Json

T = TypeVar("T")

ARCHITECTURE = "clip"
USUAL_PARTS = {f"attn_{part}": f"self_attn.{part}_proj" for part in "qkv"}
USUAL_PARTS |= {"ffn_up": "mlp.fc1", "ffn_down": "mlp.fc2"}
GATED_PARTS = {f"ffn_{part}": f"mlp.{part}_proj" for part in ("gate", "up", "down")}


class TextModel(NamedTuple):
    """The model that a projector is to serve."""

    keys: Config
    config: Json
    control_tokens: Collection[str]  # those that have an embedding


class Projector(ABC):
    """Making one refuses a file that is not whole, or cannot be this text model's."""

    kind: ClassVar[str]  # `clip.projector_type`
    model_types: ClassVar[Mapping[str, str]]  # from the text model's to the whole checkpoint's
    needed_tokens: ClassVar[tuple[str, ...]]
    body, head = "model.", "lm_head."  # where the whole checkpoint has the text model's tensors
    tensor_reader = GgufTensors
    unread: ClassVar[tuple[str, ...]] = ()  # how the names of keys and tensors of no use begin
    linears_have_bias = norms_have_bias = True
    uses_silu: ClassVar[tuple[bool, ...]] = (False,)  # what the file may say, the usual first

    def __init__(self, header: Header, text: TextModel) -> None:
        keys = Config(self._without_unread(header.keys.values), header.keys.where)
        header = Header(keys, self._without_unread(header.tensors))
        self.header, self.text = header, text
        self.own = own = OwnKeys(header.keys, ARCHITECTURE)
        self.text_width: int = text.config["hidden_size"]
        if own.size("vision.projection_dim") != self.text_width:
            problem = f"the model is {self.text_width} wide, so this is another model's mmproj"
            raise own.fault("vision.projection_dim", problem)
        if missing := [each for each in self.needed_tokens if each not in text.control_tokens]:
            raise CheckpointError(
                f"{header.keys.where} needs the control token {missing[0]}, which the model's "
                "vocabulary lacks, so it is another model's mmproj"
            )
        self.width = own.size("vision.embedding_length")
        self.read_layers()
        self.patch = own.few("vision.patch_size")
        self.image_size = own.size("vision.image_size", most=FEW * self.patch)
        if self.image_size < self.patch:
            raise own.fault("vision.image_size", f"a patch has {self.patch} pixels a side")
        self.side = self.image_size // self.patch
        self.eps = own.number("vision.attention.layer_norm_epsilon")
        self.is_silu = own.one_of("use_silu", *self.uses_silu)
        own.one_of("use_gelu", not self.is_silu)
        self.config: Json = {
            "model_type": self.model_types[text.config["model_type"]],
            "tie_word_embeddings": text.config["tie_word_embeddings"],
            "text_config": text.config,
        } | self.settings()
        self.preprocessor = self._colours() | self.image_settings()
        for key in ("projector_type", "vision.projector_type"):
            own.one_of(key, self.kind)
        own.one_of("has_vision_encoder", True)
        for key in ("has_text_encoder", "has_audio_encoder", "has_llava_projector"):
            own.one_of(key, False)
        own.refuse_the_rest()
        self.stored = self.tensor_reader(header, self.tensors(), ())

    @classmethod
    def fits_architecture(cls, text: TextModel) -> bool:
        return text.config["model_type"] in cls.model_types

    @classmethod
    def could_serve(cls, text: TextModel) -> bool:
        has_tokens = all(token in text.control_tokens for token in cls.needed_tokens)
        return has_tokens and cls.fits_architecture(text)

    def read_layers(self) -> None:
        own = self.own
        self.layers = own.few("vision.block_count")
        self.inner = own.size("vision.feed_forward_length")
        self.heads = own.few("vision.attention.head_count")
        if self.width % self.heads:
            raise own.fault("vision.attention.head_count", f"must divide the width, {self.width}")

    @abstractmethod
    def settings(self) -> Json:
        """The family's own part of config.json."""

    @abstractmethod
    def tensors(self) -> WantedTensors: ...

    def image_settings(self) -> Json:
        """The family's own part of preprocessor_config.json."""
        return {}

    def renamed(self, name: str) -> str:
        """A tensor of the text model, as the whole checkpoint calls it."""
        module, _, rest = name.partition(".")
        return (self.head if module == "lm_head" else self.body) + rest

    def tower_settings(self) -> Json:
        """As most families spell them."""
        return {
            "hidden_size": self.width,
            "intermediate_size": self.inner,
            "num_hidden_layers": self.layers,
            "num_attention_heads": self.heads,
            "image_size": self.image_size,
            "patch_size": self.patch,
        }

    def scale_factor(self, default: int) -> int:
        """The side of the square of patches that becomes one token."""
        key = "vision.projector.scale_factor"
        if self.side % (factor := self.own.few(key, default)):
            raise self.own.fault(key, f"{factor} does not divide the {self.side} patches of a side")
        return factor

    def check_rope_fits(self) -> None:
        if self.width % (4 * self.heads):
            problem = "rope on two axes needs a head size that 4 divides"
            raise self.own.fault("vision.attention.head_count", problem)

    def linear(self, ours: str, theirs: str, *shape: int) -> WantedTensors:
        yield Wanted(f"{ours}.weight", f"{theirs}.weight", shape)
        if self.linears_have_bias:
            yield Wanted(f"{ours}.bias", f"{theirs}.bias", shape[:1])

    def norm(self, ours: str, theirs: str, width: int) -> WantedTensors:
        yield Wanted(f"{ours}.weight", f"{theirs}.weight", (width,), restore=_not_blank)
        if self.norms_have_bias:
            yield Wanted(f"{ours}.bias", f"{theirs}.bias", (width,))

    def encoder(self, ours: str, names: Mapping[str, str]) -> WantedTensors:
        """The layers under `ours`. `names` has ours for each part of one in the file."""
        width, inner = self.width, self.inner
        shapes = {"attn_qkv": (3 * width, width), "ffn_down": (width, inner)}
        shapes |= dict.fromkeys(("ffn_gate", "ffn_up"), (inner, width))
        # Converters once wrote each half of the MLP under the other's name.
        up = self.header.tensors.get("v.blk.0.ffn_up.weight")
        is_swapped = up is not None and width != inner and up.shape == (width, inner)
        swaps = {"ffn_up": "ffn_down", "ffn_down": "ffn_up"} if is_swapped else {}
        for layer in range(self.layers):
            for part, name in names.items():
                own, theirs = f"{ours}.{layer}.{name}", f"v.blk.{layer}.{swaps.get(part, part)}"
                if part in ("attn_q_norm", "attn_k_norm"):
                    yield from self.norm(own, theirs, width // self.heads)
                elif part.startswith("ln") or part.endswith("norm"):
                    yield from self.norm(own, theirs, width)
                else:
                    yield from self.linear(own, theirs, *shapes.get(part, (width, width)))

    def siglip(self, ours: str) -> WantedTensors:
        kernel = (self.width, 3, self.patch, self.patch)
        yield from self.linear(f"{ours}.embeddings.patch_embedding", "v.patch_embd", *kernel)
        positions = f"{ours}.embeddings.position_embedding.weight"
        yield Wanted(positions, "v.position_embd.weight", (self.side**2, self.width))
        names = {"ln1": "layer_norm1", "ln2": "layer_norm2", "attn_out": "self_attn.out_proj"}
        yield from self.encoder(f"{ours}.encoder.layers", USUAL_PARTS | names)
        yield from self.norm(f"{ours}.post_layernorm", "v.post_ln", self.width)

    def _without_unread(self, named: Mapping[str, T]) -> dict[str, T]:
        return {name: each for name, each in named.items() if not name.startswith(self.unread)}

    def _colours(self) -> Json:
        colours = {name: self.own.items(f"vision.{name}") for name in ("image_mean", "image_std")}
        for name, values in colours.items():
            are_numbers = all(isinstance(v, int | float) and math.isfinite(v) for v in values)
            if len(values) != 3 or not are_numbers:
                raise self.own.fault(f"vision.{name}", "must be three numbers")
        if min(colours["image_std"]) <= 0:
            raise self.own.fault("vision.image_std", "must be positive")
        return colours


def _not_blank(factors: FloatArray) -> FloatArray:
    if not factors.any():
        raise ValueError("is all zeros, as a broken download leaves it. Download it again")
    return factors
