"""The launch of Hopper's GEMM: its pipeline, its tensor maps, and how its results leave."""

import math

from nkern.core.strides import ceil_div
from nkern.cuda.launch import layouts
from nkern.cuda.launch.alignment import lines_of
from nkern.cuda.launch.layouts import real_spec
from nkern.cuda.launch.matmul_tuning import EARLY_BYTES, Choice, suits_outlet
from nkern.cuda.params.hardware import HOPPER_SHARED_BYTES, WARP
from nkern.cuda.params.matmul import (
    CHUNK_COLUMNS,
    OUTLET_GROUPS,
    WARP_ROWS,
    Boxed,
    Factor,
    Outlet,
    Residency,
    TileScheduler,
)
from nkern.cuda.params.mma import BOX, LINE_BYTES, QUAD_COLUMNS, QUAD_ROWS, SWIZZLE_BYTES, Boxes, Pipeline, Wgmma
from nkern.cuda.params.views import AccessSpec
from nkern.cuda.runtime.kernel import Block, CudaDevice, TensorMap, calling, launch
from nkern.ir.matmul import MatmulTask
from nkern.ir.operand import Operand
from nkern.ir.plan import Plan
from nkern.jit.arguments import Const, Function, Tag

_MBARRIERS_BYTES = SWIZZLE_BYTES  # What follows them starts on a whole swizzle.
_MOST_STAGES = 24


def multiply(plan: Plan[CudaDevice], matmul: MatmulTask, choice: Choice, scheduler: TileScheduler) -> None:
    loader, maps = plan.device.loader, list[TensorMap]()
    real = real_spec(loader, matmul.arithmetic)
    lines = min(choice.rows, ceil_div(matmul.sizes[0], 8) * 8)
    x, x_bytes = _factor(maps, matmul.x, 0, lines)
    weight, weight_bytes = _factor(maps, matmul.weight.codes, x_bytes, choice.columns)
    has_outlet, stage_bytes = choice.split_k == 1 and suits_outlet(matmul), x_bytes + weight_bytes
    # What follows the last stage is also where a ragged tile's reads run over.
    spare_lines = max(choice.rows * (OUTLET_GROUPS if has_outlet else 1), choice.columns)
    stages = min((HOPPER_SHARED_BYTES - _MBARRIERS_BYTES - spare_lines * LINE_BYTES) // stage_bytes, _MOST_STAGES)
    end = stages * stage_bytes + _MBARRIERS_BYTES
    epilogue, vec = layouts.epilogue(matmul, real, 2, 0 if has_outlet else choice.columns)
    outlet, chunk = _outlet(maps, matmul, choice, real, lines, end) if has_outlet else (None, CHUNK_COLUMNS)
    deliver = Function("templates.outlet.send" if has_outlet else "templates.gemm_sm90.store_directly")
    vectors = [(row, first + element) for first in range(0, chunk, 8) for row in (0, 8) for element in range(0, 2, vec)]
    sums = layouts.layout([QUAD_ROWS, (WARP, choice.rows // WARP_ROWS, WARP_ROWS)], [QUAD_COLUMNS], vectors)
    kind = Tag(
        Wgmma(matmul.x.dtype.name, BOX, Boxes(BOX, x.tma.transposed.value), Boxes(BOX, weight.tma.transposed.value))
    )
    blocks = min(scheduler.count, loader.multiprocessors)
    residency = Residency(Const(choice.rows // BOX), blocks, early_k=EARLY_BYTES // (blocks * weight_bytes) * BOX)
    shape, pipeline = Tag((real.arithmetic, choice.columns // 4, 2)), Pipeline(Const(0), stages, stage_bytes)
    block = Block(choice.threads, 1, end + spare_lines * LINE_BYTES)
    tree = scheduler, pipeline, residency, x, weight, kind, shape, sums, epilogue, outlet, deliver
    launch(plan, calling("templates.gemm_sm90.run_gemm_sm90", tree, waits=False), block, blocks, *maps)


def _factor(maps: list[TensorMap], operand: Operand, offset: int, rows: int) -> tuple[Factor, int]:
    """Also the bytes that it takes of each stage."""
    transposed = lines_of(operand) == 2
    boxes, lines = (ceil_div(rows, BOX), BOX) if transposed else (1, rows)
    maps.append(layouts.tensor_map(operand, (2, 3, 1, 0) if transposed else (3, 2, 1, 0), lines))
    tma, grain = layouts.tma_operand(len(maps) - 1, maps[-1], offset, boxes, transposed), BOX if transposed else 8
    return Factor(tma, max(ceil_div(operand.shape[2], grain) * grain - rows, 0)), boxes * lines * LINE_BYTES


def _outlet(
    maps: list[TensorMap], matmul: MatmulTask, choice: Choice, real: AccessSpec, lines: int, offset: int
) -> tuple[Outlet, int]:
    """It comes with the columns of a box, which are as many as TMA can swizzle."""
    widest = max(x.dtype.itemsize for x in (matmul.y, matmul.residual) if x)
    columns = math.gcd(choice.columns, LINE_BYTES // widest)

    def boxed(operand: Operand, lines: int, group_bytes: int) -> Boxed:
        line_bytes, spec = columns * operand.dtype.itemsize, real._replace(dtype=operand.dtype.name, vec=2)
        maps.append(layouts.tensor_map(operand, (3, 2, 1, 0), lines, line_bytes))
        tma = layouts.tma_operand(len(maps) - 1, maps[-1], offset, choice.columns // columns)
        group = Const(group_bytes // (choice.rows * line_bytes))
        return Boxed(tma, Tag(spec._replace(space="shared")), Const(line_bytes), lines * line_bytes, group)

    y = boxed(matmul.y, WARP_ROWS, choice.rows * LINE_BYTES)
    y = y._replace(box_bytes=Const(choice.rows * y.line_bytes.value))
    residual = matmul.residual and boxed(matmul.residual, lines, (choice.rows + choice.columns) * LINE_BYTES)
    return Outlet(y, residual, Tag(columns // 4)), columns
