"""The files of `Model.save`. docs/models.md describes the format."""

import json
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

import nkern as nk
from nkern.ir.formats import QUANTIZED
from nkern.matrices import Quantized
from nkern.models.files.checkpoints import FLOATS, Checkpoint
from nkern.models.files.tensors import Joined, Kept, Source
from nkern.ops import matrix_files

VERSION_KEY = "nkern.model.version"

_VERSION = "1"
_INDEX_KEY, _CHECKSUM_KEY, _TEXT = "nkern.model", "nkern.crc32", "text/"


def write(path: str, source: Source, kept: Kept) -> None:
    tensors = {_TEXT + file: np.frombuffer(data, np.uint8) for file, data in source.text.items()}
    matrices = {}
    for names, tensor in kept.tensors.items():
        key = "+".join(names)
        if isinstance(tensor, Quantized):
            matrices[key] = matrix_files.description(tensor)
            tensors |= matrix_files.tensors_of(key, tensor)
        else:
            tensors[key] = np.ascontiguousarray(nk.to_numpy(tensor))
    index = {"kind": source.kind, "settings": source.settings, "dtype": source.dtype, "shapes": kept.shapes}
    checksums = {name: _checksum(tensor) for name, tensor in tensors.items()}
    listing = json.dumps(index | {"matrices": matrices, "crc32": checksums})
    metadata = {VERSION_KEY: _VERSION, _INDEX_KEY: listing, _CHECKSUM_KEY: f"{zlib.crc32(listing.encode()):08x}"}
    matrix_files.write_safely("save", path, tensors, metadata)


def source_of(path: str, metadata: Mapping[str, str]) -> Source:
    if (version := metadata[VERSION_KEY]) != _VERSION:
        raise ValueError(f"load: {path} has format version {version}, expected {_VERSION}; a newer nkern may read it")
    listing = metadata.get(_INDEX_KEY, "")
    if not listing or metadata.get(_CHECKSUM_KEY) != f"{zlib.crc32(listing.encode()):08x}":
        raise ValueError(f"load: {path} is damaged: its index does not match its checksum")
    index = json.loads(listing)
    tensors = _Saved(path, index)
    text = {name.removeprefix(_TEXT): tensors[name].tobytes() for name in index["crc32"] if name.startswith(_TEXT)}
    return Source(path, index["kind"], index["settings"], lambda: tensors, text, index["dtype"])


class _Saved(Joined):
    def __init__(self, path: str, index: Mapping[str, Any]) -> None:
        self._file = Checkpoint(path, (*FLOATS, "U8"))
        self._matrices, self._checksums = index["matrices"], index["crc32"]
        if stray := self._file.keys() ^ self._checksums.keys():
            raise ValueError(f"load: {path} is damaged: the tensor {min(stray)} is missing, or not in its index")
        shapes = {name: tuple(shape) for name, shape in index["shapes"].items()}
        super().__init__(shapes, [key.split("+") for key in self._matrices])

    def __getitem__(self, name: str) -> Any:
        if _checksum(tensor := self._file[name]) != self._checksums[name]:
            raise ValueError(f"load: {self._file.path} is damaged: the tensor {name} does not match its checksum")
        return tensor

    def quantized(self, run: Sequence[str]) -> Any:
        entry = self._matrices[key := "+".join(run)]
        parts = [self[f"{key}.{part.name}"] for part in QUANTIZED[entry["format"]].parts]
        return matrix_files.assembled(entry, parts)


def _checksum(tensor: np.ndarray) -> int:
    return zlib.crc32(tensor.reshape(-1).view(np.uint8).data)
