"""The forms in which RWKV's layers keep their weights."""

from collections.abc import Iterable
from typing import Any

import numpy as np

import nkern as nk
from nkern.core.dtypes import DTypeLike
from nkern.models import moves
from nkern.models.rwkv.config import Config
from nkern.models.weights import Weights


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


def stack(weights: Weights, names: list[str]) -> Stack:
    names = [f"{name}.weight" for name in names]
    if weights.quantize or weights.is_quantized(names[0]):
        return Stack([weights.matrix(name) for name in names])
    return Stack(weights.dense(names).reshape(len(names), *weights.shape(names[0])))


def norm(weights: Weights, name: str) -> tuple[nk.Array, nk.Array]:
    return weights.put(weights.host(f"{name}.weight")), weights.put(weights.host(f"{name}.bias"))


def mixes(weights: Weights, config: Config, letters: Iterable[str]) -> nk.Array:
    """The share of the current token. From version 6 a file holds that of the previous one."""
    found = np.array([weights.host(config.mix_stem + letter) for letter in letters])
    return weights.put(1 - found if config.version >= 6 else found)


def transposed(weights: Weights, name: str, out: nk.Array | None = None) -> nk.Array:
    """An adapter's matrix, or a stack of them. Files hold these as (K, N), but products are fastest on (N, K)."""
    matrix = nk.asarray(weights.read(name), device=weights.device)
    *batch, depth, columns = matrix.shape
    axes = *range(len(batch)), -1, -2
    turned = weights.empty((*batch, columns, depth)) if out is None else out[:columns, :depth]
    weights.keep(name, turned.transpose(axes))
    return moves.copy(matrix.transpose(axes), turned)
