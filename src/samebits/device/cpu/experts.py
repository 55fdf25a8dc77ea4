"""Every chosen expert's product in one launch, after another that lays out their inputs.

A task looks up its expert in a table and calls the kernel that `linear` would launch. So a row has
`linear`'s bits, and the experts of a layer need not share a format.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from samebits.device.cpu import matmul
from samebits.device.cpu.compiler import Kernel
from samebits.device.cpu.functions import PLAIN, SILU, Rows, copy_vectors, gated, row_of
from samebits.device.cpu.launcher import Launcher
from samebits.device.cpu.linear import product_of
from samebits.device.cpu.matmul import BLOCK_ROWS, GATED, MAX_GROUPS, Tiling, own_tile
from samebits.device.cpu.memory import GROUP, Buffer, Memory, Tensor
from samebits.device.cpu.native import Floats, Ints, address_of, as_ints, call_kernel, like
from samebits.device.cpu.quantised import Coding, quantise_run
from samebits.device.cpu.records import RECORD
from samebits.device.cpu.routing import BLOCK, EXPERT, HEIGHT, TOP, Routes
from samebits.device.cpu.simd import LANES, load, store
from samebits.device.cpu.tile import FEW_ROWS, STRIDE
from samebits.device.cpu.weights import Joined, Matrix
from samebits.device.quantised.formats import RUN, Format

# The table has one entry for each product of an expert: two, if its gate and up differ in format.
_KERNEL, _PANELS, _GROUPS, _BIAS, _IS_GATED, _ORDER, _RUNS, _CODING = range(8)
_ENTRY = _CODING + len(Coding._fields)

# Scratch beyond what the called kernel uses: a tile of each product's results, and the arguments.
_RESULTS = matmul.SCRATCH_BYTES // 4
_SECOND = MAX_GROUPS * GROUP
_ARGUMENTS = _RESULTS + BLOCK_ROWS * STRIDE
_SCRATCH_BYTES = 4 * _ARGUMENTS + 256
_ONE = int(np.float64(1).view(np.int64))  # a scale, as an argument's word


class _Grouping(NamedTuple):
    blocks: Ints  # these two as in `Routes`
    order: Ints
    table: Ints  # these two as in `Experts`
    products: int
    laid_out: Rows
    inputs: int


@dataclass(frozen=True, slots=True)
class Experts:
    matrices: Sequence[Matrix | Joined]  # which keeps the table's addresses good
    table: Buffer  # [experts, products, _ENTRY]; a product that an expert lacks is all zeros
    products: int
    outputs: int
    groups: int  # the most of any product
    room: int  # float32 values that one row of input may take, as any product reads it
    is_dense: bool


def load_experts(
    launcher: Launcher, memory: Memory, matrices: Sequence[Matrix | Joined], full_precision: bool
) -> Experts:
    products = [each.parts if isinstance(each, Joined) else [each] for each in matrices]
    table = np.zeros((len(matrices), max(map(len, products)), _ENTRY), np.int64)
    for entries, whole, parts in zip(table, matrices, products, strict=True):
        assert whole.gated or len(parts) == 1, "only gate and up may differ in format"
        for entry, part in zip(entries, parts, strict=False):
            kernel, records = product_of(part, full_precision)
            bias, order = (each.address if each else 0 for each in (part.bias, part.input_order))
            entry[:_BIAS] = kernel.address, part.panels.address, part.groups
            entry[_BIAS:_RUNS] = bias, part.gated, order
            entry[_RUNS:] = records or 0
    first = products[0][0]
    padded = -(-first.inputs // GROUP) * GROUP
    launcher.need_scratch(max(_SCRATCH_BYTES, 4 * padded))
    return Experts(
        matrices=list(matrices),
        table=memory.holding(table),
        products=table.shape[1],
        outputs=first.outputs,
        groups=int(table[..., _GROUPS].max()),
        room=max(padded * (not table[..., _RUNS].all()), int(table[..., _RUNS].max()) * RECORD),
        is_dense=not isinstance(first.format, Format),
    )


def grouped_linear(
    launcher: Launcher,
    memory: Memory,
    x: Tensor,
    experts: Experts,
    routes: Routes,
    function: int,
    weighted: bool,
) -> Tensor:
    choices, blocks = routes.rows * routes.top_k, routes.most_blocks
    # For each block and then each product, the rows as that product's kernel reads them.
    laid_out = memory.recycled(4 * choices * experts.products * experts.room)
    tables = (routes.blocks.address, routes.order.address, experts.table.address)
    shared = (*tables, experts.products, laid_out.address, experts.room, x.width)
    sharing = routes.top_k if x.rows == routes.rows else 1
    weights = routes.weights.address if weighted else 0
    launcher.launch(_lay_out.plain, blocks, *shared, *x.words, sharing, weights)

    out = memory.empty(choices, experts.outputs)
    in_turns = experts.is_dense and choices <= FEW_ROWS * len(experts.matrices)
    slices = matmul.slices_for(blocks, experts.groups, launcher.threads, in_turns)
    launcher.launch(_multiply.plain, blocks * slices, *shared, slices, *out.words, function or SILU)
    return out


@Kernel
def _lay_out(
    task: int, scratch: Floats, grouping: _Grouping, x: Rows, sharing: int, weights: Floats
) -> None:
    """`sharing` choices in a row read one row of `x`. `weights` may be null."""
    blocks, order, table, products, (laid_out, room), inputs = grouping
    block = blocks + task * BLOCK
    top, height = block[TOP], block[HEIGHT]
    for product in range(products if height else 0):
        entry = table + (block[EXPERT] * products + product) * _ENTRY
        own, runs = laid_out + (top * products + product * height) * room, entry[_RUNS]
        coding = Coding(entry[_CODING], entry[_CODING + 1], entry[_CODING + 2], entry[_CODING + 3])
        for row in range(height if entry[_KERNEL] else 0):
            choice = order[top + row]
            source, values = row_of(x, choice // sharing), scratch if runs else own + row * room
            if entry[_ORDER]:
                for index in range(inputs):
                    values[index] = source[like(order, entry[_ORDER])[index]]
            else:
                copy_vectors(values, source, inputs)
            for at in range(0, inputs if address_of(weights) else 0, LANES):
                store(values + at, load(values + at) * weights[choice])
            for run in range(runs):
                record, start = own + (run * height + row) * RECORD, run * RUN
                quantise_run(record, values + start, inputs - start, coding)


@Kernel
def _multiply(
    task: int, scratch: Floats, grouping: _Grouping, slices: int, out: Rows, function: int
) -> None:
    blocks, order, table, products, (laid_out, room), inputs = grouping
    block, piece = blocks + task // slices * BLOCK, task % slices
    top, height = block[TOP], block[HEIGHT]
    if not height:
        return
    first = table + block[EXPERT] * products * _ENTRY
    left, width = own_tile(piece, Tiling(1, slices, out, height, first[_GROUPS]))[2:]
    if not width:
        return
    activation = PLAIN
    if first[_IS_GATED]:
        left, width, activation = left // 2, width // 2, function + GATED
    results, has_two = scratch + _RESULTS, products == 2 and first[_ENTRY + _KERNEL] != 0
    for product in range(1 + has_two):
        entry, x = first + product * _ENTRY, laid_out + (top * products + product * height) * room
        # One task of a product with one block of rows. The words are `matmul`'s arguments.
        words, tile = as_ints(scratch + _ARGUMENTS), results + (product * _SECOND - left)
        words[0], words[1], words[2], words[3] = 1, slices, address_of(tile), STRIDE
        words[4], words[5], words[6], words[7] = (
            height,
            entry[_GROUPS],
            address_of(x),
            entry[_RUNS] or room,
        )
        words[8], words[9], words[10] = entry[_PANELS], inputs, entry[_BIAS]
        words[11], words[12], words[13], words[14] = activation, 0, 0, _ONE
        call_kernel(entry[_KERNEL], piece, scratch, words)
    for row in range(height):
        own, target = results + row * STRIDE, row_of(out, order[top + row]) + left
        for at in range(0, width, LANES):
            value = load(own + at)
            if has_two:
                value = gated(value, load(own + _SECOND + at), function)
            store(target + at, value)
