"""From a choice of GPUs to a back end that has passed its self-test."""

import functools
from collections.abc import Sequence

import torch

from samebits.backends.cuda import self_test
from samebits.backends.cuda.backend import CudaBackend
from samebits.backends.cuda.device_io import INTERPRETED
from samebits.backends.cuda.gpus import Gpu
from samebits.errors import CapacityError, SamebitsError
from samebits.quantised.formats import Format


def open_gpus(gpus: Sequence[Gpu], full_precision: bool) -> CudaBackend:
    if INTERPRETED:
        return CudaBackend(gpus, torch.float32 if full_precision else torch.float16)
    dtype = torch.float32 if full_precision else torch.bfloat16

    def check(kind: Format | None) -> None:
        for gpu in gpus:
            require_self_test(gpu, dtype, kind)

    check(None)
    return CudaBackend(gpus, dtype, check_format=check)


@functools.cache
def require_self_test(gpu: Gpu, dtype: torch.dtype, kind: Format | None = None) -> None:
    """A pass is remembered for the life of the process. Each quantised format has binaries of its
    own, which are tested when a model first needs them."""
    subject = f" for {kind} weights" if kind else ""

    def refusal(cause: str) -> SamebitsError:
        return SamebitsError(
            f"{gpu.device} ({gpu.name}) failed its self-test{subject}: {cause}. Use device='cpu', "
            "and please report this with your versions of torch, Triton and the driver",
            code="self_test_failed",
        )

    try:
        faults = self_test.find_faults(gpu, dtype, kind)
    except CapacityError:
        raise
    except Exception as error:  # Triton has many ways to fail, such as finding no C compiler
        raise refusal(f"a kernel could not run ({type(error).__name__}: {error})") from error
    if faults:
        raise refusal("; ".join(faults))
