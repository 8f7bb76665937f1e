"""What the launches of maps and of rows share: a task's operands and axes, as the records that kernels take."""

import math
from collections.abc import Iterable
from typing import Any

from nkern import strides
from nkern.cuda import tiling
from nkern.cuda.kernels import Loader, calling
from nkern.cuda.records import Divisor, Form, Grid, Space, View
from nkern.cuda.tiling import Tiling
from nkern.jit.arguments import Address, Arguments, Fixed, Tag, padded
from nkern.strides import Shape
from nkern.tasks import Operand, Task

USUAL_RANK = 3


def template_call(template: str, *tree: Any, early: Iterable[Operand] = ()) -> Arguments:
    return calling(f"templates.{template}", tree, early=early)


def grid_of(shape: Shape, tiles: Tiling, rank: int = USUAL_RANK) -> Grid:
    spans = tuple(map(Divisor.of, padded(strides.spans(shape), max(rank - 1, 1), 1)))
    return Grid(math.prod(shape), len(shape), spans, Fixed(tiles.threads), Tag(tiles.runs))


def view_of(loader: Loader, task: Task, operand: Operand, tiles: Tiling, jumps: Any, step: Any) -> View:
    tiling.check_alignment(operand)
    uniform = operand.access in ("broadcast", "repeated")
    space: Space = "reused" if operand.parameter else "streamed"
    return View(
        address=Address.of(operand),
        jumps=jumps,
        step=step,
        repeat=Divisor.of(operand.repeat, task.width) if operand.access == "repeated" else None,
        depth=operand.depth,
        pitch=operand.pitch,
        form=Tag(Form(operand.dtype.name, task.arithmetic.name, loader.capability, tiles.lanes, uniform, space)),
    )
