"""Sums over rows: how many row groups keep one, and where they write it."""

from collections.abc import Callable

from nkern.core import strides
from nkern.core.strides import ceil_div
from nkern.cuda.launch.alignment import is_vectorizable
from nkern.cuda.launch.tuning import Tiling
from nkern.cuda.params.hardware import SECTOR_BYTES, WARP
from nkern.cuda.params.views import Outlets, View
from nkern.ir.operand import Operand
from nkern.ir.task import LONGEST_CHAIN, RowTask
from nkern.jit.arguments import Tag

_CACHED_SUMS = 1 << 20  # Elements of partial sums that are allowed whatever the input's size.
_USUAL_TURNS = 4  # Rows for each row group, below which only half as many repay their writing and reading.
_LONE_TURNS = 2  # One row after another costs less than a second launch, up to so many.


def merged(task: RowTask, tiles: Tiling) -> int:
    return max(WARP // tiles.threads_per_row, 1) if task.summing and task.period == 1 else 1


def row_groups(task: RowTask, tiles: Tiling, resident: int) -> int:
    """Whole waves of as many as can run at once, or fewer where their partials would be a large share of the input."""
    each, cached = merged(task, tiles), _CACHED_SUMS // task.width
    allowed = max(task.most_partials, cached // 2, min(task.rows // _USUAL_TURNS, cached))
    partials = 1 if task.rows <= _LONE_TURNS * each else allowed
    most = min(ceil_div(task.rows, resident * LONGEST_CHAIN) * resident, task.rows, partials * each)
    return max(most // task.period, 1) * task.period


def can_finish(task: RowTask, tiles: Tiling) -> bool:
    """Whether the finished sums all lie as a partial does."""
    totals = [total for total in task.finished.values() if total]
    return all(strides.is_packed(total) and is_vectorizable(task.as_sum_row(total), tiles.vec) for total in totals)


def outlets(task: RowTask, tiles: Tiling, view: Callable[[Operand], View]) -> tuple[Outlets | None, ...]:
    is_sector = tiles.vec * task.arithmetic.itemsize == SECTOR_BYTES
    has_pairs = is_sector and tiles.threads_per_row > 1 and not tiles.height and task.width % (2 * tiles.vec) == 0

    def found(partials: Operand, total: Operand | None) -> Outlets:
        first = view(task.as_sum_row(partials))
        halves = Tag(first.spec.value._replace(vec=tiles.vec // 2)) if has_pairs else None
        return Outlets(first, halves, view(task.as_sum_row(total)) if total and can_finish(task, tiles) else None)

    return tuple(found(x, task.finished[name]) if x and task.writing else None for name, x in task.sums.items())
