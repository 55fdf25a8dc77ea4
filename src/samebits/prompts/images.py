"""Images as people have them, decoded to the upright RGB pixels that a viewer shows."""

import base64
import binascii
import contextlib
import hashlib
import io
import os
import struct
import time
import urllib.parse
import urllib.request
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from samebits.checks import brief
from samebits.errors import InvalidRequestError

MAX_PIXELS = 80_000_000
MAX_FILE_BYTES = 100_000_000
FETCH_SECONDS = 30
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF")


@dataclass(frozen=True)
class Picture:
    """An image that is known to decode. It stays compressed until a model needs its pixels."""

    content: bytes | Image.Image
    size: tuple[int, int]  # width and height, upright
    digest: bytes  # SHA-256 of the size and the pixels

    def pixels(self) -> Image.Image:
        return self.content if isinstance(self.content, Image.Image) else _decode(self.content)


def open_picture(source: object) -> Picture:
    """From a path, URL, data URL, bytes or PIL image. Errors name a file but not its folder."""
    if isinstance(source, Picture):
        return source
    content: bytes | Image.Image
    if isinstance(source, Image.Image):
        with _explained("the PIL image"):
            content = pixels = _as_shown(source)
    else:
        content = read_image_bytes(source)
        with _explained(describe_source(source)):
            pixels = _decode(content)
    digest = hashlib.sha256(struct.pack("<2I", *pixels.size))
    digest.update(pixels.tobytes())
    return Picture(content, pixels.size, digest.digest())


def read_image_bytes(source: object) -> bytes:
    """The file behind a path, URL or data URL, undecoded."""
    if isinstance(source, bytes | bytearray | memoryview):
        return bytes(source)
    if not isinstance(source, str | os.PathLike):
        raise _fault(
            f"an image must be a path, URL, data URL, bytes or PIL image, not {brief(source)}"
        )
    location = str(os.fspath(source))
    match location[:8].partition(":")[0].lower():
        case "data":
            content = _read_data_url(location)
        case "http" | "https":
            content = _fetch(location)
        case "file":
            content = _read_file(urllib.request.url2pathname(urllib.parse.urlsplit(location).path))
        case _:
            content = _read_file(location)
    if len(content) > MAX_FILE_BYTES:
        raise _fault(f"{describe_source(source)} is larger than {MAX_FILE_BYTES:,} bytes")
    return content


def describe_source(source: object) -> str:
    if not isinstance(source, str | os.PathLike) or str(source)[:5].lower() == "data:":
        return "the image data"
    location = str(os.fspath(source))
    return f"the image {brief(location if '://' in location else Path(location).name)}"


def _read_data_url(url: str) -> bytes:
    header, _, payload = url.partition(",")
    if not header.lower().endswith(";base64"):
        raise _fault("an image data URL must look like data:image/png;base64,...")
    try:
        return base64.b64decode("".join(payload.split()), validate=True)
    except (binascii.Error, ValueError) as error:
        raise _fault(f"the image data URL is not valid base64: {error}") from None


def _read_file(path: str) -> bytes:
    try:
        with Path(path).expanduser().open("rb") as file:
            return file.read(MAX_FILE_BYTES + 1)
    except (OSError, ValueError, RuntimeError) as error:
        reason = getattr(error, "strerror", None) or error
        raise _fault(f"cannot read {describe_source(path)}: {reason}") from None


def _fetch(url: str) -> bytes:
    import httpx

    content, deadline = bytearray(), time.monotonic() + FETCH_SECONDS
    agent = {"User-Agent": "samebits"}
    try:
        with httpx.stream(
            "GET", url, headers=agent, follow_redirects=True, timeout=FETCH_SECONDS
        ) as response:
            if not response.is_success:
                raise httpx.HTTPError(f"HTTP status {response.status_code}")
            for piece in response.iter_bytes():
                content += piece
                if time.monotonic() > deadline:
                    raise httpx.HTTPError(f"it took over {FETCH_SECONDS} seconds")
                if len(content) > MAX_FILE_BYTES:
                    break
    except (httpx.HTTPError, httpx.InvalidURL, UnicodeError) as error:
        raise _fault(f"cannot fetch {describe_source(url)}: {error}") from None
    return bytes(content)


def _decode(content: bytes) -> Image.Image:
    with Image.open(io.BytesIO(content), formats=FORMATS) as image:
        return _as_shown(image)


def _as_shown(image: Image.Image) -> Image.Image:
    """A new image: upright, 8-bit sRGB, with anything transparent laid over white."""
    if not 0 < image.width * image.height <= MAX_PIXELS:  # known from the header alone
        raise ValueError(
            f"it is {image.width} x {image.height}, and the limit is 1 to {MAX_PIXELS:,} pixels"
        )
    profile = image.info.get("icc_profile")
    image = ImageOps.exif_transpose(image)
    if image.mode in ("I", "F") or image.mode.startswith("I;16"):
        image = _to_eight_bits(image)
    alpha = None
    if image.has_transparency_data:
        image = image.convert("LA" if image.mode in ("L", "LA", "La") else "RGBA")
        alpha = image.getchannel("A")
    colours = _to_srgb(image, profile)
    shown = Image.new("RGB", image.size, "white")
    shown.paste(colours, mask=alpha)
    return shown


def _to_eight_bits(image: Image.Image) -> Image.Image:
    """Pillow clips deep greys at 255 where a viewer scales them."""
    values = np.nan_to_num(np.asarray(image).astype(np.float64))
    if image.mode == "F":
        white = 1.0 if values.max() <= 1 else 255.0
    else:
        white = 255.0 if image.mode == "I" and values.max() <= 255 else 65535.0
    grey = Image.fromarray(np.rint(np.clip(values, 0, white) * (255 / white)).astype(np.uint8))
    if (clear := image.info.get("transparency")) is not None:
        grey.putalpha(Image.fromarray((values != clear).astype(np.uint8) * 255))
    return grey


def _to_srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    if profile:
        from PIL import ImageCms

        mode = {"CMYK": "CMYK", "L": "L", "LA": "L"}.get(image.mode, "RGB")
        with contextlib.suppress(OSError, ImageCms.PyCMSError):  # viewers ignore a bad profile
            stored = ImageCms.ImageCmsProfile(io.BytesIO(profile))
            if "srgb" not in ImageCms.getProfileDescription(stored).lower():
                srgb = ImageCms.createProfile("sRGB")
                converted = ImageCms.profileToProfile(
                    image.convert(mode), stored, srgb, outputMode="RGB"
                )
                image = converted or image
    return image.convert("RGB")


@contextlib.contextmanager
def _explained(name: str) -> Iterator[None]:
    try:
        yield
    except UnidentifiedImageError:
        raise _fault(f"{name} is not a readable {', '.join(FORMATS)} file") from None
    except Image.DecompressionBombError:
        raise _fault(
            f"cannot decode {name}: it is over the limit of {MAX_PIXELS:,} pixels"
        ) from None
    except MemoryError:
        raise
    except Exception as error:  # decoders raise many types on damaged files
        raise _fault(f"cannot decode {name}: {error}") from None


def _fault(message: str) -> InvalidRequestError:
    return InvalidRequestError(message, param="image", code="invalid_image")
