"""The launches of a matmul of a few rows: one that makes its inputs ready, if need be, and the GEMV."""

from nkern.core.dtypes import FLOAT32
from nkern.core.strides import ceil_div
from nkern.cpu.launch import operands
from nkern.cpu.launch.blocks import BLOCK_COLUMNS, FEW_TILE_ROWS, PADDING, Blocked, widened_inputs
from nkern.cpu.launch.operands import register_lanes
from nkern.cpu.params import host
from nkern.cpu.params.matmul import Factors, Stored, Sweep, Widening
from nkern.cpu.params.rows import Grid
from nkern.cpu.runtime.kernel import launch
from nkern.ir.formats import INT8, NF4, SUPER_BLOCK, Weight
from nkern.ir.matmul import MatmulTask
from nkern.ir.operand import Operand, Operands
from nkern.ir.plan import Plan
from nkern.ir.reduce import run_rows
from nkern.ir.task import RowTask
from nkern.jit.arguments import Const, Function


def run_gemv(plan: Plan, matmul: MatmulTask) -> None:
    weight, factors, overlaps, size_k = matmul.weight, None, False, matmul.sizes[2]
    height, width, lanes = _tile(matmul)
    if weight.format is INT8:  # Its scales can be taken out of the loop.
        weight, (x, factors) = Weight.dense(weight.codes), _int8_inputs(plan, matmul, lanes)
    stored = operands.stored(weight, lanes)
    run = len(stored.phases) * lanes
    if in_phases := run > lanes:
        overlaps = size_k >= run and size_k % min(weight.block_size, run) == 0
        x = _dealt_inputs(plan, matmul, stored, lanes, size_k - run if overlaps else size_k)
    elif not factors:
        x = widened_inputs(plan, matmul)
    blocked, row_bytes = Blocked(plan, matmul, height, width, lanes, BLOCK_COLUMNS), ceil_div(size_k * weight.bits, 8)
    widenings = _widenings(blocked, weight, run) if weight.format.grain == SUPER_BLOCK else None
    sweep = Sweep(
        overlaps=Const(overlaps),
        packed=Const(weight.codes.access == "contiguous" and weight.codes.strides[-2] == row_bytes),
        ahead=width + ceil_div(host.BYTES_AHEAD, row_bytes),
        add=Function("templates.gemv.add_scaled_sums" if in_phases and height == 1 else "templates.gemv.add_products"),
        cells=operands.scratch(blocked.sums, lanes, "broadcast"),
        prepare=Function("templates.gemv.with_wide_scales" if widenings else "templates.gemv.as_stored"),
        widenings=widenings,
    )
    inputs = operands.matrices(x, lanes, padded=in_phases)
    blocked.launch("templates.gemv.gemv", inputs, stored, blocked.tile, sweep, factors=factors)


def _tile(matmul: MatmulTask) -> tuple[int, int, int]:
    """Its rows, its columns, and the lanes of each sum."""
    rows, lanes, decodes = matmul.sizes[0], register_lanes(matmul.arithmetic), matmul.weight.format.has_blocks
    if rows == 1:
        is_crowded = matmul.weight.format is NF4 and host.REGISTER_BYTES == 32  # Its levels come in four parts.
        return 1, 2 if is_crowded else 4, lanes if decodes else 2 * lanes
    if host.HAS_MASKS:
        return FEW_TILE_ROWS, 4, lanes
    if decodes:  # Of 16 registers, the decoder needs half.
        return (FEW_TILE_ROWS, 2, lanes) if rows <= FEW_TILE_ROWS else (2 * FEW_TILE_ROWS, 1, lanes)
    return FEW_TILE_ROWS, 3, lanes


def _widenings(blocked: Blocked, weight: Weight, run: int) -> tuple[Widening | None, ...]:
    planes, lanes, cover = weight.planes, blocked.lanes, SUPER_BLOCK // weight.block_size

    def widening(plane: Operand | None, supers: Operand | None, zero: int) -> Widening | None:
        if plane is None or supers is None:
            return None
        narrow = operands.plane(plane, 1, lanes, lanes), operands.plane(supers, cover, lanes, lanes)
        wide = blocked.scratch(len(blocked.tile.columns) + 1, plane.shape[1])  # A row more, for a Vector's overhang.
        views = operands.matrices(wide, lanes, padded=True), operands.plane(wide, weight.block_size, run, lanes)
        return Widening(*narrow, Const(zero), *(view._replace(jumps=(wide.strides[0], Const(0))) for view in views))

    scales = widening(planes.scales, planes.super_scales, weight.format.scale_zero)
    return scales, widening(planes.offsets, planes.super_offsets, 0)


def _dealt_inputs(plan: Plan, matmul: MatmulTask, weight: Stored, lanes: int, last: int) -> Operand:
    (rows, _, size_k), run = matmul.sizes, len(weight.phases) * lanes
    x = plan.scratch((1, 1, 2 * rows, ceil_div(size_k, run) * run + PADDING), FLOAT32)
    lines = operands.matrices(matmul.x, lanes), operands.matrices(x, lanes, padded=True)
    grid = Grid(rows, size_k, None, Const(lanes), None)
    launch(plan, "templates.dequant.run_dealing", (grid, weight.phases, last, *lines), lanes, 1)
    return x


def _int8_inputs(plan: Plan, matmul: MatmulTask, lanes: int) -> tuple[Operand, Factors]:
    """The inputs of a matmul over an int8 matrix's bare codes."""
    (mx, rx), (my, ry), x = matmul.weight.per("column"), matmul.weight.per("row"), matmul.x
    scaled, totals, offsets = (plan.scratch((*x.shape[:-1], width), FLOAT32) for width in (x.shape[-1], 1, 1))
    outputs: Operands = {"scaled": scaled, "totals": totals, "offsets": offsets}
    run_rows(plan, RowTask("matmul.int8_inputs", x.shape, {"x": x, "mx": mx, "rx": rx}, outputs, passes=1))
    by_column = (operands.matrices(part, lanes) for part in (ry, my))
    by_row = (operands.matrices(operand, lanes, "broadcast") for operand in (totals, offsets))
    return scaled, Factors(*by_column, *by_row)
