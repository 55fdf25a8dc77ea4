"""How much the server holds at once. Only the event loop's thread uses this."""

import contextlib
from collections.abc import Callable, Iterator

from samebits.errors import SamebitsError


class Allowance:
    """A quantity that open requests share. One that would exceed it is refused, never delayed."""

    def __init__(self, limit: int, unit: str) -> None:
        self.used = 0
        self._limit = limit
        self._unit = unit

    @contextlib.contextmanager
    def share(self) -> Iterator[Callable[[int], None]]:
        """Gives a function that takes more. All that was taken is returned at the end."""
        taken = 0

        def take(amount: int) -> None:
            nonlocal taken
            if self.used + amount > self._limit:
                raise SamebitsError(
                    f"the server is full: it holds up to {self._limit:,} {self._unit} at once. "
                    "Try again shortly",
                    code="queue_full",
                )
            self.used += amount
            taken += amount

        try:
            yield take
        finally:
            self.used -= taken
