"""A GGUF model and its mmproj, as the one checkpoint that both were converted from."""

import json
from collections.abc import Iterator
from pathlib import Path

from samebits.checkpoint.gguf.projector import Projector
from samebits.checkpoint.gguf.source import size_in_memory
from samebits.checkpoint.source import CONFIG, Source
from samebits.checkpoint.tensors import Tensors
from samebits.device.quantised.weight import StoredWeight
from samebits.util.arrays import StoredArray


class ProjectedSource(Source):
    """Only its config, image settings and weights. All else is the text model's."""

    def __init__(self, text: Source, projector: Projector, file: Path) -> None:
        super().__init__(text.name, file.parent)
        self._text, self._projector, self._file = text, projector, file

    def read_text(self, filename: str) -> str | None:
        projector = self._projector
        made = {CONFIG: projector.config, "preprocessor_config.json": projector.preprocessor}
        return json.dumps(made[filename]) if filename in made else None

    def weight_bytes(self, *, halved: bool = False, int8: bool = False) -> int:
        own = size_in_memory(self._projector.header, halved, int8)
        return self._text.weight_bytes(halved=halved, int8=int8) + own

    def weight_files(self) -> list[Path]:
        return [*self._text.weight_files(), self._file]

    def open_tensors(self) -> Tensors:
        return _Joined(self._text.open_tensors(), self._projector)


class _Joined:
    def __init__(self, text: Tensors, projector: Projector) -> None:
        self._places = {projector.renamed(name): (text, name) for name in text}
        self._places |= {name: (projector.stored, name) for name in projector.stored}

    def __contains__(self, name: str) -> bool:
        return name in self._places

    def __iter__(self) -> Iterator[str]:
        return iter(self._places)

    def read(self, name: str, shape: tuple[int, ...]) -> StoredArray:
        tensors, own = self._places[name]
        return tensors.read(own, shape)

    def read_weight(self, name: str, outputs: int, inputs: int) -> StoredWeight:
        tensors, own = self._places[name]
        return tensors.read_weight(own, outputs, inputs)
