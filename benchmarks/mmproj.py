"""GGUF models with an mmproj, made by llama.cpp's own converter, against their safetensors.

    python -m benchmarks.mmproj [MODEL ...]

It prints the largest gap in log-probability, in float32, over chats with images. SmolVLM has real
weights, and the others are the tests' tiny random checkpoints.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks import llama_cpp
from samebits import LLM, SamplingParams, StructuredOutputsParams
from tests.support.checkpoints import edited_copy
from tests.support.hub import SMOLVLM
from tests.support.mmproj_files import FAMILIES, largest_gap, make_original, scored
from tests.support.pictures import noise, shape, user
from tests.support.seams import open_source

CLASSES = {
    "idefics3": "Idefics3",
    "gemma3": "Gemma3",
    "gemma4": "Gemma4",
    "gemma4_unified": "Gemma4Unified",
    "mistral3": "Mistral3",
    "qwen2_5_vl": "Qwen2_5_VL",
    "qwen3_vl": "Qwen3VL",
    "qwen3_vl_moe": "Qwen3VLMoe",
    "qwen3_5": "Qwen3_5",
    "qwen3_5_moe": "Qwen3_5Moe",
    "llama4": "Llama4",
}
# The converter needs its own copy of the gguf package, and so a process of its own.
_CONVERT_EACH = """import json, sys
from benchmarks.made_up_vocabulary import convert
for arguments in json.loads(sys.argv[1]):
    convert(*arguments)"""


def converter(checkpoint: Path, file: Path, kind: str, *options: str) -> list[str]:
    script = llama_cpp.source() / "convert_hf_to_gguf.py"
    return [*map(str, [script, checkpoint, "--outtype", kind, "--outfile", file]), *options]


def run(*command: object) -> None:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stderr[-3000:])


def tiny(names: list[str], root: Path) -> None:
    commands = []
    for name in names:
        config = {"architectures": [f"{CLASSES[name]}ForConditionalGeneration"]}
        if name == "idefics3":
            config["text_config"] = {"architectures": ["VLlama3ForCausalLM"]}
        folder = edited_copy(
            make_original(name, root / f"{name}-made"),
            root / name / "original",
            config=config,
            preprocessor_config={"image_seq_length": 25} if name == "gemma3" else {},
        )
        options = ["--no-mtp"] if name.startswith("qwen3_5") else []
        commands.append(converter(folder, root / name / "tiny.gguf", "f32", *options))
        commands.append(converter(folder, root / name / "mmproj-F32.gguf", "f32", "--mmproj"))
    run(sys.executable, "-c", _CONVERT_EACH, json.dumps(commands))
    for name in names:
        both = (root / name / each for each in ("tiny.gguf", "original"))
        gap = largest_gap(*(scored(each, mm_processor_kwargs=FAMILIES[name][2]) for each in both))
        print(f"{name}: {gap:.1e}", flush=True)


def real(root: Path) -> None:
    original = open_source(SMOLVLM).weight_files()[0].parent
    wide, small = (root / kind / f"SmolVLM-{kind}.gguf" for kind in ("BF16", "Q8_0"))
    for file in (wide, small):
        file.parent.mkdir()
        kind = file.parent.name.lower()
        tower = file.with_name(f"mmproj-{file.name}")
        run(sys.executable, *converter(original, tower, kind, "--mmproj"))
    run(sys.executable, *converter(original, wide, "bf16"))
    run(llama_cpp.program("llama-quantize"), wide, small, "Q8_0")

    chats = [[user(noise(300, 130), "Describe this picture.")]]  # two tiles and a thumbnail
    settings = {"mm_processor_kwargs": {"size": {"longest_edge": 1024}}}
    expected = scored(SMOLVLM, chats, 16, **settings)
    for file in (wide, small):
        gap = largest_gap(scored(file, chats, 16, **settings), expected)
        print(f"{file.name}: {gap:.1e}", flush=True)
    for model in (SMOLVLM, wide, small):
        print(f"{Path(model).name}: {converse(model)}", flush=True)


def converse(model: str | Path) -> list[str]:
    """Three turns about two pictures, and then an answer under a JSON schema."""
    turns = [
        user(shape("circle", "red"), "What colour is the circle?"),
        user("What colour is the background?"),
        user(shape("square", "blue"), "What colour is the square in this picture?"),
    ]
    fields = {"shape": {"enum": ["square", "circle"]}, "colour": {"enum": ["blue", "green", "red"]}}
    schema = {"type": "object", "properties": fields, "required": list(fields)}
    structured = StructuredOutputsParams(json=schema | {"additionalProperties": False})
    chat: list[dict] = []
    with LLM(model, device="cpu", mm_processor_kwargs={"do_image_splitting": False}) as llm:
        for turn in turns:
            (result,) = llm.chat([*chat, turn], SamplingParams(temperature=0, max_tokens=16))
            chat += [turn, {"role": "assistant", "content": result.outputs[0].text.strip()}]
        params = SamplingParams(temperature=0, max_tokens=40, structured_outputs=structured)
        question = user(shape("circle", "red"), "Give the shape and its colour as JSON.")
        (result,) = llm.chat([question], params)
    return [*(turn["content"] for turn in chat[1::2]), result.outputs[0].text]


def main() -> None:
    known = [*CLASSES, "SmolVLM"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=", ".join(known))
    models = parser.parse_args().models or known
    if unknown := {*models} - {*known}:
        parser.error(f"no such model: {', '.join(unknown)}")
    with tempfile.TemporaryDirectory() as folder:
        tiny([name for name in models if name in CLASSES], Path(folder))
        if "SmolVLM" in models:
            real(Path(folder))


if __name__ == "__main__":
    main()
