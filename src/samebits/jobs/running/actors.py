"""A job's engines as Ray actors. Each row is one call, which Ray repeats if its actor dies."""

import asyncio
import functools
import math
import os
import threading
from collections import deque
from concurrent.futures import Future
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayActorError, RayTaskError

from samebits.checkpoint.fingerprint import Fingerprint
from samebits.errors import InvalidRequestError, SamebitsError
from samebits.jobs.inputs.dataset import Dataset
from samebits.jobs.inputs.rows import Row
from samebits.jobs.results.manifest import engine_changes, refusal
from samebits.jobs.running.answers import Answer, Answerer, Deliver
from samebits.jobs.running.cluster import place
from samebits.jobs.settings import JobSettings
from samebits.runtime.streaming import POLL_SECONDS
from samebits.runtime.variant import Variant, load_variant
from samebits.settings import NO_MMPROJ, EngineSettings
from samebits.util.machine import usable_cores

_MAX_CALLS = 100_000  # at one actor; the driver sends no more than the engine has room for
_TRIES = 3  # of one call, if its actor dies each time


class Actors:
    """`Engines` on a cluster that this process has joined. Rows go to actors that have loaded.

    A row that kills its actor takes the others there with it. So rows that have used up their
    tries become suspects, which run one at a time. One that still kills it gets an error record.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        settings: EngineSettings,
        dataset: Dataset,
        count: int | None,
    ) -> None:
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]  # type: ignore[no-untyped-call]
        self.placement = place(settings, count, nodes)
        self.fingerprint = Fingerprint()  # the first actor's, which all others must share
        self.adapters: dict[str, Fingerprint] = {}  # and its adapters'
        self.in_force: dict[str, Any] = {}
        self._capacity = self._running = 0
        self._suspects: deque[tuple[Row, Deliver]] = deque()  # the first stays while it runs
        self._room: dict[Any, int] = {}  # by actor: how many more rows keep it busy
        self._lock = threading.RLock()  # a reply that has come calls back at once
        self._is_closed = False
        self._failure: BaseException | None = None  # of an actor's start
        self._is_ready = threading.Event()

        name = _from_anywhere(os.fspath(model))
        if settings.tokenizer:
            settings = replace(settings, tokenizer=_from_anywhere(settings.tokenizer))
        if settings.mmproj and settings.mmproj != NO_MMPROJ:
            settings = replace(settings, mmproj=_from_anywhere(settings.mmproj))
        if settings.draft_model:
            settings = replace(settings, draft_model=_from_anywhere(settings.draft_model))
        job, folder = dataset.settings, dataset.folder.absolute()
        modules = {key: _from_anywhere(each) for key, each in (job.lora_modules or {}).items()}
        job = replace(job, lora=job.lora and _from_anywhere(job.lora), lora_modules=modules)
        kind = ray.remote(EngineActor).options(
            num_cpus=self.placement.cpus,
            num_gpus=self.placement.gpus,
            scheduling_strategy="SPREAD",
            max_restarts=-1,
            max_task_retries=_TRIES - 1,
            max_concurrency=_MAX_CALLS,
        )
        self._actors: list[Any] = [
            kind.remote(name, settings, (job, dataset.is_openai, folder, dataset.adapters))
            for _ in range(self.placement.actors)
        ]
        for actor in self._actors:
            loaded = actor.capacity.remote().future()
            loaded.add_done_callback(functools.partial(self._enlist, actor))

    def wait_until_ready(self) -> None:
        """Until the first engine has loaded."""
        while not self._is_ready.wait(POLL_SECONDS):
            pass
        if self._failure:
            raise self._failure

    @property
    def capacity(self) -> int:
        return 0 if self._suspects else self._capacity

    def start(self, row: Row, deliver: Deliver) -> None:
        if self._failure:
            deliver(self._failure)
            return
        with self._lock:
            if self._suspects:  # its images were being fetched, and it must wait its turn
                self._suspects.append((row, deliver))
            else:
                self._send(row, deliver, is_alone=False)

    def _send(self, row: Row, deliver: Deliver, is_alone: bool) -> None:
        """The caller holds the lock."""
        actor = max(self._room, key=self._room.__getitem__)
        self._room[actor] -= 1
        self._running += 1

        def on_reply(reply: Future[Any]) -> None:
            has_died = isinstance(reply.exception(), RayActorError) and not self._is_closed
            with self._lock:
                self._room[actor] += 1
                self._running -= 1
                if is_alone:
                    self._suspects.popleft()
                if has_died and not is_alone:
                    self._suspects.append((row, deliver))
                elif has_died and not row.error:
                    self._suspects.appendleft((_as_killer(row), deliver))
                else:
                    deliver(self._read(reply, row.adapter))
                if self._suspects and not self._running and not self._is_closed:
                    self._send(*self._suspects[0], is_alone=True)

        actor.answer.remote(row).future().add_done_callback(on_reply)

    def close(self) -> None:
        self._is_closed = True
        for actor in self._actors:
            ray.kill(actor)

    def _enlist(self, actor: Any, reply: Future[Any]) -> None:
        with self._lock:
            if isinstance(loaded := self._read(reply), BaseException):
                self._failure = self._failure or loaded
            else:
                capacity, adapters, in_force = loaded
                if not self._room:
                    self.adapters, self.in_force = adapters, in_force
                self._room[actor] = capacity
                self._capacity += capacity
        self._is_ready.set()

    def _read(self, reply: Future[Any], adapter: str | None = None) -> Any:
        """What an actor gave, or the exception that stops the job."""
        if error := reply.exception():
            if isinstance(error, RayTaskError) and isinstance(error.cause, SamebitsError):
                return error.cause  # without the traceback from another machine
            reason = str(error).strip().rpartition("\n")[2] or type(error).__name__
            return SamebitsError(f"Ray failed: {reason}", code="ray_failed")
        fingerprint, value = reply.result()  # in every reply: an actor may restart on another node
        self.fingerprint = self.fingerprint or fingerprint
        if fingerprint != (expected := self.adapters.get(adapter or "", self.fingerprint)):
            return refusal(
                "an actor's engine differs from the job's: "
                f"{engine_changes(expected.parts, fingerprint.parts)}. Every node "
                "needs the same model and adapter files, libraries and kind of device",
                code="fingerprint_changed",
            )
        return value


@dataclass
class EngineActor:
    model: str
    engine: EngineSettings
    job: tuple[JobSettings, bool, Path, list[str]]  # as `Answerer` takes them

    @functools.cached_property
    def _answerer(self) -> Answerer:
        """Loaded by the first call, since a call's exception reaches the driver as itself."""
        return Answerer(open_variant(self.model, self.engine), *self.job)

    async def capacity(self) -> tuple[Fingerprint, tuple[Any, ...]]:
        loaded = self._answerer
        return loaded.fingerprint, (loaded.capacity, loaded.adapters, loaded.in_force)

    async def answer(self, row: Row) -> tuple[Fingerprint, Answer | BaseException]:
        outcome: Future[Answer | BaseException] = Future()
        await asyncio.to_thread(self._answerer.start, row, outcome.set_result)
        fingerprint = self._answerer.adapters.get(row.adapter or "", self._answerer.fingerprint)
        return fingerprint, await asyncio.wrap_future(outcome)


def _as_killer(row: Row) -> Row:
    """Without its request, so that an actor only writes its error record."""
    message = (
        f"the Ray actor died {_TRIES} times while it ran this row alone. It may have run out of "
        "memory, which Ray's logs would show"
    )
    error = InvalidRequestError(message, code="actor_died")
    return Row(row.id, row.line, row.input, error, adapter=row.adapter)


def _from_anywhere(name: str) -> str:
    """Actors have other working folders. A link stays, since a split set goes by its names."""
    places = (name, name.rpartition(":")[0] or name)  # the second is for folder:TAG
    is_local = any(Path(place).expanduser().exists() for place in places)
    return str(Path(name).expanduser().absolute()) if is_local else name


def open_variant(model: str | os.PathLike[str], settings: EngineSettings) -> Variant:
    """Inside an actor, the engine keeps to the CPUs that Ray gave it."""
    context = ray.get_runtime_context() if ray.is_initialized() else None
    if context and settings.threads is None and context.get_actor_id():
        cpus = math.ceil(context.get_assigned_resources().get("CPU", 0))  # type: ignore[no-untyped-call]
        settings = replace(settings, threads=min(cpus, usable_cores()) or None)
    return load_variant(model, settings)
