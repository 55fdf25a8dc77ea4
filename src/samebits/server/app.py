"""The routes, and the layers that a request passes on its way to them."""

import functools
import mimetypes
from importlib.metadata import version

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic.json_schema import models_json_schema
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.staticfiles import StaticFiles
from uvicorn.middleware.proxy_headers import ProxyHeadersMiddleware

from samebits.anthropic_api import COUNT_TOKENS_URL, MESSAGES_URL, MessagesBody, count_tokens
from samebits.errors import SamebitsError
from samebits.openai_api import CHAT_URL, COMPLETIONS_URL, bodies, pooling
from samebits.openai_api.responses import NOTHING_IS_STORED, RESPONSES_URL, ResponsesBody
from samebits.server.access import SiteCheck, key_check
from samebits.server.metrics import Metrics
from samebits.server.models import LoadAdapterBody, UnloadAdapterBody
from samebits.server.observation import ErrorsAsJson, Observer, refuse
from samebits.server.service import Service
from samebits.server.wire import json_response
from samebits.util.validation import Json, brief

_BODIES = (
    bodies.ChatBody,
    bodies.CompletionBody,
    ResponsesBody,
    MessagesBody,
    bodies.ConversationBody,
    bodies.TokenizeBody,
    *(pooling.EmbeddingBody, pooling.RerankBody, pooling.ScoreBody, pooling.ClassifyBody),
    bodies.DetokenizeBody,
    LoadAdapterBody,
    UnloadAdapterBody,
)
_PAGE_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data:; object-src 'none'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",
}


def create_app(service: Service) -> FastAPI:
    settings = service.settings
    metrics = Metrics(service.rota, service.models.fingerprints)
    origins = [origin.lower() for origin in settings.allow_origin]
    app = FastAPI(
        title="samebits",
        version=version("samebits"),
        docs_url=None,  # both viewers load their scripts from a CDN
        redoc_url=None,
        exception_handlers={HTTPException: _no_such_route},
        middleware=[
            Middleware(Observer, metrics),
            Middleware(ProxyHeadersMiddleware),  # for the log, after the peer has been noted
            Middleware(SiteCheck, settings),
            Middleware(CORSMiddleware, origins, ["GET", "POST"], allow_headers=["*"]),
            Middleware(ErrorsAsJson),
        ],
    )
    keys = [Depends(key_check(settings.api_key))] if settings.api_key else []
    app.include_router(_api_routes(service, metrics), dependencies=keys)
    app.include_router(_page_routes(), include_in_schema=False)

    @app.get("/health")
    async def health() -> Response:
        """200, or 503 while the engine of a loaded model has stopped."""
        if any(each.has_stopped for each in service.rota.residents):
            raise SamebitsError("the engine has stopped", code="closed")
        return json_response({"status": "ok"})

    _, schemas = models_json_schema(
        [(body, "validation") for body in _BODIES], ref_template="#/components/schemas/{model}"
    )
    app.openapi().setdefault("components", {}).setdefault("schemas", {}).update(schemas["$defs"])
    return app


def _api_routes(service: Service, metrics: Metrics) -> APIRouter:
    router, models = APIRouter(), service.models

    @router.post(CHAT_URL, openapi_extra=_takes(bodies.ChatBody))
    async def chat_completions(request: Request) -> Response:
        """Answer a conversation."""
        return service.generate(request, CHAT_URL)

    @router.post(COMPLETIONS_URL, openapi_extra=_takes(bodies.CompletionBody))
    async def completions(request: Request) -> Response:
        """Continue or score raw prompts."""
        return service.generate(request, COMPLETIONS_URL)

    @router.post(RESPONSES_URL, openapi_extra=_takes(ResponsesBody))
    async def responses(request: Request) -> Response:
        """Answer a conversation, in the form of OpenAI's Responses API. Nothing is stored."""
        return service.generate(request, RESPONSES_URL)

    @router.post(MESSAGES_URL, openapi_extra=_takes(MessagesBody))
    async def messages(request: Request) -> Response:
        """Answer a conversation, in the form of Anthropic's Messages API."""
        return service.generate(request, MESSAGES_URL)

    @router.post(COUNT_TOKENS_URL, openapi_extra=_takes(MessagesBody))
    async def count_message_tokens(request: Request) -> Response:
        """How many tokens the prompt of such a request has."""
        return await service.compute(request, functools.partial(count_tokens, service.tokenize))

    @router.post(pooling.EMBEDDINGS_URL, openapi_extra=_takes(pooling.EmbeddingBody))
    async def embeddings(request: Request) -> Response:
        """A vector for each text."""
        return await service.pool(request, pooling.EmbeddingBody)

    @router.post("/rerank", include_in_schema=False)
    @router.post("/v2/rerank", include_in_schema=False)
    @router.post("/v1/rerank", openapi_extra=_takes(pooling.RerankBody))
    async def rerank(request: Request) -> Response:
        """Order documents by how well they fit a query."""
        return await service.pool(request, pooling.RerankBody)

    @router.post("/v1/score", include_in_schema=False)
    @router.post("/score", openapi_extra=_takes(pooling.ScoreBody))
    async def score(request: Request) -> Response:
        """Score pairs of texts."""
        return await service.pool(request, pooling.ScoreBody)

    @router.post("/classify", openapi_extra=_takes(pooling.ClassifyBody))
    async def classify(request: Request) -> Response:
        """Each label's probability for each text."""
        return await service.pool(request, pooling.ClassifyBody)

    @router.post("/tokenize", openapi_extra=_takes(bodies.TokenizeBody, bodies.ConversationBody))
    async def tokenize(request: Request) -> Response:
        """The token ids that the model would see for a text or a conversation."""
        return await service.compute(request, service.tokenize)

    @router.post("/detokenize", openapi_extra=_takes(bodies.DetokenizeBody))
    async def detokenize(request: Request) -> Response:
        """The text of token ids, special tokens included."""
        return await service.compute(request, service.detokenize)

    @router.get("/v1/models")
    async def list_models() -> Response:
        return json_response({"object": "list", "data": list(map(models.card, models.all()))})

    @router.get("/v1/models/{name:path}")
    async def describe_model(name: str) -> Response:
        return json_response(models.card(models.named(name)))

    @router.post("/v1/load_lora_adapter", openapi_extra=_takes(LoadAdapterBody))
    async def load_adapter(request: Request) -> Response:
        """Serve an adapter from below the folder of `--allow-lora-dir`."""
        return await service.load_adapter(request)

    @router.post("/v1/unload_lora_adapter", openapi_extra=_takes(UnloadAdapterBody))
    async def unload_adapter(request: Request) -> Response:
        """Stop serving an adapter. Its open requests finish."""
        return await service.unload_adapter(request)

    @router.get("/metrics", response_class=Response)
    async def prometheus_metrics() -> Response:
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    return router


def _page_routes() -> APIRouter:
    router, page = APIRouter(), StaticFiles(packages=[("samebits.server", "page")])
    mimetypes.add_type("text/javascript", ".js")  # Windows may call it plain text

    @router.get("/page/{name:path}")
    async def asset(name: str, request: Request) -> Response:
        response = await page.get_response(name, request.scope)
        response.headers.update(_PAGE_HEADERS)
        return response

    @router.api_route("/", methods=["GET", "HEAD"])
    async def chat_page(request: Request) -> Response:
        return await asset("index.html", request)

    return router


def _takes(*forms: type[bodies.Body]) -> Json:
    """Bodies are read by the service, under its limits, so the spec has to be told of them."""
    schemas = [{"$ref": f"#/components/schemas/{form.__name__}"} for form in forms]
    content = {"application/json": {"schema": {"anyOf": schemas} if forms[1:] else schemas[0]}}
    return {"requestBody": {"required": True, "content": content}}


async def _no_such_route(request: Request, refusal: HTTPException) -> Response:
    path = request.scope["path"]
    if refusal.status_code == 405:
        message = f"{brief(path)} does not take {brief(request.method)}"
        error = SamebitsError(message, code="method_not_allowed")
    else:
        advice = f". Use {CHAT_URL}, {RESPONSES_URL} or {COMPLETIONS_URL}"
        if path.startswith((f"{RESPONSES_URL}/", "/v1/conversations")):
            advice = f": {NOTHING_IS_STORED}"
        message = f"there is no route {brief(path)}{advice}"
        error = SamebitsError(message, code="not_found")
    response = refuse(request.scope, error)
    response.headers.update(refusal.headers or {})
    return response
