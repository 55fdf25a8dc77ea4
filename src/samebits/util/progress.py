"""Progress for people, on standard error."""

import sys
from typing import Any, NoReturn

from tqdm import tqdm


def note(message: str) -> None:
    tqdm.write(f"samebits: {message}", file=sys.stderr)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def bar(title: str, total: int, *, show: bool = True, **style: Any) -> "tqdm[NoReturn]":
    """A bar that appears only if the work takes a while, and only where someone can watch it."""
    watched = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    return tqdm(desc=title, total=total, delay=1, disable=not (show and watched), **style)
