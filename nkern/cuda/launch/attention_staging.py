"""The launch of one of the attention kernels whose own threads bring their operands to shared memory."""

import math
from typing import Any

from nkern.cuda.launch.attention_layouts import Layouts, columns_of
from nkern.cuda.launch.attention_tuning import vec_of
from nkern.cuda.launch.layouts import Terms, axis_layout, layout, shared
from nkern.cuda.params.attention import Reader, Schedule, Staged
from nkern.cuda.params.hardware import PAIRS, VECTOR_BYTES, WARP
from nkern.cuda.params.layout import ThreadLayout
from nkern.cuda.params.mma import LINE_BYTES, MMA_K, QUAD, QUAD_COLUMNS
from nkern.cuda.runtime.kernel import Block, CudaDevice, calling, launch
from nkern.ir.operand import Operand
from nkern.ir.plan import Plan
from nkern.jit.arguments import Const, Function, Tag

_PLAIN_SPAN = 8  # Channels for each turn of a loop that would take long to compile if it were unrolled.


def launch_staged(
    plan: Plan[CudaDevice], kernel: Layouts, template: str, schedule: Schedule, given: tuple[Any, ...]
) -> None:
    call = calling(f"templates.attention.{template}", (schedule, kernel.scoring(), kernel.scores, *given))
    launch(plan, call, Block(kernel.tiles.warps * WARP, 1, kernel.shared_bytes), schedule.order.count)


def staged(kernel: Layouts, held: tuple[Operand, ...], streamed: tuple[Operand, ...]) -> tuple[Staged, ...]:
    """The `held` operands have the work tile's rows, and the `streamed` ones a step's."""
    return *(_staged(kernel, x, is_held=True) for x in held), *(_staged(kernel, x, is_held=False) for x in streamed)


def _staged(kernel: Layouts, operand: Operand, *, is_held: bool) -> Staged:
    tiles, spec, vec = kernel.tiles, kernel.spec, vec_of(operand)
    count, width, pitch = tiles.rows if is_held else tiles.columns, tiles.padded(operand), tiles.pitch(operand)
    offset = kernel.allocate(count * pitch)
    across = math.gcd(width // vec, LINE_BYTES // (vec * operand.dtype.itemsize), WARP)
    down = tiles.warps * WARP // across
    rows = axis_layout([(across, down, 1)], range(0, count, down))
    copying = ThreadLayout(rows, axis_layout([(1, across, vec)], range(0, width, across * vec)))
    place = shared(offset, pitch, spec._replace(vec=vec), operand.dtype)

    def reader(vec: int, role: str | None, rows: Terms, columns: Terms, vectors: list[tuple[int, int]]) -> Reader:
        read = spec._replace(vec=vec, arithmetic=PAIRS[operand.dtype] if role else spec.arithmetic)
        return Reader(shared(offset, pitch, read, operand.dtype), layout(rows, columns, vectors), role and Tag(role))

    if tiles.engine == "mma":  # Each thread points to eight elements of 16 by 16.
        step, span, add, lines, halves = MMA_K, width, "add_by_mma", (1, 16, 1), (16, 2, 8)
        blocks = [(row, 0) for row in range(0, tiles.warp_rows if is_held else count, 16)]
        if is_held:
            dotted = reader(8, "a", [lines, kernel.warp_term], [halves], blocks)
        else:
            dotted = reader(8, "b", [(1, 8, 1), halves], [(8, 2, 8)], blocks)
        summed = reader(8, "b.T", [lines], [halves], [(0, column) for column in range(0, width, 16)])
    else:
        step, span, add = VECTOR_BYTES // kernel.task.arithmetic.itemsize, _PLAIN_SPAN, "add_plainly"
        if is_held:
            quads = QUAD, min(tiles.warp_rows, 8), 1  # Any that have no row read another's.
            dotted = reader(step, None, [quads, kernel.warp_term], [], [(row, 0) for row in kernel.own_rows])
        else:
            dotted = reader(step, None, [QUAD_COLUMNS], [], [(row, 0) for row in columns_of(count, 1).steps.value])
        summed = reader(2, None, [], [QUAD_COLUMNS], [(0, column) for column in range(0, width, 8)])
    return Staged(
        matrix=kernel.by_head(operand, vec, width),
        shared=place._replace(rows=Const(count)) if count % down else place,
        layout=copying,
        dotted=dotted,
        steps=tuple(map(Const, range(0, span, step))),
        span=Const(span),
        width=Const(width),
        summed=summed,
        sums=kernel.accumulator(width),
        add=Function(f"templates.attention.staging.{add}"),
    )
