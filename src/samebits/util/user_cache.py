"""The folder for what is slow to make and safe to delete: kernels, hashes and packed weights."""

import atexit
import functools
import os
import shutil
import tempfile
from pathlib import Path

import platformdirs


def cache_folder(name: str) -> Path:
    """A writable folder: a lasting one if possible, else one that lasts for this process."""
    return lasting_folder(name) or _temporary_folder(name)


def lasting_folder(name: str) -> Path | None:
    try:
        root = os.environ.get("SAMEBITS_CACHE") or platformdirs.user_cache_dir(
            "samebits", appauthor=False, opinion=False
        )
        folder = Path(root, name).expanduser()
        folder.mkdir(parents=True, exist_ok=True)
        return folder if os.access(folder, os.W_OK) else None
    except (OSError, RuntimeError):  # a read-only home, or none
        return None


def is_closed(folder: Path) -> bool:
    """Whether this user may not look there. A folder that is known to be absent is not."""
    try:
        os.scandir(folder).close()
    except OSError as error:
        return isinstance(error, PermissionError)
    return False


@functools.cache
def _temporary_folder(name: str) -> Path:
    folder = tempfile.mkdtemp(prefix=f"samebits-{Path(name).name}-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)
