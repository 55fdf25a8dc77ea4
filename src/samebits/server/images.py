"""The images of one request: data URLs, and otherwise only what the operator has allowed."""

import os
import time
import urllib.parse
import urllib.request
from pathlib import Path

import httpx

from samebits.checks import brief
from samebits.errors import InvalidRequestError
from samebits.prompts.images import FETCH_SECONDS, describe_source, read_image_bytes
from samebits.server.settings import ServerSettings

MAX_REDIRECTS = 5


class RequestImages:
    """Files and downloads share one allowance, as if they had come in the body."""

    def __init__(self, settings: ServerSettings) -> None:
        self._settings = settings
        self._deadline = time.monotonic() + FETCH_SECONDS
        self.bytes_read = 0

    def load(self, location: str) -> bytes:
        try:
            match location[:8].partition(":")[0].lower():
                case "data":
                    return read_image_bytes(location)
                case "http" | "https":
                    return self._fetch(location)
                case "file":
                    path = urllib.parse.urlsplit(location).path
                    return self._read(urllib.request.url2pathname(path))
                case _:
                    return self._read(location)
        except InvalidRequestError:
            raise
        except (httpx.HTTPError, httpx.InvalidURL, OSError, ValueError, RuntimeError) as error:
            reason = getattr(error, "strerror", None) or error
            raise InvalidRequestError(
                f"cannot read {describe_source(location)}: {reason}", code="invalid_image"
            ) from None

    def _read(self, location: str) -> bytes:
        given = [Path(os.path.normpath(folder.absolute())) for folder in self._settings.image_dirs]
        real = [folder.resolve() for folder in given]
        # By its text first: merely looking at a path can reach the network, or show what exists.
        path = Path(os.path.normpath(Path(location).absolute()))
        is_inside = any(map(path.is_relative_to, given + real))
        if not is_inside or not any(map((path := path.resolve()).is_relative_to, real)):
            raise _not_allowed(f"read the path {brief(location)}", "--allow-image-dir")
        if not path.is_file():  # a pipe would never end
            raise OSError("there is no such file")
        self._count(path.stat().st_size)
        return path.read_bytes()

    def _fetch(self, url: str) -> bytes:
        headers = {"User-Agent": "samebits", "Accept-Encoding": "identity"}
        request = httpx.Request("GET", url, headers=headers)
        self._check_host(request.url)
        with httpx.Client(headers=headers) as client:
            for _ in range(MAX_REDIRECTS + 1):
                with client.stream("GET", request.url, timeout=self._seconds_left()) as response:
                    if response.next_request is None:
                        return self._download(response)
                    request = response.next_request
                self._check_host(request.url)
        raise OSError(f"it redirects more than {MAX_REDIRECTS} times")

    def _check_host(self, url: httpx.URL) -> None:
        host = f"[{url.host}]" if ":" in url.host else url.host
        port = url.port or {"http": 80, "https": 443}.get(url.scheme)
        allowed = {name.lower() for name in self._settings.image_hosts}
        if allowed.isdisjoint([url.host, host, f"{host}:{port}"]):
            raise _not_allowed(f"fetch from {brief(f'{host}:{port}')}", "--allow-image-host")

    def _download(self, response: httpx.Response) -> bytes:
        if not response.is_success:
            raise OSError(f"HTTP status {response.status_code}")
        pieces = []
        for piece in response.iter_raw():  # never inflated, so the count is what it takes
            self._count(len(piece))
            self._seconds_left()
            pieces.append(piece)
        return b"".join(pieces)

    def _seconds_left(self) -> float:
        if (left := self._deadline - time.monotonic()) <= 0:
            raise OSError(f"the request's images took over {FETCH_SECONDS} seconds")
        return left

    def _count(self, size: int) -> None:
        self.bytes_read += size
        if self.bytes_read > (limit := self._settings.max_body_bytes):
            raise InvalidRequestError(
                f"the request's images are over the limit of {limit:,} bytes",
                code="request_too_large",
            )


def _not_allowed(action: str, flag: str) -> InvalidRequestError:
    return InvalidRequestError(
        f"this server may not {action}. Send the image as a data URL "
        f"(data:image/png;base64,...), or ask the operator for {flag}",
        code="image_not_allowed",
    )
