"""The back-end protocol on GPUs. An operation runs where its weight or cache lies.

Activations are torch tensors. The residual stream and the logits are float32. What only feeds a
product (the result of a norm, an activation or attention) is kept in the type of the products.
"""

from collections.abc import Callable, Sequence

import numpy as np
import torch
import triton

from samebits.backends.cuda import attention, matmul, norms, packed, sampling
from samebits.backends.cuda import rows as row_kernels
from samebits.backends.cuda.device_io import (
    INTERPRETED,
    Indices,
    download,
    empty,
    on_device,
    upload,
)
from samebits.backends.cuda.experts import Expert, Experts
from samebits.backends.cuda.gpus import Gpu, Layout
from samebits.backends.cuda.matmul import Arithmetic, Joined, Matrix
from samebits.backends.cuda.recording import Input, Recorder, Recording
from samebits.backends.cuda.tiles import FEWEST_ROWS, Tiles, tiles_for
from samebits.backends.protocol import BLOCK_SIZE, Activation, Capacity, Draw, Pick, Visibility
from samebits.quantised.formats import Format
from samebits.quantised.weight import Quantised, StoredWeight
from samebits.util.arrays import FloatArray, IntArray

Tensor = torch.Tensor


class CudaBackend:
    def __init__(
        self,
        gpus: Sequence[Gpu],
        dtype: torch.dtype,
        tiles: Tiles = (),
        check_format: Callable[[Format], None] = lambda _: None,
    ) -> None:
        """`gpus` are of one type. `dtype` is that of the cache and of the operands of products.
        `check_format` may refuse a quantised weight before it loads."""
        self._layout = Layout(gpus)
        self._dtype = dtype
        self._arithmetic = Arithmetic(
            dtype,
            tiles or tiles_for(gpus[0].capability, dtype),
            tiles or tiles_for(gpus[0].capability, dtype, packed=True),
        )
        self._check_format = check_format
        self._experts: dict[tuple[Expert, ...], Experts] = {}
        self._recorder = Recorder(gpus[0].device)

    @property
    def identity(self) -> dict[str, str]:
        return {"backend": "cuda", "gpu": self._layout.gpus[0].name, "triton": triton.__version__}

    @property
    def capacity(self) -> Capacity:
        sequences = 16 if INTERPRETED else 256  # the default cache grows with it
        return Capacity(sequences, batched_tokens=4096, spare_rows=FEWEST_ROWS, recordings=256)

    def free_memory(self) -> int:
        return self._layout.free_memory()

    def cache_bytes(self, kv_heads: int, head_dim: int) -> int:
        return 2 * kv_heads * head_dim * self._dtype.itemsize

    def synchronize(self) -> None:
        for gpu in self._layout.gpus:
            gpu.synchronize()

    def close(self) -> None:
        """There are no threads to stop, and a step is too short to be worth cutting."""

    def record(
        self, work: Callable[[], Tensor], inputs: Sequence[Input]
    ) -> tuple[Tensor, Recording | None]:
        if len(self._layout.gpus) > 1:
            return work(), None
        if any(isinstance(each, attention.Plan) and len(each.work.waves) > 1 for each in inputs):
            return work(), None
        recording = self._recorder.record(work, inputs)
        return recording.run(), recording

    # Weights and data

    def load_matrix(
        self,
        parts: Sequence[StoredWeight],
        bias: FloatArray | None = None,
        *,
        gated: bool = False,
        depth: float = 0.0,
    ) -> Matrix | Joined:
        for part in parts:
            if isinstance(part, Quantised):
                self._check_format(part.format)
        return matmul.load_matrix(parts, bias, gated, self._dtype, self._layout.device_at(depth))

    def tensor(self, values: FloatArray, depth: float = 0.0) -> Tensor:
        return upload(np.asarray(values, np.float32), self._layout.device_at(depth))

    def indices(self, values: IntArray) -> Indices:
        return Indices(values)

    def to_host(self, x: Tensor) -> FloatArray:
        return download(row_kernels.dense(x, torch.float32))

    # Moving values

    def embed(self, table: Matrix, rows: Indices) -> Tensor:
        if table.packing:
            return packed.embed(table.weight, table.packing, rows.on(table.device))
        return self._gather(table.weight, rows, torch.float32)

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
    ) -> Tensor:
        device = matrix.device
        if residual is not None:
            residual = on_device(residual, device)
        x = on_device(x, device)
        return matmul.linear(x, matrix, activation, residual, scale, self._arithmetic)

    def add(self, x: Tensor, y: Tensor, scale: float = 1.0) -> Tensor:
        return row_kernels.add(x, on_device(y, x.device), scale)

    def scale_rows(self, x: Tensor, factors: Tensor) -> Tensor:
        return row_kernels.scale(x, on_device(factors, x.device))

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return norms.normalise(on_device(x, weight.device), weight, None, eps, self._dtype)

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        x, bias = on_device(x, weight.device), on_device(bias, weight.device)
        return norms.normalise(x, weight, bias, eps, self._dtype)

    def rope(self, x: Tensor, rotation: Tensor) -> Tensor:
        return row_kernels.rope(x, on_device(rotation, x.device))

    def experts(
        self,
        x: Tensor,
        router_logits: Tensor,
        experts: Sequence[Expert],
        top_k: int,
        residual: Tensor,
    ) -> Tensor:
        key = tuple(experts)
        if (layer := self._experts.get(key)) is None:
            layer = self._experts[key] = Experts(key, self._arithmetic)
        x, logits, residual = (on_device(t, layer.device) for t in (x, router_logits, residual))
        return layer(x, logits, top_k, residual)

    # Attention

    def new_cache(
        self, blocks: int, kv_heads: int, head_dim: int, depth: float = 0.0
    ) -> attention.Cache:
        device = self._layout.device_at(depth)
        return attention.new_cache(
            int(blocks) * BLOCK_SIZE, kv_heads, head_dim, self._dtype, device
        )

    def store(self, cache: attention.Cache, keys: Tensor, values: Tensor, slots: Indices) -> None:
        device = cache.keys.device
        attention.store(cache, on_device(keys, device), on_device(values, device), slots.on(device))

    def plan_attention(self, visibility: Visibility, heads: int, kv_heads: int) -> attention.Plan:
        return attention.Plan(visibility, heads, kv_heads, self._dtype)

    def attend(self, queries: Tensor, cache: attention.Cache, plan: attention.Plan) -> Tensor:
        return attention.attend(on_device(queries, cache.keys.device), cache, plan)

    # Sampling

    def sample(self, logits: Tensor, draws: Sequence[Draw], vocabulary: int) -> list[Pick]:
        return sampling.sample(logits, draws, vocabulary)
