"""Every chosen expert's product in one launch.

A row's arithmetic is that of `matmul`, whichever rows share its tile. Where a layer's experts
differ in format, each kind of expert has launches of its own.
"""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
import triton
import triton.language as tl

from samebits.device.cuda import rows
from samebits.device.cuda.device_io import blocks, empty, launch, power_of_two, upload
from samebits.device.cuda.matmul import Arithmetic, finish_tile, multiply_tile
from samebits.device.cuda.routing import Routes
from samebits.device.cuda.weights import Joined, Matrix


class _Stack:
    """One matrix of each expert of a kind, by the expert's number. They lie apart, so a kernel
    finds them by their addresses, which are 0 for the layer's other experts."""

    def __init__(self, matrices: Mapping[int, Matrix], experts: int) -> None:
        self.matrices = matrices  # which keeps the addresses good
        self.first = first = next(iter(matrices.values()))
        table = np.zeros((experts, 2), np.int64)
        for expert, each in matrices.items():
            table[expert] = each.weight.data_ptr(), 0 if each.bias is None else each.bias.data_ptr()
        self.addresses = upload(table, first.device)
        self.input_orders = None
        if first.input_order is not None:
            orders = [matrices.get(expert, first).input_order for expert in range(experts)]
            self.input_orders = torch.stack([order for order in orders if order is not None])


def _stacks(matrices: Mapping[int, Matrix], experts: int) -> list[_Stack]:
    kinds: dict[object, dict[int, Matrix]] = {}
    for expert, each in matrices.items():
        kind = each.stored, each.bias is None, each.input_order is None
        kinds.setdefault(kind, {})[expert] = each
    return [_Stack(kind, experts) for kind in kinds.values()]


class Experts:
    def __init__(self, matrices: Sequence[Matrix | Joined], arithmetic: Arithmetic) -> None:
        first, numbered = matrices[0], list(enumerate(matrices))
        self._arithmetic, self.device = arithmetic, first.device
        self._gated, self._outputs = first.gated, first.parts[0].outputs
        if any(each.device != self.device for each in matrices):
            raise ValueError("the experts of a layer must share their depth")
        self._whole = _stacks({i: m for i, m in numbered if isinstance(m, Matrix)}, len(matrices))
        joined = {i: m for i, m in numbered if isinstance(m, Joined)}
        assert self._gated or not joined, "only gate and up may differ in format"
        self._halves = [
            _stacks({i: each.parts[half] for i, each in joined.items()}, len(matrices))
            for half in range(2 if joined else 0)
        ]

    def multiply(
        self, x: torch.Tensor, routes: Routes, activation: str | None, weighted: bool
    ) -> torch.Tensor:
        function = (activation or "silu") if self._gated else None
        arithmetic, shape = self._arithmetic, (len(routes.chosen), self._outputs)
        dtype = arithmetic.dtype if self._gated else torch.float32
        if weighted:
            x = rows.spread(x, arithmetic.dtype, _repeat(x, routes), routes.weights)
        if self._halves:  # whose results for the other experts are overwritten below
            gates, ups = (
                self._fill(empty(shape, torch.float32, self.device), x, stacks, routes, None)
                for stacks in self._halves
            )
            out = rows.conclude(gates, function, ups, dtype, arithmetic.portable)
        else:
            out = empty(shape, dtype, self.device)
        return self._fill(out, x, self._whole, routes, function)

    def _fill(
        self,
        out: torch.Tensor,
        x: torch.Tensor,
        stacks: Sequence[_Stack],
        routes: Routes,
        function: str | None,
    ) -> torch.Tensor:
        count, experts = len(out), len(routes.sizes)
        for stack in stacks:
            first, columns, own = stack.first, len(stack.first.weight), x
            if (orders := stack.input_orders) is not None:
                own = rows.spread(x, x.dtype, _repeat(x, routes), None, orders, routes.chosen)
            tile, operands, constants = self._arithmetic.prepare(
                own, first, count // experts, columns * min(experts, count)
            )
            most_tiles = min(count, count // tile.rows + experts)  # a group's last may be partial
            launch(
                _grouped_linear, (most_tiles, blocks(columns, tile.columns)),
                out, *operands, first.weight, first.levels, first.bias, stack.addresses,
                routes.members, routes.sizes, count, _repeat(own, routes), first.outputs,
                x.shape[1], experts,
                PADDED=power_of_two(experts), GATED=first.gated, FUNCTION=function, **constants,
            )  # fmt: skip
        return out


def _repeat(x: torch.Tensor, routes: Routes) -> int:
    """How many choices read each row of `x`."""
    return 1 if len(x) == len(routes.chosen) else routes.top_k


@triton.jit(do_not_specialize=["count", "repeat", "experts"])
def _grouped_linear(
    out, x, scales, sums, first_weight, levels, bias, addresses, members, sizes,
    count, repeat, outputs, inputs, experts, PADDED: tl.constexpr,
    SCHEME: tl.constexpr, INTEGER: tl.constexpr, PORTABLE: tl.constexpr, GATED: tl.constexpr,
    FUNCTION: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, K: tl.constexpr,
    STAGES: tl.constexpr,
):  # fmt: skip
    """Grid axis 0 counts tiles of rows through the groups in turn. The first expert's weight and
    bias are passed for their types."""
    each = tl.arange(0, PADDED)
    tiles = tl.cdiv(tl.load(sizes + each, each < experts, 0), ROWS)
    is_passed = tl.cumsum(tiles, 0) <= tl.program_id(0)
    expert = tl.sum(is_passed.to(tl.int64), 0)
    address = tl.load(addresses + 2 * expert, expert < experts, 0)
    if address == 0:
        return

    tile = tl.program_id(0) - tl.sum(tl.where(is_passed, tiles, 0), 0)
    place = tile * ROWS + tl.arange(0, ROWS)
    is_row = place < tl.load(sizes + expert)
    choice = tl.load(members + expert * count + place, is_row, 0)
    weight = tl.multiple_of(address.to(first_weight.dtype), 16)
    total = multiply_tile(
        x, scales, sums, weight, levels, (choice // repeat).to(tl.int64), is_row,
        outputs * (1 + GATED), inputs, SCHEME, INTEGER, PORTABLE, COLUMNS, K, STAGES,
    )  # fmt: skip
    if bias is not None:
        bias = tl.load(addresses + 2 * expert + 1).to(bias.dtype)
    finish_tile(
        out, total, bias, None, 1.0, choice.to(tl.int64), is_row, outputs, outputs,
        GATED, FUNCTION, PORTABLE,
    )  # fmt: skip
