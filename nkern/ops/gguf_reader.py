"""The `gguf` package's reader, made safe for any file and quick for a large vocabulary.

As it comes it believes every count in a header, and makes two arrays for each string. It is given the limits and the
short cuts by way of its private methods. Importing it takes as long as NumPy, so only a call to load a file does.
"""

import math
import struct
from itertools import pairwise
from typing import Any

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, GGUFReader, GGUFValueType, ReaderField

from nkern.core.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, INT32, INT64
from nkern.ir.formats import GGML

DENSE = {"f32": FLOAT32, "f16": FLOAT16, "bf16": BFLOAT16, "f64": FLOAT64, "i32": INT32, "i64": INT64}

# The largest vocabularies take a third of the entries, and an eighth of the bytes.
_HEADER_BYTES, _LIST_ENTRIES, _NAMES = 1 << 27, 1 << 22, 1 << 16
_AXES, _LONGEST_AXIS = 4, 1 << 31

_TYPES = {kind.value: kind.name.lower() for kind in GGMLQuantizationType}
_LENGTH = struct.Struct("<Q")


class Reader(GGUFReader):
    """Whatever is wrong with the file is a ValueError, or a KeyError for a name that comes twice."""

    def __init__(self, path: str) -> None:
        with open(path, "rb") as file:
            if (magic := file.read(4)) != b"GGUF":
                raise ValueError(f"it is not a GGUF file: it starts with {magic!r}, expected b'GGUF'")
        self._entries, self._in_header = 0, True
        super().__init__(path)

    @property
    def metadata(self) -> dict[str, Any]:
        return {name: _value(field) for name, field in self.fields.items() if not name.startswith("GGUF.")}

    def _reach(self, end: int, what: str = "its header") -> None:
        if end > len(self.data):
            raise ValueError(f"it is cut short: {what} needs {end} bytes, and the file has {len(self.data)}")
        if self._in_header and end > _HEADER_BYTES:
            raise ValueError(f"its header claims {end} bytes, expected at most {_HEADER_BYTES}")

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> np.ndarray:
        self._reach(int(offset) + int(count) * np.dtype(dtype).itemsize)
        return np.frombuffer(self.data, dtype, int(count), int(offset))

    def _build_fields(self, offs: int, count: int) -> int:
        if self.byte_order != "I":
            raise ValueError("it is big-endian, expected little-endian")
        _check_count(count, _NAMES, "keys")
        return super()._build_fields(offs, count)

    def _build_tensor_info(self, offs: int, count: int) -> tuple[int, list[ReaderField]]:
        _check_count(count, _NAMES, "tensors")
        return super()._build_tensor_info(offs, count)

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> tuple[int, list[Any], list[int], list[Any]]:
        """A list's one part is the list itself."""
        if raw_type != GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, int(raw_type))
        entries, end = self._list(orig_offs)
        return end - orig_offs, [entries], [0], [GGUFValueType.ARRAY]

    def _list(self, start: int) -> tuple[list[Any], int]:
        """Its entries, and where it ends."""
        kind, count = GGUFValueType(self._get(start, np.uint32).item()), self._get(start + 4, np.uint64).item()
        self._entries += count
        _check_count(self._entries, _LIST_ENTRIES, "entries in lists")
        end = start + 12
        if kind in self.gguf_scalar_to_np:
            numbers = self._get(end, self.gguf_scalar_to_np[kind], count)
            return numbers.tolist(), end + numbers.nbytes
        entries, memory = [], self.data.data
        for _ in range(count):
            entry, end = self._list(end) if kind == GGUFValueType.ARRAY else self._string(memory, end)
            entries.append(entry)
        return entries, end

    def _string(self, memory: memoryview, start: int) -> tuple[str, int]:
        self._reach(first := start + _LENGTH.size)
        self._reach(end := first + _LENGTH.unpack_from(memory, start)[0])
        return _text(memory[first:end]), end

    def _build_tensors(self, start_offs: int, fields: list[ReaderField]) -> None:
        self._in_header = False
        spans = sorted((*self._span(int(start_offs), field), field.name) for field in fields)
        for (_, end, name), (start, _, other) in pairwise(spans):
            if start < end:
                raise ValueError(f"tensors {name!r} and {other!r} overlap")
        super()._build_tensors(int(start_offs), fields)

    def _span(self, origin: int, field: ReaderField) -> tuple[int, int]:
        """Where a tensor's bytes start and end."""
        *_, sizes, number, offset = field.parts
        tensor, kind = f"tensor {field.name!r}", _TYPES.get(number.item(), number.item())
        if kind not in DENSE and kind not in GGML:
            raise ValueError(f"{tensor} has type {kind}, expected one of {', '.join([*DENSE, *GGML])}")
        if len(sizes) > _AXES:
            raise ValueError(f"{tensor} has {len(sizes)} axes, expected at most {_AXES}")
        if sizes.max(initial=0) > _LONGEST_AXIS:
            raise ValueError(f"{tensor} claims an axis of {sizes.max()}, expected at most {_LONGEST_AXIS}")
        weights, size = GGML_QUANT_SIZES[number.item()]
        if (width := math.prod(sizes[:1].tolist())) % weights:
            raise ValueError(f"{tensor} has rows of {width} weights, expected whole {kind} blocks of {weights}")
        if offset.item() % int(self.alignment):
            raise ValueError(f"{tensor} is at offset {offset.item()}, expected a multiple of {self.alignment}")
        start = origin + offset.item()
        self._reach(end := start + math.prod(sizes.tolist()) // weights * size, tensor)
        return start, end


def _check_count(count: int, most: int, what: str) -> None:
    if count > most:
        raise ValueError(f"its header claims {count} {what}, expected at most {most}")


def _text(encoded: memoryview) -> str:
    return str(encoded, "utf-8", "surrogateescape")  # A token may be part of a character.


def _value(field: ReaderField) -> Any:
    last: Any = field.parts[-1]
    return (
        last if isinstance(last, list) else _text(last.data) if field.types == [GGUFValueType.STRING] else last.item()
    )
