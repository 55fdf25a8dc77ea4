"""The header of a GGUF file or split set: its keys, and where its tensors lie."""

import itertools
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGMLQuantizationType, GGUFReader, GGUFValueType, ReaderField

from samebits.checkpoint.config import Config
from samebits.checkpoint.gguf.tensors import FLOAT_TYPES, Header, Stored
from samebits.device.quantised.formats import GGUF
from samebits.errors import CheckpointError
from samebits.util.validation import brief

_START = struct.Struct("<4sIQQ")  # magic, version, tensors, keys
_LENGTH = struct.Struct("<Q")
_TYPE_NAMES = {int(each): each.name for each in GGMLQuantizationType}
# Several times what any model needs, and small enough that a damaged count is soon found out.
_MOST_ENTRIES, _MOST_ITEMS, _MOST_HEADER_BYTES = 1 << 14, 1 << 21, 1 << 26


class DamagedFileError(CheckpointError):
    pass


def read_header(files: Sequence[Path], *, only_heads: bool = False) -> Header:
    """The first of a split set has the keys, and each has some of the tensors."""
    parts = [_read_part(file, only_heads) for file in files]
    for index, (file, part) in enumerate(zip(files, parts, strict=True)):
        place = part.keys.integer("split.no", 0) + 1, part.keys.integer("split.count", 1) or 1
        if place != (index + 1, len(files)):
            raise CheckpointError(
                f"{file} is part {place[0]} of {place[1]} of a model, so its name must end in "
                f"-{place[0]:05}-of-{place[1]:05}.gguf, with the other parts beside it"
            )
    keys, count = parts[0].keys, sum(len(part.tensors) for part in parts)
    tensors = {name: stored for part in parts for name, stored in part.tensors.items()}
    if not len(tensors) == count == keys.integer("split.tensors.count", count):
        raise CheckpointError(f"the parts of {files[0]} do not belong together: tensors differ")
    return Header(keys, tensors)


def _read_part(file: Path, only_head: bool) -> Header:
    try:
        _check_start(file)
        reader = _Reader(file)
        values = {name: _value(field) for name, field in reader.fields.items()}
        tensors = _locate(file, reader, only_head)
    except OSError as error:
        raise CheckpointError(f"cannot read {file}: {error.strerror}") from None
    except (ValueError, KeyError) as error:
        reason = str(error).strip("'\"")[:300]
        raise DamagedFileError(
            f"{file} is truncated or damaged: {reason}. Download it again"
        ) from None
    return Header(Config(values, file.name), tensors)


def _check_start(file: Path) -> None:
    with file.open("rb") as stream:
        start = stream.read(_START.size)
    if not b"GGUF".startswith(start[:4]):
        raise CheckpointError(f"{file} is not a GGUF file: it starts with {start!r}")
    if len(start) < _START.size:
        raise ValueError(f"it has only {len(start)} bytes")
    _, version, tensors, keys = _START.unpack(start)
    if version in (2 << 24, 3 << 24):
        raise CheckpointError(f"{file} is big-endian, and only little-endian files are read")
    if version not in (2, 3):
        raise CheckpointError(f"{file} has GGUF version {version}, and only 2 and 3 are read")
    if max(tensors, keys) > _MOST_ENTRIES:
        raise ValueError(f"its header claims {tensors:,} tensors and {keys:,} keys")


def _value(field: ReaderField) -> Any:
    value = field.contents()
    # The shortest decimal that gives the float32 is what the original config had, such as 1e-5.
    return float(str(np.float32(value))) if field.types == [GGUFValueType.FLOAT32] else value


def _locate(file: Path, reader: "_Reader", only_head: bool) -> dict[str, Stored]:
    tensors = {}
    for field in reader.tensor_fields:
        name, (*_, sizes, (number,), (offset,)) = brief(field.name), field.parts
        kind = _TYPE_NAMES.get(int(number), f"number {number}")
        if kind not in FLOAT_TYPES and kind not in GGUF:
            raise CheckpointError(
                f"{file.name}: the tensor {name} has type {kind}, which is not supported; these "
                f"are: {', '.join([*FLOAT_TYPES, *GGUF])}"
            )
        if not 1 <= len(sizes) <= 4 or (kind in GGUF and int(sizes[0]) % GGUF[kind].weights):
            raise ValueError(f"the tensor {name} has a shape that {kind} cannot hold")
        if int(offset) % int(reader.alignment) or field.name in tensors:
            raise ValueError(f"the tensor {name} is misplaced")
        start = int(reader.data_offset) + int(offset)
        tensors[field.name] = stored = Stored(file, start, kind, tuple(sizes[::-1].tolist()))
        if start + stored.size > len(reader.data) and not only_head:
            raise ValueError(
                f"the tensor {name} ends at byte {start + stored.size:,}, but the file has "
                f"{len(reader.data):,}"
            )
    for first, second in itertools.pairwise(sorted(tensors, key=lambda n: tensors[n].offset)):
        if tensors[first].offset + tensors[first].size > tensors[second].offset:
            raise ValueError(f"the tensors {brief(first)} and {brief(second)} overlap")
    return tensors


class _Reader(GGUFReader):
    """The library's reader believes every length, and spends 30 µs and 1 kB on each item of an
    array, of which Llama 3's vocabulary has half a million. It has no public way to change that."""

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
        self._check_end(offset + np.dtype(dtype).itemsize * int(count))
        return super()._get(offset, dtype, count, override_order)

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        if raw_type != GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        kind = GGUFValueType(self._get(orig_offs, np.uint32)[0])
        count, start = int(self._get(orig_offs + 4, np.uint64)[0]), orig_offs + 12
        if count > _MOST_ITEMS or kind == GGUFValueType.ARRAY:
            raise ValueError(f"its header claims an array of {count:,} of type {kind.name}")
        if kind == GGUFValueType.STRING:
            items, end = self._strings(start, count)
        else:
            items = self._get(start, self.gguf_scalar_to_np[kind], count)
            end = start + items.nbytes
        return end - orig_offs, [items], [0], [GGUFValueType.ARRAY]

    def _strings(self, offset: int, count: int) -> tuple[Any, int]:
        strings, header = [], self.data.data[:_MOST_HEADER_BYTES]
        size, length_at = len(header), _LENGTH.unpack_from
        for _ in range(count):
            start = offset = offset + 8
            if start <= size:
                offset += length_at(header, start - 8)[0]
            if offset > size:
                self._check_end(offset)
            strings.append(str(header[start:offset], "utf-8", "replace"))
        return np.array(strings, object), offset

    def _check_end(self, end: int) -> None:
        if end > len(self.data):
            raise ValueError(
                f"its header claims {end:,} bytes, but the file has {len(self.data):,}"
            )
        if end > _MOST_HEADER_BYTES:
            raise ValueError(f"its header claims {end:,} bytes for itself")

    def _build_tensors(self, start_offs: int, fields: list[ReaderField]) -> None:
        self.tensor_fields = fields  # the library's errors would not name the tensor
