"""Tiny models that embed, score or classify, saved by the libraries that are their reference."""

import functools
import json
import random
from typing import NamedTuple

import numpy as np

from samebits import PoolingParams

TEXTS = ["Hi", "The Red bread, café 東京 <pad> and </s> too.", "water " * 21, "one two " * 37]
_SPECIAL = ["<s>", "<pad>", "</s>", "<unk>"]
_SIZES = {"vocab_size": 260, "hidden_size": 48, "num_attention_heads": 3, "num_hidden_layers": 3}
_USUAL = _SIZES | {"intermediate_size": 80, "max_position_embeddings": 402, "pad_token_id": 1}
_NO_IDS = dict.fromkeys(["bos_token_id", "eos_token_id"])
_CONFIGS = {
    "bert": _USUAL,
    "distilbert": _SIZES | {"hidden_dim": 80, "max_position_embeddings": 400},
    "roberta": _USUAL | {"type_vocab_size": 1},
    "xlm-roberta": _USUAL | {"hidden_act": "gelu_new", "layer_norm_eps": 0.01},
    "mpnet": _USUAL,
    "modernbert": _USUAL | _NO_IDS | {"local_attention": 10, "cls_token_id": 0, "sep_token_id": 2},
    "qwen3": _USUAL | _NO_IDS | {"num_key_value_heads": 1, "head_dim": 16},
    "gemma3_text": _USUAL
    | {"num_key_value_heads": 1, "head_dim": 16, "query_pre_attn_scalar": 24, "sliding_window": 12}
    | {"use_bidirectional_attention": True, "sliding_window_pattern": 2},
}
_JUDGE = (
    "<s>Judge.{% for m in messages %}\n{{ m.role }}: {{ m.content }}{% endfor %}</s>"
    "{% if add_generation_prompt %}<s>Yes or no?{% endif %}"
)
_EVERY_MODE = ("cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken")
PROMPTS = {"query": "Find: ", "document": "Text: "}


class Reader(NamedTuple):
    model_type: str
    task: str
    pooling: tuple = ("mean",)
    config: dict = {}  # noqa: RUF012
    saved: dict = {}  # noqa: RUF012


_ENCODERS = ("bert", "distilbert", "roberta", "xlm-roberta", "mpnet", "modernbert")
_BIASED = dict.fromkeys(["attention_bias", "mlp_bias", "norm_bias", "classifier_bias"], True)
READERS = {
    **{f"{name}-embed": Reader(name, "embed") for name in _ENCODERS},
    **{f"{name}-classify": Reader(name, "classify") for name in (*_ENCODERS, "qwen3")},
    "bert-score": Reader("bert", "score"),
    "xlm-roberta-score": Reader("xlm-roberta", "score"),
    "modernbert-score": Reader(
        "modernbert", "score", config=_BIASED | {"classifier_pooling": "mean"}
    ),
    "qwen3-score": Reader("qwen3", "score"),
    "bert-pooled": Reader(
        "bert", "embed", _EVERY_MODE, saved={"prompts": PROMPTS, "default_prompt_name": "query"}
    ),
    "qwen3-embed": Reader("qwen3", "embed", ("lasttoken",), saved={"prompts": PROMPTS}),
    "qwen3-pooled": Reader("qwen3", "embed", ("weightedmean",)),
    "gemma-embed": Reader("gemma3_text", "embed", saved={"prompts": PROMPTS}),
}


def _tokenizer(model_type, template):
    import transformers
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

    pieces = [*_SPECIAL, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    inner = Tokenizer(models.BPE({piece: id_ for id_, piece in enumerate(pieces)}, []))
    inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = decoders.ByteLevel()
    single, pair = {
        "bert": ("<s> $A </s>", "<s> $A </s> $B:1 </s>:1"),
        "qwen3": ("$A </s>", "$A $B </s>"),
    }.get(model_type, ("<s> $A </s>", "<s> $A </s> </s> $B </s>"))
    inner.post_processor = processors.TemplateProcessing(single, pair, [("<s>", 0), ("</s>", 2)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner,
        **dict(zip(["bos_token", "pad_token", "eos_token", "unk_token"], _SPECIAL, strict=True)),
        model_max_length=384,
        model_input_names=[
            "input_ids",
            "attention_mask",
            *["token_type_ids"] * (model_type == "bert"),
        ],
        chat_template=template,
    )


def make_reader(name, folder):
    import torch
    import transformers
    from sentence_transformers import CrossEncoder, SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    recipe = READERS[name]
    judges = name == "qwen3-score"
    labels = {"num_labels": 3 if recipe.task == "classify" else 1}
    config = transformers.AutoConfig.for_model(
        recipe.model_type, **_CONFIGS[recipe.model_type] | labels | recipe.config
    )
    head = (
        "" if recipe.task == "embed" else "ForCausalLM" if judges else "ForSequenceClassification"
    )
    torch.manual_seed(0)
    model = getattr(transformers, f"AutoModel{head}").from_config(config)
    for key, tensor in model.state_dict().items():  # so that every weight moves the result
        spread = 0.7 if "embeddings" in key or "relative" in key else 0.2
        is_factor = "norm" in key.lower() and key.endswith("weight") and "gemma" not in name
        tensor.normal_(float(is_factor), spread)
    model.save_pretrained(folder)
    _tokenizer(recipe.model_type, _JUDGE if judges else None).save_pretrained(folder)
    if judges:
        from sentence_transformers.cross_encoder.modules import LogitScore

        asked = {"chat_template": {"add_generation_prompt": True}}
        body = modules.Transformer(
            str(folder), transformer_task="text-generation", processing_kwargs=asked
        )
        saved = CrossEncoder(
            modules=[body, LogitScore(70, 80)],
            prompts={"web": "Search."},
            default_prompt_name="web",
        )
    elif recipe.task == "embed":
        is_pooled, width = name == "bert-pooled", 48 * len(recipe.pooling)
        stages = [
            modules.Transformer(str(folder)),
            modules.Pooling(48, recipe.pooling, include_prompt=not is_pooled),
        ]
        if is_pooled:
            stages += [modules.Dense(width, n, use_residual=True) for n in (width, 20)]
        elif name == "gemma-embed":
            stages += [modules.Dense(*n, False, torch.nn.Identity()) for n in ((48, 70), (70, 48))]
        stages += [modules.Normalize()] * (recipe.model_type != "roberta")
        saved = SentenceTransformer(modules=stages, **recipe.saved)
    else:
        return folder
    (folder / "model.safetensors").rename(folder / "mapped")  # it is still being read
    saved.save(str(folder), create_model_card=False)
    (folder / "mapped").unlink()
    return folder


@functools.cache
def _library(folder, task):
    from sentence_transformers import CrossEncoder, SentenceTransformer

    return (SentenceTransformer if task == "embed" else CrossEncoder)(str(folder), device="cpu")


def expected(folder, task, texts=TEXTS, query=TEXTS[0], **options):
    """What sentence-transformers gives, which cuts whatever is too long. Classifiers get pairs."""
    if task == "embed":
        return _library(folder, task).encode(texts, batch_size=1, **options)
    pairs = [(query, text) for text in texts]
    return _library(folder, task).predict(
        pairs, batch_size=1, apply_softmax=task == "classify", **options
    )


def ask(llm, task, texts=TEXTS, query=TEXTS[0], **options):
    if task == "score":
        return llm.score(query, texts, **options)
    rows = texts if task == "embed" else [{"text": query, "text_pair": text} for text in texts]
    return getattr(llm, task)(rows, **options)


def values(results):
    return np.array([next(iter(vars(result.outputs).values())) for result in results])


def edit(folder, filename, change):
    """`change` is a function of the file's JSON, or keys to set."""
    path = folder / filename
    content = json.loads(path.read_bytes()) if path.exists() else {}
    path.write_text(json.dumps(change(content) if callable(change) else content | change))


def random_passages(variant, rng, count, longest):
    """For `check_invariance`. They often share a prefix, and some are cut."""
    task, rows = variant.task, []
    for _ in range(count):
        text = "".join(random.Random(rng.random()).choices("ab cé", k=rng.randint(1, 6 * longest)))
        pair = [text[:9]] * (task == "score" or (task == "classify" and rng.random() < 0.5))
        rows.append([*pair, "shared " * rng.choice([0, 11]) + text])
    params = [PoolingParams(truncate_prompt_tokens=rng.choice([-1, -1, 64])) for _ in rows]
    return variant.pooler(task).plan(task, rows, params).requests
