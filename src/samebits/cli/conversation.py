"""What `generate` and `chat` share: their flags, and the messages that those make."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

from samebits.chat.prompts.images import Picture
from samebits.chat.templates.renderer import ChatOptions
from samebits.cli.options import EFFORT_HELP
from samebits.outputs import RequestOutput
from samebits.util.validation import setting, take


@dataclass(frozen=True)
class ChatFlags:
    system: str | None = setting("A system message.")
    image: Sequence[str] = setting("A path or URL to show the model first.", ())
    reasoning_effort: str | None = setting(EFFORT_HELP)
    chat_template_kwargs: Mapping[str, Any] | None = setting("Variables for the template, as JSON.")
    date: str | None = setting("What the chat template takes for today, such as 2026-12-31.")

    def __post_init__(self) -> None:
        ChatOptions(**self.options)  # a slip shows before the model loads

    @property
    def options(self) -> dict[str, Any]:
        """Keywords for `LLM.chat`."""
        return take(dict(vars(self)), fields(ChatOptions))

    @property
    def opening(self) -> list[dict[str, Any]]:
        return [] if self.system is None else [{"role": "system", "content": self.system}]


def show_thinking(text: str) -> None:
    """On standard error, so that a pipe gets only the answer."""
    from rich.console import Console  # slow to import, and most answers have no thinking

    Console(stderr=True).out(text, style="dim", end="", highlight=False)


def summary(result: RequestOutput, index: int = 0) -> str:
    """An answer's length, what repeats it, and its digest."""
    output = result.outputs[index]
    cut = ", cut off by the token limit" if output.finish_reason == "length" else ""
    date = f", date {result.date}" if result.date else ""
    digest = output.digest[:16]
    return f"{len(output.token_ids)} tokens{cut}, seed {result.seed}{date}, digest {digest}"


def user_message(text: str, images: Sequence[Picture]) -> dict[str, Any]:
    shown = [{"type": "image", "image": image} for image in images]
    return {"role": "user", "content": [*shown, {"type": "text", "text": text}]}
