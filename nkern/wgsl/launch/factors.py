"""A matmul's operands on its five axes: how they are cut to fit in bindings, and how wide their loads can be."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from nkern.core.strides import Shape, ceil_div, ceil_power
from nkern.ir.formats import Weight
from nkern.ir.operand import Operand
from nkern.wgsl.launch import bindings
from nkern.wgsl.params.steps import WIDEST_LOAD, Vec, is_aligned

BATCHES, HEADS, M, N, K = range(5)
X_AXES, WEIGHT_AXES, Y_AXES = (BATCHES, HEADS, M, K), (BATCHES, HEADS, N, K), (BATCHES, HEADS, M, N)
_WORD = 4


class Interval(NamedTuple):
    """Unlike a `range`, it may be symbolic."""

    start: int
    stop: int

    @property
    def size(self) -> int:
        return self.stop - self.start


Box = tuple[Interval, ...]
"""An interval on each of the five axes."""


class Factor(NamedTuple):
    operand: Operand
    axes: Shape
    """Which of the matmul's axes its four are."""
    cover: int = 1
    """How many places on the last of those an element stands for."""
    in_vecs: bool = True
    """Whether it is read a vector at a time, or else an element for each vector."""

    def part(self, box: Box) -> Operand:
        *outer, last = (box[axis] for axis in self.axes)
        operand = self.operand.sliced(3, last.start // self.cover, ceil_div(last.stop, self.cover))
        for axis, places in enumerate(outer):
            operand = operand.sliced(axis, places.start, places.stop)
        return operand

    @property
    def lies_transposed(self) -> bool:
        """Whether neighbours in memory are in different rows."""
        operand = self.operand
        apart = operand.strides[3] != operand.dtype.itemsize and min(operand.shape[2:]) > 1
        return apart and self.in_vecs and operand.strides[2] == operand.dtype.itemsize

    def transposed(self) -> "Factor":
        return Factor(self.operand.transposed(), (*self.axes[:2], self.axes[3], self.axes[2]))

    def vec(self, box: Box, places: int) -> Vec:
        """How a shader reads this many places of a row."""
        operand, elements = self.part(box), max(places // self.cover, 1) if self.in_vecs else 1
        least = min(elements * operand.dtype.itemsize, WIDEST_LOAD)
        return Vec(elements, next((load for load in (max(least, _WORD), least) if is_aligned(operand, load)), 0))


Factors = dict[str, Factor]


def of_weight(weight: Weight) -> Factors:
    if weight.values:
        return {"values": Factor(weight.values, WEIGHT_AXES)}
    found = {}
    for part, stored in weight.parts.items():
        cover = weight.format.cover(part, weight.block_size)
        shape = 1, 1, weight.shape[0], ceil_div(weight.shape[1], cover)
        operand = (stored.unsqueezed() if part.per == "row" else stored).broadcast(shape)
        if part.per != "row":
            operand = replace(operand, strides=(*operand.strides[:3], part.dtype.itemsize))
        found[part.role] = Factor(operand, WEIGHT_AXES, cover, in_vecs=part.per in ("weight", "high bits", "column"))
    return found


def fitted(sizes: Shape, factors: Factors, max_binding_size: int) -> Shape:
    """The sizes of a box whose part of every factor fits in `max_binding_size`."""
    for factor in factors.values():
        while bindings.span(part := factor.part(box_of(sizes))) > max_binding_size:
            sizes = halved(sizes, factor.axes[bindings.longest_axis(part)])
    return sizes


def halved(sizes: Shape, axis: int) -> Shape:
    """A power of two keeps later boxes as well aligned as the first."""
    return (*sizes[:axis], ceil_power(sizes[axis]) // 2, *sizes[axis + 1 :])


def boxes(whole: Shape, sizes: Shape) -> Iterator[Box]:
    """Boxes of `sizes`, or smaller at the far edges, that make up `whole`. The last axis runs fastest."""
    return itertools.product(*(intervals(0, end, size) for end, size in zip(whole, sizes)))


def intervals(start: int, stop: int, size: int) -> Iterator[Interval]:
    while start < stop:
        yield Interval(start, min(start + size, stop))
        start += size


def box_of(sizes: Shape) -> Box:
    return tuple(Interval(0, size) for size in sizes)


def decoder_constants(weight: Weight) -> dict[str, Any]:
    return {
        "decoder": weight.format.name,
        "form": weight.format,
        "planes": tuple(part.role for part in weight.parts),
        "covers": tuple((part.role, weight.format.cover(part, weight.block_size)) for part in weight.parts),
        "block_size": weight.block_size,
    }


def weight_sizes(weight: Weight, box: Box) -> dict[str, int | float]:
    return {"n": box[N].size, "k": box[K].size, "into_block": box[K].start % weight.block_size}
