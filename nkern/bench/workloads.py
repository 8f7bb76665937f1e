"""The calls that `nkern bench`, the asv suite and the comparison with torch all time."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from nkern.arrays.adapters import AnyArray

Call = Callable[..., Any]

_HEAD_SIZE = 64
_MOST_CHANNELS = 32


@dataclass(frozen=True)
class Inputs:
    """Every argument that a workload may take. The first four are (rows, width)."""

    x: AnyArray
    other: AnyArray
    grad: AnyArray
    probabilities: AnyArray
    weight: AnyArray
    bias: AnyArray
    indices: AnyArray

    @property
    def heads(self) -> int:
        """How many attention heads a row holds: one, if they do not fill it."""
        count, left = divmod(self.x.shape[1], _HEAD_SIZE)
        return 1 if left else count

    @property
    def channels(self) -> int:
        width = self.x.shape[1]
        return max(count for count in range(1, min(_MOST_CHANNELS, math.isqrt(width)) + 1) if width % count == 0)

    def images(self, rows: AnyArray) -> AnyArray:
        """Each row as one group of channels and their pixels."""
        return rows.reshape(len(rows), self.channels, -1)

    def pixels(self, rows: AnyArray) -> AnyArray:
        """Each row as pixels and their channels."""
        return rows.reshape(len(rows), -1, self.channels)

    def channels_last(self, rows: AnyArray) -> AnyArray:
        pixels = self.pixels(rows)
        return getattr(pixels, "permute", pixels.transpose)(0, 2, 1)

    def halves(self, rows: AnyArray) -> tuple[AnyArray, AnyArray]:
        half = self.x.shape[1] // 2
        return rows[..., :half], rows[..., half : 2 * half]

    def by_channel(self) -> tuple[AnyArray, AnyArray]:
        return self.weight[: self.channels], self.bias[: self.channels]

    def converted(self, convert: Callable[[AnyArray], AnyArray]) -> "Inputs":
        return Inputs(**{name: convert(array) for name, array in vars(self).items()})


@dataclass(frozen=True)
class Workload:
    name: str
    family: str
    passes: float
    """How many arrays of the input's size the op must read or write."""
    call: Callable[[Any, Inputs], Any]
    """Takes nkern, or anything with its functions, such as `nkern.reference`."""

    @property
    def backward(self) -> bool:
        return self.name.endswith("_bwd")

    @property
    def sees_rows(self) -> bool:
        """Whether the width matters. To the other ops a contiguous array is one run of elements."""
        return self.family in ("norm", "softmax", "reduction", "lookup", "layout")

    def bind(self, ops: Any, inputs: Inputs) -> Call:
        """The call with its arguments already worked out, so that only the op is timed."""
        return self.call(_Deferred(ops), inputs)


class _Deferred:
    def __init__(self, ops: Any) -> None:
        self._ops = ops

    def __getattr__(self, name: str) -> Call:
        return partial(partial, getattr(self._ops, name))


def _activation(name: str, op: str = "", **options: str) -> list[Workload]:
    forward, backward = op or name, f"{op or name}_bwd"
    return [
        Workload(name, "activation", 2, lambda nk, a: getattr(nk, forward)(a.x, **options)),
        Workload(f"{name}_bwd", "activation", 3, lambda nk, a: getattr(nk, backward)(a.grad, a.x, **options)),
    ]


def _gate(name: str, op: str = "", **options: str) -> list[Workload]:
    forward, backward = op or name, f"{op or name}_bwd"
    return [
        Workload(name, "gate", 3, lambda nk, a: getattr(nk, forward)(a.x, a.other, **options)),
        Workload(f"{name}_bwd", "gate", 5, lambda nk, a: getattr(nk, backward)(a.grad, a.x, a.other, **options)),
    ]


_TABLE = [
    Workload("rms_norm", "norm", 2, lambda nk, a: nk.rms_norm(a.x, a.weight)),
    Workload("rms_norm_residual", "norm", 3, lambda nk, a: nk.rms_norm_residual(a.x, a.other, a.weight)),
    Workload("fused_add_rms_norm", "norm", 4, lambda nk, a: nk.fused_add_rms_norm(a.x, a.other, a.weight)),
    Workload("layer_norm", "norm", 2, lambda nk, a: nk.layer_norm(a.x, a.weight, a.bias)),
    Workload("fused_add_layer_norm", "norm", 4, lambda nk, a: nk.fused_add_layer_norm(a.x, a.other, a.weight, a.bias)),
    Workload("group_norm", "norm", 2, lambda nk, a: nk.group_norm(a.images(a.x), 1, *a.by_channel())),
    Workload("group_norm_heads", "norm", 2, lambda nk, a: nk.group_norm(a.x, a.heads, a.weight, a.bias)),
    Workload("rms_norm_bwd", "norm", 3, lambda nk, a: nk.rms_norm_bwd(a.grad, a.x, a.weight)),
    Workload(
        "fused_add_rms_norm_bwd",
        "norm",
        4,
        lambda nk, a: nk.fused_add_rms_norm_bwd(a.grad, a.x, a.weight, grad_pre_norm=a.other),
    ),
    Workload("layer_norm_bwd", "norm", 3, lambda nk, a: nk.layer_norm_bwd(a.grad, a.x, a.weight, a.bias)),
    Workload(
        "fused_add_layer_norm_bwd",
        "norm",
        4,
        lambda nk, a: nk.fused_add_layer_norm_bwd(a.grad, a.x, a.weight, a.bias, grad_pre_norm=a.other),
    ),
    Workload(
        "group_norm_bwd",
        "norm",
        3,
        lambda nk, a: nk.group_norm_bwd(a.images(a.grad), a.images(a.x), 1, *a.by_channel()),
    ),
    Workload(
        "group_norm_heads_bwd", "norm", 3, lambda nk, a: nk.group_norm_bwd(a.grad, a.x, a.heads, a.weight, a.bias)
    ),
    Workload("softmax", "softmax", 2, lambda nk, a: nk.softmax(a.x)),
    Workload("softmax_masked", "softmax", 2, lambda nk, a: nk.softmax(a.x, scale=0.125, mask=a.bias)),
    Workload("softmax_bwd", "softmax", 3, lambda nk, a: nk.softmax_bwd(a.grad, a.probabilities)),
    Workload("sum", "reduction", 1, lambda nk, a: nk.sum(a.x, -1, keepdims=True)),
    Workload("sum_columns", "reduction", 1, lambda nk, a: nk.sum(a.grad, 0)),
    Workload("take", "lookup", 2, lambda nk, a: nk.take(a.x, a.indices)),
    Workload("rms_norm_pitched", "layout", 1, lambda nk, a: nk.rms_norm(a.halves(a.x)[0], a.halves(a.weight)[0])),
    Workload("silu_mul_pitched", "layout", 1.5, lambda nk, a: nk.silu_mul(*a.halves(a.x))),
    Workload("softmax_channels", "layout", 2, lambda nk, a: nk.softmax(a.images(a.x), axis=1)),
    Workload("softmax_pixels", "layout", 2, lambda nk, a: nk.softmax(a.pixels(a.x), axis=1)),
    Workload(
        "softmax_pixels_bwd",
        "layout",
        3,
        lambda nk, a: nk.softmax_bwd(a.pixels(a.grad), a.pixels(a.probabilities), axis=1),
    ),
    Workload(
        "group_norm_channels_last", "layout", 2, lambda nk, a: nk.group_norm(a.channels_last(a.x), 1, *a.by_channel())
    ),
    *_activation("relu"),
    *_activation("sigmoid"),
    *_activation("tanh"),
    *_activation("silu"),
    *_activation("squared_relu"),
    *_activation("gelu"),
    *_activation("gelu_tanh", "gelu", approximate="tanh"),
    *_activation("leaky_relu"),
    *_activation("elu"),
    *_gate("silu_mul"),
    *_gate("gelu_mul"),
    *_gate("gelu_tanh_mul", "gelu_mul", approximate="tanh"),
    *_gate("relu_mul"),
    *_gate("sigmoid_mul"),
    Workload("add", "elementwise", 3, lambda nk, a: nk.add(a.x, a.other)),
    Workload("mul", "elementwise", 3, lambda nk, a: nk.mul(a.x, a.other)),
    Workload("blend", "elementwise", 3, lambda nk, a: nk.blend(a.x, a.other, 0.75, 0.25)),
    Workload("copy", "elementwise", 2, lambda nk, a: nk.copy(a.x)),
]

WORKLOADS = {workload.name: workload for workload in _TABLE}
