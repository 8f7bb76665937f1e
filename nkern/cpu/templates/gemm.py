"""The matmul kernels that add outer products to a tile of registers, with its Vectors along a row of results."""

from numba import njit

from nkern.cpu.params.matmul import Block, Fetching, Packing, RegisterTile, Stored
from nkern.cpu.params.rows import Line, Vector, Vectors
from nkern.cpu.primitives.codes import weights_at
from nkern.cpu.primitives.lines import entry, followed_at, load_at, own
from nkern.cpu.primitives.memory import LINE_BYTES, fetch, load, prefetch, store
from nkern.cpu.primitives.pairs import paired
from nkern.cpu.primitives.registers import add_outer, transposed
from nkern.cpu.primitives.vector import INLINE, static_map
from nkern.cpu.templates.dequant import decoded, fetch_at
from nkern.cpu.templates.matmul import clamped
from nkern.cpu.templates.pairs import least_exponent, may_flush, unflushed_sums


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
def gemm(
    block: Block, x: Line, weight: Stored, sums: Line, tile: RegisterTile, packing: Packing, ahead: Fetching
) -> None:
    """For many rows, a step of K at a time. The block's inputs are packed into scratch for the second-level cache.

    Then each panel of weights, a tile wide, is decoded, and all of those inputs meet it while the next is fetched.
    """
    scratch = packing.inputs, packing.numbers, packing.pieces, packing.panels
    inputs, numbers, pieces, panels = static_map(own, scratch, (block.chunk,))
    height, step, pairs = len(tile.rows), tile.step * packing.depth, packing.pairs
    rows = ((block.bottom - block.top - 1) // height + 1) * height
    for start in range(0, block.size_k, step):
        stop = min(start + step, block.size_k)
        size = (stop - start - 1) // packing.depth + 1
        packing.fill(x, block, rows, start, stop, inputs, packing, tile)
        least_input = least_exponent(inputs, rows, size, tile, pairs)
        for left in range(block.left, block.right, packing.span):
            right = min(left + packing.span, block.right)
            packing.pack(weight, left, right, start, stop, pieces, packing, tile)
            corner, fetched = (right, start) if right < block.right else (block.left, stop), 0
            for n in range(left, right, tile.lanes):
                panel = entry(panels, (n - left) // tile.lanes * tile.step, 0)
                least_weight = least_exponent(panel, size, tile.lanes, tile, pairs)
                for i in range(0, rows, height):
                    own_numbers, own_sums = entry(numbers, i, 0), entry(sums, i, 0)
                    for line in range(height):
                        prefetch(followed_at(own_sums, line * sums.pitch), n - block.left)
                    if may_flush(least_input, least_weight):
                        totals = unflushed_sums(tile, own_numbers, panel, size, pairs)
                    else:
                        totals = tile.zeros
                        for k in range(0, size, ahead.interval):
                            _fetch_burst(weight, ahead, corner, fetched)
                            fetched += ahead.burst
                            totals = packing.add(totals, tile, own_numbers, panel, k, min(k + ahead.interval, size))
                    _add_to(own_sums, n - block.left, totals, start == 0)


@njit(**INLINE)
def add_terms(totals: Vectors, tile: RegisterTile, numbers: Line, panel: Line, start: int, stop: int) -> Vectors:
    """`totals`, plus these terms of a tile of `numbers @ panel`."""
    for k in range(start, stop):
        totals = add_outer(totals, static_map(load_at, tile.rows, (k, 0, numbers)), (load_at(k, 0, 0, panel),))
    return totals


@njit(**INLINE)
def _add_to(sums: Line, j: int, totals: Vectors, first: bool) -> None:
    for i in range(len(totals)):
        line = entry(sums, i, 0)
        store(line, j, totals[i] if first else totals[i] + load(line, j))


@njit(**INLINE)
def _fetch_burst(weight: Stored, ahead: Fetching, corner: tuple[int, int], fetched: int) -> None:
    """A cache line is named by its last byte: one that the run shares with the last has been read already."""
    i, j = divmod(fetched, ahead.run)
    if i < ahead.rows:
        bulk, row, first = weight.parts[0], corner[ahead.axis] + i, corner[1 - ahead.axis] + j
        for k in range(0, ahead.burst, 8 * LINE_BYTES // weight.bits):
            fetch(bulk.address + row * bulk.pitch + ((first + k) * weight.bits >> 3) + LINE_BYTES - 1)
        static_map(fetch_at, weight.parts[1:], (row, first))


@njit(**INLINE)
def copy_inputs(
    x: Line, block: Block, rows: int, start: int, stop: int, inputs: Line, packing: Packing, tile: RegisterTile
) -> None:
    for i in range(rows):
        row = entry(x, clamped(i, block.top, block.bottom), stop)
        for j in range(0, (stop - start - 1) // packing.depth + 1, tile.lanes):
            store(entry(inputs, i, 0), j, load(row, start + j * packing.depth))


@njit(**INLINE)
def turn_inputs(
    x: Line, block: Block, rows: int, start: int, stop: int, inputs: Line, packing: Packing, tile: RegisterTile
) -> None:
    """For inputs that are stored along M, as in a weight's gradient, and so are given as their transpose."""
    side = len(packing.square)
    for k in range(start, stop, side):
        ks = static_map(clamped, packing.square, (k, stop))
        for i in range(0, rows, side):
            turned = transposed(static_map(load_at, ks, (block.top + i, block.bottom, x)))
            for line in range(side):
                store(entry(inputs, i + line, 0), k - start, turned[line])


@njit(**INLINE)
def pack_rows(
    weight: Stored, left: int, right: int, start: int, stop: int, pieces: Line, packing: Packing, tile: RegisterTile
) -> None:
    """Fill one panel from a weight that is stored along K."""
    side, phases = len(packing.square), len(weight.phases)
    for j in range(0, tile.lanes, side):
        for k in range(0, (stop - start - 1) // packing.depth + 1, side * phases):
            for i in range(side):
                run = decoded(clamped(i, left + j, right), start + k * packing.depth, stop, weight)
                for phase in range(phases):
                    store(entry(pieces, k + i * phases + phase, 0), j, weights_at(run, phase))
            # Each phase is a square, and turning it where it lies leaves the columns in their order.
            for phase in range(phases):
                corner = entry(pieces, k + phase, 0)
                turned = transposed(static_map(_load_apart, packing.square, (phases, j, corner)))
                for i in range(side):
                    store(entry(corner, i * phases, 0), j, turned[i])


@njit(**INLINE)
def _load_apart(i: int, distance: int, j: int, pieces: Line) -> Vector:
    return load_at(i * distance, j, 0, pieces)


@njit(**INLINE)
def pack_columns(
    weight: Stored, left: int, right: int, start: int, stop: int, pieces: Line, packing: Packing, tile: RegisterTile
) -> None:
    """Fill several panels from a weight that is stored along N and so is given as its transpose."""
    for k in range(start, stop, packing.depth):
        for n in range(left, right, tile.lanes):
            line = entry(pieces, (n - left) // tile.lanes * tile.step + (k - start) // packing.depth, 0)
            store(line, 0, _across(weight, k, stop, n, right, packing.pairs))


@njit(**INLINE)
def _across(weight: Stored, k: int, stop: int, n: int, right: int, pairs: int | None) -> Vector:
    if pairs is None:
        return decoded(k, n, right, weight)
    return paired(decoded(k, n, right, weight), decoded(k + 1, n, right if k + 1 < stop else n, weight))
