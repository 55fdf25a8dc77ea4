"""The prompts that a check runs: ours, or the user's."""

import base64
import io
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw

from samebits import progress
from samebits.errors import InvalidRequestError
from samebits.jobs.formats import InputFile
from samebits.jobs.formats.entry import Entry, bad_input
from samebits.jobs.images import fetch_image
from samebits.jobs.rows import Cells, read_row
from samebits.jobs.settings import JobSettings

Json = dict[str, Any]

# Long enough to span many cache blocks, and more than one partition of the keys.
_PASSAGE = (
    "The harbour town has one bakery, and its day follows the tide. When high water comes before "
    "dawn, the boats leave early, and the baker lights the oven at three so that the crews can "
    "take rye loaves with them. When it comes at noon, she sleeps until five and bakes white rolls "
    "for the school. The flour arrives on Tuesdays by the coast road, which floods at spring "
    "tides, so she keeps eleven sacks in the loft above the shop. Last February the road was shut "
    "for nine days. On the sixth she began to mix barley from the brewery into the dough, and on "
    "the eighth she added boiled potatoes. Nobody complained, and the ferryman still asks for that "
    "loaf. Her brother, who keeps the accounts, wants to buy a second oven and sell to the hotels "
    "across the bay. He has worked out that it would pay for itself in four summers, provided that "
    "the ferry keeps to its timetable and the price of gas stays where it is. She says that the "
    "ferry has never kept to its timetable, and that bread which has crossed the bay in an open "
    "boat is fit only for gulls. They have agreed to decide after the herring season.\n\n"
)
_TEXTS = (
    "Hi! What can you do?",
    _PASSAGE + "Should they buy the second oven? Give your reasons.",
    "Explain tides in five sentences.",
    "Write a Python function that merges two sorted lists.",
    _PASSAGE + "Retell this from the ferryman's point of view.",
    "A train covers 342 km in 2 h 15 min. Work out its average speed, step by step.",
    "Traduis en anglais, puis explique : « Il pleut des cordes à Genève, mais 東京 est au sec. »",
    "Invent a name for a boat, and tell the story behind it.",
)


@dataclass(frozen=True)
class Probe:
    name: str
    prompt: str | list[Json]  # raw text, or OpenAI messages whose images are data URLs


@dataclass(frozen=True)
class Plan:
    probes: Sequence[Probe]
    sampling: Json  # under names that `SamplingParams` and OpenAI share
    image_probes: Sequence[Probe] = ()  # also run, if the model takes images


def from_texts(texts: Sequence[str], raw: bool) -> list[Probe]:
    for number, text in enumerate(texts, 1):
        if not text.strip():
            raise InvalidRequestError(f"prompt {number} is empty", param="prompt")
    return [
        Probe(f"prompt {number}", text if raw else [{"role": "user", "content": text}])
        for number, text in enumerate(texts, 1)
    ]


def built_in(raw: bool) -> list[Probe]:
    """Lengths vary widely, and two prompts share a long prefix."""
    return from_texts(_TEXTS, raw)


def built_in_images() -> list[Probe]:
    """Their shapes differ, so that models cut them into different grids."""
    return [
        picture_probe("the wide picture", (448, 112), "red"),
        picture_probe("the tall picture", (64, 256), "blue"),
    ]


def filler_probe(label: str, raw: bool) -> Probe:
    """A long prompt. A new label at its start keeps it out of any prefix cache."""
    return from_texts([f"{label}\n{_PASSAGE * 2}Summarise this."], raw)[0]


def picture_probe(name: str, size: tuple[int, int], colour: str) -> Probe:
    picture, file = Image.new("RGB", size, "white"), io.BytesIO()
    ImageDraw.Draw(picture).ellipse((8, 8, size[0] - 8, size[1] - 8), colour)
    picture.save(file, "PNG")
    content = [_image_part(file.getvalue()), {"type": "text", "text": "Describe this picture."}]
    return Probe(name, [{"role": "user", "content": content}])


def from_file(path: Path, raw: bool, limit: int) -> list[Probe]:
    """The first rows of a file in any format that batch jobs read."""
    settings = JobSettings(raw=raw)
    try:
        entries = list(itertools.islice(InputFile(path, None, settings.suits).entries(), limit + 1))
    except OSError as error:
        raise bad_input(f"cannot read {path}: {error.strerror}") from None
    if not entries:
        raise bad_input(f"{path.name} has no rows")
    if len(entries) > limit:
        progress.note(f"checking the first {limit} rows of {path.name}; --limit changes that")
    probes = []
    for entry in entries[:limit]:
        try:
            probes.append(Probe(f"line {entry.line}", _row_prompt(entry, settings, path.parent)))
        except InvalidRequestError as error:
            raise bad_input(f"{path.name}, line {entry.line}: {error}") from None
    return probes


def _row_prompt(entry: Entry, settings: JobSettings, folder: Path) -> str | list[Json]:
    for name in ("sampling_params", "tools", "tool_choice", "body"):
        if Cells(entry.fields).filled(name) is not None:
            raise bad_input(f"check runs plain prompts or messages, and cannot honour {name}")
    row = read_row(entry, entry.line, settings)
    if row.error:
        raise row.error
    if row.raw_prompt is not None:
        if row.images:
            raise bad_input("check takes images only in chat messages, so drop --raw")
        return row.raw_prompt
    images = [_image_part(fetch_image(source, folder).open().content) for source in row.images]
    return [
        {**message, "content": _content(message["content"], images)} for message in row.messages
    ]


def _content(parts: Sequence[str | int], images: Sequence[Json]) -> str | list[Json]:
    """A plain string where that will do, since not every server takes a list of parts."""
    if len(parts) == 1 and isinstance(parts[0], str):
        return parts[0]
    return [{"type": "text", "text": p} if isinstance(p, str) else images[p] for p in parts]


def _image_part(file: bytes | Image.Image) -> Json:
    assert isinstance(file, bytes)  # a file of rows cannot hold a PIL image
    with Image.open(io.BytesIO(file)) as image:
        kind = image.get_format_mimetype()
    url = f"data:{kind};base64,{base64.b64encode(file).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}
