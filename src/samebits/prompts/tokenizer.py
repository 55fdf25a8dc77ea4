"""Text to token ids, and token ids to bytes."""

import itertools
import re
from collections.abc import Iterable
from typing import Any

import tokenizers
from tokenizers import AddedToken, normalizers, pre_tokenizers

from samebits.checkpoint.source import Source
from samebits.errors import CheckpointError

# Two Unicode noncharacters. Special tokens are matched before text is normalised, and our
# normaliser deletes this mark, so a special token with the mark inside is encoded as plain text.
_MARK = "\ufdd0\ufdd1"

_END_TOKENS = (
    "<|end_of_text|>",
    "<|endoftext|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<|eot|>",
    "<|eom|>",
    "<|im_end|>",
    "<end_of_utterance>",
)
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")


def _byte_alphabet() -> dict[str, int]:
    """Byte-level vocabularies spell a printable byte as itself, and the rest from U+0100 on."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = sorted(set(range(256)) - set(printable))
    return {chr(b): b for b in printable} | {chr(256 + i): b for i, b in enumerate(others)}


_BYTE_OF = _byte_alphabet()


class Tokenizer:
    """`encode` takes marked text, which comes from `as_plain_text` and `with_control_tokens`."""

    def __init__(self, source: Source) -> None:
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
        self.definition = definition
        self.settings = source.read_json("special_tokens_map.json")
        self.settings |= source.read_json("tokenizer_config.json")
        self.named_tokens = _named_tokens(self.settings)

        self._added = inner.get_added_tokens_decoder()
        special = {id_: token for id_, token in self._added.items() if token.special}
        for token in special.values():
            if token.normalized:
                edges = {"lstrip": token.lstrip, "rstrip": token.rstrip}
                inner.add_special_tokens([AddedToken(token.content, normalized=False, **edges)])
        self.special_ids = {token.content: id_ for id_, token in special.items()}
        self._special = frozenset(special)
        self.size: int = max([inner.get_vocab_size(False), *(id_ + 1 for id_ in self._added)])
        self._byte_level = "ByteLevel" in repr(inner.decoder)
        self.bos_id = self._find_bos()

        self._split_as_transformers_does()
        steps = [normalizers.Replace(_MARK, ""), *filter(None, [inner.normalizer])]
        inner.normalizer = normalizers.Sequence(steps)
        self._markable = _first_characters([_MARK, *self.special_ids])

    @property
    def end_ids(self) -> set[int]:
        """Tokens that end a text, a turn or a message, whatever the configs say."""
        names = [*_END_TOKENS, self.named_tokens.get("eos_token")]
        return {self.special_ids[name] for name in names if name in self.special_ids}

    def as_plain_text(self, text: str) -> str:
        """Mark text so that any special tokens in it are spelled out."""
        return self._markable.sub(rf"\g<0>{_MARK}", text)

    def with_control_tokens(self, text: str) -> str:
        """Mark text so that any special tokens in it are control tokens."""
        return text.replace(_MARK, _MARK[0] + _MARK + _MARK[1])

    def unmarked(self, marked: str) -> str:
        return marked.replace(_MARK, "")

    def encode(self, marked: str) -> list[int]:
        # Unlike encode(), this releases the GIL, so a long prompt never stalls the engine.
        (encoding,) = self._inner.encode_batch_fast([marked], add_special_tokens=False)
        ids: list[int] = encoding.ids
        return ids

    def decode(self, token_ids: Iterable[int]) -> str:
        return b"".join(map(self.token_bytes, token_ids)).decode(errors="replace")

    def is_special(self, token_id: int) -> bool:
        return token_id in self._special

    def token_bytes(self, token_id: int) -> bytes:
        """What the token adds to a text. It may be part of a character. Padding adds nothing."""
        if token_id in self._added:
            return str(self._added[token_id].content).encode()
        piece: str = self._inner.id_to_token(token_id) or ""
        if self._byte_level:
            return b"".join(bytes([_BYTE_OF[c]]) if c in _BYTE_OF else c.encode() for c in piece)
        if byte := _BYTE_TOKEN.fullmatch(piece):
            return bytes.fromhex(byte[1])
        return piece.replace("▁", " ").encode()

    def _find_bos(self) -> int | None:
        """The token that this model's texts start with, if it uses one."""
        probe = self._inner.encode("a")
        if probe.special_tokens_mask[:1] == [1]:
            return int(probe.ids[0])
        if self.settings.get("add_bos_token"):
            return self.special_ids.get(self.named_tokens.get("bos_token", ""))
        return None

    def _split_as_transformers_does(self) -> None:
        """For two tokenizer classes it ignores the stored pipeline, and people expect its ids."""
        kind, inner = str(self.settings.get("tokenizer_class")), self._inner
        prefix_space = self.settings.get("add_prefix_space")
        if kind.startswith("LlamaTokenizer") and not self._byte_level:
            scheme = "always" if self.settings.get("legacy") else "first"
            scheme = "never" if prefix_space is False else scheme
            inner.normalizer = None
            inner.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
        elif kind.startswith("GPT2Tokenizer"):
            inner.normalizer = None
            inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=bool(prefix_space))


def _named_tokens(settings: dict[str, Any]) -> dict[str, str]:
    """`bos_token` and the like, which are stored as strings or as objects."""
    values = {name: value for name, value in settings.items() if name.endswith("_token")}
    texts = {name: v.get("content") if isinstance(v, dict) else v for name, v in values.items()}
    return {name: text for name, text in texts.items() if isinstance(text, str)}


def _first_characters(texts: Iterable[str]) -> re.Pattern[str]:
    """Matches the first character of any of the texts, wherever the rest of it follows."""
    branches = []
    for first, own in itertools.groupby(sorted(texts), key=lambda text: text[0]):
        rests = "|".join(re.escape(text[1:]) for text in own)
        branches.append(f"{re.escape(first)}(?={rests})")
    return re.compile("|".join(branches))
