"""GGUF files, whole or in parts."""

import math
import mmap
import os
from typing import Any, NamedTuple

import numpy as np

from nkern.arrays import transfer
from nkern.arrays.array import Array
from nkern.core import registry
from nkern.core.strides import Shape
from nkern.matrices import BlockMatrix

__all__ = ["load_gguf"]


class Stored(NamedTuple):
    """A tensor that is still in its file."""

    format: str | None
    """None if it is dense."""
    shape: Shape
    data: np.ndarray
    """Mapped, and read-only. Blocks are uint8 (rows, bytes a row)."""
    mapping: Any

    def to(self, device: str) -> Array | BlockMatrix:
        """On the CPU a dense one stays mapped."""
        moved = (
            BlockMatrix(self.data, self.format).to(device)
            if self.format
            else transfer.asarray(self.data, device=device)
        )
        self.release()
        return moved

    def release(self) -> None:
        """The pages of the file that have been read count no longer in this process's memory."""
        if hasattr(mmap, "MADV_DONTNEED"):
            self.mapping.madvise(mmap.MADV_DONTNEED)


def load_gguf(
    path: str | os.PathLike[str], *, device: str = "cpu"
) -> tuple[dict[str, Array | BlockMatrix], dict[str, Any]]:
    """A GGUF file's tensors, on `device`, and its metadata as plain Python values. Name the first part of a split file.

    A quantised tensor is a `BlockMatrix`, with all its leading axes as rows. Any other is an `nkern.Array`, which on
    the CPU is a read-only view of the file. A file that is cut short, is not GGUF or has a tensor of a type that nkern
    does not read is a `ValueError`, before any tensor is loaded.

    >>> import gguf, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     writer = gguf.GGUFWriter(f"{folder}/model.gguf", "llama")
    ...     writer.add_tensor("head", np.zeros((4, 34), np.uint8), raw_dtype=gguf.GGMLQuantizationType.Q8_0)
    ...     writer.write_header_to_file(); writer.write_kv_data_to_file(); writer.write_tensors_to_file()
    ...     writer.close()
    ...     nk.load_gguf(f"{folder}/model.gguf")
    ({'head': BlockMatrix(format='q8_0', shape=(4, 32), nbytes=136, device='cpu')}, {'general.architecture': 'llama'})
    """
    device = registry.resolve(device).name
    tensors, metadata = read(path)
    return {name: tensor.to(device) for name, tensor in tensors.items()}, metadata


def read(path: str | os.PathLike[str], caller: str = "load_gguf") -> tuple[dict[str, Stored], dict[str, Any]]:
    """The tensors of all the file's parts, checked but not yet read, and the first part's metadata."""
    path = part = os.fsdecode(path)
    try:
        tensors, metadata = _read_part(path)
        for number, part in enumerate(_later_parts(path, metadata), 1):
            more, own = _read_part(part)
            if (place := (own.get("split.no"), own.get("split.count"))) != (number, metadata["split.count"]):
                raise ValueError(f"its split.no and split.count are {place}, which its name contradicts")
            if twice := more.keys() & tensors.keys():
                raise ValueError(f"tensor {min(twice)!r} is in an earlier part too")
            tensors |= more
        part = path
        if (count := metadata.get("split.tensors.count", len(tensors))) != len(tensors):
            raise ValueError(f"its parts hold {len(tensors)} tensors, expected {count}")
    except (ValueError, KeyError, RecursionError) as error:
        raise ValueError(f"{caller}: cannot read {part}: {error}") from None
    return tensors, metadata


def _read_part(path: str) -> tuple[dict[str, Stored], dict[str, Any]]:
    from nkern.ops.gguf_reader import DENSE, Reader

    reader, tensors = Reader(path), {}
    for tensor in reader.tensors:
        kind, shape, data = tensor.tensor_type.name.lower(), tuple(tensor.shape.tolist()[::-1]), tensor.data
        data = data.view(DENSE[kind]) if kind in DENSE else data.reshape(math.prod(shape[:-1]), data.shape[-1])
        tensors[tensor.name] = Stored(None if kind in DENSE else kind, shape, data, reader.data.base)
    return tensors, reader.metadata


def _later_parts(path: str, metadata: dict[str, Any]) -> list[str]:
    """Their names count from 1, and `split.no` from 0."""
    count, number = metadata.get("split.count", 0), metadata.get("split.no", 0)
    if not (isinstance(count, int) and isinstance(number, int) and 0 <= count < 1 << 16):
        raise ValueError(f"its split.no and split.count are {number!r} and {count!r}, expected integers of 16 bits")
    if count <= 1:
        return []
    ending = f"-00001-of-{count:05}.gguf"
    if number or not path.endswith(ending):
        raise ValueError(f"it is part {number + 1} of {count}, expected the first, with a name that ends in {ending}")
    return [f"{path.removesuffix(ending)}-{later:05}-of-{count:05}.gguf" for later in range(2, count + 1)]
