"""Routed experts: group the rows by expert on the device, then multiply all groups in one launch.

A row's arithmetic is that of `matmul`, whichever rows share its tile.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import triton
import triton.language as tl

from samebits.backends.cuda import rows
from samebits.backends.cuda.device_io import blocks, empty, launch, power_of_two, upload
from samebits.backends.cuda.matmul import Matrix, multiply_tile
from samebits.backends.cuda.ordering import BELOW_ALL, key_index, to_key
from samebits.backends.cuda.tiles import Tiles, choose_tile

_ROUTED_ROWS, _ROUTED_COLUMNS = tl.constexpr(16), tl.constexpr(256)
_GROUPED_ROWS = tl.constexpr(1024)


class _Stack:
    """One matrix of each expert. They lie apart, so a kernel finds them by their addresses."""

    def __init__(self, matrices: Sequence[Matrix]) -> None:
        kinds = {
            (m.weight.shape, m.weight.dtype, m.weight.device, m.bias is None) for m in matrices
        }
        if len(kinds) > 1:
            raise ValueError("the experts of a layer must share their shape, type, depth and bias")
        self.matrices = matrices  # which keeps the addresses good
        table = [
            [m.weight.data_ptr(), 0 if m.bias is None else m.bias.data_ptr()] for m in matrices
        ]
        self.addresses = upload(np.array(table, np.int64), matrices[0].weight.device)


@dataclass(frozen=True)
class _Groups:
    members: torch.Tensor  # [experts, rows]: each expert's rows, then nothing of meaning
    sizes: torch.Tensor  # [experts]


class Experts:
    def __init__(
        self, experts: Sequence[tuple[Matrix, Matrix]], dtype: torch.dtype, tiles: Tiles
    ) -> None:
        self._gate_up = _Stack([gate_up for gate_up, _ in experts])
        self._down = _Stack([down for _, down in experts])
        self._dtype, self._tiles = dtype, tiles
        self.device = self._down.addresses.device

    def __call__(
        self, x: torch.Tensor, logits: torch.Tensor, top_k: int, residual: torch.Tensor
    ) -> torch.Tensor:
        residual = rows.dense(residual, torch.float32)
        for rank in range(top_k):  # each row has exactly one expert of each rank
            scaled, groups = self._route(x, logits, rank)
            hidden = self._multiply(scaled, self._gate_up, groups, None)
            residual = self._multiply(hidden, self._down, groups, residual)
        return residual

    def _route(
        self, x: torch.Tensor, logits: torch.Tensor, rank: int
    ) -> tuple[torch.Tensor, _Groups]:
        (count, width), experts, device = x.shape, logits.shape[1], self.device
        scaled = empty((count, width), self._dtype, device)
        chosen = empty((count,), torch.int32, device)
        launch(
            _route, (blocks(count, _ROUTED_ROWS.value), blocks(width, _ROUTED_COLUMNS.value)),
            scaled, chosen, x, logits, x.stride(0), logits.stride(0), count, width, rank,
            EXPERTS=experts, PADDED=power_of_two(experts),
        )  # fmt: skip
        members = empty((experts, count), torch.int32, device)
        sizes = empty((experts,), torch.int32, device)
        launch(_group, (experts if count else 0,), members, sizes, chosen, count)
        return scaled, _Groups(members, sizes)

    def _multiply(
        self, x: torch.Tensor, stack: _Stack, groups: _Groups, residual: torch.Tensor | None
    ) -> torch.Tensor:
        first, experts, count = stack.matrices[0], len(stack.matrices), x.shape[0]
        columns, inputs = first.weight.shape
        dtype = self._dtype if residual is None else torch.float32
        out = empty((count, first.outputs), dtype, self.device)
        tile = choose_tile(self._tiles, count // experts, columns * min(experts, count))
        most_tiles = min(count, count // tile.rows + experts)  # a group may end in a partial one
        launch(
            _grouped_linear, (most_tiles, blocks(columns, tile.columns)),
            out, x, first.weight, first.bias, stack.addresses, groups.members, groups.sizes,
            residual, count, first.outputs, inputs,
            EXPERTS=experts, PADDED=power_of_two(experts), GATED=first.gated, **tile.settings,
        )  # fmt: skip
        return out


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
    out, x, first_weight, first_bias, addresses, members, sizes, residual, count, outputs, inputs,
    EXPERTS: tl.constexpr, PADDED: tl.constexpr, GATED: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, K: tl.constexpr,
):  # fmt: skip
    """Grid axis 0 counts tiles of rows through the groups in turn. The first expert's weight and
    bias are passed for their types."""
    each = tl.arange(0, PADDED)
    tiles = tl.cdiv(tl.load(sizes + each, each < EXPERTS, 0), ROWS)
    is_passed = tl.cumsum(tiles, 0) <= tl.program_id(0)
    expert = tl.sum(is_passed.to(tl.int64), 0)
    if expert < EXPERTS:
        tile = tl.program_id(0) - tl.sum(tl.where(is_passed, tiles, 0), 0)
        place = tile * ROWS + tl.arange(0, ROWS)
        is_row = place < tl.load(sizes + expert)
        row = tl.load(members + expert * count + place, is_row, 0).to(tl.int64)
        weight = tl.multiple_of(tl.load(addresses + 2 * expert).to(first_weight.dtype), 16)
        if first_bias is None:
            multiply_tile(
                out, x, weight, None, residual, 1.0, row, is_row, outputs, inputs,
                GATED, None, ROWS, COLUMNS, K,
            )  # fmt: skip
        else:
            bias = tl.load(addresses + 2 * expert + 1).to(first_bias.dtype)
            multiply_tile(
                out, x, weight, bias, residual, 1.0, row, is_row, outputs, inputs,
                GATED, None, ROWS, COLUMNS, K,
            )  # fmt: skip
