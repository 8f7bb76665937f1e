"""The matmul kernel for a few rows: dot products along K, which read the weight once, as it is stored."""

from typing import Any

from numba import njit

from nkern.cpu.params.matmul import Block, RegisterTile, Run, Stored, Sweep
from nkern.cpu.params.rows import Line, Vector
from nkern.cpu.primitives.codes import values_at, weights_at
from nkern.cpu.primitives.lines import entry, load_at, own
from nkern.cpu.primitives.memory import LINE_BYTES, fetch, store
from nkern.cpu.primitives.registers import add_outer
from nkern.cpu.primitives.vector import INLINE, lane_sum, static_map, static_reduce
from nkern.cpu.templates.dequant import decoded
from nkern.cpu.templates.matmul import clamped

Vectors = tuple[Vector, ...]


@njit(**INLINE)
def gemv(block: Block, x: Line, weight: Stored, sums: Line, tile: RegisterTile, sweep: Sweep) -> None:
    height, width, cells = len(tile.rows), len(tile.columns), own(sweep.cells, block.chunk)
    step = len(weight.phases) * tile.lanes
    whole = block.size_k if sweep.overlaps else block.size_k - block.size_k % step
    for n in range(block.left, block.right, width):
        ns = static_map(clamped, tile.columns, (n, block.right))
        for m in range(block.top, block.bottom, height):
            ms = static_map(clamped, tile.rows, (m, block.bottom))
            totals = tile.zeros
            for k in range(0, whole, step):
                static_map(_fetch_ahead, weight.parts, (n + sweep.ahead, k, width, step, sweep.packed))
                first = min(k, whole - step) if sweep.overlaps else k
                runs = static_map(decoded, ns, (first, first + step, weight))
                totals = sweep.add(totals, runs, weight.phases, ms, k, k + step, x, tile)
            if whole < block.size_k:
                static_map(_fetch_ahead, weight.parts, (n + sweep.ahead, whole, width, step, sweep.packed))
                runs = static_map(decoded, ns, (whole, block.size_k, weight))
                totals = sweep.add(totals, runs, weight.phases, ms, whole, block.size_k, x, tile)
            found = static_map(lane_sum, totals, ())
            for i in range(height * width):
                store(entry(cells, m - block.top + i // width, 0), n - block.left + i % width, found[i])


@njit(**INLINE)
def _fetch_ahead(part: Line, n: int, k: int, width: int, step: int, packed: bool) -> None:
    """A step's share of the tile that starts at row `n`. Memory is fastest when it is asked for in order."""
    if packed:
        for offset in range(0, (width * step - 1 >> part.shift) * part.step + 1, LINE_BYTES):
            fetch(part.address + n * part.pitch + (width * k >> part.shift) * part.step + offset)
    else:
        for i in range(width):
            fetch(part.address + (n + i) * part.pitch + (k >> part.shift) * part.step)


@njit(**INLINE)
def add_products(
    totals: Vectors, runs: Any, phases: Any, ms: Any, k: int, stop: int, x: Line, tile: RegisterTile
) -> Vectors:
    return static_reduce(_add_phase, phases, totals, (runs, weights_at, ms, k, stop, x, tile.lanes))


@njit(**INLINE)
def add_scaled_sums(
    totals: Vectors, runs: Any, phases: Any, ms: Any, k: int, stop: int, x: Line, tile: RegisterTile
) -> Vectors:
    """For one row, where scaling each weight would take as long as its product: a lane's sum is scaled instead."""
    sums = static_reduce(_add_phase, phases, tile.zeros, (runs, values_at, ms, k, stop, x, tile.lanes))
    inputs = load_at(ms[0], k, stop, x)
    for phase in range(1, len(phases)):
        inputs += load_at(ms[0], k + phase * tile.lanes, stop, x)
    return static_map(_add_scaled, tile.columns, (totals, sums, runs, inputs))


@njit(**INLINE)
def _add_phase(
    phase: int, totals: Vectors, runs: Any, read: Any, ms: Any, k: int, stop: int, x: Line, lanes: int
) -> Vectors:
    return add_outer(totals, static_map(load_at, ms, (k + phase * lanes, stop, x)), static_map(read, runs, (phase,)))


@njit(**INLINE)
def _add_scaled(i: int, totals: Vectors, sums: Vectors, runs: tuple[Run, ...], inputs: Vector) -> Vector:
    return totals[i] + _with_offset(sums[i] * runs[i].scale, runs[i].offset, inputs)


@njit(**INLINE)
def _with_offset(total: Vector, offset: Vector | None, inputs: Vector) -> Vector:
    if offset is None:
        return total
    return total + offset * inputs
