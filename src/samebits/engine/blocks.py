"""Which cache blocks are in use, and which hold a prefix worth keeping."""

from collections import OrderedDict
from collections.abc import Iterable


class BlockPool:
    """A block that nobody holds keeps its content, and its hash, until its space is needed."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._holders = [0] * size
        self._blank = list(reversed(range(size)))  # a stack, so that touched memory is used first
        self._idle: OrderedDict[int, None] = OrderedDict()  # published but unheld, oldest first
        self._block_of: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}

    def __contains__(self, block_hash: bytes) -> bool:
        return block_hash in self._block_of

    @property
    def available(self) -> int:
        return len(self._blank) + len(self._idle)

    def find(self, hashes: Iterable[bytes]) -> list[int]:
        """The blocks of the longest published prefix."""
        blocks = []
        for block_hash in hashes:
            if block_hash not in self._block_of:
                break
            blocks.append(self._block_of[block_hash])
        return blocks

    def can_take(self, found: Iterable[int], new: int) -> bool:
        return new + sum(block in self._idle for block in found) <= self.available

    def share(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            self._idle.pop(block, None)
            self._holders[block] += 1

    def allocate(self) -> int:
        if self._blank:
            block = self._blank.pop()
        else:
            block, _ = self._idle.popitem(last=False)
            self.withdraw(block)
        self._holders[block] = 1
        return block

    def publish(self, block: int, block_hash: bytes) -> None:
        if block_hash not in self._block_of:
            self._block_of[block_hash] = block
            self._hash_of[block] = block_hash

    def withdraw(self, block: int) -> None:
        """From now on, no prefix leads to it."""
        if block in self._hash_of:
            del self._block_of[self._hash_of.pop(block)]

    def release(self, blocks: list[int]) -> None:
        for block in reversed(blocks):  # so that a prefix outlives its continuations
            self._holders[block] -= 1
            if self._holders[block] == 0:
                if block in self._hash_of:
                    self._idle[block] = None
                else:
                    self._blank.append(block)
