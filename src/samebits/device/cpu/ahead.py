"""Compiling the kernels that a model will need while its weights download."""

import contextlib
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import ml_dtypes
import numpy as np

from samebits.device.cpu import attention, matmul, quantised, rowwise, sampling, weights
from samebits.device.cpu.compiler import Kernel
from samebits.device.quantised.formats import GGUF

_FLOATS = {"bfloat16": ml_dtypes.bfloat16, "float16": np.float16, "float32": np.float32}


@contextlib.contextmanager
def compiling_meanwhile(formats: Sequence[str]) -> Iterator[None]:
    """`formats` name those of its matrices. What is not done by the end waits for its first use."""
    ended = threading.Event()

    def compile_all() -> None:
        with contextlib.suppress(Exception):  # its first use will raise that again
            for kernel, stored in _usual_kernels(formats):
                if not ended.is_set():
                    kernel[stored]

    thread = threading.Thread(target=compile_all, name="samebits-compiler", daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()


def _usual_kernels(formats: Sequence[str]) -> Iterator[tuple[Kernel, Any]]:
    for name in formats:
        if name in GGUF:
            yield from ((k, GGUF[name]) for k in (quantised.integer_matmul, quantised.embed_rows))
            yield from ((k, np.float32) for k in (quantised.quantise_rows, weights.pack_blocks))
        elif name in _FLOATS:
            yield from (
                (k, _FLOATS[name]) for k in (matmul.matmul, weights.pack, weights.embed_rows)
            )
    yield from ((kernel, np.float16) for kernel in (attention.attend, attention.store_keys))
    for kernel in (sampling.pick, rowwise.rms_norm, rowwise.rope, rowwise.copy_rows):
        yield kernel, np.float32
