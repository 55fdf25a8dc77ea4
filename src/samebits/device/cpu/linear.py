"""A linear layer's launches: the product that suits its weight, and the inputs that it takes."""

from collections.abc import Sequence
from typing import NamedTuple

from samebits.device.cpu import dots, matmul, quantised, rowwise
from samebits.device.cpu.block_loops import RECORD
from samebits.device.cpu.compiler import Compiled
from samebits.device.cpu.corrections import Table
from samebits.device.cpu.functions import PLAIN, SILU
from samebits.device.cpu.launcher import Launcher
from samebits.device.cpu.memory import GROUP, Buffer, Memory, Tensor
from samebits.device.cpu.weights import Joined, Matrix
from samebits.device.quantised.formats import RUN, Format

Adapted = Sequence[tuple[Table, Buffer]]
"""For each of a matrix's products: its corrections, and the rows' slots. Empty without adapters."""


class Product(NamedTuple):
    """One of the kernels that take `matmul`'s arguments."""

    kernel: Compiled
    records: tuple[int, int, int, int] | None = None  # in integers: the runs, and their `Coding`


def product_of(matrix: Matrix, full_precision: bool) -> Product:
    if not isinstance(kind := matrix.format, Format):
        return Product(matmul.matmul[kind])
    if kind.floats or full_precision:
        return Product(quantised.widening_matmul[kind])
    runs = -(-matrix.inputs // kind.weights) * kind.weights // RUN
    return Product(
        quantised.integer_matmul[kind], (runs, kind.group, dots.bias(kind), kind.largest_input)
    )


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
        bias = matrix.bias.address if matrix.bias else 0
        added = (0, 0) if residual is None else residual.words
        ending = (bias, function + matmul.GATED * matrix.gated, *added, scale)
        if not adapted:
            self._multiply(out, x, matrix, ending)
        else:
            sums = self._memory.empty(x.rows, matrix.groups * GROUP)
            self._multiply(sums, x, matrix, matmul.BARE)
            table, slots = adapted[0]
            table.apply(self._launcher, out, sums, x, slots, ending)
        return out

    def _joined(self, x: Tensor, matrix: Joined, function: int, adapted: Adapted) -> Tensor:
        own, parts = PLAIN if matrix.gated else function, enumerate(matrix.parts)
        outputs = [self(x, part, own, None, 1.0, adapted[index:]) for index, part in parts]
        if not matrix.gated:
            return rowwise.join_columns(self._launcher, self._memory, outputs)
        gates, up = outputs
        out, gating = self._memory.empty(up.rows, up.width), (*gates.words, function)
        return rowwise.launch(self._launcher, rowwise.gate, out, up.rows, up, *gating)

    def _multiply(self, out: Tensor, x: Tensor, matrix: Matrix, ending: Sequence[float]) -> None:
        launch, is_dense = self._launcher.launch, not isinstance(matrix.format, Format)
        blocks, slices = matmul.split(x.rows, matrix.groups, self._launcher.threads, is_dense)
        kernel, records = product_of(matrix, self._full_precision)
        if order := matrix.input_order:
            source, x = x, self._memory.empty(x.rows, x.width)
            places = (*x.words, *source.words, order.address)
            launch(quantised.reorder_inputs.plain, x.rows, *places, x.width)
        inputs = x.words
        if records:
            runs, *of_weights = records
            buffer = self._memory.recycled(4 * x.rows * runs * RECORD)
            pieces = min(x.rows * x.width // max(blocks, 1) // rowwise.VALUES_PER_TASK + 1, runs)
            inputs = (buffer.address, runs)
            arguments = (blocks, pieces, *inputs, x.rows, 0, *x.words, x.width, *of_weights)
            launch(quantised.quantise_rows.plain, blocks * pieces, *arguments)
        tiling = (blocks, slices, *out.words, x.rows, matrix.groups)
        launch(
            kernel, blocks * slices, *tiling, *inputs, matrix.panels.address, matrix.inputs, *ending
        )
