"""`samebits serve`."""

import contextlib
import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Annotated

import typer

from samebits.chat.templates.renderer import ChatOptions
from samebits.runtime.variant import load_variant
from samebits.server import log
from samebits.server.http_server import HttpServer, bind
from samebits.server.lineup import ServersDevice, line_up
from samebits.server.observation import WithoutErrorTexts
from samebits.server.places import models_in
from samebits.server.rota import Rota
from samebits.server.settings import ServerSettings
from samebits.settings import EngineSettings

_MODELS_HELP = "Hub names, folders or GGUF files, or a folder of models. NAME:Q4_K_M picks a file."
_HELLO = [{"role": "user", "content": "Hello"}]


def serve(
    engine: EngineSettings,
    settings: ServerSettings,
    models: Annotated[list[str] | None, typer.Argument(help=_MODELS_HELP)] = None,
    seed: Annotated[int | None, typer.Option(help="Gives seeds to requests with none.")] = None,
) -> None:
    """Serve an OpenAI-compatible API and a chat page."""
    if not models:
        from samebits.cli.listing import ask_for_a_model  # the hub's client is slow to import

        ask_for_a_model("serve", engine.download_dir)
    handler = logging.StreamHandler()
    handler.setFormatter(WithoutErrorTexts("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    logging.basicConfig(handlers=[handler])
    log.setLevel(logging.INFO)
    places = [place for typed in models for place in models_in(typed)]
    with bind(settings) as bound, _rota(places, engine, settings, seed) as rota:
        server = HttpServer(rota, settings, bound)
        if settings.chat_template is not None:  # a broken one is for the operator to hear of
            resident = server.service.models.named(None).resident
            options = ChatOptions(chat_template=settings.chat_template)
            rota.load_before_serving(resident).prompts.from_chat(_HELLO, options)
        server.serve_until_stopped()


@contextlib.contextmanager
def _rota(
    places: Sequence[str], engine: EngineSettings, settings: ServerSettings, seed: int | None
) -> Iterator[Rota]:
    if places[1:]:
        with line_up(places, engine, settings, seed) as rota:
            yield rota
        return
    if settings.model_bytes:
        engine = replace(engine, device=ServersDevice(engine, settings))
    with contextlib.closing(load_variant(places[0], engine, seed)) as variant:
        yield Rota.of_one(variant, settings.served_model_name)
