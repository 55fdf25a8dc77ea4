"""The life of a POST: admit it, read it, prepare it off the event loop, run it, and answer."""

import asyncio
import contextlib
import secrets
import time
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any, TypeVar

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from samebits.anthropic_api import MESSAGES_URL, MessagesCall
from samebits.chat.prompts.fetch import AddressPolicy, Fetcher
from samebits.chat.prompts.images import FETCH_SECONDS, decoding_bytes
from samebits.engine.requests.request import Request as EngineRequest
from samebits.errors import SamebitsError
from samebits.openai_api import CHAT_URL, Call, prepare
from samebits.openai_api.bodies import ConversationBody, DetokenizeBody, TokenizeBody
from samebits.openai_api.conversation import ImageLoader, read_conversation
from samebits.openai_api.pooling import PoolingBody, PoolingCall
from samebits.openai_api.request_limits import RequestLimits
from samebits.openai_api.responses import RESPONSES_URL, ResponsesCall
from samebits.runtime.running import Running
from samebits.runtime.variant import Variant
from samebits.server.access import client_salt
from samebits.server.admission import Allowance
from samebits.server.delivery import Delivery, answer_bytes
from samebits.server.models import Models
from samebits.server.observation import Visit
from samebits.server.settings import ServerSettings
from samebits.server.wire import json_response, parse_body, read_body
from samebits.util.validation import Json

_PREPARING_THREADS = 8
_BODIES_HELD = 16  # of the largest size
_MIN_CHARACTERS = 4_000_000
_CHARACTERS_PER_TOKEN = 8
_RESULTS = "this answer (n times max_tokens times log-probabilities for each token)"

T = TypeVar("T")
Preparation = Callable[[Json, ImageLoader, RequestLimits], T]


class Service:
    def __init__(self, variant: Variant, settings: ServerSettings) -> None:
        self.variant = variant
        self.settings = settings
        self.models = Models(variant, settings)
        self.model = self.models.base.name
        self.fingerprint: str = self.models.base.card["system_fingerprint"]
        self.queue = Allowance(settings.max_queue, "choices", "--max-queue")
        self.bodies = Allowance(
            _BODIES_HELD * settings.max_body_bytes, "bytes of requests", "--max-body-mb"
        )
        self.memory = Allowance(
            settings.max_memory_bytes, "bytes of results, pixels and text", "--max-memory-mb"
        )
        self._addresses = AddressPolicy(settings.allow_image_dir, settings.allow_image_host)
        self._limits = RequestLimits(
            choices=min(settings.max_choices, settings.max_queue),
            images=settings.max_images,
            characters=max(_MIN_CHARACTERS, _CHARACTERS_PER_TOKEN * variant.max_model_len),
        )
        self._workers = ThreadPoolExecutor(_PREPARING_THREADS, "samebits-prepare")
        # Rendering is all Python, so a second thread would only take the GIL from the engine.
        self._renderer = ThreadPoolExecutor(1, "samebits-render")
        self._loader = ThreadPoolExecutor(1, "samebits-load")  # of adapters, so no request waits
        self._running: set[Running] = set()
        # Later, indexing the vocabulary for grammars would pause every stream.
        for served in self.models.all() if variant.task == "generate" else ():
            with contextlib.suppress(SamebitsError):
                served.variant.constrainer.compiler()

    def generate(self, request: Request, url: str) -> Response:
        def prepare_call(body: Json, load_image: ImageLoader, limits: RequestLimits) -> Call:
            body = body | {"cache_salt": client_salt(request, body)}
            return self._prepare_call(url, body, load_image, limits)

        async def respond(send: Send) -> None:
            async with self._admitted(request, prepare_call) as (call, hold_places):
                hold_places(sum(one.sampling.n for one in call.requests))
                with self.memory.share(_RESULTS) as hold_memory:
                    hold_memory(answer_bytes(call))
                    await _while_connected(request, self._answer(call, request, send))

        return _DeferredResponse(respond)

    async def pool(self, request: Request, form: type[PoolingBody]) -> Response:
        """It takes one place in the queue, however many texts it has."""

        def prepare_call(body: Json, _: ImageLoader, limits: RequestLimits) -> PoolingCall:
            served = self.models.named(body.get("model"))
            own: Json = {"model": served.name, "cache_salt": client_salt(request, body)}
            if self.settings.auto_truncate and body.get("truncate_prompt_tokens") is None:
                own["truncate_prompt_tokens"] = -1
            return PoolingCall.prepare(form, served.variant, body | own, limits)

        async def answer(call: PoolingCall) -> Response:
            with self._run(call.variant, call.plan.requests, streams=False) as running:
                async for _ in running:
                    pass
                results: list[Any] = running.results()

            def render() -> Response:
                id_ = call.id_prefix + secrets.token_hex(12)
                response = call.response(results, id=id_, created=int(time.time()))
                Visit.of(request.scope).usage = response["usage"]
                return json_response(response)

            return await asyncio.get_running_loop().run_in_executor(self._renderer, render)

        async with self._admitted(request, prepare_call) as (call, _):
            with self.memory.share("the vectors of these texts") as hold_memory:
                hold_memory(call.result_bytes)
                return await _while_connected(request, answer(call))

    async def compute(self, request: Request, work: Preparation[Json]) -> Response:
        # A long list of ids is encoded while its memory still counts.
        async with self._admitted(request, lambda *given: json_response(work(*given))) as (done, _):
            return done

    async def change_models(self, request: Request, change: Callable[[Json], Json]) -> Response:
        self.models.allowed_folder()  # without one, the body is not read
        async with self._admitted(request, lambda body, *_: body) as (body, _):
            loop = asyncio.get_running_loop()
            return json_response(await loop.run_in_executor(self._loader, change, body))

    def tokenize(self, body: Json, load_image: ImageLoader, limits: RequestLimits) -> Json:
        variant = self.models.named(body.get("model")).variant
        if "messages" in body:
            read, template = ConversationBody.read(body), self.settings.chat_template
            conversation = read_conversation(read, load_image, template, limits)
            tokens = variant.chat_prompt(*conversation).token_ids
        else:
            text = TokenizeBody.read(body)
            limits.check_text("prompt", text.prompt)
            tokens = variant.prompts.tokenize(text.prompt, text.add_special_tokens)
        context = variant.max_model_len
        return {"count": len(tokens), "max_model_len": context, "tokens": tokens}

    def detokenize(self, body: Json, *_: object) -> Json:
        variant = self.models.named(body.get("model")).variant
        return {"prompt": variant.detokenize("tokens", DetokenizeBody.read(body).tokens)}

    def fail_running(self) -> None:
        for running in self._running:
            running.fail(SamebitsError("the server is shutting down", code="closed"))

    def close(self) -> None:
        for pool in (self._workers, self._renderer, self._loader):
            pool.shutdown(wait=False, cancel_futures=True)

    def _prepare_call(
        self, url: str, body: Json, load_image: ImageLoader, limits: RequestLimits
    ) -> Call:
        if url == MESSAGES_URL:
            return MessagesCall.prepare(
                body, lambda chat: self._prepare_call(CHAT_URL, chat, load_image, limits)
            )
        if url == RESPONSES_URL:
            return ResponsesCall.prepare(
                body, lambda chat: self._prepare_call(CHAT_URL, chat, load_image, limits), limits
            )
        served = self.models.named(body.get("model"))
        body, template = body | {"model": served.name}, self.settings.chat_template
        return prepare(served.variant, url, body, load_image, template, limits=limits)

    @contextlib.asynccontextmanager
    async def _admitted(
        self, request: Request, work: Preparation[T]
    ) -> AsyncIterator[tuple[T, Callable[[int], None]]]:
        """A place is taken only once the body is here, so that slow uploads keep nobody out."""
        with self.queue.share() as hold_places:
            hold_places(1)  # a full server need not read the body
        with self.queue.share() as hold_places, self.bodies.share() as hold_bytes:
            raw = await read_body(request, self.settings.max_body_bytes, hold_bytes)
            hold_places(1)
            size = len(raw)
            fetcher = Fetcher(self.settings.max_body_bytes, FETCH_SECONDS, self._addresses)
            prepared = await _while_connected(request, self._prepare(raw, fetcher, work))
            if fetcher.bytes_read:
                hold_bytes(size + fetcher.bytes_read)
            yield prepared, hold_places

    async def _prepare(self, raw: bytearray, fetcher: Fetcher, work: Preparation[T]) -> T:
        def parse_and_work() -> T:
            body = parse_body(raw)
            raw.clear()
            self.models.named(body.get("model"))  # the first fault to be named
            # Images and text are worked on in turn, so the largest need counts.
            with self.memory.share("decoding an image or tokenising the text") as hold_memory:

                def load_image(location: str) -> bytes:
                    content = fetcher.read(location)
                    hold_memory(decoding_bytes(content))
                    return content

                try:
                    return work(body, load_image, replace(self._limits, hold_memory=hold_memory))
                except SamebitsError as error:
                    error.args = (self.models.without_paths(str(error)),)
                    raise

        return await asyncio.get_running_loop().run_in_executor(self._workers, parse_and_work)

    async def _answer(self, call: Call, request: Request, send: Send) -> None:
        with self._run(call.variant, call.requests, call.stream) as running:
            await Delivery(call, Visit.of(request.scope), send, self._renderer).write(running)

    @contextlib.contextmanager
    def _run(
        self, variant: Variant, requests: Sequence[EngineRequest], streams: bool
    ) -> Iterator[Running]:
        with Running(variant, requests, streams) as running:
            self._running.add(running)
            try:
                yield running
            finally:
                self._running.remove(running)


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
