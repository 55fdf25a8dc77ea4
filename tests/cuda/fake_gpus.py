"""GPUs that exist only as descriptions. Tensors on them have shapes and devices but no values."""

import contextlib
import sys
import warnings
from dataclasses import dataclass, field
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode

triton = pytest.importorskip("triton", reason="Triton is made for Linux only")
if triton.knobs.runtime.interpret:
    pytest.skip("needs Triton's compiler: unset TRITON_INTERPRET", allow_module_level=True)

from samebits import device as backends  # noqa: E402
from samebits.device.cuda import gpus, opening, sampling  # noqa: E402


@dataclass
class Card:
    name: str = "NVIDIA H100"
    free: float = 80e9
    major: int = 9
    minor: int = 0
    held: bool = False  # exclusively, by another process


@dataclass
class Launch:
    kernel: triton.JITFunction
    args: tuple
    named: dict
    grid: tuple
    device: torch.device  # the thread's current one, on which Triton would launch


@dataclass
class Machine:
    """The part of `torch.cuda` that the back end uses, and a record of what reached it."""

    cards: list[Card]
    current: torch.device | None = None
    launches: list[Launch] = field(default_factory=list)
    downloads: list[torch.Size] = field(default_factory=list)
    self_tested: list[torch.device] = field(default_factory=list)
    tested_formats: set[tuple] = field(default_factory=set)
    answered: set[tuple] = field(default_factory=set)
    contexts: set[int] = field(default_factory=set)
    taken: float = 0  # by this process, on each card

    def require_self_test(self, gpu, dtype, kind, portable):
        if kind:
            self.tested_formats.add((gpu.device, kind))
        else:
            self.self_tested.append(gpu.device)

    def gives_known_answers(self, gpu, dtype, subject):
        self.answered.add((gpu.device, str(subject)))
        return True

    def is_available(self):
        return bool(self.cards)

    def device_count(self):
        return len(self.cards)

    def get_device_properties(self, index):
        return SimpleNamespace(**vars(self.cards[index]), uuid=index, total_memory=80e9)

    def memory_reserved(self, device):
        return self.taken

    memory_allocated = memory_reserved

    def mem_get_info(self, device):
        if not self.cards[device.index].free or self.cards[device.index].held:
            raise RuntimeError("CUDA error: out of memory, or busy")
        self.contexts.add(device.index)
        return int(self.cards[device.index].free), 0

    def empty_cache(self):
        pass

    def current_stream(self, device):
        return SimpleNamespace(synchronize=lambda: None)

    @contextlib.contextmanager
    def device(self, device):
        self.current = device
        yield
        self.current = None


def install(monkeypatch, cards, cuda_version="12.8"):
    machine = Machine(list(cards))
    stand_in = SimpleNamespace(
        cuda=machine,
        device=torch.device,
        version=SimpleNamespace(cuda=cuda_version),
        __version__=torch.__version__,
    )
    nvml = SimpleNamespace(
        NVML_COMPUTEMODE_DEFAULT=0,
        nvmlInit=lambda: None,
        nvmlDeviceGetHandleByUUID=lambda uuid: cards[int(uuid.removeprefix("GPU-"))],
        nvmlDeviceGetComputeMode=lambda card: 3 * card.held,
        nvmlDeviceGetComputeRunningProcesses=lambda card: ["another"] * card.held,
        nvmlDeviceGetMemoryInfo=lambda card: card,
    )
    monkeypatch.setitem(sys.modules, "pynvml", nvml)
    monkeypatch.setattr(gpus, "torch", stand_in)
    monkeypatch.setattr(backends, "count_gpus", lambda: len(cards))
    monkeypatch.setattr(opening, "require_self_test", machine.require_self_test)
    monkeypatch.setattr(opening, "gives_known_answers", machine.gives_known_answers)
    return machine


@contextlib.contextmanager
def running(cards):
    """Kernel launches on this thread are recorded instead of run. Downloads give zeros."""
    with pytest.MonkeyPatch.context() as monkeypatch, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Accessing the data pointer of FakeTensor")
        machine = install(monkeypatch, cards)

        def record(kernel, *args, grid, warmup, **named):
            machine.launches.append(Launch(kernel, args, named, grid, machine.current))

        def download(x):
            machine.downloads.append(x.shape)
            return np.zeros(x.shape, np.int32)

        monkeypatch.setattr(torch.cuda, "device", machine.device)
        monkeypatch.setattr(triton.JITFunction, "run", record)
        monkeypatch.setattr(sampling, "download", download)
        # The method asks for the CUDA runtime before it dispatches; the operator does not.
        monkeypatch.setattr(
            FakeTensor, "copy_", lambda *args, **named: torch.ops.aten.copy_(*args, **named)
        )
        with FakeTensorMode(allow_non_fake_inputs=True):
            yield machine
