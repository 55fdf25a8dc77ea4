"""`samebits chat`: a conversation in the terminal."""

import contextlib
import importlib
import sys
from typing import Any

from samebits.cli.conversation import (
    ImagesOption,
    ReasoningEffortOption,
    SystemOption,
    TemplateKwargsOption,
    opening,
    show_thinking,
    template_options,
    user_message,
)
from samebits.cli.options import ModelArgument
from samebits.errors import InvalidRequestError, SamebitsError
from samebits.llm import LLM
from samebits.params import SamplingParams
from samebits.prompts.images import Picture, open_picture
from samebits.settings import EngineSettings
from samebits.util import progress
from samebits.util.validation import brief

_HELP = (
    "/image PATH attaches an image, /clear starts over, /exit leaves. "
    "Start with // to send a leading slash. Ctrl-C stops an answer."
)


def chat(
    model: ModelArgument,
    settings: EngineSettings,
    params: SamplingParams,
    system: SystemOption = None,
    image: ImagesOption = None,
    reasoning_effort: ReasoningEffortOption = None,
    chat_template_kwargs: TemplateKwargsOption = None,
) -> None:
    """Chat in the terminal."""
    if (params.n or 1) > 1 or params.logprobs is not None or params.prompt_logprobs is not None:
        raise InvalidRequestError(
            "chat shows one answer as text; use generate for --n or --logprobs"
        )
    options = template_options(reasoning_effort, chat_template_kwargs)
    interactive = sys.stdin.isatty()
    if interactive:
        with contextlib.suppress(ImportError):  # line editing, where the platform has it
            importlib.import_module("readline")
    attached = [open_picture(source) for source in image or []]
    failed = False
    with LLM(model, **vars(settings)) as llm:
        conversation = _Conversation(llm, params, options, opening(system), attached)
        progress.note(_HELP)
        while (line := _read("\n> " if interactive else "")) not in (None, "/exit", "/quit"):
            try:
                conversation.take(line or "")
            except SamebitsError as error:
                progress.note(f"error: {error}")
                failed = True
    if failed and not interactive:
        sys.exit(1)


def _read(prompt: str) -> str | None:
    try:
        return input(prompt).strip()
    except EOFError:
        return None


class _Conversation:
    """A message that fails leaves the history as it was."""

    def __init__(
        self,
        llm: LLM,
        params: SamplingParams,
        options: dict[str, Any],
        start: list[dict[str, Any]],
        attached: list[Picture],
    ) -> None:
        self._llm, self._params, self._options, self._start = llm, params, options, start
        self._history = start
        self._attached = attached

    def take(self, line: str) -> None:
        command, _, argument = line.partition(" ")
        if command == "/image" and argument:
            picture = open_picture(argument.strip().strip("'\""))  # dropped files come quoted
            self._llm.render_chat([user_message("", [picture])])  # refuses if the model is blind
            self._attached.append(picture)
            progress.note("attached {} x {} pixels to the next message".format(*picture.size))
        elif line == "/clear":
            self._history, self._attached = self._start, []
            progress.note("started a new conversation")
        elif line in ("/help", "/?"):
            progress.note(_HELP)
        elif line.startswith("//"):
            self._answer(line[1:])
        elif line.startswith("/"):
            raise InvalidRequestError(f"{brief(line)} is not a command, and was not sent. {_HELP}")
        elif line:
            self._answer(line)

    def _answer(self, text: str) -> None:
        messages, thought, answer = [*self._history, user_message(text, self._attached)], "", ""
        with self._llm.stream(messages, self._params, **self._options) as stream:
            with contextlib.suppress(KeyboardInterrupt):
                for delta in stream:
                    piece = delta.text if answer else delta.text.lstrip()
                    if delta.reasoning:
                        show_thinking(delta.reasoning)
                    thought += delta.reasoning
                    if thought and piece and not answer:
                        show_thinking("\n\n")
                    answer += piece
                    print(piece, end="", flush=True)
            print(flush=True)
        if (result := stream.result) is None:
            progress.note("stopped")
        elif result.outputs[0].finish_reason == "length":
            part = "thinking" if thought and not answer else "answer"
            progress.note(f"the {part} was cut off by the token limit")
        for warning in result.warnings if result else ():
            progress.note(warning)
        turn = {"role": "assistant", "content": answer, "reasoning": thought or None}
        self._history = [*messages, turn]
        self._attached = []
