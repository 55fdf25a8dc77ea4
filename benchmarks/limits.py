"""What this machine can do at best: its float32 FMA rate and its memory bandwidth."""

import functools
import statistics
import time

import numpy as np

from samebits.device.cpu.compiler import Kernel
from samebits.device.cpu.launcher import Launcher, Workers
from samebits.device.cpu.native import Floats, address_of, prefetch_near
from samebits.device.cpu.simd import (
    LANES,
    fma_tile,
    load,
    load_panel,
    store,
    store_tile,
    zero_tile,
)
from samebits.device.cpu.target import PANEL, TILE_ROWS


@Kernel
def _fma_loop(task: int, scratch: Floats, data: Floats, repeats: int) -> None:
    tile, factor = zero_tile(TILE_ROWS), load_panel(data)
    for repeat in range(repeats):
        tile = fma_tile(tile, data + repeat % 16, 16, factor)
    store_tile(tile, scratch, PANEL)


@Kernel
def _read_loop(task: int, scratch: Floats, data: Floats, count: int, streams: int) -> None:
    own, total, length = data + task * count, load(data), count // streams
    distance = 3072 // streams
    for at in range(0, length, LANES):
        for stream in range(streams):
            prefetch_near(address_of(own + stream * length + at) + distance)
            total = total + load(own + stream * length + at)
    store(scratch, total)


def _seconds(threads: int, kernel: Kernel, *arguments: int) -> float:
    launcher, times = Launcher(Workers(threads), 1 << 16), []
    for _ in range(5):
        launcher.launch(kernel.plain, threads, *arguments)
        start = time.perf_counter()
        launcher.flush()
        times.append(time.perf_counter() - start)
    launcher.close()
    return statistics.median(times)


def fma_peak(threads: int) -> float:
    """Floating-point operations a second."""
    data, repeats = np.zeros(256, np.float32), 20_000_000
    seconds = _seconds(threads, _fma_loop, data.ctypes.data, repeats)
    return threads * repeats * TILE_ROWS * PANEL * 2 / seconds


def bandwidth(threads: int) -> float:
    """Bytes read a second, at the best number of streams for each thread."""
    data = _two_gigabytes()
    count = len(data) // threads // 3072 * 3072
    runs = [_seconds(threads, _read_loop, data.ctypes.data, count, s) for s in (1, 2, 4, 6)]
    return 4 * count * threads / min(runs)


@functools.cache
def _two_gigabytes() -> np.ndarray:
    """Kept, because a virtual machine that hands freed memory back stalls whoever runs next."""
    return np.ones(1 << 29, np.float32)
