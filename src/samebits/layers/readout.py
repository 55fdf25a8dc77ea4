"""From a text's final states to one vector: an embedding, or the logits of labels.

Matrices are multiplied on the device. The rest is done on the host, in float64 and a fixed order.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from samebits.checkpoint.pipeline import DenseStage
from samebits.device.protocol import NO_SLOT, Backend, Tensor
from samebits.layers.linear import Linear, Slots
from samebits.layers.weights import Weights
from samebits.util import portable_math
from samebits.util.arrays import FloatArray

Stage = Callable[[FloatArray], FloatArray]
"""Of [texts, width]."""

_ON_THE_HOST: dict[str | None, Stage] = {
    "tanh": portable_math.tanh_of_each,
    "relu": lambda x: np.where(x < 0, np.float32(0), x),
}


@dataclass(frozen=True)
class Readout:
    modes: Sequence[str]  # of pooling, whose results stand side by side
    stages: Sequence[Stage] = ()
    padding: int | None = None  # a token that does not count at the end of a text

    def positions(self, token_ids: Sequence[int], first: int) -> range:
        """Those from `first` on whose states it needs."""
        end = len(token_ids)
        while end > first + 1 and token_ids[end - 1] == self.padding:
            end -= 1
        if self.modes == ["cls"]:
            return range(first, first + 1)
        return range(end - 1 if self.modes == ["lasttoken"] else first, end)

    def __call__(self, texts: Sequence[tuple[FloatArray, range]]) -> FloatArray:
        """Each text is the states of its `positions`."""
        pooled = [np.concatenate([_pool(mode, *text) for mode in self.modes]) for text in texts]
        x = np.array(pooled, np.float32)
        for stage in self.stages:
            x = stage(x)
        return x


def _pool(mode: str, states: FloatArray, positions: range) -> FloatArray:
    if mode in ("cls", "lasttoken", "max"):
        chosen: FloatArray = states.max(0) if mode == "max" else states[0 if mode == "cls" else -1]
        return chosen + np.float32(0)  # which of two zeros is the larger depends on the processor
    wide, divisor = states.astype(np.float64), float(len(states))
    if mode == "weightedmean":
        weights = np.arange(positions.start, positions.stop) + 1
        wide, divisor = wide * weights[:, None], int(weights.sum())
    elif mode == "mean_sqrt_len_tokens":
        divisor = math.sqrt(divisor)
    mean: FloatArray = wide.sum(0) / divisor  # along this axis, NumPy adds one row after another
    return mean


def on_device(matrix: Linear, activation: str | None = None) -> Stage:
    ops, finish = matrix.backend, _ON_THE_HOST.get(activation)

    def stage(x: FloatArray) -> FloatArray:
        y = ops.to_host(matrix(ops.tensor(x), NO_SLOT, activation=None if finish else activation))
        return finish(y) if finish else y

    return stage


def dense(
    weights: Weights, outputs: int, inputs: int, activation: str | None = None, bias: bool = True
) -> Stage:
    matrix = weights.as_stored().at_depth(1.0).linear({"": outputs}, inputs, bias=bias)
    return on_device(matrix, activation)


def saved_dense(stage: DenseStage, weights: Weights) -> Stage:
    sizes = stage.outputs, stage.inputs
    main = dense(weights["linear"], *sizes, stage.activation, stage.has_bias)
    if not stage.has_residual:
        return main
    if stage.outputs == stage.inputs:
        return lambda x: main(x) + x
    beside = dense(weights["residual"], *sizes, bias=False)
    return lambda x: main(x) + beside(x)


def logit_gap(
    ops: Backend, head: Callable[[Tensor, Slots], Tensor], yes: int, no: int | None
) -> Stage:
    def stage(x: FloatArray) -> FloatArray:
        logits = ops.to_host(head(ops.tensor(x), NO_SLOT))
        return logits[:, [yes]] if no is None else logits[:, [yes]] - logits[:, [no]]

    return stage
