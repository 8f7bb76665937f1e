"""Reading a weight through its decoder."""

from numba import njit

from nkern.cpu.params.matmul import Run, Stored
from nkern.cpu.params.rows import Grid, Line, Vector, Vectors
from nkern.cpu.primitives.codes import weights_at
from nkern.cpu.primitives.lines import entry
from nkern.cpu.primitives.memory import fetch, lanes_between, load, store
from nkern.cpu.primitives.registers import dealt, interleaved
from nkern.cpu.primitives.vector import INLINE, static_map


@njit(**INLINE)
def decoded(n: int, k: int, stop: int, weight: Stored) -> Vector | Run:
    return weight.decoder(n, k, stop, weight)


@njit(**INLINE)
def fetch_at(part: Line, n: int, k: int) -> None:
    fetch(part.address + n * part.pitch + (k >> part.shift) * part.step)


@njit(**INLINE)
def run_dequant(chunk: int, grid: Grid, weight: Stored, y: Line) -> None:
    for n in range(chunk * grid.share, min((chunk + 1) * grid.share, grid.rows)):
        for k in range(0, grid.width, len(weight.phases) * grid.lanes):
            weights = interleaved(static_map(_phase, weight.phases, (decoded(n, k, grid.width, weight),)))
            static_map(_store_vector, weight.phases, (weights, entry(y, n, grid.width), k, grid.lanes))


@njit(**INLINE)
def _phase(phase: int, run: Vector | Run) -> Vector:
    return weights_at(run, phase)


@njit(**INLINE)
def _store_vector(i: int, vectors: Vectors, y: Line, k: int, lanes: int) -> None:
    if k + i * lanes < y.stop:
        store(y, k + i * lanes, vectors[i])


@njit(**INLINE)
def run_dealing(chunk: int, grid: Grid, phases: tuple[int, ...], last: int, x: Line, y: Line) -> None:
    """Put the columns of `x` in the order in which a Run's phases give their weights. None starts after `last`.

    Below those rows go as many more, with the sum of each Run's phases.
    """
    step = len(phases) * grid.lanes
    for m in range(grid.rows):
        for k in range(0, grid.width, step):
            inputs = dealt(static_map(_load_vector, phases, (entry(x, m, grid.width), min(k, last), k, grid.lanes)))
            static_map(_store_vector, phases, (inputs, entry(y, m, k + step), k, grid.lanes))
            total = inputs[0]
            for phase in range(1, len(phases)):
                total += inputs[phase]
            store(entry(y, grid.rows + m, 0), k, total)


@njit(**INLINE)
def _load_vector(i: int, x: Line, first: int, start: int, lanes: int) -> Vector:
    """With zeros before column `start`."""
    return lanes_between(start - first - i * lanes, lanes, load(x, first + i * lanes), 0.0)
