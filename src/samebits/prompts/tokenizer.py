"""Text to token ids, and token ids to bytes."""

import copy
import functools
import itertools
import re
from collections.abc import Callable, Iterable

import tokenizers
from tokenizers import AddedToken, normalizers, pre_tokenizers

from samebits.checkpoint.source import Source
from samebits.errors import CheckpointError, InvalidRequestError
from samebits.models.families import END_TOKENS
from samebits.prompts.added_tokens import add_declared_tokens, named_tokens, read_settings

# Two Unicode noncharacters. Special tokens are matched before text is normalised, and our
# normaliser deletes this mark, so a special token with the mark inside is encoded as plain text.
_MARK = "\ufdd0\ufdd1"

# A turn marker has a letter and punctuation, unlike an added word or a run of spaces. The tags
# that a model writes or reads inside a turn are no markers, though templates print them too.
_MARKER_SHAPE = re.compile(
    r"(?!.*(think|reason|tool_call|tool_response|tools>))(?=.*[^\w\s]).*[^\W\d_]", re.I | re.S
)
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")

_LEAD, _SPACES = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_QWEN3_5_WORDS = (
    rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|{_LEAD}[\p{{L}}\p{{M}}]+"
    rf"|\p{{N}}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{_SPACES}"
)
_TEKKEN_WORDS = (
    rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*"
    rf"|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"
)


def _byte_alphabet() -> dict[str, int]:
    """Byte-level vocabularies spell a printable byte as itself, and the rest from U+0100 on."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = sorted(set(range(256)) - set(printable))
    return {chr(b): b for b in printable} | {chr(256 + i): b for i, b in enumerate(others)}


_BYTE_OF = _byte_alphabet()


class Tokenizer:
    """`encode` takes marked text. It comes from `plain_text_marker` or `with_control_tokens`."""

    def __init__(self, source: Source, own_class: str | None = None) -> None:
        """`own_class` is the architecture's, which overrides the one that the checkpoint names."""
        definition = source.read_text("tokenizer.json")
        if definition is None:
            raise CheckpointError(
                f"{source.name} has no tokenizer.json. To make one, load the tokenizer with "
                "transformers' AutoTokenizer and call save_pretrained()"
            )
        try:
            self._inner = inner = tokenizers.Tokenizer.from_str(definition)
        except Exception as error:  # the library raises nothing more specific
            raise CheckpointError(f"tokenizer.json of {source.name} is broken: {error}") from None
        inner.no_padding()
        inner.no_truncation()
        self.settings = read_settings(source, inner)
        self.stored = [definition, self.settings]  # what the fingerprint covers
        self.named_tokens = named_tokens(self.settings)
        stored_tokens = inner.get_added_tokens_decoder()
        self._misplaced = add_declared_tokens(inner, self.settings, source.name)
        self._added = inner.get_added_tokens_decoder()
        self.definition = definition if self._added == stored_tokens else inner.to_str()

        self.special_ids = {t.content: id_ for id_, t in self._added.items() if t.special}
        self._special = frozenset(self.special_ids.values())
        # A token that no file gives an id has no trained row, so it must never be generated.
        numbered = {*stored_tokens, *map(int, self.settings.get("added_tokens_decoder") or ())}
        self.size: int = max(
            [inner.get_vocab_size(False), *(i + 1 for i in numbered & {*self._added})]
        )
        self._byte_level = "ByteLevel" in repr(inner.decoder)
        self.bos_id = self._find_bos()

        _match_before_normalising(inner, [t for t in self._added.values() if t.special])
        self._split_as_transformers_does(own_class)
        steps = [normalizers.Replace(_MARK, ""), *filter(None, [inner.normalizer])]
        inner.normalizer = normalizers.Sequence(steps)

        plain = [t for t in self._added.values() if not t.special]
        self._possible_markers = [t for t in plain if _MARKER_SHAPE.match(t.content)]
        self._for_marked_text = inner
        if any(token.normalized for token in self._possible_markers):
            # On a copy, since the change can move the tokens of text that needs no marks.
            self._for_marked_text = copy.deepcopy(inner)
            _match_before_normalising(self._for_marked_text, self._possible_markers)

    @property
    def end_ids(self) -> set[int]:
        """Tokens that end a text, a turn or a message, whatever the configs say."""
        names = {*END_TOKENS, self.named_tokens.get("eos_token")}
        return {id_ for id_, token in self._added.items() if token.content in names}

    def plain_text_marker(self, frame: str = "") -> Callable[[str], str]:
        """A function that marks text so that special tokens and turn markers are spelled out.

        `frame` is what a template prints around its messages.
        """
        markers = [token.content for token in self._possible_markers if token.content in frame]
        pattern = _first_characters([_MARK, *self.special_ids, *markers])
        return functools.partial(pattern.sub, rf"\g<0>{_MARK}")

    def with_control_tokens(self, text: str) -> str:
        """Mark text so that any special tokens in it are control tokens."""
        return text.replace(_MARK, _MARK[0] + _MARK + _MARK[1])

    def unmarked(self, marked: str) -> str:
        return marked.replace(_MARK, "")

    def encode(self, marked: str) -> list[int]:
        inner = self._for_marked_text if _MARK in marked else self._inner
        # Unlike encode(), this releases the GIL, so a long prompt never stalls the engine.
        (encoding,) = inner.encode_batch_fast([marked], add_special_tokens=False)
        ids: list[int] = encoding.ids
        if misplaced := self._misplaced.keys() & ids:
            raise InvalidRequestError(self._misplaced[min(misplaced)], param="prompt")
        return ids

    def surely_exceeds(self, marked: str, limit: int) -> bool:
        """Whether a start of the text alone has over `limit` tokens.

        Encoding takes some 200 bytes a character. Starts of doubling length keep that within
        twice what a text that fits can cost, however long its tokens and whatever is deleted.
        """
        length = max(8 * limit, 1 << 15)
        while length < len(marked) and not self._deletes_by_pattern:
            start = marked[:length]
            if any(token.lstrip for token in self._added.values()):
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

    def token_bytes(self, token_id: int) -> bytes:
        """What the token adds to a text. It may be part of a character. Padding adds nothing."""
        if token_id in self._added:
            text = str(self._added[token_id].content)
            is_spaces = not (self._byte_level or text.strip("▁"))  # Gemma adds runs of them
            return b" " * len(text) if is_spaces else text.encode()
        piece: str = self._inner.id_to_token(token_id) or ""
        if self._byte_level:
            return b"".join(bytes([_BYTE_OF[c]]) if c in _BYTE_OF else c.encode() for c in piece)
        if byte := _BYTE_TOKEN.fullmatch(piece):
            return bytes.fromhex(byte[1])
        return piece.replace("▁", " ").encode()

    @functools.cached_property
    def _cost_of_a_cut(self) -> int:
        """A token that is cut may fall into its bytes, and upset the merges just before it."""
        return max(len(piece.encode()) for piece in self._inner.get_vocab()) + 256

    @property
    def _deletes_by_pattern(self) -> bool:
        """If so, a text's end may decide that its start is dropped."""
        inner = self._inner
        return "Regex(" in repr(inner.normalizer) or "Removed" in repr(inner.pre_tokenizer)

    def _find_bos(self) -> int | None:
        """The token that this model's texts start with, if it uses one."""
        probe = self._inner.encode("a")
        if probe.special_tokens_mask[:1] == [1]:
            return int(probe.ids[0])
        if self.settings.get("add_bos_token"):
            return self.special_ids.get(self.named_tokens.get("bos_token", ""))
        return None

    def _split_as_transformers_does(self, own_class: str | None) -> None:
        """For some tokenizer classes it ignores the stored pipeline, and people expect its ids."""
        if not (named_class := self.settings.get("tokenizer_class")):  # as in GGUF
            return
        kind, inner = own_class or str(named_class), self._inner
        prefix_space = self.settings.get("add_prefix_space")
        if kind.startswith("LlamaTokenizer") and not self._byte_level:
            scheme = "always" if self.settings.get("legacy") else "first"
            scheme = "never" if prefix_space is False else scheme
            inner.normalizer = None
            inner.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
        elif kind.startswith("GPT2Tokenizer"):
            inner.normalizer = None
            inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=bool(prefix_space))
        elif kind == "Qwen3_5Tokenizer":
            inner.normalizer, inner.pre_tokenizer = normalizers.NFC(), _words(_QWEN3_5_WORDS)
        elif kind == "MistralCommonBackend" and self._byte_level and "[INST]" in self.special_ids:
            inner.pre_tokenizer = _words(_TEKKEN_WORDS)  # some were published with a wrong one


def _words(pattern: str) -> pre_tokenizers.Sequence:
    split = pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated")
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    return pre_tokenizers.Sequence([split, as_bytes])


def _match_before_normalising(inner: tokenizers.Tokenizer, tokens: Iterable[AddedToken]) -> None:
    """Otherwise the mark would be gone by the time that these tokens are looked for."""
    for token in tokens:
        if token.normalized:
            flags = {"lstrip": token.lstrip, "rstrip": token.rstrip, "special": token.special}
            inner.add_tokens([AddedToken(token.content, normalized=False, **flags)])


def _first_characters(texts: Iterable[str]) -> re.Pattern[str]:
    """Matches the first character of any of the texts, wherever the rest of it follows."""
    branches = []
    for first, own in itertools.groupby(sorted(texts), key=lambda text: text[0]):
        rests = "|".join(re.escape(text[1:]) for text in own)
        branches.append(f"{re.escape(first)}(?={rests})")
    return re.compile("|".join(branches))
