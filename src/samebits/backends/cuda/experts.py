"""Routed experts: group the rows by expert on the device, then multiply all groups in one launch.

A row's arithmetic is that of `matmul`, whichever rows share its tile. Where a layer's experts
differ in format, each kind of expert has launches of its own.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
import triton
import triton.language as tl

from samebits.backends.cuda import rows
from samebits.backends.cuda.device_io import blocks, empty, launch, power_of_two, upload
from samebits.backends.cuda.matmul import Arithmetic, Joined, Matrix, multiply_tile
from samebits.backends.cuda.ordering import BELOW_ALL, key_index, to_key

_ROUTED_ROWS, _ROUTED_COLUMNS = tl.constexpr(16), tl.constexpr(256)
_GROUPED_ROWS = tl.constexpr(1024)

Expert = tuple[Matrix | Joined, Matrix]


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


@dataclass(frozen=True)
class _Groups:
    chosen: torch.Tensor  # [rows]: each row's expert
    members: torch.Tensor  # [experts, rows]: each expert's rows, then nothing of meaning
    sizes: torch.Tensor  # [experts]


def _products(expert: Expert) -> list[Matrix]:
    """Gate and up, as one matrix or two, and then down."""
    gate_up, down = expert
    return [*(gate_up.parts if isinstance(gate_up, Joined) else [gate_up]), down]


def _kind(matrix: Matrix) -> object:
    absent = matrix.bias is None, matrix.input_order is None
    return matrix.weight.shape, matrix.weight.dtype, matrix.scheme, absent


class Experts:
    def __init__(self, experts: Sequence[Expert], arithmetic: Arithmetic) -> None:
        self._arithmetic, self.device = arithmetic, experts[0][1].device
        if any(matrix.device != self.device for expert in experts for matrix in expert):
            raise ValueError("the experts of a layer must share their depth")
        kinds: dict[object, dict[int, list[Matrix]]] = {}
        for number, products in enumerate(map(_products, experts)):
            kinds.setdefault(tuple(map(_kind, products)), {})[number] = products
        self._kinds = [
            [
                _Stack(dict(zip(kind, matrices, strict=True)), len(experts))
                for matrices in zip(*kind.values(), strict=True)
            ]
            for kind in kinds.values()
        ]

    def __call__(
        self, x: torch.Tensor, logits: torch.Tensor, top_k: int, residual: torch.Tensor
    ) -> torch.Tensor:
        residual = rows.dense(residual, torch.float32)
        for rank in range(top_k):  # each row has exactly one expert of each rank
            scaled, groups = self._route(x, logits, rank)
            out = empty(tuple(residual.shape), torch.float32, self.device)
            for *gate_up, down in self._kinds:
                self._multiply(out, self._hidden(scaled, gate_up, groups), down, groups, residual)
            residual = out
        return residual

    def _hidden(self, x: torch.Tensor, stacks: Sequence[_Stack], groups: _Groups) -> torch.Tensor:
        """The rows of other kinds of expert hold nothing of meaning."""
        dtype, is_fused = self._arithmetic.dtype, len(stacks) == 1
        shape = len(x), stacks[0].first.outputs
        outs = [empty(shape, dtype if is_fused else torch.float32, self.device) for _ in stacks]
        for out, stack in zip(outs, stacks, strict=True):
            self._multiply(out, x, stack, groups, None)
        return outs[0] if is_fused else rows.gate(outs[0], outs[1], dtype)

    def _route(
        self, x: torch.Tensor, logits: torch.Tensor, rank: int
    ) -> tuple[torch.Tensor, _Groups]:
        (count, width), experts, device = x.shape, logits.shape[1], self.device
        scaled = empty((count, width), self._arithmetic.dtype, device)
        chosen = empty((count,), torch.int32, device)
        launch(
            _route, (blocks(count, _ROUTED_ROWS.value), blocks(width, _ROUTED_COLUMNS.value)),
            scaled, chosen, x, logits, x.stride(0), logits.stride(0), count, width, rank,
            EXPERTS=experts, PADDED=power_of_two(experts),
        )  # fmt: skip
        members = empty((experts, count), torch.int32, device)
        sizes = empty((experts,), torch.int32, device)
        launch(_group, (experts if count else 0,), members, sizes, chosen, count)
        return scaled, _Groups(chosen, members, sizes)

    def _multiply(
        self,
        out: torch.Tensor,
        x: torch.Tensor,
        stack: _Stack,
        groups: _Groups,
        residual: torch.Tensor | None,
    ) -> None:
        first, experts, (count, inputs) = stack.first, len(groups.sizes), x.shape
        columns = len(first.weight)
        if stack.input_orders is not None:
            x = rows.reorder(x, stack.input_orders, groups.chosen)
        tile = self._arithmetic.tile(first, count // experts, columns * min(experts, count))
        most_tiles = min(count, count // tile.rows + experts)  # a group may end in a partial one
        launch(
            _grouped_linear, (most_tiles, blocks(columns, tile.columns)),
            out, *self._arithmetic.operands(x, first), first.weight, first.places, first.bias,
            stack.addresses, groups.members, groups.sizes, residual, count, first.outputs, inputs,
            EXPERTS=experts, PADDED=power_of_two(experts), SCHEME=first.scheme, GATED=first.gated,
            **tile.settings,
        )  # fmt: skip


@triton.jit(do_not_specialize=["count", "rank"])
def _route(
    scaled, chosen, x, logits, x_stride, logits_stride, count, width, rank,
    EXPERTS: tl.constexpr, PADDED: tl.constexpr,
):  # fmt: skip
    """Find each row's expert of this rank, and scale the row by the sigmoid of its logit."""
    row = tl.program_id(0).to(tl.int64) * _ROUTED_ROWS + tl.arange(0, _ROUTED_ROWS)[:, None]
    is_row = row < count
    expert = tl.arange(0, PADDED)[None, :]
    scores = tl.load(logits + row * logits_stride + expert, is_row & (expert < EXPERTS), 0.0)
    keys = tl.where(expert < EXPERTS, to_key(scores.to(tl.float32), expert), BELOW_ALL)
    for _ in range(rank):
        keys = tl.where(keys == tl.max(keys, 1, keep_dims=True), BELOW_ALL, keys)
    best = key_index(tl.max(keys, 1, keep_dims=True))
    tl.store(chosen + row, best, is_row & (tl.program_id(1) == 0))

    gain = tl.sigmoid(tl.load(logits + row * logits_stride + best, is_row, 0.0).to(tl.float32))
    column = tl.program_id(1) * _ROUTED_COLUMNS + tl.arange(0, _ROUTED_COLUMNS)[None, :]
    inside = is_row & (column < width)
    values = tl.load(x + row * x_stride + column, inside).to(tl.float32)
    tl.store(scaled + row * width + column, values * gain, inside)


@triton.jit(do_not_specialize=["count"])
def _group(members, sizes, chosen, count):
    expert = tl.program_id(0)
    size = 0
    for start in range(0, count, _GROUPED_ROWS):
        row = start + tl.arange(0, _GROUPED_ROWS)
        is_member = tl.load(chosen + row, row < count, -1) == expert
        place = size + tl.cumsum(is_member.to(tl.int32), 0) - 1
        tl.store(members + expert.to(tl.int64) * count + place, row, is_member)
        size += tl.sum(is_member.to(tl.int32), 0)
    tl.store(sizes + expert, size)


@triton.jit(do_not_specialize=["count"])
def _grouped_linear(
    out, x, scales, sums, first_weight, places, first_bias, addresses, members, sizes, residual,
    count, outputs, inputs,
    EXPERTS: tl.constexpr, PADDED: tl.constexpr, SCHEME: tl.constexpr, GATED: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, K: tl.constexpr,
):  # fmt: skip
    """Grid axis 0 counts tiles of rows through the groups in turn. The first expert's weight and
    bias are passed for their types."""
    each = tl.arange(0, PADDED)
    tiles = tl.cdiv(tl.load(sizes + each, each < EXPERTS, 0), ROWS)
    is_passed = tl.cumsum(tiles, 0) <= tl.program_id(0)
    expert = tl.sum(is_passed.to(tl.int64), 0)
    address = tl.load(addresses + 2 * expert, expert < EXPERTS, 0)
    if address != 0:
        tile = tl.program_id(0) - tl.sum(tl.where(is_passed, tiles, 0), 0)
        place = tile * ROWS + tl.arange(0, ROWS)
        is_row = place < tl.load(sizes + expert)
        row = tl.load(members + expert * count + place, is_row, 0).to(tl.int64)
        weight = tl.multiple_of(address.to(first_weight.dtype), 16)
        if first_bias is None:
            multiply_tile(
                out, x, scales, sums, weight, places, None, residual, 1.0, row, is_row,
                outputs, inputs, SCHEME, GATED, None, ROWS, COLUMNS, K,
            )  # fmt: skip
        else:
            bias = tl.load(addresses + 2 * expert + 1).to(first_bias.dtype)
            multiply_tile(
                out, x, scales, sums, weight, places, bias, residual, 1.0, row, is_row,
                outputs, inputs, SCHEME, GATED, None, ROWS, COLUMNS, K,
            )  # fmt: skip
