"""Matching an adapter's tensors, or new weights, with those of a loaded model."""

import contextlib
import functools
import re
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from samebits.adapters.overlay import Overlay, plain_name
from samebits.adapters.reading import Adapter, LowRank
from samebits.checkpoint.tensors import Tensors
from samebits.device.protocol import Correction
from samebits.device.quantised.int8 import to_int8
from samebits.device.quantised.weight import Quantised, StoredWeight
from samebits.errors import CheckpointError
from samebits.layers.decoder import Decoder
from samebits.layers.placements import Place, Placements
from samebits.util.arrays import FloatArray, StoredArray

_EXPERT = re.compile(r"\.experts\.\d+\.")


@dataclass(frozen=True)
class Fit:
    """What an adapter does to a model, by the model's own names."""

    vocabulary: int
    replaced: dict[str, StoredWeight]
    corrections: dict[tuple[str, bool], Correction]  # by weight, and whether it is for `embed`


class TensorMatcher:
    """Any thread may use it."""

    def __init__(self, decoder: Decoder, tensors: Overlay, placements: Placements) -> None:
        self._tensors, self._places = tensors, placements.places
        self._embeddings, self._head, self._shared = decoder.tables
        self._vocabulary, self._width = decoder.shape.vocabulary, decoder.shape.width
        self._extra_rows = decoder.embedding_rows - self._vocabulary
        self._may_be_tied = decoder.shape.tied and not self._extra_rows
        tied = (self._embeddings, self._head) if self._shared else ()
        self._shapes = placements.shapes | dict.fromkeys(tied, (self._vocabulary, self._width))
        self._unread = tuple(map(plain_name, placements.unread))
        self._names = {plain_name(name): name for name in self._shapes}

    def new_weights(self, given: Mapping[str, StoredArray]) -> dict[str, StoredArray]:
        """By the model's names, without what the checkpoint holds but the model never reads."""
        new: dict[str, StoredArray] = {}
        for spelling, array in given.items():
            if plain_name(spelling) not in self._names and spelling in self._tensors:
                if (weight := f"{spelling.rpartition('.')[0]}.weight") in self._places:
                    raise CheckpointError(f"{spelling} cannot be replaced. Give {weight} as floats")
                continue
            name = self._name(spelling)
            _check_shape(spelling, array.shape, self._shapes[name])
            if self._shared and name in (self._embeddings, self._head):
                name = self._shared
            if name in new and not _same_bits(new[name], array):
                raise CheckpointError(f"{spelling} is {name} here, which was given other values")
            new[name] = array
        ends = [self._embeddings, self._head]
        if not self._shared and len(found := new.keys() & ends) == 1 and self._is_tied:
            new |= dict.fromkeys(ends, new[found.pop()])
        return new

    def fit(self, adapter: Adapter) -> Fit:
        try:
            given = {self._name(name): array for name, array in adapter.tensors.items()}
            vocabulary, shapes = self._resize(given)
            replaced = self._replacements(given, shapes, adapter)
            tensors = self._tensors.with_tensors(replaced)
            corrections = {}
            for module, low_rank in adapter.low_ranks.items():
                if plain_name(f"{module}.").startswith(self._unread):
                    continue
                name = self._name(f"{module}.weight")
                corrections[name, low_rank.is_embedding] = self._correction(
                    name, low_rank, tensors, shapes
                )
        except CheckpointError as error:
            raise CheckpointError(f"the adapter {adapter.name} does not fit: {error}") from None
        return Fit(vocabulary, replaced, corrections)

    @functools.cached_property
    def _is_tied(self) -> bool:
        """Some checkpoints store a tied table twice. As in transformers, equal copies are one."""
        if self._shared or not self._may_be_tied:
            return bool(self._shared)
        return np.array_equal(self._own(self._embeddings), self._own(self._head))

    def _name(self, spelling: str) -> str:
        if plain_name(spelling) not in self._names:
            raise CheckpointError(f"the model has no tensor {spelling}")
        return self._names[plain_name(spelling)]

    def _resize(self, given: dict[str, StoredArray]) -> tuple[int, dict[str, tuple[int, ...]]]:
        """Added tokens give both tables more rows."""
        head, table = given.get(self._head), given.get(self._embeddings)
        if head is None and table is not None and self._is_tied:
            head = table
        if head is None or table is None or head.ndim != 2 or table.ndim != 2:
            return self._vocabulary, self._shapes
        rows = len(head) + self._extra_rows
        if len(head) <= len(table) < rows:  # resizing drops the rows that lay past the head
            given[self._embeddings] = np.pad(table, [(0, rows - len(table)), (0, 0)])
        tables = {self._embeddings: (rows, self._width), self._head: (len(head), self._width)}
        return len(head), self._shapes | tables

    def _replacements(
        self, given: dict[str, StoredArray], shapes: Mapping[str, tuple[int, ...]], adapter: Adapter
    ) -> dict[str, StoredWeight]:
        for name, array in given.items():
            _check_shape(name, array.shape, shapes[name])
        for module, (token_ids, rows) in adapter.token_rows.items():
            name = self._name(f"{module}.weight")
            _check_shape(f"the trained rows of {name}", rows.shape, (len(token_ids), self._width))
            if not all(type(each) is int and 0 <= each < shapes[name][0] for each in token_ids):
                raise CheckpointError(f"trainable_token_indices names rows that {name} lacks")
            given[name] = (given[name] if name in given else self._own(name)).astype(np.float32)
            given[name][token_ids] = rows
        # PEFT also saves the tables that it only wraps.
        replaced: dict[str, StoredWeight] = {
            name: array
            for name, array in given.items()
            if array.shape != self._shapes[name] or not np.array_equal(array, self._own(name))
        }
        ends = [self._embeddings, self._head]
        if len(changed := [replaced[name] for name in ends if name in replaced]) == 1:
            if (adapter.keeps_tie or len(changed[0]) != self._vocabulary) and self._is_tied:
                return dict.fromkeys(ends, changed[0]) | replaced
            if self._shared:
                other = self._tensors.read_weight(self._shared, *shapes[self._head])
                return dict.fromkeys(ends, other) | replaced
        return replaced

    def _own(self, name: str) -> StoredArray:
        return self._tensors.read(self._stored_as(name, self._tensors), self._shapes[name])

    def _stored_as(self, name: str, tensors: Tensors) -> str:
        return self._shared if self._shared and name not in tensors else name

    def _correction(
        self, name: str, low_rank: LowRank, tensors: Tensors, shapes: Mapping[str, tuple[int, ...]]
    ) -> Correction:
        place: Place | None = self._places.get(name)
        if not place or _EXPERT.search(name) or low_rank.is_embedding != (name == self._embeddings):
            raise CheckpointError(f"LoRA on {name.removesuffix('.weight')} is not supported")
        a, b, magnitude = low_rank.a, low_rank.b, None
        outputs_by_inputs = shapes[name][::-1] if low_rank.is_embedding else shapes[name]
        _check_shape(f"the product of {name}'s factors", (len(b), a.shape[1]), outputs_by_inputs)
        if low_rank.magnitude is not None:
            _check_shape(f"the magnitudes of {name}", low_rank.magnitude.shape, (len(b),))
            weight = tensors.read_weight(self._stored_as(name, tensors), *shapes[name])
            if place.made_int8 and not isinstance(weight, Quantised):
                weight = to_int8(weight)
            values = weight.dequantise() if isinstance(weight, Quantised) else weight
            lengths = _row_norms(values.T if low_rank.is_embedding else values, low_rank)
            magnitude = (low_rank.magnitude.astype(np.float32) / lengths)[place.output_order]
        return Correction(a[:, place.input_order], b[place.output_order], low_rank.scale, magnitude)


def _row_norms(weight: StoredArray, low_rank: LowRank) -> FloatArray:
    """DoRA's lengths of the rows of `W + scale * b @ a`. The CPU back end gives them the same bits
    on every machine, which NumPy's products would not."""
    from samebits.device.cpu.backend import CpuBackend

    with contextlib.closing(CpuBackend()) as ops:
        b, a = ops.tensor(low_rank.b.astype(np.float32)), ops.load_matrix([low_rank.a.T])
        residual = ops.tensor(weight.astype(np.float32))
        squares = np.square(ops.to_host(ops.linear(b, a, residual=residual, scale=low_rank.scale)))
        ones = ops.load_matrix([np.ones((1, weight.shape[1]), np.float32)])
        return np.sqrt(ops.to_host(ops.linear(ops.tensor(squares), ones))[:, 0])


def _check_shape(what: str, shape: tuple[int, ...], expected: tuple[int, ...]) -> None:
    if shape != expected:
        raise CheckpointError(
            f"{what} has shape {list(shape)}, but the model's is {list(expected)}"
        )


def _same_bits(a: StoredArray, b: StoredArray) -> bool:
    return a.dtype == b.dtype and np.array_equal(a.view(np.uint16), b.view(np.uint16))
