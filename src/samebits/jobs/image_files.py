"""A row's images, read where the input is, so that an engine needs neither its disk nor network."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from PIL import Image

from samebits.errors import InvalidRequestError
from samebits.prompts.images import Picture, describe_source, open_picture, read_image_bytes

_URL = re.compile(r"(data|https?|file):", re.IGNORECASE)


@dataclass(frozen=True)
class ImageFile:
    name: str  # as an error message gives it
    content: bytes | Image.Image | InvalidRequestError

    def open(self) -> Picture:
        if isinstance(self.content, InvalidRequestError):
            raise self.content
        try:
            return open_picture(self.content)
        except InvalidRequestError as error:
            error.args = (str(error).replace(describe_source(self.content), self.name),)
            raise


def fetch_image(source: object, folder: Path) -> ImageFile:
    """A relative path starts at `folder`. A failure is kept for `open` to raise."""
    if isinstance(source, Mapping) and (source.get("bytes") or source.get("path")):
        source = source.get("bytes") or source["path"]  # how `datasets` stores an image
    if isinstance(source, str):
        source = source.strip() if _URL.match(source.lstrip()) else _locate(source.strip(), folder)
    try:
        content = source if isinstance(source, Image.Image) else read_image_bytes(source)
        return ImageFile(describe_source(source), content)
    except InvalidRequestError as error:
        return ImageFile(describe_source(source), error.with_traceback(None))


def _locate(path: str, folder: Path) -> str:
    if not path.strip("./\\") or path.startswith("~") or "://" in path:
        return path  # joined to the folder, these would put its name in a message
    return str(folder / path.replace("\\", "/"))  # a table may have been made on Windows
