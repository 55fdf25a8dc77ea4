"""A job's engines as a Ray Data actor pool.

The driver feeds parcels of tasks into a queue, which is the dataset's source. Ray Data deals them
to the actors, and repeats those of an actor that dies. The driver matches what comes back.
"""

import contextlib
import functools
import gc
import itertools
import logging
import math
import os
import pickle
import queue
import threading
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import pyarrow
import ray
import ray.data
from ray.util.queue import Queue

from samebits.checkpoint.fingerprint import Fingerprint
from samebits.errors import SamebitsError
from samebits.jobs.answers import Answer, Answerer, Deliver, Task, answer_all
from samebits.jobs.cluster import place
from samebits.jobs.dataset import Dataset
from samebits.jobs.manifest import engine_changes, refusal
from samebits.jobs.settings import JobSettings
from samebits.machine import usable_cores
from samebits.pipeline import Pipeline
from samebits.settings import EngineSettings
from samebits.streaming import POLL_SECONDS

_PARCEL_ROWS = 16
_LINGER_SECONDS = 0.02  # for more rows to join a parcel
_SEQUENCES = {False: 48, True: 256}  # a guess at an engine's batch, without and with GPUs
_CLOSING_SECONDS = 5
_START = b"start"


class Actors:
    """`Engines` on a cluster that this process has joined."""

    def __init__(
        self,
        model: str | os.PathLike[str],
        settings: EngineSettings,
        dataset: Dataset,
        count: int | None,
    ) -> None:
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]  # type: ignore[no-untyped-call]
        self.placement = placement = place(settings, count, nodes)
        sequences = settings.max_num_seqs or _SEQUENCES[placement.gpus > 0]
        self._parcel_rows = min(_PARCEL_ROWS, sequences)
        parcels = -(-2 * sequences // self._parcel_rows)  # at each actor at once
        self.capacity = placement.actors * (parcels + 1) * self._parcel_rows
        self.fingerprint = Fingerprint()  # the first actor's, which all others must share

        self._waiting: queue.SimpleQueue[tuple[Task, Deliver] | None] = queue.SimpleQueue()
        self._sent: dict[int, list[Deliver]] = {0: []}
        self._lock = threading.Lock()  # over `_sent` and `_failure`
        self._failure: BaseException | None = None
        self._is_ready = threading.Event()

        # On the driver's node, where only the driver's own death can take them.
        here = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
        self._feed = Queue(actor_options={"num_cpus": 0, "label_selector": here})
        self._feed.put_nowait(_START)
        folder = Path(model).expanduser()
        name = str(folder.resolve()) if folder.is_dir() else model
        with _streaming_context():
            self._results = (
                ray.data.from_items([0])  # reading would need a CPU, and the actors take them all
                .map_batches(
                    functools.partial(_drain, self._feed),
                    batch_size=None,
                    batch_format="pyarrow",
                    num_cpus=0,
                    label_selector=here,
                )
                .map_batches(
                    JobActor,
                    fn_constructor_args=[name, settings, dataset.settings, dataset.is_openai],
                    batch_size=1,
                    batch_format="pyarrow",
                    compute=ray.data.ActorPoolStrategy(
                        size=placement.actors,
                        max_tasks_in_flight_per_actor=parcels,
                        max_concurrent_calls_per_actor=parcels,
                        enable_true_multi_threading=True,
                    ),
                    num_cpus=placement.cpus,
                    num_gpus=placement.gpus,
                )
            )
        self._threads = [
            threading.Thread(target=self._guarded, args=[work], daemon=True)
            for work in (self._send, self._receive)
        ]
        for thread in self._threads:
            thread.start()

    def wait_until_ready(self) -> None:
        """Until the first engine has loaded."""
        while not self._is_ready.wait(POLL_SECONDS):
            pass
        if self._failure:
            raise self._failure

    def start(self, task: Task, deliver: Deliver) -> None:
        self._waiting.put((task, deliver))

    def close(self) -> None:
        self._fail(SamebitsError("the job has stopped", code="closed"))
        self._waiting.put(None)
        for thread in self._threads:
            thread.join(_CLOSING_SECONDS)
        self._feed.shutdown(force=True)
        del self._results  # Ray ends an actor, and frees its GPU, once nothing refers to it
        gc.collect()

    def _send(self) -> None:
        self._feed.put(pickle.dumps((0, [])))  # an empty parcel asks for the fingerprint
        for number, parcel in enumerate(self._parcels(), 1):
            delivers = [deliver for _, deliver in parcel]
            with self._lock:
                if self._failure:
                    for deliver in delivers:
                        deliver(self._failure)
                    continue
                self._sent[number] = delivers
            self._guarded(self._feed.put, pickle.dumps((number, [task for task, _ in parcel])))
        self._feed.put(None)

    def _parcels(self) -> Iterator[list[tuple[Task, Deliver]]]:
        while first := self._waiting.get():
            parcel = [first]
            with contextlib.suppress(queue.Empty):
                while len(parcel) < self._parcel_rows:
                    if (item := self._waiting.get(timeout=_LINGER_SECONDS)) is None:
                        return
                    parcel.append(item)
            yield parcel

    def _receive(self) -> None:
        tables = self._results.iter_batches(
            batch_size=None, batch_format="pyarrow", prefetch_batches=0
        )
        for parcel in itertools.chain.from_iterable(map(_unpack, tables)):
            number, fingerprint, outcomes = parcel
            if isinstance(fingerprint, BaseException):
                raise fingerprint
            self.fingerprint = self.fingerprint or fingerprint
            self._is_ready.set()
            if fingerprint != self.fingerprint:
                raise refusal(
                    "an actor's engine differs from the job's: "
                    f"{engine_changes(self.fingerprint.parts, fingerprint.parts)}. Every node "
                    "needs the same model files, libraries and kind of device",
                    code="fingerprint_changed",
                )
            with self._lock:
                delivers = self._sent.pop(number, [])
            for deliver, outcome in zip(delivers, outcomes, strict=False):
                deliver(outcome)
        raise SamebitsError("Ray ended the job early", code="ray_failed")

    def _guarded(self, work: Callable[..., None], *arguments: object) -> None:
        try:
            work(*arguments)
        except SamebitsError as error:
            self._fail(error)
        except Exception as error:
            reason = str(error).strip().rpartition("\n")[2] or type(error).__name__
            self._fail(SamebitsError(f"Ray failed: {reason}", code="ray_failed"))

    def _fail(self, error: BaseException) -> None:
        with self._lock:
            self._failure = self._failure or error
            while self._sent:
                for deliver in self._sent.popitem()[1]:
                    deliver(self._failure)
        self._is_ready.set()


class JobActor:
    """Failures return as data: Ray would wrap an exception in a traceback from another machine."""

    def __init__(
        self, model: str, engine: EngineSettings, settings: JobSettings, is_openai: bool
    ) -> None:
        self._answerer: Answerer | SamebitsError
        try:
            self._answerer = Answerer(open_pipeline(model, engine), settings)
            if not is_openai:
                self._answerer.check_settings()
        except SamebitsError as error:
            self._answerer = error

    def __call__(self, table: Any) -> Any:
        [(number, tasks)] = _unpack(table)
        if isinstance(self._answerer, SamebitsError):
            return _pack(pickle.dumps((number, self._answerer, [])))
        outcomes: list[Answer | BaseException] = answer_all(self._answerer, tasks)
        return _pack(pickle.dumps((number, self._answerer.fingerprint, outcomes)))


def open_pipeline(model: str | os.PathLike[str], settings: EngineSettings) -> Pipeline:
    """Inside an actor, the engine keeps to the CPUs that Ray gave it."""
    context = ray.get_runtime_context() if ray.is_initialized() else None
    if context and settings.threads is None and context.get_actor_id():
        cpus = math.ceil(context.get_assigned_resources().get("CPU", 0))  # type: ignore[no-untyped-call]
        settings = replace(settings, threads=min(cpus, usable_cores()) or None)
    return Pipeline(model, settings)


def _drain(feed: Queue, _: object) -> Iterator[Any]:
    if feed.empty() or feed.get() != _START:  # this is a retry, which would miss what was taken
        raise RuntimeError("the task that feeds the actors died")
    while (parcel := feed.get()) is not None:
        yield _pack(parcel)


def _pack(parcel: bytes) -> Any:
    return pyarrow.table({"parcel": pyarrow.array([parcel], pyarrow.large_binary())})


def _unpack(table: Any) -> list[Any]:
    return [pickle.loads(parcel) for parcel in table["parcel"].to_pylist()] if len(table) else []


@contextlib.contextmanager
def _streaming_context() -> Iterator[None]:
    """A dataset copies the context that it is made under, so the caller's own is left alone."""
    context = ray.data.DataContext.get_current().copy()
    context.target_max_block_size = 1  # each parcel moves on at once, as a block of its own
    context.execution_options.preserve_order = False
    context.enable_progress_bars = context.print_on_execution_start = False
    for handler in logging.getLogger("ray.data").handlers:
        if handler.name == "console":  # Ray's log files still get everything
            handler.setLevel(logging.CRITICAL)
    with ray.data.DataContext.current(context):
        yield
