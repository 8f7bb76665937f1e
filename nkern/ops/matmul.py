"""Matrix products."""

from collections.abc import Callable
from functools import partial
from typing import Any

from nkern.arrays import adapters
from nkern.arrays.adapters import AnyArray
from nkern.core import strides
from nkern.core.dtypes import FLOAT32, DType, DTypeLike
from nkern.core.strides import Shape
from nkern.dispatch.op import Op
from nkern.errors import DTypeError, gradient_lost
from nkern.ir.formats import QUANTIZED, Format, Weight
from nkern.ir.matmul import MatmulTask, one_matrix, run_matmul
from nkern.ir.operand import Operand
from nkern.ir.plan import Plan
from nkern.ir.schema import Axes, Gradients, ShapeDtype, Wanted, shaped
from nkern.matrices import Quantized
from nkern.ops import checks, quantize
from nkern.ops.activation import EPILOGUES
from nkern.ops.gradients import as_matrix, cast, summed_to, unrounded, widened

__all__ = ["linear", "matmul"]


def _plan_dense(plan: Plan, *options: Any, x: Operand, weight: Operand, **rest: Any) -> None:
    checks.floats(plan, x, weight)
    if len(weight.shape) != 2:
        raise checks.misshapen(plan, weight, "2 axes")
    _plan_linear(plan, x, Weight.dense(weight.batched()), *options, **rest)


def _plan_quantized(
    form: Format, plan: Plan, sizes: tuple[int, int, int], *options: Any, x: Operand, **rest: Any
) -> None:
    checks.has_dtype(plan, x, checks.compatible_dtypes(FLOAT32), " because weight is quantised")
    weight = quantize.stored_weight(plan, form, sizes, "weight", rest)
    _plan_linear(plan, x, weight, *options, bias=rest["bias"], residual=rest["residual"])


def _plan_linear(
    plan: Plan,
    x: Operand,
    weight: Weight,
    activation: Any,
    out_dtype: DTypeLike,
    *,
    bias: Operand | None,
    residual: Operand | None,
) -> None:
    checks.floats(plan, x, bias, residual)
    checks.has_rank(plan, x, 1)
    columns, depth = weight.shape
    shape = (*x.shape[:-1], columns)
    if x.shape[-1] != depth:
        raise checks.misshapen(plan, x, f"K = {depth} last for weight of shape {weight.shape}")
    checks.has_shape(plan, bias, (columns,), f"for weight of shape {weight.shape}")
    checks.has_shape(plan, residual, shape, "like the result")
    checks.one_of(plan, "activation", activation, (None, *EPILOGUES))
    y = checks.result_as(plan, x.view(shape, ()), out_dtype, in_place=residual or False)
    if residual and residual.dtype not in (y.dtype, x.dtype, FLOAT32):
        raise DTypeError(f"linear: residual is {residual.dtype}, expected that of x or of the result, or float32")
    if y.size:
        x, y = one_matrix(x, plan.contiguous_input), one_matrix(y, plan.contiguous_output)
        residual = residual and one_matrix(residual, plan.contiguous_input)
        run_matmul(plan, MatmulTask(x, weight, y, bias and bias.broadcast(y.shape), residual, activation))


def _plan_matmul(plan: Plan, out_dtype: DTypeLike, *, a: Operand, b: Operand) -> None:
    checks.floats(plan, a, b)
    checks.has_rank(plan, a, 2)
    checks.has_rank(plan, b, 2)
    (rows, depth), columns = a.shape[-2:], b.shape[-1]
    if b.shape[-2] != depth:
        raise checks.misshapen(plan, b, f"K = {depth} rows for a of shape {a.shape}")
    if not checks.broadcastable(a.shape[:-2], b.shape[:-2]):
        raise checks.misshapen(plan, b, f"batch axes that broadcast with those of a, of shape {a.shape}")
    batch = strides.broadcast(a.shape[:-2], b.shape[:-2])
    y = checks.result_as(plan, a.view((*batch, rows, columns), ()), out_dtype, in_place=False)
    if y.size:
        weight = b.broadcast((*batch, depth, columns)).transposed()
        x, weight, y = _two_batch_axes(plan, batch, a.broadcast((*batch, rows, depth)), weight, y)
        run_matmul(plan, MatmulTask(x, Weight.dense(weight), y))


def _two_batch_axes(plan: Plan, batch: Shape, x: Operand, weight: Operand, y: Operand) -> list[Operand]:
    """Matrices that share a weight become one where they can. More than two axes that remain are copied together."""
    operands = [x, weight, y]
    shape, steps = strides.merged(batch, [operand.strides[:-2] for operand in operands])
    rows = y.shape[-2]
    if steps[1][-1] == 0 and (rows == 1 or all(steps[i][-1] == rows * operands[i].strides[-2] for i in (0, 2))):
        for i in (0, 2):
            pitch = steps[i][-1] if rows == 1 else operands[i].strides[-2]
            operands[i] = operands[i].view((rows * shape[-1], operands[i].shape[-1]), (pitch, operands[i].strides[-1]))
        shape, steps = shape[:-1], [own[:-1] for own in steps]
    if len(shape) > 2:
        return _two_batch_axes(
            plan, batch, plan.contiguous_input(x), plan.contiguous_input(weight), plan.contiguous_output(y)
        )
    return [
        operand.view((1, 1, *shape)[-2:] + operand.shape[-2:], (0, 0, *own)[-2:] + operand.strides[-2:])
        for operand, own in zip(operands, steps)
    ]


def _linear_shape(x: AnyArray, weight: AnyArray, out_dtype: DTypeLike, **_: Any) -> ShapeDtype:
    return shaped(x, (*x.shape[:-1], weight.shape[0]), out_dtype)


def _matmul_shape(a: AnyArray, b: AnyArray, out_dtype: DTypeLike) -> ShapeDtype:
    return shaped(a, (*strides.broadcast(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1]), out_dtype)


def _before_activation(grad: AnyArray, activation: str | None, sums: Callable[[DType], AnyArray]) -> AnyArray:
    """The gradient of the activation's input. That was never stored, so `sums` works it out again, in a given dtype."""
    if not activation:
        return grad
    bwd, options = EPILOGUES[activation]
    return bwd.run((grad, sums(widened(grad.dtype))), options, None)


def _linear_vjp(
    wanted: Wanted, grad: AnyArray, x: AnyArray, weight: AnyArray, bias: AnyArray, activation: str | None, _: Any
) -> Gradients:
    terms = _before_activation(grad, activation, lambda dtype: linear(x, weight, bias, out_dtype=dtype))
    inner = cast(terms, grad.dtype)
    return (
        wanted[0] and linear(inner, weight.mT, out_dtype=x.dtype),
        wanted[1] and matmul(as_matrix(inner).mT, as_matrix(x), out_dtype=weight.dtype),
        wanted[2] and summed_to(wanted[2], terms),
        wanted[3] and grad,
    )


def _quantized_vjp(format: str, wanted: Wanted, grad: AnyArray, x: AnyArray, *rest: Any) -> Gradients:
    """Blocks run along K, and this product sums along N. So the weight is decoded, for as long as that takes."""
    *parts, bias, sizes, activation, _ = rest
    d_x, *d_parts, d_bias, d_residual = wanted
    if any(d_parts):
        raise gradient_lost("linear: weight")
    run = partial(_QUANTIZED[format].run, (x, *parts, bias, None))
    terms = _before_activation(grad, activation, lambda dtype: run((sizes, None, dtype), None))
    decoded = partial(quantize.DEQUANTIZE[format].run, tuple(parts), (sizes, x.dtype), None)
    return (
        d_x and linear(cast(terms, grad.dtype), decoded().mT, out_dtype=x.dtype),
        *d_parts,
        d_bias and summed_to(d_bias, terms),
        d_residual and grad,
    )


def _matmul_vjp(wanted: Wanted, grad: AnyArray, a: AnyArray, b: AnyArray, _: Any) -> Gradients:
    def product(primal: ShapeDtype, left: AnyArray, right: AnyArray) -> AnyArray:
        shape = (*grad.shape[:-2], left.shape[-2], right.shape[-1])
        return summed_to(primal, matmul(left, right, out_dtype=unrounded(primal, shape)))

    d_a = wanted[0] and product(wanted[0], grad, b.mT)
    if b.ndim == 2:  # One product sums over the batch, with no matrix for each entry.
        a, grad = as_matrix(a), as_matrix(grad)
    return d_a, wanted[1] and product(wanted[1], a.mT, grad)


_op = partial(Op, family="matmul")
_EPILOGUE = {"activation": str | None, "out_dtype": DType}
_DENSE = _op(
    "linear",
    _plan_dense,
    "x weight bias? residual?",
    _EPILOGUE,
    shapes=_linear_shape,
    vjp=_linear_vjp,
    saves="x weight bias",
)
_QUANTIZED = {
    name: _op(
        "linear",
        partial(_plan_quantized, form),
        f"x {quantize.part_names(form, 'weight')} bias? residual?",
        {"sizes": Axes} | _EPILOGUE,
        shapes=lambda x, sizes, out_dtype, **_: shaped(x, (*x.shape[:-1], sizes[0]), out_dtype),
        vjp=partial(_quantized_vjp, name),
        saves=f"x {quantize.part_names(form, 'weight')} bias",
        variant=name,
    )
    for name, form in QUANTIZED.items()
}
_MATMUL = _op("matmul", _plan_matmul, "a b", {"out_dtype": DType}, shapes=_matmul_shape, vjp=_matmul_vjp, saves="a b")


def linear(
    x: AnyArray,
    weight: AnyArray | Quantized,
    bias: AnyArray = None,
    *,
    activation: str | None = None,
    residual: AnyArray = None,
    out_dtype: DTypeLike = None,
    out: AnyArray = None,
) -> AnyArray:
    """`activation(x @ weight.T + bias) + residual`, rounded once.

    `x` is (..., K), `weight` is (N, K), dense or quantised, `bias` is (N,), and `residual` has the result's shape.
    `activation` names one that has no parameter, such as "relu", "silu" or "gelu"; or is "gelu_tanh".

    `x` and `weight` may differ in dtype. Sums are float32, and a float32 operand is never narrowed. If `x` has
    16 bits, a quantised weight may be rounded to its dtype. Such a weight has no gradient; the other arrays do.

    >>> nk.linear(np.array([1.0, 2.0]), np.array([[1.0, 1.0], [1.0, -1.0]]), np.array([0.5, 0.5]), activation="relu")
    array([3.5, 0. ])
    """
    if not isinstance(weight, Quantized):
        return _DENSE.run((x, weight, bias, residual), (activation, out_dtype), out)
    if adapters.is_tensor(x) and any(adapters.is_watched(array) for array in (x, bias, residual)):
        from nkern.interop.torch.matrices import tensors_of

        parts = tensors_of(weight)
    else:
        parts = weight._arrays
    return _QUANTIZED[weight.format].run((x, *parts, bias, residual), (weight._sizes, activation, out_dtype), out)


def matmul(a: AnyArray, b: AnyArray, *, out_dtype: DTypeLike = None, out: AnyArray = None) -> AnyArray:
    """`a @ b`, for `a` (..., M, K) and `b` (..., K, N). The batch axes broadcast, and either may be any view.

    >>> nk.matmul(np.array([[1.0, 2.0]]), np.array([[3.0], [4.0]]))
    array([[11.]])
    """
    return _MATMUL.run((a, b), (out_dtype,), out)
