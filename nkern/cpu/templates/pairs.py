"""The GEMM's tile for bfloat16 by bfloat16, where one instruction takes two terms of each sum.

That instruction takes subnormal factors and sums for 0, so it is only used where there can be none.
"""

from numba import njit

from nkern.cpu.params.matmul import RegisterTile
from nkern.cpu.params.rows import Line, Vectors
from nkern.cpu.primitives.lines import load_at
from nkern.cpu.primitives.pairs import add_pairs, exponent_of_least, half_of, keys_of, lesser
from nkern.cpu.primitives.registers import add_outer
from nkern.cpu.primitives.vector import INLINE, static_map

_LEAST_NORMAL, _FRACTION_BITS = -126, 7


@njit(**INLINE)
def least_exponent(words: Line, rows: int, columns: int, tile: RegisterTile, pairs: int | None) -> int:
    """Among the numbers that are not 0. Without `pairs` nothing is looked at."""
    if pairs is None:
        return 0
    least = keys_of(tile.zeros[0])
    for i in range(rows):
        for j in range(0, columns, tile.lanes):
            least = lesser(least, keys_of(load_at(i, j, 0, words)))
    return exponent_of_least(least)


@njit(**INLINE)
def may_flush(a: int, b: int) -> bool:
    """By the operands' least exponents. Every sum is a multiple of the last place of the least product."""
    return min(a, b, a + b - 2 * _FRACTION_BITS) < _LEAST_NORMAL


@njit(**INLINE)
def add_paired_terms(totals: Vectors, tile: RegisterTile, numbers: Line, panel: Line, start: int, stop: int) -> Vectors:
    for k in range(start, stop):
        totals = add_pairs(totals, static_map(load_at, tile.rows, (k, 0, numbers)), load_at(k, 0, 0, panel))
    return totals


@njit(**INLINE)
def unflushed_sums(tile: RegisterTile, numbers: Line, panel: Line, size: int, pairs: int | None) -> Vectors:
    """A term at a time."""
    totals = tile.zeros
    if pairs is not None:
        for k in range(2 * size):
            inputs = static_map(half_of, static_map(load_at, tile.rows, (k >> 1, 0, numbers)), (k,))
            totals = add_outer(totals, inputs, (half_of(load_at(k >> 1, 0, 0, panel), k),))
    return totals
