"""The matmul kernel for a few rows: dot products along K, which read the weight once, as it is stored."""

from numba import njit

from nkern.cpu.params.matmul import Block, RegisterTile, Stored
from nkern.cpu.params.rows import Line
from nkern.cpu.primitives.lines import entry, load_at, own
from nkern.cpu.primitives.memory import store
from nkern.cpu.primitives.registers import add_outer
from nkern.cpu.primitives.vector import INLINE, lane_sum, static_map
from nkern.cpu.templates.dequant import decoded, fetch_weights
from nkern.cpu.templates.matmul import clamped


@njit(**INLINE)
def gemv(block: Block, x: Line, weight: Stored, sums: Line, tile: RegisterTile, cells: Line) -> None:
    """`cells` are the `sums` again, to be written one at a time."""
    height, width, cells = len(tile.rows), len(tile.columns), own(cells, block.chunk)
    whole = block.size_k - block.size_k % tile.lanes
    for n in range(block.left, block.right, width):
        ns = static_map(clamped, tile.columns, (n, block.right))
        for m in range(block.top, block.bottom, height):
            ms = static_map(clamped, tile.rows, (m, block.bottom))
            totals = tile.zeros
            for k in range(0, whole, tile.lanes):
                for i in range(width):
                    fetch_weights(n + width + i, k, weight)
                weights = static_map(decoded, ns, (k, k + tile.lanes, weight))
                totals = add_outer(totals, static_map(load_at, ms, (k, k + tile.lanes, x)), weights)
            if whole < block.size_k:
                weights = static_map(decoded, ns, (whole, block.size_k, weight))
                totals = add_outer(totals, static_map(load_at, ms, (whole, block.size_k, x)), weights)
            found = static_map(lane_sum, totals, ())
            for i in range(height * width):
                store(entry(cells, m - block.top + i // width, 0), n - block.left + i % width, found[i])
