"""`samebits generate`: answer some prompts in one batch."""

import json
import sys
from collections.abc import Sequence
from typing import Annotated, Any

import typer

from samebits.chat.prompts.images import open_picture
from samebits.cli.conversation import ChatFlags, show_thinking, summary, user_message
from samebits.cli.options import ModelArgument
from samebits.errors import InvalidRequestError, SamebitsError
from samebits.jobs.results.records import result_record
from samebits.llm import LLM
from samebits.outputs import CompletionOutput, RequestOutput
from samebits.params import SamplingParams
from samebits.settings import EngineSettings
from samebits.util import progress


def generate(
    model: ModelArgument,
    prompts: Annotated[list[str], typer.Argument(help="Each is one user message; - is stdin.")],
    settings: EngineSettings,
    params: SamplingParams,
    flags: ChatFlags,
    raw: Annotated[bool, typer.Option("--raw", help="Continue the text itself.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print one record a line.")] = False,
) -> None:
    """Answer each prompt as a chat message, in one batch."""
    for name, value in {"system": flags.system, **flags.options}.items():
        if raw and value is not None:
            flag = "--" + name.replace("_", "-")
            raise InvalidRequestError(f"{flag} needs the chat template, so it cannot go with --raw")
    if not as_json and (params.logprobs is not None or params.prompt_logprobs is not None):
        raise InvalidRequestError("log-probabilities are printed only with --json")
    piped = sys.stdin.read() if "-" in prompts else ""
    prompts = [piped if prompt == "-" else prompt for prompt in prompts]
    images = [open_picture(source) for source in flags.image]
    if "" in prompts and not images:
        raise InvalidRequestError(f"row {prompts.index('')}: the prompt is empty")

    with LLM(model, **vars(settings)) as llm:
        try:
            if raw:
                data: Any = {"image": images}
                rows = [{"prompt": prompt, "multi_modal_data": data} for prompt in prompts]
                results = llm.generate(rows, params)
            else:
                chats = [[*flags.opening, user_message(prompt, images)] for prompt in prompts]
                results = llm.chat(chats, params, **flags.options)
        except SamebitsError as error:
            _show(prompts, error.results, as_json)  # the rows that did finish
            for text in error.partial_texts:
                progress.note(f"the text before the error: {text}")
            raise
    _show(prompts, results, as_json)


def _show(prompts: Sequence[str], results: Sequence[RequestOutput | None], as_json: bool) -> None:
    for prompt, result in zip(prompts, results, strict=False):
        if result is None:
            continue
        if as_json:
            dated = {"date": result.date} if result.date else {}
            record = {"prompt": prompt, **result_record(result), **dated}
            print(json.dumps(record, ensure_ascii=False))
        elif len(prompts) == len(result.outputs) == 1:  # the bare answer, for pipes
            _show_thought(result.outputs[0])
            print(result.outputs[0].text, flush=True)
            progress.note(summary(result, 0))
        else:
            for output in result.outputs:
                _print_styled(f"> {prompt}", "bold")
                _show_thought(output)
                print(output.text.strip())
                _print_styled(f"[{summary(result, output.index)}]\n", "dim")
    for warning in dict.fromkeys(each for r in results if r for each in r.warnings):
        progress.note(warning)


def _print_styled(text: str, style: str) -> None:
    from rich.console import Console  # slow to import, and a bare answer needs none
    from rich.text import Text

    Console(soft_wrap=True, highlight=False).print(Text(text, style=style))


def _show_thought(output: CompletionOutput) -> None:
    if output.reasoning:
        show_thinking(f"{output.reasoning}\n\n")
