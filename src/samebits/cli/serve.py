"""`samebits serve`."""

import contextlib
import logging
from pathlib import Path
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

_DEFAULT = ServerSettings()
_MEGABYTE = 1_000_000


def _access(text: str, **more: Any) -> Any:
    return typer.Option(help=text, rich_help_panel="Access", show_default=False, **more)


def _limit(text: str, least: int = 1) -> Any:
    return typer.Option(help=text, rich_help_panel="Limits", min=least)


def serve(
    model: ModelArgument,
    engine: EngineSettings,
    host: Annotated[str, typer.Option(help="0.0.0.0 serves other machines too.")] = _DEFAULT.host,
    port: Annotated[
        int, typer.Option(help="0 picks a free one.", min=0, max=65535)
    ] = _DEFAULT.port,
    served_model_name: Annotated[
        str | None, typer.Option(help="The model's id in the API; by default MODEL.")
    ] = None,
    chat_template: Annotated[
        str | None, typer.Option(help="A Jinja file, or Jinja text, to replace the model's.")
    ] = None,
    api_key: Annotated[
        str | None, _access("Require this bearer token.", envvar="SAMEBITS_API_KEY")
    ] = None,
    allow_host: Annotated[
        list[str] | None, _access("A name that clients may reach this server by. Repeatable.")
    ] = None,
    allow_origin: Annotated[
        list[str] | None, _access("A web site whose pages may call the API. Repeatable.")
    ] = None,
    allow_image_dir: Annotated[
        list[Path] | None, _access("A folder that images may be read from. Repeatable.")
    ] = None,
    allow_image_host: Annotated[
        list[str] | None, _access("A HOST or HOST:PORT to fetch images from. Repeatable.")
    ] = None,
    max_body_mb: Annotated[int, _limit("Largest request.")] = _DEFAULT.max_body_bytes // _MEGABYTE,
    max_images: Annotated[int, _limit("Most images in a request.", 0)] = _DEFAULT.max_images,
    max_choices: Annotated[int, _limit("Most prompts times n.")] = _DEFAULT.max_choices,
    max_queue: Annotated[int, _limit("Most choices running or waiting.")] = _DEFAULT.max_queue,
    max_memory_mb: Annotated[
        int, _limit("Most memory for results and for decoding images.")
    ] = _DEFAULT.max_memory_bytes // _MEGABYTE,
    shutdown_seconds: Annotated[
        float, _limit("Time for open requests to finish on a stop.", 0)
    ] = _DEFAULT.shutdown_seconds,
) -> None:
    """Serve an OpenAI-compatible API and a chat page."""
    settings = ServerSettings(
        host=host,
        port=port,
        model_name=served_model_name,
        chat_template=template_text(chat_template),
        api_key=api_key,
        allowed_hosts=allow_host or (),
        allowed_origins=allow_origin or (),
        image_dirs=[folder.expanduser() for folder in allow_image_dir or ()],
        image_hosts=allow_image_host or (),
        max_body_bytes=max_body_mb * _MEGABYTE,
        max_images=max_images,
        max_choices=max_choices,
        max_queue=max_queue,
        max_memory_bytes=max_memory_mb * _MEGABYTE,
        shutdown_seconds=shutdown_seconds,
    )
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%Y-%m-%d %H:%M:%S")
    log.setLevel(logging.INFO)
    with bind(settings) as bound, contextlib.closing(Pipeline(model, engine)) as pipeline:
        if settings.chat_template is not None:  # a broken one is for the operator to hear of
            options = ChatOptions(chat_template=settings.chat_template)
            pipeline.prompts.from_chat([{"role": "user", "content": "Hello"}], options)
        if api_key is None and not is_loopback(host):
            log.warning("anyone who can reach this machine can use the model: set --api-key")
        HttpServer(pipeline, settings, bound).serve_until_stopped()
