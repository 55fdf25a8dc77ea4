"""Meta's real tokenizers as tokenizer.json, from the installed `llama-models` package.

They fall under the Llama licences, so they are converted where they are needed and never committed.
"""

import inspect
import json
from pathlib import Path

from llama_models.llama3.tokenizer import Tokenizer as Llama3Tokenizer
from llama_models.llama4.tokenizer import Tokenizer as Llama4Tokenizer
from tokenizers import processors
from transformers.convert_slow_tokenizer import TikTokenConverter

_SAMPLE = "Tides  rise 1234 times,\n\nna\u00efvely: \u6f6e\u6c50 \U0001f30a don't they?"


def write_tokenizer(model_type: str, folder: Path) -> None:
    kind = Llama4Tokenizer if model_type == "llama4" else Llama3Tokenizer
    meta = kind.get_instance()
    special = sorted(meta.special_tokens, key=meta.special_tokens.__getitem__)
    if model_type == "mllama":  # the checkpoints put the image token just past the vocabulary
        special[special.index("<|image|>")] = "<|reserved_for_image|>"
        special.append("<|image|>")
    ranks = Path(inspect.getfile(kind)).with_name("tokenizer.model")
    tokenizer = TikTokenConverter(str(ranks), pattern=meta.model._pat_str).converted()
    tokenizer.add_special_tokens(special)
    assert tokenizer.encode(_SAMPLE).ids == meta.encode(_SAMPLE, bos=False, eos=False)
    bos = "<|begin_of_text|>"
    assert tokenizer.token_to_id(bos) == meta.bos_id
    tokenizer.post_processor = processors.TemplateProcessing(
        f"{bos} $A", special_tokens=[(bos, meta.bos_id)]
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"bos_token": bos}), encoding="utf-8")
