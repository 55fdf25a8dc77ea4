"""Which GPUs to use, and where on them each part of a model goes."""

import bisect
import contextlib
import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from samebits.device.cuda.device_io import INTERPRETED
from samebits.errors import InvalidRequestError
from samebits.util import machine

_WORKING_BYTES = 1 << 30  # of each GPU, kept for the activations of a step
_CONTEXT_BYTES = 600_000_000  # about what a process takes of a GPU by using it at all
_HEADROOM = 1.15  # "auto" takes another GPU rather than leave a cache less than this allows


@dataclass(frozen=True)
class Gpu:
    device: torch.device
    name: str
    capability: tuple[int, int]
    ceiling: int | None = None  # for the memory that torch holds on it, if the caller set a share

    def free_memory(self) -> int:
        if INTERPRETED:
            return machine.free_memory()
        with torch.cuda.device(self.device):
            torch.cuda.empty_cache()
        return self.usable(torch.cuda.mem_get_info(self.device)[0])

    def usable(self, free: int) -> int:
        """What weights and caches may take of so many free bytes."""
        if self.ceiling is not None:
            free = min(free, self.ceiling - torch.cuda.memory_reserved(self.device))
        return max(free - _WORKING_BYTES, 0)

    def driver(self) -> str | None:
        """Its version, if NVML can tell."""
        if INTERPRETED:
            return f"NumPy {np.__version__}"
        with contextlib.suppress(Exception):  # NVML is absent
            import pynvml

            pynvml.nvmlInit()
            return str(pynvml.nvmlSystemGetDriverVersion())
        return None

    def synchronize(self) -> None:
        """Waiting for the whole device would break a graph that another model is capturing."""
        if not INTERPRETED:
            torch.cuda.current_stream(self.device).synchronize()


class Layout:
    """Consecutive layers on each GPU, in proportion to the memory that it had free at the start."""

    def __init__(self, gpus: Sequence[Gpu]) -> None:
        self.gpus = gpus
        sizes = [max(gpu.free_memory(), 1) for gpu in gpus]
        self._shares = [size / sum(sizes) for size in sizes]
        self._borders = list(itertools.accumulate(self._shares[:-1]))

    def device_at(self, depth: float) -> torch.device:
        return self.gpus[bisect.bisect_right(self._borders, depth)].device

    def free_memory(self) -> int:
        """What can still be spread over the depths evenly, before one GPU is full."""
        pairs = zip(self.gpus, self._shares, strict=True)
        return int(min(gpu.free_memory() / share for gpu, share in pairs))


def named_gpus(indices: Sequence[int], share: float | None = None) -> list[Gpu]:
    if INTERPRETED:
        return [Gpu(torch.device("cpu"), "Triton interpreter", (0, 0)) for _ in indices]
    visible = _visible_gpus(share)
    if max(indices) >= len(visible):
        present = ", ".join(f"{gpu.device} ({gpu.name})" for gpu in visible)
        raise unusable(f"there is no cuda:{max(indices)}, only {present}")
    gpus = [visible[index] for index in indices]
    for gpu in gpus:
        if not _is_supported(gpu):
            raise _too_old(gpu)
        if gpu.name != gpus[0].name:
            raise unusable(
                f"{gpus[0].device} ({gpus[0].name}) and {gpu.device} ({gpu.name}) are of different "
                "types, so results would depend on where each layer fell"
            )
    return gpus


def gpus_for(weight_bytes: int, share: float | None = None) -> list[Gpu]:
    """The fewest GPUs of one type that hold the model and a useful cache, or at least the model."""
    visible = _visible_gpus(share)
    free = {gpu: _room_on(gpu) for gpu in visible if _is_supported(gpu)}
    if not free:
        raise _too_old(visible[0])
    roomiest = sorted(free, key=lambda gpu: -free[gpu])
    choices = [  # each GPU with the roomier ones of its type
        [gpu for gpu in roomiest[: place + 1] if gpu.name == last.name]
        for place, last in enumerate(roomiest)
    ]
    room = [sum(free[gpu] for gpu in choice) for choice in choices]
    if weight_bytes > max(room):
        raise unusable(
            f"the weights take {machine.gigabytes(weight_bytes)}, but only "
            f"{machine.gigabytes(max(room))} is free on GPUs of one type"
            + ("" if share is None else f", with gpu_memory_utilization at {share}")
        )
    wanted = min(weight_bytes * _HEADROOM, max(room))
    fewest = min((c for c, size in zip(choices, room, strict=True) if size >= wanted), key=len)
    return [gpu for gpu in visible if gpu in fewest]


def unusable(reason: str) -> InvalidRequestError:
    return InvalidRequestError(reason, param="device")


def _visible_gpus(share: float | None) -> list[Gpu]:
    """`share` of each one's memory comes on top of what this process, as a trainer, holds now."""
    if torch.version.cuda is None:
        raise unusable(
            f"torch {torch.__version__} was built without CUDA. Install a CUDA build of torch"
        )
    if not torch.cuda.is_available():
        raise unusable(
            f"torch {torch.__version__} cannot reach the GPU. Check that the NVIDIA driver "
            f"supports CUDA {torch.version.cuda}"
        )
    gpus = []
    for index in range(torch.cuda.device_count()):
        device, card = torch.device("cuda", index), torch.cuda.get_device_properties(index)
        ceiling = None
        if share is not None:
            ceiling = torch.cuda.memory_allocated(device) + int(share * card.total_memory)
        gpus.append(Gpu(device, card.name, (card.major, card.minor), ceiling))
    return gpus


def _room_on(gpu: Gpu) -> int:
    """NVML can tell without leaving a context on the GPU, which asking CUDA does."""
    if not torch.cuda.memory_reserved(gpu.device):  # else this process has one there already
        with contextlib.suppress(Exception):  # NVML is absent, or does not know a MIG slice
            import pynvml

            pynvml.nvmlInit()
            uuid = torch.cuda.get_device_properties(gpu.device.index).uuid
            card = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{uuid}")
            shared = pynvml.nvmlDeviceGetComputeMode(card) == pynvml.NVML_COMPUTEMODE_DEFAULT
            if shared or not pynvml.nvmlDeviceGetComputeRunningProcesses(card):
                free: int = pynvml.nvmlDeviceGetMemoryInfo(card).free
                return gpu.usable(free - _CONTEXT_BYTES)
    try:
        return gpu.free_memory()
    except RuntimeError:  # another process has filled it, or holds it exclusively
        return 0


def _is_supported(gpu: Gpu) -> bool:
    return gpu.capability >= (8, 0)


def _too_old(gpu: Gpu) -> InvalidRequestError:
    major, minor = gpu.capability
    return unusable(
        f"{gpu.device} ({gpu.name}) has compute capability {major}.{minor}, and bfloat16 tensor "
        "cores need 8.0 (Ampere) or later"
    )
