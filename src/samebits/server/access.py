"""Who may talk to the server, and who counts as the same client."""

import hashlib
import hmac
import ipaddress
import json
from collections.abc import Awaitable, Callable
from typing import Annotated
from urllib.parse import urlsplit

from fastapi import Depends
from fastapi.security import APIKeyHeader, HTTPAuthorizationCredentials, HTTPBearer
from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from samebits.errors import SamebitsError
from samebits.params import SamplingParams
from samebits.server.observation import Visit, refuse
from samebits.server.settings import ServerSettings
from samebits.util.validation import Json, brief

_BEARER = HTTPBearer(auto_error=False)
_KEY_HEADER = APIKeyHeader(name="x-api-key", auto_error=False)  # Anthropic's
_PROXY_HEADERS = ("x-forwarded-for", "x-real-ip", "forwarded")
_CLIENT_FIELDS = ("user", "safety_identifier", "prompt_cache_key", "cache_salt")


class SiteCheck:
    """Keeps out other web sites, which a browser would otherwise let reach a local port.

    They show in `Origin`, or in `Host` if they have pointed their own name at this machine.
    """

    def __init__(self, app: ASGIApp, settings: ServerSettings) -> None:
        self._app = app
        self._names = {"localhost", *map(host_name, [settings.host, *settings.allow_host])}
        self._origins = {origin.lower() for origin in settings.allow_origin}
        self._is_public = settings.is_public

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if error := self._refusal(Headers(scope=scope)):
            await refuse(scope, error)(scope, receive, send)
        else:
            await self._app(scope, receive, send)

    def _refusal(self, headers: Headers) -> SamebitsError | None:
        host, origin = headers.get("host", "").lower(), headers.get("origin")
        if host and not self._knows(host_name(host)):  # some health checkers send none
            return _forbidden(f"the host {brief(host)}", "--allow-host")
        is_foreign = origin not in (None, f"http://{host}", f"https://{host}")
        if is_foreign and self._origins.isdisjoint([origin, "*"]):
            return _forbidden(f"the origin {brief(origin)}", "--allow-origin")
        return None

    def _knows(self, name: str) -> bool:
        if not self._names.isdisjoint([name, "*"]):
            return True
        try:  # unlike a name, an address cannot be pointed here by someone else
            return ipaddress.ip_address(name).is_loopback or self._is_public
        except ValueError:
            return False


def key_check(api_key: str) -> Callable[..., Awaitable[None]]:
    expected = hashlib.sha256(api_key.encode()).digest()  # so that not even its length shows

    async def check(
        bearer: Annotated[HTTPAuthorizationCredentials | None, Depends(_BEARER)],
        key: Annotated[str | None, Depends(_KEY_HEADER)],
    ) -> None:
        given = (bearer.credentials if bearer else "", key or "")
        digests = (hashlib.sha256(each.encode()).digest() for each in given)
        if not any(hmac.compare_digest(digest, expected) for digest in digests):
            raise SamebitsError(
                "the API key is missing or wrong. Send it as 'Authorization: Bearer KEY' "
                "or 'x-api-key: KEY'",
                code="invalid_api_key",
            )

    return check


def client_salt(request: Request, body: Json) -> str:
    """The `cache_salt` that keeps a client's cached work from every other client.

    Anyone can write a proxy's headers, so they count beside the connection's address, not for it.
    """
    SamplingParams(cache_salt=body.get("cache_salt"))  # a wrong one is refused, not hashed
    given, metadata = request.headers.getlist, body.get("metadata")
    keys = {*(each.removeprefix("Bearer ") for each in given("authorization")), *given("x-api-key")}
    headers = [sorted(keys), *map(given, _PROXY_HEADERS)]
    user_id = metadata.get("user_id") if isinstance(metadata, dict) else None  # Anthropic's `user`
    client = [Visit.of(request.scope).peer, headers, user_id, *map(body.get, _CLIENT_FIELDS)]
    return hashlib.sha256(json.dumps(client).encode()).hexdigest()


def host_name(host: str) -> str:
    """Without its port, or the brackets of an IPv6 address."""
    try:
        return urlsplit(f"//{host}").hostname or host
    except ValueError:
        return host


def _forbidden(what: str, flag: str) -> SamebitsError:
    return SamebitsError(
        f"{what} is not allowed. The operator can allow it with {flag}", code="forbidden"
    )
