"""Reaching a Ray cluster, and sharing it out among engines."""

import contextlib
import importlib.util
import logging
import math
import os
from collections.abc import Iterator
from dataclasses import dataclass
from unittest import mock

from samebits.errors import InvalidRequestError, SamebitsError
from samebits.settings import EngineSettings

_LOCAL_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on every system, this keeps Ray on loopback
}
_LOCAL_STORE_BYTES = 2 << 30  # it holds only the rows in flight


@dataclass(frozen=True)
class Placement:
    actors: int
    cpus: float  # for each actor
    gpus: int

    def __str__(self) -> str:
        share = f"{self.gpus} GPU(s)" if self.gpus else f"{self.cpus:g} CPU(s)"
        return f"{self.actors} Ray actor(s), each with {share}"


@contextlib.contextmanager
def connect(address: str) -> Iterator[None]:
    """`local` starts a cluster of this machine alone. One that Python has joined is left open."""
    if importlib.util.find_spec("ray") is None:
        raise InvalidRequestError("Ray needs an extra: pip install 'samebits[ray]'", param="ray")
    if address.startswith("ray://"):
        raise InvalidRequestError(
            "Ray Data does not run through Ray Client (ray://). Start the job on a node of the "
            "cluster, with --ray auto",
            param="ray",
        )
    import ray

    if ray.is_initialized():
        yield
        return
    with mock.patch.dict(os.environ, _LOCAL_ENVIRONMENT if address == "local" else {}):
        try:
            if address == "local":
                _start_local()
            else:
                _join(address)
            yield
        finally:
            ray.shutdown()


def _start_local() -> None:
    import psutil
    import ray

    # Even with the dashboard and usage statistics off, Ray starts an API server, whose one task
    # then is to query the metadata addresses of three clouds. No option leaves it out.
    with (
        mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
        mock.patch("ray._private.node.Node.start_api_server"),
    ):
        ray.init(
            "local",
            include_dashboard=False,
            object_store_memory=min(_LOCAL_STORE_BYTES, psutil.virtual_memory().available // 8),
            logging_level=logging.ERROR,
            log_to_driver=False,
        )


def _join(address: str) -> None:
    import ray

    try:
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except (OSError, ValueError, RuntimeError) as error:
        raise SamebitsError(f"cannot join Ray at {address}: {error}", code="ray_failed") from None


def place(settings: EngineSettings, actors: int | None, nodes: list[dict[str, float]]) -> Placement:
    """By default an engine for each GPU, or else for each node. `nodes` are their resources."""
    device = settings.device
    gpus = len(device) if not isinstance(device, str) else int(device != "cpu")
    if device == "auto" and not any(node.get("GPU") for node in nodes):
        gpus = 0
    if gpus:
        room = sum(int(node.get("GPU", 0)) // gpus for node in nodes)
        if not (actors or room):
            raise InvalidRequestError(f"no node of the cluster has {gpus} GPU(s)", param="device")
        return Placement(actors or room, 0, gpus)
    cores = [node["CPU"] for node in nodes if node.get("CPU")]
    if not cores:
        raise InvalidRequestError("the cluster has no node with a CPU", param="ray")
    actors = actors or len(cores)
    share = min(cores) / math.ceil(actors / len(cores))
    share = min(share, settings.threads or share)
    return Placement(actors, math.floor(share) or math.floor(share * 100) / 100, 0)
