"""A model's files, from a folder or the hub. Weights come last, once they are known to fit."""

import copy
import functools
import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

from samebits.checkpoint.tensors import Tensors, float32_bytes, open_safetensors
from samebits.errors import CheckpointError

CONFIG = "config.json"
ADAPTER = "adapter_config.json"
GENERATION = "generation_config.json"
MODULES = "modules.json"
MODELOPT = "hf_quant_config.json"
INDEX = "model.safetensors.index.json"
_SINGLE = "model.safetensors"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
HUB_NAME = re.compile(r"(?:(?:hf|huggingface)\.co/)?(\w[\w.-]*/[\w.-]+)(?::(.+))?")
_INT8_BITS = 8.5  # with a float16 scale for each 32
NAME_A_MODEL = (
    "Name a repository or folder of safetensors, such as HuggingFaceTB/SmolLM2-360M-Instruct, or "
    "a GGUF file, such as bartowski/Llama-3.2-1B-Instruct-GGUF:Q4_K_M"
)
GGUF_ADAPTER_ADVICE = (
    "Adapters are read only as PEFT saves them. Use the folder that this one was converted from, "
    "or merge it into its base with llama-export-lora"
)


class Source:
    """The files of a model in a folder."""

    has_configs = True  # false if they come only with the weights, which are still to be fetched
    repository = ""  # its name on the hub, if it is there
    is_gguf = False
    opening: Sequence[Mapping[str, str]] = ()  # the messages that it starts every chat with

    def __init__(self, name: str, folder: Path) -> None:
        self.name = name
        self.folder = folder

    def offline(self) -> "Source":
        """The files that have been fetched, read afresh and with no word to the hub."""
        local = self._without_hub() if self.repository else copy.copy(self)
        local.repository = self.repository
        for name in [*vars(local)]:
            if isinstance(getattr(type(local), name, None), functools.cached_property):
                delattr(local, name)
        return local

    def _without_hub(self) -> "Source":
        return Source(self.name, self.folder)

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

    def obtain(self, filename: str) -> bool:
        """Have a file at hand that few models need. False if there is none."""
        return (self.folder / filename).exists()

    def fetch_configs(self, checks_tokenizer: bool) -> None:
        """Where they come only with the weights. It first refuses what it can without those."""

    def find(self, pattern: str) -> list[str]:
        """The names of the files that match."""
        return sorted(
            path.relative_to(self.folder).as_posix() for path in self.folder.glob(pattern)
        )

    def weight_bytes(self, *, halved: bool = False, int8: bool = False) -> int:
        """Their size in memory: as stored, with float32 `halved` to 16 bits, or as `int8`."""
        config, total = self.read_json(CONFIG), 0
        is_packed = self.is_quantised()  # then few weights have 16 bits
        for shard in self._shards():
            size, wide = self._size(shard), 0
            if (halved or int8) and (self.folder / shard).exists():
                wide = float32_bytes(self.folder / shard)
            elif (config.get("dtype") or config.get("torch_dtype")) == "float32" and not is_packed:
                wide = size  # before the download, only the config tells
            total += bytes_in_memory(wide, 32, halved, int8)
            total += bytes_in_memory(size - wide, 16, halved, int8 and not is_packed)
        return total

    def is_quantised(self) -> bool:
        return bool(self.read_json(CONFIG).get("quantization_config"))

    def formats_to_fetch(self) -> list[str] | None:
        """The likely formats of its matrices, or None if its weights are already here."""
        return None

    def weight_files(self) -> list[Path]:
        return [self.folder / shard for shard in self._shards()]

    def adapter_file(self) -> Path:
        self._size(ADAPTER_WEIGHTS)  # which says if it is missing
        return self.folder / ADAPTER_WEIGHTS

    def stage_file(self, filename: str) -> Path:
        """The weights of a stage that follows the model."""
        if not self.obtain(filename):
            raise CheckpointError(f"{self.name} lacks {filename}. Only safetensors are read")
        return self.folder / filename

    def open_tensors(self) -> Tensors:
        return open_safetensors(self.weight_files(), self.read_json(CONFIG))

    def has_safetensors(self) -> bool:
        return any((self.folder / filename).exists() for filename in (_SINGLE, INDEX))

    def says_how_to_sample(self) -> bool:
        return (self.folder / GENERATION).exists()

    def is_adapter(self) -> bool:
        """Beside a whole model, an adapter's config without its weights is only a leftover."""
        if not (self.folder / ADAPTER).exists():
            return False
        has_weights = self._holds(ADAPTER_WEIGHTS) or self._holds("adapter_model.bin")
        return has_weights or not (self.has_safetensors() or self._holds(_SINGLE))

    def _holds(self, filename: str) -> bool:
        return (self.folder / filename).exists()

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
        if shard == ADAPTER_WEIGHTS and self.find("adapters.safetensors"):
            return CheckpointError(
                f"{self.name} is an adapter in MLX's format, and only PEFT's is read. Merge it "
                "into its base with `mlx_lm.fuse --dequantize`, and load the result"
            )
        if shard == ADAPTER_WEIGHTS:
            return CheckpointError(
                f"the LoRA adapter {self.name} has no {shard}. Pickled weights can run code, so "
                "save it again with save_pretrained()"
            )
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


def bytes_in_memory(size: int, bits: int, halved: bool, int8: bool) -> int:
    """For `size` bytes of weights that are stored as floats of 16 or 32 `bits`."""
    return int(size * (_INT8_BITS if int8 else 16 if halved else bits) / bits)


def is_hub_name(name: str) -> bool:
    return bool(HUB_NAME.fullmatch(name)) and not Path(name).exists()
