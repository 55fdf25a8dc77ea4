"""Requests in the engine, as seen from an event loop."""

import asyncio
import contextlib
import functools
import time
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Self

from samebits.engine.requests.request import Request
from samebits.engine.requests.ticket import TokenEvent
from samebits.outputs import RequestOutput
from samebits.runtime.variant import Variant
from samebits.util.validation import Json

News = tuple[int, TokenEvent | Future[RequestOutput]]
"""A prompt's row, and a token or its finished future."""


class Stopwatch:
    """One step can give several tokens at once, so the speed counts only steps after the first."""

    def __init__(self) -> None:
        self._started = time.perf_counter()
        self._first: tuple[int, float] | None = None  # the first token's step and time
        self._later = (0, 0.0)  # the tokens of later steps, and the seconds that they took

    def note_token(self, step: int) -> None:
        """Runs on the engine's thread."""
        now = time.perf_counter()
        first_step, first_time = self._first = self._first or (step, now)
        if step != first_step:
            self._later = (self._later[0] + 1, now - first_time)

    def read(self) -> Json:
        tokens, seconds = self._later
        return {
            "first_token_seconds": self._first and round(self._first[1] - self._started, 6),
            "seconds": round(time.perf_counter() - self._started, 6),
            "tokens_per_second": round(tokens / seconds, 3) if seconds else None,
        }


class Running:
    """Leaving the `with` block, for any reason, frees whatever work is left."""

    def __init__(self, variant: Variant, requests: Sequence[Request], streams: bool) -> None:
        self._variant, self._requests, self._streams = variant, requests, streams
        self._loop = asyncio.get_running_loop()
        self._futures: list[Future[RequestOutput]] = []
        self._news: deque[News] = deque()
        self._arrived = asyncio.Event()
        self._is_waking = False
        self._unfinished = len(requests)
        self._failure: BaseException | None = None
        self.stopwatch = Stopwatch()

    def __enter__(self) -> Self:
        for row, request in enumerate(self._requests):
            post = functools.partial(self._post, row)
            future = self._variant.submit(request, post)
            future.add_done_callback(post)
            self._futures.append(future)
        return self

    def __exit__(self, *_: object) -> None:
        for future in self._futures:
            future.cancel()
        # Futures and their callbacks refer to each other, and a call may hold megabytes of images.
        self._futures.clear()
        self._news.clear()

    def fail(self, error: BaseException) -> None:
        for future in self._futures:
            future.cancel()
        self._failure = error
        self._arrived.set()

    async def has_news_within(self, seconds: float) -> bool:
        """Being finished counts as news."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                return not self._unfinished or await self._arrived.wait()
        return False

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> list[tuple[int, TokenEvent | RequestOutput]]:
        """All that has happened since the last time, so that a busy loop writes less often."""
        if not self._unfinished:
            raise StopAsyncIteration
        await self._arrived.wait()
        self._arrived.clear()
        self._is_waking = False  # before the news is taken, so that none is left unannounced
        if self._failure:
            raise self._failure
        news = [self._news.popleft() for _ in range(len(self._news))]
        self._unfinished -= sum(isinstance(item, Future) for _, item in news)
        return [(row, item.result() if isinstance(item, Future) else item) for row, item in news]

    def results(self) -> list[RequestOutput]:
        return [future.result(timeout=0) for future in self._futures]

    def _post(self, row: int, item: TokenEvent | Future[RequestOutput]) -> None:
        """Runs on the engine's thread."""
        if isinstance(item, TokenEvent):
            self.stopwatch.note_token(self._variant.engine.counters.steps)
            if not self._streams:
                return
        elif item.cancelled():
            return
        self._news.append((row, item))
        if not self._is_waking:
            self._is_waking = True
            with contextlib.suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(self._arrived.set)
