"""A device's threads and memory, and each model's share of them."""

import contextlib
import threading
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from samebits.device import count_gpus, open_backend
from samebits.device.protocol import Backend
from samebits.errors import CapacityError
from samebits.settings import EngineSettings, round_count
from samebits.util.machine import gigabytes
from samebits.util.validation import check_integer, field_error


class Device:
    """A processor or some GPUs. Models that get it as their `device` take turns on its threads, and
    their weights and caches together keep within `memory`: a number of bytes, as in `"8G"`."""

    _budget_name = "the Device's memory"

    def __init__(
        self, name: Any = "auto", *, threads: int | None = None, memory: int | str | None = None
    ) -> None:
        self._own = EngineSettings(device=name, threads=threads)
        self._budget = None if memory is None else check_integer("memory", round_count(memory), 1)
        self._shares: list[Share] = []
        self._workers: Callable[[], object] = lambda: None  # the CPU's, while a model has them
        self._lock = threading.Lock()

    def open(
        self,
        settings: EngineSettings,
        size: Callable[[bool], int],
        portable: bool,
        most: int | None = None,
    ) -> "Share":
        """For weights of `size(is_halved)` bytes. A GPU's own arithmetic halves float32 ones."""
        if settings.threads not in (None, self._own.threads):
            raise field_error("threads", "cannot go with a Device, which has its own")
        settings = replace(settings, device=self._own.device, threads=self._own.threads)
        is_halved = not (settings.full_precision or portable)
        with self._lock:
            backend = open_backend(settings, size(is_halved), portable, self._workers())
            self._workers = getattr(backend, "workers", self._workers)
            share = Share(self, backend, most)
            if share.is_cpu and not count_gpus():  # "auto" need not choose, and say so, again
                self._own = replace(self._own, device="cpu")
            needed, free = size(is_halved and not share.is_cpu), share.free_memory()
            if needed <= free:
                share.weight_bytes = needed
                self._shares.append(share)
                return share
        backend.close()
        is_capped = settings.gpu_memory_utilization is not None and not share.is_cpu
        limit = self._budget_name if self._budget else "gpu_memory_utilization" * is_capped
        raise CapacityError(
            f"it has {gigabytes(needed)} of weights, but only {gigabytes(free)} of memory is free. "
            f"{f'Raise {limit}, or use' if limit else 'Use'} a smaller or quantised model, or a "
            "larger machine"
        )

    def has_free(self, size: int) -> bool:
        """Wherever its models are, and whatever the budget."""
        return all(size <= each.backend.free_memory() for each in self._shares.copy())


def is_cpu(backend: Backend) -> bool:
    """Its identity cannot tell, since a GPU with the CPU's bits has the CPU's."""
    return hasattr(backend, "workers")


@dataclass(eq=False)
class Share:
    """One model's back end, and the memory that counts as its own."""

    device: Device
    backend: Backend
    most_bytes: int | None = None  # its own limit, within the device's
    weight_bytes: int = 0
    cache_bytes: int = 0

    @property
    def is_cpu(self) -> bool:
        return is_cpu(self.backend)

    @property
    def has_neighbours(self) -> bool:
        return len(self.device._shares) > 1

    @property
    def taken_bytes(self) -> int:
        return self.weight_bytes + self.cache_bytes

    def free_memory(self) -> int:
        free = self.backend.free_memory()
        if (budget := self.device._budget) is not None:
            free = min(free, budget - sum(each.taken_bytes for each in self.device._shares.copy()))
        if (most := self.most_bytes) is not None:
            free = min(free, most - self.taken_bytes)
        return max(free, 0)

    def close(self) -> None:
        self.backend.close()
        with contextlib.suppress(ValueError):
            self.device._shares.remove(self)
