"""The first rows of a job's input as prompts that any OpenAI-compatible server takes."""

import base64
import io
import itertools
from collections.abc import Sequence
from pathlib import Path

from PIL import Image

from samebits.checkpoint.pipeline import Task
from samebits.errors import InvalidRequestError
from samebits.jobs.inputs.entry import Entry, bad_input
from samebits.jobs.inputs.image_files import ImageReader
from samebits.jobs.inputs.readers import InputFile
from samebits.jobs.inputs.rows import Cells, read_row
from samebits.jobs.settings import JobSettings
from samebits.util import progress
from samebits.util.validation import Json


def first_prompts(
    path: Path, raw: bool, limit: int, task: Task = "generate"
) -> list[tuple[int, str | list[Json]]]:
    """With their lines: raw texts, or OpenAI messages whose images are data URLs."""
    settings = JobSettings(raw=raw) if task == "generate" else JobSettings(task="embed")
    try:
        entries = list(itertools.islice(InputFile(path, None, settings.suits).entries(), limit + 1))
    except OSError as error:
        raise bad_input(f"cannot read {path}: {error.strerror}") from None
    if not entries:
        raise bad_input(f"{path.name} has no rows")
    if len(entries) > limit:
        progress.note(f"checking the first {limit} rows of {path.name}; --limit changes that")
    prompts = []
    for entry in entries[:limit]:
        try:
            prompts.append((entry.line, _row_prompt(entry, settings, path.parent)))
        except InvalidRequestError as error:
            raise bad_input(f"{path.name}, line {entry.line}: {error}") from None
    return prompts


def _row_prompt(entry: Entry, settings: JobSettings, folder: Path) -> str | list[Json]:
    for name in ("sampling_params", "tools", "tool_choice", "body"):
        if Cells(entry.fields).filled(name) is not None:
            raise bad_input(f"check runs plain prompts or messages, and cannot honour {name}")
    row = read_row(entry, entry.line, settings)
    if row.error:
        raise row.error
    if row.texts:
        return row.texts[0]
    if row.raw_prompt is not None:
        if row.images:
            raise bad_input("check takes images only in chat messages, so drop --raw")
        return row.raw_prompt
    images = [image_part(ImageReader(folder).read(each).open().content) for each in row.images]
    return [
        {**message, "content": _content(message["content"], images)} for message in row.messages
    ]


def _content(parts: Sequence[str | int], images: Sequence[Json]) -> str | list[Json]:
    """A plain string where that will do, since not every server takes a list of parts."""
    if len(parts) == 1 and isinstance(parts[0], str):
        return parts[0]
    return [{"type": "text", "text": p} if isinstance(p, str) else images[p] for p in parts]


def image_part(file: bytes | Image.Image) -> Json:
    """An image file as a part of an OpenAI message."""
    assert isinstance(file, bytes)  # a file of rows cannot hold a PIL image
    with Image.open(io.BytesIO(file)) as image:
        kind = image.get_format_mimetype()
    url = f"data:{kind};base64,{base64.b64encode(file).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}
