"""The tokens that a checkpoint declares outside tokenizer.json, as transformers reads them."""

from typing import Any

from tokenizers import AddedToken, Tokenizer

from samebits.checkpoint.source import Source
from samebits.errors import CheckpointError

_DECLARED = "added_tokens_decoder"
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_NAMES = ("bos", "eos", "unk", "sep", "pad", "cls", "mask")  # in the order that they get ids


def read_settings(source: Source, tokenizer: Tokenizer) -> dict[str, Any]:
    """tokenizer_config.json, with what the two files that it replaced have to add."""
    older = source.read_json("special_tokens_map.json")
    settings = older | source.read_json("tokenizer_config.json")
    if _DECLARED not in settings:  # then the older files have the last word
        changed = named_tokens(older).items() - named_tokens(settings).items()
        settings |= {name: older[name] for name, _ in changed}
        special = {_text(token) for token in _special_tokens(settings)}
        if missing := {
            str(id_): {"content": text, "special": text in special}
            for text, id_ in source.read_json("added_tokens.json").items()
            if tokenizer.token_to_id(text) is None
        }:
            settings[_DECLARED] = missing
    return settings


def named_tokens(settings: dict[str, Any]) -> dict[str, str]:
    """`bos_token` and the like."""
    extra = settings.get("extra_special_tokens")
    values = settings | (extra if isinstance(extra, dict) else {})
    texts = {name: _text(value) for name, value in values.items() if name.endswith("_token")}
    return {name: text for name, text in texts.items() if isinstance(text, str)}


def add_declared_tokens(
    tokenizer: Tokenizer, settings: dict[str, Any], model: str
) -> dict[int, str]:
    """Returns an explanation for each new token, by id, that could not get its declared id."""
    special = {t.content for t in tokenizer.get_added_tokens_decoder().values() if t.special}
    special |= {_text(settings.get(name)) for name in ("bos_token", "eos_token")}
    try:
        entries = {int(id_): entry for id_, entry in (settings.get(_DECLARED) or {}).items()}
        declared = {id_: _token(entries[id_], special) for id_ in sorted(entries)}
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise CheckpointError(f"{_DECLARED} of {model} is broken: {error!r}") from None
    new = {i: t.content for i, t in declared.items() if tokenizer.token_to_id(t.content) is None}
    tokenizer.add_tokens(list(declared.values()))

    added = {token.content: token for token in tokenizer.get_added_tokens_decoder().values()}
    for entry in _special_tokens(settings):
        if (text := _text(entry)) not in added:
            tokenizer.add_tokens([_token(entry, {text})])
        elif text in special and not added[text].special:
            tokenizer.add_special_tokens([added[text]])
    return {
        given: f"the files of {model} disagree: {text!r} is declared as token {id_}, but "
        f"tokenizer.json lacks it and its next free id is {given}"
        for id_, text in new.items()
        if (given := tokenizer.token_to_id(text)) is not None and given != id_
    }


def _special_tokens(settings: dict[str, Any]) -> list[Any]:
    named = named_tokens(settings)
    names = dict.fromkeys([*(f"{name}_token" for name in _NAMES), *named])
    listed = settings.get("extra_special_tokens") or settings.get("additional_special_tokens")
    entries = [settings.get(name) or named.get(name) for name in names]
    entries += listed if isinstance(listed, list) else []
    # Some fine-tunes pad with "!", which as a special token would vanish from every answer.
    return [entry for entry in entries if isinstance(text := _text(entry), str) and len(text) > 1]


def _text(entry: Any) -> Any:
    """A token is stored as a string, or as an object with flags."""
    return entry.get("content") if isinstance(entry, dict) else entry


def _token(entry: Any, special: set[str]) -> AddedToken:
    fields = {"content": entry} if isinstance(entry, str) else entry
    flags = {name: fields[name] for name in _FLAGS if name in fields}
    if fields["content"] in special:
        flags["special"] = True
    return AddedToken(fields["content"], **flags)
