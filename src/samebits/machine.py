"""The cores and memory that this process may use, container limits included."""

import math
import os
from pathlib import Path

import psutil

_CGROUP = Path("/sys/fs/cgroup")


def usable_cores(cgroup: Path = _CGROUP) -> int:
    """Physical cores, since a second hardware thread shares the first one's FMA units."""
    limits = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    quota = _numbers(cgroup / "cpu.max") or (
        _numbers(cgroup / "cpu/cpu.cfs_quota_us") + _numbers(cgroup / "cpu/cpu.cfs_period_us")
    )
    if len(quota) == 2:  # an unlimited quota reads "max" or "-1", which leaves only the period
        limits.append(math.ceil(quota[0] / quota[1]))
    return max(1, min(limits))


def free_memory(cgroup: Path = _CGROUP) -> int:
    """Bytes that this process could still allocate."""
    free = psutil.virtual_memory().available + psutil.swap_memory().free
    for limit in _numbers(cgroup / "memory.max") + _numbers(
        cgroup / "memory/memory.limit_in_bytes"
    ):
        # The group's own usage counts file pages that it would give back, so ours stands in.
        free = min(free, limit - psutil.Process().memory_info().rss)
    return max(0, free)


def gigabytes(size: int) -> str:
    return f"{size / 1e9:,.1f} GB"


def _numbers(path: Path) -> list[int]:
    try:
        return [int(word) for word in path.read_text(encoding="ascii").split() if word.isdecimal()]
    except OSError:
        return []
