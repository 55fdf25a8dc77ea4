"""How much the server holds at once."""

import contextlib
import threading
from collections.abc import Callable, Iterator

from samebits.errors import InvalidRequestError, SamebitsError


class Allowance:
    """A quantity that open requests share. One that would exceed it is refused, never delayed."""

    def __init__(self, limit: int, unit: str, flag: str) -> None:
        self.used = 0
        self._limit = limit
        self._terms = f"holds up to {limit:,} {unit} at once ({flag})"
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def share(self, purpose: str = "the request") -> Iterator[Callable[[int], None]]:
        """Gives a function that raises the share to an amount. It is all returned at the end."""
        held = 0

        def hold(amount: int) -> None:
            nonlocal held
            if amount > self._limit:  # trying again would never help
                raise InvalidRequestError(
                    f"the server {self._terms}, and {purpose} alone could take {amount:,}",
                    code="request_too_large",
                )
            with self._lock:
                more = max(amount - held, 0)
                if self.used + more > self._limit:
                    raise SamebitsError(
                        f"the server is full: it {self._terms}. Try again shortly",
                        code="queue_full",
                    )
                self.used += more
                held += more

        try:
            yield hold
        finally:
            with self._lock:
                self.used -= held
