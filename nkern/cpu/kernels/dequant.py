"""The formats of a weight. A decoder gives row `n` from column `k` on, and reads nothing from `stop` on."""

from typing import Any

from numba import njit

from nkern.cpu.params.matmul import Run, Stored
from nkern.cpu.params.rows import Line, Vector
from nkern.cpu.primitives.codes import load_codes, spread
from nkern.cpu.primitives.lines import load_at, shifted
from nkern.cpu.primitives.memory import load, load_or
from nkern.cpu.primitives.vector import INLINE, static_map
from nkern.ir.formats import SUPER_BLOCK


@njit(**INLINE)
def dense(n: int, k: int, stop: int, weight: Stored) -> Vector:
    return load_at(n, k, stop, weight.parts[0])


@njit(**INLINE)
def int8(n: int, k: int, stop: int, weight: Stored) -> Vector:
    codes, mx, rx, my, ry = weight.parts
    scaled = load_at(n, k, stop, codes) * (1 / 255) * load_at(n, 0, 1, ry) * load_at(0, k, stop, rx)
    return scaled + load_at(n, 0, 1, my) + load_at(0, k, stop, mx)


@njit(**INLINE)
def blocks(n: int, k: int, stop: int, weight: Stored) -> Run:
    codes, scales, high, offsets, super_scales, super_offsets = static_map(_row, weight.parts, (n, k, stop))
    scale = _for_each_lane(scales, weight.scale_zero, super_scales, k, weight.coding)
    (offset,) = static_map(_for_each_lane, (offsets,), (0, super_offsets, k, weight.coding))
    return Run(load_codes(codes, high, k, weight.coding), scale, offset, weight.coding)


@njit(**INLINE)
def _row(plane: Line, n: int, k: int, stop: int) -> Line:
    # Counting from `k` lets the compiler see when a whole Vector is left.
    return shifted(plane, n * plane.pitch, (k >> plane.shift) + (stop - k - 1 >> plane.shift) + 1)


@njit(**INLINE)
def _for_each_lane(plane: Line, zero: int, supers: Line | None, k: int, coding: Any) -> Vector:
    return spread((load(plane, k >> plane.shift) - zero) * load_or(supers, k // SUPER_BLOCK, 1.0), coding)
