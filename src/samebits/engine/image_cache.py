"""Encoded images, kept by content within a memory bound."""

from collections import OrderedDict
from dataclasses import dataclass, field
from typing import Any

from samebits.engine.job import Choice
from samebits.engine.request import ImageSpan
from samebits.models.decoder import Vision


@dataclass
class _Entry:
    size: int
    holders: set[Choice] = field(default_factory=set)
    encoding: Any = None


class ImageCache:
    """A running choice pins its images. One that needs more than the bound runs alone."""

    def __init__(self, vision: Vision | None, capacity: int) -> None:
        self.encoded_images = 0
        self._vision = vision
        self._capacity = capacity
        self._entries: OrderedDict[bytes, _Entry] = OrderedDict()  # least recently used first

    @property
    def size(self) -> int:
        return sum(entry.size for entry in self._entries.values())

    def reserve(self, sequence: Choice) -> bool:
        spans = sequence.request.prompt.spans
        if not spans or self._vision is None:
            return True
        wanted = {span.key: self._vision.encoded_bytes(span.images) for span in spans}
        pinned = {key: entry.size for key, entry in self._entries.items() if entry.holders}
        if pinned and wanted.keys() - pinned and sum((pinned | wanted).values()) > self._capacity:
            return False
        for key, size in wanted.items():
            self._entries.setdefault(key, _Entry(size)).holders.add(sequence)
            self._entries.move_to_end(key)
        excess = self.size - self._capacity
        for key in [key for key, entry in self._entries.items() if not entry.holders]:
            if excess > 0:
                excess -= self._entries.pop(key).size
        return True

    def release(self, sequence: Choice) -> None:
        for span in sequence.request.prompt.spans:
            self._entries[span.key].holders.discard(sequence)

    def encoding(self, span: ImageSpan) -> Any:
        """Encoded on first use, so that an image inside a cached prefix may never be."""
        entry = self._entries[span.key]
        if entry.encoding is None and self._vision is not None:
            entry.encoding = self._vision.encode(span.images)
            self.encoded_images += len(span.images)
        return entry.encoding
