"""Operands and the threads' shares of them, as the tuples that all kernels but maps and rows take."""

from collections.abc import Iterable, Sequence

import numpy as np

from nkern.core.dtypes import DType
from nkern.core.strides import Shape, ceil_div
from nkern.cuda.launch.alignment import check_alignment, widest_vec
from nkern.cuda.launch.matmul_tuning import Choice
from nkern.cuda.params.hardware import VECTOR_BYTES
from nkern.cuda.params.layout import AxisLayout, LayoutTerm, Matrix, Radix, ThreadLayout
from nkern.cuda.params.matmul import Epilogue, Shares, TileScheduler
from nkern.cuda.params.mma import LINE_BYTES, QUAD, TmaOperand
from nkern.cuda.params.views import AccessSpec, FastDivmod
from nkern.cuda.runtime.kernel import Loader, TensorMap
from nkern.ir.matmul import MatmulTask
from nkern.ir.operand import Operand
from nkern.jit.arguments import Address, Const, Tag, activation_of

Terms = Sequence[tuple[int, int, int]]
"""Up to two of (span, count, stride): see `LayoutTerm`."""

Tile = tuple[int, int]
"""A matrix needs no masks along an axis that is a whole number of these. 0 is for one that should keep them."""

_SWIZZLE = 16  # Tiles. As high as the work tiles that run together are wide, it keeps their operands smallest.


def axis_layout(terms: Terms, steps: Iterable[int] = (0,)) -> AxisLayout:
    low, high = (LayoutTerm(*map(Const, term)) for term in [*terms, (1, 1, 0), (1, 1, 0)][:2])
    return AxisLayout(low, high, Tag(tuple(steps)))


def layout(rows: Terms, columns: Terms, vectors: Iterable[tuple[int, int]]) -> ThreadLayout:
    """`vectors` has the steps in rows and in columns to each of a thread's vectors."""
    row_steps, column_steps = zip(*vectors)
    return ThreadLayout(axis_layout(rows, row_steps), axis_layout(columns, column_steps))


def radix(size: int) -> Radix:
    return Radix(size, FastDivmod.of(size))


def scheduler(choice: Choice, shape: Shape, size_k: int) -> TileScheduler:
    """`shape` is that of `y`."""
    batches, heads, rows, columns = shape
    down, k_per_split = ceil_div(rows, choice.rows), ceil_div(size_k, choice.span * choice.split_k) * choice.span
    along, split_k = ceil_div(columns, choice.columns), ceil_div(size_k, k_per_split)
    height = ceil_div(down, ceil_div(down, _SWIZZLE))
    return TileScheduler(
        count=batches * heads * split_k * down * along,
        heads=radix(heads),
        split_k=radix(split_k),
        tiles=radix(down * along),
        swizzle_tiles=radix(height * along),
        swizzle_height=radix(height),
        whole_swizzles=down // height,
        last_height=radix(down % height or height),
        tile_rows=Const(choice.rows),
        tile_columns=Const(choice.columns),
        k_per_split=k_per_split,
        size_k=size_k,
    )


def real_spec(loader: Loader, arithmetic: DType, vec: int = 1) -> AccessSpec:
    return AccessSpec(arithmetic.name, arithmetic.name, loader.capability, vec)


def matrix(operand: Operand, spec: AccessSpec, tile: Tile = (0, 0)) -> Matrix:
    """`spec` gives all but the dtype. The operand's extra axis leads to its next split."""
    check_alignment(operand)
    *jumps, pitch, step = (Const(0), Const(0), *operand.strides)[-4:]
    rows, columns = (None if unit and size % unit == 0 else size for size, unit in zip(operand.shape[-2:], tile))
    tag = Tag(spec._replace(dtype=operand.dtype.name))
    known = Const(operand.dtype.itemsize) if operand.access == "contiguous" else step
    return Matrix(
        Address.of(operand), (*jumps, operand.extra_axis.stride or Const(0)), pitch, known, rows, columns, tag
    )


def shared(offset: int, pitch: int, spec: AccessSpec, dtype: DType, split_bytes: int = 0) -> Matrix:
    """A Matrix at `offset` in shared memory."""
    jumps, tag = (Const(0), Const(0), Const(split_bytes)), Tag(spec._replace(dtype=dtype.name, space="shared"))
    return Matrix(Const(offset), jumps, Const(pitch), Const(dtype.itemsize), None, None, tag)


def shares(choice: Choice, real: AccessSpec, sums: ThreadLayout, count: int, holders: int = 1) -> tuple[Shares, int]:
    """Also the bytes that they take. The padding spreads a quad's rows over the banks."""
    dtype = np.dtype(real.arithmetic)
    pitch = (choice.columns + QUAD) * dtype.itemsize
    found = shared(0, pitch, real._replace(vec=1), dtype, choice.rows * pitch)._replace(rows=Const(choice.rows))
    return Shares(found, sums, Const(count), Const(choice.threads), Const(holders)), count * choice.rows * pitch


def epilogue(matmul: MatmulTask, real: AccessSpec, vec: int, columns: int) -> tuple[Epilogue, int]:
    """It comes with the length of its vectors, which is `vec` if the operands allow."""
    operands = matmul.bias, matmul.residual, matmul.y
    vec = widest_vec(vec, matmul.sizes[1], *operands)
    matrices = tuple(operand and matrix(operand, real._replace(vec=vec), (0, columns)) for operand in operands)
    return Epilogue(matrices, activation_of(matmul.activation)), vec


def tensor_map(operand: Operand, order: Sequence[int], lines: int, line_bytes: int = LINE_BYTES) -> TensorMap:
    """With its axes in `order`, from the innermost. One that is broadcast has a size of 1."""
    length, *sizes = (operand.shape[axis] if operand.strides[axis] else 1 for axis in order)
    # An axis of one may have any stride, but the driver checks it all the same.
    steps = tuple(operand.strides[axis] if size > 1 else VECTOR_BYTES for axis, size in zip(order[1:], sizes))
    halves = length * (operand.dtype.itemsize // 2)
    return TensorMap(operand.arg, operand.offset, (halves, *sizes), steps, (line_bytes // 2, lines, 1, 1))


def tma_operand(number: int, found: TensorMap, offset: int, boxes: int, transposed: bool = False) -> TmaOperand:
    batches, heads = (int(size > 1) for size in found.sizes[:1:-1])
    return TmaOperand(Tag(number), offset, Const(boxes), Const(transposed), batches, heads)
