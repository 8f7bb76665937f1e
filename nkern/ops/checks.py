"""The checks that ops share. Each message names the op, the argument, what came and what was expected."""

import math
import numbers
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np

from nkern.core import strides
from nkern.core.device import Words
from nkern.core.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, FLOATS, INTEGERS, DType, DTypeLike, as_dtype
from nkern.core.scalars import as_float, is_number
from nkern.core.strides import Shape
from nkern.errors import ShapeError
from nkern.ir.operand import Operand
from nkern.ir.plan import InPlace, Plan


def compatible_dtypes(dtype: DType) -> tuple[DType, ...]:
    """The dtypes that mix with a floating one."""
    return (FLOAT64,) if dtype == FLOAT64 else (FLOAT32, FLOAT16, BFLOAT16)


def floats(plan: Plan, first: Operand, *rest: Operand | None) -> None:
    """All are floating, and either all are float64 or none is."""
    has_dtype(plan, first, FLOATS)
    for operand in rest:
        has_dtype(plan, operand, compatible_dtypes(first.dtype), f" because {first.name} is {first.dtype}")


def has_dtype(plan: Plan, operand: Operand | None, allowed: tuple[DType, ...], reason: str = "") -> None:
    if operand and operand.dtype not in allowed:
        as_dtype(operand.dtype, f"{plan.op}: {operand.name}", allowed, reason)


def same_dtype(plan: Plan, first: Operand, other: Operand | None) -> None:
    has_dtype(plan, other, (first.dtype,), f" like {first.name}")


def misshapen(plan: Plan, operand: Operand, expected: str) -> ShapeError:
    return ShapeError(f"{plan.op}: {operand.name} has shape {operand.shape}, expected {expected}")


def has_shape(plan: Plan, operand: Operand | None, shape: Shape, reason: str) -> None:
    if operand and operand.shape != shape:
        raise misshapen(plan, operand, f"{shape} {reason}")


def same_shape(plan: Plan, first: Operand, *rest: Operand | None) -> None:
    for operand in rest:
        has_shape(plan, operand, first.shape, f"like {first.name}")


def has_rank(plan: Plan, operand: Operand, least: int) -> None:
    if len(operand.shape) < least:
        raise misshapen(plan, operand, f"{least} or more axes")


def broadcast(plan: Plan, first: Operand, other: Operand) -> Shape:
    if not broadcastable(first.shape, other.shape):
        raise misshapen(plan, other, f"one that broadcasts with {first.name}'s {first.shape}")
    return strides.broadcast(first.shape, other.shape)


def broadcastable(a: Shape, b: Shape) -> bool:
    return all(size == other or 1 in (size, other) for size, other in zip(reversed(a), reversed(b)))


def broadcasts_to(shape: Shape, whole: Shape) -> bool:
    return len(shape) <= len(whole) and all(size in (other, 1) for size, other in zip(shape[::-1], whole[::-1]))


def finite(plan: Plan, name: str, value: Any, least: float = -math.inf, most: float = math.inf) -> float:
    """A scalar that stays finite in the op's arithmetic, where an infinite one would turn zeros into NaN."""
    number, largest = as_float(value) if is_number(value) else math.nan, float(np.finfo(plan.arithmetic).max)
    if max(least, -largest) <= number <= min(most, largest):
        return number
    if least <= number <= most and -math.inf < number < math.inf:
        raise ValueError(f"{plan.op}: {name} is {value!r}, expected a number within the range of {plan.arithmetic}")
    bound = f" from {least:g} to {most:g}" if most < math.inf else f" of at least {least:g}" * (least > -math.inf)
    raise ValueError(f"{plan.op}: {name} is {value!r}, expected a finite number{bound}")


def softcap(plan: Plan, value: Any) -> float | None:
    return None if value is None else finite(plan, "softcap", value, 1e-30)  # Kernels multiply by its reciprocal.


def integer(plan: Plan, name: str, value: Any) -> int:
    if not isinstance(value, numbers.Integral):
        raise ValueError(f"{plan.op}: {name} is {value!r}, expected an integer")
    return int(value)


def count_or_none(plan: Plan, name: str, value: Any) -> int | None:
    if value is not None and (isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < 1):
        raise ValueError(f"{plan.op}: {name} is {value!r}, expected an integer of at least 1, or None")
    return None if value is None else int(value)


def boolean(plan: Plan, name: str, value: Any) -> None:
    if value not in (False, True):
        raise ValueError(f"{plan.op}: {name} is {value!r}, expected True or False")


def one_of(plan: Plan, name: str, value: Any, choices: tuple[str | None, ...]) -> Any:
    if not (isinstance(value, str | None) and value in choices):
        *rest, last = map(repr, choices)
        raise ValueError(f"{plan.op}: {name} is {value!r}, expected {', '.join(rest)} or {last}")
    return value


def axis_of(plan: Plan, x: Operand, axis: Any) -> int:
    """`axis`, counted from the first."""
    rank = len(x.shape)
    if not -rank <= integer(plan, "axis", axis) < rank:
        expected = f"{-rank} to {rank - 1}" if rank else "None"
        raise ShapeError(f"{plan.op}: axis is {axis}, expected {expected} for shape {x.shape}")
    return int(axis) % rank


def indices(plan: Plan, operand: Operand, limit: int, ignored: int | None = None) -> None:
    """They are integers. Where the host can see them in time, each is `ignored` or from 0 to below `limit`."""
    has_dtype(plan, operand, INTEGERS)
    if plan.device.name != "cpu":
        return
    subject, found_in, place = f"{plan.op}: {operand.name}", on_host(plan, operand), plan.value(limit)
    if operand.size:
        plan.guards.append(lambda words: in_range(subject, found_in(words), words[place], ignored))


def on_host(plan: Plan, operand: Operand) -> Callable[[Words], np.ndarray]:
    """For a guard: what finds an operand on the CPU from a call's words."""
    arg, dtype, sizes = operand.arg, operand.dtype, plan.value((operand.shape, operand.strides, operand.offset))

    def found_in(words: Words) -> np.ndarray:
        shape, steps, offset = words[sizes]
        view = SimpleNamespace(dtype=dtype, shape=shape, strides=steps)
        return strides.fake_ndarray(view, words[arg] + offset).view(dtype)

    return found_in


def in_range(subject: str, found: np.ndarray, limit: int, ignored: int | None = None) -> None:
    found = found if ignored is None else found[found != ignored]
    # `argmax` has a third of the overhead of `max`.
    for index in (found.item(found.argmin()), found.item(found.argmax())) if found.size else ():
        if not 0 <= index < limit:
            other = "" if ignored is None else f", or {ignored}"
            raise IndexError(f"{subject} holds {index}, expected 0 <= index < {limit}{other}")


def result_like(plan: Plan, primal: Operand, *, in_place: InPlace = True) -> Operand:
    """The next result, with `primal`'s shape and, unless `out` has another, its dtype."""
    return plan.result(primal.shape, primal.dtype, compatible_dtypes(primal.dtype), in_place=in_place)


def result_as(plan: Plan, primal: Operand, out_dtype: DTypeLike, *, in_place: InPlace = True) -> Operand:
    """The next result, with `primal`'s shape and the dtype that the caller asked for, if any."""
    if out_dtype is None:
        return result_like(plan, primal, in_place=in_place)
    dtype = as_dtype(
        out_dtype, f"{plan.op}: out_dtype", compatible_dtypes(primal.dtype), f" as {primal.name} is {primal.dtype}"
    )
    return plan.result(primal.shape, dtype, (dtype,), in_place=in_place, origin="out_dtype")
