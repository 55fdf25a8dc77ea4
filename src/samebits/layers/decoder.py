"""The stack that all architectures share: embeddings, layers, a final norm and the head."""

from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, Self, TypeVar

import numpy as np

from samebits.checkpoint.config import Config
from samebits.device.protocol import Cache, Recurrence, Tensor
from samebits.errors import CheckpointError
from samebits.layers.batch import TiledImage
from samebits.layers.footprint import Footprint, Keys
from samebits.layers.linear import Slots
from samebits.layers.readout import Readout, dense
from samebits.layers.rope import RopeTable, rope_settings
from samebits.layers.step import Step
from samebits.layers.weights import Weights
from samebits.util import progress
from samebits.util.arrays import FloatArray

T = TypeVar("T")
InPieces = Generator[int, None, T]
"""Work that can pause after each piece. It yields that piece's multiply-adds."""


@dataclass(frozen=True)
class TextShape:
    """A layer whose heads or rope differ from the model's gets a changed copy."""

    vocabulary: int
    width: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    eps: float
    rope: RopeTable
    tied: bool
    norm_offset: float = 0.0  # what a norm adds to its stored weights

    @property
    def work_per_token(self) -> int:
        """Multiply-adds, roughly."""
        return 12 * self.width**2 * self.layers

    @classmethod
    def read(
        cls, config: Config, *, eps: float, theta: float, norm_offset: float = 0.0, **rope: Any
    ) -> Self:
        """`eps` and `theta` are the architecture's defaults, and `rope` is for `rope_settings`."""
        width, heads = config.size("hidden_size"), config.few("num_attention_heads")
        kv_heads = config.size("num_key_value_heads", heads)
        head_dim = config.few("head_dim", width // heads)
        if config.text("hidden_act", "silu") not in ("silu", "swish"):
            raise config.fault("hidden_act", "only 'silu' is supported")
        if heads % kv_heads:
            raise config.fault("num_key_value_heads", f"must divide the {heads} query heads")
        if head_dim % 2:
            raise config.fault("head_dim", "rope needs an even head size")
        return cls(
            vocabulary=config.size("vocab_size"),
            width=width,
            layers=config.few("num_hidden_layers"),
            heads=heads,
            kv_heads=kv_heads,
            head_dim=head_dim,
            eps=config.number("rms_norm_eps", eps),
            rope=RopeTable(rope_settings(config, theta, **rope), head_dim),
            tied=config.flag("tie_word_embeddings", False),
            norm_offset=norm_offset,
        )


def text_section(config: Config, tied: bool | None = None) -> Config:
    """`text_config`. Versions of transformers differ on which level says that the head is tied.
    Where only the outer level counts, `tied` is its default."""
    text, key = config.section("text_config"), "tie_word_embeddings"
    if config.flag(key, bool(tied)) or tied is not None:
        return text.with_values(tie_word_embeddings=config.flag(key, bool(tied)))
    return text


class Tables(NamedTuple):
    """The names of two weights, and of the one that is stored if they are the same."""

    embeddings: str
    head: str
    shared: str | None


class NormShape(NamedTuple):
    """For a norm outside the text model."""

    width: int
    eps: float
    norm_offset: float = 0.0


class RmsNorm:
    """Over the whole width, unless `factors` are given: then over each run of as many columns."""

    def __init__(
        self, weights: Weights, shape: TextShape | NormShape, factors: FloatArray | None = None
    ) -> None:
        if factors is None:
            factors = self.factors(weights, shape, shape.width)
        self._backend, self._eps = weights.backend, shape.eps
        self._factors = weights.backend.tensor(factors[None], weights.depth)

    @staticmethod
    def factors(weights: Weights, shape: TextShape | NormShape, width: int) -> FloatArray:
        stored = weights.floats("weight", width)
        factors = stored + np.float32(shape.norm_offset) if shape.norm_offset else stored
        if not factors.any():
            raise CheckpointError(
                f"the norm {weights.prefix}weight is all zeros, as no model's is. A broken "
                "download leaves such files, so download it again"
            )
        return factors

    def __call__(self, x: Tensor) -> Tensor:
        return self._backend.rms_norm(x, self._factors, self._eps)


class Layer(Protocol):
    @property
    def keeps(self) -> Keys | Recurrence | None:
        """What the layer remembers of earlier tokens. Its `cache` holds that."""

    def __call__(self, x: Tensor, step: Step, cache: Cache, last: bool) -> Tensor:
        """The last layer returns only the batch's output rows, and may skip work for the rest."""


class Vision(Protocol):
    def encode(
        self, images: Sequence[TiledImage], tiles: Sequence[FloatArray], adapter: int
    ) -> InPieces[Any]:
        """What `ImageUse.encoding` will hold for these images, given each one's tiles."""

    def encoded_bytes(self, images: Sequence[TiledImage]) -> int: ...


class Decoder:
    vision: Vision | None = None
    longest_unbroken = 0  # the most tokens of an image that attend to each other both ways
    both_ways = False  # if so, every text is computed whole, and nothing of it is remembered
    table_name, layers_name = "embed_tokens", "layers"
    readout: Readout | None = None  # of a model that embeds or classifies

    def __init__(
        self,
        shape: TextShape,
        body: Weights,
        head: Weights,
        load_layer: Callable[[int, Weights], Layer],
        extra_embeddings: int = 0,
    ) -> None:
        self.shape = shape
        self.backend = body.backend
        self.embedding_rows = shape.vocabulary + extra_embeddings
        # The two largest tensors come first, while there is room for a mapped file beside its copy.
        # A tied model may store either one. If it stores both, they may have been trained apart.
        table = body[self.table_name]
        self.tables = Tables(f"{table.prefix}weight", f"{head.prefix}weight", None)
        if shape.tied and not extra_embeddings and ("weight" in table) != ("weight" in head):
            table = table if "weight" in table else head
            self.tables = self.tables._replace(shared=f"{table.prefix}weight")
        self._embeddings = table.table("weight", self.embedding_rows, shape.width)
        if self.tables.shared:
            self.head, places = self._embeddings, body.placements.places
            places |= dict.fromkeys(self.tables[:2], places[self.tables.shared])
        elif head.predicts_tokens:
            self.head = head.at_depth(1.0).linear({"": shape.vocabulary}, shape.width)
        self._norm = self.load_norm(body.at_depth(1.0))
        self._layers: list[Layer] = []
        with progress.bar("Loading", shape.layers, unit="layer", leave=False) as bar:
            for index in range(shape.layers):
                weights = body[f"{self.layers_name}.{index}"].at_depth(self._depth(index))
                self._layers.append(load_layer(index, weights))
                bar.update()
        self._kept = [layer.keeps for layer in self._layers[: 1 if self.both_ways else None]]
        self.footprint = Footprint.of(self._kept, self.backend)

    def load_norm(self, body: Weights) -> Callable[[Tensor], Tensor]:
        """The one after the last layer."""
        return RmsNorm(body["norm"], self.shape)

    def load_classifier(self, config: Config, weights: Weights, labels: int) -> Readout:
        """Of a checkpoint for sequence classification."""
        logits = dense(weights["score"], labels, self.shape.width, bias=False)
        return Readout(["lasttoken"], [logits], config.values.get("pad_token_id"))

    def new_caches(self, blocks: int, window_blocks: int = 0, states: int = 1) -> list[Cache]:
        """Sliding layers have `blocks` too, unless `window_blocks` are given."""

        def new_cache(kept: Keys | Recurrence | None, depth: float) -> Cache:
            if isinstance(kept, Keys):
                count = window_blocks if kept.window and window_blocks else blocks
                return self.backend.new_cache(count, kept.kv_heads, kept.head_dim, depth)
            return kept and self.backend.new_states(states, kept, depth)

        caches = [new_cache(kept, self._depth(index)) for index, kept in enumerate(self._kept)]
        return caches * len(self._layers) if self.both_ways else caches  # each overwrites the last

    def forward(self, step: Step, caches: Sequence[Cache]) -> Tensor:
        """Store the batch's keys and values, and return the final states of its output rows."""
        x = self.embed(step)
        for index, (layer, cache) in enumerate(zip(self._layers, caches, strict=True)):
            x = layer(self.before_layer(index, x, step), step, cache, layer is self._layers[-1])
        return self._norm(x)

    def logits(self, states: Tensor, adapters: Slots) -> Tensor:
        return self.head(states, adapters)

    def before_layer(self, index: int, x: Tensor, step: Step) -> Tensor:
        """Where a family can add to the states of every row."""
        return x

    def embed(self, step: Step) -> Tensor:
        """Token embeddings, with image features in place of their placeholders."""
        ops = self.backend
        x = self.embed_tokens(step)
        for use, encoding in enumerate(step.encodings):
            features = ops.take_rows(encoding, step.image_indices(use, "parts"))
            x = ops.put_rows(x, step.image_indices(use, "rows"), features)
        return x

    def embed_tokens(self, step: Step) -> Tensor:
        tokens = step.indices("tokens", lambda batch: batch.token_ids)
        return self._embeddings.embed(tokens, step.adapters())

    def _depth(self, layer: int) -> float:
        return (layer + 0.5) / self.shape.layers
