"""A GGUF file's keys as config.json and generation_config.json."""

from typing import Any

from samebits.checkpoint.config import Config
from samebits.checkpoint.gguf.architectures import LAYOUTS, Layout
from samebits.checkpoint.gguf.container import Header
from samebits.checkpoint.gguf.keys import OwnKeys
from samebits.checkpoint.gguf.vocabulary import end_ids

_SAMPLING = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}


def read_layout(header: Header) -> Layout:
    keys = header.keys
    if keys.text("general.type", "model") != "model":
        raise keys.fault("general.type", "only a whole language model can be loaded")
    if (architecture := keys.text("general.architecture")) not in LAYOUTS:
        supported = ", ".join(LAYOUTS)
        raise keys.fault("general.architecture", f"only these are supported in GGUF: {supported}")
    return LAYOUTS[architecture](header, OwnKeys(keys, architecture))


def generation_config(keys: Config) -> dict[str, Any]:
    given = {ours: keys.values.get(f"general.sampling.{key}") for ours, key in _SAMPLING.items()}
    return {
        **given,
        "do_sample": given["temperature"] is not None,
        "eos_token_id": end_ids(keys),
        "suppress_tokens": keys.values.get("tokenizer.ggml.suppress_tokens"),
    }
