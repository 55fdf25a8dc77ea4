"""RMS and layer norms. A span is summed whole, in a tree that its length alone decides."""

import torch
import triton
import triton.language as tl

from samebits.backends.cuda import rows
from samebits.backends.cuda.device_io import blocks, empty, launch, power_of_two

_TILE = 4096  # values in a program, unless one span is longer


def normalise(
    x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, eps: float, dtype: torch.dtype
) -> torch.Tensor:
    """With a bias this is a layer norm, which takes away the mean first."""
    out, span = empty(tuple(x.shape), dtype, x.device), weight.shape[1]
    count, padded = x.numel() // span, power_of_two(span)
    together = max(_TILE // padded, 1)
    launch(
        _normalise, (blocks(count, together),), out, rows.dense(x, x.dtype), weight, bias, count,
        float(eps), SPAN=span, PADDED=padded, TOGETHER=together, num_warps=8,
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["count"])
def _normalise(
    out, x, weight, bias, count, eps,
    SPAN: tl.constexpr, PADDED: tl.constexpr, TOGETHER: tl.constexpr,
):  # fmt: skip
    span = tl.program_id(0).to(tl.int64) * TOGETHER + tl.arange(0, TOGETHER)[:, None]
    column = tl.arange(0, PADDED)[None, :]
    inside = (span < count) & (column < SPAN)
    values = tl.load(x + span * SPAN + column, inside, 0.0).to(tl.float32)
    gain = tl.load(weight + column, column < SPAN)  # ahead of the sums, so that the loads overlap
    if bias is not None:
        values = tl.where(inside, values - tl.sum(values, 1, keep_dims=True) / SPAN, 0.0)
    mean_square = tl.sum(values * values, 1, keep_dims=True) / SPAN
    values = values * (1 / tl.sqrt_rn(mean_square + eps)) * gain
    if bias is not None:
        values += tl.load(bias + column, column < SPAN)
    tl.store(out + span * SPAN + column, values, inside)
