"""Kernels: compiled on first use, for one storage format, and kept in the user's cache folder."""

import functools
import hashlib
import inspect
import struct
import threading
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import FunctionType
from typing import Any, TypeVar, cast

import numba
import numpy as np
from numba import types
from numba.core.caching import FunctionCache
from numba.core.ccallback import CFunc
from numba.extending import register_jitable

from samebits import progress
from samebits.backends.cpu import native
from samebits.backends.cpu.target import FEATURES
from samebits.user_cache import cache_folder

F = TypeVar("F", bound=Callable[..., Any])

_OPTIONS = {"error_model": "numpy", "_nrt": False}
_ELEMENTS = {"float32": types.float32, "float16": types.int16, "bfloat16": types.uint16}
_ENTRY = (types.int64, types.CPointer(types.float32), types.CPointer(types.int64))
_lock = threading.Lock()


def inline(function: F) -> F:
    """A function for kernels to call, which LLVM always inlines."""
    return cast(F, register_jitable(forceinline=True, **_OPTIONS)(function))


def routine(function: F) -> F:
    """A function for kernels to call, which is large enough to stay a function."""
    return cast(F, register_jitable(**_OPTIONS)(function))


@dataclass(frozen=True)
class Compiled:
    name: str
    address: int
    pack: Callable[..., bytes]  # a command's header and arguments, as eight-byte words
    words: int
    _code: Any  # keeps the address valid


class Kernel:
    """`function(task, scratch, *arguments)` does one task of a launch, with a thread's own scratch.

    The annotations of the arguments give their types. Pointers are passed as addresses.
    """

    def __init__(self, function: Callable[..., None]) -> None:
        self._function = inline(function)
        self._compiled: dict[Any, Compiled] = {}

    def __getitem__(self, stored: Any) -> Compiled:
        """The variant whose `Stored` pointers are to this NumPy type."""
        if stored not in self._compiled:
            with _lock:
                self._compiled[stored] = self._compiled.get(stored) or self._compile(stored)
        return self._compiled[stored]

    @functools.cached_property
    def plain(self) -> Compiled:
        return self[np.float32]

    def _compile(self, stored: Any) -> Compiled:
        format_name = np.dtype(stored).name
        kinds = {
            int: types.int64,
            float: types.float64,
            native.Floats: types.CPointer(types.float32),
            native.Ints: types.CPointer(types.int64),
            native.Stored: types.CPointer(_ELEMENTS[format_name]),
        }
        declared = [p.annotation for p in inspect.signature(self._function).parameters.values()][2:]
        # A copy of `_entry` with its own globals and name. Numba would not cache a closure.
        scope = {"__name__": __name__, "kernel": self._function}
        scope["unpack"] = native.unpacker([kinds[annotation] for annotation in declared])
        entry = FunctionType(_entry.__code__, scope)
        entry.__qualname__ = f"{self._function.__name__}_{format_name}"
        code = _compile_cached(entry)
        layout = struct.Struct("=4q" + "".join("d" if a is float else "q" for a in declared))
        return Compiled(entry.__qualname__, code.address, layout.pack, layout.size // 8, code)


def _entry(task: int, scratch: native.Floats, words: native.Ints) -> None:
    kernel(task, scratch, *unpack(words))  # type: ignore[name-defined]  # noqa: F821


class _KernelCache(FunctionCache):  # type: ignore[misc]
    """Loads without first importing Numba's whole library and SciPy, which no kernel links to."""

    def load_overload(self, signature: Any, context: Any) -> Any:
        with self._guard_against_spurious_io_errors():
            return self._load_overload(signature, context)


def _compile_cached(entry: Callable[..., None]) -> Any:
    code: Any = CFunc(entry, (_ENTRY, types.void), {}, dict(_OPTIONS))
    folder = kernel_folder()
    previous, numba.config.CACHE_DIR = numba.config.CACHE_DIR, str(folder)
    try:
        code._cache = _KernelCache(entry)
    finally:
        numba.config.CACHE_DIR = previous
    if not any(folder.glob(f"*/*.{entry.__qualname__}-*.nbi")):
        _announce()
    code.compile()
    return code


@functools.cache
def _announce() -> None:
    progress.note("compiling kernels for this processor; later runs will reuse them")


@functools.cache
def kernel_folder(sources: Path = Path(__file__).parent) -> Path:
    """Numba's cache watches only a kernel's own file, so the folder is named for all of them."""
    key = hashlib.sha256(" ".join([numba.__version__, *sorted(FEATURES)]).encode())
    for path in [*sorted(sources.glob("*.py")), sources.parent / "protocol.py"]:
        key.update(path.read_bytes())
    return cache_folder(f"kernels/{key.hexdigest()[:16]}")
