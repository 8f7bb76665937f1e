"""A source's tensors, one at a time, as the layers want them on their device."""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from tqdm import tqdm

import nkern as nk
from nkern.core import registry
from nkern.core.dtypes import FLOAT32, DType, DTypeLike, as_dtype
from nkern.core.strides import Shape
from nkern.models import checks, moves
from nkern.models.arena import Arena
from nkern.models.files.tensors import Kept, Tensors
from nkern.ops.checks import compatible_dtypes
from nkern.ops.quantize import QUANTIZERS


@dataclass(frozen=True)
class Weights:
    """Names are taken under `prefix`. Vectors become float32, and matrices `dtype`."""

    tensors: Tensors
    shapes: Mapping[str, Shape]
    """Of those that the model has."""
    stored: Callable[[str], str]
    """The source's name for each."""
    device: str
    dtype: DType
    quantize: str | None
    kept: Kept
    arena: Arena
    advance: Callable[[int], object]
    """Is told the size of each tensor that is read."""
    prefix: str = ""

    def under(self, prefix: str) -> Self:
        return replace(self, prefix=f"{self.prefix}{prefix}.")

    def has(self, name: str) -> bool:
        return self.prefix + name in self.shapes

    def is_quantized(self, name: str) -> bool:
        return self.tensors.is_quantized(self._stored(name))

    def shape(self, name: str) -> Shape:
        return self.shapes[self.prefix + name]

    def read(self, name: str) -> nk.Array:
        """It may lie in a file's mapping."""
        self.advance(math.prod(self.shape(name)))
        return nk.asarray(self.tensors[self._stored(name)]).reshape(self.shape(name))

    def keep(self, name: str, tensor: Any) -> None:
        self.kept.tensors[(self._stored(name),)] = tensor

    def host(self, name: str) -> np.ndarray:
        """A vector, for arithmetic that is done once."""
        self.keep(name, vector := np.array(nk.to_numpy(self.read(name))))
        return vector.astype(np.float64).ravel()

    def put(self, values: Any) -> nk.Array:
        return nk.asarray(np.array(values, np.float32), device=self.device)

    def empty(self, shape: Shape) -> nk.Array:
        if self.device == "cpu":
            return self.arena.empty(shape, self.dtype)
        return nk.empty(shape, dtype=self.dtype, device=self.device)

    def dense(self, names: Sequence[str]) -> nk.Array:
        """These matrices, one above another."""
        joined = self._joined(names, lambda shape, _: self.empty(shape))
        for name, rows in self._spans(names):
            self.keep(name, joined[rows])
        return joined

    def matrix(self, name: str) -> Any:
        (matrix,) = self.matrices([name])
        return matrix

    def matrices(self, names: Sequence[str]) -> list[Any]:
        """The same, quantised as they are stored or as was asked. Those of different formats cannot be joined."""
        own = {self._stored(name): name for name in names}
        return [self._matrix([own[name] for name in run], tuple(run)) for run in self.tensors.runs(list(own))]

    def _matrix(self, names: list[str], stored: tuple[str, ...]) -> Any:
        if self.is_quantized(names[0]):
            if self.quantize:
                raise ValueError(f"load: quantize is given, expected None, as {stored[0]} is quantised already")
            matrix = self.tensors.quantized(stored).to(self.device)
            self.advance(math.prod(matrix.shape))
        elif self.quantize:
            whole = self._as_stored(names)
            try:
                matrix = nk.quantize(whole, self.quantize)
            except ValueError as error:
                raise ValueError(f"load: {' or '.join(stored)} cannot be quantised: {error}") from None
        else:
            return self.dense(names)
        if self.device == "cpu":
            matrix = matrix._with([self.arena.holding(part) for part in matrix._arrays])
        self.kept.tensors[stored] = matrix
        return matrix

    def _as_stored(self, names: Sequence[str]) -> nk.Array:
        if len(names) == 1:
            return nk.asarray(self.read(names[0]), device=self.device)
        return self._joined(names, lambda shape, dtype: nk.empty(shape, dtype=dtype, device=self.device))

    def _joined(self, names: Sequence[str], empty: Callable[[Shape, DType], nk.Array]) -> nk.Array:
        """`empty` is given the dtype of the first."""
        joined, shape = None, (sum(self.shape(name)[0] for name in names), self.shape(names[0])[1])
        for name, rows in self._spans(names):
            part = self.read(name)
            if joined is None:
                joined = empty(shape, part.dtype)
            moves.copy(part, joined[rows])
        assert joined is not None
        return joined

    def _spans(self, names: Sequence[str]) -> Iterator[tuple[str, slice]]:
        stop = 0
        for name in names:
            yield name, slice(stop, stop := stop + self.shape(name)[0])

    def _stored(self, name: str) -> str:
        return self.stored(self.prefix + name)


def checked_options(device: str, dtype: DTypeLike, quantize: str | None) -> tuple[str, DType | None]:
    """Before anything large is fetched."""
    if quantize not in (None, *QUANTIZERS):
        raise ValueError(f"load: quantize is {quantize!r}, expected None or one of {', '.join(QUANTIZERS)}")
    return registry.resolve(device).name, None if dtype is None else matrix_dtype(dtype, "load: dtype")


def matrix_dtype(spec: DTypeLike, subject: str) -> DType:
    return as_dtype(spec, subject, compatible_dtypes(FLOAT32))


@contextlib.contextmanager
def reading(
    tensors: Tensors, shapes: Mapping[str, Shape], device: str, dtype: DType, quantize: str | None,
    stored: Callable[[str], str] = str,
) -> Iterator[Weights]:  # fmt: skip
    """On a terminal, a bar shows the progress."""
    total = sum(map(math.prod, shapes.values()))
    bar = tqdm(total=total, desc="Loading", unit=" weights", unit_scale=True, leave=False, disable=None)
    with bar, checks.unrecorded():
        kept = Kept({stored(name): shape for name, shape in shapes.items()}, {})
        yield Weights(tensors, shapes, stored, device, dtype, quantize, kept, Arena(), bar.update)
