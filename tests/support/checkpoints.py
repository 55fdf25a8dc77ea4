"""Tiny random checkpoints in the published layout, made so that every feature shows in the logits.

No size is a multiple of a vector's width, every tensor is random, attention is peaked, and the
chunk, the temperature's floor and rope's original length are different and small.
"""

import json
import math
import shutil

import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.support.recipes import RECIPES

_TEXT = {
    "hidden_size": 72,
    "intermediate_size": 104,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 4096,
    "rms_norm_eps": 1e-5,
    "rope_theta": 10000.0,
    "tie_word_embeddings": False,
    "pad_token_id": None,
    "bos_token_id": 0,
}

MODELS = tuple(RECIPES)
VISION_MODELS = tuple(
    name for name, (recipe, *_) in RECIPES.items() if recipe(_TEXT | {"vocab_size": 1}, len)[1]
)
TEXT_MODELS = tuple(name for name in MODELS if name not in VISION_MODELS)


def model_class(config):
    if hasattr(config, "vision_config"):
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def make_checkpoint(name, folder, **changes):
    """`changes` are merged into the text config before the weights are made."""
    recipe, vocabulary, dtype = RECIPES[name]
    tokenizer = vocabulary.build()
    sizes = {
        "vocab_size": tokenizer.get_vocab_size(),
        "eos_token_id": tokenizer.token_to_id(vocabulary.eos),
    }
    config, preprocessor = recipe(_TEXT | sizes, tokenizer.token_to_id)
    config.get("text_config", config).update(changes)
    folder.mkdir(parents=True, exist_ok=True)
    write_json(folder / "config.json", config)

    loaded = transformers.AutoConfig.from_pretrained(folder)
    model = model_class(loaded).from_config(loaded)
    _randomise(model, dtype)
    model.save_pretrained(folder, max_shard_size="200KB" if name == "llama" else "1GB")
    write_json(folder / "config.json", config)  # transformers has just rewritten it in its layout
    write_json(folder / "generation_config.json", {"eos_token_id": sizes["eos_token_id"]})
    vocabulary.save(folder, tokenizer)
    if preprocessor:
        write_json(folder / "preprocessor_config.json", preprocessor)
    return folder


@torch.no_grad()
def _randomise(model, dtype):
    generator = torch.Generator().manual_seed(0)
    text, key = model.config.get_text_config(), "tie_word_embeddings"
    tied = getattr(text if hasattr(text, key) else model.config, key)
    stored = ("layer_scalar", "put_min", "put_max", "std_bias", "std_scale")
    scalars = [pair for pair in model.named_buffers() if pair[0].endswith(stored)]
    for name, tensor in sorted([*model.named_parameters(), *scalars]):
        noise = torch.randn(tensor.shape, generator=generator)
        if name.endswith(("put_min", "put_max")):  # bounds, which some values pass
            tensor.copy_((1.5 + 0.2 * noise) * (1 if name.endswith("max") else -1))
        elif tensor.numel() == 1:  # a gate
            tensor.copy_(0.5 + 0.15 * noise)
        elif name.endswith(("q_norm.weight", "k_norm.weight")):
            tensor.add_(0.2 * noise)  # it starts at zero where the norm itself adds one
            if text.model_type == "gemma4_text" and "q_norm" in name:
                tensor.mul_(0.4)  # nothing else scales its scores, so as peaked as the others'
        elif name.endswith(("gate_up_proj_bias", "sinks")):
            tensor.copy_(4 * noise)  # which reaches a clamp, or outweighs the keys
        elif tensor.ndim == 1:
            tensor.copy_(1 + 0.2 * noise if "norm" in name and "bias" not in name else 0.3 * noise)
        elif "embed" in name and "patch" not in name:
            tensor.copy_(noise * (0.2 if tied else 0.7))
        else:
            inputs = tensor.shape[1] if "experts" in name else tensor[0].numel()
            gain = 1.5 if any(part in name for part in ("q_proj", "k_proj", "lm_head")) else 1.0
            tensor.copy_(noise * gain / math.sqrt(inputs))
        tensor.data = tensor.data.to(dtype)


def write_json(path, content):
    path.write_text(json.dumps(content), encoding="utf-8")


def edited_copy(source, folder, **files):
    """A copy in which, for example, `config={"a": 1}` is merged into config.json, at any depth."""

    def merged(old, new):
        if not (isinstance(old, dict) and isinstance(new, dict)):
            return new
        return old | {key: merged(old.get(key), value) for key, value in new.items()}

    shutil.copytree(source, folder)
    for name, changes in files.items():
        path = folder / f"{name}.json"
        write_json(path, merged(json.loads(path.read_bytes()) if path.exists() else {}, changes))
    return folder


def edit_tensors(folder, edit):
    """Call `edit` on each shard's dict of tensors, and store what it leaves."""
    for path in folder.glob("*.safetensors"):
        tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
        edit(tensors)
        save_file(tensors, path, {"format": "pt"})
    return folder


def drop_tensors(folder, part):
    """Those whose names hold `part`. A config that leaves a stored weight out would be refused."""

    def drop(tensors):
        for name in [name for name in tensors if part in name]:
            del tensors[name]

    edit_tensors(folder, drop)
    (folder / "model.safetensors.index.json").unlink(missing_ok=True)
    return folder
