"""Progress for people, on standard error."""

import sys
from typing import Any, NoReturn

from tqdm import tqdm


def note(message: str) -> None:
    tqdm.write(f"samebits: {message}", file=sys.stderr)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def size(count: int) -> str:
    if count >= 999_500_000:
        return f"{count / 1e9:,.1f} GB"
    return f"{count / 1e6:.0f} MB" if count >= 999_500 else f"{count / 1e3:.0f} kB"


def bar(title: str, total: int, *, show: bool = True, **style: Any) -> "tqdm[NoReturn]":
    """A bar that appears only if the work takes a while, and only where someone can watch it."""
    watched = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    return tqdm(desc=title, total=total, delay=1, disable=not (show and watched), **style)
