"""The parts of a decoder layer."""

import itertools
from typing import Protocol

import numpy as np

from samebits.checkpoint.config import Config
from samebits.device.protocol import Activation, Backend, Cache, Recurrence, Tensor
from samebits.layers.decoder import RmsNorm, TextShape
from samebits.layers.footprint import Keys
from samebits.layers.linear import Slots
from samebits.layers.step import Step
from samebits.layers.weights import Weights


def split_columns(ops: Backend, x: Tensor, *widths: int) -> list[Tensor]:
    edges = itertools.accumulate(widths, initial=0)
    return [ops.columns(x, start, stop) for start, stop in itertools.pairwise(edges)]


class LayerNorm:
    def __init__(self, weights: Weights, width: int, eps: float, bias: bool = True) -> None:
        factors, offsets = ("weight", "bias") if "weight" in weights else ("gamma", "beta")
        self._backend, self._eps = weights.backend, eps
        self._weight = weights.vector(factors, width)
        added = weights.floats(offsets, width) if bias else np.zeros(width, np.float32)
        self._bias = weights.backend.tensor(added[None], weights.depth)

    def __call__(self, x: Tensor) -> Tensor:
        return self._backend.layer_norm(x, self._weight, self._bias, self._eps)


class FeedForward(Protocol):
    def __call__(self, x: Tensor, residual: Tensor, adapters: Slots) -> Tensor: ...


class GatedMlp:
    def __init__(
        self,
        weights: Weights,
        width: int,
        inner: int,
        *,
        bias: bool = False,
        activation: Activation | None = None,
    ) -> None:
        """The gate's `activation` is silu, unless another is named."""
        gate_and_up = {"gate_proj": inner, "up_proj": inner}
        self._gate_up = weights.linear(gate_and_up, width, bias=bias, gated=True)
        self._down = weights.linear({"down_proj": width}, inner, bias=bias)
        self._activation = activation

    def __call__(self, x: Tensor, residual: Tensor, adapters: Slots, scale: float = 1.0) -> Tensor:
        inner = self._gate_up(x, adapters, activation=self._activation)
        return self._down(inner, adapters, residual=residual, scale=scale)


class Mixer(Protocol):
    """The half of a layer in which tokens meet."""

    @property
    def keeps(self) -> Keys | Recurrence: ...

    def __call__(self, x: Tensor, residual: Tensor, step: Step, cache: Cache, last: bool) -> Tensor:
        """If `last`, only the batch's output rows."""


class DecoderLayer:
    def __init__(self, weights: Weights, shape: TextShape, mixer: Mixer, mlp: FeedForward) -> None:
        self.keeps = mixer.keeps
        self._mixer_norm = RmsNorm(weights["input_layernorm"], shape)
        self._mixer = mixer
        self._mlp_norm = RmsNorm(weights["post_attention_layernorm"], shape)
        self._mlp = mlp

    def __call__(self, x: Tensor, step: Step, cache: Cache, last: bool) -> Tensor:
        x = self._mixer(self._mixer_norm(x), x, step, cache, last)
        return self._mlp(self._mlp_norm(x), x, step.adapters(last))


def dense_layer(
    config: Config, shape: TextShape, weights: Weights, mixer: Mixer, bias: bool = False
) -> DecoderLayer:
    """With a gated MLP, which may have a `bias`."""
    mlp = GatedMlp(weights["mlp"], shape.width, config.size("intermediate_size"), bias=bias)
    return DecoderLayer(weights, shape, mixer, mlp)
