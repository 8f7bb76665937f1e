"""Arithmetic on pairs of arrays."""

from nkern.cpu.memory import load, load_or, store
from nkern.cpu.records import Line, Vector
from nkern.cpu.vector import inlined


@inlined
def add(j: int, a: Line, b: Line | None, y: Line, number: Vector) -> None:
    store(y, j, load(a, j) + load_or(b, j, number))


@inlined
def mul(j: int, a: Line, b: Line | None, y: Line, number: Vector) -> None:
    store(y, j, load(a, j) * load_or(b, j, number))


@inlined
def blend(j: int, a: Line, b: Line, y: Line, alpha: Vector, beta: Vector) -> None:
    store(y, j, alpha * load(a, j) + beta * load(b, j))
