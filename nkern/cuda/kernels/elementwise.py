"""Arithmetic on pairs of arrays."""

from numba import cuda

from nkern.cuda.params.views import Cursor, Tile
from nkern.cuda.primitives.memory import load, load_or, store


@cuda.jit(device=True, forceinline=True)
def add(a: Cursor, b: Cursor | None, y: Cursor, number: Tile) -> None:
    store(y, load(a) + load_or(b, number))


@cuda.jit(device=True, forceinline=True)
def mul(a: Cursor, b: Cursor | None, y: Cursor, number: Tile) -> None:
    store(y, load(a) * load_or(b, number))


@cuda.jit(device=True, forceinline=True)
def blend(a: Cursor, b: Cursor, y: Cursor, alpha: Tile, beta: Tile) -> None:
    store(y, alpha * load(a) + beta * load(b))
