"""Text to token ids, and token ids to bytes."""

import functools
import itertools
import json
import re
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NamedTuple

import tokenizers

from samebits.chat.prompts.added_tokens import named_tokens, read_settings, with_declared_tokens
from samebits.checkpoint.source import Source
from samebits.checkpoint.splitting import BYTE_OF
from samebits.errors import CheckpointError, InvalidRequestError
from samebits.families import MENDINGS, known_tokens
from samebits.families.family import Architecture
from samebits.util.validation import Json

# Two Unicode noncharacters. Special tokens are matched before text is normalised, and our
# normaliser deletes this mark, so a special token with the mark inside is encoded as plain text.
_MARK = "\ufdd0\ufdd1"

# A turn marker has a letter and punctuation, unlike an added word or a run of spaces. The tags
# that a model writes or reads inside a turn are no markers, though templates print them too.
_MARKER_SHAPE = re.compile(
    r"(?!.*(think|reason|tool_call|tool_response|tools>))(?=.*[^\w\s]).*[^\W\d_]", re.I | re.S
)
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")

_STRETCH = 1 << 17  # characters; the library takes some 200 bytes for each one that it is given
_AROUND_A_CUT = 512  # characters
_WORD_END = re.compile(r"(?<=\w)\W")


def load_tokenizer(definition: str) -> Any:
    """The library's, ready to encode. From version 1 on, that takes a second step."""
    loaded = tokenizers.Tokenizer.from_str(definition)
    return loaded.compile() if hasattr(loaded, "compile") else loaded


class Frame(NamedTuple):
    """The special tokens that an encoder expects around its texts."""

    before: list[int]
    between: list[int]
    after: list[int]
    marks_second: bool  # the model is told which text a token belongs to


class Tokenizer:
    """`encode` takes marked text. It comes from `plain_text_marker` or `with_control_tokens`.

    Changes are made to the JSON, which every version of the library reads alike.
    """

    def __init__(
        self, source: Source, kind: Architecture | None = None, lowers: bool = False
    ) -> None:
        """If it `lowers`, it reads all text in lower case."""
        self._stored_text = source.read_text("tokenizer.json") or ""
        if kind and not self._stored_text:
            self._stored_text = kind.older_tokenizer(source) or ""
        if not self._stored_text:
            raise CheckpointError(
                f"{source.name} has no tokenizer.json. To make one, load the tokenizer with "
                "transformers' AutoTokenizer and call save_pretrained()"
            )
        try:
            self._read(
                source,
                json.loads(self._stored_text),
                kind.tokenizer_class if kind else None,
                lowers,
            )
        except (CheckpointError, MemoryError):
            raise
        except Exception as error:  # the library raises nothing more specific
            raise CheckpointError(f"tokenizer.json of {source.name} is broken: {error}") from None

    def _read(self, source: Source, stored: Json, own_class: str | None, lowers: bool) -> None:
        vocabulary, stored_tokens = stored["model"]["vocab"], stored.get("added_tokens") or []
        if isinstance(vocabulary, list):  # a unigram model's pieces, with their scores
            vocabulary = {piece: id_ for id_, (piece, _) in enumerate(vocabulary)}
        ids = dict(vocabulary)
        for token in stored_tokens:  # as the library numbers them, whatever the file says
            ids.setdefault(token["content"], len(ids))
        self.settings = read_settings(source, ids)
        self.stored = [self._stored_text, self.settings]  # what the fingerprint covers
        self.named_tokens = named_tokens(self.settings)
        self._added, self._misplaced = with_declared_tokens(
            stored_tokens, ids, self.settings, source.name
        )
        controls, self._ends = known_tokens({token["content"] for token in self._added.values()})
        for token in self._added.values():
            token["special"] |= token["content"] in controls
        self.special_ids = {t["content"]: id_ for id_, t in self._added.items() if t["special"]}
        self._special = frozenset(self.special_ids.values())
        # A token that no file gives an id has no trained row, so it must never be generated.
        declared = self._added.keys() & map(int, self.settings.get("added_tokens_decoder") or ())
        self.size: int = max([len(ids), *(id_ + 1 for id_ in declared)])
        self._byte_level = '"ByteLevel"' in json.dumps(stored.get("decoder"))

        self._changes: Json = {
            "added_tokens": list(self._added.values()),
            "padding": None,
            "truncation": None,
            **self._mended_splitting(own_class),
        }
        if lowers:
            steps = [{"type": "Lowercase"}, (stored | self._changes).get("normalizer")]
            self._changes["normalizer"] = {
                "type": "Sequence",
                "normalizers": [*filter(None, steps)],
            }
        mended = stored | self._changes
        normalizer, splitter = (json.dumps(mended.get(k)) for k in ("normalizer", "pre_tokenizer"))
        # If so, a text's end may decide that its start is dropped.
        self._deletes_by_pattern = '"Regex"' in normalizer or '"Removed"' in splitter

        plain = (token["content"] for token in self._added.values() if not token["special"])
        self._possible_markers = markers = list(filter(_MARKER_SHAPE.match, plain))
        self._inner = self._for_marked_text = _deleting_marks(mended, self.special_ids)
        if any(t["normalized"] and t["content"] in markers for t in self._added.values()):
            # A second one, since the change can move the tokens of text that needs no marks.
            self._for_marked_text = _deleting_marks(mended, {*self.special_ids, *markers})
        self.bos_id = self._find_bos()

    @functools.cached_property
    def definition(self) -> str:
        """tokenizer.json with the tokens that other files declare, and the splitting in force."""
        return json.dumps(json.loads(self._stored_text) | self._changes)

    @functools.cached_property
    def frames(self) -> tuple[Frame, Frame]:
        """Of one text, and of a pair."""
        told = "token_type_ids" in self.settings.get("model_input_names", ["token_type_ids"])
        letter = _ids(self._inner, "a")

        def frame(given: str | tuple[str, str]) -> Frame:
            encoded, parts = self._inner.encode_batch([given])[0], [list[int]()]
            for is_text, run in itertools.groupby(encoded.ids, letter.__contains__):
                parts[-1:] = [parts[-1], []] if is_text else [list(run)]
            between = parts[1] if parts[2:] else []
            return Frame(parts[0], between, parts[-1], told and any(encoded.type_ids))

        return frame("a"), frame(("a", "a"))

    def readable(self, token_ids: Sequence[int]) -> str:
        """The text of whole words, as the checkpoint's own decoder joins them."""
        return str(self._inner.decode(list(token_ids), False))

    @property
    def end_ids(self) -> set[int]:
        """Tokens that end a text, a turn or a message, whatever the configs say."""
        names = {*self._ends, self.named_tokens.get("eos_token")}
        return {id_ for id_, token in self._added.items() if token["content"] in names}

    def plain_text_marker(
        self, frame: str = "", kept: Collection[str] = ()
    ) -> Callable[[str], str]:
        """A function that marks text so that special tokens and turn markers are spelled out.

        `frame` is what a template prints around its messages. Those in `kept` stay tokens.
        """
        markers = [marker for marker in self._possible_markers if marker in frame]
        pattern = _first_characters({_MARK, *self.special_ids, *markers}.difference(kept))
        return functools.partial(pattern.sub, rf"\g<0>{_MARK}")

    def with_control_tokens(self, text: str) -> str:
        """Mark text so that any special tokens in it are control tokens."""
        return text.replace(_MARK, _MARK[0] + _MARK + _MARK[1])

    def unmarked(self, marked: str) -> str:
        return marked.replace(_MARK, "")

    def encode(self, marked: str) -> list[int]:
        """A long text goes a stretch at a time, each after the end of the last as its context."""
        inner = self._for_marked_text if _MARK in marked else self._inner
        ids: list[int] = []
        shared: dict[int, int] = {}  # one object for each id, so that a token takes 8 bytes
        start = 0
        while start < len(marked):
            stop = len(marked) if self._deletes_by_pattern else _next_cut(inner, marked, start)
            context = marked[max(start - _AROUND_A_CUT, 0) : start]
            known = len(_ids(inner, context)) if context else 0
            stretch = _ids(inner, context + marked[start:stop])[known:]
            ids += map(shared.setdefault, stretch, stretch)
            start = stop
        if misplaced := self._misplaced.keys() & shared:
            raise InvalidRequestError(self._misplaced[min(misplaced)], param="prompt")
        return ids

    def surely_exceeds(self, marked: str, limit: int) -> bool:
        """Whether a start of the text alone has over `limit` tokens.

        Starts of doubling length keep the work in proportion to that for a text that fits,
        however long its tokens and whatever is deleted.
        """
        length = max(8 * limit, 1 << 15)
        while length < len(marked) and not self._deletes_by_pattern:
            start = marked[:length]
            if any(token["lstrip"] for token in self._added.values()):
                start = start.rstrip()  # the token that follows may swallow any number of spaces
            if len(self.encode(start)) - self._cost_of_a_cut > limit:
                return True
            length *= 2
        return False

    def decode(self, token_ids: Iterable[int]) -> str:
        return b"".join(map(self.token_bytes, token_ids)).decode(errors="replace")

    def single_token(self, text: str) -> int | None:
        """The token that spells exactly this text, if any."""
        last = self.encode(text)[-1:]  # SentencePiece may put a space before it
        return last[0] if self.decode(last) == text and last[0] < self.size else None

    def is_special(self, token_id: int) -> bool:
        return token_id in self._special

    def is_added(self, token_id: int) -> bool:
        return token_id in self._added

    def piece(self, token_id: int) -> str:
        """As the vocabulary spells it."""
        return self._inner.id_to_token(token_id) or ""

    def token_bytes(self, token_id: int) -> bytes:
        """What the token adds to a text. It may be part of a character. Padding adds nothing."""
        if token_id in self._added:
            text = str(self._added[token_id]["content"])
            is_spaces = not (self._byte_level or text.strip("▁"))  # Gemma adds runs of them
            return b" " * len(text) if is_spaces else text.encode()
        piece = self.piece(token_id)
        if self._byte_level:
            return b"".join(bytes([BYTE_OF[c]]) if c in BYTE_OF else c.encode() for c in piece)
        if byte := _BYTE_TOKEN.fullmatch(piece):
            return bytes.fromhex(byte[1])
        return piece.replace("▁", " ").encode()

    @functools.cached_property
    def _cost_of_a_cut(self) -> int:
        """A token that is cut may fall into its bytes, and upset the merges just before it."""
        return max(len(piece.encode()) for piece in self._inner.get_vocab()) + 256

    def _find_bos(self) -> int | None:
        """The token that this model's texts start with, if it uses one."""
        first = self._inner.encode("a").ids[:1]
        if first != _ids(self._inner, "a")[:1]:
            return int(first[0])
        if self.settings.get("add_bos_token"):
            return self.special_ids.get(self.named_tokens.get("bos_token", ""))
        return None

    def _mended_splitting(self, own_class: str | None) -> Json:
        """tokenizer.json decides, but for families whose files often have another's pattern."""
        named_class = self.settings.get("tokenizer_class")  # a GGUF file has none
        mend = MENDINGS.get(own_class or named_class) if isinstance(named_class, str) else None
        return mend(self._byte_level, self.special_ids) if mend else {}


def _deleting_marks(definition: Json, markable: Collection[str]) -> Any:
    """Tokens that can be marked are looked for before normalising, while the mark is there."""
    added = [
        token | {"normalized": False} if token["content"] in markable else token
        for token in definition["added_tokens"]
    ]
    delete = {"type": "Replace", "pattern": {"String": _MARK}, "content": ""}
    steps = [delete, *filter(None, [definition.get("normalizer")])]
    changes = {"added_tokens": added, "normalizer": {"type": "Sequence", "normalizers": steps}}
    return load_tokenizer(json.dumps(definition | changes))


def _ids(inner: Any, text: str) -> list[int]:
    # Unlike encode(), these release the GIL, so a long prompt never stalls the engine.
    encode = getattr(inner, "encode_batch_fast", inner.encode_batch)
    return list(encode([text], add_special_tokens=False)[0].ids)


def _next_cut(inner: Any, text: str, start: int) -> int:
    """A place that no token crosses, one to two stretches on. If no word ends there, as in a run of
    one letter, the tokens around the cut may differ from those of the whole, but spell the same."""
    last = start + 2 * _STRETCH
    if len(text) <= last:
        return len(text)
    word_ends = (found.start() for found in _WORD_END.finditer(text, start + _STRETCH, last))
    for cut in [*itertools.islice(word_ends, 64), *range(last, last - _AROUND_A_CUT, -1)]:
        before = _ids(inner, text[cut - _AROUND_A_CUT : cut])
        if _ids(inner, text[cut - _AROUND_A_CUT : cut + _AROUND_A_CUT])[: len(before)] == before:
            return cut
    return len(text)


def _first_characters(texts: Iterable[str]) -> re.Pattern[str]:
    """Matches the first character of any of the texts, wherever the rest of it follows."""
    branches = []
    for first, own in itertools.groupby(sorted(texts), key=lambda text: text[0]):
        rests = "|".join(re.escape(text[1:]) for text in own)
        branches.append(f"{re.escape(first)}(?={rests})")
    return re.compile("|".join(branches))
