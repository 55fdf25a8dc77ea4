"""One of a server's models, in memory or not."""

import contextlib
import ctypes
import gc
import math
import time
import weakref
from collections import Counter
from collections.abc import Hashable
from dataclasses import asdict, dataclass, field

from samebits.errors import CapacityError, CheckpointError, SamebitsError
from samebits.runtime.pinned import Facts, PinnedModel
from samebits.runtime.variant import Adaptation, Variant, folder_state
from samebits.server import log
from samebits.server.places import own_name
from samebits.util.validation import without_folders

RETRY_SECONDS = 30  # after a load has failed for a cause other than the model's files

_PAUSES = (0, 0.01, 0.1, 1)  # seconds, for the last request's threads to let go of a model


@dataclass(frozen=True)
class Fault:
    """Why a model did not load. It is not the error, whose frames hold what had been loaded.

    Another try would make other models leave in vain, so it stands for a time."""

    message: str
    is_capacity: bool
    files: Hashable = None  # it ends sooner if these change
    until: float = math.inf

    def error(self) -> SamebitsError:
        return (CapacityError if self.is_capacity else CheckpointError)(self.message)


@dataclass(frozen=True)
class Loaded:
    variant: Variant
    adapted: weakref.WeakKeyDictionary[Adaptation, Variant] = field(
        default_factory=weakref.WeakKeyDictionary
    )


class Resident:
    """Without `pinned` it stays as it is: loaded, or faulty."""

    def __init__(self, place: str, name: str | None = None) -> None:
        self.place, self.name = place, name or own_name(place)
        self.pinned: PinnedModel | None = None
        self.loaded: Loaded | None = None
        self.facts: Facts | None = None
        self.fault: Fault | None = None
        self.loads = 0
        self._past_work: Counter[str] = Counter()

    @property
    def has_stopped(self) -> bool:
        return (loaded := self.loaded) is not None and not loaded.variant.model.loop.is_alive

    @property
    def taken_bytes(self) -> int:
        return loaded.variant.engine.share.taken_bytes if (loaded := self.loaded) else 0

    def work_done(self) -> Counter[str]:
        """By all the engines that it has had."""
        done = self._past_work.copy()
        if loaded := self.loaded:
            engine = loaded.variant.engine
            done.update(asdict(engine.counters), preemptions=engine.scheduler.preemptions)
        return done

    def take_in(self, variant: Variant) -> None:
        self.loaded, self.facts, self.fault = Loaded(variant), Facts.of(variant.model), None
        self.loads += 1

    def let_go(self) -> "Remains":
        assert self.loaded
        remains = Remains(self.loaded.variant)
        self._past_work, self.loaded = self.work_done(), None
        return remains

    def try_loading(self, most_bytes: int | None) -> Variant | Fault:
        """This blocks, and changes nothing here."""
        assert self.pinned
        files = self._files()
        try:
            return self.pinned.load(most_bytes)
        except BaseException as error:  # a Rust library's panic is no Exception
            until = time.monotonic() + RETRY_SECONDS
            until = math.inf if isinstance(error, CheckpointError) else until
            fault = Fault(self.explain(error), _is_capacity(error), files, until)
        gc.collect()
        return_freed_memory()
        return fault

    def fail_for_good(self, error: Exception) -> None:
        message = f"{self.explain(error)}. It is tried again when the server next starts"
        self.fault = Fault(message, _is_capacity(error))
        log.warning("%s", message)

    def standing_fault(self) -> Fault | None:
        """This looks at the disk."""
        if (fault := self.fault) and time.monotonic() < fault.until:
            return fault if fault.files == self._files() else None
        return None

    def explain(self, error: BaseException) -> str:
        """For clients, who are shown no folder, nor the words of an error that was not foreseen."""
        cause = f"an internal error occurred ({type(error).__name__})"
        if isinstance(error, SamebitsError | OSError):
            cause = without_folders(str(error)).removeprefix(f"{self.name}: ")
        elif isinstance(error, MemoryError):
            cause = "memory ran out"
        else:
            log.error("loading %s failed unexpectedly", self.name, exc_info=error)
        return f"the model {self.name} cannot be loaded: {cause}"

    def _files(self) -> Hashable:
        with contextlib.suppress(OSError):
            return self.pinned and folder_state(self.pinned.source.folder)
        return None


class Remains:
    """Of a model that is no longer used."""

    def __init__(self, variant: Variant) -> None:
        self._close, self._engine = variant.model.close, weakref.ref(variant.engine)

    def free(self) -> None:
        """This blocks."""
        self._close()
        for pause in _PAUSES:
            time.sleep(pause)
            gc.collect()  # for its tokenizer, and for the frames of failed requests
            if self._engine() is None:
                break
        return_freed_memory()


def return_freed_memory() -> None:
    """glibc would keep much of it for the process."""
    with contextlib.suppress(AttributeError, OSError, TypeError):
        ctypes.CDLL(None).malloc_trim(0)


def _is_capacity(error: BaseException) -> bool:
    return isinstance(error, CapacityError | MemoryError)
