"""The one thread that runs an engine, so that any number of callers share its batch."""

import logging
import os
import queue
import threading
import weakref
from concurrent.futures import Future

from samebits.engine.core import Engine
from samebits.engine.job import Job
from samebits.engine.results import ResultMaker
from samebits.errors import SamebitsError
from samebits.outputs import RequestOutput

_log = logging.getLogger("samebits")


class EngineLoop:
    """Callers only wait on futures, so interrupting one never leaves a step half done."""

    def __init__(self, engine: Engine, results: ResultMaker) -> None:
        self._engine = engine
        self._results = results
        self._inbox: queue.SimpleQueue[list[Job] | None] = queue.SimpleQueue()
        self._lock = threading.Lock()  # no job may enter the inbox behind the closing None
        self._closed = False
        self._process = os.getpid()
        self._thread = threading.Thread(target=self._run, name="samebits-engine", daemon=True)
        self._thread.start()

    @property
    def is_alive(self) -> bool:
        return not self._closed and self._thread.is_alive()

    def submit(self, jobs: list[Job]) -> None:
        """The jobs arrive together. Cancelling a job's future frees its work after this step."""
        if os.getpid() != self._process:
            raise SamebitsError(
                "an LLM cannot be used in a forked process, where its threads do not exist. "
                "Use multiprocessing's 'spawn' start method, or make the LLM after forking"
            )
        for job in jobs:
            self._watch(job)
        with self._lock:
            if not self.is_alive:
                raise _closed_error()
            self._inbox.put(jobs)

    def close(self) -> None:
        if os.getpid() != self._process:
            return
        with self._lock:
            self._closed = True
            self._inbox.put(None)
        self._engine.model.backend.close()
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _run(self) -> None:
        engine = self._engine
        try:
            while self._receive():
                engine.step()
        except Exception:  # a step confines a request's faults, so its own state is in doubt
            if not self._closed:
                _log.exception("the engine has stopped")
        finally:
            with self._lock:
                self._closed = True
            jobs = [choice.job for choice in engine.scheduler.sequences]
            while not self._inbox.empty():
                jobs += self._inbox.get() or []
            for job in jobs:
                job.fail(_closed_error())
            self._results.close()

    def _receive(self) -> bool:
        """Take in new and cancelled jobs, waiting if there is nothing to do. False once closed."""
        while not self._engine.is_busy or not self._inbox.empty():
            jobs = self._inbox.get()
            if jobs is None:
                return False
            for job in jobs:
                if job.future.cancelled():
                    self._engine.remove(job)
                else:
                    self._engine.add(job)
        return True

    def _watch(self, job: Job) -> None:
        # Weakly, since a caller may keep the future long after the job is over.
        inbox, reference = self._inbox, weakref.ref(job)

        def on_done(future: Future[RequestOutput]) -> None:
            if future.cancelled() and (cancelled := reference()):
                inbox.put([cancelled])

        job.future.add_done_callback(on_done)


def _closed_error() -> SamebitsError:
    return SamebitsError("this LLM has been closed", code="closed")
