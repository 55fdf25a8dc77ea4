"""GGUF files made from tiny checkpoints, as llama.cpp's converter and quantiser lay them out."""

import json
import re
from dataclasses import dataclass

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType, GGUFValueType, TokenType
from safetensors.torch import load_file

from samebits.device.quantised.formats import GGUF
from tests.support.checkpoints import edit_tensors, edited_copy
from tests.support.quantised import random_weight

_ARCHITECTURES = {
    "llama": "LLAMA",
    "mistral": "LLAMA",
    "ministral3": "MISTRAL3",
    "smollm3": "SMOLLM3",
    "qwen2": "QWEN2",
    "qwen2_5_vl": "QWEN2VL",
    "qwen3": "QWEN3",
    "qwen3_moe": "QWEN3MOE",
    "qwen3_vl": "QWEN3VL",
    "qwen3_vl_moe": "QWEN3VLMOE",
    "llama4_text": "LLAMA4",
    "gemma3_text": "GEMMA3",
    "gemma4_text": "GEMMA4",
    "gpt_oss": "GPT_OSS",
    "qwen3_5_text": "QWEN35",
    "qwen3_5_moe_text": "QWEN35MOE",
}
_KEYS = {
    "num_hidden_layers": "block_count",
    "max_position_embeddings": "context_length",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "rope_theta": "rope.freq_base",
    "num_local_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "interleave_moe_layer_step": "interleave_moe_layer_step",
    "num_experts": "expert_count",
    "moe_intermediate_size": "expert_feed_forward_length",
    "shared_expert_intermediate_size": "expert_shared_feed_forward_length",
    "top_k_experts": "expert_used_count",
    "num_kv_shared_layers": "attention.shared_kv_layers",
    "hidden_size_per_layer_input": "embedding_length_per_layer_input",
    "final_logit_softcapping": "final_logit_softcapping",
    "rope_local_base_freq": "rope.freq_base_swa",
    "sliding_window_pattern": "attention.sliding_window_pattern",
    "full_attention_interval": "full_attention_interval",
    "linear_conv_kernel_dim": "ssm.conv_kernel",
    "linear_key_head_dim": "ssm.state_size",
    "linear_num_key_heads": "ssm.group_count",
    "linear_num_value_heads": "ssm.time_step_rank",
}
_UNMAPPED = {  # the converter names these itself
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
    "layer_scalar": "layer_output_scale.weight",
    "self_attn.sinks": "attn_sinks.weight",
    "experts.gate_up_proj": "ffn_gate_up_exps.weight",
    "experts.down_proj": "ffn_down_exps.weight",
}
_ROPE_KEYS = {
    "rope_theta": "rope.freq_base",
    "factor": "rope.scaling.factor",
    "rope_type": "rope.scaling.type",
    "original_max_position_embeddings": "rope.scaling.original_context_length",
    "beta_fast": "rope.scaling.yarn_beta_fast",
    "mscale_all_dim": "rope.scaling.yarn_log_multiplier",
    "llama_4_scaling_beta": "attention.temperature_scale",
    "mrope_section": "rope.dimension_sections",
}


@dataclass
class GgufModel:
    """What a file will hold. A test may edit it before writing."""

    keys: dict
    tensors: dict  # by name: its stored array and its type

    def write(self, path, tensors_in_a_part=0, **options):
        """Returns the first file."""
        path.parent.mkdir(parents=True, exist_ok=True)
        keys = {key: value for key, value in self.keys.items() if value is not None}
        architecture = keys.pop("general.architecture")
        writer = gguf.GGUFWriter(path, architecture, split_max_tensors=tensors_in_a_part, **options)
        for key, value in keys.items():
            writer.add_key_value(key, value, GGUFValueType.get_type(value))
        for name, (stored, kind) in self.tensors.items():
            writer.add_tensor(name, stored, raw_dtype=GGMLQuantizationType[kind])
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return writer.format_shard_names(path)[0]


def convert(folder, type_of=lambda name: "F32", twin=None):
    """`type_of` gives each matrix's type. `twin` is where to save, as safetensors, the values that
    the gguf package reads from them."""
    config = json.loads((folder / "config.json").read_bytes())
    architecture = gguf.MODEL_ARCH[_ARCHITECTURES[config["model_type"]]]
    names = gguf.get_tensor_name_map(architecture, config["num_hidden_layers"])
    head_dim = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    prefix, tensors = gguf.MODEL_ARCH_NAMES[architecture], {}
    adds_one = prefix in ("gemma3", "qwen35", "qwen35moe")

    def store(name, values):
        """Returns the values that the file then stands for."""
        rows, columns = np.arange(len(values)), np.arange(values.shape[-1])
        if prefix in ("llama", "mistral3", "smollm3") and ("q_proj" in name or "k_proj" in name):
            rows = rows // head_dim * head_dim + rows % head_dim // 2 + rows % 2 * (head_dim // 2)
        elif "out_proj" in name:
            columns = _value_heads_tiled(config, name, values.shape[1])
        elif "linear_attn" in name and ".norm." not in name:
            rows = _value_heads_tiled(config, name, len(values))
        theirs = name.replace("dt_bias", "dt_proj.bias")
        theirs = names.get_name(theirs, try_suffixes=(".weight", ".bias"))
        if (found := re.fullmatch(r"model\.layers\.(\d+)\.(.*)", name)) and found[2] in _UNMAPPED:
            theirs = f"blk.{found[1]}.{_UNMAPPED[found[2]]}"
        if values.ndim == 1 or name.endswith("bias") or "gate_inp" in theirs or "conv1d" in name:
            if name.endswith("norm.weight") and "linear_attn" not in name and adds_one:
                tensors[theirs] = values + 1, "F32"
            else:
                stored = -np.exp(values) if "A_log" in name else values
                tensors[theirs] = (stored[rows, 0] if "conv1d" in name else stored[rows]), "F32"
            return values
        kind = type_of(theirs)
        stored = _quantise(np.ascontiguousarray(values[rows][..., columns]), kind, len(tensors))
        tensors[theirs] = stored, kind
        read = gguf.dequantize(stored, GGMLQuantizationType[kind])[np.argsort(rows)]
        return read[..., np.argsort(columns)]

    def store_shard(shard):
        apart = {}
        for name in sorted(shard):
            values = shard[name].float().numpy()
            if expert := re.fullmatch(r"(.*experts)\.(\d+)(\..*)", name):
                apart.setdefault(expert[1] + expert[3], {})[int(expert[2])] = name
            elif ".experts." in name and prefix == "gpt-oss":  # gate and up alternate
                own, _, last = name.rpartition(".")
                parts, is_bias = ["gate", "up"] if "gate_up" in last else ["down"], "bias" in last
                values = values if is_bias else values.swapaxes(1, 2)
                for first, part in enumerate(parts):
                    rows = values[:, first :: len(parts)]
                    rows[:] = store(f"{own}.{part}_proj.{'bias' if is_bias else 'weight'}", rows)
                values = values if is_bias else values.swapaxes(1, 2)
            elif ".experts." in name and prefix != "gemma4":
                parts = ["gate_proj", "up_proj"] if "gate_up" in name else ["down_proj"]
                halves = zip(parts, np.split(values.swapaxes(1, 2), len(parts), 1), strict=True)
                own = name.rpartition(".")[0]
                values = [store(f"{own}.{part}.weight", half) for part, half in halves]
                values = np.concatenate(values, axis=1).swapaxes(1, 2)
            else:
                values = store(name, values)
            shard[name] = torch.tensor(np.ascontiguousarray(values))
        for name, by_number in apart.items():
            own = [by_number[number] for number in sorted(by_number)]
            stack = store(name, np.stack([shard[each].numpy() for each in own]))
            shard |= zip(own, map(torch.tensor, np.ascontiguousarray(stack)), strict=True)

    if twin:
        edit_tensors(edited_copy(folder, twin), store_shard)
    else:
        for path in sorted(folder.glob("*.safetensors")):
            store_shard(load_file(path))

    own = {theirs: config[ours] for ours, theirs in _KEYS.items() if ours in config}
    if prefix == "llama4":
        own["expert_feed_forward_length"] = config["intermediate_size"]
        own["feed_forward_length"] = config["intermediate_size_mlp"]
    if prefix == "gpt-oss":
        own["expert_feed_forward_length"] = config["intermediate_size"]
    if prefix == "gemma4":
        own |= _gemma4_keys(config, tensors)
    if prefix in ("gemma3", "gemma4", "gpt-oss"):
        own["attention.sliding_window"] = config["sliding_window"]
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if rope.get("rope_type") == "llama3":
        tensors["rope_freqs.weight"] = _divisors(config["rope_theta"], head_dim, rope), "F32"
    else:
        own |= {
            _ROPE_KEYS[key]: rope[key]
            for key in _ROPE_KEYS
            if rope.get(key, "default") != "default"
        }
    if prefix.startswith("qwen35"):
        own["ssm.inner_size"] = config["linear_num_value_heads"] * config["linear_value_head_dim"]
        own["rope.dimension_count"] = int(head_dim * rope["partial_rotary_factor"])
    keys = {"general.architecture": prefix} | {f"{prefix}.{key}": own[key] for key in own}
    return GgufModel(keys | _vocabulary(folder, config["vocab_size"]), tensors)


def _gemma4_keys(config, tensors):
    slides, ropes = (
        [k == "sliding_attention" for k in config["layer_types"]],
        config["rope_parameters"],
    )
    pairs, inner = config["global_head_dim"] // 2, config["intermediate_size"]
    turning = int(pairs * ropes["full_attention"]["partial_rotary_factor"])
    divisors = np.array([1] * turning + [1e30] * (pairs - turning), np.float32)
    tensors["rope_freqs.weight"] = divisors, "F32"
    heads, shared = config["num_key_value_heads"], config["num_kv_shared_layers"]
    return {
        "attention.sliding_window_pattern": slides,
        "attention.key_length": 2 * pairs,
        "attention.key_length_swa": config["head_dim"],
        "attention.head_count_kv": [
            heads if each else config.get("num_global_key_value_heads", heads) for each in slides
        ],
        "feed_forward_length": [inner] * (len(slides) - shared) + [2 * inner] * shared,
        "rope.freq_base": ropes["full_attention"]["rope_theta"],
        "rope.freq_base_swa": ropes["sliding_attention"]["rope_theta"],
    }


def _value_heads_tiled(config, name, length):
    """The checkpoint's index for each of the file's, where the values come last in `length`."""
    keys, values = config["linear_num_key_heads"], config["linear_num_value_heads"]
    is_wide = any(part in name for part in ("qkv", "conv1d", "_z.", "out_proj"))
    size = config["linear_value_head_dim"] if is_wide else 1
    heads = [key * (values // keys) + turn for turn in range(values // keys) for key in range(keys)]
    start = length - values * size
    return np.r_[:start, [start + head * size + i for head in heads for i in range(size)]]


def _quantise(values, kind, seed):
    try:
        return gguf.quantize(values, GGMLQuantizationType[kind])
    except NotImplementedError:
        *rows, inputs = values.shape
        return random_weight(GGUF[kind], np.prod(rows), inputs, seed).blocks.reshape(*rows, -1)


def _divisors(theta, head_dim, scaling):
    from transformers import LlamaConfig
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    rope = scaling | {"rope_theta": theta}
    config = LlamaConfig(head_dim=head_dim, rope_parameters=rope, max_position_embeddings=1 << 17)
    scaled, _ = ROPE_INIT_FUNCTIONS["llama3"](config, "cpu")
    return (1 / theta ** (torch.arange(0, head_dim, 2) / head_dim) / scaled).numpy()


def _vocabulary(folder, size):
    definition = json.loads((folder / "tokenizer.json").read_bytes())
    settings = json.loads((folder / "tokenizer_config.json").read_bytes())
    tokens, kinds = [f"[PAD{id_}]" for id_ in range(size)], [TokenType.UNUSED] * size
    for token, id_ in definition["model"]["vocab"].items():
        tokens[id_], kinds[id_] = token, TokenType.NORMAL
    for added in definition["added_tokens"]:
        kind = TokenType.CONTROL if added["special"] else TokenType.USER_DEFINED
        tokens[added["id"]], kinds[added["id"]] = added["content"], kind
    bos = settings["bos_token"]
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "qwen2",  # which gives the ids of these tokenizers, that cut no words
        "tokenizer.ggml.add_bos_token": bool(bos),
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": list(map(int, kinds)),
        "tokenizer.ggml.merges": [" ".join(pair) for pair in definition["model"]["merges"]],
        "tokenizer.ggml.bos_token_id": bos and tokens.index(bos),
        "tokenizer.ggml.eos_token_id": tokens.index(settings["eos_token"]),
        "tokenizer.chat_template": settings["chat_template"],
    }
