"""The calls on rows and elements that `nkern bench`, the asv suite and the comparison with peers all time.

An op of the families below has a workload as soon as it is public, if its arguments have the usual names.
"""

import inspect
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Any

import nkern

from .timer import AnyArray, Call

_FAMILIES = ("norm", "softmax", "activation", "gate", "elementwise")
"""Modules of `nkern.ops`."""
_INPUT_FOR = {"a": "x", "pre_norm": "x", "b": "other", "residual": "other", "grad_pre_norm": "other"}
"""Arguments that are not named as their `Inputs` are."""
_HEAD_SIZE = 64
TABLE_WIDTH = 64
_MOST_CHANNELS, _GROUPS = 32, 4


@dataclass(frozen=True)
class Inputs:
    """Every argument that a workload may take. The first three are (rows, width)."""

    x: AnyArray
    other: AnyArray
    grad: AnyArray
    weight: AnyArray
    bias: AnyArray
    indices: AnyArray
    cos: AnyArray
    sin: AnyArray
    """float32, (rows, TABLE_WIDTH)."""
    y: AnyArray = None
    """The result of the workload's `forward`, if it has one."""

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

    def halves(self, rows: AnyArray) -> tuple[AnyArray, AnyArray]:
        half = self.x.shape[1] // 2
        return rows[..., :half], rows[..., half : 2 * half]

    def rotary(self, rows: AnyArray, size: int = _HEAD_SIZE, *, heads_first: bool = False) -> tuple[AnyArray, ...]:
        """Each row as a token's heads, or as one if they do not fill it, and the tables that turn them."""
        width = rows.shape[1]
        x, half = rows.reshape(len(rows), -1, width if width % size else size), min(size, width) // 2
        if heads_first:
            x = _permuted(nkern.copy(_permuted(x, 1, 0, 2)), 1, 0, 2)
        return x, self.cos[:, :half], self.sin[:, :half]

    def by_channel(self) -> tuple[AnyArray, AnyArray]:
        return self.weight[: self.channels], self.bias[: self.channels]

    def in_groups(self) -> tuple[Any, ...]:
        """A channels-last group norm's arguments. Each group has only a stretch of a pixel, as in a model."""
        return self.pixels(self.x), math.gcd(self.channels, _GROUPS), *self.by_channel()

    def converted(self, convert: Callable[[AnyArray], AnyArray]) -> "Inputs":
        return Inputs(**{name: convert(array) for name, array in vars(self).items() if array is not None})


def _permuted(x: AnyArray, *order: int) -> AnyArray:
    return getattr(x, "permute", x.transpose)(*order)


@dataclass(frozen=True)
class Workload:
    name: str
    family: str
    call: Callable[[Any, Inputs], Any]
    """Takes nkern, or anything with its functions, such as `nkern.reference`."""
    forward: str | None = None
    """The workload whose result is this one's `y`."""

    @property
    def sees_rows(self) -> bool:
        """Whether the width matters. To the other ops a contiguous array is one run of elements."""
        return self.family not in ("activation", "gate", "elementwise")

    def bind(self, ops: Any, inputs: Inputs) -> Call:
        """The call with its arguments already worked out, so that only the op is timed."""
        return self.call(_Deferred(ops), inputs)


class _Deferred:
    def __init__(self, ops: Any) -> None:
        self._ops = ops

    def __getattr__(self, name: str) -> Call:
        return partial(partial, getattr(self._ops, name))


def _derived(op: str, family: str, **options: Any) -> Workload | None:
    """The op on every argument that `Inputs` has, unless it needs others."""
    known = {field.name: field.name for field in fields(Inputs)} | _INPUT_FOR
    positional: list[str] = []
    by_name: dict[str, str] = {}
    for place, (name, parameter) in enumerate(inspect.signature(getattr(nkern, op)).parameters.items()):
        if name not in known:
            if parameter.default is parameter.empty:
                return None
        elif place == len(positional) and parameter.kind != parameter.KEYWORD_ONLY:
            positional.append(known[name])
        else:
            by_name[name] = known[name]

    def call(ops: Any, inputs: Inputs) -> Any:
        named = {name: getattr(inputs, source) for name, source in by_name.items()}
        return getattr(ops, op)(*(getattr(inputs, source) for source in positional), **named, **options)

    return Workload(op, family, call, op.removesuffix("_bwd") if "y" in positional else None)


def _public() -> Iterator[Workload]:
    for op in nkern.__all__:
        family = getattr(nkern, op).__module__.removeprefix("nkern.ops.").partition(".")[0]
        if family in _FAMILIES and (workload := _derived(op, family)):
            yield workload


def _tanh_form(op: str, family: str) -> Workload:
    workload = _derived(op, family, approximate="tanh")
    assert workload
    return replace(workload, name=op.replace("gelu", "gelu_tanh"))


_LISTED = [
    Workload("group_norm", "norm", lambda nk, a: nk.group_norm(a.images(a.x), 1, *a.by_channel())),
    Workload(
        "group_norm_bwd", "norm", lambda nk, a: nk.group_norm_bwd(a.images(a.grad), a.images(a.x), 1, *a.by_channel())
    ),
    Workload("group_norm_heads", "norm", lambda nk, a: nk.group_norm(a.x, a.heads, a.weight, a.bias)),
    Workload("group_norm_heads_bwd", "norm", lambda nk, a: nk.group_norm_bwd(a.grad, a.x, a.heads, a.weight, a.bias)),
    Workload("softmax_masked", "softmax", lambda nk, a: nk.softmax(a.x, scale=0.125, mask=a.bias)),
    *(_tanh_form(op, "activation") for op in ("gelu", "gelu_bwd")),
    *(_tanh_form(op, "gate") for op in ("gelu_mul", "gelu_mul_bwd")),
    Workload("blend", "elementwise", lambda nk, a: nk.blend(a.x, a.other, 0.75, 0.25)),
    Workload("copy", "elementwise", lambda nk, a: nk.copy(a.x)),
    Workload("sum", "reduction", lambda nk, a: nk.sum(a.x, -1, keepdims=True)),
    Workload("sum_columns", "reduction", lambda nk, a: nk.sum(a.grad, 0)),
    Workload("take", "lookup", lambda nk, a: nk.take(a.x, a.indices)),
    Workload("rope", "rope", lambda nk, a: nk.rope(*a.rotary(a.x))),
    Workload("rope_bwd", "rope", lambda nk, a: nk.rope_bwd(*a.rotary(a.grad))),
    Workload("rope_128", "rope", lambda nk, a: nk.rope(*a.rotary(a.x, 128))),
    Workload("rope_interleaved", "rope", lambda nk, a: nk.rope(*a.rotary(a.x), interleaved=True)),
    Workload("rope_heads_first", "rope", lambda nk, a: nk.rope(*a.rotary(a.x, heads_first=True))),
    Workload("rms_norm_pitched", "layout", lambda nk, a: nk.rms_norm(a.halves(a.x)[0], a.halves(a.weight)[0])),
    Workload("silu_mul_pitched", "layout", lambda nk, a: nk.silu_mul(*a.halves(a.x))),
    Workload("softmax_channels", "layout", lambda nk, a: nk.softmax(a.images(a.x), axis=1)),
    Workload("softmax_pixels", "layout", lambda nk, a: nk.softmax(a.pixels(a.x), axis=1)),
    Workload(
        "softmax_pixels_bwd", "layout", lambda nk, a: nk.softmax_bwd(a.pixels(a.grad), a.pixels(a.y), axis=1), "softmax"
    ),
    Workload("group_norm_channels_last", "layout", lambda nk, a: nk.group_norm(*a.in_groups(), channels_last=True)),
    Workload(
        "group_norm_channels_last_bwd",
        "layout",
        lambda nk, a: nk.group_norm_bwd(a.pixels(a.grad), *a.in_groups(), channels_last=True),
    ),
]
"""Variants, and ops whose arguments cannot be guessed. One that has an op's name replaces the op's own."""

WORKLOADS = {
    workload.name: workload
    for family in dict.fromkeys([*_FAMILIES, *(workload.family for workload in _LISTED)])
    for workload in [*_public(), *_LISTED]
    if workload.family == family
}
