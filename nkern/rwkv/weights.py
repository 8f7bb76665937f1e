"""A checkpoint's tensors, one at a time, as the layers want them on their device."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

import nkern as nk
from nkern.core.dtypes import DType, DTypeLike
from nkern.core.strides import Shape
from nkern.rwkv.config import Config

QUANTIZERS: dict[str, Callable[[Any], Any]] = {"int8": nk.quantize_int8, "nf4": nk.quantize_nf4}


class Stack:
    """Matrices of one shape, each with an input of its own. Dense ones take one launch together."""

    def __init__(self, matrices: nk.Array | list[Any]) -> None:
        self._count, self._columns = len(matrices), matrices[0].shape[0]
        self._matrices = matrices if isinstance(matrices, list) else matrices.transpose(0, 2, 1)

    def __call__(self, x: nk.Array, dtype: DTypeLike) -> nk.Array:
        """From (G, T, K) to (T, G, N): a token's results lie together, within one WebGPU binding."""
        y = nk.empty((x.shape[1], self._count, self._columns), dtype=dtype, device=x.device)
        if isinstance(self._matrices, list):
            for index, matrix in enumerate(self._matrices):
                nk.linear(x[index], matrix, out=y[:, index])
        else:
            nk.matmul(x, self._matrices, out=y.transpose(1, 0, 2))
        return y


@dataclass(frozen=True)
class Weights:
    """Names are taken under `prefix`. Vectors become float32, and matrices `dtype`."""

    tensors: Mapping[str, Any]
    config: Config
    shapes: Mapping[str, Shape]
    device: str
    dtype: DType
    quantize: str | None
    advance: Callable[[int], object]
    """Is told the size of each tensor that is read."""
    prefix: str = ""

    def under(self, prefix: str) -> "Weights":
        return replace(self, prefix=f"{self.prefix}{prefix}.")

    def has(self, name: str) -> bool:
        return self.prefix + name in self.shapes

    def read(self, name: str) -> nk.Array:
        shape = self.shapes[self.prefix + name]
        self.advance(math.prod(shape))
        return nk.asarray(self.tensors[self.prefix + name]).reshape(shape)

    def host(self, name: str) -> np.ndarray:
        """A vector, for arithmetic that is done once."""
        return nk.to_numpy(self.read(name)).astype(np.float64).ravel()

    def put(self, values: Any) -> nk.Array:
        return nk.asarray(np.array(values, np.float32), device=self.device)

    def norm(self, name: str) -> tuple[nk.Array, nk.Array]:
        return self.put(self.host(f"{name}.weight")), self.put(self.host(f"{name}.bias"))

    def mixes(self, letters: Iterable[str]) -> nk.Array:
        """The share of the current token. From version 6 a file holds that of the previous one."""
        mixes = np.array([self.host(self.config.mix_stem + letter) for letter in letters])
        return self.put(1 - mixes if self.config.version >= 6 else mixes)

    def empty(self, shape: Shape) -> nk.Array:
        return nk.empty(shape, dtype=self.dtype, device=self.device)

    def dense(self, name: str) -> nk.Array:
        matrix = self.read(name)
        return nk.copy(matrix, out=self.empty(matrix.shape))

    def transposed(self, name: str, out: nk.Array | None = None) -> nk.Array:
        """An adapter's matrix, or a stack of them. Files hold these as (K, N), but products are fastest on (N, K)."""
        matrix = nk.asarray(self.read(name), device=self.device)
        *batch, depth, columns = matrix.shape
        turned = matrix.transpose(*range(len(batch)), -1, -2)
        return nk.copy(turned, out=self.empty(turned.shape) if out is None else out[:columns, :depth])

    def matrix(self, name: str) -> Any:
        """One of a layer's large matrices, which are those that may be quantised."""
        if self.quantize is None:
            return self.dense(f"{name}.weight")
        matrix = self.read(f"{name}.weight")
        try:
            return QUANTIZERS[self.quantize](nk.asarray(matrix, device=self.device))
        except ValueError as error:
            raise ValueError(f"rwkv.load: {self.prefix}{name}.weight cannot be quantised: {error}") from None

    def stack(self, names: list[str]) -> Stack:
        if self.quantize:
            return Stack([self.matrix(name) for name in names])
        stack = self.empty((len(names), *self.shapes[f"{self.prefix}{names[0]}.weight"]))
        for index, name in enumerate(names):
            nk.copy(self.read(f"{name}.weight"), out=stack[index])
        return Stack(stack)
