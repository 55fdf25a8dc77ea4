"""What the suites for a device share."""

from dataclasses import dataclass

import numpy as np

from tests.support.kernel_suite import assert_same_bits


def through_experts(ops, x, logits, experts):
    """Llama 4's layer, for pairs of loaded matrices and one expert a row."""
    gate_up, down = map(ops.load_experts, zip(*experts, strict=True))
    routes = ops.route(logits, 1, "sigmoid")
    inner = ops.grouped_linear(x, gate_up, routes, weighted=True)
    return ops.add_routed(x, ops.grouped_linear(inner, down, routes), routes)


@dataclass
class _Pair:
    sides: list

    def __len__(self):
        return len(self.sides[0])


def _side(value, index):
    if isinstance(value, _Pair):
        return value.sides[index]
    if type(value) in (list, tuple):
        return type(value)(_side(each, index) for each in value)
    return value


class InStep:
    """Two back ends as one. Whatever comes back from them must have the same bits."""

    def __init__(self, *backends):
        self._backends = backends

    def __getattr__(self, name):
        def call(*args, **named):
            return _Pair(
                [
                    getattr(ops, name)(*_side(args, i), **{k: _side(named[k], i) for k in named})
                    for i, ops in enumerate(self._backends)
                ]
            )

        return call

    def to_host(self, x):
        """The bits of a NaN are each processor's own."""
        both = [np.where(np.isnan(y), np.nan, y) for y in self.__getattr__("to_host")(x).sides]
        assert_same_bits(*both)
        return both[0]

    def sample(self, *args):
        first, second = self.__getattr__("sample")(*args).sides
        assert [p if p.token >= 0 else p.token for p in first] == [
            p if p.token >= 0 else p.token for p in second
        ]
        return first
