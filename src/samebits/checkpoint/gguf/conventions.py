"""What a GGUF file only names, and the families know: its layout, and how its text is split."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from samebits.checkpoint.gguf.layout import Layout
from samebits.checkpoint.gguf.projector import Projector


class Splitting(NamedTuple):
    """How text is cut into words before merging. One without patterns is named by the tokenizer's
    `model`: it merges characters by rank, across words, and spells a space as ▁."""

    names: str  # with spaces between them
    patterns: tuple[str, ...]  # each cuts up what the one before it left
    keeps_words: bool = False  # a word that is a token is not built from merges; texts get BOS
    # A file that names none is known by the start of its architecture, or else by a token.
    architecture: str | None = None
    token: str | None = None
    needs_bos: bool = False  # whatever the file says; only for one without patterns


class Conventions(NamedTuple):
    layouts: Mapping[str, type[Layout]]  # by `general.architecture`
    splittings: Sequence[Splitting]
    projectors: Sequence[type[Projector]]
