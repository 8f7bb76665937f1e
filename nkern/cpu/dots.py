"""The product kernel for a few rows: dot products along K, which read the weight once, as it is stored."""

from nkern.cpu.blocks import clamped, own
from nkern.cpu.decoders import decoded, dense, fetch_weights
from nkern.cpu.memory import load, store
from nkern.cpu.records import Block, Line, Row, Stored, Tile
from nkern.cpu.registers import add_outer
from nkern.cpu.templates import columns, entry, inside, row_sum
from nkern.cpu.totals import new_total
from nkern.cpu.vector import each, inlined, lane_sum

Maybe = Line | None


@inlined
def dots(block: Block, x: Line, weight: Stored, sums: Line, tile: Tile, cells: Line) -> None:
    """`cells` are the `sums` again, to be written one at a time."""
    height, width, cells = len(tile.rows), len(tile.columns), own(cells, block.chunk)
    whole = block.depth - block.depth % tile.lanes
    for n in range(block.left, block.right, width):
        ns = each(clamped, tile.columns, (n, block.right))
        for m in range(block.top, block.bottom, height):
            ms = each(clamped, tile.rows, (m, block.bottom))
            totals = tile.zeros
            for k in range(0, whole, tile.lanes):
                for i in range(width):
                    fetch_weights(n + width + i, k, weight)
                weights = each(decoded, ns, (k, k + tile.lanes, weight))
                totals = add_outer(totals, each(dense, ms, (k, k + tile.lanes, x)), weights)
            if whole < block.depth:
                weights = each(decoded, ns, (whole, block.depth, weight))
                totals = add_outer(totals, each(dense, ms, (whole, block.depth, x)), weights)
            found = each(lane_sum, totals, ())
            for i in range(height * width):
                store(entry(cells, m - block.top + i // width, 0), n - block.left + i % width, found[i])


@inlined
def int8_inputs(row: Row, x: Line, mx: Line, rx: Line, scaled: Maybe, totals: Maybe, offsets: Maybe) -> None:
    """Takes int8's scales and minima out of the loop over weights: see `Factors`."""
    terms = products = new_total(row)
    for j in columns(row):
        v = inside(row, j, load(x, j), 0.0)
        terms += v
        products += inside(row, j, v * load(mx, j), 0.0)
        store(scaled, j, v * (1 / 255) * load(rx, j))
    store(totals, 0, row_sum(row, 0, 0, terms))
    store(offsets, 0, row_sum(row, 0, 1, products))
