"""The cores and memory that this process may use, within the limits of Docker, Slurm or systemd."""

import math
import mmap
import os
import weakref
from collections.abc import Iterator
from pathlib import Path

import psutil

_CGROUP = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")
_mapped: weakref.WeakKeyDictionary[mmap.mmap, int] = weakref.WeakKeyDictionary()


def usable_cores(cgroup: Path = _CGROUP) -> int:
    """Physical cores, since a second hardware thread shares the first one's FMA units."""
    limits = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    for group in _groups(cgroup, "cpu"):
        quota = _numbers(group, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
        if len(quota) == 2:  # an unlimited quota reads "max" or "-1", which leaves only the period
            limits.append(math.ceil(quota[0] / quota[1]))
    return max(1, min(limits))


def free_memory(cgroup: Path = _CGROUP) -> int:
    """Bytes that this process could still allocate. Swap is no use: a step reads every weight."""
    mapped = sum(_mapped.copy().values())
    free = psutil.virtual_memory().available - mapped
    for group in _groups(cgroup, "memory"):
        for limit in _numbers(group, "memory.max", "memory.limit_in_bytes"):
            free = min(free, limit - _held_by(group, mapped))
    return max(0, free)


def count_as_held(mapping: mmap.mmap) -> None:
    """The system counts a mapped file's pages as free, but these are read all the time."""
    _mapped[mapping] = len(mapping)


def gigabytes(size: int) -> str:
    return f"{size / 1e9:,.1f} GB"


def _held_by(group: Path, mapped: int) -> int:
    """By all its processes. Its reported usage also counts file pages that it would give back."""
    words = _read(group / "memory.stat").split()
    sizes = dict(zip(words[::2], words[1::2], strict=False))
    names = ("total_rss", "total_shmem") if "total_rss" in sizes else ("anon", "shmem")
    own: int = psutil.Process().memory_info().rss
    return max(sum(int(sizes.get(name, 0)) for name in names) + mapped, own)


def _groups(cgroup: Path, controller: str) -> Iterator[Path]:
    """This process's control group and those above it, under cgroup v2 and v1. Each may limit."""
    for line in _read(_MEMBERSHIP).splitlines() or ["0::/"]:
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            mount = cgroup / controller if controllers else cgroup
            yield from (mount / each for each in (group, *group.parents))


def _numbers(group: Path, *files: str) -> list[int]:
    return [int(word) for file in files for word in _read(group / file).split() if word.isdecimal()]


def _read(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""
