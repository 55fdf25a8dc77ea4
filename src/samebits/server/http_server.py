"""The port, and starting and stopping on it."""

import asyncio
import os
import secrets
import socket
import time
from dataclasses import replace
from types import FrameType

import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol

from samebits.errors import InvalidRequestError
from samebits.server import log
from samebits.server.app import create_app
from samebits.server.rota import Rota
from samebits.server.service import Service
from samebits.server.settings import ServerSettings
from samebits.util.machine import gigabytes

HEADER_SECONDS = 30

_KEEP_ALIVE_SECONDS = 75  # longer than clients' pools, so that it is they who close
_LAST_WORDS_SECONDS = 2  # for failed requests to send their errors
_POLL_SECONDS = 0.05


def bind(settings: ServerSettings) -> socket.socket:
    """Claim the port without listening yet, so that a taken one shows before a model loads."""
    port = None
    try:
        found = socket.getaddrinfo(settings.host, settings.port, type=socket.SOCK_STREAM)
        family, kind, protocol, _, address = min(found, key=lambda one: one[0] != socket.AF_INET)
        port = socket.socket(family, kind, protocol)
        if os.name != "nt":  # there, it would let two servers share the port
            port.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        port.bind(address)
        return port
    except (OSError, UnicodeError) as error:
        if port:
            port.close()
        reason = getattr(error, "strerror", None) or error
        raise InvalidRequestError(
            f"cannot listen on {settings.host} port {settings.port}: {reason}. "
            "Choose another with --host or --port"
        ) from None


class _Connection(H11Protocol):
    """uvicorn has no deadline for headers, nor for the rest of a body that was refused."""

    _closing: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._set_deadline(True)

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        self._set_deadline(self.cycle is None or self.cycle.response_complete)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._set_deadline(False)

    def _set_deadline(self, awaits_request: bool) -> None:
        if awaits_request and not self._closing:
            self._closing = self.loop.call_later(HEADER_SECONDS, self.transport.close)
        elif self._closing and not awaits_request:
            self._closing.cancel()
            self._closing = None


class HttpServer(uvicorn.Server):
    """On a signal, open requests get `shutdown_seconds` to finish. A second one cuts that short."""

    def __init__(self, rota: Rota, settings: ServerSettings, port: socket.socket) -> None:
        self._made_key = secrets.token_hex(16) if settings.lacks_key else None
        settings = replace(settings, api_key=self._made_key or settings.api_key)
        self.service = Service(rota, settings)
        self._port = port
        self._is_hurried = False
        host, number = port.getsockname()[:2]
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
        self.url = f"http://[{host}]:{number}" if ":" in host else f"http://{host}:{number}"
        config = uvicorn.Config(
            create_app(self.service),
            http=_Connection,
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            server_header=False,
            proxy_headers=False,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        )
        super().__init__(config)

    def serve_until_stopped(self) -> None:
        try:
            self.run([self._port])
        finally:
            self.service.close()

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        self._is_hurried, self.should_exit = self.should_exit, True

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        models, rota = self.service.models, self.service.rota
        cards = [card for card in map(models.card, models.bases) if "error" not in card]
        for card in cards:
            known = card["system_fingerprint"]
            about = f"fingerprint {known}" if known else f"to {card['task']}, loaded on demand"
            log.info("serving %s (%s)", card["id"], about)
        if rota.budget:
            log.info("the models share %s of memory (--model-memory)", gigabytes(rota.budget))
        page = self.url
        if key := self._made_key:
            log.info("clients need the API key %s (choose your own with --api-key)", key)
            page += f"/#key={key}"  # a browser never sends a fragment
        if "generate" in (tasks := dict.fromkeys(card["task"] for card in cards)):
            log.info("chat page at %s and API at %s/v1", page, self.url)
        else:
            log.info("API at %s/v1, to %s", self.url, " or ".join(tasks))

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        ending = asyncio.create_task(self._end_what_is_left())
        await super().shutdown(sockets)
        ending.cancel()

    async def _end_what_is_left(self) -> None:
        seconds = self.service.settings.shutdown_seconds
        if self.service.queue.used:
            log.info("stopping: open requests have %g s to finish. Ctrl-C ends them now", seconds)
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline and not self._is_hurried:
            await asyncio.sleep(_POLL_SECONDS)
        self.service.fail_running()
        await asyncio.sleep(_LAST_WORDS_SECONDS)
        for connection in list(self.server_state.connections):  # those that neither read nor send
            connection.transport.abort()
