"""`samebits pull`."""

import signal
from dataclasses import replace
from typing import Annotated

import typer

from samebits.checkpoint.hub_cache import size_of
from samebits.device import count_gpus
from samebits.errors import CapacityError
from samebits.runtime.pulling import pull_model
from samebits.settings import EngineSettings
from samebits.util import progress


def pull(
    models: Annotated[list[str], typer.Argument(help="Hub names. NAME:Q4_K_M picks a GGUF file.")],
    settings: EngineSettings,
    any_size: Annotated[
        bool, typer.Option("--any-size", help="Even if it would not fit in the free memory.")
    ] = False,
) -> None:
    """Download what loading a model with these flags would, so that it then works offline."""
    if settings.device == "auto" and not count_gpus():  # choosing would say that a model runs
        settings = replace(settings, device="cpu")
    # Python's own handler would wait for the threads to end their downloads.
    handler = signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        for name in models:
            _pull(name, settings, any_size)
    except CapacityError as error:
        raise CapacityError(f"{error}. To download it all the same, add --any-size") from None
    finally:
        signal.signal(signal.SIGINT, handler)


def _pull(name: str, settings: EngineSettings, any_size: bool) -> None:
    progress.note(f"pulling {name}")
    model = pull_model(name, settings, must_fit=not any_size)
    source = model.mmproj.whole.source if model.mmproj.whole else model.source
    size = progress.size(size_of(source.weight_files()))
    progress.note(f"{name} is on this machine, with {size} of weights")
