"""Cuts a task into pieces whose operands each fit in one binding, which may be far smaller than a buffer."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import TypeVar

from nkern.core.strides import Shape, ceil_div, ceil_power
from nkern.errors import DeviceError
from nkern.ir.operand import Operand
from nkern.ir.task import GridTask

_T = TypeVar("_T", bound=GridTask)

Cut = Callable[[_T], tuple[int, int]]
"""Given a piece that is too large: the axis to cut, and the length that the cut must be a multiple of."""


def span(operand: Operand) -> int:
    low, high = operand.reach
    return high - low


def longest_axis(operand: Operand) -> int:
    """That along which it reaches furthest."""
    reaches = [(size - 1) * abs(stride) for size, stride in zip(operand.shape, operand.strides)]
    return reaches.index(max(reaches))


def pieces(task: _T, fits: Callable[[_T], bool], cut: Cut[_T]) -> Iterator[tuple[_T, Shape]]:
    """Each piece, and the index in `task` of its first element."""
    boxes = [((0,) * len(task.shape), task.shape)]
    while boxes:
        starts, stops = boxes.pop()
        piece = task.changed(partial(_boxed, starts, stops))
        if fits(piece):
            yield piece, starts
            continue
        axis, grain = cut(piece)
        if piece.shape[axis] <= grain:
            raise DeviceError(f"webgpu: a row of {task.width} elements is more than {task.kernel} can bind at once")
        # A power of two keeps the second piece as well aligned as the first.
        middle = starts[axis] + grain * ceil_power(ceil_div(piece.shape[axis], grain)) // 2
        boxes.append(((*starts[:axis], middle, *starts[axis + 1 :]), stops))
        boxes.append((starts, (*stops[:axis], middle, *stops[axis + 1 :])))


def _boxed(starts: Shape, stops: Shape, operand: Operand) -> Operand:
    skipped = (*starts[:-1], starts[-1] // operand.repeat)
    offset = operand.offset + sum(count * stride for count, stride in zip(skipped, operand.strides))
    return replace(operand, shape=tuple(stop - start for start, stop in zip(starts, stops)), offset=offset)
