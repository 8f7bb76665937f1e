"""Moving a Line to the row that a kernel wants."""

from typing import Any

import numpy as np
from numba import njit

from nkern.cpu.params.rows import Grid, Line, Vector
from nkern.cpu.primitives.memory import load
from nkern.cpu.primitives.vector import INLINE, static_map


@njit(**INLINE)
def shifted(line: Line, distance: int, stop: int) -> Line:
    return Line(
        line.address + distance,
        line.jumps,
        line.step,
        line.repeat,
        line.extra_size,
        line.pitch,
        stop,
        line.spec,
        line.shift,
    )


@njit(**INLINE)
def followed_at(line: Line, distance: int) -> Line:
    """For `prefetch`, which takes the first jump to lead to what is wanted next."""
    return Line(line.address, (distance,), *line[2:])


@njit(**INLINE)
def row_of(operands: Any, grid: Grid, number: int, stop: int) -> Any:
    return static_map(seek, operands, (number, static_map(_wraps, grid.spans, (number,)), stop))


@njit(**INLINE)
def _wraps(span: int, number: int) -> Any:
    # Most spans are padding, and a division can cost more than a short row.
    return number if span == 1 else np.int64(np.uint64(number) // np.uint64(span))


@njit(**INLINE)
def seek(line: Line, number: int, wraps: tuple[int, ...], stop: int) -> Line:
    distance = number * line.jumps[0]
    for axis in range(len(wraps)):
        distance += wraps[axis] * line.jumps[axis + 1]
    return shifted(line, distance, stop)


@njit(**INLINE)
def entry(line: Line, index: int, stop: int) -> Line:
    return shifted(line, index * line.pitch, stop)


@njit(**INLINE)
def own(scratch: Line, chunk: int) -> Line:
    """A chunk's part of `scratch`."""
    return seek(scratch, chunk, (0,), 0)


@njit(**INLINE)
def load_at(n: int, k: int, stop: int, values: Line) -> Vector:
    return load(entry(values, n, stop), k)
