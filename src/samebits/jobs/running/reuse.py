"""No request is computed twice: a row takes the answer that an equal one has, or will get."""

import functools
import json
import threading
from collections.abc import Sequence
from pathlib import Path

from samebits.jobs.inputs.keys import request_key, seed_of, with_seed
from samebits.jobs.inputs.rows import Row
from samebits.jobs.results.known import KnownRecords, key_of
from samebits.jobs.results.records import encode_record
from samebits.jobs.running.answers import Answer, Deliver
from samebits.jobs.running.ordering import Engines
from samebits.jobs.running.validators import before_validation
from samebits.jobs.settings import JobSettings
from samebits.util.validation import Json

_Waiting = tuple[Row, Deliver, Sequence[str]]


class Reuser:
    """It stands before `Engines`. Only they know whether a request samples, so a row has two keys
    until then: one without its seed, and one with it."""

    def __init__(
        self, engines: Engines, settings: JobSettings, earlier: Sequence[Path], own: Path
    ) -> None:
        self._engines, self._settings, self._lock = engines, settings, threading.Lock()
        self._known = KnownRecords()
        self._waiting: dict[str, list[_Waiting]] = {}  # behind a row that is running
        self._unwritten: dict[str, bytes] = {}
        self._is_closed = False
        self.reseeded_rows = 0  # whose request is known, but with another seed
        try:
            *_, self._own = map(self._known.add_file, [*earlier, own])
        except BaseException:
            self._known.close()
            raise

    @property
    def capacity(self) -> int:
        return self._engines.capacity

    def start(self, row: Row, deliver: Deliver) -> None:
        engines, key = self._engines, request_key(row, self._settings)
        is_unusable = row.adapter is not None and row.adapter not in engines.adapters
        if key is None or (is_unusable and row.body is None):
            engines.start(row, deliver)
            return
        plain = f"{engines.adapters.get(row.adapter or '', engines.fingerprint)}/{key}"
        self._start(row, deliver, list(dict.fromkeys([plain, with_seed(plain, row)])))

    def note_written(self, answer: Answer, at: int) -> None:
        """A record's place in the job's own file."""
        if not answer.is_reused:
            key = key_of(json.loads(answer.line))
            with self._lock:
                self._known.add(key, self._own, at)
                self._unwritten.pop(key or "", None)

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            self._known.close()

    def _start(self, row: Row, deliver: Deliver, keys: Sequence[str]) -> None:
        with self._lock:
            if self._is_closed:
                return
            record = next(filter(None, map(self._find, keys)), None)
            if record is None:
                if keys[1:] and self._known.has_any(f"{keys[0]}:"):
                    keys, self.reseeded_rows = keys[1:], self.reseeded_rows + 1
                if running := next(filter(self._waiting.__contains__, keys), None):
                    self._waiting[running].append((row, deliver, keys))
                    return
                queue: list[_Waiting] = []
                self._waiting |= dict.fromkeys(keys, queue)
        if record is None:
            self._engines.start(row, functools.partial(self._finish, keys, deliver))
        else:
            deliver(_for_row(record, row))

    def _find(self, key: str) -> Json | None:
        line = self._unwritten.get(key)
        return self._known.find(key) if line is None else json.loads(line)

    def _finish(
        self, keys: Sequence[str], deliver: Deliver, outcome: Answer | BaseException
    ) -> None:
        key = key_of(json.loads(outcome.line)) if isinstance(outcome, Answer) else None
        with self._lock:
            waiting, *_ = map(self._waiting.pop, keys)
            if key and isinstance(outcome, Answer):
                self._unwritten[key] = outcome.line
        deliver(outcome)
        for row, own_deliver, own_keys in waiting:
            try:
                if isinstance(outcome, BaseException):
                    own_deliver(outcome)
                elif key is None:  # it failed, and so will they
                    self._engines.start(row, own_deliver)
                else:
                    self._start(row, own_deliver, own_keys if key == own_keys[0] else own_keys[-1:])
            except Exception as error:  # no caller is left on this thread to hear of it
                own_deliver(error)


def _for_row(stored: Json, row: Row) -> Answer:
    """With the bytes that computing it would give."""
    record = before_validation(stored)
    if row.body is None:
        record |= {"id": row.id, "input": row.input} | (
            {"seed": seed_of(row)} if row.params else {}
        )
    if record["error"]:
        record["error"]["line"] = row.line
    return Answer(encode_record(record), record["error"], is_reused=True)
