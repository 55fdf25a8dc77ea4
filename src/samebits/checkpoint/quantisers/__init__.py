"""Quantised safetensors checkpoints: a reader for each library that writes them.

config.json names the method, and tells what must be refused. Its lists of skipped layers are often
out of date, so whether a layer is quantised is told by the tensors that it has.
"""

import re
from collections.abc import Callable, Iterator
from typing import Protocol

from samebits.checkpoint.config import Config
from samebits.checkpoint.quantisers.awq import Awq
from samebits.checkpoint.quantisers.bitsandbytes import BitsAndBytes
from samebits.checkpoint.quantisers.compressed_tensors import CompressedTensors
from samebits.checkpoint.quantisers.fp8 import Fp8
from samebits.checkpoint.quantisers.gptq import Gptq
from samebits.checkpoint.quantisers.layer import Layer, StackedLayer
from samebits.checkpoint.quantisers.mxfp4 import Mxfp4
from samebits.checkpoint.tensor_files import TensorFiles
from samebits.device.quantised.weight import Quantised, StoredWeight
from samebits.errors import CheckpointError
from samebits.util.arrays import StoredArray


class Quantiser(Protocol):
    @property
    def signs(self) -> tuple[str, ...]:
        """A layer that has any of these tensors is quantised."""

    def read(self, layer: Layer) -> StoredWeight: ...


_METHODS: dict[str, Callable[[Config], Quantiser]] = {
    "awq": Awq,
    "bitsandbytes": BitsAndBytes,
    "compressed-tensors": CompressedTensors,
    "fbgemm_fp8": Fp8,
    "fp8": Fp8,
    "gptq": Gptq,
    "mxfp4": Mxfp4,
}
_EXPERT = re.compile(r"(.*\bexperts\.)(\d+)\.(gate_up_proj|down_proj)\.weight")
_STACK = re.compile(r"(.*\bexperts\.)(gate_up_proj|down_proj)(?!_bias)\w*")


def find_quantiser(config: Config) -> Quantiser | None:
    """For a config.json, refusing the settings that are not implemented."""
    for place in (config, config.section("text_config")):
        for key in ("quantization_config", "quantization"):
            if key in place:
                unnamed = "MLX" if "bits" in place.section("quantization") else "an unnamed method"
                method = place.section(key).text("quant_method", unnamed)
                if method not in _METHODS:
                    raise CheckpointError(
                        f"this checkpoint is quantised with {method}, which is not supported; "
                        f"these are: {', '.join(_METHODS)}"
                    )
                return _METHODS[method](place.section(key))
        if "compression_config" in place:  # where that library's first releases wrote
            return CompressedTensors(place.section("compression_config"))
    return None


def is_quantised_with(config: Config, method: str) -> bool:
    return type(find_quantiser(config)) is _METHODS[method]


class QuantisedTensors:
    """Presents the tensors of each quantised layer as its one `weight`, and a quantised stack of
    experts as a layer for each: `experts.down_proj` becomes `experts.0.down_proj.weight` and on."""

    def __init__(self, files: TensorFiles, quantiser: Quantiser) -> None:
        self._files, self._quantiser = files, quantiser

    def __contains__(self, name: str) -> bool:
        if (stack := _STACK.fullmatch(name)) and f"{stack[1]}0.{stack[2]}.weight" in self:
            return False
        return name in self._files or self._layer(name, 0, 0) is not None

    def __iter__(self) -> Iterator[str]:
        return iter(self._files)

    def read(self, name: str, shape: tuple[int, ...]) -> StoredArray:
        if len(shape) != 2:
            return self._files.read(name, shape)
        weight = self.read_weight(name, *shape)
        return weight.dequantise() if isinstance(weight, Quantised) else weight

    def read_weight(self, name: str, outputs: int, inputs: int) -> StoredWeight:
        if (layer := self._layer(name, outputs, inputs)) is None:
            return self._files.read_weight(name, outputs, inputs)
        return self._quantiser.read(layer)

    def _layer(self, name: str, outputs: int, inputs: int) -> Layer | None:
        """None if it is not quantised."""
        files = self._files
        layers = [Layer(files, name.removesuffix("weight"), outputs, inputs)]
        if found := _EXPERT.fullmatch(name):
            experts, index, own = found.groups()
            place = int(index), self._is_input_major(experts)
            layers.append(StackedLayer(files, experts + own, outputs, inputs, *place))
        return next((e for e in layers if any(sign in e for sign in self._quantiser.signs)), None)

    def _is_input_major(self, experts: str) -> bool:
        names = [experts + name for name in ("gate_up_proj", "down_proj")]
        match [self._files.entry(name).shape for name in names if name in self._files]:
            case [(_, width, both), (_, inner, outputs)]:
                return (width, both) == (outputs, 2 * inner)
        return False
