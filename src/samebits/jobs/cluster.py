"""Reaching a Ray cluster, and sharing it out among engines."""

import contextlib
import importlib.util
import logging
import math
import os
import socket
from collections.abc import Iterator
from dataclasses import dataclass

from samebits.errors import InvalidRequestError, SamebitsError
from samebits.settings import EngineSettings

_LOOPBACK = "127.0.0.1"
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
        message = "Ray needs an extra. In the clone of samebits, run: pip install '.[ray]'"
        raise InvalidRequestError(message, param="ray")
    if address.startswith("ray://"):
        raise InvalidRequestError(
            "a job does not run through Ray Client (ray://). Start it on a node of the cluster, "
            "with --ray auto",
            param="ray",
        )
    import ray

    if ray.is_initialized():
        yield
        return
    with _kept_to_this_machine() if address == "local" else contextlib.nullcontext():
        try:
            if address == "local":
                _start_local()
            else:
                _join(address)
            yield
        finally:
            ray.shutdown()


@contextlib.contextmanager
def _kept_to_this_machine() -> Iterator[None]:
    # Ray's own processes read the environment. This one may have read it long ago, on importing
    # Ray, and `ray.init` has no option for it: it replaces a loopback address with a public one.
    from ray._private import ray_constants

    was_enabled, ray_constants.ENABLE_RAY_CLUSTER = ray_constants.ENABLE_RAY_CLUSTER, False
    before = {name: os.environ[name] for name in _LOCAL_ENVIRONMENT if name in os.environ}
    os.environ.update(_LOCAL_ENVIRONMENT)
    try:
        yield
    finally:
        ray_constants.ENABLE_RAY_CLUSTER = was_enabled
        for name in _LOCAL_ENVIRONMENT:
            del os.environ[name]
        os.environ.update(before)


def _start_local() -> None:
    import psutil
    import ray

    # Even with the dashboard and usage statistics off, Ray starts an API server, whose one task
    # then is to query the metadata addresses of three clouds. Given a taken port, it does without.
    with socket.socket() as taken:
        if exclusive := getattr(socket, "SO_EXCLUSIVEADDRUSE", None):  # or Windows shares the port
            taken.setsockopt(socket.SOL_SOCKET, exclusive, 1)
        taken.bind((_LOOPBACK, 0))
        taken.listen()
        ray.init(
            "local",
            include_dashboard=False,
            dashboard_host=_LOOPBACK,
            dashboard_port=taken.getsockname()[1],
            object_store_memory=min(_LOCAL_STORE_BYTES, psutil.virtual_memory().available // 8),
            logging_level=logging.CRITICAL,  # the taken port is logged as an error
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
