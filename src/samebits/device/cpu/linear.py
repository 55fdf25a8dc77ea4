"""A linear layer's launches: the product that suits its weight, and the inputs that it takes."""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from samebits.device.cpu import dots, matmul, quantised, rowwise
from samebits.device.cpu.compiler import Compiled
from samebits.device.cpu.corrections import Table
from samebits.device.cpu.functions import PLAIN, SILU
from samebits.device.cpu.launcher import Launcher
from samebits.device.cpu.memory import GROUP, Buffer, Memory, Tensor
from samebits.device.cpu.records import RECORD
from samebits.device.cpu.weights import Joined, Matrix
from samebits.device.quantised.formats import RUN, Format

Words = Sequence[float]
Adapted = Sequence[tuple[Table, Buffer]]
"""For each of a matrix's products: its corrections, and the rows' slots. Empty without adapters."""


class Product(NamedTuple):
    """One of the kernels that take `matmul`'s arguments."""

    kernel: Compiled
    records: tuple[int, ...] | None = None  # in integers: the runs, and their `Coding`


def product_of(matrix: Matrix, full_precision: bool) -> Product:
    if not isinstance(kind := matrix.format, Format):
        return Product(matmul.matmul[kind])
    if kind.floats or full_precision:
        return Product(quantised.widening_matmul[kind])
    runs = -(-matrix.inputs // kind.weights) * kind.weights // RUN
    coding = quantised.Coding(
        kind.group, dots.bias(kind), kind.largest_input, dots.short_span(kind)
    )
    return Product(quantised.integer_matmul[kind], (runs, *coding))


class Linear:
    """Products whose results lie in `memory`."""

    def __init__(self, launcher: Launcher, memory: Memory, full_precision: bool) -> None:
        self._launcher, self._memory, self._full_precision = launcher, memory, full_precision

    def __call__(
        self,
        x: Tensor,
        matrix: Matrix | Joined,
        function: int,
        residual: Tensor | None,
        scale: float,
        adapted: Adapted,
    ) -> Tensor:
        if matrix.gated:
            function = function or SILU
        if isinstance(matrix, Joined):
            assert residual is None and scale == 1, "fused layers feed no residual stream"
            return self._joined(x, matrix, function, adapted)
        out = self._memory.empty(x.rows, matrix.outputs)
        ending = _ending(matrix, function, residual, scale)
        if not adapted:
            self._multiply(x, [(out, matrix, ending)])
        else:
            sums = self._memory.empty(x.rows, matrix.groups * GROUP)
            self._multiply(x, [(sums, matrix, matmul.BARE)])
            table, slots = adapted[0]
            table.apply(self._launcher, out, sums, x, slots, ending)
        return out

    def _joined(self, x: Tensor, matrix: Joined, function: int, adapted: Adapted) -> Tensor:
        widths = [part.outputs for part in matrix.parts]
        if not (matrix.gated or adapted or any(width % GROUP for width in widths[:-1])):
            out, ends = self._memory.empty(x.rows, sum(widths)), itertools.accumulate(widths)
            products = [
                (out.columns(end - part.outputs, end), part, _ending(part, function))
                for part, end in zip(matrix.parts, ends, strict=True)
            ]
            self._multiply(x, products)
            return out
        own, parts = PLAIN if matrix.gated else function, enumerate(matrix.parts)
        outputs = [self(x, part, own, None, 1.0, adapted[index:]) for index, part in parts]
        if not matrix.gated:
            return rowwise.join_columns(self._launcher, self._memory, outputs)
        gates, up = outputs
        out, gating = self._memory.empty(up.rows, up.width), (*gates.words, function)
        return rowwise.launch(self._launcher, rowwise.gate, out, up.rows, up, *gating)

    def _multiply(self, x: Tensor, products: Sequence[tuple[Tensor, Matrix, Words]]) -> None:
        """Each is an output, a matrix and an ending. No barrier lies between them."""
        launcher, matrices = self._launcher, [matrix for _, matrix, _ in products]
        kernels = [product_of(matrix, self._full_precision) for matrix in matrices]
        sources = [self._reordered(x, matrix.input_order) for matrix in matrices]
        inputs, launch = [], launcher.launch
        for source, (_, records) in zip(sources, kernels, strict=True):
            inputs.append(self._quantised(launch, source, records) if records else source)
            launch = launcher.launch_beside if records else launch
        launch = launcher.launch
        for (out, matrix, ending), (kernel, _), own in zip(products, kernels, inputs, strict=True):
            is_dense = not isinstance(matrix.format, Format)
            blocks, slices = matmul.split(x.rows, matrix.groups, launcher.threads, is_dense)
            tiling = (blocks, slices, *out.words, x.rows, matrix.groups)
            weights = (matrix.panels.address, matrix.inputs)
            launch(kernel, blocks * slices, *tiling, *own.words, *weights, *ending)
            launch = launcher.launch_beside

    def _reordered(self, x: Tensor, order: Buffer | None) -> Tensor:
        if order is None:
            return x
        out = self._memory.empty(x.rows, x.width)
        places = (*out.words, *x.words, order.address)
        self._launcher.launch(quantised.reorder_inputs.plain, x.rows, *places, x.width)
        return out

    def _quantised(self, launch: Callable[..., None], x: Tensor, records: Sequence[int]) -> Tensor:
        """Its stride counts runs."""
        (runs, *coding), values = records, x.rows * x.width
        buffer = self._memory.recycled(4 * x.rows * runs * RECORD)
        blocks = -(-x.rows // matmul.BLOCK_ROWS)
        tasks = values // rowwise.values_per_task(values, self._launcher.threads)
        pieces = min(max(tasks // max(blocks, 1), 1), runs)
        tiling = (blocks, pieces, buffer.address, runs, x.rows, 0)
        launch(quantised.quantise_rows.plain, blocks * pieces, *tiling, *x.words, x.width, *coding)
        return Tensor(buffer, buffer.address, x.rows, x.width, runs)


def _ending(
    matrix: Matrix, function: int, residual: Tensor | None = None, scale: float = 1.0
) -> Words:
    added = (0, 0) if residual is None else residual.words
    bias = matrix.bias.address if matrix.bias else 0
    return bias, function + matmul.GATED * matrix.gated, *added, scale
