"""`samebits check`."""

import asyncio
import contextlib
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from samebits.audit import known_answers, probes
from samebits.audit.client import Target
from samebits.audit.local import audit_engine
from samebits.audit.remote import audit_server
from samebits.audit.report import Report, say
from samebits.checkpoint.pipeline import Task
from samebits.errors import InvalidRequestError
from samebits.jobs.inputs.plain_prompts import first_prompts
from samebits.params import SamplingParams
from samebits.runtime.variant import load_variant, task_of
from samebits.settings import EngineSettings
from samebits.util.validation import Between, Json, check_fields, setting

# Not the variable that `serve` reads, so that its key never goes to someone else's server.
_KEY_VARIABLE = "SAMEBITS_CHECK_API_KEY"
_DEFAULT_ROWS = 32


@dataclass(frozen=True)
class CheckFlags:
    prompt: Sequence[str] = setting("Check this prompt, not ours.", ())
    input: str | None = setting("Check a file's prompts or messages, not ours.")
    limit: Annotated[int, Between(1)] | None = setting(f"Its rows; {_DEFAULT_ROWS} by default.")
    raw: bool = setting("Continue the text, with no template.", False)
    max_tokens: Annotated[int, Between(1)] = setting("Longest answer.", 48)
    temperature: float = setting("Above 0, check sampling too.", 0)
    seed: int = setting("Every request's seed.", 0)


def check(
    flags: CheckFlags,
    target: Target,
    engine: EngineSettings,
    model: Annotated[str | None, typer.Argument(help="With --url, its id on the server.")] = None,
) -> None:
    """Test that answers are the same alone, batched, cache-warm, shuffled and chunked."""
    check_fields(flags)
    check_fields(target)
    task: Task = "embed" if target.embeds else "generate"
    if model and target.url is None and "://" not in model:
        task = task_of(model, engine)
    plan, on_cpu = _plan(flags, task), False
    if target.url is not None:
        _refuse(engine, "sets up a local engine, so it cannot go with --url")
        key = os.environ.get(_KEY_VARIABLE) if target.api_key is None else target.api_key
        audit = asyncio.run(audit_server(replace(target, model=model, api_key=key), plan))
    elif model is None or "://" in model:
        raise InvalidRequestError("name a model, or a server with --url URL")
    else:
        _refuse(target, "needs --url")
        with contextlib.closing(load_variant(model, engine)) as variant:
            audit = audit_engine(variant, plan)
            on_cpu = variant.fingerprint.parts["backend"] == "cpu"

    console, report = Console(highlight=False), Report(audit, greedy=flags.temperature == 0)
    report.show(console)
    machine_differs = on_cpu and not _machine_agrees(console)
    failed = bool(report.kinds) or machine_differs
    machine = " This machine does not give the recorded bits." if machine_differs else ""
    say(console, f"\n{'FAILED' if failed else 'Passed'}. {report.summary}{machine}")
    raise typer.Exit(1 if failed else 0)


def _plan(flags: CheckFlags, task: Task) -> probes.Survey:
    flags = flags if task == "generate" else replace(flags, raw=True)
    sampling: Json = {name: getattr(flags, name) for name in ("max_tokens", "temperature", "seed")}
    SamplingParams(**sampling)  # refuses bad values before anything slow
    chosen = probes.from_texts(flags.prompt, flags.raw)
    if flags.input is not None:
        rows = first_prompts(Path(flags.input), flags.raw, flags.limit or _DEFAULT_ROWS, task)
        chosen += [probes.Probe(f"line {line}", prompt) for line, prompt in rows]
    elif flags.limit is not None:
        raise InvalidRequestError("--limit needs --input", param="limit")
    if chosen or task != "generate":
        return probes.Survey(chosen or probes.passages(), sampling)
    return probes.built_in(flags.raw, sampling)


def _machine_agrees(console: Console) -> bool:
    digests = known_answers.compute()
    if names := known_answers.differing(digests):
        say(
            console,
            f"\nOn a tiny generated model, this machine differs from the recorded digests in "
            f"{len(names)} of {len(digests)} cases ({', '.join(names)}). Its results may not match "
            "those of other machines. Please report this, with the processor's name.",
        )
    else:
        say(console, f"\nOn a tiny generated model, all {len(digests)} recorded digests match.")
    return not names


def _refuse(settings: object, reason: str) -> None:
    """If any of them is set."""
    for name, default in vars(type(settings)()).items():
        if getattr(settings, name) != default:
            raise InvalidRequestError(f"--{name.replace('_', '-')} {reason}", param=name)
