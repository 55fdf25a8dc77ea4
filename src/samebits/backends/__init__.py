"""The devices that can run a model."""

from samebits.backends.protocol import Backend
from samebits.checks import brief
from samebits.errors import InvalidRequestError
from samebits.settings import EngineSettings


def open_backend(settings: EngineSettings, weight_bytes: int) -> Backend:
    """The back end that `settings.device` asks for, for a model of this size."""
    if settings.device not in ("auto", "cpu"):
        raise InvalidRequestError(
            f"device must be 'auto' or 'cpu', not {brief(settings.device)}", param="device"
        )
    from samebits.backends.cpu.backend import CpuBackend  # importing Numba takes a while

    return CpuBackend(settings.threads, settings.full_precision)
