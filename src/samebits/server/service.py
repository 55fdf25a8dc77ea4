"""The life of a POST: admit it, read it, wait for its model, prepare it, run it, and answer."""

import asyncio
import contextlib
import secrets
import time
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from samebits.anthropic_api import MESSAGES_URL, MessagesCall
from samebits.chat.prompts.fetch import AddressPolicy, Fetcher
from samebits.chat.prompts.images import FETCH_SECONDS, decoding_bytes
from samebits.checkpoint.pipeline import Task
from samebits.engine.requests.request import LONGEST_LABEL
from samebits.engine.requests.request import Request as EngineRequest
from samebits.errors import SamebitsError
from samebits.openai_api import CHAT_URL, Call, prepare
from samebits.openai_api.bodies import ConversationBody, DetokenizeBody, TokenizeBody
from samebits.openai_api.conversation import ImageLoader, read_conversation
from samebits.openai_api.pooling import PoolingBody, PoolingCall
from samebits.openai_api.request_limits import RequestLimits
from samebits.openai_api.responses import RESPONSES_URL, ResponsesCall
from samebits.runtime.running import Running
from samebits.runtime.variant import Variant, check_task
from samebits.server.access import client_salt
from samebits.server.admission import Allowance
from samebits.server.delivery import Delivery, answer_bytes
from samebits.server.models import ModelName, Models
from samebits.server.observation import Visit
from samebits.server.resident import Resident
from samebits.server.rota import Rota, Turn
from samebits.server.settings import ServerSettings
from samebits.server.wire import json_response, parse_body, read_body
from samebits.util.validation import Json

_PREPARING_THREADS = 8
_BODIES_HELD = 16  # of the largest size
_MIN_CHARACTERS = 4_000_000
_CHARACTERS_PER_TOKEN = 8
_RESULTS = "this answer (n times max_tokens times log-probabilities for each token)"

T = TypeVar("T")
Preparation = Callable[[Variant, Json, ImageLoader, RequestLimits], T]
"""It runs off the event loop. The body's `model` is the variant's id."""


class _Received(NamedTuple):
    raw: bytearray  # it waits like this, since parsed it may be 30 times as large
    hold_places: Callable[[int], None]
    hold_more_bytes: Callable[[int], None]


class Service:
    def __init__(self, rota: Rota, settings: ServerSettings) -> None:
        self.rota = rota
        self.settings = settings
        self.models = Models(rota, settings)
        self.queue = Allowance(settings.max_queue, "choices", "--max-queue")
        self.bodies = Allowance(
            _BODIES_HELD * settings.max_body_bytes, "bytes of requests", "--max-body-mb"
        )
        self.memory = Allowance(
            settings.max_memory_bytes, "bytes of results, pixels and text", "--max-memory-mb"
        )
        self._addresses = AddressPolicy(settings.allow_image_dir, settings.allow_image_host)
        self._limits = RequestLimits(
            choices=min(settings.max_choices, settings.max_queue), images=settings.max_images
        )
        self._workers = ThreadPoolExecutor(_PREPARING_THREADS, "samebits-prepare")
        # Rendering is all Python, so a second thread would only take the GIL from the engine.
        self._renderer = ThreadPoolExecutor(1, "samebits-render")
        self._loader = ThreadPoolExecutor(1, "samebits-load")  # of adapters, so no request waits
        self._running: set[Running] = set()
        # Later, indexing the vocabulary for grammars would pause every stream.
        for served in self.models.all():
            if (variant := served.ready) and variant.task == "generate":
                with contextlib.suppress(SamebitsError):
                    variant.constrainer.compiler()

    def generate(self, request: Request, url: str) -> Response:
        def prepare_call(
            variant: Variant, body: Json, load_image: ImageLoader, limits: RequestLimits
        ) -> Call:
            body = body | {"cache_salt": client_salt(request, body)}
            return self._prepare_call(variant, url, body, load_image, limits)

        async def respond(send: Send) -> None:
            async with self._admitted(request, prepare_call, "generate") as (call, hold_places):
                hold_places(sum(one.sampling.n for one in call.requests))
                with self.memory.share(_RESULTS) as hold_memory:
                    hold_memory(answer_bytes(call))
                    await _while_connected(request, self._answer(call, request, send))

        return _DeferredResponse(respond)

    async def pool(self, request: Request, form: type[PoolingBody]) -> Response:
        """It takes one place in the queue, however many texts it has."""

        def prepare_call(
            variant: Variant, body: Json, _: ImageLoader, limits: RequestLimits
        ) -> PoolingCall:
            own: Json = {"cache_salt": client_salt(request, body)}
            if self.settings.auto_truncate and body.get("truncate_prompt_tokens") is None:
                own["truncate_prompt_tokens"] = -1
            return PoolingCall.prepare(form, variant, body | own, limits)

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

            return await _on(self._renderer, render)

        async with self._admitted(request, prepare_call, form.task) as (call, _):
            with self.memory.share("the vectors of these texts") as hold_memory:
                hold_memory(call.result_bytes)
                return await _while_connected(request, answer(call))

    async def compute(self, request: Request, work: Preparation[Json]) -> Response:
        # A long list of ids is encoded while its memory still counts.
        async with self._admitted(request, lambda *given: json_response(work(*given))) as (done, _):
            return done

    async def load_adapter(self, request: Request) -> Response:
        self.models.allowed_folder()  # without one, the body is not read
        async with self._received(request) as received:
            body = await _on(self._workers, parse_body, received.raw)
            base = await _on(self._workers, self.models.base_for_adapter, body)
            async with self._turn(request, base.resident):
                return json_response(await _on(self._loader, self.models.load, base, body))

    async def unload_adapter(self, request: Request) -> Response:
        self.models.allowed_folder()
        async with self._received(request) as received:
            body = await _on(self._workers, parse_body, received.raw)
            return json_response(await _on(self._loader, self.models.unload, body))

    def tokenize(
        self, variant: Variant, body: Json, load_image: ImageLoader, limits: RequestLimits
    ) -> Json:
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

    def detokenize(self, variant: Variant, body: Json, *_: object) -> Json:
        return {"prompt": variant.detokenize("tokens", DetokenizeBody.read(body).tokens)}

    def fail_running(self) -> None:
        self.rota.fail_waiting()
        for running in self._running:
            running.fail(SamebitsError("the server is shutting down", code="closed"))

    def close(self) -> None:
        for pool in (self._workers, self._renderer, self._loader):
            pool.shutdown(wait=False, cancel_futures=True)

    def _prepare_call(
        self, variant: Variant, url: str, body: Json, load_image: ImageLoader, limits: RequestLimits
    ) -> Call:
        def prepare_chat(chat: Json) -> Call:
            return self._prepare_call(variant, CHAT_URL, chat, load_image, limits)

        if url == MESSAGES_URL:
            return MessagesCall.prepare(body, prepare_chat)
        if url == RESPONSES_URL:
            return ResponsesCall.prepare(body, prepare_chat, limits)
        return prepare(variant, url, body, load_image, self.settings.chat_template, limits=limits)

    @contextlib.asynccontextmanager
    async def _received(self, request: Request) -> AsyncIterator[_Received]:
        """A place is taken only once the body is here, so that slow uploads keep nobody out."""
        with self.queue.share() as hold_places:
            hold_places(1)  # a full server need not read the body
        with self.queue.share() as hold_places, self.bodies.share() as hold_bytes:
            raw = await read_body(request, self.settings.max_body_bytes, hold_bytes)
            hold_places(1)
            yield _Received(raw, hold_places, lambda more: hold_bytes(len(raw) + more))

    @contextlib.asynccontextmanager
    async def _admitted(
        self, request: Request, work: Preparation[T], task: Task | None = None
    ) -> AsyncIterator[tuple[T, Callable[[int], None]]]:
        """Its model stays loaded meanwhile. If the cache must wait for room to grow, the turn is
        given up, or two models could wait for each other. So the work is then done again."""

        def choose(raw: bytearray) -> ModelName:
            return self.models.named(parse_body(raw).get("model"), task or "generate")

        async with self._received(request) as received:
            served = await _while_connected(request, _on(self._workers, choose, received.raw))
            resident, tokens = served.resident, 0
            if task and resident.facts and not resident.loaded:  # no model leaves for a mistake
                check_task(served.name, resident.facts.task, task)
            while True:
                async with self._turn(request, resident, tokens) as turn:
                    prepared = await self._prepare(request, served, received, work)
                    if self.rota.has_room_for(turn, tokens := _longest_sequence(prepared)):
                        received.raw.clear()
                        yield prepared, received.hold_places
                        return
                    del prepared  # which would keep the model in memory

    @contextlib.asynccontextmanager
    async def _turn(
        self, request: Request, resident: Resident, tokens: int = 0
    ) -> AsyncIterator[Turn]:
        Visit.of(request.scope).model = resident.name
        if resident.fault and (fault := await _on(self._workers, resident.standing_fault)):
            raise fault.error()
        with self.rota.turn(resident, tokens) as turn:
            if not turn.is_granted:
                await _while_connected(request, turn.wait())
            yield turn

    async def _prepare(
        self, request: Request, served: ModelName, received: _Received, work: Preparation[T]
    ) -> T:
        fetcher = Fetcher(self.settings.max_body_bytes, FETCH_SECONDS, self._addresses)

        def prepare_in_thread() -> T:
            body = parse_body(received.raw) | {"model": served.name}
            # Images and text are worked on in turn, so the largest need counts.
            with self.memory.share("decoding an image or tokenising the text") as hold_memory:

                def load_image(location: str) -> bytes:
                    content = fetcher.read(location)
                    hold_memory(decoding_bytes(content))
                    return content

                try:
                    variant = served.variant()
                    characters = max(_MIN_CHARACTERS, _CHARACTERS_PER_TOKEN * variant.max_model_len)
                    limits = replace(self._limits, characters=characters, hold_memory=hold_memory)
                    return work(variant, body, load_image, limits)
                except SamebitsError as error:
                    error.args = (self.models.without_paths(str(error)),)
                    raise

        prepared = await _while_connected(request, _on(self._workers, prepare_in_thread))
        if fetcher.bytes_read:
            received.hold_more_bytes(fetcher.bytes_read)
        return prepared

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


def _longest_sequence(prepared: object) -> int:
    if not isinstance(prepared, Call | PoolingCall):
        return 0
    requests = prepared.requests if isinstance(prepared, Call) else prepared.plan.requests
    return max(
        (
            len(one.prompt.token_ids) + one.sampling.max_tokens + LONGEST_LABEL * bool(one.labels)
            for one in requests
        ),
        default=0,
    )


async def _on(threads: Executor, work: Callable[..., T], *arguments: object) -> T:
    return await asyncio.get_running_loop().run_in_executor(threads, work, *arguments)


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
