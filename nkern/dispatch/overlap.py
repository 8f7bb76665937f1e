"""Which of a call's arrays lie near enough in memory for a result or a state to overlap another."""

from typing import Any

from nkern.arrays.adapters import LIBRARIES
from nkern.ir.plan import Overlaps
from nkern.ir.schema import Schema

_Collision = tuple[int, int, int, int]
"""Two arguments, and the distances between which their ranges of bytes meet."""


class Watch:
    """The pairs of arrays to watch in the calls that have one key. It stands for that key, and is faster to hash."""

    def __init__(self, op: Schema, given: tuple[Any, ...], descriptions: list[Any]) -> None:
        self._collisions = _find_collisions(op, given, descriptions)

    def overlaps(self, addresses: list[int]) -> Overlaps:
        found: Overlaps = ()
        for a, b, low, high in self._collisions:
            if low < (gap := addresses[a] - addresses[b]) < high:
                found += ((a, b, gap),)
        return found


def _find_collisions(op: Schema, given: tuple[Any, ...], descriptions: list[Any]) -> list[_Collision]:
    """For each out or state, and each array before it."""
    found: list[_Collision] = []
    extents: list[tuple[int, int, int]] = []
    for arg, description in enumerate(descriptions):
        if description:
            low, high = _extent(description, LIBRARIES[type(given[arg])].counts_elements)
            if arg >= len(op.inputs) or arg in op.updated:
                found += [(arg, other, start - high, stop - low) for other, start, stop in extents]
            extents.append((arg, low, high))
    return found


def _extent(description: Any, counts_elements: bool) -> tuple[int, int]:
    """As `strides.extent`, without the time that a Layout takes."""
    low = high = 0
    for size, stride in zip(description[0], description[1]):
        if not size:
            return 0, 0
        if stride < 0:
            low += (size - 1) * stride
        else:
            high += (size - 1) * stride
    item = description[2].itemsize
    return (low * item, (high + 1) * item) if counts_elements else (low, high + item)
