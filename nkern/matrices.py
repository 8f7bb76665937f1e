"""Quantised matrices: a few arrays on one device, which `linear` reads as they are. Pickles name this module."""

import copy
import math
import numbers
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from nkern.arrays import adapters, transfer
from nkern.arrays.creation import empty
from nkern.core import registry
from nkern.core.dtypes import UINT8
from nkern.core.strides import Strided
from nkern.errors import DeviceError, DTypeError, ShapeError
from nkern.ir import ggml
from nkern.ir.formats import GGML, QUANTIZED, Format


class Quantized:
    """What the formats share."""

    format: str
    codes: Any
    """Each of the format's parts is an attribute."""
    shape: tuple[int, int]

    def __post_init__(self) -> None:
        subject = type(self).__name__
        layouts = {
            name: adapters.layout_of(getattr(self, name), f"{subject}: {name}") for name, *_ in self._format.parts
        }
        for name, layout in layouts.items():
            if layout.device is not layouts["codes"].device:
                raise DeviceError(f"{subject}: {name} is on {layout.device} but codes is on {layouts['codes'].device}")
        check_parts(self._format, f"{subject}: ", dict(layouts), self._sizes)

    @property
    def nbytes(self) -> int:
        """The memory that the matrix takes."""
        return sum(math.prod(shape) * part.dtype.itemsize for part, shape in self._format.shapes(*self._sizes).items())

    @property
    def device(self) -> str:
        return transfer.device_of(self.codes)

    def to(self, device: str) -> Self:
        """The same matrix on `device`: itself if it is there already, and otherwise one made of `nkern.Array`s."""
        if registry.resolve(device).name == self.device:
            return self
        return self._with([transfer.asarray(array, device=device) for array in self._arrays])

    def __repr__(self) -> str:
        return f"{type(self).__name__}(shape={self.shape}, nbytes={self.nbytes}, device={self.device!r})"

    @property
    def _format(self) -> Format:
        return QUANTIZED[self.format]

    @property
    def _arrays(self) -> tuple[Any, ...]:
        return tuple([getattr(self, part.name) for part in self._format.parts])

    @property
    def _sizes(self) -> tuple[int, int, int]:
        """N, K and the block size."""
        return *self.shape, getattr(self, "block_size", 1)

    def _with(self, arrays: Sequence[Any]) -> Self:
        """The same matrix, held in these arrays."""
        other = copy.copy(self)
        vars(other).update(zip((part.name for part in self._format.parts), arrays))
        return other


@dataclass(frozen=True, eq=False, repr=False)
class Int8Matrix(Quantized):
    """An (N, K) matrix at a byte a weight: `W[n, k] = codes[n, k] / 255 * ry[n] * rx[k] + my[n] + mx[k]`.

    `codes` is uint8 (N, K); `mx` and `rx` are float32 (K,); `my` and `ry` are float32 (N,).

    >>> nk.quantize_int8(np.ones((4, 64), np.float32))
    Int8Matrix(shape=(4, 64), nbytes=800, device='cpu')
    """

    format = "int8"

    codes: Any
    mx: Any
    rx: Any
    my: Any
    ry: Any

    def __post_init__(self) -> None:
        shape = adapters.layout_of(self.codes, "Int8Matrix: codes").shape
        if len(shape) != 2:
            raise ShapeError(f"Int8Matrix: codes has shape {shape}, expected 2 axes")
        object.__setattr__(self, "shape", shape)
        super().__post_init__()


@dataclass(frozen=True, eq=False, repr=False)
class NF4Matrix(Quantized):
    """An (N, K) matrix at four bits a weight: one of the 16 NormalFloat levels, times its block's `absmax`.

    `codes` is uint8 (N, ceil(K / 2)), with even columns in the low four bits. `absmax` is float32
    (N, ceil(K / block_size)).

    >>> nk.quantize_nf4(np.ones((4, 64), np.float32))
    NF4Matrix(shape=(4, 64), nbytes=144, device='cpu')
    """

    format = "nf4"

    codes: Any
    absmax: Any
    shape: tuple[int, int]
    block_size: int = 64

    def __post_init__(self) -> None:
        if not (isinstance(self.shape, tuple | list) and len(self.shape) == 2 and all(map(_is_count, self.shape))):
            raise ShapeError(f"NF4Matrix: shape is {self.shape!r}, expected two sizes")
        object.__setattr__(self, "shape", tuple(map(int, self.shape)))
        object.__setattr__(self, "block_size", checked_block_size(self.block_size, "NF4Matrix"))
        super().__post_init__()


@dataclass(frozen=True, init=False, eq=False, repr=False)
class BlockMatrix(Quantized):
    """An (N, K) matrix in one of ggml's formats. It stands for exactly ggml's values.

    `blocks` is uint8 (N, bytes a row), as in a GGUF file, on any device. It is repacked, by way of the host, into new
    arrays on that device. `format` is "q4_0", "q4_1", "q5_0", "q5_1", "q8_0", "iq4_nl", "q4_k", "q5_k" or "q6_k".

    >>> nk.BlockMatrix(np.zeros((4, 36), np.uint8), "q4_0")
    BlockMatrix(format='q4_0', shape=(4, 64), nbytes=144, device='cpu')
    """

    format: str

    def __init__(self, blocks: Any, format: str) -> None:
        if not isinstance(format, str) or format not in GGML:
            raise ValueError(f"BlockMatrix: format is {format!r}, expected one of {', '.join(GGML)}")
        layout, form = adapters.layout_of(blocks, "BlockMatrix: blocks"), GGML[format]
        if layout.dtype != UINT8:
            raise DTypeError(f"BlockMatrix: blocks is {layout.dtype}, expected uint8")
        if len(layout.shape) != 2 or layout.shape[1] % (size := ggml.BLOCKS[format].itemsize):
            raise ShapeError(
                f"BlockMatrix: blocks has shape {layout.shape}, expected rows of whole {format} blocks, "
                f"which have {ggml.BLOCKS[format].itemsize} bytes"
            )
        shapes = form.shapes(layout.shape[0], layout.shape[1] // size * form.grain, form.block_size)
        planes = {part.name: transfer.to_numpy(empty(shape, dtype=part.dtype)) for part, shape in shapes.items()}
        ggml.repack(transfer.to_numpy(blocks), format, planes)
        vars(self).update(vars(self._of(format, list(planes.values()))._beside(blocks)))

    def __repr__(self) -> str:
        return super().__repr__().replace("(", f"(format={self.format!r}, ", 1)

    @property
    def block_size(self) -> int:
        """How many weights share a scale."""
        return self._format.block_size

    def _beside(self, array: Any) -> Self:
        """From NumPy's arrays to the device of `array`, and to tensors if it is one."""
        if adapters.is_tensor(array):
            return self._with([sys.modules["torch"].from_numpy(plane).to(array.device) for plane in self._arrays])
        if isinstance(array, np.ndarray):
            return self
        return self._with([transfer.asarray(plane, device=transfer.device_of(array)) for plane in self._arrays])

    @classmethod
    def _of(cls, format: str, planes: Sequence[Any]) -> Self:
        """From its planes, in the order of the format's parts."""
        matrix, form = object.__new__(cls), GGML[format]
        shape = adapters.layout_of(planes[0], "BlockMatrix: codes").shape
        if len(shape) != 2 or shape[1] * form.codes_per_byte % form.grain:
            raise ShapeError(f"BlockMatrix: codes has shape {shape}, expected rows of whole {format} blocks")
        vars(matrix).update(format=format, shape=(shape[0], shape[1] * form.codes_per_byte))
        matrix = matrix._with(planes)
        matrix.__post_init__()
        return matrix


def check_parts(form: Format, prefix: str, parts: dict[str, Strided], sizes: tuple[int, int, int]) -> None:
    for (name, dtype, _), shape in form.shapes(*sizes).items():
        if parts[name].dtype != dtype:
            raise DTypeError(f"{prefix}{name} is {parts[name].dtype}, expected {dtype}")
        if parts[name].shape != shape:
            raise ShapeError(
                f"{prefix}{name} has shape {parts[name].shape}, expected {shape} for a {sizes[0]} x {sizes[1]} matrix"
            )


def checked_block_size(block_size: Any, subject: str) -> int:
    if not _is_count(block_size) or block_size == 0:
        raise ValueError(f"{subject}: block_size is {block_size!r}, expected a positive integer")
    return int(block_size)


def _is_count(value: Any) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool) and int(value) >= 0
