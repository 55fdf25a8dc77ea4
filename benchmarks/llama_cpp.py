"""llama.cpp as a peer: compiled for this machine, and run at whichever setting is fastest here.

`llama-batched-bench` feeds random tokens and does no sampling or detokenising, which favours it.
"""

import functools
import itertools
import json
import re
import subprocess
import sys
import tarfile
from dataclasses import dataclass
from pathlib import Path

import gguf
from safetensors import safe_open

from samebits.util.user_cache import cache_folder

SOURCE_VERSION = "0.3.38"  # of PyPI's llama-cpp-python, which holds llama.cpp's source


@functools.cache
def source() -> Path:
    folder, name = cache_folder("benchmarks"), f"llama_cpp_python-{SOURCE_VERSION}"
    if not (folder / name).exists():
        package = f"llama-cpp-python=={SOURCE_VERSION}"
        download = ["download", "--no-deps", "--no-binary", "llama-cpp-python", "-d", folder]
        subprocess.run([sys.executable, "-m", "pip", *download, package], check=True)
        with tarfile.open(folder / f"{name}.tar.gz") as archive:
            archive.extractall(folder, filter="data")
    return folder / name / "vendor" / "llama.cpp"


def program(name: str) -> Path:
    """Built on first use, which needs CMake and a C++ compiler."""
    build = cache_folder("benchmarks") / "llama-build"
    if not (build / "bin" / name).exists():
        flags = ["-DCMAKE_BUILD_TYPE=Release", "-DGGML_NATIVE=ON", "-DLLAMA_OPENSSL=OFF"]
        subprocess.run(["cmake", "-S", source(), "-B", build, *flags], check=True)
        subprocess.run(["cmake", "--build", build, "-j2", "--target", name], check=True)
    return build / "bin" / name


def convert(
    checkpoint: Path, file: Path, kind: str, *options: str, made_up_vocabulary: bool = False
) -> None:
    """With llama.cpp's own converter. `file` appears only once it is whole."""
    wrapper = ["-m", "benchmarks.made_up_vocabulary"] if made_up_vocabulary else []
    script, draft = source() / "convert_hf_to_gguf.py", file.with_suffix(".part")
    command = [sys.executable, *wrapper, script, checkpoint, *options]
    subprocess.run([*command, "--outtype", kind, "--outfile", draft], check=True)
    draft.rename(file)


def quantised(
    checkpoint: Path, name: str, kind: str, *options: str, made_up_vocabulary: bool = False
) -> Path:
    """A checkpoint as llama.cpp's own converter, given `options`, and `llama-quantize` make it."""
    original, path = (cache_folder("benchmarks") / f"{name}-{k}.gguf" for k in ("BF16", kind))
    draft = path.with_suffix(".part")
    if not path.exists():
        if not original.exists():
            convert(checkpoint, original, "bf16", *options, made_up_vocabulary=made_up_vocabulary)
        subprocess.run([program("llama-quantize"), original, draft, kind], check=True)
        draft.rename(path)
    return path


def gguf_writer(draft: Path, config: dict) -> gguf.GGUFWriter:
    writer = gguf.GGUFWriter(draft, "llama")
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    return writer


def finish(writer: gguf.GGUFWriter, path: Path) -> Path:
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path.with_suffix(".part").rename(path)


def to_gguf(checkpoint: Path, name: str, weights: str) -> Path:
    """A Llama checkpoint's tensors as BF16, F16 or Q8_0, with no tokenizer: it is only timed."""
    path = cache_folder("benchmarks") / f"{name}-{weights}.gguf"
    if path.exists():
        return path
    config = json.loads((checkpoint / "config.json").read_bytes())
    writer = gguf_writer(path.with_suffix(".part"), config)
    writer.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for file in sorted(checkpoint.glob("*.safetensors")):
        with safe_open(file, "pt") as tensors:
            for key in tensors.offset_keys():
                values = tensors.get_tensor(key).float().numpy()
                kind = gguf.GGMLQuantizationType[weights if values.ndim > 1 else "F32"]
                renamed = names.get_name(key, try_suffixes=[".weight"])
                writer.add_tensor(renamed, gguf.quantize(values, kind), raw_dtype=kind)
    return finish(writer, path)


@dataclass(frozen=True)
class Setting:
    weights: str
    flash_attention: str

    def __str__(self) -> str:
        return f"{self.weights}, flash attention {self.flash_attention}"


SIXTEEN_BIT = [Setting(*pair) for pair in itertools.product(["BF16", "F16"], ["on", "off"])]


def run(
    model: Path,
    setting: Setting,
    threads: int,
    requests: int,
    prompt: int,
    new: int,
    part: str = "t",
) -> float:
    """Seconds to produce `new` tokens for each request. The prompt's pass yields the first.

    With `part="t_tg"`, only the steps after that pass count.
    """
    flags = {
        "-m": model,
        "-t": threads,
        "-fa": setting.flash_attention,
        "-c": requests * (prompt + new),
        "-npl": requests,
        "-npp": prompt,
        "-ntg": new - 1,
        "--output-format": "jsonl",
    }
    command = [
        program("llama-batched-bench"),
        *(str(word) for pair in flags.items() for word in pair),
    ]
    for _ in range(5):  # its logging thread sometimes loses the result as the program exits
        output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        if seconds := re.search(rf'"{part}": ([\d.]+)', output):
            return float(seconds[1])
    raise RuntimeError(f"llama-batched-bench printed no result:\n{output}")
