"""`samebits chat`: a conversation in the terminal."""

import contextlib
import dataclasses
import datetime
import importlib
import sys
from typing import Annotated, Any

import typer

from samebits.chat.prompts.images import Picture, open_picture
from samebits.cli.conversation import ChatFlags, show_thinking, summary, user_message
from samebits.cli.options import MODEL_HELP
from samebits.errors import CapacityError, InvalidRequestError, SamebitsError
from samebits.llm import LLM
from samebits.outputs import RequestOutput
from samebits.params import SamplingParams
from samebits.runtime.streaming import Stream
from samebits.settings import EngineSettings
from samebits.util import progress
from samebits.util.validation import brief

_HELP = (
    "/image PATH attaches an image, /clear starts over, /exit leaves. "
    "Start with // to send a leading slash. Ctrl-C stops an answer."
)


def chat(
    flags: ChatFlags,
    settings: EngineSettings,
    params: SamplingParams,
    model: Annotated[str | None, typer.Argument(help=MODEL_HELP)] = None,
) -> None:
    """Chat in the terminal. With no model, say which are stored."""
    if model is None:
        from samebits.cli.listing import ask_for_a_model  # the hub's client is slow to import

        ask_for_a_model("chat", settings.download_dir)
    if (params.n or 1) > 1 or params.logprobs is not None or params.prompt_logprobs is not None:
        raise InvalidRequestError(
            "chat shows one answer as text; use generate for --n or --logprobs"
        )
    interactive = sys.stdin.isatty()
    if interactive:
        with contextlib.suppress(ImportError):  # line editing, where the platform has it
            importlib.import_module("readline")
    attached = [open_picture(source) for source in flags.image]
    failed = False
    with LLM(model, **vars(settings)) as llm:
        llm._variant.check_does("generate", "chat")
        conversation = _Conversation(llm, params, flags, attached)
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
        self, llm: LLM, params: SamplingParams, flags: ChatFlags, attached: list[Picture]
    ) -> None:
        self._llm, self._params, self._flags = llm, params, flags
        self._history: list[dict[str, Any]] = []  # questions and answers, by turns
        self._attached = attached
        self._seed = params.seed  # once drawn it stays, so that one --seed repeats the whole chat

    def take(self, line: str) -> None:
        command, _, argument = line.partition(" ")
        if command == "/image" and argument:
            picture = open_picture(argument.strip().strip("'\""))  # dropped files come quoted
            self._llm.render_chat([user_message("", [picture])])  # refuses if the model is blind
            self._attached.append(picture)
            progress.note("attached {} x {} pixels to the next message".format(*picture.size))
        elif line == "/clear":
            self._history, self._attached, self._seed = [], [], self._params.seed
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
        question = user_message(text, self._attached)
        history, stream = self._ask(question)
        if left_out := len(self._history) - len(history):
            progress.note(f"the context is full, so the oldest {left_out} messages are left out")
        with stream:
            thought, answer = _print_as_it_comes(stream)
        if result := stream.result:
            self._seed = result.seed
            self._report(result, only_thought=bool(thought and not answer))
        else:
            progress.note("stopped")
        reply = {"role": "assistant", "content": answer, "reasoning": thought or None}
        self._history, self._attached = [*history, question, reply], []

    def _ask(self, question: dict[str, Any]) -> tuple[list[dict[str, Any]], Stream]:
        """Gives the history that fits. Halving it leaves room for several more turns, which then
        share a cached prefix."""
        params, history = dataclasses.replace(self._params, seed=self._seed), self._history
        date = self._flags.options["date"] or datetime.date.today().isoformat()
        options: dict[str, Any] = self._flags.options | {"date": date}
        while True:
            messages = [*self._flags.opening, *history, question]
            try:
                return history, self._llm.stream(messages, params, **options)
            except SamebitsError as error:
                if not history or error.code not in ("context_length_exceeded", CapacityError.code):
                    raise
            history = history[len(history) - len(history) // 4 * 2 :]

    def _report(self, result: RequestOutput, only_thought: bool) -> None:
        progress.note(summary(result))
        if only_thought and result.outputs[0].finish_reason == "length":
            progress.note("the thinking was cut off by the token limit")
        for warning in result.warnings:
            progress.note(warning)


def _print_as_it_comes(stream: Stream) -> tuple[str, str]:
    """Gives the thought and the answer, as far as they came before any Ctrl-C."""
    thought = answer = ""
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
    return thought, answer
