"""What an operator may ask of a server."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from samebits.errors import InvalidRequestError


@dataclass(frozen=True, kw_only=True)
class ServerSettings:
    host: str = "127.0.0.1"
    port: int = 8000
    model_name: str | None = None  # by default, the model as it was given
    chat_template: str | None = None
    api_key: str | None = None
    allowed_hosts: Sequence[str] = ()
    allowed_origins: Sequence[str] = ()
    image_dirs: Sequence[Path] = ()
    image_hosts: Sequence[str] = ()
    max_body_bytes: int = 64_000_000
    max_images: int = 32
    max_choices: int = 128  # of one request: prompts times n
    max_queue: int = 1024  # choices of all open requests, running or waiting
    max_memory_bytes: int = 2_000_000_000  # for all results, and the images being decoded
    shutdown_seconds: float = 30

    def __post_init__(self) -> None:
        # An empty key is usually an unset shell variable, and must not leave the server open.
        key = self.api_key
        if key is not None and not (key and all("!" <= character <= "~" for character in key)):
            raise InvalidRequestError("--api-key must be one or more visible ASCII characters")
        for origin in self.allowed_origins:
            scheme, _, place = origin.partition("://")
            if origin != "*" and (not scheme or not place or "/" in place):
                raise InvalidRequestError(
                    f"--allow-origin takes an origin such as https://example.com, not {origin!r}"
                )
        for host in [*self.allowed_hosts, *self.image_hosts]:
            if not host or "/" in host:
                raise InvalidRequestError(
                    f"--allow-host and --allow-image-host take a name such as example.com, "
                    f"not {host!r}"
                )
        for folder in self.image_dirs:
            if not folder.is_dir():
                raise InvalidRequestError(f"--allow-image-dir takes a folder, not {folder}")
