"""The life of a POST: admit it, read it, prepare it off the event loop, run it, and answer."""

import asyncio
import contextlib
import secrets
import time
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from samebits.checks import brief
from samebits.errors import InvalidRequestError, SamebitsError
from samebits.openai_api import Call, error_body, prepare
from samebits.openai_api.bodies import ConversationBody, DetokenizeBody, TokenizeBody
from samebits.openai_api.call import served_fingerprint, usage
from samebits.openai_api.chunks import Chunks
from samebits.openai_api.conversation import read_conversation
from samebits.openai_api.limits import RequestLimits
from samebits.outputs import RequestOutput
from samebits.pipeline import Pipeline
from samebits.server.admission import Allowance
from samebits.server.images import RequestImages
from samebits.server.observation import Visit
from samebits.server.running_call import RunningCall
from samebits.server.settings import ServerSettings
from samebits.server.wire import json_response, parse_body, read_body, stream_event

_PREPARING_THREADS = 8
_BODIES_HELD = 16  # of the largest size
_MIN_CHARACTERS = 4_000_000
_CHARACTERS_PER_TOKEN = 8
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds the stream back
]

T = TypeVar("T")
Json = dict[str, Any]
Preparation = Callable[[Json, RequestImages], T]


class Service:
    def __init__(self, pipeline: Pipeline, settings: ServerSettings) -> None:
        self.pipeline = pipeline
        self.settings = settings
        self.model = settings.model_name or pipeline.name
        self.fingerprint = served_fingerprint(pipeline, settings.chat_template)
        self.queue = Allowance(settings.max_queue, "choices")
        self._memory = Allowance(_BODIES_HELD * settings.max_body_bytes, "bytes of requests")
        self._limits = RequestLimits(
            choices=min(settings.max_choices, settings.max_queue),
            images=settings.max_images,
            characters=max(_MIN_CHARACTERS, _CHARACTERS_PER_TOKEN * pipeline.max_model_len),
        )
        self._workers = ThreadPoolExecutor(_PREPARING_THREADS, "samebits-prepare")
        self._running: set[RunningCall] = set()
        # Later, indexing the vocabulary for grammars would pause every stream.
        with contextlib.suppress(SamebitsError):
            pipeline.constrainer.compiler()

    def check_model(self, name: object) -> None:
        if name not in (None, "", self.model):
            raise InvalidRequestError(
                f"there is no model {brief(name)} here. This server has {self.model!r}",
                param="model",
                code="model_not_found",
            )

    def generate(self, request: Request, url: str) -> Response:
        def prepare_call(body: Json, images: RequestImages) -> Call:
            return prepare(
                self.pipeline,
                url,
                body | {"model": self.model},
                load_image=images.load,
                chat_template=self.settings.chat_template,
                limits=self._limits,
            )

        async def respond(send: Send) -> None:
            async with self._admitted(request, prepare_call) as (call, take_places):
                take_places(sum(one.sampling.n for one in call.requests) - 1)
                await _while_connected(request, self._answer(call, request, send))

        return _DeferredResponse(respond)

    async def compute(self, request: Request, work: Preparation[Json]) -> Response:
        async with self._admitted(request, work) as (answer, _):
            return json_response(answer)

    def tokenize(self, body: Json, images: RequestImages) -> Json:
        if "messages" in body:
            read, template = ConversationBody.read(body), self.settings.chat_template
            conversation = read_conversation(read, images.load, template, self._limits)
            tokens = self.pipeline.chat_prompt(*conversation).token_ids
        else:
            text = TokenizeBody.read(body)
            self._limits.check_text("prompt", text.prompt)
            tokens = self.pipeline.prompts.tokenize(text.prompt, text.add_special_tokens)
        context = self.pipeline.max_model_len
        return {"count": len(tokens), "max_model_len": context, "tokens": tokens}

    def detokenize(self, body: Json, _: RequestImages) -> Json:
        tokens = self.pipeline.prompts.check_token_ids("tokens", DetokenizeBody.read(body).tokens)
        return {"prompt": self.pipeline.tokenizer.decode(tokens)}

    def fail_running(self) -> None:
        for running in self._running:
            running.fail(SamebitsError("the server is shutting down", code="closed"))

    def close(self) -> None:
        self._workers.shutdown(wait=False, cancel_futures=True)

    @contextlib.asynccontextmanager
    async def _admitted(
        self, request: Request, work: Preparation[T]
    ) -> AsyncIterator[tuple[T, Callable[[int], None]]]:
        """Holds one place in the queue from before the body is read, so a refusal costs little."""
        with self.queue.share() as take_places, self._memory.share() as take_bytes:
            take_places(1)
            raw = await read_body(request, self.settings.max_body_bytes, take_bytes)
            images = RequestImages(self.settings)

            def parse_and_work() -> T:
                body = parse_body(raw)
                raw.clear()
                self.check_model(body.get("model"))
                return work(body, images)

            prepared = await _while_connected(request, self._off_loop(parse_and_work))
            take_bytes(images.bytes_read)
            yield prepared, take_places

    async def _off_loop(self, work: Callable[[], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._workers, work)

    async def _answer(self, call: Call, request: Request, send: Send) -> None:
        id_, created = call.id_prefix + secrets.token_hex(12), int(time.time())
        visit = Visit.of(request.scope)
        with RunningCall(self.pipeline, call) as running:
            self._running.add(running)
            try:
                if call.stream:
                    await _stream(Chunks(call, id=id_, created=created), running, visit, send)
                    return
                async for _ in running:
                    pass
                results = running.results()
            finally:
                self._running.remove(running)
        visit.usage = usage(results)

        def render() -> Response:
            return json_response(call.response(results, id=id_, created=created))

        # With log-probabilities it can be megabytes. Without, it is not worth a thread.
        sampling = call.requests[0].sampling
        is_small = sampling.logprobs is None and sampling.prompt_logprobs is None
        response = render() if is_small else await self._off_loop(render)
        await response(request.scope, request.receive, send)


async def _stream(chunks: Chunks, running: RunningCall, visit: Visit, send: Send) -> None:
    async def write(events: Iterable[Json], end: bytes = b"") -> None:
        if body := b"".join(map(stream_event, events)) + end:
            await send({"type": "http.response.body", "body": body, "more_body": not end})

    await send({"type": "http.response.start", "status": 200, "headers": list(_STREAM_HEADERS)})
    await write(chunks.opening())
    try:
        async for news in running:
            visit.note_token()
            await write(
                chunk
                for row, item in news
                for chunk in (
                    chunks.finished(row, item)
                    if isinstance(item, RequestOutput)
                    else chunks.token(row, item)
                )
            )
        visit.usage = usage(running.results())
        last = list(chunks.closing(running.results()))
    except Exception as error:  # the status has gone out, so the error must go as an event
        visit.note_error(error)
        last = [error_body(error)]
    await write(last, end=b"data: [DONE]\n\n")


async def _while_connected(request: Request, work: Coroutine[Any, Any, T]) -> T:
    """Cancel the work as soon as the client leaves. The body must have been read."""

    async def disconnection() -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass

    task, gone = asyncio.create_task(work), asyncio.create_task(disconnection())
    try:
        await asyncio.wait([task, gone], return_when=asyncio.FIRST_COMPLETED)
    finally:
        gone.cancel()
        task.cancel()
    if not task.done():
        raise ClientDisconnect
    return task.result()


class _DeferredResponse(Response):
    """Lets one `with` block span a request from its first byte to its answer's last."""

    def __init__(self, respond: Callable[[Send], Coroutine[Any, Any, None]]) -> None:
        super().__init__()
        self._respond = respond

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._respond(send)
