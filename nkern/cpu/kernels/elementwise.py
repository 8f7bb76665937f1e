"""Arithmetic on pairs of arrays."""

from numba import njit

from nkern.cpu.params.rows import Line, Vector
from nkern.cpu.primitives.memory import load, load_or, store
from nkern.cpu.primitives.vector import INLINE


@njit(**INLINE)
def add(j: int, a: Line, b: Line | None, y: Line, number: Vector) -> None:
    store(y, j, load(a, j) + load_or(b, j, number))


@njit(**INLINE)
def mul(j: int, a: Line, b: Line | None, y: Line, number: Vector) -> None:
    store(y, j, load(a, j) * load_or(b, j, number))


@njit(**INLINE)
def blend(j: int, a: Line, b: Line, y: Line, alpha: Vector, beta: Vector) -> None:
    store(y, j, alpha * load(a, j) + beta * load(b, j))
