"""The error for a temporary database whose folder is full."""

import contextlib
import sqlite3
from collections.abc import Iterator

from samebits.errors import CapacityError


@contextlib.contextmanager
def needing_temporary_room() -> Iterator[None]:
    try:
        yield
    except sqlite3.OperationalError as error:
        raise CapacityError(f"cannot use the temporary folder: {error}", code="disk_full") from None
