"""`samebits list`, and what a command that was given no model says."""

import dataclasses
import json
import re
from collections.abc import Sequence
from typing import Annotated, NoReturn

import typer

from samebits.checkpoint import hub_cache
from samebits.checkpoint.ollama.store import closed_stores
from samebits.cli.options import DownloadDirOption
from samebits.errors import InvalidRequestError
from samebits.runtime.inventory import StoredModel, stored_models
from samebits.util import progress
from samebits.util.user_cache import is_closed
from samebits.util.validation import without_folders

_EXAMPLE = "HuggingFaceTB/SmolLM2-360M-Instruct"
_BLOB = re.compile(r"sha256-[0-9a-f]{64}")
_ADVICE = re.compile(r"\. [A-Z].*|; these are.*|, but only these.*", re.S)


def listing(
    download_dir: DownloadDirOption = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one record a line.")] = False,
) -> None:
    """List the models in the hub's cache and in Ollama's store."""
    models = stored_models(download_dir)
    if not models:
        progress.note(f"no model is stored. To get one: samebits pull {_EXAMPLE}")
    elif as_json:
        print("\n".join(json.dumps(dataclasses.asdict(model)) for model in models))
    else:
        print(_table(models))
    for folder in [*filter(is_closed, [hub_cache.root(download_dir)]), *closed_stores()]:
        progress.note(f"this user may not read {folder}, so any models there are left out")


def ask_for_a_model(command: str, download_dir: str | None) -> NoReturn:
    """Refuse a bare `samebits COMMAND`, with the stored models that it could run."""
    usable = [
        model
        for model in stored_models(download_dir)
        if model.runs and (command != "chat" or _can_chat(model))
    ]
    offer = "None that it can run is stored, so the first use downloads one"
    if usable:
        offer = f"These are on this machine:\n\n{_table(usable)}"
    example = _printable(_as_typed(usable[0])) if usable else _EXAMPLE
    raise InvalidRequestError(
        f"name a model, as in `samebits {command} {example}`. {offer}", param="model"
    )


def _can_chat(model: StoredModel) -> bool:
    return model.task == "generate" and not any("template" in each for each in model.limits)


def _table(models: Sequence[StoredModel]) -> str:
    rows = [["NAME", "SIZE", "STORE", "TASK", "RUNS"]]
    for model in models:
        task = ("adapter" if model.base else model.task or "-") + "+images" * model.takes_images
        cells = _as_typed(model), progress.size(model.bytes), model.store, task, _verdict(model)
        rows.append(list(map(_printable, cells)))
    names, sizes, stores, tasks, _ = (max(map(len, column)) for column in zip(*rows, strict=True))
    return "\n".join(
        f"{name:{names}}  {size:>{sizes}}  {store:{stores}}  {task:{tasks}}  {verdict}"
        for name, size, store, task, verdict in rows
    )


def _as_typed(model: StoredModel) -> str:
    return f"{model.name} --revision {model.revision}" if model.revision else model.name


def _verdict(model: StoredModel) -> str:
    if model.is_partial:
        return "not yet: `samebits pull` gets the rest"
    if model.problem:
        return f"no: {_briefly(model.name, model.problem)}"
    base = f", on {model.base}" if model.base else ""
    return f"yes{base}" + f", without {' or '.join(model.limits)}" * bool(model.limits)


def _briefly(name: str, problem: str) -> str:
    """Without its advice, or the names that the row makes needless."""
    reason = _ADVICE.sub("", _BLOB.sub("its file", without_folders(problem)))
    reason = re.sub(rf"^({re.escape(name)}|its file|\S+\.gguf): ", "", reason)
    return re.sub(rf"^{re.escape(name)} ", "it ", reason)[:120]


def _printable(text: str) -> str:
    """Names and reasons come from files, and must not steer the terminal."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)
