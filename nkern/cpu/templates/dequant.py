"""Reading a weight through its decoder."""

from numba import njit

from nkern.cpu.params.matmul import Stored
from nkern.cpu.params.rows import Grid, Line, Vector
from nkern.cpu.primitives.lines import entry
from nkern.cpu.primitives.memory import fetch, store
from nkern.cpu.primitives.vector import INLINE


@njit(**INLINE)
def decoded(n: int, k: int, stop: int, weight: Stored) -> Vector:
    return weight.decoder(n, k, stop, *weight.parts)


@njit(**INLINE)
def fetch_weights(n: int, k: int, weight: Stored) -> None:
    bulk = weight.parts[0]
    fetch(bulk.address + n * bulk.pitch + (k * weight.bits >> 3))


@njit(**INLINE)
def run_dequant(chunk: int, grid: Grid, weight: Stored, y: Line) -> None:
    for n in range(chunk * grid.share, min((chunk + 1) * grid.share, grid.rows)):
        for k in range(0, grid.width, grid.lanes):
            store(entry(y, n, grid.width), k, decoded(n, k, grid.width, weight))
