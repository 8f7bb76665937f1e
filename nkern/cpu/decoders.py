"""The formats of a weight. A decoder gives a Vector of row `n` from column `k` on, and reads nothing from `stop` on."""

from nkern.cpu.memory import fetch, load, load_nibbles, store
from nkern.cpu.records import Grid, Line, Stored, Vector
from nkern.cpu.registers import table_of
from nkern.cpu.templates import entry
from nkern.cpu.vector import inlined
from nkern.products import NF4_LEVELS

_nf4_level = table_of(NF4_LEVELS)


@inlined
def dense(n: int, k: int, stop: int, values: Line) -> Vector:
    return load(entry(values, n, stop), k)


@inlined
def int8(n: int, k: int, stop: int, codes: Line, mx: Line, rx: Line, my: Line, ry: Line) -> Vector:
    scaled = dense(n, k, stop, codes) * (1 / 255) * dense(n, 0, 1, ry) * dense(0, k, stop, rx)
    return scaled + dense(n, 0, 1, my) + dense(0, k, stop, mx)


@inlined
def nf4(n: int, k: int, stop: int, codes: Line, absmax: Line) -> Vector:
    first = k >> 1
    levels = _nf4_level(load_nibbles(entry(codes, n, first + (stop - k + 1 >> 1)), first))
    return levels * dense(n, k >> absmax.depth, stop, absmax)  # For `depth`, see `operands._nf4_scales`.


@inlined
def decoded(n: int, k: int, stop: int, weight: Stored) -> Vector:
    return weight.decoder(n, k, stop, *weight.parts)


@inlined
def fetch_weights(n: int, k: int, weight: Stored) -> None:
    bulk = weight.parts[0]
    fetch(bulk.address + n * bulk.pitch + (k * weight.bits >> 3))


@inlined
def run_decode(chunk: int, grid: Grid, weight: Stored, y: Line) -> None:
    for n in range(chunk * grid.share, min((chunk + 1) * grid.share, grid.rows)):
        for k in range(0, grid.width, grid.lanes):
            store(entry(y, n, grid.width), k, decoded(n, k, grid.width, weight))
