"""A call's results on their way to its client, whole or as a stream of events."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterable, Iterator, Sequence
from concurrent.futures import Executor

from starlette.requests import ClientDisconnect
from starlette.types import Send

from samebits.anthropic_api import MessageEvents, MessagesCall
from samebits.engine.requests.ticket import TokenEvent
from samebits.openai_api import Call
from samebits.openai_api.call import usage
from samebits.openai_api.chunks import Chunks
from samebits.openai_api.responses import Events, ResponsesCall
from samebits.outputs import RequestOutput
from samebits.runtime.running import Running, Stopwatch
from samebits.server.observation import Visit
from samebits.server.wire import json_in_pieces, whole_json
from samebits.util.validation import Json

UNREAD_SECONDS = 300  # after which a client that takes nothing counts as gone
QUIET_SECONDS = 15  # agents drop a stream that is silent for minutes, as a long prompt can be

_BLOCK_BYTES = 256_000
_STREAM_FORMS: dict[type[Call], type[Chunks]] = {ResponsesCall: Events, MessagesCall: MessageEvents}
_STREAM_HEADERS = {
    "content-type": "text/event-stream; charset=utf-8",
    "cache-control": "no-cache",
    "x-accel-buffering": "no",  # or nginx holds the stream back
}


def answer_bytes(call: Call) -> int:
    """An upper estimate of the memory of a call's results, and of the response made from them."""
    results = sum(request.result_bytes for request in call.requests)
    # A response may repeat the prompt, with its scores, in every choice.
    written = results + sum((one.sampling.n - 1) * one.bytes_for(0) for one in call.requests)
    # A log-probability is held again as objects and as JSON. Text and token ids add little.
    return results + (3 * written if _has_logprobs(call) else written // 4)


def _has_logprobs(call: Call) -> bool:
    sampling = call.requests[0].sampling
    return sampling.logprobs is not None or sampling.prompt_logprobs is not None


def _timed(chunk: Json, stopwatch: Stopwatch) -> Json:
    """Any chunk that may be a stream's last says how long the call has taken."""
    match chunk:
        case {"choices": [] | [{"finish_reason": str()}]} | {"type": "message_delta"}:
            return chunk | {"timing": stopwatch.read()}
        case {"type": "response.completed" | "response.incomplete", "response": response}:
            return chunk | {"response": response | {"timing": stopwatch.read()}}
    return chunk


class Delivery:
    """With log-probabilities it can be hundreds of megabytes.

    It is then rendered on `renderer`, a block at a time and in turn with others. Without them it is
    not worth a thread.
    """

    def __init__(self, call: Call, visit: Visit, send: Send, renderer: Executor) -> None:
        self._call = call
        self._visit = visit
        self._send = send
        self._renderer = renderer
        self._id, self._created = call.new_id(), int(time.time())
        self._is_large = _has_logprobs(call)
        self._encode = json_in_pieces if self._is_large else whole_json

    async def write(self, running: Running) -> None:
        await (self._write_stream if self._call.stream else self._write_whole)(running)

    async def _write_whole(self, running: Running) -> None:
        def pieces() -> Iterator[str]:
            respond = self._call.lazy_response if self._is_large else self._call.response
            response = respond(running.results(), id=self._id, created=self._created)
            yield from self._encode(response | timing)

        async for _ in running:
            pass
        timing = {"timing": running.stopwatch.read()}
        self._visit.usage = usage(running.results())
        blocks = [block async for block in self._blocks(pieces())]
        length = sum(map(len, blocks))
        await self._start({"content-type": "application/json", "content-length": str(length)})
        for count, block in enumerate(blocks, 1):
            await self._write_block(block, is_last=count == len(blocks))

    async def _write_stream(self, running: Running) -> None:
        form = _STREAM_FORMS.get(type(self._call), Chunks)
        chunks = form(self._call, id=self._id, created=self._created)
        await self._start(_STREAM_HEADERS)
        await self._write_events(chunks.opening())
        try:
            while (news := await self._next(running, chunks)) is not None:
                self._visit.note_token()
                await self._write_events(
                    _timed(chunk, running.stopwatch)
                    for row, item in news
                    for chunk in (
                        chunks.finished(row, item)
                        if isinstance(item, RequestOutput)
                        else chunks.token(row, item)
                    )
                )
            self._visit.usage = usage(running.results())
            closing = chunks.closing(running.results())
            await self._write_events(_timed(chunk, running.stopwatch) for chunk in closing)
        except ClientDisconnect:
            raise
        except Exception as error:  # the status has gone out, so the error must go as an event
            self._visit.note_error(error)
            await self._write_events(chunks.failure(error))
        await self._write_block(chunks.ending, is_last=True)

    async def _next(
        self, running: Running, chunks: Chunks
    ) -> Sequence[tuple[int, TokenEvent | RequestOutput]] | None:
        while not await running.has_news_within(QUIET_SECONDS):
            await self._write_events(chunks.heartbeat())
        return await anext(running, None)

    async def _write_events(self, events: Iterable[Json]) -> None:
        def framed(event: Json) -> str:
            name = f"event: {event['type']}\n" if "type" in event else ""
            return f"{name}data: {''.join(self._encode(event))}\n\n"

        async for block in self._blocks(map(framed, events)):
            await self._write_block(block)

    async def _blocks(self, pieces: Iterator[str]) -> AsyncIterator[bytes]:
        def fill(block: bytearray) -> None:
            while len(block) < _BLOCK_BYTES and (piece := next(pieces, None)) is not None:
                block += piece.encode()

        loop, is_full = asyncio.get_running_loop(), True
        while is_full:
            block = bytearray()
            try:
                if self._is_large:
                    await loop.run_in_executor(self._renderer, fill, block)
                else:
                    fill(block)
            except Exception:
                yield bytes(block)  # a stream's events before the error still go out
                raise
            if block:
                yield bytes(block)
            is_full = len(block) >= _BLOCK_BYTES

    async def _start(self, headers: dict[str, str]) -> None:
        raw = [(name.encode(), value.encode()) for name, value in headers.items()]
        await self._send({"type": "http.response.start", "status": 200, "headers": raw})

    async def _write_block(self, block: bytes, is_last: bool = False) -> None:
        message = {"type": "http.response.body", "body": block, "more_body": not is_last}
        try:
            async with asyncio.timeout(UNREAD_SECONDS):
                await self._send(message)
        except TimeoutError:
            raise ClientDisconnect from None
