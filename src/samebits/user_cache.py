"""The folder for what is slow to make and safe to delete: compiled kernels and file hashes."""

import atexit
import functools
import os
import shutil
import sys
import tempfile
from pathlib import Path


def cache_folder(name: str) -> Path:
    """A writable folder: a lasting one if possible, else one that lasts for this process."""
    try:
        folder = _root() / name
        folder.mkdir(parents=True, exist_ok=True)
        if os.access(folder, os.W_OK):
            return folder
    except (OSError, RuntimeError):  # a read-only home, or none
        pass
    return _temporary_folder(name)


def _root() -> Path:
    if chosen := os.environ.get("SAMEBITS_CACHE"):
        return Path(chosen)
    if sys.platform == "win32":
        base = os.environ.get("LOCALAPPDATA") or Path.home() / "AppData/Local"
    elif sys.platform == "darwin":
        base = Path.home() / "Library/Caches"
    else:
        base = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(base) / "samebits"


@functools.cache
def _temporary_folder(name: str) -> Path:
    folder = tempfile.mkdtemp(prefix=f"samebits-{Path(name).name}-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)
