"""What an operator may ask of a server. Each field is a flag of `samebits serve`."""

import ipaddress
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from samebits.adapters.named import read_modules
from samebits.errors import InvalidRequestError
from samebits.settings import round_count
from samebits.util.validation import Between, check_fields, setting

_MEGABYTE = 1_000_000


_Count = Annotated[int, Between(1)]
_Megabytes = Annotated[float, Between(1 / _MEGABYTE)]


@dataclass(frozen=True, kw_only=True)
class ServerSettings:
    host: str = setting("0.0.0.0 serves other machines too.", "127.0.0.1")
    port: Annotated[int, Between(0, 65535)] = setting("0 picks a free one.", 8000)
    served_model_name: str | None = setting("The model's id in the API; by default its name.")
    chat_template: str | None = setting("A Jinja file, or Jinja text, to replace the model's.")
    lora_modules: Sequence[str] = setting("Adapters for `model` to choose: NAME=PATH ...", ())
    model_memory: str | None = setting(
        "Most memory for the weights and caches of all models, as in 8G."
    )

    api_key: str | None = setting("Require this bearer token.")
    no_api_key: bool = setting("Make no key, even for --host or --allow-lora-dir.", False)
    allow_host: Sequence[str] = setting("A name that clients may reach this server by.", ())
    allow_origin: Sequence[str] = setting("A web site whose pages may call the API.", ())
    allow_image_dir: Sequence[Path] = setting("A folder that images may be read from.", ())
    allow_image_host: Sequence[str] = setting("A HOST or HOST:PORT to fetch images from.", ())
    allow_lora_dir: str | None = setting("Let clients load adapters from below this folder.")
    auto_truncate: bool = setting("Cut texts that are too long to embed or score.", False)

    max_body_mb: _Megabytes = setting("Largest request.", 64)
    max_images: Annotated[int, Between(0)] = setting("Most images in a request.", 32)
    max_choices: _Count = setting("Most prompts times n.", 128)
    max_queue: _Count = setting("Most choices running or waiting.", 1024)
    max_memory_mb: _Megabytes = setting("Most memory for results, images and text.", 2000)
    max_served_loras: _Count = setting("Most adapters up to which clients may load.", 64)
    shutdown_seconds: Annotated[float, Between(0)] = setting("For open requests, on a stop.", 30)

    @property
    def is_public(self) -> bool:
        try:
            return not ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host.lower() != "localhost"

    @property
    def lacks_key(self) -> bool:
        """Whether the server is to make one up."""
        is_exposed = self.is_public or self.allow_lora_dir is not None
        return is_exposed and self.api_key is None and not self.no_api_key

    @property
    def max_body_bytes(self) -> int:
        return round(self.max_body_mb * _MEGABYTE)

    @property
    def max_memory_bytes(self) -> int:
        return round(self.max_memory_mb * _MEGABYTE)

    @property
    def model_bytes(self) -> int | None:
        size = round_count(self.model_memory)
        if isinstance(size, str) or size == 0:
            raise InvalidRequestError(
                f"--model-memory takes a size such as 8G or 500M, not {self.model_memory!r}"
            )
        return size if isinstance(size, int) else None

    def __post_init__(self) -> None:
        vars(self)["allow_image_dir"] = [Path(each).expanduser() for each in self.allow_image_dir]
        check_fields(self)
        # An empty key is usually an unset shell variable, and must not leave the server open.
        key = self.api_key
        if key is not None and not (key and all("!" <= character <= "~" for character in key)):
            raise InvalidRequestError("--api-key must be one or more visible ASCII characters")
        if key is not None and self.no_api_key:
            raise InvalidRequestError("--no-api-key cannot go with --api-key or SAMEBITS_API_KEY")
        for origin in self.allow_origin:
            scheme, _, place = origin.partition("://")
            if origin != "*" and (not scheme or not place or "/" in place):
                raise InvalidRequestError(
                    f"--allow-origin takes an origin such as https://example.com, not {origin!r}"
                )
        for host in [*self.allow_host, *self.allow_image_host]:
            if not host or "/" in host:
                raise InvalidRequestError(
                    f"--allow-host and --allow-image-host take a name such as example.com, "
                    f"not {host!r}"
                )
        for folder in self.allow_image_dir:
            if not folder.is_dir():
                raise InvalidRequestError(f"--allow-image-dir takes a folder, not {folder}")
        # As a `Path`, an unset shell variable would allow the working folder.
        given = self.allow_lora_dir
        if given is not None and not (given and Path(given).expanduser().is_dir()):
            raise InvalidRequestError(f"--allow-lora-dir takes a folder, not {given!r}")
        read_modules(self.lora_modules)  # a slip shows before the model loads
