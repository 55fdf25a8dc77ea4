"""JSON on its way in and out."""

import asyncio
import json
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import numpy as np
from starlette.requests import Request
from starlette.responses import Response

from samebits.errors import InvalidRequestError
from samebits.util.validation import Json

MAX_DEPTH = 64
MAX_VALUES = 2_000_000  # a parsed value takes up to 30 times its size in the body
UPLOAD_SECONDS = 30  # how far an upload may fall behind the least rate
LEAST_UPLOAD_RATE = 50_000  # bytes a second

_SMALL_BODY_BYTES = 64_000  # uvicorn buffers as much for any connection
_SLICE_ITEMS = 256
_NOT_MARKS = bytes(set(range(256)) - set(b'",[{'))
_HEADERS_OF_STATUS = {
    401: {"WWW-Authenticate": "Bearer"},
    408: {"Connection": "close"},
    429: {"Retry-After": "1"},
}
# ASCII only: some clients split event streams at Unicode line separators.
_ENCODER = json.JSONEncoder(allow_nan=False, separators=(",", ":"))


def json_response(content: object, status: int = 200) -> Response:
    headers = _HEADERS_OF_STATUS.get(status)
    return Response(_ENCODER.encode(content), status, headers, "application/json")


def whole_json(content: object) -> Iterator[str]:
    yield _ENCODER.encode(content)


def json_in_pieces(content: object) -> Iterator[str]:
    """The encoder holds the GIL for a whole call, so each call gets only a slice of a long list."""
    if isinstance(content, dict) and content:
        for index, (key, value) in enumerate(content.items()):
            yield f"{',' if index else '{'}{_ENCODER.encode(key)}:"
            is_parts = key == "content" and "status" in content  # of an output item
            is_nested = isinstance(value, list) and (key in ("choices", "output") or is_parts)
            yield from json_in_pieces(iter(value) if is_nested else value)
        yield "}"
    elif isinstance(content, Iterator):  # of items that may each be large
        yield "["
        for index, item in enumerate(content):
            yield "," if index else ""
            yield from json_in_pieces(item)
        yield "]"
    elif isinstance(content, list) and content:
        for start in range(0, len(content), _SLICE_ITEMS):
            items = _ENCODER.encode(content[start : start + _SLICE_ITEMS])[1:-1]
            yield f"{',' if start else '['}{items}"
        yield "]"
    else:
        yield _ENCODER.encode(content)


async def read_body(request: Request, max_bytes: int, hold: Callable[[int], None]) -> bytearray:
    """`hold` is told the size so far, and may refuse it. A small body is never refused."""
    too_large = _too_large(f"the body is over the limit of {max_bytes:,} bytes")
    if int(request.headers.get("content-length", 0)) > max_bytes:
        raise too_large
    body, loop = bytearray(), asyncio.get_running_loop()
    due = loop.time() + UPLOAD_SECONDS
    try:
        async with asyncio.timeout_at(due) as deadline:
            async for piece in request.stream():
                if (size := len(body) + len(piece)) > max_bytes:
                    raise too_large
                if size > _SMALL_BODY_BYTES:
                    hold(size)
                body += piece
                # Bytes earn time, but a fast start cannot save it up for trickling later.
                due = min(due + len(piece) / LEAST_UPLOAD_RATE, loop.time() + UPLOAD_SECONDS)
                deadline.reschedule(due)
    except TimeoutError:
        raise InvalidRequestError(
            f"the body came too slowly: it fell {UPLOAD_SECONDS} seconds behind "
            f"{LEAST_UPLOAD_RATE:,} bytes a second",
            code="request_timeout",
        ) from None
    return body


def parse_body(body: bytearray) -> Json:
    if _has_too_many_values(body):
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


def _has_too_many_values(body: bytearray) -> bool:
    """Known before parsing: every value follows a comma or bracket that is outside all strings."""
    if sum(map(body.count, (b",", b"[", b"{"))) <= MAX_VALUES:
        return False
    if 0 in body:  # UTF-16 or UTF-32, where part of any character can look like a quote
        return True
    marks = body.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _NOT_MARKS)
    quotes = np.frombuffer(marks, np.uint8) == ord('"')
    quoted = quotes | np.logical_xor.accumulate(quotes)
    return len(marks) - int(np.count_nonzero(quoted)) > MAX_VALUES


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a JSON number")


def _too_large(message: str) -> InvalidRequestError:
    return InvalidRequestError(message, code="request_too_large")
