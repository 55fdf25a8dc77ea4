"""What `generate` and `chat` share: their flags, and the messages that those make."""

from collections.abc import Sequence
from typing import Annotated, Any

import typer

from samebits.prompts.images import Picture

SystemOption = Annotated[str | None, typer.Option(help="A system message.")]
ImagesOption = Annotated[
    list[str] | None, typer.Option(help="A path or URL to show the model first. Repeatable.")
]


def opening(system: str | None) -> list[dict[str, Any]]:
    return [] if system is None else [{"role": "system", "content": system}]


def user_message(text: str, images: Sequence[Picture]) -> dict[str, Any]:
    shown = [{"type": "image", "image": image} for image in images]
    return {"role": "user", "content": [*shown, {"type": "text", "text": text}]}
