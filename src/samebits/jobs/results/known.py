"""Finished records by their request, indexed in a temporary database so that memory stays flat."""

import sqlite3
from pathlib import Path
from typing import BinaryIO

from samebits.jobs.results.manifest import refusal
from samebits.jobs.results.output import read_record
from samebits.jobs.scratch import needing_temporary_room
from samebits.util.validation import Json


def key_of(record: Json | None) -> str | None:
    """The fingerprint, and then the record's `request`."""
    match record:
        case {"fingerprint": str(fingerprint), "request": str(request)}:
            return f"{fingerprint}/{request}"
    return None


class KnownRecords:
    """One thread at a time may use it."""

    def __init__(self) -> None:
        self._database = sqlite3.connect("", check_same_thread=False)
        self._database.execute("create table known (key primary key, file, at) without rowid")
        self._files: list[BinaryIO] = []

    def add_file(self, path: Path) -> int:
        """Index what it holds now. Returns its number, for the records that it gains."""
        try:
            self._files.append(lines := path.open("rb"))
        except OSError as error:
            raise refusal(f"cannot read {path}: {error.strerror}") from None
        at, number = 0, len(self._files) - 1
        for line in lines:
            self.add(key_of(read_record(line)), number, at)
            at += len(line)
        return number

    def add(self, key: str | None, file: int, at: int) -> None:
        if key:
            with needing_temporary_room():
                self._database.execute(
                    "insert or ignore into known values (?, ?, ?)", [key, file, at]
                )

    def find(self, key: str) -> Json | None:
        for file, at in self._database.execute("select file, at from known where key = ?", [key]):
            self._files[file].seek(at)
            if key_of(record := read_record(self._files[file].readline())) == key:
                return record
        return None

    def has_any(self, start: str) -> bool:
        """Whether any key starts so."""
        query = "select 1 from known where key > ? and key < ? limit 1"
        return bool(self._database.execute(query, [start, f"{start}~"]).fetchone())

    def close(self) -> None:
        self._database.close()
        for file in self._files:
            file.close()
