"""Requests to the one server that the user named. Redirects are not followed."""

import asyncio
import json
import math
import re
import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import httpx

from samebits.audit.probes import RIVALS, Probe
from samebits.comparison.replies import Failure, Outcome, Reply
from samebits.comparison.responses import read_answer, read_error, read_model_ids, read_vectors
from samebits.errors import InvalidRequestError, SamebitsError
from samebits.util.validation import Between, Json, brief, setting

_ROUTES = ("/chat/completions", "/completions", "/models", "/embeddings")
_THIS_MACHINE = re.compile(r"localhost|127(\.\d+){3}|::1")
_BUSY = (429, 503)
_ATTEMPTS = 5
_LONGEST_PAUSE = 30.0


@dataclass(frozen=True)
class Target:
    url: str | None = setting("Check this OpenAI-compatible server.")
    model: str | None = None
    api_key: str | None = setting("Its bearer token; or set SAMEBITS_CHECK_API_KEY.")
    timeout: Annotated[float, Between(0.001)] = setting("Seconds for one request.", 300)
    concurrency: Annotated[int, Between(2, 512)] = setting("Requests at once.", 16)

    @property
    def embeds(self) -> bool:
        return (self.url or "").strip().partition("?")[0].rstrip("/").endswith("/embeddings")


class ServerError(SamebitsError):
    code = "server_error"

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status

    @property
    def is_refusal(self) -> bool:
        """Whether the server may have disliked the body. Some say so with a 500."""
        return self.status in (400, 403, 415, 422, 500, 501)


def api_root(url: str) -> httpx.URL:
    """From a server's bare address, its API's root, or one of its routes."""
    try:
        parsed = httpx.URL(url.strip())
    except httpx.InvalidURL:
        parsed = httpx.URL()
    if parsed.scheme not in ("http", "https") or not parsed.host or (parsed.port or 0) > 65535:
        raise InvalidRequestError(
            f"--url must look like http://localhost:8000/v1, not {brief(url)}", param="url"
        )
    path = parsed.path.rstrip("/")
    route = next((route for route in _ROUTES if path.endswith(route)), "")
    return parsed.copy_with(path=path.removesuffix(route) if path else "/v1")


class Client:
    """Call `negotiate` first. It finds which optional fields the server takes."""

    def __init__(self, target: Target, sampling: Json) -> None:
        self._root = api_root(target.url or "")
        self.address = str(self._root.copy_with(userinfo=b"", query=None))  # safe to print
        self.model = target.model
        self._timeout = target.timeout
        self._length_field = "max_tokens"
        self._max_tokens = sampling["max_tokens"]
        self._seed = sampling["seed"]
        self._fields: Json = {"temperature": sampling["temperature"]}
        self._cold_fields: list[str] = []
        self.http = _open_http(self._root.host, (target.api_key or "").strip())

    @property
    def takes_seed(self) -> bool:
        return "seed" in self._fields

    async def negotiate(self, raw: bool) -> None:
        """Refusals name fields in no common way, so each is tried on a one-token request."""
        self.model = self.model or await self._only_model()
        trial = Probe("a trial", "Hello" if raw else [{"role": "user", "content": "Hello"}])
        try:
            await self._complete(trial, 1, {})
        except ServerError as error:
            self._length_field = "max_completion_tokens"
            if not (error.is_refusal and await self.accepts(trial)):
                raise
        if raw:
            scores = [{"logprobs": count} for count in (RIVALS, 5, 1)]
        else:
            scores = [{"logprobs": True, "top_logprobs": count} for count in (RIVALS, 5)]
            scores.append({"logprobs": True})
        for alternatives in ([{"seed": self._seed}], scores):
            for fields in alternatives:
                if await self.accepts(trial, **fields):
                    self._fields |= fields
                    break
        for name, value in _past_the_cache().items():
            if await self.accepts(trial, **{name: value}):
                self._cold_fields.append(name)

    async def accepts(self, probe: Probe, **fields: Any) -> bool:
        try:
            await self._complete(probe, 1, fields)
        except ServerError as error:
            if error.is_refusal:
                return False
            raise
        return True

    async def ask(self, probe: Probe, *, cold: bool = True, max_tokens: int = 0) -> Outcome:
        """A `cold` request asks the server not to reuse its cache, if it can be asked."""
        fields = {k: v for k, v in _past_the_cache().items() if cold and k in self._cold_fields}
        try:
            return await self._complete(probe, max_tokens or self._max_tokens, fields)
        except ServerError as error:
            return Failure(str(error))

    async def embed(self, probes: Sequence[Probe]) -> list[Reply]:
        """In one request."""
        self.model = self.model or await self._only_model()
        body = {"model": self.model, "input": [probe.prompt for probe in probes]}
        try:
            return read_vectors(await self._send("/embeddings", body), len(probes))
        except ValueError:
            raise ServerError(
                f"{self.address}/embeddings did not answer in OpenAI's format"
            ) from None

    async def _only_model(self) -> str:
        advice = "Name the model: samebits check MODEL --url URL"
        try:
            ids = read_model_ids(await self._send("/models"))
        except ValueError:
            raise ServerError(f"{self.address}/models is not a list of models. {advice}") from None
        except ServerError as error:
            if error.status in (404, 405):
                raise ServerError(f"{error}. Is that the API's root? {advice}") from None
            raise
        if len(ids) != 1:
            listed = "".join(f", {brief(name)}" for name in ids[:8]) + ", ..." * (len(ids) > 8)
            raise ServerError(f"the server lists {len(ids)} models{listed}. {advice}")
        return ids[0]

    async def _complete(self, probe: Probe, max_tokens: int, fields: Json) -> Reply:
        raw = isinstance(probe.prompt, str)
        route, holder = ("/completions", "prompt") if raw else ("/chat/completions", "messages")
        body = {"model": self.model, holder: probe.prompt, self._length_field: max_tokens}
        try:
            return read_answer(await self._send(route, body | self._fields | fields))
        except ValueError:
            raise ServerError(f"{self.address}{route} did not answer in OpenAI's format") from None

    async def _send(self, route: str, body: Json | None = None) -> object:
        """Raises `ValueError` if a successful response is not JSON."""
        for attempt in range(1, _ATTEMPTS + 1):
            response = await self._exchange(route, body)
            if response.status_code not in _BUSY or attempt == _ATTEMPTS:
                break
            await asyncio.sleep(_pause(response, attempt))
        if not response.is_success:
            problem = f"{self.address}{route} answered {response.status_code}{_reason(response)}"
            raise ServerError(problem, response.status_code)
        return _json(response)

    async def _exchange(self, route: str, body: Json | None) -> httpx.Response:
        url = self._root.copy_with(path=self._root.path.rstrip("/") + route)
        content = None if body is None else json.dumps(body)
        headers = {"Content-Type": "application/json"} if content else {}
        try:
            async with asyncio.timeout(self._timeout):
                method = "POST" if content else "GET"
                return await self.http.request(method, url, content=content, headers=headers)
        except TimeoutError:
            problem = f"gave no answer in {self._timeout:g} seconds; --timeout allows more"
        except httpx.ConnectError as error:
            problem = f"cannot be reached: {error}"
        except httpx.HTTPError as error:
            problem = f"broke off: {str(error) or type(error).__name__}"
        raise ServerError(f"{self.address} {problem}")


def _open_http(host: str, key: str) -> httpx.AsyncClient:
    if not (key.isascii() and key.isprintable()):
        raise InvalidRequestError("the API key must be printable ASCII", param="api_key")
    authorization = {"Authorization": f"Bearer {key}"} if key else {}
    try:
        return httpx.AsyncClient(
            headers={"User-Agent": "samebits", **authorization},
            timeout=None,
            # With no idle connections, none can be closed by the server just as it is used again.
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=0),
            trust_env=not _THIS_MACHINE.fullmatch(host),  # which a proxy cannot reach
        )
    except (ImportError, OSError, ValueError, httpx.InvalidURL) as error:
        raise ServerError(
            f"the environment's proxy or TLS settings are unusable: {error}"
        ) from None


def _past_the_cache() -> Json:
    """vLLM's field, and llama.cpp's."""
    return {"cache_salt": secrets.token_urlsafe(32), "cache_prompt": False}


def _json(response: httpx.Response) -> object:
    try:
        return json.loads(response.text)
    except RecursionError:
        raise ValueError("nested too deeply") from None


def _pause(response: httpx.Response, attempt: int) -> float:
    try:
        asked = float(response.headers.get("Retry-After", "nan"))
    except ValueError:  # a date
        asked = math.nan
    return min(asked if asked >= 0 else 2.0 ** (attempt - 1), _LONGEST_PAUSE)


def _reason(response: httpx.Response) -> str:
    """Quoted, since a terminal would obey control characters in it."""
    if response.has_redirect_location:
        return f", a redirect to {response.headers['location'][:200]!r}. Pass that address instead"
    try:
        message = read_error(_json(response)) or response.text
    except ValueError:
        message = response.text
    advice = ". Pass a valid --api-key" if response.status_code == 401 else ""
    return (f": {message[:300]!r}" if message else "") + advice
