"""A model in GGUF files, as a `Source` that makes up the JSON files which others have."""

import functools
import json
from collections.abc import Callable
from pathlib import Path

from samebits.checkpoint import source
from samebits.checkpoint.config import Config
from samebits.checkpoint.gguf import vocabulary
from samebits.checkpoint.gguf.container import read_header
from samebits.checkpoint.gguf.conventions import Conventions
from samebits.checkpoint.gguf.keys import OwnKeys
from samebits.checkpoint.gguf.names import parts_of, projectors_among
from samebits.checkpoint.gguf.tensors import FLOAT_TYPES, GgufTensors, Header
from samebits.checkpoint.source import Source
from samebits.errors import CheckpointError
from samebits.util.validation import Json

_SAMPLING = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}


class GgufSource(Source):
    is_gguf = True
    own_projector = ""  # the file beside it that it names as its mmproj

    def __init__(self, name: str, folder: Path, filename: str, known: Conventions) -> None:
        super().__init__(name, folder)
        self._parts, self._known = parts_of(filename), known

    def _without_hub(self) -> Source:
        return GgufSource(self.name, self.folder, self.filename, self._known)

    def read_text(self, filename: str) -> str | None:
        splittings = self._known.splittings
        makers: dict[str, Callable[[], Json]] = {
            source.CONFIG: lambda: self._model[0],
            source.GENERATION: lambda: _generation_config(self._header.keys),
            "tokenizer.json": lambda: vocabulary.tokenizer_definition(
                self._header.keys, splittings
            ),
            "tokenizer_config.json": lambda: vocabulary.tokenizer_settings(
                self._header.keys, splittings
            ),
        }
        return json.dumps(makers[filename](), ensure_ascii=False) if filename in makers else None

    def find(self, pattern: str) -> list[str]:
        return []

    def weight_bytes(self, *, halved: bool = False, int8: bool = False) -> int:
        return size_in_memory(self._header, halved, int8)

    def is_quantised(self) -> bool:
        return any(each.type not in FLOAT_TYPES for each in self._header.tensors.values())

    def says_how_to_sample(self) -> bool:
        return "do_sample" in _generation_config(self._header.keys)

    def is_adapter(self) -> bool:
        return False

    def weight_files(self) -> list[Path]:
        for part in self._parts:
            if not (self.folder / part).exists():
                raise self._missing(part)
        return [self.folder / part for part in self._parts]

    def open_tensors(self) -> GgufTensors:
        return self._model[1]

    @property
    def filename(self) -> str:
        """Of its first part."""
        return self._parts[0]

    @property
    def keys(self) -> Config:
        return self._header.keys

    def projector_names(self) -> list[str]:
        """The mmproj files that lie with it, whichever models they are for."""
        folders = [self.folder / each for each in Path(self.filename).parents]
        files = (path for folder in folders for path in folder.glob("*"))
        found = (path.relative_to(self.folder).as_posix() for path in files)
        return projectors_among(found, self.filename)

    def fetch(self, filename: str) -> Path:
        """A file that lies with it."""
        if not (file := self.folder / filename).exists():
            raise CheckpointError(f"there is no file {filename}", code="model_not_found")
        return file

    def peek(self, filename: str) -> Header:
        """The header of such a file, if possible without fetching the rest."""
        return read_header([self.fetch(filename)])

    @functools.cached_property
    def _header(self) -> Header:
        return read_header(self.weight_files())

    @functools.cached_property
    def _model(self) -> tuple[Json, GgufTensors]:
        return read_model(self._header, self._known)

    def _missing(self, shard: str) -> CheckpointError:
        if len(self._parts) == 1:
            return CheckpointError(f"{self.name}: there is no file {shard}", code="model_not_found")
        return CheckpointError(f"{self.name} is in {len(self._parts)} parts, but lacks {shard}")


def size_in_memory(header: Header, halved: bool, int8: bool) -> int:
    return sum(
        source.bytes_in_memory(each.size, 32 if each.type == "F32" else 16, halved, int8)
        if each.type in FLOAT_TYPES and len(each.shape) > 1
        else each.size
        for each in header.tensors.values()
    )


def read_model(header: Header, known: Conventions) -> tuple[Json, GgufTensors]:
    """Its config.json and its tensors."""
    keys = header.keys
    if keys.text("general.type", "model") == "adapter":
        raise keys.fault(
            "general.type", f"that is llama.cpp's LoRA format. {source.GGUF_ADAPTER_ADVICE}"
        )
    if keys.text("general.type", "model") != "model":
        raise keys.fault("general.type", "only a whole language model can be loaded")
    if (architecture := keys.text("general.architecture")) not in known.layouts:
        supported = ", ".join(sorted(known.layouts))
        raise keys.fault("general.architecture", f"only these are supported in GGUF: {supported}")
    if known.layouts[architecture].is_ollamas(header):
        raise CheckpointError(
            f"{keys.where} has Ollama's own layout, which leaves out or renames settings that the "
            "model needs. Use a GGUF file that was made for llama.cpp, such as those in the hub's "
            "repositories named MODEL-GGUF, or the model's safetensors"
        )
    layout = known.layouts[architecture](header, OwnKeys(keys, architecture))
    ignored = [f"blk.{layout.layers + extra}." for extra in range(layout.unused_layers)]
    return layout.config, GgufTensors(header, layout.tensors(), ignored)


def _generation_config(keys: Config) -> Json:
    given = {ours: keys.values.get(f"general.sampling.{key}") for ours, key in _SAMPLING.items()}
    # A converter copies these from generation_config.json, but not `do_sample`.
    samples = any(given[name] is not None for name in ("temperature", "top_k", "top_p", "min_p"))
    return {
        **given,
        **({"do_sample": True} if samples else {}),
        "eos_token_id": vocabulary.end_ids(keys),
        "suppress_tokens": keys.values.get("tokenizer.ggml.suppress_tokens"),
    }
