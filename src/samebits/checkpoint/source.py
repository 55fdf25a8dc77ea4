"""A model's files, from a folder or the hub. Weights come last, once they are known to fit."""

import contextlib
import json
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

from samebits.errors import CheckpointError

_INDEX = "model.safetensors.index.json"
_SINGLE = "model.safetensors"
_SMALL_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "preprocessor_config.json",
    "processor_config.json",
    "adapter_config.json",
    "chat_template.json",
    "chat_template.jinja",
    "additional_chat_templates/*.jinja",
    _INDEX,
]
_USE_SAFETENSORS = (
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

    def weight_bytes(self) -> int:
        return sum(self._size(shard) for shard in self._shards())

    def weight_files(self) -> list[Path]:
        return [self.folder / shard for shard in self._shards()]

    def _shards(self) -> list[str]:
        if (self.folder / _SINGLE).exists() or not (index := self.read_json(_INDEX)):
            return [_SINGLE]
        weight_map = index.get("weight_map")
        if not isinstance(weight_map, dict) or not weight_map:
            raise CheckpointError(f"{_INDEX} of {self.name} has no weight_map")
        shards = sorted({str(shard) for shard in weight_map.values()})
        for shard in shards:
            if PurePosixPath(shard.replace("\\", "/")).name != shard:
                raise CheckpointError(f"{_INDEX} of {self.name} points outside it, to {shard}")
        return shards

    def _size(self, shard: str) -> int:
        try:
            return (self.folder / shard).stat().st_size
        except FileNotFoundError:
            raise self._missing(shard) from None

    def _missing(self, shard: str) -> CheckpointError:
        if shard != _SINGLE:
            return CheckpointError(f"{self.name} lacks {shard}, which its index lists")
        return CheckpointError(
            f"{self.name} has no {_SINGLE} or {_INDEX}. Only safetensors are read: "
            "pickled weights (.bin, .pth) can run code, so convert them first"
        )


class HubSource(Source):
    """The files of a hub repository, all from one commit."""

    def __init__(self, name: str, revision: str | None) -> None:
        self.name = name
        self.folder = self._download(_SMALL_FILES, revision)
        self._commit = self.folder.name

    def weight_files(self) -> list[Path]:
        files = super().weight_files()
        if missing := [file.name for file in files if not file.exists()]:
            self._download(missing, self._commit)
        return files

    def _size(self, shard: str) -> int:
        if (self.folder / shard).exists():
            return super()._size(shard)
        from huggingface_hub import errors, get_hf_file_metadata, hf_hub_url

        with _explained(self.name):
            try:
                url = hf_hub_url(self.name, shard, revision=self._commit)
                return get_hf_file_metadata(url).size or 0
            except errors.RemoteEntryNotFoundError:
                raise self._missing(shard) from None

    def _download(self, patterns: Sequence[str], revision: str | None) -> Path:
        from huggingface_hub import snapshot_download
        from huggingface_hub.utils import disable_progress_bars  # type: ignore[attr-defined]

        quiet = patterns is _SMALL_FILES
        with _explained(self.name), disable_progress_bars() if quiet else contextlib.nullcontext():
            folder = snapshot_download(self.name, revision=revision, allow_patterns=list(patterns))
        return Path(folder)


def open_source(model: str | os.PathLike[str], revision: str | None) -> Source:
    if not isinstance(model, str | os.PathLike) or not (name := os.fspath(model)):
        raise CheckpointError(f"model must be a hub name or a folder, not {model!r}")
    path = Path(name).expanduser()
    if path.is_dir():
        if revision is not None:
            raise CheckpointError(f"revision applies to hub models, but {name} is a folder")
        source = Source(name, path)
    elif re.search(r"[.-]gguf(:|$)", name.lower()):
        raise CheckpointError(f"{name} is in GGUF format, which is not read. {_USE_SAFETENSORS}")
    elif path.exists():
        raise CheckpointError(f"{name} is a file. Pass the folder that holds config.json")
    elif re.fullmatch(r"[\w./-]{2,}:[\w.-]+|(llama|qwen|smollm)[\w.-]*", name):
        raise CheckpointError(f"{name} looks like an Ollama name. {_USE_SAFETENSORS}")
    elif isinstance(model, str) and re.fullmatch(r"\w[\w.-]*/[\w.-]+", name):
        source = HubSource(name, revision)
    else:
        raise CheckpointError(f"{name} is neither a folder nor a hub name of the form owner/model")
    _check_is_whole_model(source)
    return source


def _check_is_whole_model(source: Source) -> None:
    if (source.folder / "config.json").exists():
        return
    if adapter := source.read_json("adapter_config.json"):
        base = adapter.get("base_model_name_or_path") or "its base model"
        raise CheckpointError(
            f"{source.name} is a LoRA adapter. Merge it into {base} with peft's "
            "merge_and_unload(), save that with save_pretrained(), and pass the saved folder"
        )
    kind = " holds GGUF files and" if any(source.folder.glob("*.gguf")) else ""
    raise CheckpointError(f"{source.name}{kind} has no config.json. {_USE_SAFETENSORS}")


@contextlib.contextmanager
def _explained(name: str) -> Iterator[None]:
    """Turn whatever the hub client raises into one message that says what to do."""
    from huggingface_hub import errors

    try:
        yield
    except CheckpointError:
        raise
    except errors.RevisionNotFoundError:
        raise CheckpointError(f"{name} has no such revision on the hub") from None
    except Exception as error:  # its HTTP library's errors have no common base across versions
        response = getattr(error, "response", None) or getattr(error.__cause__, "response", None)
        if getattr(response, "status_code", None) in (401, 403, 404):
            raise CheckpointError(
                f"{name} is not a folder, and on the hub it is gated, private or missing. Check "
                f"the name, accept the licence at https://huggingface.co/{name}, then log in with "
                "`hf auth login` or set HF_TOKEN",
                code="model_not_found",
            ) from None
        reason = str(error).strip().split("\n")[0]
        raise CheckpointError(f"cannot download {name}: {reason}") from error
