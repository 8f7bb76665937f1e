"""The launch of a matmul of many rows, which packs both operands."""

from nkern.core.dtypes import BFLOAT16
from nkern.cpu.launch import operands
from nkern.cpu.launch.blocks import BLOCK_COLUMNS, PADDING, TILE_ROWS, Blocked
from nkern.cpu.launch.operands import register_lanes, unrolled, vector_lanes
from nkern.cpu.params import host
from nkern.cpu.params.matmul import Fetching, Packing
from nkern.ir.formats import Weight
from nkern.ir.matmul import MatmulTask
from nkern.ir.operand import Operand
from nkern.ir.plan import Plan
from nkern.jit.arguments import Const, Function

_STEP_BYTES = 1024  # Of each row of inputs, in one step along K.
_SPAN_BYTES = 512  # Packed from each row of a weight that is stored along N: shorter runs waste memory's bandwidth.
_BURST_BYTES = 512
_LEAST_INTERVAL = 4  # Memory could not keep up with more frequent bursts.


def in_pairs(matmul: MatmulTask) -> bool:
    values = matmul.weight.values
    return host.MULTIPLIES_PAIRS and values is not None and matmul.x.dtype == values.dtype == BFLOAT16


def transpose_of(matrices: Operand | None) -> Operand | None:
    """If they are stored a column at a time."""
    if matrices is None or matrices.access == "contiguous" or 1 in matrices.shape[2:]:
        return None
    transpose = matrices.transposed()
    return transpose if transpose.access == "contiguous" else None


def run_gemm(plan: Plan, matmul: MatmulTask, transpose: Weight | None) -> None:
    size, depth = matmul.arithmetic.itemsize, 2 if in_pairs(matmul) else 1
    lanes, square, step = vector_lanes(matmul.arithmetic), register_lanes(matmul.arithmetic), _STEP_BYTES // size
    if transpose:
        pack, side, span = "templates.gemm.pack_columns", lanes, _SPAN_BYTES // size * depth
    else:
        pack, side, span = "templates.gemm.pack_rows", square, lanes
    turned = transpose_of(matmul.x) if depth == 1 else None
    fill, x_lanes = ("templates.gemm.turn_inputs", square) if turned else ("templates.gemm.copy_inputs", lanes)
    blocked = Blocked(plan, matmul, TILE_ROWS, 1, lanes, BLOCK_COLUMNS)
    inputs = blocked.scratch(blocked.cut.height + square, step + PADDING)  # A square may hang over the last row.
    panels = blocked.scratch(span // lanes * step, lanes)
    packing = Packing(
        fill=Function(fill),
        inputs=operands.scratch(inputs, x_lanes),
        numbers=operands.scratch(inputs, lanes, "broadcast"),
        pack=Function(pack),
        pieces=operands.scratch(panels, side),
        panels=operands.scratch(panels, lanes),
        square=unrolled(square),
        span=Const(span),
        add=Function("templates.pairs.add_paired_terms" if depth == 2 else "templates.gemm.add_terms"),
        depth=Const(depth),
        pairs=Const(1) if depth == 2 else None,
    )
    rows, run = (step * depth, span) if transpose else (span, step * depth)
    burst = min(8 * _BURST_BYTES // matmul.weight.bits, run)
    # So that the bursts for one panel are spread over all the tiles of the panel before it.
    interval = max(blocked.cut.height // TILE_ROWS * burst // (lanes * depth), _LEAST_INTERVAL)
    ahead = Fetching(Const(transpose is not None), Const(rows), Const(run), Const(burst), interval)
    x, weight = operands.matrices(turned or matmul.x, x_lanes), operands.stored(transpose or matmul.weight, side)
    if depth == 2:
        x = operands.in_words(x)
        weight = weight if transpose else weight._replace(parts=(operands.in_words(weight.parts[0]),))
    blocked.launch("templates.gemm.gemm", x, weight, blocked.tile._replace(step=Const(step)), packing, ahead)
