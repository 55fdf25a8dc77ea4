"""CUDA graphs: the launches of a forward pass, handed to the driver in one call."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from samebits.backends.cuda.attention import Plan
from samebits.backends.cuda.device_io import INTERPRETED, Indices

Input = Indices | torch.Tensor | Plan
Launches = Callable[[], torch.Tensor]


@dataclass(frozen=True)
class Recording:
    device: torch.device
    inputs: Sequence[Input]
    run: Launches

    def rerun(self, inputs: Sequence[Input]) -> torch.Tensor | None:
        for own, new in zip(self.inputs, inputs, strict=True):
            if isinstance(own, Plan) and isinstance(new, Plan):
                if not own.take_over(new, self.device):
                    return None
            elif isinstance(own, Indices) and isinstance(new, Indices):
                own.take_over(new, self.device)
            else:
                assert isinstance(own, torch.Tensor) and isinstance(new, torch.Tensor)
                own.copy_(new)
        return self.run()


class Recorder:
    """The graphs of one GPU. They never run at once, so they share one pool of memory."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._latest: torch.cuda.CUDAGraph | None = None  # a pool lasts as long as a graph uses it
        self._stream: torch.cuda.Stream | None = None  # the default one cannot be captured

    def record(self, work: Launches, inputs: Sequence[Input]) -> Recording:
        for each in inputs:  # a graph cannot copy from the host's pageable memory
            if isinstance(each, Plan):
                each.make_room(self._device)
            elif isinstance(each, Indices):
                each.on(self._device)
        return Recording(self._device, inputs, work if INTERPRETED else self._capture(work))

    def _capture(self, work: Launches) -> Launches:
        self._stream = self._stream or torch.cuda.Stream(self._device)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
            # Relaxed, since other threads, and this one's garbage collector, may call CUDA.
            pool = self._latest.pool() if self._latest else None
            graph.capture_begin(pool=pool, capture_error_mode="relaxed")
            try:
                result = work()
            finally:
                graph.capture_end()
        self._latest = graph

        def run() -> torch.Tensor:
            graph.replay()
            return result

        return run
