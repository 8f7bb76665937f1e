"""Quantised matrices: a few arrays on one device, which `linear` reads as they are. Pickles name this module."""

import math
import numbers
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

from nkern.arrays import adapters, transfer
from nkern.core import registry
from nkern.core.strides import Strided
from nkern.errors import DeviceError, DTypeError, ShapeError
from nkern.ir.formats import INT8, NF4, Format


class Quantized:
    """What the formats share."""

    _FORMAT: ClassVar[Format]
    """Its parts are fields."""

    codes: Any
    shape: tuple[int, int]

    def __post_init__(self) -> None:
        subject = type(self).__name__
        layouts = {
            name: adapters.layout_of(getattr(self, name), f"{subject}: {name}") for name, *_ in self._FORMAT.parts
        }
        for name, layout in layouts.items():
            if layout.device is not layouts["codes"].device:
                raise DeviceError(f"{subject}: {name} is on {layout.device} but codes is on {layouts['codes'].device}")
        self._check(f"{subject}: ", dict(layouts), *self._sizes)

    @property
    def nbytes(self) -> int:
        """The memory that the matrix takes."""
        return sum(math.prod(shape) * part.dtype.itemsize for part, shape in self._FORMAT.shapes(*self._sizes).items())

    @property
    def device(self) -> str:
        return transfer.device_of(self.codes)

    def to(self, device: str) -> Self:
        """The same matrix on `device`: itself if it is there already, and otherwise one made of `nkern.Array`s."""
        if registry.resolve(device).name == self.device:
            return self
        moved = {name: transfer.asarray(getattr(self, name), device=device) for name, *_ in self._FORMAT.parts}
        return replace(self, **moved)  # type: ignore[type-var]

    def __repr__(self) -> str:
        return f"{type(self).__name__}(shape={self.shape}, nbytes={self.nbytes}, device={self.device!r})"

    @property
    def _arrays(self) -> tuple[Any, ...]:
        return tuple(getattr(self, name) for name, *_ in self._FORMAT.parts)

    @property
    def _sizes(self) -> tuple[int, int, int]:
        """N, K and the block size."""
        return *self.shape, getattr(self, "block_size", 1)

    @classmethod
    def _check(cls, prefix: str, parts: dict[str, Strided], rows: int, columns: int, block_size: int) -> None:
        for (name, dtype, _), shape in cls._FORMAT.shapes(rows, columns, block_size).items():
            if parts[name].dtype != dtype:
                raise DTypeError(f"{prefix}{name} is {parts[name].dtype}, expected {dtype}")
            if parts[name].shape != shape:
                raise ShapeError(
                    f"{prefix}{name} has shape {parts[name].shape}, expected {shape} for a {rows} x {columns} matrix"
                )


@dataclass(frozen=True, eq=False, repr=False)
class Int8Matrix(Quantized):
    """An (N, K) matrix at a byte a weight: `W[n, k] = codes[n, k] / 255 * ry[n] * rx[k] + my[n] + mx[k]`.

    `codes` is uint8 (N, K); `mx` and `rx` are float32 (K,); `my` and `ry` are float32 (N,).

    >>> nk.quantize_int8(np.ones((4, 64), np.float32))
    Int8Matrix(shape=(4, 64), nbytes=800, device='cpu')
    """

    _FORMAT = INT8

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

    _FORMAT = NF4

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


FORMATS: tuple[type[Quantized], ...] = (Int8Matrix, NF4Matrix)


def checked_block_size(block_size: Any, subject: str) -> int:
    if not _is_count(block_size) or block_size == 0:
        raise ValueError(f"{subject}: block_size is {block_size!r}, expected a positive integer")
    return int(block_size)


def _is_count(value: Any) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool) and int(value) >= 0
