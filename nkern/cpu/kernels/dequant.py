"""The formats of a weight. A decoder gives a Vector of row `n` from column `k` on, and reads nothing from `stop` on."""

from numba import njit

from nkern.cpu.params.rows import Line, Vector
from nkern.cpu.primitives.lines import entry, load_at
from nkern.cpu.primitives.memory import load_nibbles
from nkern.cpu.primitives.registers import table_of
from nkern.cpu.primitives.vector import INLINE
from nkern.ir.formats import NF4_LEVELS

_nf4_level = table_of(NF4_LEVELS)


@njit(**INLINE)
def dense(n: int, k: int, stop: int, values: Line) -> Vector:
    return load_at(n, k, stop, values)


@njit(**INLINE)
def int8(n: int, k: int, stop: int, codes: Line, mx: Line, rx: Line, my: Line, ry: Line) -> Vector:
    scaled = load_at(n, k, stop, codes) * (1 / 255) * load_at(n, 0, 1, ry) * load_at(0, k, stop, rx)
    return scaled + load_at(n, 0, 1, my) + load_at(0, k, stop, mx)


@njit(**INLINE)
def nf4(n: int, k: int, stop: int, codes: Line, absmax: Line) -> Vector:
    first = k >> 1
    levels = _nf4_level(load_nibbles(entry(codes, n, first + (stop - k + 1 >> 1)), first))
    return levels * load_at(n, k >> absmax.shift, stop, absmax)
