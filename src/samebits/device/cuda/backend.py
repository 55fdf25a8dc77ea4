"""The back-end protocol on GPUs. An operation runs where its weight or cache lies.

Activations are torch tensors. The residual stream and the logits are float32. What only feeds a
product (the result of a norm, an activation or attention) is kept in the type of the products,
which in the portable arithmetic is float32 too.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

import numpy as np
import torch
import triton

from samebits.device import protocol
from samebits.device.cuda import (
    attention,
    device_io,
    matmul,
    norms,
    packed,
    portable_attention,
    recurrence,
    routing,
    sampling,
    weights,
)
from samebits.device.cuda import rows as row_kernels
from samebits.device.cuda.corrections import Corrections
from samebits.device.cuda.device_io import INTERPRETED, Indices, empty, on_device
from samebits.device.cuda.experts import Experts
from samebits.device.cuda.gpus import Gpu, Layout
from samebits.device.cuda.recording import Input, Recorder, Recording
from samebits.device.cuda.tiles import FEW_ROWS, FEWEST_ROWS, Tiles
from samebits.device.cuda.weights import Joined, Matrix
from samebits.device.protocol import (
    Activation,
    Adapted,
    Correction,
    Draw,
    Pick,
    Recurrence,
    Weighting,
)
from samebits.device.quantised.formats import Format
from samebits.device.quantised.weight import StoredWeight
from samebits.errors import SamebitsError
from samebits.util.arrays import FloatArray, IntArray

Tensor = torch.Tensor


class Subject(NamedTuple):
    """Kernels that are checked together, when a model first needs them."""

    family: Literal["general", "products", "experts", "recurrence"]
    stored: Format | str | None = None  # the weights' format, or the name of their type

    def __str__(self) -> str:
        return f"{self.stored} {self.family}" if self.stored else f"{self.family} kernels"


class CudaBackend:
    def __init__(
        self,
        gpus: Sequence[Gpu],
        dtype: torch.dtype,
        tiles: Tiles = (),
        *,
        portable: bool = False,
        check: Callable[[Subject], bool] = lambda _: False,
    ) -> None:
        """`gpus` are of one type. `dtype` is that of the cache and, natively, of the operands of
        products. `check` says whether kernels give the CPU's bits, and may refuse them."""
        self._arithmetic = matmul.Arithmetic(gpus[0].capability, dtype, portable, tiles)
        self._portable, self._dtype = portable, self._arithmetic.dtype
        self._check = check
        self._has_cpu_bits, self._has_told_identity = check(Subject("general")), False
        self._layout = Layout(gpus)
        self._recorder = Recorder(gpus[0].device)

    @property
    def identity(self) -> dict[str, str]:
        """Final once a model and its states have loaded."""
        self._has_told_identity = True
        if self._has_cpu_bits:
            return {"backend": "cpu"}
        own = {"backend": "cuda", "gpu": self._layout.gpus[0].name, "triton": triton.__version__}
        if self._portable:
            own["arithmetic"] = "portable"
        elif self._dtype == torch.float16 and not INTERPRETED:  # where `auto` means that
            own["dtype"] = "float16"
        return own

    def _require(self, subject: Subject) -> None:
        if not self._check(subject) and self._has_cpu_bits:
            if self._has_told_identity:
                raise SamebitsError(
                    f"this engine has the CPU's fingerprint, but its {subject} do not give the "
                    "CPU's bits. Use arithmetic='native' or device='cpu'",
                    code="self_test_failed",
                )
            self._has_cpu_bits = False

    @property
    def capacity(self) -> protocol.Capacity:
        return protocol.Capacity(
            sequences=16 if INTERPRETED else 256,  # the default cache grows with it
            batched_tokens=4096,
            spare_rows=FEW_ROWS if self._portable else FEWEST_ROWS,
            recordings=256,
            padding_rows=FEWEST_ROWS,
        )

    def free_memory(self) -> int:
        return self._layout.free_memory()

    def cache_bytes(self, kv_heads: int, head_dim: int) -> int:
        return 2 * kv_heads * head_dim * self._arithmetic.cache_dtype.itemsize

    def synchronize(self) -> None:
        for gpu in self._layout.gpus:
            gpu.synchronize()

    def close(self) -> None:
        """There are no threads to stop, and a step is too short to be worth cutting."""

    def record(
        self, work: Callable[[], Tensor], inputs: Sequence[Input], *, padded: bool = False
    ) -> tuple[Tensor, Recording | None]:
        if len(self._layout.gpus) > 1:
            return work(), None
        if any(isinstance(each, attention.Plan) and len(each.work.waves) != 1 for each in inputs):
            return work(), None
        recording = self._recorder.record(work, inputs, FEWEST_ROWS if padded else 1)
        return recording.run(), recording

    # Weights and data

    def load_matrix(
        self,
        parts: Sequence[StoredWeight],
        bias: FloatArray | None = None,
        gated: bool = False,
        depth: float = 0.0,
    ) -> Matrix | Joined:
        device = self._layout.device_at(depth)
        matrix = weights.load_matrix(parts, bias, gated, self._dtype, device)
        for part in matrix.parts:
            self._require(Subject("products", part.stored))
        return matrix

    def tensor(self, values: FloatArray, depth: float = 0.0) -> Tensor:
        return device_io.upload(np.asarray(values, np.float32), self._layout.device_at(depth))

    def indices(self, values: IntArray) -> Indices:
        return Indices(values)

    def to_host(self, x: Tensor) -> FloatArray:
        return device_io.download(row_kernels.dense(x, torch.float32))

    # Moving values

    def embed(self, table: Matrix, rows: Indices, adapted: Adapted | None = None) -> Tensor:
        ids = rows.on(table.device)
        if table.packing:
            out = packed.embed(table.weight, table.packing, ids)
        else:
            out = self._gather(table.weight, rows, torch.float32)
        if adapted:
            adapted[0].apply(out, ids, adapted[1])
        return out

    def zeros(self, rows: int, width: int) -> Tensor:
        return empty((rows, width), torch.float32, self._layout.device_at(0.0)).zero_()

    def columns(self, x: Tensor, start: int, stop: int) -> Tensor:
        return x.narrow(1, start, stop - start)

    def join_columns(self, parts: Sequence[Tensor]) -> Tensor:
        return row_kernels.join([on_device(part, parts[0].device) for part in parts])

    def take_rows(self, x: Tensor, rows: Indices) -> Tensor:
        return self._gather(x, rows, x.dtype)

    def put_rows(self, x: Tensor, rows: Indices, values: Tensor) -> Tensor:
        x = row_kernels.dense(on_device(x, values.device), torch.float32)
        return row_kernels.copy(x, values, target_rows=rows.on(x.device))

    def _gather(self, x: Tensor, rows: Indices, dtype: torch.dtype) -> Tensor:
        out = empty((len(rows), x.shape[1]), dtype, x.device)
        return row_kernels.copy(out, x, source_rows=rows.on(x.device))

    # Arithmetic

    def linear(
        self,
        x: Tensor,
        matrix: Matrix | Joined,
        *,
        activation: Activation | None = None,
        residual: Tensor | None = None,
        scale: float = 1.0,
        adapted: Adapted | None = None,
    ) -> Tensor:
        x, correct = on_device(x, matrix.device), None
        if residual is not None:
            residual = on_device(residual, x.device)
        if adapted:
            correct = functools.partial(adapted[0].apply, slots=adapted[1])
        return matmul.linear(x, matrix, activation, residual, scale, self._arithmetic, correct)

    def gate(self, x: Tensor, gates: Tensor, function: protocol.Gate = None) -> Tensor:
        x = on_device(x, gates.device)
        return row_kernels.conclude(gates.expand_as(x), function, x, torch.float32, self._portable)

    def add(self, x: Tensor, y: Tensor, scale: float = 1.0) -> Tensor:
        return row_kernels.add(x, on_device(y, x.device), scale, self._portable)

    def scale(self, x: Tensor, factor: float) -> Tensor:
        return row_kernels.scale_and_clamp(x, factor, -math.inf, math.inf)

    def clamp(self, x: Tensor, low: float, high: float) -> Tensor:
        return row_kernels.scale_and_clamp(x, 1.0, low, high)

    def mix_runs(self, x: Tensor) -> Tensor:
        return row_kernels.mix_runs(x)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return self._normalise(x, weight, None, eps)

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        return self._normalise(x, weight, on_device(bias, weight.device), eps)

    def _normalise(self, x: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> Tensor:
        x = on_device(x, weight.device)
        if self._portable:
            return norms.normalise_portably(x, weight, bias, eps)
        return norms.normalise(x, weight, bias, eps, self._dtype)

    def rope(self, x: Tensor, rotation: Tensor) -> Tensor:
        return row_kernels.rope(x, on_device(rotation, x.device))

    # Experts

    def load_experts(self, matrices: Sequence[Matrix | Joined]) -> Experts:
        for stored in dict.fromkeys(part.stored for each in matrices for part in each.parts):
            self._require(Subject("experts", stored))
        return Experts(matrices, self._arithmetic)

    def route(
        self, logits: Tensor, top_k: int, weighting: Weighting, factors: Tensor | None = None
    ) -> routing.Routes:
        factors = None if factors is None else on_device(factors, logits.device)
        return routing.route(logits, top_k, weighting, factors, self._portable)

    def grouped_linear(
        self,
        x: Tensor,
        experts: Experts,
        routes: routing.Routes,
        *,
        activation: Activation | None = None,
        weighted: bool = False,
    ) -> Tensor:
        return experts.multiply(on_device(x, experts.device), routes, activation, weighted)

    def add_routed(
        self, residual: Tensor, y: Tensor, routes: routing.Routes, *, weighted: bool = False
    ) -> Tensor:
        return routing.add_routed(on_device(residual, y.device), y, routes, weighted)

    # Low-rank corrections

    def new_corrections(
        self, matrix: Matrix | Joined, slots: int, *, for_embedding: bool = False
    ) -> Corrections:
        if for_embedding:
            return Corrections(slots, [matrix.parts[0].inputs], False, matrix.device)
        interleaved = isinstance(matrix, Matrix) and matrix.gated
        return Corrections(slots, matrix.widths, interleaved, matrix.device)

    def set_corrections(
        self, corrections: Corrections, slot: int, parts: Sequence[Correction | None]
    ) -> None:
        self.synchronize()
        corrections.fill(slot, parts)

    # Attention

    def new_cache(
        self, blocks: int, kv_heads: int, head_dim: int, depth: float = 0.0
    ) -> attention.Cache:
        device = self._layout.device_at(depth)
        dtype = self._arithmetic.cache_dtype
        return attention.new_cache(int(blocks), kv_heads, head_dim, dtype, self._portable, device)

    def store(self, cache: attention.Cache, keys: Tensor, values: Tensor, slots: Indices) -> None:
        device = cache.keys.device
        attention.store(cache, on_device(keys, device), on_device(values, device), slots.on(device))

    def plan_attention(
        self, visibility: protocol.Visibility, heads: int, kv_heads: int
    ) -> attention.Plan:
        return attention.Plan(visibility, heads, kv_heads, self._dtype, self._portable)

    def attend(
        self,
        queries: Tensor,
        cache: attention.Cache,
        plan: attention.Plan,
        bias: protocol.ScoreBias | None = None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        kernels, device = portable_attention if self._portable else attention, cache.keys.device
        queries = on_device(queries, device)
        # Without a bias, its arguments are never read.
        table, positions = (
            (on_device(bias[0], device), bias[1].on(device)) if bias else (queries, queries)
        )
        added = attention.Bias(table, positions, table.shape[1] // 2 if bias else 0)
        sinks = None if sinks is None else on_device(sinks, device)
        result: Tensor = kernels.attend(queries, cache, plan, added, sinks)
        return result

    # Recurrence

    def state_bytes(self, shape: Recurrence) -> int:
        return recurrence.state_bytes(shape)

    def new_states(self, slots: int, shape: Recurrence, depth: float = 0.0) -> recurrence.States:
        self._require(Subject("recurrence"))
        return recurrence.new_states(slots, shape, self._layout.device_at(depth))

    def convolve(self, x: Tensor, taps: Tensor, states: recurrence.States, runs: Indices) -> Tensor:
        device = states.inputs.device
        x, taps = on_device(x, device), on_device(taps, device)
        return recurrence.convolve(x, taps, states, runs.on(device))

    def delta_rule(
        self, inputs: Sequence[Tensor], rates: Tensor, states: recurrence.States, runs: Indices
    ) -> Tensor:
        device = states.matrices.device
        inputs = [on_device(x, device) for x in inputs]
        return recurrence.delta_rule(inputs, on_device(rates, device), states, runs.on(device))

    # Sampling

    def sample(self, logits: Tensor, draws: Sequence[Draw], vocabulary: int) -> list[Pick]:
        return sampling.sample(logits, draws, vocabulary, self._portable)
