"""Quantising and dequantising. A quantiser takes its steps in place, on one float32 copy of the matrix."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np

from nkern.arrays import adapters, transfer
from nkern.arrays.adapters import AnyArray
from nkern.core import strides
from nkern.core.dtypes import FLOAT16, FLOAT32, FLOAT64, FLOATS, UINT8, DType, DTypeLike, as_dtype
from nkern.dispatch.op import Op
from nkern.errors import ShapeError, gradient_lost, kind_of
from nkern.ir import ggml
from nkern.ir.formats import INT8, NF4, QUANTIZED, Format, Weight
from nkern.ir.matmul import DequantTask
from nkern.ir.operand import Operand
from nkern.ir.plan import Plan
from nkern.ir.reduce import clear, reduce_columns, run_rows
from nkern.ir.schema import Axes, ShapeDtype
from nkern.ir.task import MapTask, RowTask
from nkern.matrices import BlockMatrix, Int8Matrix, NF4Matrix, Quantized, check_parts, checked_block_size
from nkern.ops import checks

__all__ = ["dequantize", "quantize", "quantize_int8", "quantize_nf4"]

# A peak is `sign * max(sign * x, other_sign * x)`, and is infinite if any x is not finite.
_LEAST = {"sign": -1.0, "other_sign": -1.0}
_GREATEST = {"sign": 1.0, "other_sign": 1.0}
_FURTHEST = {"sign": 1.0, "other_sign": -1.0}

_LARGEST_SCALE = 2.0**126  # GPUs divide by a reciprocal, which is 0 beyond this.
_STEP_WEIGHTS = 1 << 17  # That a thread gives to ggml's quantiser at once.


def stored_weight(
    plan: Plan, form: Format, sizes: tuple[int, int, int], name: str, given: dict[str, Operand]
) -> Weight:
    """The parts of the quantised matrix called `name`, as targets take them."""
    parts = {part: given[f"{name}.{part.name}"] for part in form.parts}
    check_parts(form, f"{plan.op}: {name}.", {part.name: x for part, x in parts.items()}, sizes)
    rows, columns, block_size = sizes
    packed = {part: x if strides.is_packed(x) else plan.contiguous_input(x) for part, x in parts.items()}
    regular = {part: x.view(x.shape, strides.packed(x.shape, x.dtype.itemsize)) for part, x in packed.items()}
    # Any block that covers a row is as good as the next, and a shader's integers have 32 bits.
    return Weight(form, (rows, columns), regular, min(block_size, strides.ceil_power(max(columns, 64))))


def part_names(form: Format, name: str) -> str:
    return " ".join(f"{name}.{part.name}" for part in form.parts)


def _start(plan: Plan, form: Format, weight: Operand, block_size: int) -> list[Operand]:
    """The working copy, and then the format's parts."""
    checks.floats(plan, weight)
    if len(weight.shape) != 2:
        raise checks.misshapen(plan, weight, "2 axes")
    shapes = form.shapes(weight.shape[0], weight.shape[1], block_size)
    parts = [plan.result(shape, part.dtype, (part.dtype,)) for part, shape in shapes.items()]
    work = plan.scratch(weight.shape, FLOAT32)
    plan.copy(weight, work)
    return [work, *parts]


def _row_peaks(plan: Plan, x: Operand, y: Operand, signs: dict[str, float]) -> Operand:
    """Returns `y`, as it broadcasts against `x`."""
    run_rows(plan, RowTask("quantize.row_peaks", x.shape, {"x": x}, {"y": y.unsqueezed()}, dict(signs), passes=1))
    return y.unsqueezed()


def _column_peaks(plan: Plan, x: Operand, y: Operand, signs: dict[str, float]) -> Operand:
    reduce_columns(plan, x, y, "quantize.column_peaks", dict(signs))
    return y


def _blend(plan: Plan, a: Operand, b: Operand, beta: float) -> None:
    plan.map(MapTask("elementwise.blend", a.shape, {"a": a, "b": b}, {"y": a}, {"alpha": 1.0, "beta": beta}))


def _divide(plan: Plan, x: Operand, scale: Operand, gain: float = 1.0, offset: float = 0.0) -> None:
    """`x / scale * gain + offset`, with a quotient of 0 where the scale is below the least normal number."""
    plan.map(MapTask("quantize.divide", x.shape, {"x": x, "scale": scale}, {"y": x}, {"gain": gain, "offset": offset}))


def _plan_int8(plan: Plan, *, weight: Operand) -> None:
    work, codes, mx, rx, my, ry = _start(plan, INT8, weight, 1)
    if not work.size:
        for part in (mx, rx, my, ry):
            clear(plan, part)
        return
    rows, columns = work.shape
    minima = [(_row_peaks, my), (_column_peaks, mx)]
    for find, least in minima if rows > columns else reversed(minima):
        _blend(plan, work, find(plan, work, least, _LEAST), -1.0)
    _divide(plan, work, _column_peaks(plan, work, rx, _GREATEST))
    _divide(plan, work, _row_peaks(plan, work, ry, _GREATEST), 255.0, 0.5)
    plan.copy(work, codes)


def _plan_nf4(plan: Plan, block_size: int, *, weight: Operand) -> None:
    work, codes, absmax = _start(plan, NF4, weight, block_size)
    columns = work.shape[1]
    whole, left = divmod(columns, block_size)
    for first, count, size in ((0, whole, block_size), (whole, 1, left)):
        if count and size:
            blocks = work.sliced(1, first * block_size, columns).split(1, count, size)
            scales = _row_peaks(plan, blocks, absmax.sliced(1, first, first + count), _FURTHEST)
            plan.map(MapTask("quantize.nf4_levels", blocks.shape, {"x": blocks, "scale": scales}, {"y": blocks}))
    (pitch, step), rows = work.strides, work.shape[0]
    even = work.view(codes.shape, (pitch, 2 * step))
    odd = work.sliced(1, 1, columns).view((rows, columns // 2), even.strides)
    _blend(plan, even.sliced(1, 0, columns // 2), odd, 16.0)
    plan.copy(even, codes)


def _plan_dequantize(form: Format, plan: Plan, sizes: tuple[int, int, int], dtype: DTypeLike, **parts: Operand) -> None:
    weight = stored_weight(plan, form, sizes, "matrix", parts)
    wanted = FLOAT32 if dtype is None else as_dtype(dtype, "dequantize: dtype", FLOATS)
    plan.device.check_dtype(wanted, "dequantize: dtype")
    allowed, origin = (FLOATS, "") if dtype is None else ((wanted,), "dtype")
    y = plan.result(weight.shape, wanted, allowed, in_place=False, origin=origin)
    decode(plan, weight, y)


def decode(plan: Plan, weight: Weight, y: Operand) -> None:
    """Write the weights to `y`, of any dtype and strides."""
    if y.dtype == FLOAT64 or y.access != "contiguous":
        y = plan.contiguous_output(y, FLOAT32 if y.dtype == FLOAT64 else y.dtype)
    if y.size:
        plan.add(DequantTask(weight, y))


_op = partial(Op, family="quantize")
_INT8 = _op("quantize_int8", _plan_int8, "weight", results=5)
_NF4 = _op("quantize_nf4", _plan_nf4, "weight", {"block_size": int}, results=2)
DEQUANTIZE = {
    name: _op(
        "dequantize",
        partial(_plan_dequantize, form),
        part_names(form, "matrix"),
        {"sizes": Axes, "dtype": DType},
        shapes=lambda sizes, dtype, **_: ShapeDtype(tuple(sizes[:2]), dtype or FLOAT32),
        variant=name,
    )
    for name, form in QUANTIZED.items()
}


def quantize(weight: AnyArray, format: str) -> Quantized:
    """An (N, K) matrix as "int8", "nf4", "q8_0" or "q4_0", on the same device. It waits for that device.

    The last two need K to be a multiple of 32. They have ggml's own codes, and so are worked out on the host: a GPU's
    division rounds otherwise.

    >>> nk.quantize(np.ones((4, 64), np.float32), "q4_0")
    BlockMatrix(format='q4_0', shape=(4, 64), nbytes=144, device='cpu')
    """
    if not isinstance(format, str) or format not in QUANTIZERS:
        raise ValueError(f"quantize: format is {format!r}, expected one of {', '.join(QUANTIZERS)}")
    return QUANTIZERS[format](weight)


def _quantize_ggml(format: str, weight: AnyArray) -> BlockMatrix:
    import gguf

    layout, size = adapters.layout_of(weight, "quantize: weight"), QUANTIZED[format].block_size
    as_dtype(layout.dtype, "quantize: weight", FLOATS)
    if len(layout.shape) != 2 or layout.shape[1] % size:
        raise ShapeError(f"quantize: weight has shape {layout.shape}, expected (N, a multiple of {size}) for {format}")
    if adapters.is_tracked(weight):
        raise gradient_lost("quantize: weight")
    host, (rows, columns) = transfer.to_numpy(weight), layout.shape
    blocks, step = np.empty((rows, columns // size), ggml.BLOCKS[format]), strides.ceil_div(_STEP_WEIGHTS, columns or 1)

    def fill(start: int) -> None:
        with np.errstate(all="ignore"):  # What is not finite shows in the scales.
            band = host[start : start + step].astype(FLOAT32, order="C")
            codes = gguf.quantize(band, gguf.GGMLQuantizationType[format.upper()])
        blocks[start : start + step] = codes.view(blocks.dtype)

    with ThreadPoolExecutor() as pool:
        list(pool.map(fill, range(0, rows if columns else 0, step)))
    if not np.isfinite(blocks["scales"].view(FLOAT16)).all():
        raise ValueError("quantize: weight holds NaN, infinity or values too large for float16 scales, expected none")
    return BlockMatrix(blocks.view(UINT8), format)._beside(weight)


def quantize_int8(weight: AnyArray) -> Int8Matrix:
    """An (N, K) matrix at a byte a weight, on the same device. It waits for that device, to check the result.

    Row and column minima are subtracted, the rows' first if N > K. What is left is divided by its column maxima,
    then by its row maxima, and rounded to 255ths.

    >>> nk.quantize_int8(np.array([[0.0, 0.0, 0.0], [0.0, 1.0, 4.0]])).codes
    array([[  0,   0,   0],
           [  0, 255, 255]], dtype=uint8)
    """
    codes, *scales = _INT8.run((weight,), (), None)
    _refuse_non_finite("quantize_int8", scales)
    return Int8Matrix(codes, *scales)


def quantize_nf4(weight: AnyArray, block_size: int = 64) -> NF4Matrix:
    """An (N, K) matrix at four bits a weight, on the same device. It waits for that device, to check the result.

    Each row is cut into blocks, of which the last may be short. A weight over its block's largest magnitude goes to
    the nearest of the 16 NormalFloat levels. Products are fastest when `block_size` and K are multiples of 32.

    >>> nk.dequantize(nk.quantize_nf4(np.array([[-2.0, 0.0, 0.5, 2.0]])))
    array([[-2.       ,  0.       ,  0.4922246,  2.       ]], dtype=float32)
    """
    block_size = checked_block_size(block_size, "quantize_nf4")
    codes, absmax = _NF4.run((weight,), (block_size,), None)
    _refuse_non_finite("quantize_nf4", [absmax])
    rows, columns = adapters.layout_of(weight, "quantize_nf4: weight").shape
    return NF4Matrix(codes, absmax, (rows, columns), block_size)


QUANTIZERS: dict[str, Callable[[AnyArray], Quantized]] = {
    "int8": quantize_int8,
    "nf4": quantize_nf4,
    **{format: partial(_quantize_ggml, format) for format in ("q8_0", "q4_0")},
}


def dequantize(matrix: Quantized, *, dtype: DTypeLike = None, out: AnyArray = None) -> AnyArray:
    """The (N, K) weights that a quantised matrix stands for: float32, unless `dtype` or `out` gives another.

    They are worked out in float32, even for a float64 result.

    >>> nk.dequantize(nk.quantize_int8(np.array([[1.0, 2.0], [3.0, 5.0]])), dtype="float16")
    array([[1., 2.],
           [3., 5.]], dtype=float16)
    """
    if not isinstance(matrix, Quantized):
        raise TypeError(f"dequantize: matrix is {kind_of(matrix)}, expected a quantised matrix")
    return DEQUANTIZE[matrix.format].run(matrix._arrays, (matrix._sizes, dtype), out)


def _refuse_non_finite(op: str, scales: list[Any]) -> None:
    if not all((np.abs(transfer.to_numpy(scale)) < _LARGEST_SCALE).all() for scale in scales):
        raise ValueError(f"{op}: weight holds NaN, infinity or values near float32's limit, expected finite weights")
