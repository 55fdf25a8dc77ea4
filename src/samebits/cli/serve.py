"""`samebits serve`."""

import contextlib
import logging
from dataclasses import fields
from typing import Annotated, Any

import typer

from samebits.cli.options import ModelArgument, template_text
from samebits.prompts.chat import ChatOptions
from samebits.runtime.pipeline import Pipeline
from samebits.server.access import is_loopback
from samebits.server.http_server import HttpServer, bind
from samebits.server.observation import log
from samebits.server.settings import ServerSettings
from samebits.settings import EngineSettings
from samebits.util.validation import lists_keywords


@lists_keywords(*fields(ServerSettings), others=False)
def serve(
    model: ModelArgument,
    engine: EngineSettings,
    seed: Annotated[
        int | None, typer.Option(help="Requests with no seed get one from this and their prompt.")
    ] = None,
    **flags: Any,
) -> None:
    """Serve an OpenAI-compatible API and a chat page."""
    flags["chat_template"] = template_text(flags["chat_template"])
    flags["allow_image_dir"] = [folder.expanduser() for folder in flags["allow_image_dir"]]
    settings = ServerSettings(**flags)
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%Y-%m-%d %H:%M:%S")
    log.setLevel(logging.INFO)
    with bind(settings) as bound, contextlib.closing(Pipeline(model, engine, seed)) as pipeline:
        if settings.chat_template is not None:  # a broken one is for the operator to hear of
            options = ChatOptions(chat_template=settings.chat_template)
            pipeline.prompts.from_chat([{"role": "user", "content": "Hello"}], options)
        if settings.api_key is None and not is_loopback(settings.host):
            log.warning("anyone who can reach this machine can use the model: set --api-key")
        HttpServer(pipeline, settings, bound).serve_until_stopped()
