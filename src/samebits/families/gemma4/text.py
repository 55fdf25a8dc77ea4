"""Gemma 4's stack, whose last layers may borrow earlier ones' keys and values."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from samebits.checkpoint.config import Config
from samebits.device.protocol import Cache, Indices, Tensor
from samebits.families.gemma3.text import embedding_scale
from samebits.families.gemma4.layer import Layer
from samebits.families.gemma4.settings import DEFAULTS, SLIDING, plan_layers
from samebits.layers.decoder import Decoder, RmsNorm, TextShape, text_section
from samebits.layers.linear import Slots
from samebits.layers.step import Step
from samebits.layers.weights import Weights


class Gemma4Text(Decoder):
    def __init__(
        self, config: Config, weights: Weights, defaults: Mapping[str, Any] = DEFAULTS
    ) -> None:
        config = text_section(config, tied=True) if "text_config" in config else config
        config = config.with_defaults(defaults).with_values(hidden_act=None)  # Gemma never reads it
        config.choice("hidden_activation", ["gelu_pytorch_tanh"])
        config.choice("use_bidirectional_attention", ["vision"])
        self._cap = config.number("final_logit_softcapping", 0.0)
        shape = TextShape.read(config, eps=1e-6, theta=10_000.0, layer_type=SLIDING)
        plans = plan_layers(config, shape)
        width = config.integer("hidden_size_per_layer_input")
        if width and config.size("vocab_size_per_layer_input", 262_144) < shape.vocabulary:
            raise config.fault("vocab_size_per_layer_input", "it must cover the whole vocabulary")

        body = weights.first_of("model.language_model", "language_model.model", "model", "")
        # Its table is the largest tensor of all, so it is packed while nothing else takes memory.
        self._inputs = _LayerInputs(config, shape, body, width) if width else None
        self._own_layers: list[Layer] = []

        def load_layer(index: int, layer: Weights) -> Layer:
            self._own_layers.append(Layer(config, plans[index], layer))
            return self._own_layers[-1]

        head = weights.first_of("lm_head", "language_model.lm_head")
        super().__init__(shape, body, head, load_layer)
        self._scale = embedding_scale(body["embed_tokens"], shape.vocabulary, shape.width)
        self._last_with_keys = sum(plan.lender is None for plan in plans) - 1

    def embed_tokens(self, step: Step) -> Tensor:
        return self.backend.scale(super().embed_tokens(step), self._scale)

    def per_layer_tokens(self, step: Step) -> Indices:
        """Each row's entry in the table of per-layer inputs."""
        return step.indices("tokens", lambda batch: batch.token_ids)

    def forward(self, step: Step, caches: Sequence[Cache]) -> Tensor:
        """Once all keys are stored, only the output rows go on. That spares most of a prompt the
        layers that borrow."""
        x = self.embed(step)
        inputs = self._inputs(x, self.per_layer_tokens(step), step) if self._inputs else None
        for index, layer in enumerate(self._own_layers):
            own, last = None, index >= self._last_with_keys
            if self._inputs:
                inputs = step.kept_rows(inputs, index == self._last_with_keys)
                own = self._inputs.of_layer(inputs, index)
            x = layer(x, step, caches[index if layer.lender is None else layer.lender], last, own)
        return self._norm(x)

    def logits(self, states: Tensor, adapters: Slots) -> Tensor:
        if not self._cap:
            return super().logits(states, adapters)
        shrunk = self.backend.scale(states, 1 / self._cap)
        return self.head(shrunk, adapters, activation="tanh", scale=self._cap)


class _LayerInputs:
    """All layers' own inputs, side by side: a second embedding, and a projection of the first."""

    def __init__(self, config: Config, shape: TextShape, body: Weights, width: int) -> None:
        table, rows = (
            body["embed_tokens_per_layer"],
            config.size("vocab_size_per_layer_input", 262_144),
        )
        self._backend, self._width, whole = body.backend, width, shape.layers * width
        self._table = table.table("weight", rows, whole)
        self._table_scale = embedding_scale(table, rows, whole, width)
        self._projection = body.linear({"per_layer_model_projection": whole}, shape.width)
        self._projection_scale = 1 / math.sqrt(shape.width)
        factors = RmsNorm.factors(body["per_layer_projection_norm"], shape, width)
        self._norm = RmsNorm(body, shape, factors)

    def __call__(self, x: Tensor, tokens: Indices, step: Step) -> Tensor:
        projected = self._norm(self._projection(x, step.adapters(), scale=self._projection_scale))
        both = self._backend.add(projected, self._table.embed(tokens), self._table_scale)
        return self._backend.scale(both, math.sqrt(0.5))

    def of_layer(self, inputs: Tensor, index: int) -> Tensor:
        return self._backend.columns(inputs, index * self._width, (index + 1) * self._width)
