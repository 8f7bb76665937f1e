"""Tensor-core tiles: how threads share them, and how they reach shared memory on Hopper.

An accumulator is a Tile with a vector for each of a thread's rows, which are eight apart. The four threads of a quad
share those rows, and each holds two neighbouring columns of every eight. So a number for each row, or for each column,
broadcasts over it. The left operand of a product has the same layout, and so one product's result can feed the next.
"""

from typing import Any, NamedTuple

from nkern.jit.arguments import Const

QUAD = 4
QUAD_ROWS, QUAD_COLUMNS = (QUAD, 8, 1), (1, QUAD, 2)
"""The LayoutTerms of a thread's first row and column in its warp's accumulator."""
MMA_K = 16
"""How deep one instruction goes."""

WARPGROUP = 128
"""The threads that multiply together on Hopper."""
BOX = 64
"""How many rows they take, and how many elements TMA puts in a line."""
LINE_BYTES = 2 * BOX
BOX_BYTES = BOX * LINE_BYTES
SWIZZLE_BYTES = 8 * LINE_BYTES
"""The pattern in which TMA lays lines out repeats after these, and starts at a multiple of them."""


class Boxes(NamedTuple):
    """An operand of wgmma in shared memory, as TMA lays it out: boxes of `lines` lines, one after another."""

    lines: int = BOX
    transposed: bool = False
    """Whether its lines run along M or N, and not K."""


class Wgmma(NamedTuple):
    """What `wgmma` needs to know when compiling."""

    dtype: str
    depth: int
    a: Boxes | None
    """None if it is in registers."""
    b: Boxes
    accumulates: bool = True


class Pipeline(NamedTuple):
    """Stages of shared memory, and after them two mbarriers for each: whether it is full, and whether it is free."""

    offset: Any
    stages: Any
    stage_bytes: Any
    readers: Any = Const(1)
    """How many threads of each warp free a stage: all, if each reads it for itself."""
    writers: Any = Const(1)
    """How many arrivals make a stage full."""


class Turn(NamedTuple):
    """How far a producer or a consumer has come round a Pipeline."""

    stage: Any
    phase: Any


class TmaOperand(NamedTuple):
    """An operand that TMA brings in `boxes` boxes a stage."""

    map: Any
    """A Tag of its number among the kernel's tensor maps."""
    offset: Any
    boxes: Any
    transposed: Any
    batches: Any
    heads: Any
    """0 where the operand is broadcast, and otherwise 1."""
