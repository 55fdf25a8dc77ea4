"""The prompts that a check runs, ours or the user's, and what it collects for them."""

import io
from collections.abc import Sequence
from dataclasses import dataclass

from PIL import Image, ImageDraw

from samebits.comparison.replies import Outcome, Reply
from samebits.errors import InvalidRequestError
from samebits.jobs.inputs.plain_prompts import image_part
from samebits.util.validation import Json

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
class Survey:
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


def built_in(raw: bool, sampling: Json) -> Survey:
    """Lengths vary widely, two prompts share a long prefix, and the pictures tile differently."""
    wide = picture_probe("the wide picture", (448, 112), "red")
    tall = picture_probe("the tall picture", (64, 256), "blue")
    return Survey(from_texts(_TEXTS, raw), sampling, () if raw else [wide, tall])


def passages() -> list[Probe]:
    """For a model that only reads. They are short enough for a limit of 128 tokens."""
    short = [text for text in _TEXTS if _PASSAGE not in text]
    return from_texts([*short, *(_PASSAGE[:length] for length in range(60, 460, 40))], raw=True)


def filler_probe(label: str, raw: bool) -> Probe:
    """A long prompt. A new label at its start keeps it out of any prefix cache."""
    return from_texts([f"{label}\n{_PASSAGE * 2}Summarise this."], raw)[0]


def picture_probe(name: str, size: tuple[int, int], colour: str) -> Probe:
    picture, file = Image.new("RGB", size, "white"), io.BytesIO()
    ImageDraw.Draw(picture).ellipse((8, 8, size[0] - 8, size[1] - 8), colour)
    picture.save(file, "PNG")
    content = [image_part(file.getvalue()), {"type": "text", "text": "Describe this picture."}]
    return Probe(name, [{"role": "user", "content": content}])


RIVALS = 20  # the most alternatives that servers commonly list for a token

Outcomes = Sequence[tuple[int, Outcome]]  # by the index of the probe, which may repeat


@dataclass(frozen=True)
class Run:
    """The prompts under one condition. `how` says what happened, as far as it can be seen."""

    name: str
    how: str
    outcomes: Outcomes


@dataclass(frozen=True)
class Audit:
    subject: str
    probes: Sequence[Probe]
    alone: Sequence[Reply]  # one for each probe; every run is compared with these
    runs: Sequence[Run]
    notes: Sequence[str] = ()


def cached_tokens(outcomes: Outcomes) -> int | None:
    """None if a server does not say."""
    counts = [o.cached_tokens for _, o in outcomes if isinstance(o, Reply)]
    return sum(filter(None, counts)) if any(count is not None for count in counts) else None
