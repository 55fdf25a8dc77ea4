"""A GGUF file's vocabulary as tokenizer.json and tokenizer_config.json, with llama.cpp's ids."""

from collections.abc import Sequence
from typing import Any

from gguf import TokenType

from samebits.checkpoint.config import Config
from samebits.checkpoint.gguf.conventions import Splitting
from samebits.checkpoint.splitting import BYTE_LEVEL, pre_tokenizer
from samebits.errors import CheckpointError
from samebits.util.validation import Json

_KEY = "tokenizer.ggml."
_TEMPLATE = "tokenizer.chat_template"
_ADVICE = "Pass tokenizer= (--tokenizer) with the hub name or folder of the original model"
# A file names at most three end tokens, and not always the right ones, so these always count.
_END_TOKENS = frozenset(
    [f"<|{name}|>" for name in ("eot_id", "eom_id", "eot", "im_end", "end", "endoftext")]
    + ["<|end_of_text|>", "<end_of_turn>", "<end_of_utterance>", "<EOT>", "</s>"]
)
# Where all of one of these sets are tokens, they take those ones' place.
_OTHER_END_TOKENS = (
    {"<|return|>", "<|call|>", "<|endoftext|>"},  # harmony, where <|end|> only closes a channel
    {"<turn|>", "<|tool_response>", "<eos>"},
)


def tokenizer_definition(keys: Config, known: Sequence[Splitting]) -> Json:
    tokens, kinds = _tokens(keys)
    whole = (TokenType.CONTROL, TokenType.UNKNOWN, TokenType.USER_DEFINED)
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    added = [
        {"id": id_, "content": tokens[id_], "special": kind != TokenType.USER_DEFINED, **flags}
        for id_, kind in enumerate(kinds)
        if kind in whole
    ]
    ids = {token: id_ for id_, token in enumerate(tokens)}
    if len(ids) < len(tokens):
        raise CheckpointError(f"{keys.where} lists a token twice. {_ADVICE}")
    # Merges never make a control token, so that one spelled out in a message stays text.
    plain = ids.keys() - {token["content"] for token in added if token["special"]}
    match known_kind(keys, known):
        case "gpt2":
            steps, model = _byte_level(keys, plain, _known_splitting(keys, known))
        case "llama":
            steps, model = _sentencepiece(keys, tokens, kinds, plain)
        case _:
            steps, model = _spaces(False), {"merges": _merges(keys, plain), "byte_fallback": True}
    return {"added_tokens": added, **steps, "model": {"type": "BPE", "vocab": ids, **model}}


def known_kind(keys: Config, known: Sequence[Splitting]) -> str:
    """It refuses a tokenizer that cannot be built, far sooner than building would."""
    name = keys.text(_KEY + "model", "none")
    merges_characters = any(name == each.names and not each.patterns for each in known)
    if name not in ("gpt2", "llama") and not merges_characters:
        raise keys.fault(_KEY + "model", f"that kind of tokenizer is not known. {_ADVICE}")
    if name == "gpt2":
        _known_splitting(keys, known)
    return name


def tokenizer_settings(keys: Config, known: Sequence[Splitting]) -> Json:
    tokens = _list(keys, "tokens", str, [])
    kind, splitting = keys.text(_KEY + "model", "none"), _splitting(keys, known)
    usually_has_bos = kind == "llama" or bool(splitting and splitting.keeps_words)
    needs_bos = any(each.needs_bos and each.names == kind for each in known)
    templates = {
        key.removeprefix(_TEMPLATE)[1:] or "default": keys.text(key)
        for key in keys.values
        if key == _TEMPLATE or key.startswith(f"{_TEMPLATE}.")
    }
    return {
        **{f"{name}_token": tokens[id_] for name, id_ in _named_ids(keys, "bos", "eos").items()},
        "add_bos_token": needs_bos or keys.flag(_KEY + "add_bos_token", usually_has_bos),
        "chat_template": templates,
    }


def end_ids(keys: Config) -> list[int]:
    tokens = _list(keys, "tokens", str, [])
    present = set(tokens)
    # Where <eos> ends a text, </s> is a tag of HTML.
    usual = _END_TOKENS - {"</s>"} if {"<eos>", "<end_of_turn>"} <= present else _END_TOKENS
    ends = next((each for each in _OTHER_END_TOKENS if each <= present), usual)
    spelled = (id_ for id_, token in enumerate(tokens) if token in ends)
    return sorted({*spelled, *_named_ids(keys, "eos", "eot", "eom").values()})


def _named_ids(keys: Config, *names: str) -> dict[str, int]:
    usual = {"bos": 1, "eos": 2} if keys.text(_KEY + "model", "none") == "llama" else {}
    ids = {name: keys.integer(f"{_KEY}{name}_token_id", usual.get(name, -1)) for name in names}
    count = len(keys.items(_KEY + "tokens", []))
    return {name: id_ for name, id_ in ids.items() if 0 <= id_ < count}


def _tokens(keys: Config) -> tuple[list[str], list[int]]:
    """Without those at the end that only pad the embeddings, and must never be generated."""
    if not (tokens := _list(keys, "tokens", str, [])):
        raise CheckpointError(f"{keys.where} has no vocabulary. {_ADVICE}")
    kinds = _list(keys, "token_type", int, [TokenType.NORMAL] * len(tokens), len(tokens)).copy()
    for id_ in end_ids(keys):
        kinds[id_] = TokenType.CONTROL
    while kinds and kinds[-1] == TokenType.UNUSED:
        kinds.pop()
    return [token or f"[EMPTY_{id_}]" for id_, token in enumerate(tokens[: len(kinds)])], kinds


def _list(
    keys: Config, name: str, kind: Any, default: list[Any] | None = None, length: int | None = None
) -> list[Any]:
    items = keys.items(_KEY + name, default)
    if items and not isinstance(items[0], kind):  # an array's items have one type
        raise keys.fault(_KEY + name, "its items have the wrong type")
    if length not in (None, len(items)):
        raise keys.fault(_KEY + name, f"must have one item for each of the {length:,} tokens")
    return items


def _splitting(keys: Config, known: Sequence[Splitting]) -> Splitting | None:
    """Old files name none, and Ollama writes `default` for any that it does not recognise."""
    name, architecture = keys.text(_KEY + "pre", ""), keys.text("general.architecture", "")
    found = [each for each in known if each.patterns and name in each.names.split()]
    if name in ("", "default"):
        tokens = _list(keys, "tokens", str, [])
        usual = [s for s in known if s.architecture and architecture.startswith(s.architecture)]
        found = [*usual, *(each for each in known if each.token in tokens), *found]
    return found[0] if found else None


def _known_splitting(keys: Config, known: Sequence[Splitting]) -> Splitting:
    if splitting := _splitting(keys, known):
        return splitting
    if not keys.text(_KEY + "pre", ""):
        raise CheckpointError(f"{keys.where} does not say how to split text. {_ADVICE}")
    raise keys.fault(_KEY + "pre", f"that way of splitting text is not known. {_ADVICE}")


def _byte_level(keys: Config, plain: set[str], splitting: Splitting) -> tuple[Json, Json]:
    steps = {"pre_tokenizer": pre_tokenizer(*splitting.patterns), "decoder": BYTE_LEVEL}
    return steps, {"merges": _merges(keys, plain), "ignore_merges": splitting.keeps_words}


def _merges(keys: Config, plain: set[str]) -> list[tuple[str, str]]:
    pairs = (merge.partition(" ")[::2] for merge in _list(keys, "merges", str))
    return [(a, b) for a, b in pairs if a in plain and b in plain and a + b in plain]


def _sentencepiece(
    keys: Config, tokens: list[str], kinds: list[int], plain: set[str]
) -> tuple[Json, Json]:
    """It joins the neighbours that make the token of best score, and on a tie the leftmost. Ties
    are runs such as spaces, where the leftmost pair is the one whose left part has grown."""
    count = len(keys.items(_KEY + "tokens"))
    scores = _list(keys, "scores", int | float, [0.0] * count, count)
    ranked = sorted(
        (-score, -cut, token[:cut], token[cut:])
        for token, score, kind in zip(tokens, scores, kinds, strict=False)
        if kind != TokenType.BYTE and token in plain
        for cut in range(1, min(len(token), 256))
        if token[:cut] in plain and token[cut:] in plain
    )
    steps = _spaces(keys.flag(_KEY + "add_space_prefix", True))
    return steps, {"merges": [merge[2:] for merge in ranked], "byte_fallback": True}


def _spaces(has_prefix: bool) -> Json:
    """The steps that spell a space as ▁, and perhaps add one at the start and after each control
    token."""
    prefix = [{"type": "Prepend", "prepend": "▁"}] * has_prefix
    encoders = [*prefix, {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}]
    decoders = [{"type": "Replace", "pattern": {"String": "▁"}, "content": " "}]
    return {
        "normalizer": {"type": "Sequence", "normalizers": encoders},
        "decoder": {"type": "Sequence", "decoders": [*decoders, {"type": "ByteFallback"}]},
    }
