"""Operands and the threads' shares of them, as the records that product kernels take."""

from collections.abc import Iterable, Sequence

from nkern.cuda.products.choice import Choice, widest_run
from nkern.cuda.products.records import Digit, Epilogue, Matrix, Patch, Radix, Spread, Weights, Work
from nkern.cuda.records import AMPERE, BYTE_BIAS, Divisor, Form
from nkern.cuda.tiling import check_alignment
from nkern.dtypes import FLOAT32, DType
from nkern.jit.arguments import Address, Fixed, Function, Real, Tag
from nkern.products import NF4_LEVELS, Product, Weight
from nkern.strides import Shape, ceil_div
from nkern.tasks import Operand

Digits = Sequence[tuple[int, int, int]]
"""Up to two of (span, count, stride): see `records.Digit`."""

Tile = tuple[int, int]
"""A matrix needs no masks along an axis that is a whole number of these. 0 is for one that should keep them."""

_BAND = 16  # Tiles. As high as the jobs that run together are wide, it keeps their operands smallest.


def spread(digits: Digits, steps: Iterable[int] = (0,)) -> Spread:
    low, high = (Digit(*map(Fixed, digit)) for digit in [*digits, (1, 1, 0), (1, 1, 0)][:2])
    return Spread(low, high, Tag(tuple(steps)))


def patch(rows: Digits, columns: Digits, runs: Iterable[tuple[int, int]]) -> Patch:
    """`runs` has the steps in rows and in columns to each of a thread's runs."""
    row_steps, column_steps = zip(*runs)
    return Patch(spread(rows, row_steps), spread(columns, column_steps))


def radix(size: int) -> Radix:
    return Radix(size, Divisor.of(size))


def work(choice: Choice, shape: Shape, depth: int) -> Work:
    """`shape` is that of `y`."""
    batches, heads, rows, columns = shape
    down, slice_depth = ceil_div(rows, choice.rows), ceil_div(depth, choice.span * choice.slices) * choice.span
    along, slices = ceil_div(columns, choice.columns), ceil_div(depth, slice_depth)
    height = ceil_div(down, ceil_div(down, _BAND))
    return Work(
        count=batches * heads * slices * down * along,
        heads=radix(heads),
        slices=radix(slices),
        tiles=radix(down * along),
        band_tiles=radix(height * along),
        band_height=radix(height),
        whole_bands=down // height,
        last_height=radix(down % height or height),
        tile_rows=Fixed(choice.rows),
        tile_columns=Fixed(choice.columns),
        slice_depth=slice_depth,
        depth=depth,
    )


def matrix(operand: Operand, form: Form, tile: Tile = (0, 0)) -> Matrix:
    """`form` gives all but the dtype. The operand's `pitch` leads to its next slice."""
    check_alignment(operand)
    *jumps, pitch, step = (Fixed(0), Fixed(0), *operand.strides)[-4:]
    rows, columns = (None if unit and size % unit == 0 else size for size, unit in zip(operand.shape[-2:], tile))
    tag = Tag(form._replace(dtype=operand.dtype.name))
    known = Fixed(operand.dtype.itemsize) if operand.access == "contiguous" else step
    return Matrix(Address.of(operand), (*jumps, operand.pitch or Fixed(0)), pitch, known, rows, columns, tag)


def shared(offset: int, pitch: int, form: Form, dtype: DType, slice_bytes: int = 0) -> Matrix:
    """A Matrix at `offset` in shared memory."""
    jumps, tag = (Fixed(0), Fixed(0), Fixed(slice_bytes)), Tag(form._replace(dtype=dtype.name, space="shared"))
    return Matrix(Fixed(offset), jumps, Fixed(pitch), Fixed(dtype.itemsize), None, None, tag)


def weights(weight: Weight, form: Form, real: Form, tile: Tile) -> Weights:
    """A dense weight is loaded in `form`, and the others are decoded to `real` numbers."""
    decoder, parts, (rows, depth) = Function(f"products.decoders.{weight.format}"), weight.parts, tile
    if weight.format == "dense":
        return Weights(matrix(parts["values"], form._replace(space="once"), tile), (), decoder, (), ())
    number, whole = real._replace(lanes=1), weight.shape[1] % depth == 0
    codes = matrix(parts["codes"], real._replace(space="once"), (rows, int(whole)))
    if weight.format == "nf4":
        absmax = matrix(
            parts["absmax"],
            number._replace(space="ahead" if real.capability >= AMPERE else "streamed"),
            (rows, int(whole)),
        )
        return Weights(codes, (absmax,), decoder, (), (Divisor.of(weight.block_size), Tag(NF4_LEVELS)))
    by_column = (matrix(parts[name].broadcast((1, weight.shape[1])), real, (1, depth)) for name in ("mx", "rx"))
    by_row = tuple(matrix(parts[name].unsqueezed(), number, (rows, 1)) for name in ("my", "ry"))
    return Weights(codes, tuple(by_column), decoder, by_row, (Real(BYTE_BIAS, FLOAT32),))


def epilogue(product: Product, real: Form, lanes: int, columns: int) -> tuple[Epilogue, int]:
    """It comes with the length of its runs, which is `lanes` if the operands allow."""
    operands = product.bias, product.residual, product.y
    lanes = widest_run(lanes, product.sizes[1], *operands)
    matrices = tuple(operand and matrix(operand, real._replace(lanes=lanes), (0, columns)) for operand in operands)
    return Epilogue(matrices, Function(f"activation.{product.activation or 'identity'}")), lanes
