"""One log line and a few measurements for each request. Neither ever holds a prompt's text."""

import logging
import time
import traceback
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import quote

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from samebits.anthropic_api import MESSAGES_URL, anthropic_error
from samebits.errors import SamebitsError
from samebits.openai_api import error_body, error_status
from samebits.server import log
from samebits.server.metrics import Metrics, labelled
from samebits.server.wire import json_response
from samebits.util.validation import Json

CLIENT_LEFT = 499  # nginx's status for it


class WithoutErrorTexts(logging.Formatter):
    """A traceback keeps its frames and types. An error's own words may quote a request."""

    def formatException(self, ei: Any) -> str:
        lines, error, seen = [], ei[1], set()
        while error is not None and id(error) not in seen:
            seen.add(id(error))
            lines += [*traceback.format_tb(error.__traceback__), f"{type(error).__name__}\n"]
            error = error.__cause__ or error.__context__
        return "".join(["Traceback (the error, then its causes):\n", *lines]).rstrip()


@dataclass
class Visit:
    """What the layers below learn of one request."""

    peer: str  # the connection's address, whatever a proxy's headers say
    started: float = field(default_factory=time.monotonic)
    model: str = ""  # the one whose engine it was for
    status: int | None = None
    error_code: str | None = None  # not the message, which may quote the request
    first_token_seconds: float | None = None
    usage: Json | None = None

    @staticmethod
    def of(scope: Scope) -> "Visit":
        visit: Visit = scope.setdefault("samebits.visit", Visit(_address(scope)))
        return visit

    @property
    def seconds(self) -> float:
        return time.monotonic() - self.started

    def note_token(self) -> None:
        if self.first_token_seconds is None:
            self.first_token_seconds = self.seconds

    def note_error(self, error: Exception) -> None:
        self.status, self.error_code = error_status(error), error_body(error)["error"]["code"]
        if not isinstance(error, SamebitsError):
            log.error("a request failed unexpectedly", exc_info=error)


def _address(scope: Scope) -> str:
    return str((scope.get("client") or "-")[0])


def refuse(scope: Scope, error: Exception) -> Response:
    """Anthropic's clients name their version, also on the routes that both APIs have."""
    Visit.of(scope).note_error(error)
    if scope["path"].startswith(MESSAGES_URL) or "anthropic-version" in Headers(scope=scope):
        return json_response(anthropic_error(error), error_status(error))
    return json_response(error_body(error), error_status(error))


@dataclass
class ErrorsAsJson:
    """Answers whatever the layers below raise in the shape that the client expects."""

    app: ASGIApp

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        visit = Visit.of(scope)
        try:
            await self.app(scope, receive, send)
        except ClientDisconnect:
            visit.status = CLIENT_LEFT
        except Exception as error:
            has_begun = visit.status is not None
            response = refuse(scope, error)
            if not has_begun:
                await response(scope, receive, send)


@dataclass
class Observer:
    app: ASGIApp
    metrics: Metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        visit = Visit.of(scope)

        async def send_and_note(message: Message) -> None:
            visit.status = message.get("status", visit.status)
            await send(message)

        try:
            await self.app(scope, receive, send_and_note)
        finally:
            self._record(scope, visit)

    def _record(self, scope: Scope, visit: Visit) -> None:
        metrics, seconds = self.metrics, visit.seconds
        route = getattr(scope.get("route"), "path", "other")  # a label must have few values
        model = metrics.labels_for(visit.model)
        metrics.requests.labels(route, visit.status or CLIENT_LEFT, *model).inc()
        details = f" {visit.error_code}" if visit.error_code else ""
        details += f" model={visit.model!r}" if any(model) else ""
        if visit.first_token_seconds is not None:
            labelled(metrics.first_token_seconds, model).observe(visit.first_token_seconds)
        if usage := visit.usage:
            prompt, generated = usage["prompt_tokens"], usage.get("completion_tokens", 0)
            cached = usage.get("prompt_tokens_details", {}).get("cached_tokens", 0)
            labelled(metrics.answer_seconds, model).observe(seconds)
            labelled(metrics.prompt_tokens, model).inc(prompt)
            labelled(metrics.cached_tokens, model).inc(cached)
            details += f" prompt={prompt} cached={cached} generated={generated}"
        is_routine = visit.status in (200, 304) and scope["method"] in ("GET", "HEAD")
        client = _address(scope)
        line = (client, scope["method"], quote(scope["path"][:100]), visit.status, seconds, details)
        log.log(logging.DEBUG if is_routine else logging.INFO, "%s %s %s %s %.2fs%s", *line)
