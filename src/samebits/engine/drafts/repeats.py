"""Guesses at a choice's next tokens, from where its last few tokens occurred before."""

_LONGEST_MATCH = 4
_SHORTEST_MATCH = 2
_FIRST_LENGTH = 3
_COPIED = 8  # tokens that repeat, after which the text is taken to be a copy


class Repeats:
    """Drafts grow while they hit. After misses, guesses are made but not run until one hits."""

    def __init__(self) -> None:
        self._follower: dict[tuple[int, ...], int] = {}  # n-gram: the position after its last use
        self._indexed = 0
        self._length = _FIRST_LENGTH
        self._guess: tuple[int, int] | None = None  # not run: (length with it, token)

    def propose(self, tokens: list[int], limit: int) -> list[int]:
        if self._guess == (len(tokens), tokens[-1]):
            self._length = _FIRST_LENGTH
        self._guess = None
        start = self._find(tokens)
        if start is None:
            return []
        if self._length == 0:
            self._guess = (len(tokens) + 1, tokens[start])
        return tokens[start : start + min(limit, self._length)]

    def is_copying(self, tokens: list[int]) -> bool:
        start = self._find(tokens) or 0
        return start >= _COPIED and tokens[start - _COPIED : start] == tokens[-_COPIED:]

    def record(self, drafted: int, accepted: int) -> None:
        if accepted == drafted:
            self._length = 2 * accepted + 1
        else:
            self._length = accepted + 1 if accepted else 0

    def _find(self, tokens: list[int]) -> int | None:
        sizes = range(_LONGEST_MATCH, _SHORTEST_MATCH - 1, -1)
        for end in range(max(self._indexed, _LONGEST_MATCH), len(tokens)):
            for size in sizes:
                self._follower[tuple(tokens[end - size : end])] = end
        self._indexed = len(tokens)
        starts = (self._follower.get(tuple(tokens[-size:])) for size in sizes)
        return next((start for start in starts if start is not None), None)
