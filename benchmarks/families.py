"""The newer families beside llama.cpp, each on one file of random weights in a real shape.

    python -m benchmarks.families [MODEL ...] [--workloads short_batch,single] [--rounds 3]

llama.cpp's own programs convert the files and quantise them to Q8_0, but for experts in MXFP4.
Speculation and prefix caching are off, since random weights repeat themselves.
"""

import argparse
import shutil
from pathlib import Path
from typing import Any

from benchmarks import llama_cpp, quantised
from benchmarks.random_model import random_model
from samebits.util.user_cache import cache_folder

# The short batch has the full one's ratio of prompt to answer, and takes about a third of its time.
WORKLOADS = quantised.SHAPES | {"batch": (32, 128, 64), "short_batch": (32, 48, 24)}
WORKLOADS["batch_of_16"] = 16, 48, 24


def _shape(layers: int, width: int, inner: int, heads: tuple[int, int, int]) -> dict[str, Any]:
    return {
        "num_hidden_layers": layers,
        "hidden_size": width,
        "intermediate_size": inner,
        **dict(zip(("num_attention_heads", "num_key_value_heads", "head_dim"), heads, strict=True)),
        "max_position_embeddings": 32768,
        "rms_norm_eps": 1e-6,
        "rope_theta": 1e6,
        "tie_word_embeddings": True,
    }


MODELS = {
    "Qwen3-0.6B": _shape(28, 1024, 3072, (16, 8, 128))
    | {"architectures": ["Qwen3ForCausalLM"], "model_type": "qwen3", "vocab_size": 151936},
    "Gemma3-1B": _shape(26, 1152, 6912, (4, 1, 256))
    | {
        "architectures": ["Gemma3ForCausalLM"],
        "model_type": "gemma3_text",
        "vocab_size": 262144,
        "sliding_window": 512,
    },
    "Qwen3.5-0.8B": _shape(24, 1024, 3584, (8, 2, 256))
    | {
        "architectures": ["Qwen3_5ForCausalLM"],
        "model_type": "qwen3_5_text",
        "vocab_size": 248320,
        "linear_conv_kernel_dim": 4,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 16,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
    },
    "Qwen3-30B-A3B-4-layers": _shape(4, 2048, 6144, (32, 4, 128))
    | {
        "architectures": ["Qwen3MoeForCausalLM"],
        "model_type": "qwen3_moe",
        "vocab_size": 151936,
        "tie_word_embeddings": False,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
        "norm_topk_prob": True,
    },
    "Gemma4-E2B": _shape(35, 1536, 6144, (8, 1, 256))
    | {
        "architectures": ["Gemma4ForCausalLM"],
        "model_type": "gemma4_text",
        "vocab_size": 262144,
        "global_head_dim": 512,
        "sliding_window": 512,
        "layer_types": (["sliding_attention"] * 4 + ["full_attention"]) * 7,
        "num_kv_shared_layers": 20,
        "use_double_wide_mlp": True,
        "hidden_size_per_layer_input": 256,
        "final_logit_softcapping": 30.0,
        "rope_parameters": {
            "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
            "full_attention": {
                "rope_type": "proportional",
                "rope_theta": 1e6,
                "partial_rotary_factor": 0.25,
            },
        },
    },
    "gpt-oss-20b-12-layers": _shape(12, 2880, 2880, (64, 8, 64))
    | {
        "architectures": ["GptOssForCausalLM"],
        "model_type": "gpt_oss",
        "vocab_size": 201088,
        "tie_word_embeddings": False,
        "sliding_window": 128,
        "num_local_experts": 32,
        "num_experts_per_tok": 4,
        "quantization_config": {"quant_method": "mxfp4"},
    },
}


def model_file(name: str) -> Path:
    """Made on first use, by way of two 16-bit copies that are not kept."""
    folder, config = cache_folder("benchmarks"), MODELS[name]
    kind = "MXFP4_MOE" if "quantization_config" in config else "Q8_0"
    if not (file := folder / f"{name}-{kind}.gguf").exists():
        # Beside small embeddings, attention's average would send all rows to the same experts.
        embedding_scale = 200 if "num_experts_per_tok" in config else 1
        options = ["--no-mtp"] if config["model_type"] == "qwen3_5_text" else []
        random_model(config, folder / name, embedding_scale)
        llama_cpp.quantised(folder / name, name, kind, *options, made_up_vocabulary=True)
        shutil.rmtree(folder / name)
        (folder / f"{name}-BF16.gguf").unlink()
    return file


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=", ".join(MODELS))
    known = [*WORKLOADS, "memory"]
    parser.add_argument("--workloads", default="short_batch,single", help=", ".join(known))
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    workloads = arguments.workloads.split(",")
    if unknown := ({*arguments.models} - {*MODELS}) | ({*workloads} - {*known}):
        parser.error(f"no such model or workload: {', '.join(unknown)}")
    for name in arguments.models or MODELS:
        for workload in workloads:
            if workload == "memory":
                quantised.memory(model_file(name))
            else:
                quantised.throughput(model_file(name), WORKLOADS[workload], arguments.rounds)


if __name__ == "__main__":
    main()
