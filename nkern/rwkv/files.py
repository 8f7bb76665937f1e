"""Checkpoint files, read a tensor at a time."""

import os
import pickle
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import safetensors

from nkern.strides import Shape

_MAPPINGS = 16  # Pages that were read stay resident until the file is mapped afresh, which happens this often.
_ZIP, _PICKLE = b"PK\x03\x04", b"\x80\x02"

Opened = tuple[dict[str, Shape], Callable[[str], Any]]
"""Each tensor's shape, and a function that reads one."""


class Checkpoint(Mapping[str, Any]):
    """The tensors of a .safetensors or .pth file. One may lie in the file's mapping, so copy what is to be kept."""

    def __init__(self, path: str) -> None:
        with open(path, "rb") as file:
            start = file.read(9)
        if start[8:] == b"{":
            self._open = lambda: _open_safetensors(path)
        elif start.startswith((_ZIP, _PICKLE)):
            self._open = lambda: _open_torch(path, mapped=start.startswith(_ZIP))
        else:
            cause = "is cut short" if len(start) < 9 else "is neither a .safetensors nor a .pth file"
            raise ValueError(f"rwkv.load: {path} {cause}, expected an RWKV checkpoint")
        self.shapes, self._read = self._open()
        # torch's oldest format cannot be mapped, so it is read just once.
        self._budget = os.path.getsize(path) / (1 if start.startswith(_PICKLE) and start[8:] != b"{" else _MAPPINGS)
        self._resident = 0

    def __getitem__(self, name: str) -> Any:
        if name not in self.shapes:
            raise KeyError(name)
        if self._resident > self._budget:
            self._resident, self._read = 0, self._open()[1]
        tensor = self._read(name)
        self._resident += tensor.nbytes
        return tensor

    def __iter__(self) -> Iterator[str]:
        return iter(self.shapes)

    def __len__(self) -> int:
        return len(self.shapes)


def _open_safetensors(path: str) -> Opened:
    try:
        file: Any = safetensors.safe_open(path, "numpy")
    except safetensors.SafetensorError as error:
        raise ValueError(f"rwkv.load: {path} is cut short or damaged ({error})") from None

    def read(name: str) -> Any:
        if (dtype := file.get_slice(name).get_dtype()) not in ("F64", "F32", "F16", "BF16"):
            raise ValueError(f"rwkv.load: {name} in {path} is {dtype}, expected float32, float16 or bfloat16")
        return file.get_tensor(name)

    names = file.keys()
    return {name: tuple(file.get_slice(name).get_shape()) for name in names}, read


def _open_torch(path: str, mapped: bool) -> Opened:
    try:
        import torch
    except ImportError as error:
        raise ImportError(f"rwkv.load: {path} is a .pth file, which needs PyTorch: pip install torch") from error
    try:
        contents = torch.load(path, map_location="cpu", weights_only=True, mmap=mapped)
    except pickle.UnpicklingError as error:
        raise ValueError(f"rwkv.load: {path} is damaged or holds more than tensors, expected only weights") from error
    except (RuntimeError, OSError, EOFError, LookupError, ValueError) as error:
        raise ValueError(f"rwkv.load: {path} is cut short or damaged ({str(error).partition('. ')[0]})") from error
    entries = contents.items() if isinstance(contents, Mapping) else ()
    tensors = {name: value for name, value in entries if isinstance(name, str) and isinstance(value, torch.Tensor)}
    return {name: tuple(tensor.shape) for name, tensor in tensors.items()}, tensors.__getitem__
