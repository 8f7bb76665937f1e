"""Arithmetic, sums, copies and look-ups."""

from typing import Any

import numpy as np

from nkern.reference.base import Array, wide
from nkern.reference.matmul import dequantize


def add(a: Array, b: Array | float) -> Array:
    return wide(a) + wide(b)


def mul(a: Array, b: Array | float) -> Array:
    return wide(a) * wide(b)


def blend(a: Array, b: Array, alpha: float, beta: float) -> Array:
    return alpha * wide(a) + beta * wide(b)


def sum(x: Array, axis: int | tuple[int, ...] | None = None, keepdims: bool = False) -> Array:
    return np.asarray(wide(x).sum(axis, keepdims=keepdims))


def copy(x: Array) -> Array:
    return wide(x)


def take(table: Any, indices: Any) -> Array:
    return wide((dequantize(table) if hasattr(table, "codes") else table)[np.asarray(indices, np.int64)])
