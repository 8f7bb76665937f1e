"""Matrices, and which of their elements each thread holds."""

from typing import Any, NamedTuple


class Matrix(NamedTuple):
    address: Any
    jumps: Any
    """To the next batch, head and split."""
    pitch: Any
    step: Any
    rows: Any
    columns: Any
    """Beyond these, loads give 0 and stores do nothing. None is no limit."""
    spec: Any


class LayoutTerm(NamedTuple):
    """A term of a thread's first index: `thread // span % count * stride`."""

    span: Any
    count: Any
    stride: Any


class AxisLayout(NamedTuple):
    """The indices that each thread holds along one axis: the sum of its terms, plus a Tag of a step a vector."""

    low: Any
    high: Any
    steps: Any


class Place(NamedTuple):
    """This thread's indices, `first + steps`. Kept apart, the steps become constants in its loads and stores."""

    first: Any
    steps: Any


class ThreadLayout(NamedTuple):
    """The vectors that each thread holds of a tile, along each axis."""

    rows: Any
    columns: Any


class Radix(NamedTuple):
    size: Any
    divisor: Any
