"""Checkpoint files, read a tensor at a time."""

import math
import pickle
import zipfile
from collections.abc import Callable, Mapping
from typing import Any

import safetensors
from tqdm import tqdm

from nkern.core.strides import Shape
from nkern.models.files.tensors import Tensors

FLOATS = "F64", "F32", "F16", "BF16"

_ZIP, _PICKLE = b"PK\x03\x04", b"\x80\x02"
_CHECKED_BYTES = 2**20

Opened = tuple[dict[str, Shape], Callable[[str], Any]]
"""Each tensor's shape, and a function that reads one."""


class Checkpoint(Tensors):
    """The tensors of a .safetensors or .pth file."""

    def __init__(self, path: str, dtypes: tuple[str, ...] = FLOATS) -> None:
        """`dtypes` are those that a .safetensors file may have."""
        with open(path, "rb") as file:
            start = file.read(9)
        self.path, self.is_safetensors, mapped = path, start[8:] == b"{", True
        if self.is_safetensors:
            self._open = lambda: _open_safetensors(path, dtypes)
        elif start.startswith((_ZIP, _PICKLE)):
            # torch cannot map its oldest format, and would take a compressed record's bytes for the tensor's.
            mapped = start.startswith(_ZIP) and all(r.compress_type == zipfile.ZIP_STORED for r in _checked(path))
            self._open = lambda: _open_torch(path, mapped)
        else:
            cause = "is cut short" if len(start) < 9 else "is neither a .safetensors nor a .pth file"
            raise ValueError(f"load: {path} {cause}, expected a model's weights")
        self._read: Callable[[str], Any] | None
        self.shapes, self._read = self._open()
        # At most half the bytes of the largest tensor.
        self._resident, self._budget = 0, max(map(math.prod, self.shapes.values()), default=0) if mapped else math.inf

    def __getitem__(self, name: str) -> Any:
        if name not in self.shapes:
            raise KeyError(name)
        self._read = self._read or self._open()[1]
        tensor = self._read(name)
        self._resident += tensor.nbytes
        if self._resident > self._budget:
            self.release()
        return tensor

    def metadata(self) -> dict[str, str]:
        return (self.is_safetensors and safetensors.safe_open(self.path, "numpy").metadata()) or {}

    def release(self) -> None:
        """Pages that were read stay resident until the file is mapped afresh."""
        if self._budget < math.inf:
            self._resident, self._read = 0, None


def _open_safetensors(path: str, dtypes: tuple[str, ...]) -> Opened:
    try:
        file: Any = safetensors.safe_open(path, "numpy")
    except safetensors.SafetensorError as error:
        raise _damaged(path, error) from None

    def read(name: str) -> Any:
        if (dtype := file.get_slice(name).get_dtype()) not in dtypes:
            raise _not_floats(path, name, dtype)
        return file.get_tensor(name)

    names = file.keys()
    return {name: tuple(file.get_slice(name).get_shape()) for name in names}, read


def _checked(path: str) -> list[zipfile.ZipInfo]:
    """A .pth's records, having checked their CRCs, which torch does not."""
    try:
        with zipfile.ZipFile(path) as archive:
            records = archive.infolist()
            if any(record.CRC for record in records):  # torch can be told to write none.
                for record in tqdm(records, desc="Checking", unit=" records", leave=False, disable=None):
                    with archive.open(record) as contents:
                        while contents.read(_CHECKED_BYTES):
                            pass
    except Exception as error:  # As for torch.load.
        raise _damaged(path, error) from error
    return records


def _open_torch(path: str, mapped: bool) -> Opened:
    try:
        import torch
    except ImportError as error:
        raise ImportError(f"load: {path} is a .pth file, which needs PyTorch: pip install torch") from error
    try:
        contents = torch.load(path, map_location="cpu", weights_only=True, mmap=mapped)
    except pickle.UnpicklingError as error:
        raise ValueError(f"load: {path} is damaged or holds more than tensors, expected only weights") from error
    except Exception as error:  # Damage can lead a parser into an error of any kind.
        raise _damaged(path, error) from error
    entries = contents.items() if isinstance(contents, Mapping) else ()
    tensors = {name: value for name, value in entries if isinstance(name, str) and isinstance(value, torch.Tensor)}

    def read(name: str) -> Any:
        if tensors[name].dtype not in (torch.float64, torch.float32, torch.float16, torch.bfloat16):
            raise _not_floats(path, name, tensors[name].dtype)
        return tensors[name]

    return {name: tuple(tensor.shape) for name, tensor in tensors.items()}, read


def _damaged(path: str, error: Exception) -> ValueError:
    reason = " ".join(str(error).split()).partition(". ")[0] or type(error).__name__
    return ValueError(f"load: {path} is cut short or damaged ({reason})")


def _not_floats(path: str, name: str, dtype: object) -> ValueError:
    return ValueError(f"load: {name} in {path} is {dtype}, expected float32, float16 or bfloat16")
