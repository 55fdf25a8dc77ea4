"""Pictures drawn by the tests, and messages that carry them."""

import base64
import io

import numpy as np
from PIL import Image, ImageDraw


def noise(width, height, seed=0):
    """Smooth colour plus grain, so that both resizing and tile order matter."""
    rng = np.random.default_rng(seed)
    coarse = Image.fromarray(rng.integers(0, 256, (4, 5, 3), np.uint8)).resize((width, height))
    grain = rng.integers(-40, 41, (height, width, 3))
    return Image.fromarray(np.clip(np.asarray(coarse) + grain, 0, 255).astype(np.uint8))


def shape(kind, colour, size=(96, 96)):
    """A "circle" or a "square" on white."""
    picture = Image.new("RGB", size, "white")
    draw = ImageDraw.Draw(picture)
    box = (size[0] // 5, size[1] // 5, size[0] * 4 // 5, size[1] * 4 // 5)
    {"circle": draw.ellipse, "square": draw.rectangle}[kind](box, fill=colour)
    return picture


def encoded(picture, file_format="PNG", **options):
    buffer = io.BytesIO()
    picture.save(buffer, file_format, **options)
    return buffer.getvalue()


def data_url(picture):
    content = picture if isinstance(picture, bytes) else encoded(picture)
    return "data:image/png;base64," + base64.b64encode(content).decode()


def user(*parts):
    """A user message. Strings are text, and anything else is an image."""
    if len(parts) == 1 and isinstance(parts[0], str):
        return {"role": "user", "content": parts[0]}
    content = [
        {"type": "text", "text": part}
        if isinstance(part, str)
        else {"type": "image", "image": part}
        for part in parts
    ]
    return {"role": "user", "content": content}
