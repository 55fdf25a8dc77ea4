"""What Triton's interpreter needs before it can stand in for a GPU.

As shipped in Triton 3.6 it multiplies matrices with BLAS, whose result for a row depends on the
row's place; treats bfloat16 operands as integers; rounds twice in a fused multiply-add; and cannot
loop to a run-time bound under NumPy 2.4. Nothing here is used with a real GPU, and no kernel is
changed.
"""

import contextlib
import dataclasses
import threading
from collections.abc import Iterator
from typing import Any

import ml_dtypes
import numpy as np
import triton.language as tl
from numpy.typing import NDArray
from triton.runtime import interpreter

_lock = threading.Lock()


@contextlib.contextmanager
def running() -> Iterator[None]:
    """The interpreter keeps its state in globals, and a GPU overflows without a warning."""
    with _lock, np.errstate(all="ignore"):
        yield


def mend() -> None:
    builder = interpreter.interpreter_builder
    cast = builder.cast_impl

    def rounding_cast(source: Any, target: Any) -> Any:
        if target.scalar == tl.bfloat16:
            bits = _values(source).astype(ml_dtypes.bfloat16).view(np.uint16)
            return interpreter.TensorHandle(bits, tl.bfloat16)
        if source.dtype.scalar == tl.bfloat16:
            source = interpreter.TensorHandle(_values(source), tl.float32)
        return cast(source, target)

    builder.cast_impl = rounding_cast
    builder.create_dot = _dot
    builder.create_fma = _fma
    # This check computes each integer operation several times over, and then ignores the outcome.
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)

    # It swaps in its own `triton.language` at each call of each function, which takes longer than
    # most kernels do. Once is enough. Each of these two functions sees one half of the language.
    interpreter._patch_lang(_dot)
    interpreter._patch_lang(tl.sum.fn)
    interpreter._patch_lang = lambda function: interpreter._LangPatchScope()
    tl.tensor.__index__ = lambda scalar: int(scalar.handle.data.item())


def _dot(left: Any, right: Any, total: Any, *precision: Any) -> Any:
    product = np.einsum("ik,kj->ij", _values(left), _values(right))  # plain loops, k ascending
    product = product.astype(total.data.dtype)  # float32 holds a run's int8 sums exactly
    return interpreter.TensorHandle(product + total.data, total.dtype.scalar)


def _fma(left: Any, right: Any, total: Any) -> Any:
    """The product is exact in float64. An inexact sum is made odd, so that it is never a tie."""
    product = left.data.astype(np.float64) * right.data
    result = product + total.data
    added = result - product
    lost = (product - (result - added)) + (total.data - added)
    moves = (np.abs(lost) > 0) & (result.view(np.int64) & 1 == 0)
    result[moves] = np.nextafter(result[moves], lost[moves] * np.inf)
    return interpreter.TensorHandle(result.astype(np.float32), tl.float32)


def _values(handle: Any) -> NDArray[np.float32]:
    is_bfloat16 = handle.dtype.scalar == tl.bfloat16
    data = handle.data.view(ml_dtypes.bfloat16) if is_bfloat16 else handle.data
    return np.ascontiguousarray(data, np.float32)
