"""Packed matrices in a file, which a later process maps instead of packing them again.

The file holds their buffers, then a pickle of what refers to them, then that pickle's SHA-256 and
length. All of it is checked on every opening, which takes about as long as one decoding step.
"""

import contextlib
import hashlib
import io
import mmap
import pickle
import struct
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from samebits.device.cpu.compiler import Kernel
from samebits.device.cpu.launcher import Launcher
from samebits.device.cpu.memory import Buffer, Memory, start_of
from samebits.device.cpu.native import Floats, Ints
from samebits.device.cpu.target import CACHE_LINE
from samebits.util import machine

_FOOTER = struct.Struct("<32sQ")
_WORDS_PER_SUM = 1 << 18
_SLACK = 4 * CACHE_LINE  # kernels may read a little past the end of a buffer


class _Index(pickle.Pickler):
    """The pickle of some content, and the buffers that were left out of it."""

    def __init__(self, content: object) -> None:
        super().__init__(stream := io.BytesIO())
        self.buffers: list[Buffer] = []
        self.dump(content)
        self.pickled = stream.getvalue()

    def persistent_id(self, value: object) -> int | None:
        if not isinstance(value, Buffer):
            return None
        self.buffers.append(value)
        return len(self.buffers) - 1


class _Reader(pickle.Unpickler):
    def __init__(self, pickled: bytes, buffers: Sequence[Buffer]) -> None:
        super().__init__(io.BytesIO(pickled))
        self._buffers = buffers

    def persistent_load(self, number: int) -> Buffer:
        return self._buffers[number]


class PackedFiles:
    def __init__(self, launcher: Launcher, memory: Memory) -> None:
        self._launcher, self._memory = launcher, memory

    def size(self, content: object) -> int:
        index = _Index(content)
        return sum(each.array.nbytes + CACHE_LINE for each in index.buffers) + len(index.pickled)

    def write(self, content: object, stream: BinaryIO, advance: Callable[[int], object]) -> None:
        """`content` is anything that can be pickled, with matrices inside."""
        index, places = _Index(content), []
        for array in (each.array for each in index.buffers):
            places.append((array.shape, array.dtype.str, stream.tell()))
            advance(stream.write(array.data))
            stream.write(bytes(-array.nbytes % CACHE_LINE))
        ending = pickle.dumps((places, self._sums(index.buffers), index.pickled))
        stream.write(bytes(_SLACK) + ending)
        stream.write(_FOOTER.pack(hashlib.sha256(ending).digest(), len(ending)))

    def read(self, path: Path) -> Any:
        """The content, or None if the file is missing or in any way damaged."""
        try:
            with path.open("rb") as stream:
                mapped = mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ)
            digest, length = _FOOTER.unpack(mapped[-_FOOTER.size :])
            ending = mapped[-_FOOTER.size - min(length, 1 << 28) : -_FOOTER.size]
            if hashlib.sha256(ending).digest() != digest:
                return None
            places, sums, pickled = pickle.loads(ending)
            arrays = [np.ndarray(shape, dtype, mapped, start) for shape, dtype, start in places]
        except (OSError, ValueError, TypeError, struct.error):
            return None
        with contextlib.suppress(AttributeError, OSError):  # only Linux has huge pages for files
            mapped.madvise(mmap.MADV_HUGEPAGE)
        buffers = list(map(self._memory.holding, arrays))
        if self._sums(buffers) != sums:
            return None
        machine.count_as_held(mapped)
        return _Reader(pickled, buffers).load()

    def _sums(self, buffers: Sequence[Buffer]) -> bytes:
        sums = [np.zeros(-(-b.array.nbytes // (8 * _WORDS_PER_SUM)), np.int64) for b in buffers]
        for own, buffer in zip(sums, buffers, strict=True):
            arguments = (start_of(own), buffer.address, buffer.array.nbytes // 8)
            self._launcher.launch_beside(_checksum.plain, len(own), *arguments)
        self._launcher.flush()
        return b"".join(each.tobytes() for each in sums)


@Kernel
def _checksum(task: int, _: Floats, sums: Ints, words: Ints, count: int) -> None:
    """Any change to one word changes the sum. It is meant for damage, not for forgery."""
    total = 0
    for index in range(task * _WORDS_PER_SUM, min((task + 1) * _WORDS_PER_SUM, count)):
        total += (words[index] ^ (words[index] >> 32 & 0xFFFFFFFF)) * (2 * index + 1)
    sums[task] = total
