"""The `samebits` command. Results go to standard output, and everything else to standard error."""

import importlib
import io
import sys
import warnings
from collections.abc import Sequence
from importlib.metadata import version
from typing import Annotated

import typer

from samebits.cli.options import with_shared_options
from samebits.cli.porting import PortingCommand
from samebits.errors import GenerationError, SamebitsError

# Each is a function in a module of the same name, unless that would hide a builtin.
_COMMANDS = "generate chat embed serve list pull rm batch check replay diff report"
_MODULES = {"list": "listing"}


def main(arguments: Sequence[str] | None = None) -> None:
    """Exit with 0 when done, 1 if rows failed or a check found differences, 2 on bad input."""
    arguments = sys.argv[1:] if arguments is None else arguments
    if isinstance(sys.stdout, io.TextIOWrapper):  # a pipe on Windows is not UTF-8 by default
        sys.stdout.reconfigure(encoding="utf-8")
    warnings.formatwarning = _warning_line
    app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
    app.callback()(_root)
    # Only the command that was asked for pays for its imports.
    names = _COMMANDS.split()
    for name in [name for name in names if name in arguments[:1]] or names:
        module = _MODULES.get(name, name)
        command = getattr(importlib.import_module(f"{__name__}.{module}"), module)
        app.command(name, cls=PortingCommand)(with_shared_options(command))
    try:
        app(list(arguments), prog_name="samebits")
    except SamebitsError as error:
        print(f"samebits: error: {error}", file=sys.stderr)
        sys.exit(1 if isinstance(error, GenerationError) else 2)


def _warning_line(message: Warning | str, *_: object, **__: object) -> str:
    """Python's own form adds a path and a line of source, which tell a user nothing."""
    return f"samebits: warning: {message}\n"


def _show_version(asked: bool) -> None:
    if asked:
        print(f"samebits {version('samebits')}")
        raise typer.Exit


def _root(
    _: Annotated[
        bool, typer.Option("--version", help="Show the version.", callback=_show_version)
    ] = False,
) -> None:
    """LLM inference in which a request gets the same bits alone or in any batch."""
