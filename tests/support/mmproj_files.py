"""A tiny vision checkpoint as a GGUF model and an mmproj, as llama.cpp's converter lays them out.

`python -m benchmarks.mmproj` makes the same files with the converter itself.
"""

import json
import math
import re

import gguf
import numpy as np
import transformers
from safetensors.torch import load_file

from samebits import LLM, SamplingParams
from tests.support import conformance
from tests.support.checkpoints import (
    edit_tensors,
    edited_copy,
    make_checkpoint,
    model_class,
    write_json,
)
from tests.support.gguf_files import GgufModel, convert

_TOWER = re.compile(r"vision_|visual\.|projector|connector|embed_vision|audio")
_QWEN_PIXELS = {"min_pixels": 256, "max_pixels": 2048}
_SCOUT = {"attention_chunk_size": 8192, "floor_scale": 8192, "attn_scale": 0.1}
_CROPS = {"pan_and_scan_min_crop_size": 14, "pan_and_scan_max_num_crops": 2}

# The projector's type, what a GGUF file cannot say otherwise, and image settings that it omits.
FAMILIES = {
    "idefics3": ("idefics3", {}, {}),
    "gemma3": (
        "gemma3",
        {"query_pre_attn_scalar": 20, "num_hidden_layers": 6, "sliding_window_pattern": 6},
        _CROPS | {"do_pan_and_scan": True, "pan_and_scan_min_ratio_to_activate": 1.1},
    ),
    "gemma4": ("gemma4v", {}, {"max_soft_tokens": 70}),
    "gemma4_unified": ("gemma4uv", {}, {"max_soft_tokens": 70}),
    "mistral3": ("pixtral", {}, {"size": {"longest_edge": 44}}),
    "qwen2_5_vl": ("qwen2.5vl_merger", {}, _QWEN_PIXELS),
    "qwen3_vl": ("qwen3vl_merger", {}, _QWEN_PIXELS),
    "qwen3_vl_moe": ("qwen3vl_merger", {"mlp_only_layers": []}, _QWEN_PIXELS),
    "qwen3_5": ("qwen3vl_merger", {}, _QWEN_PIXELS),
    "qwen3_5_moe": ("qwen3vl_merger", {}, _QWEN_PIXELS),
    "llama4": ("llama4", _SCOUT | {"interleave_moe_layer_step": 1}, {"max_patches": 6}),
}
# What no file records of a tower, as the published ones have it.
_AS_PUBLISHED = {"mistral3": {"rope_theta": 10_000.0}, "qwen2_5_vl": {"window_size": 112}}
# The converter knows the names fc2, linear_2 and mlp.2 only in a tower that has a layer 2.
_DEEPENED = ("llama4", "mistral3")
_AUDIO = {
    "gemma4": {
        "hidden_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "subsampling_conv_channels": [8, 4],
        "output_proj_dims": 8,
    },
    "gemma4_unified": {"audio_embed_dim": 8},
}
_QWEN_NAMES = {
    "merger.norm": "v.post_ln",
    "merger.linear_fc1": "mm.0",
    "merger.linear_fc2": "mm.2",
}


def make_original(name, folder):
    """With its tensors named and laid out as in the published checkpoints."""

    def as_published(tensors):
        for key in list(tensors):
            if name == "gemma3" and key.startswith("vision_tower."):
                tensors[key.replace(".", ".vision_model.", 1)] = tensors.pop(key)
            elif name == "qwen3_vl_moe" and ".experts." in key:
                tensors[key] = tensors[key].transpose(1, 2).contiguous()
            elif name in _DEEPENED and key.startswith("vision_") and ".layers.0." in key:
                tensors[key.replace(".0.", ".2.")] = tensors[key].flip(0)

    edit_tensors(make_checkpoint(name, folder, **FAMILIES[name][1]), as_published)
    config = json.loads((folder / "config.json").read_bytes())
    config["vision_config"] |= _AS_PUBLISHED.get(name, {})
    if name in _DEEPENED:
        config["vision_config"]["num_hidden_layers"] = 3
    write_json(folder / "config.json", config)
    return (
        _with_audio(folder, config | {"audio_config": _AUDIO[name]}) if name in _AUDIO else folder
    )


def _with_audio(folder, config):
    write_json(folder / "config.json", config)
    loaded = transformers.AutoConfig.from_pretrained(folder)
    made = model_class(loaded).from_config(loaded).state_dict()
    return edit_tensors(folder, lambda own: own.update({k: made[k] for k in made if "audio" in k}))


def convert_both(original, title="Tiny Eye"):
    """The model and its mmproj, in float32."""
    config = json.loads((original / "config.json").read_bytes())
    text, kind = config.get("text_config", config), config["model_type"]
    if kind.startswith("qwen3_vl"):
        text = text | {"model_type": kind}
    elif kind == "gemma4_unified":
        text = text | {"model_type": "gemma4_text"}

    def text_alone(tensors):
        for key in list(tensors):
            tensor = tensors.pop(key)
            if not _TOWER.search(key):
                tensors[re.sub(r"(language|text)_model\.", "", key)] = tensor

    folder = edited_copy(original, original.with_name(f"{original.name}-text"), config=text)
    model, projector = convert(edit_tensors(folder, text_alone)), _projector(original, config)
    if taps := config["vision_config"].get("deepstack_visual_indexes"):
        model.keys[f"{model.keys['general.architecture']}.n_deepstack_layers"] = len(taps)
    model.keys["general.name"] = projector.keys["general.name"] = title
    return model, projector


def _projector(original, config):
    tower, kind = config["vision_config"], FAMILIES[config["model_type"]][0]
    pixels = json.loads((original / "preprocessor_config.json").read_bytes())
    if kind == "gemma4uv":
        none = dict.fromkeys(["num_hidden_layers", "intermediate_size", "num_attention_heads"], 0)
        tower = tower | none | {"hidden_size": tower["mm_embed_dim"]}
    layers, patch = tower.get("depth") or tower["num_hidden_layers"], tower["patch_size"]
    size = tower.get("image_size") or patch * math.isqrt(tower.get("num_position_embeddings", 1))
    heads = tower.get("num_heads") or tower["num_attention_heads"]
    taps = tower.get("deepstack_visual_indexes", [])
    own = {
        "projection_dim": config.get("text_config", config)["hidden_size"],
        "image_size": size,
        "patch_size": patch,
        "embedding_length": tower["hidden_size"],
        "feed_forward_length": tower["intermediate_size"],
        "block_count": layers,
        "attention.head_count": heads,
        "attention.layer_norm_epsilon": 1e-6 if kind.startswith(("idefics", "gemma")) else 1e-5,
        "image_mean": pixels["image_mean"],
        "image_std": pixels["image_std"],
    }
    if kind == "qwen3vl_merger":
        own["spatial_merge_size"] = tower["spatial_merge_size"]
        own["is_deepstack_layers"] = [layer in taps for layer in range(layers)]
    elif kind == "qwen2.5vl_merger":
        own["n_wa_pattern"] = tower["fullatt_block_indexes"][0] + 1
    elif kind == "pixtral":
        own["spatial_merge_size"] = config["spatial_merge_size"]
    elif not kind.startswith("gemma4"):
        own["projector.scale_factor"] = 2
    if kind == "idefics3":
        own["preproc_image_size"] = pixels["size"]["longest_edge"]
    keys = {"general.architecture": "clip", "general.type": "mmproj", "clip.projector_type": kind}
    activation = "silu" if tower.get("hidden_act") == "silu" else "gelu"
    keys |= {"clip.has_vision_encoder": True, f"clip.use_{activation}": True}
    keys |= {f"clip.vision.{key}": value for key, value in own.items()}

    names, tensors = gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, layers), {}
    if "audio_config" in config:
        keys["clip.vision.projector_type"] = keys.pop("clip.projector_type")
        keys |= {"clip.has_audio_encoder": True, "clip.audio.block_count": 1}
        for name in ("a.blk.0.ln2.weight", "mm.a.input_projection.weight"):
            tensors[name] = np.ones(8, np.float32), "F32"
    for name, tensor in load_file(original / "model.safetensors").items():
        if _TOWER.search(name) and "audio" not in name:
            if kind == "pixtral" and re.search("[qk]_proj", name):
                tensor = tensor.unflatten(0, (heads, 2, -1)).transpose(1, 2).flatten(0, 2)
            for theirs, values in _converted(name, tensor.float().numpy(), kind, names, taps):
                tensors[theirs] = np.ascontiguousarray(values), "F32"
    return GgufModel(keys, tensors)


def _converted(name, values, kind, names, taps):
    name = name.replace("model.visual.", "visual.").replace("_weight", ".weight")
    module, _, suffix = name.removeprefix("visual.").rpartition(".")
    if kind.startswith("gemma4"):
        yield _of_gemma4(name, values, names)
    elif name == "visual.patch_embed.proj.weight":
        yield "v.patch_embd.weight", values[:, :, 0]
        yield "v.patch_embd.weight.1", values[:, :, 1]
    elif tap := re.fullmatch(r"deepstack_merger_list\.(\d+)\.(?:linear_)?(\w+)", module):
        yield f"v.deepstack.{taps[int(tap[1])]}.{tap[2]}.{suffix}", values
    elif module in _QWEN_NAMES:
        yield f"{_QWEN_NAMES[module]}.{suffix}", values
    elif kind == "qwen2.5vl_merger" and ".qkv." in name:
        for part, third in zip("qkv", np.split(values, 3), strict=True):
            yield from _converted(name.replace("qkv", part), third, kind, names, taps)
    elif kind == "llama4" and module == "multi_modal_projector.linear_1":
        yield "mm.model.fc.weight", values
    else:
        name += ".weight" * name.endswith("positional_embedding_vlm")
        theirs = names.get_name(name, try_suffixes=(".weight", ".bias"))
        yield theirs, values + 1 if "soft_emb_norm" in name else values


def _of_gemma4(name, values, names):
    if "input_proj" in name or "patch_dense.weight" in name or "patch_ln1" in name:
        side = math.isqrt(values.shape[-1] // 3)
        by_colour = np.moveaxis(values.reshape(*values.shape[:-1], side, side, 3), -1, -3)
        values = by_colour if "input_proj" in name else by_colour.reshape(values.shape)
    if "_embedding" in name:
        return "v.position_embd.weight", values if "table" in name else values.swapaxes(0, 1)
    if found := re.search(r"vision_embedder\.(\w+)\.(\w+)", name):
        norms = {"patch_ln1": 1, "patch_ln2": 2, "pos_norm": 3}
        module = f"patch_norm.{norms[found[1]]}" if found[1] in norms else "patch_embd"
        return f"v.{module}.{found[2]}", values
    name = name.replace("model.vision_tower.encoder.", "vision_model.model.")
    suffixes = (".weight", ".input_min", ".input_max", ".output_min", ".output_max")
    return names.get_name(name.replace(".linear.", "."), try_suffixes=suffixes), values


def scored(model, chats=None, max_tokens=8, **settings):
    """Greedy answers in float32, by default to chats with and without images."""
    params = SamplingParams(
        temperature=0, max_tokens=max_tokens, ignore_eos=True, logprobs=5, prompt_logprobs=5
    )
    with LLM(model, device="cpu", dtype="float32", **settings) as llm:
        return llm.chat(chats or conformance.conversations(True), params)


def largest_gap(results, expected):
    """In log-probability, over the prompts and for as long as the answers are the same."""
    gaps = []
    for ours, theirs in zip(results, expected, strict=True):
        assert ours.prompt_token_ids == theirs.prompt_token_ids
        (own,), (other,) = ours.outputs, theirs.outputs
        rows = list(zip(ours.prompt_logprobs, theirs.prompt_logprobs, strict=True))
        for place, pair in enumerate(zip(own.logprobs, other.logprobs, strict=True)):
            if own.token_ids[:place] == other.token_ids[:place]:
                rows.append(pair)
        gaps += [
            a[id_].logprob - b[id_].logprob for a, b in rows if a for id_ in a.keys() & b.keys()
        ]
    return np.abs(gaps).max()
