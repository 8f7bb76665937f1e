"""What the launches of maps and of rows share: a task's operands and axes, as the tuples that kernels take."""

import math
from typing import Any

from nkern.core import strides
from nkern.core.strides import Shape
from nkern.cuda.launch.alignment import check_alignment
from nkern.cuda.launch.tuning import Tiling
from nkern.cuda.params.views import AccessSpec, FastDivmod, Grid, Space, View
from nkern.cuda.runtime.kernel import Loader
from nkern.ir.operand import Operand
from nkern.ir.task import GridTask
from nkern.jit.arguments import Address, Const, Tag, padded

USUAL_NDIM = 3


def grid_of(shape: Shape, tiles: Tiling, ndim: int = USUAL_NDIM) -> Grid:
    spans = tuple(map(FastDivmod.of, padded(strides.spans(shape), max(ndim - 1, 1), 1)))
    return Grid(math.prod(shape), len(shape), spans, Const(tiles.threads), Tag(tiles.vectors))


def view_of(loader: Loader, task: GridTask, operand: Operand, tiles: Tiling, jumps: Any, step: Any) -> View:
    check_alignment(operand)
    uniform = operand.access in ("broadcast", "repeated")
    space: Space = "reused" if operand.parameter else "data"
    interleaved = operand.is_interleaved and tiles.vec > 1
    vec = 2 * tiles.vec if interleaved else tiles.vec
    spec = AccessSpec(operand.dtype.name, task.arithmetic.name, loader.capability, vec, uniform, space, interleaved)
    return View(
        address=Address.of(operand),
        jumps=jumps,
        step=step,
        repeat=FastDivmod.of(operand.repeat, task.width) if operand.access in ("repeated", "folded") else None,
        extra_size=operand.extra_axis.size,
        pitch=operand.extra_axis.stride,
        spec=Tag(spec),
    )
