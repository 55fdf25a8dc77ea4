"""A queue of kernel launches, and the threads that run it.

A whole forward pass is queued in Python and then run natively, with the GIL released once. Threads
take tasks as they come free. A task always writes the same bits, so who takes it does not matter.
"""

import ctypes
import queue
import sys
import threading
import weakref
from typing import Any, NamedTuple

import numpy as np

from samebits.device.cpu import native
from samebits.device.cpu.compiler import Compiled, Kernel, inline
from samebits.device.cpu.memory import Bytes, huge_pages, start_of
from samebits.device.cpu.native import Floats, Ints
from samebits.errors import SamebitsError

# A program is int64 words: a header, with each shared counter on its own cache line, then commands.
_NEXT_TASK, _DONE_TASKS, _TOTAL_TASKS, _STOP_FLAG, _YIELD, _HEADER = 0, 16, 32, 33, 34, 48
# A command is these words, then its kernel's arguments.
_KERNEL, _TASKS, _WAITS_FOR, _WORDS, _ARGUMENTS = range(5)
_SPINS_BEFORE_YIELDING = 500

_run_program_type = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_void_p, ctypes.c_void_p)


@inline
def _wait_for(program: Ints, tasks: int) -> None:
    """Spin briefly, then give way: the thread that we wait for may need this very core."""
    spins = 0
    while native.atomic_load(program + _DONE_TASKS) < tasks:
        spins += 1
        if spins < _SPINS_BEFORE_YIELDING:
            native.pause()
        else:
            native.call(program[_YIELD])


@Kernel
def _work(thread: int, scratch: Floats, program: Ints) -> None:
    """Take tasks until none is left. Thread 0 then waits for the others to finish theirs.

    A thread reports its tasks only as it comes to a barrier, since waiting threads read that count.
    """
    callers_mode = native.swap_float_mode(native.IEEE_MODE)
    command, first_task, passed, unreported = program + _HEADER, 0, 0, 0
    while True:
        task = native.atomic_add(program + _NEXT_TASK, 1)
        if task >= program[_TOTAL_TASKS]:
            break
        while task >= first_task + command[_TASKS]:
            first_task += command[_TASKS]
            command = command + command[_WORDS]
        if command[_WAITS_FOR] > passed:
            if unreported:
                native.atomic_add(program + _DONE_TASKS, unreported)
            passed, unreported = command[_WAITS_FOR], 0
            _wait_for(program, passed)
        if not native.atomic_load(native.like(program, program[_STOP_FLAG])):
            native.call_kernel(command[_KERNEL], task - first_task, scratch, command + _ARGUMENTS)
        unreported += 1
    native.atomic_add(program + _DONE_TASKS, unreported)
    if thread == 0:
        _wait_for(program, program[_TOTAL_TASKS])
    native.swap_float_mode(callers_mode)


def _yield_function() -> int:
    if sys.platform == "win32":
        function = ctypes.windll.kernel32.SwitchToThread
    else:
        function = ctypes.CDLL(None).sched_yield
    return ctypes.cast(function, ctypes.c_void_p).value or 0


class Queued(NamedTuple):
    commands: bytes
    tasks: int


class Workers:
    """Threads that run one program at a time, for any number of launchers. They end with this."""

    def __init__(self, threads: int) -> None:
        self.threads = threads
        self._run_program = _run_program_type(_work.plain.address)
        self._scratch: list[Bytes] = []
        self._line, self._turn = threading.Lock(), threading.Lock()
        self._inboxes: list[queue.SimpleQueue[Any]] = [
            queue.SimpleQueue() for _ in range(1, threads)
        ]
        for thread, inbox in enumerate(self._inboxes, 1):
            arguments = (self._run_program, thread, inbox)
            threading.Thread(
                target=_serve, args=arguments, name="samebits-cpu", daemon=True
            ).start()
            weakref.finalize(self, inbox.put, None)

    def run(self, program: Any, scratch_bytes: int) -> None:
        with self._line:  # whoever waits here goes before a launcher that has just had its turn
            self._turn.acquire()
        try:
            if not self._scratch or scratch_bytes > len(self._scratch[0]):
                self._scratch = [huge_pages(scratch_bytes) for _ in range(self.threads)]
            helpers = self._inboxes[: program[_TOTAL_TASKS] - 1]
            for inbox, scratch in zip(helpers, self._scratch[1:], strict=False):
                inbox.put((program, scratch))
            _join_in(self._run_program, 0, program, self._scratch[0])
        finally:
            self._turn.release()


class Launcher:
    """One thread at a time may queue and flush. `close` may come from any."""

    def __init__(self, workers: Workers, scratch_bytes: int) -> None:
        self.threads, self.flushes = workers.threads, 0
        self._workers: Workers | None = workers
        self._yield, self._stop = _yield_function(), np.zeros(1, np.int64)
        self._scratch_bytes = scratch_bytes
        self._commands: list[bytes] = []
        self._held: list[object] = []
        self._tasks = self._barrier = 0

    def launch(self, kernel: Compiled, tasks: int, *arguments: float) -> None:
        """Queue `tasks` calls of a kernel, to start once everything before them is done."""
        self._barrier = barrier = self._tasks
        self._commands.append(kernel.pack(kernel.address, tasks, barrier, kernel.words, *arguments))
        self._tasks += tasks

    def launch_beside(self, kernel: Compiled, tasks: int, *arguments: float) -> None:
        """The same, but free to run at the same time as the previous launch."""
        barrier = self._barrier
        self._commands.append(kernel.pack(kernel.address, tasks, barrier, kernel.words, *arguments))
        self._tasks += tasks

    def queued(self) -> Queued:
        return Queued(b"".join(self._commands), self._tasks)

    def requeue(self, launches: Queued) -> None:
        """Their barriers count tasks from the start of the queue, so it must be empty."""
        assert not self._commands
        self._commands = [launches.commands]
        self._tasks = self._barrier = launches.tasks

    def hold(self, owner: object) -> None:
        """Keep memory that queued launches use alive until they have run."""
        self._held.append(owner)

    def need_scratch(self, size: int) -> None:
        self._scratch_bytes = max(self._scratch_bytes, size)

    def flush(self) -> None:
        """Run what is queued, and return when it is done."""
        self.flushes += 1
        commands, tasks = self._commands, self._tasks
        self._commands, self._tasks, self._barrier = [], 0, 0
        if tasks and (workers := self._workers):
            program = np.frombuffer(bytearray().join([bytes(8 * _HEADER), *commands]), np.int64)
            program[_TOTAL_TASKS : _YIELD + 1] = tasks, start_of(self._stop), self._yield
            workers.run(program, self._scratch_bytes)
        self._held.clear()
        if self._stop[0]:
            raise SamebitsError("the CPU back end has been closed", code="closed")

    def close(self) -> None:
        self._stop[0], self._workers = 1, None


def _serve(run_program: Any, thread: int, inbox: queue.SimpleQueue[Any]) -> None:
    # A thread that wakes late finds no task left, and touches only the program that it holds.
    while (work := inbox.get()) is not None:
        _join_in(run_program, thread, *work)


def _join_in(run_program: Any, thread: int, program: Any, scratch: Any) -> None:
    run_program(thread, start_of(scratch), ctypes.byref(ctypes.c_int64(start_of(program))))
