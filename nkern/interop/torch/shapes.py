"""Shape functions: from a call's arguments by name, its results without their values.

Sizes may be symbolic. They check nothing, as the op itself does when the graph runs.
"""

from collections.abc import Callable
from typing import Any

import torch

ShapeFunction = Callable[..., Any]


def like(*primals: str) -> ShapeFunction:
    """A result for each of these arguments, with its shape and dtype. An `out_dtype` is for the first."""

    def results(out_dtype: torch.dtype | None = None, **arguments: Any) -> Any:
        first, *rest = (arguments[name] for name in primals)
        others = [x if x is None else x.new_empty(x.shape) for x in rest]
        y = first.new_empty(first.shape, dtype=out_dtype)
        return (y, *others) if others else y

    return results


def broadcast(a: torch.Tensor, b: torch.Tensor, **_: Any) -> torch.Tensor:
    return a.new_empty(torch.broadcast_shapes(a.shape, b.shape))


def summed(x: torch.Tensor, axis: list[int] | None, keepdims: bool, out_dtype: torch.dtype | None) -> torch.Tensor:
    axes = range(x.ndim) if axis is None else [each % x.ndim for each in axis]
    shape = [1 if each in axes else size for each, size in enumerate(x.shape) if keepdims or each not in axes]
    return x.new_empty(shape, dtype=out_dtype)


def linear(x: torch.Tensor, weight: torch.Tensor, out_dtype: torch.dtype | None, **_: Any) -> torch.Tensor:
    return x.new_empty((*x.shape[:-1], weight.shape[0]), dtype=out_dtype)


def matmul(a: torch.Tensor, b: torch.Tensor, out_dtype: torch.dtype | None) -> torch.Tensor:
    batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    return a.new_empty((*batch, a.shape[-2], b.shape[-1]), dtype=out_dtype)
