"""The matmul kernel for a few rows: dot products along K, which read the weight once, as it is stored."""

from typing import Any

from numba import njit

from nkern.cpu.params.matmul import Block, RegisterTile, Run, Stored, Sweep, Widening
from nkern.cpu.params.rows import Line, Vector, Vectors
from nkern.cpu.primitives.codes import spread, values_at, weights_at
from nkern.cpu.primitives.lines import entry, load_at, own
from nkern.cpu.primitives.memory import LINE_BYTES, fetch_near, store
from nkern.cpu.primitives.registers import add_outer, lane_sums
from nkern.cpu.primitives.vector import INLINE, fma, static_map, static_reduce
from nkern.cpu.templates.dequant import decoded, fetch_at
from nkern.cpu.templates.matmul import clamped


@njit(**INLINE)
def gemv(block: Block, x: Line, weight: Stored, sums: Line, tile: RegisterTile, sweep: Sweep) -> None:
    height, width, cells = len(tile.rows), len(tile.columns), own(sweep.cells, block.chunk)
    step = len(weight.phases) * tile.lanes
    whole = block.size_k if sweep.overlaps else block.size_k - block.size_k % step
    for n in range(block.left, block.right, width):
        ns = static_map(clamped, tile.columns, (n, block.right))
        rows = sweep.prepare(weight, sweep.widenings, n, ns[-1] + 1, block.chunk, tile.lanes)
        for m in range(block.top, block.bottom, height):
            ms = static_map(clamped, tile.rows, (m, block.bottom))
            totals = tile.zeros
            for k in range(0, whole, step):
                static_map(_fetch_ahead, weight.parts, (n + sweep.ahead, k, width, step, sweep.packed))
                first = min(k, whole - step) if sweep.overlaps else k
                runs = static_map(decoded, ns, (first, first + step, rows))
                totals = sweep.add(totals, runs, weight.phases, ms, k, k + step, x, tile)
            if whole < block.size_k:
                static_map(_fetch_ahead, weight.parts, (n + sweep.ahead, whole, width, step, sweep.packed))
                runs = static_map(decoded, ns, (whole, block.size_k, rows))
                totals = sweep.add(totals, runs, weight.phases, ms, whole, block.size_k, x, tile)
            found = lane_sums(totals)
            for i in range(height * width):
                store(entry(cells, m - block.top + i // width, 0), n - block.left + i % width, found[i])


@njit(**INLINE)
def _fetch_ahead(part: Line, n: int, k: int, width: int, step: int, packed: bool) -> None:
    """A step's share of the tile that starts at row `n`. Memory is fastest when it is asked for in order."""
    if packed:
        for offset in range(0, (width * step - 1 >> part.shift) * part.step + 1, LINE_BYTES):
            fetch_near(part.address + n * part.pitch + (width * k >> part.shift) * part.step + offset)
    else:
        for i in range(width):
            fetch_at(part, n + i, k)


@njit(**INLINE)
def as_stored(weight: Stored, widenings: None, top: int, bottom: int, chunk: int, lanes: int) -> Stored:
    return weight


@njit(**INLINE)
def with_wide_scales(weight: Stored, widenings: Any, top: int, bottom: int, chunk: int, lanes: int) -> Stored:
    """Super-blocks are multiplied out a whole Vector of scales at a time, where the decoder would take a few."""
    scales, offsets = static_map(_widened, widenings, (top, bottom, chunk, lanes, weight.coding))
    parts = weight.parts[0], scales, weight.parts[2], offsets, None, None
    return Stored(parts, weight.bits, weight.phases, weight.decoder, weight.coding, 0)


@njit(**INLINE)
def _widened(widening: Widening, top: int, bottom: int, chunk: int, lanes: int, coding: Any) -> Line:
    plane, supers, zero, written, read = widening
    first, stop = top * plane.pitch, bottom * plane.pitch
    for j in range(first, stop, lanes):
        factors = spread(load_at(0, j >> supers.shift, stop >> supers.shift, supers), coding)
        store(own(written, chunk), j - first, (load_at(0, j, stop, plane) - zero) * factors)
    return entry(own(read, chunk), -top, 0)


@njit(**INLINE)
def add_products(
    totals: Vectors, runs: Any, phases: Any, ms: Any, k: int, stop: int, x: Line, tile: RegisterTile
) -> Vectors:
    return static_reduce(_add_phase, phases, totals, (runs, weights_at, ms, k, stop, x, tile.lanes))


@njit(**INLINE)
def add_scaled_sums(
    totals: Vectors, runs: Any, phases: Any, ms: Any, k: int, stop: int, x: Line, tile: RegisterTile
) -> Vectors:
    """For one row, where scaling each weight would take as long as its product: a lane's sum is scaled instead.

    The sum of the lane's inputs, which an offset multiplies, lies a row below them.
    """
    sums = static_reduce(_add_phase, phases, tile.zeros, (runs, values_at, ms, k, stop, x, tile.lanes))
    return static_map(_add_scaled, tile.columns, (totals, sums, runs, load_at(1, k, stop, x)))


@njit(**INLINE)
def _add_phase(
    phase: int, totals: Vectors, runs: Any, read: Any, ms: Any, k: int, stop: int, x: Line, lanes: int
) -> Vectors:
    return add_outer(totals, static_map(load_at, ms, (k + phase * lanes, stop, x)), static_map(read, runs, (phase,)))


@njit(**INLINE)
def _add_scaled(i: int, totals: Vectors, sums: Vectors, runs: tuple[Run, ...], inputs: Vector) -> Vector:
    return fma(sums[i], runs[i].scale, _with_offset(totals[i], runs[i].offset, inputs))


@njit(**INLINE)
def _with_offset(total: Vector, offset: Vector | None, inputs: Vector) -> Vector:
    if offset is None:
        return total
    return fma(offset, inputs, total)
