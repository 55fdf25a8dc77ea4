"""A model's files, from a folder or the hub. Weights come last, once they are known to fit."""

import json
import os
import re
from pathlib import Path, PurePosixPath
from typing import Any

from samebits.checkpoint.tensors import Tensors, float32_bytes, open_safetensors
from samebits.errors import CheckpointError

CONFIG = "config.json"
ADAPTER = "adapter_config.json"
INDEX = "model.safetensors.index.json"
_SINGLE = "model.safetensors"
USE_SAFETENSORS = (
    "Use the model's original safetensors repository or folder, "
    "such as meta-llama/Llama-3.2-1B-Instruct or HuggingFaceTB/SmolLM2-360M-Instruct"
)


class Source:
    """The files of a model in a folder."""

    def __init__(self, name: str, folder: Path) -> None:
        self.name = name
        self.folder = folder

    def read_text(self, filename: str) -> str | None:
        try:
            return (self.folder / filename).read_text(encoding="utf-8-sig")
        except FileNotFoundError:
            return None
        except (OSError, UnicodeDecodeError) as error:
            raise CheckpointError(f"cannot read {filename} of {self.name}: {error}") from None

    def read_json(self, filename: str) -> dict[str, Any]:
        """The file's object, or an empty one if there is no such file."""
        text = self.read_text(filename)
        try:
            content = {} if text is None else json.loads(text)
        except ValueError as error:
            raise CheckpointError(f"{filename} of {self.name} is not valid JSON: {error}") from None
        if not isinstance(content, dict):
            raise CheckpointError(f"{filename} of {self.name} must hold a JSON object")
        return content

    def weight_bytes(self, *, halved: bool = False) -> int:
        """Their size as stored or, if `halved`, with float32 rounded to 16 bits."""
        total = 0
        for shard in self._shards():
            total += (size := self._size(shard))
            if halved and (self.folder / shard).exists():
                total -= float32_bytes(self.folder / shard) // 2
            elif halved:  # before the download, only the config tells
                config = self.read_json(CONFIG)
                if (config.get("dtype") or config.get("torch_dtype")) == "float32":
                    total -= size // 2
        return total

    def weight_files(self) -> list[Path]:
        return [self.folder / shard for shard in self._shards()]

    def open_tensors(self) -> Tensors:
        return open_safetensors(self.weight_files(), self.read_json(CONFIG))

    def _shards(self) -> list[str]:
        if (self.folder / _SINGLE).exists() or not (index := self.read_json(INDEX)):
            return [_SINGLE]
        weight_map = index.get("weight_map")
        if not isinstance(weight_map, dict) or not weight_map:
            raise CheckpointError(f"{INDEX} of {self.name} has no weight_map")
        shards = sorted({str(shard) for shard in weight_map.values()})
        for shard in shards:
            if PurePosixPath(shard.replace("\\", "/")).name != shard:
                raise CheckpointError(f"{INDEX} of {self.name} points outside it, to {shard}")
        return shards

    def _size(self, shard: str) -> int:
        try:
            return (self.folder / shard).stat().st_size
        except FileNotFoundError:
            raise self._missing(shard) from None

    def _missing(self, shard: str) -> CheckpointError:
        if shard != _SINGLE:
            return CheckpointError(f"{self.name} lacks {shard}, which its index lists")
        if found := sorted(file.name for file in self.folder.glob("*.safetensors")):
            advice = (
                f"Weights such as {found[0]} are read only through that index. Copy it from "
                "where they came from, or save the model again with save_pretrained()"
            )
        else:
            advice = "Only safetensors are read, and shards only through that index"
            if any(file.suffix in (".bin", ".pth", ".pt") for file in self.folder.iterdir()):
                advice += ". Pickled weights can run code, so convert them first"
        return CheckpointError(f"{self.name} has no {_SINGLE} or {INDEX}. {advice}")


def open_source(model: str | os.PathLike[str], revision: str | None) -> Source:
    if not isinstance(model, str | os.PathLike) or not (name := os.fspath(model)):
        raise CheckpointError(f"model must be a hub name or a folder, not {model!r}")
    path = Path(name).expanduser()
    if path.is_dir():
        if revision is not None:
            raise CheckpointError(f"revision applies to hub models, but {name} is a folder")
        source = Source(name, path)
    elif re.search(r"[.-]gguf(:|$)", name.lower()):
        raise CheckpointError(f"{name} is in GGUF format, which is not read. {USE_SAFETENSORS}")
    elif path.exists():
        raise CheckpointError(f"{name} is a file. Pass the folder that holds config.json")
    elif re.fullmatch(r"[\w./-]{2,}:[\w.-]+|(llama|qwen|smollm)[\w.-]*", name):
        raise CheckpointError(f"{name} looks like an Ollama name. {USE_SAFETENSORS}")
    elif isinstance(model, str) and re.fullmatch(r"\w[\w.-]*/[\w.-]+", name):
        from samebits.checkpoint.hub import HubSource  # slow to import

        source = HubSource(name, revision)
    else:
        raise CheckpointError(f"{name} is neither a folder nor a hub name of the form owner/model")
    _check_is_whole_model(source)
    return source


def _check_is_whole_model(source: Source) -> None:
    if (source.folder / CONFIG).exists():
        return
    if adapter := source.read_json(ADAPTER):
        base = adapter.get("base_model_name_or_path") or "its base model"
        raise CheckpointError(
            f"{source.name} is a LoRA adapter. Merge it into {base} with peft's "
            "merge_and_unload(), save that with save_pretrained(), and pass the saved folder"
        )
    kind = " holds GGUF files and" if any(source.folder.glob("*.gguf")) else ""
    raise CheckpointError(f"{source.name}{kind} has no config.json. {USE_SAFETENSORS}")
