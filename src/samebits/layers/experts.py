"""Many gated MLPs, of which a router chooses a few for each token."""

from dataclasses import dataclass

import numpy as np

from samebits.checkpoint.config import Config
from samebits.device.protocol import Activation, Matrix, Routes, Tensor, Weighting
from samebits.device.quantised.weight import StoredWeight
from samebits.errors import CheckpointError
from samebits.layers.linear import Slots
from samebits.layers.weights import Weights


@dataclass(frozen=True)
class ExpertShape:
    count: int
    width: int
    inner: int
    activation: Activation | None = None  # of the gate, if it is not silu
    has_bias: bool = False
    alternates: bool = False  # where gate and up are one tensor: by rows, and not by halves


class GatedExperts:
    def __init__(self, weights: Weights, shape: ExpertShape) -> None:
        self._backend, self._activation = weights.backend, shape.activation
        load = _from_linear_layers if "0.gate_proj.weight" in weights else _from_stacks
        pairs = [load(weights, shape, index) for index in range(shape.count)]
        self._gate_up, self._down = map(weights.backend.load_experts, zip(*pairs, strict=True))

    def __call__(self, x: Tensor, routes: Routes, *, weighted: bool = False) -> Tensor:
        """A row for each choice. If `weighted`, the choice's weight scales its input."""
        multiply = self._backend.grouped_linear
        inner = multiply(x, self._gate_up, routes, activation=self._activation, weighted=weighted)
        return multiply(inner, self._down, routes)


class RoutedExperts:
    """Each chosen expert's output is weighted by its softmax probability: among all experts, or,
    with `renormalise`, among the chosen."""

    def __init__(
        self,
        weights: Weights,
        shape: ExpertShape,
        top_k: int,
        renormalise: bool,
        router: str = "gate",
    ) -> None:
        self._backend, self._top_k = weights.backend, top_k
        self._weighting: Weighting = "renormalised" if renormalise else "softmax"
        outputs = {router: shape.count}
        self._router = weights.as_stored().linear(outputs, shape.width, bias=shape.has_bias)
        self._experts = GatedExperts(weights["experts"], shape)

    def __call__(self, x: Tensor, residual: Tensor, adapters: Slots) -> Tensor:
        routes = self._backend.route(self._router(x, adapters), self._top_k, self._weighting)
        return self._backend.add_routed(residual, self._experts(x, routes), routes, weighted=True)


def experts_per_token(
    config: Config, count: int, default: int | None, key: str = "num_experts_per_tok"
) -> int:
    if (chosen := config.size(key, default)) > count:
        raise config.fault(key, f"there are only {count} experts")
    return chosen


def _from_linear_layers(weights: Weights, shape: ExpertShape, index: int) -> tuple[Matrix, Matrix]:
    own, bias = weights[str(index)], shape.has_bias
    both = {"gate_proj": shape.inner, "up_proj": shape.inner}
    gate_up = own.linear(both, shape.width, bias=bias, gated=True)
    return gate_up.matrix, own.linear({"down_proj": shape.width}, shape.inner, bias=bias).matrix


def _from_stacks(weights: Weights, shape: ExpertShape, index: int) -> tuple[Matrix, Matrix]:
    gate, up = slice(shape.inner), slice(shape.inner, None)
    if shape.alternates:
        gate, up = slice(0, None, 2), slice(1, None, 2)

    def matrix(name: str, outputs: int, *parts: slice) -> Matrix:
        def read() -> list[StoredWeight]:
            whole = _stacked(weights, shape, name, index)
            return [whole[rows] for rows in parts]

        bias = None
        if shape.has_bias:
            biases = weights.read(f"{name}_bias", shape.count, outputs)[index]
            bias = np.concatenate([biases[rows] for rows in parts]).astype(np.float32)
        return weights.matrix(read, bias, gated=len(parts) == 2).matrix

    gate_up = matrix("gate_up_proj", 2 * shape.inner, gate, up)
    return gate_up, matrix("down_proj", shape.width, slice(None))


def _stacked(weights: Weights, shape: ExpertShape, name: str, index: int) -> StoredWeight:
    """One expert's [outputs, inputs], mapped anew for each so that read pages are freed.

    Some checkpoints store both stacks input-major. Their shapes tell, since only one can be square.
    """
    sizes = {
        "gate_up_proj": (2 * shape.inner, shape.width),
        "down_proj": (shape.width, shape.inner),
    }
    if (own := f"{index}.{name}.weight") in weights:  # as quantised stacks are presented
        return weights.weight(own, *sizes[name])
    try:
        stacks = {n: weights.read(n, shape.count, *size) for n, size in sizes.items()}
    except CheckpointError:
        stacks = {
            n: weights.read(n, shape.count, *s[::-1]).swapaxes(1, 2) for n, s in sizes.items()
        }
    matrix: StoredWeight = stacks[name][index]
    return matrix
