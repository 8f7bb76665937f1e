"""The launches of row kernels."""

from nkern.core.dtypes import FLOATS
from nkern.core.strides import ceil_div, ceil_power
from nkern.cpu.launch.fused import kernel_of
from nkern.cpu.launch.views import CHUNK, MOST_CHUNKS, WIDE_VECTOR_BYTES, chunks_for, grid_of, line_of
from nkern.cpu.params.rows import AccessSpec, Bands, Line, Splits
from nkern.cpu.runtime.kernel import launch
from nkern.ir.operand import Operand
from nkern.ir.plan import Plan
from nkern.ir.task import LONGEST_CHAIN, RowTask
from nkern.jit import arguments
from nkern.jit.arguments import Address, Const, Real, Tag

_MOST_PARTIALS = 64
_ROWS_A_PARTIAL = 16  # The fewest rows that add to one part of a sum, as a thread must clear it first.
_WIDEST_WHOLE_ROW = 1 << 18  # Wider rows no longer fit in a core's cache, and may be too few to go round.
_SPLIT_WIDTH = 1 << 15
_LEAST_ACROSS = 4
_WIDEST_ACROSS = 1 << 13  # A Vector of wider rows no longer fits in a core's cache.


def prefers_copy(task: RowTask, operand: Operand) -> bool:
    is_scattered = operand.is_transposed or operand.access == "folded"
    return is_scattered and not operand.parameter and not _runs_across(task)


def splits(plan: Plan, task: RowTask) -> int:
    if task.width <= _WIDEST_WHOLE_ROW or _runs_across(task):
        return 1
    return min(ceil_div(task.width, _SPLIT_WIDTH), MOST_CHUNKS)


def prepare(plan: Plan, task: RowTask) -> int:
    if _runs_across(task):
        _prepare_across(plan, task)
        return 0
    lanes = _lanes(task, task.width)
    pieces = splits(plan, task)
    most = min(_MOST_PARTIALS, task.rows // (_ROWS_A_PARTIAL * task.period)) if task.summing else MOST_CHUNKS
    share = ceil_div(task.rows, max(min(task.rows * task.width // CHUNK, most), 1))
    if task.summing:
        share = min(share, LONGEST_CHAIN * task.period)
    share = ceil_div(share, task.period) * task.period
    partials = ceil_div(task.rows, share)
    # Where the parts are few, each entry of their period is a chunk of its own.
    phases = task.period if partials < _MOST_PARTIALS and share // task.period * task.width >= CHUNK // 4 else 1
    if task.totals:
        length = ceil_div(task.width, pieces * lanes) * lanes
        splitting = Splits(pieces, length, Const(1), Const(task.current_pass), Address.of(task.totals), long=Const(1))
    else:
        splitting = _unsplit(task, lanes)
    operands = (
        *(x and line_of(task, x, lanes) for x in task.inputs.values()),
        *(line_of(task, y, lanes) if y and task.writing else None for y in task.outputs.values()),
    )
    sums = tuple(line_of(task, total, lanes) if total and task.writing else None for total in task.sum_rows())
    reciprocal, grid = Real(1 / task.width, task.arithmetic), grid_of(task, lanes, share)
    tree = grid, splitting, task.period, phases, reciprocal, kernel_of(task), operands, sums, arguments.extras(task)
    launch(plan, "templates.rows.run_rows", tree, lanes, partials * phases * pieces)
    return partials


def _prepare_across(plan: Plan, task: RowTask) -> None:
    reciprocal, is_folded, task = Real(1 / task.width, task.arithmetic), task.line > 0, _unfolded(task)
    block_rows = task.shape[-2]
    lanes = _lanes(task, block_rows)
    in_block = ceil_div(block_rows, lanes)
    bands = Bands(task.rows // block_rows * in_block, in_block, block_rows, Const(lanes), Const(is_folded))
    share = ceil_div(bands.count, chunks_for(task.rows * task.width))

    def line(x: Operand) -> Line:
        spec = AccessSpec(x.dtype.name, _across(x).access, lanes, task.arithmetic.name, across=True)
        return line_of(task, x, lanes)._replace(step=x.strides[-1], spec=Tag(spec))

    operands = tuple(x and line(x) for x in (task.operands | task.sums).values())
    grid = grid_of(task, 1, share)
    tree = grid, _unsplit(task, 1), bands, reciprocal, kernel_of(task), operands, arguments.extras(task)
    launch(plan, "templates.rows.run_across", tree, lanes, ceil_div(bands.count, share))


def _runs_across(task: RowTask) -> bool:
    """Stricter than `RowTask.lies_across`: to be a Vector's lanes, rows must be neighbours, and have no index."""
    if task.line:  # A folded row's lines take the place of rows, and must all be in one Vector.
        lines = task.width // task.line
        return lines <= _lanes(task, lines) and _runs_across(_unfolded(task))
    if task.summing or task.width > _WIDEST_ACROSS or task.shape[-2] < _LEAST_ACROSS:
        return False
    side_by_side = all(x.repeat == 1 and _across(x).access != "strided" and x.dtype in FLOATS for x in task.present)
    return side_by_side and any(x.is_transposed for x in task.present)


def _unfolded(task: RowTask) -> RowTask:
    return task.changed(lambda operand: operand.unfolded(task.line)) if task.line else task


def _across(operand: Operand) -> Operand:
    return operand.view(operand.shape[:-1], operand.strides[:-1])


def _lanes(task: RowTask, length: int) -> int:
    return min(WIDE_VECTOR_BYTES // task.arithmetic.itemsize, max(ceil_power(length), 8))


def _unsplit(task: RowTask, lanes: int) -> Splits:
    return Splits(Const(1), task.width, Const(0), Const(0), Const(0), long=Const(task.width > lanes * LONGEST_CHAIN))
