"""Arithmetic on pairs of arrays."""

from nkern.cuda.memory import load, load_or, store
from nkern.cuda.records import Cursor, Tile
from nkern.cuda.tile import inlined


@inlined
def add(a: Cursor, b: Cursor | None, y: Cursor, number: Tile) -> None:
    store(y, load(a) + load_or(b, number))


@inlined
def mul(a: Cursor, b: Cursor | None, y: Cursor, number: Tile) -> None:
    store(y, load(a) * load_or(b, number))


@inlined
def blend(a: Cursor, b: Cursor, y: Cursor, alpha: Tile, beta: Tile) -> None:
    store(y, alpha * load(a) + beta * load(b))
