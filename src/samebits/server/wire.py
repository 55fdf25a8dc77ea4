"""JSON on its way in and out."""

import asyncio
import json
from collections.abc import Callable
from typing import Any, NoReturn

from starlette.requests import Request
from starlette.responses import Response

from samebits.errors import InvalidRequestError
from samebits.openai_api import error_body, error_status

MAX_DEPTH = 64
MAX_VALUES = 2_000_000  # a parsed value takes up to 30 times its size in the body
IDLE_UPLOAD_SECONDS = 30

_HEADERS_OF_STATUS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
# ASCII only: some clients split event streams at Unicode line separators.
_ENCODER = json.JSONEncoder(allow_nan=False, separators=(",", ":"))


def json_response(content: object, status: int = 200) -> Response:
    headers = _HEADERS_OF_STATUS.get(status)
    return Response(_ENCODER.encode(content), status, headers, "application/json")


def error_response(error: BaseException) -> Response:
    return json_response(error_body(error), error_status(error))


def stream_event(content: object) -> bytes:
    return f"data: {_ENCODER.encode(content)}\n\n".encode()


async def read_body(request: Request, max_bytes: int, hold: Callable[[int], None]) -> bytearray:
    """`hold` is told of each piece before it is kept, and may refuse it."""
    too_large = _too_large(f"the body is over the limit of {max_bytes:,} bytes")
    if int(request.headers.get("content-length", 0)) > max_bytes:
        raise too_large
    body, loop = bytearray(), asyncio.get_running_loop()
    try:
        async with asyncio.timeout(IDLE_UPLOAD_SECONDS) as deadline:
            async for piece in request.stream():
                if len(body) + len(piece) > max_bytes:
                    raise too_large
                hold(len(piece))
                body += piece
                deadline.reschedule(loop.time() + IDLE_UPLOAD_SECONDS)
    except TimeoutError:
        raise InvalidRequestError(
            f"no part of the body arrived for {IDLE_UPLOAD_SECONDS} seconds", code="request_timeout"
        ) from None
    return body


def parse_body(body: bytearray) -> dict[str, Any]:
    if sum(map(body.count, (b",", b"[", b"{"))) > MAX_VALUES:
        raise _too_large(f"the body is over the limit of {MAX_VALUES:,} JSON values")
    too_deep = InvalidRequestError(f"the body is nested over {MAX_DEPTH} levels deep")
    try:
        parsed = json.loads(body, parse_constant=_refuse_constant)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise InvalidRequestError(f"the body is not valid JSON: {error}") from None
    if not isinstance(parsed, dict):
        raise InvalidRequestError("the body must be a JSON object")
    level: list[Any] = [parsed]
    for _ in range(MAX_DEPTH):
        inner = (v for one in level for v in (one.values() if isinstance(one, dict) else one))
        if not (level := [value for value in inner if isinstance(value, dict | list)]):
            return parsed
    raise too_deep


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a JSON number")


def _too_large(message: str) -> InvalidRequestError:
    return InvalidRequestError(message, code="request_too_large")
