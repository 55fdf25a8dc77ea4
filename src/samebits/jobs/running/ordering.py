"""Rows run in any order, and come out in the input's, with memory bounded on both sides."""

import queue
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Protocol

from samebits.jobs.inputs.image_files import ImageReader
from samebits.jobs.inputs.rows import Row
from samebits.jobs.results.manifest import Writer
from samebits.jobs.running.answers import Answer, Deliver
from samebits.jobs.running.validators import Validate
from samebits.runtime.streaming import POLL_SECONDS

# How far the job runs ahead of one slow row before the engine is left to wait for it.
AHEAD_ROWS = 16_384
AHEAD_BYTES = 64 << 20
_FETCHERS = 32


class Starter(Protocol):
    @property
    def capacity(self) -> int:
        """Unfinished rows that keep them busy."""

    def start(self, row: Row, deliver: Deliver) -> None: ...


class Engines(Writer, Starter, Protocol):
    """One engine in this process, or many on Ray."""


def answers_in_order(
    rows: Iterable[Row | Answer],
    engines: Starter,
    images: ImageReader,
    on_finish: Callable[[Answer | None], None] = lambda _: None,
    validate: Validate | None = None,
) -> Generator[Answer, None, None]:
    """An `Answer` among the rows keeps its place.

    `on_finish` hears of each new answer at once, and gets None now and then while none comes. What
    stops the job is raised in its row's place, so that every row before it is still yielded.
    """
    arrivals: queue.SimpleQueue[tuple[int, Row, Answer | BaseException]] = queue.SimpleQueue()
    held: dict[int, Answer | BaseException] = {}
    started = yielded = running = held_bytes = 0
    upcoming, has_more = iter(rows), True
    fetchers = ThreadPoolExecutor(_FETCHERS, thread_name_prefix="samebits-fetch")

    def start(row: Row, place: int) -> None:
        try:
            row.images = list(map(images.read, row.images))
            engines.start(row, lambda outcome: arrivals.put((place, row, outcome)))
        except Exception as error:
            arrivals.put((place, row, error))

    try:
        while has_more or yielded < started:
            has_room = started - yielded < max(AHEAD_ROWS, 2 * engines.capacity)
            if yielded in held:
                if isinstance(answer := held.pop(yielded), BaseException):
                    raise answer
                yielded, held_bytes = yielded + 1, held_bytes - len(answer.line)
                yield answer
            elif has_more and has_room and running < engines.capacity and held_bytes < AHEAD_BYTES:
                match next(upcoming, None):
                    case None:
                        has_more = False
                        continue
                    case Answer() as kept:
                        held[started], held_bytes = kept, held_bytes + len(kept.line)
                    case Row(images=[]) as row:
                        running += 1
                        start(row, started)
                    case row:
                        running += 1
                        fetchers.submit(start, row, started)
                started += 1
            else:
                try:
                    place, row, outcome = arrivals.get(timeout=POLL_SECONDS)
                except queue.Empty:
                    on_finish(None)
                    continue
                if validate and isinstance(outcome, Answer):
                    outcome = validate(row, outcome)
                held[place], running = outcome, running - 1
                if isinstance(outcome, Answer):
                    held_bytes += len(outcome.line)
                    on_finish(outcome)
                else:
                    has_more = False
    finally:
        fetchers.shutdown(wait=False, cancel_futures=True)
