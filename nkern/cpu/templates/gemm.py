"""The matmul kernels that add outer products to a tile of registers, with its Vectors along a row of results."""

from numba import njit

from nkern.cpu.params.matmul import Block, Packing, RegisterTile, Stored
from nkern.cpu.params.rows import Line, Vector
from nkern.cpu.primitives.codes import weights_at
from nkern.cpu.primitives.lines import entry, load_at, own
from nkern.cpu.primitives.memory import LINE_BYTES, fetch, load, store
from nkern.cpu.primitives.registers import add_outer, transposed
from nkern.cpu.primitives.vector import INLINE, static_map
from nkern.cpu.templates.dequant import decoded, fetch_at
from nkern.cpu.templates.matmul import clamped

Vectors = tuple[Vector, ...]

ROWS_AHEAD = 8  # In `pack_columns`, whose runs are too short for the processor to fetch ahead by itself.


@njit(**INLINE)
def gemm_direct(block: Block, x: Line, weight: Stored, sums: Line, tile: RegisterTile) -> None:
    """For one tile's rows, and a weight that is stored along N and so is given as its transpose."""
    ms = static_map(clamped, tile.rows, (block.top, block.bottom))
    for start in range(0, block.size_k, tile.step):
        for n in range(block.left, block.right, tile.lanes):
            totals = tile.zeros
            for k in range(start, min(start + tile.step, block.size_k)):
                totals = add_outer(totals, static_map(load_at, ms, (k, 0, x)), (decoded(k, n, block.right, weight),))
            _add_to(sums, n - block.left, totals, start == 0)


@njit(**INLINE)
def gemm(block: Block, x: Line, weight: Stored, sums: Line, tile: RegisterTile, packing: Packing) -> None:
    """For many rows, a step of K at a time. The block's inputs are widened into scratch for the second-level cache.

    Then each panel of weights, a tile wide, is decoded into the first level, where all of those inputs meet it.
    """
    scratch = packing.inputs, packing.numbers, packing.pieces, packing.panels
    inputs, numbers, pieces, panels = static_map(own, scratch, (block.chunk,))
    height = len(tile.rows)
    tiles = (block.bottom - block.top - 1) // height + 1
    for start in range(0, block.size_k, tile.step):
        stop = min(start + tile.step, block.size_k)
        for i in range(tiles * height):
            for k in range(start, stop, tile.lanes):
                store(entry(inputs, i, 0), k - start, load_at(clamped(i, block.top, block.bottom), k, stop, x))
        for left in range(block.left, block.right, packing.span):
            right = min(left + packing.span, block.right)
            packing.pack(weight, left, right, start, stop, pieces, packing.square, tile)
            next_left, next_start = (right, start) if right < block.right else (block.left, stop)
            for n in range(left, right, tile.lanes):
                panel = entry(panels, (n - left) // tile.lanes * tile.step, 0)
                for turn in range(tiles):
                    for i in range(turn, packing.ahead, tiles):
                        _fetch_run(weight, next_left + i, next_start, tile.step + 1)
                    totals = tile_sums(tile, entry(numbers, turn * height, 0), panel, stop - start)
                    _add_to(entry(sums, turn * height, 0), n - block.left, totals, start == 0)


@njit(**INLINE)
def tile_sums(tile: RegisterTile, numbers: Line, panel: Line, size_k: int) -> Vectors:
    """A tile of `numbers @ panel`."""
    totals = tile.zeros
    for k in range(size_k):
        weights = (load_at(k, 0, 0, panel),)
        totals = add_outer(totals, static_map(load_at, tile.rows, (k, 0, numbers)), weights)
    return totals


@njit(**INLINE)
def _add_to(sums: Line, j: int, totals: Vectors, first: bool) -> None:
    for i in range(len(totals)):
        line = entry(sums, i, 0)
        store(line, j, totals[i] if first else totals[i] + load(line, j))


@njit(**INLINE)
def _fetch_run(weight: Stored, row: int, first: int, count: int) -> None:
    bulk = weight.parts[0]
    for k in range(0, count, 8 * LINE_BYTES // weight.bits):
        fetch(bulk.address + row * bulk.pitch + ((first + k) * weight.bits >> 3))
    static_map(fetch_at, weight.parts[1:], (row, first))


@njit(**INLINE)
def pack_rows(
    weight: Stored,
    left: int,
    right: int,
    start: int,
    stop: int,
    pieces: Line,
    square: tuple[int, ...],
    tile: RegisterTile,
) -> None:
    """Fill one panel from a weight that is stored along K."""
    side, phases = len(square), len(weight.phases)
    for j in range(0, tile.lanes, side):
        for k in range(start, stop, side * phases):
            for i in range(side):
                run = decoded(clamped(i, left + j, right), k, stop, weight)
                for phase in range(phases):
                    store(entry(pieces, k - start + i * phases + phase, 0), j, weights_at(run, phase))
            # Each phase is a square, and turning it where it lies leaves the columns in their order.
            for phase in range(phases):
                corner = entry(pieces, k - start + phase, 0)
                turned = transposed(static_map(_load_apart, square, (phases, j, corner)))
                for i in range(side):
                    store(entry(corner, i * phases, 0), j, turned[i])


@njit(**INLINE)
def _load_apart(i: int, distance: int, j: int, pieces: Line) -> Vector:
    return load_at(i * distance, j, 0, pieces)


@njit(**INLINE)
def pack_columns(
    weight: Stored,
    left: int,
    right: int,
    start: int,
    stop: int,
    pieces: Line,
    square: tuple[int, ...],
    tile: RegisterTile,
) -> None:
    """Fill several panels from a weight that is stored along N and so is given as its transpose."""
    for k in range(start, stop):
        for n in range(left, right, tile.lanes):
            _fetch_run(weight, k + ROWS_AHEAD, n, tile.lanes)
            line = entry(pieces, (n - left) // tile.lanes * tile.step + k - start, 0)
            store(line, 0, decoded(k, n, right, weight))
