"""Encoders with learned positions, in which a norm follows each half of a layer."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from samebits.checkpoint.config import Config
from samebits.device.numerics import LOG2_E
from samebits.device.protocol import NO_SLOT, Cache, Tensor
from samebits.layers.attention import AttentionNames, SelfAttention
from samebits.layers.batch import Batch
from samebits.layers.blocks import LayerNorm
from samebits.layers.decoder import TextShape
from samebits.layers.encoder import Encoder, gelu_of
from samebits.layers.readout import Readout, dense
from samebits.layers.step import WHOLE_TEXT, Step
from samebits.layers.weights import Weights
from samebits.util.arrays import IntArray

# The least distance in each of MPNet's buckets: 8 * 16 ** (i / 8), rounded up, from 8 on.
BUCKET_STARTS = (*range(8), 8, 12, 16, 23, 32, 46, 64, 91)


class _Names(NamedTuple):
    attention: AttentionNames = AttentionNames(
        ("self.query", "self.key", "self.value"), "output.dense"
    )
    norms: tuple[str, str] = ("attention.output.LayerNorm", "output.LayerNorm")
    mlp: tuple[str, str] = ("intermediate.dense", "output.dense")


class Bert(Encoder):
    body_name, table_name, layers_name = "bert", "embeddings.word_embeddings", "encoder.layer"
    names = _Names()
    has_types = True
    classifier = ("pooler.dense", "tanh", "classifier")

    def __init__(self, config: Config, weights: Weights) -> None:
        config.choice("position_embedding_type", ["absolute"])
        config.choice("is_decoder", [False])
        gelu_of(config, "hidden_act")
        eps, places = config.number("layer_norm_eps", 1e-12), config.size("max_position_embeddings")
        shape = TextShape.read(config.with_values(hidden_act=None), eps=eps, theta=1.0)
        self._padding = config.integer("pad_token_id", 1)
        body = weights.first_of(self.body_name, "")
        bias = self.load_score_bias(config, body, shape)
        super().__init__(shape, body, lambda _, own: _Layer(config, shape, own, self.names, bias))

        def table(name: str, rows: int) -> Tensor:
            return body.backend.tensor(body["embeddings"][name].floats("weight", rows, shape.width))

        self._places = table("position_embeddings", places)
        kinds = config.few("type_vocab_size", 2)
        self._types = table("token_type_embeddings", kinds) if self.has_types else None
        self._first_norm = LayerNorm(body["embeddings.LayerNorm"], shape.width, eps)

    def load_score_bias(self, config: Config, body: Weights, shape: TextShape) -> Tensor | None:
        return None

    def load_norm(self, body: Weights) -> Callable[[Tensor], Tensor]:
        return lambda x: x

    def load_classifier(self, config: Config, weights: Weights, labels: int) -> Readout:
        (first, activation, second), width = self.classifier, self.shape.width
        hidden = dense(
            weights.first_of(f"{self.body_name}.{first}", first), width, width, activation
        )
        return Readout(["cls"], [hidden, dense(weights[second], labels, width)])

    def embed(self, step: Step) -> Tensor:
        ops, x = self.backend, self.embed_tokens(step)
        if self._types is not None:
            types = step.indices("types", partial(_types, len(self._types)))
            x = ops.add(x, ops.take_rows(self._types, types))
        places = step.indices("places", partial(self.places, self._padding))
        return self._first_norm(ops.add(x, ops.take_rows(self._places, places)))

    @staticmethod
    def places(padding: int, batch: Batch) -> IntArray:
        """Each row's, in the table of positions."""
        return batch.positions


class DistilBert(Bert):
    body_name, layers_name, has_types = "distilbert", "transformer.layer", False
    names = _Names(
        AttentionNames(("q_lin", "k_lin", "v_lin"), "out_lin"),
        ("sa_layer_norm", "output_layer_norm"),
        ("ffn.lin1", "ffn.lin2"),
    )
    classifier = ("pre_classifier", "relu", "classifier")

    def __init__(self, config: Config, weights: Weights) -> None:
        gelu_of(config, "activation")
        as_bert = config.with_values(
            hidden_size=config.size("dim"),
            intermediate_size=config.size("hidden_dim"),
            num_attention_heads=config.few("n_heads"),
            num_hidden_layers=config.few("n_layers"),
            hidden_act=config.text("activation", "gelu"),
            layer_norm_eps=None,
        )
        super().__init__(as_bert, weights)


class Roberta(Bert):
    body_name = "roberta"
    classifier = ("classifier.dense", "tanh", "classifier.out_proj")

    @staticmethod
    def places(padding: int, batch: Batch) -> IntArray:
        """They start after the padding token's id, and that token does not advance them."""
        counts = batch.token_ids != padding
        so_far, starts = np.cumsum(counts), batch.query_starts
        earlier = np.repeat((so_far - counts)[starts[:-1]], np.diff(starts))
        places: IntArray = (so_far - earlier) * counts + padding
        return places


class MpNet(Roberta):
    body_name, has_types = "mpnet", False
    names = _Names(
        AttentionNames(("attn.q", "attn.k", "attn.v"), "attn.o"),
        ("attention.LayerNorm", "output.LayerNorm"),
    )

    def __init__(self, config: Config, weights: Weights) -> None:
        config.choice("pad_token_id", [1])
        config.choice("relative_attention_num_buckets", [2 * len(BUCKET_STARTS)])
        super().__init__(config, weights)

    def load_score_bias(self, config: Config, body: Weights, shape: TextShape) -> Tensor:
        each_way, radius = len(BUCKET_STARTS), BUCKET_STARTS[-1]
        stored = body["encoder.relative_attention_bias"].floats("weight", 2 * each_way, shape.heads)
        ahead = np.arange(-radius, radius + 1)
        buckets = np.searchsorted(BUCKET_STARTS, abs(ahead), "right") - 1 + each_way * (ahead > 0)
        return body.backend.tensor(np.ascontiguousarray(stored[buckets].T) * np.float32(LOG2_E))


def _types(count: int, batch: Batch) -> IntArray:
    is_one_type = count == 1 or batch.second_texts is None
    return np.zeros_like(batch.positions) if is_one_type else np.asarray(batch.second_texts)


class _Layer:
    def __init__(
        self, config: Config, shape: TextShape, weights: Weights, names: _Names, bias: Tensor | None
    ) -> None:
        width, inner = shape.width, config.size("intermediate_size")
        self._attention = SelfAttention(
            weights["attention"],
            shape,
            WHOLE_TEXT,
            bias=True,
            rotates=False,
            names=names.attention,
            score_bias=bias,
        )
        self.keeps, self._gelu = self._attention.keeps, gelu_of(config, "hidden_act")
        self._norms = [LayerNorm(weights[name], width, shape.eps) for name in names.norms]
        self._up = weights.linear({names.mlp[0]: inner}, width, bias=True)
        self._down = weights.linear({names.mlp[1]: width}, inner, bias=True)

    def __call__(self, x: Tensor, step: Step, cache: Cache, last: bool) -> Tensor:
        x = self._norms[0](self._attention(x, x, step, cache, last))
        inner = self._up(x, NO_SLOT, activation=self._gelu)
        return self._norms[1](self._down(inner, NO_SLOT, residual=x))
