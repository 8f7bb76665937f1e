"""An attention task as the tuples that all its kernels take."""

from nkern.core.dtypes import FLOAT32, UINT8
from nkern.core.polynomials import LOG2_E
from nkern.core.strides import ceil_div
from nkern.cuda.launch.attention_tuning import Task, Tiles, vec_of
from nkern.cuda.launch.layouts import axis_layout, matrix, real_spec
from nkern.cuda.params.attention import Batch, Pages, Rows, Schedule, Scoring
from nkern.cuda.params.hardware import VECTOR_BYTES, WARP
from nkern.cuda.params.layout import AxisLayout, Matrix, Radix, ThreadLayout
from nkern.cuda.params.matmul import TileScheduler
from nkern.cuda.params.mma import QUAD, QUAD_COLUMNS, QUAD_ROWS
from nkern.cuda.params.views import AccessSpec, FastDivmod
from nkern.cuda.runtime.kernel import Loader
from nkern.ir.attention import Paging
from nkern.ir.operand import Operand
from nkern.jit.arguments import Const, Function, Real, Tag

ONE = Radix(Const(1), None)

_CACHED_BYTES = 16 << 20  # Of the keys and values of the heads whose tiles run together, which L2 should hold.
_SLACK = 8.0  # A weight may reach 2 to this power, which float16 holds with ease.
_FOLDED_SCALES = 1e-30, 1e30  # Those that can be left to the exponential: they keep the greatest product the greatest.


def short_radix(size: int) -> Radix:
    """For numbers below 2**31."""
    return Radix(size, FastDivmod.of(size, 2**31))


def batch_of(spec: AccessSpec, sequences: Operand | None, queries: int, keys: int, paging: Paging | None) -> Batch:
    def indices(operand: Operand) -> Matrix:
        return matrix(operand, spec, (1, 1))

    pages = paging and Pages(
        indices(paging.table), indices(paging.lengths.unsqueezed()), paging.pages, short_radix(paging.page_size),
        paging.capacity,
    )  # fmt: skip
    return Batch(sequences and indices(sequences), sequences.shape[0] if sequences else Const(1), queries, keys, pages)


def tile_count(sequences: Operand | None, rows: int, tile_rows: int) -> int:
    return rows // tile_rows + sequences.shape[0] if sequences else ceil_div(rows, tile_rows)


class Layouts:
    """For one kernel. With `stacked`, a tile has the rows of a whole group of heads."""

    def __init__(
        self, task: Task, loader: Loader, tiles: Tiles, *, stacked: bool = False, by_keys: bool = False
    ) -> None:
        self.task, self.tiles, self.stacked, self.by_keys = task, tiles, stacked, by_keys
        self.spec = real_spec(loader, task.arithmetic)
        self.heads = (task.k if stacked or by_keys else task.q).shape[2]
        rows = (task.k if by_keys else task.q).shape[1] * (task.group if stacked else 1)
        self.row_tiles = tile_count(task.sequences, rows, tiles.rows)
        self.work_tiles = task.q.shape[0] * self.heads * self.row_tiles
        scores, (least, most) = task.scores, _FOLDED_SCALES
        can_fold = tiles.engine != "plain" and not scores.mask and scores.softcap is None
        self.is_exact = not (can_fold and least < scores.scale < most)
        self.unit = 1.0 if self.is_exact else scores.scale
        """What a logit must still be multiplied by."""
        self.shared_bytes = 0
        self.own_rows = range(0, tiles.warp_rows, 8)
        self.warp_term = WARP, tiles.warps, tiles.warp_rows
        self.scores = self.accumulator(tiles.columns)

    def real(self, value: float) -> Real:
        return Real(value, self.task.arithmetic)

    def allocate(self, nbytes: int, alignment: int = VECTOR_BYTES) -> int:
        """The offset of new shared memory."""
        offset = ceil_div(self.shared_bytes, alignment) * alignment
        self.shared_bytes = offset + nbytes
        return offset

    def schedule(self, splits: int | None = None, paging: Paging | None = None) -> Schedule:
        task, scores, tiles = self.task, self.task.scores, self.tiles
        group, sides = short_radix(task.group), (scores.before, scores.after)
        before, after = sides[::-1] if self.by_keys else sides
        return Schedule(
            order=self._order(splits),
            tiles=self.row_tiles,
            heads=short_radix(self.heads),
            stacked=Radix(task.group, FastDivmod.of(task.group)) if self.stacked else ONE,
            group=ONE if self.stacked else group,
            splits=short_radix(splits) if splits else ONE,
            tile_rows=Const(tiles.rows),
            tile_columns=Const(tiles.columns),
            by_keys=Const(self.by_keys),
            before=before,
            after=after,
            batch=batch_of(self.spec, task.sequences, task.q.shape[1], task.k.shape[1], paging),
        )

    def _order(self, splits: int | None) -> TileScheduler:
        task, heads = self.task, self.task.q.shape[0] * self.heads
        head_bytes = ceil_div(task.k.shape[1], task.count if task.sequences else 1) * task.k.dtype.itemsize
        head_bytes *= (task.k.shape[3] + task.v.shape[3]) * (task.group if self.by_keys else 1)
        together = (_CACHED_BYTES // head_bytes + 1) * (self.heads // task.k.shape[2])
        height = ceil_div(heads, ceil_div(heads, together))
        return TileScheduler(
            count=self.work_tiles * (splits or 1),
            heads=ONE,
            split_k=short_radix(splits) if splits else ONE,
            tiles=short_radix(self.work_tiles),
            swizzle_tiles=short_radix(height * self.row_tiles),
            swizzle_height=short_radix(height),
            whole_swizzles=(heads - 1) // height,
            last_height=short_radix((heads - 1) % height + 1),
            tile_rows=Const(1),
            tile_columns=Const(1),
            k_per_split=Const(0),
            size_k=Const(0),
        )

    def scoring(self) -> Scoring:
        scores, real = self.task.scores, self.real
        mask, shift = (
            x and matrix(x.transposed() if self.by_keys else x, self.spec) for x in (scores.mask, scores.shift)
        )
        is_bool, cap = scores.mask and scores.mask.dtype == UINT8, scores.softcap
        transform = "capped" if cap is not None else "scaled" if self.is_exact else "unscaled"
        return Scoring(
            exact=Const(self.is_exact),
            scale=real(scores.scale),
            cap=None if cap is None else (real(cap), real(1 / cap)),
            factor=real(self.unit * LOG2_E),
            slack=real(0.0 if self.tiles.engine == "plain" else _SLACK / (self.unit * LOG2_E)),
            bias=None if is_bool else mask,
            allowed=mask if is_bool else None,
            shift=shift,
            layout=ThreadLayout(
                axis_layout([QUAD_ROWS, self.warp_term], self.own_rows), columns_of(self.tiles.columns, 1)
            ),
            transform=Function(f"kernels.attention.{transform}"),
        )

    def accumulator(self, columns: int) -> Tag:
        return Tag((self.spec.arithmetic, len(self.own_rows), columns // QUAD))

    def by_head(self, operand: Operand, vec: int, width: int) -> Matrix:
        """Of a (B, T, H, D) operand, with tokens for rows. Its columns are masked unless there are `width`."""
        return matrix(operand.permuted([0, 2, 1, 3]), self.spec._replace(vec=vec), (1, width))

    def result(self, operand: Operand) -> Rows:
        """Where an accumulator goes."""
        vec, width = vec_of(operand), self.tiles.padded(operand)
        vec = vec if vec == 2 * QUAD and self.spec.arithmetic == FLOAT32.name else min(vec, 2)
        return Rows(self.by_head(operand, vec, width), columns_of(width, vec))

    def statistic(self, operand: Operand) -> Rows:
        """Of a (B, T, H) operand."""
        return Rows(self.by_head(operand.unsqueezed(), 1, 1), axis_layout([]))


def columns_of(width: int, vec: int) -> AxisLayout:
    """A thread's columns of an accumulator, in vectors of 1 or 2, or of 8 as `store_accumulator` writes them."""
    if vec > 2:
        return axis_layout([(1, QUAD, vec)], range(0, width, QUAD * vec))
    return axis_layout([QUAD_COLUMNS], (first + step for first in range(0, width, 8) for step in range(0, 2, vec)))
