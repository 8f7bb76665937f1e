"""Cross-entropy, of logits or of a linear layer's that are never held whole."""

from functools import partial
from typing import Any

from nkern.arrays import adapters
from nkern.arrays.adapters import AnyArray
from nkern.core.dtypes import DType, DTypeLike
from nkern.dispatch.op import Op
from nkern.ir.operand import Operand, Operands
from nkern.ir.plan import Plan
from nkern.ir.schema import Gradients, ShapeDtype, Wanted, like, shaped
from nkern.ir.task import MapTask
from nkern.ops import checks
from nkern.ops.gradients import widened
from nkern.ops.loss import chunks, tokens
from nkern.ops.loss.chunks import WANTED
from nkern.ops.loss.tokens import OPTIONS

__all__ = ["cross_entropy", "cross_entropy_bwd", "linear_cross_entropy", "linear_cross_entropy_bwd"]


def _plan_rescale(plan: Plan, out_dtype: DTypeLike, *, x: Operand, grad: Operand, count: Operand | None) -> None:
    inputs: Operands = {"x": x, "grad": grad, "count": count}
    plan.map(MapTask("loss.rescale", x.shape, inputs, {"y": checks.result_as(plan, x, out_dtype)}))


def _loss_shape(target: AnyArray, reduction: str, **arrays: Any) -> ShapeDtype:
    first = next(iter(arrays.values()))
    return shaped(first, target.shape if reduction == "none" else (), widened(first.dtype))


def _gradient_shapes(**given: Any) -> tuple[ShapeDtype | None, ...]:
    found = like("x", "weight", "bias")(**given)
    return tuple(shape if given[wanted] else None for shape, wanted in zip(found, WANTED))


def _both_shapes(**given: Any) -> tuple[ShapeDtype | None, ...]:
    loss, (d_x, *parameters) = _loss_shape(**given), _gradient_shapes(**given)
    sums = (each and each._replace(dtype=loss.dtype) for each in parameters)
    return loss, d_x, *sums, loss if given["reduction"] == "mean" else None


def _loss_vjp(wanted: Wanted, grad: AnyArray, logits: AnyArray, target: AnyArray, *options: Any) -> Gradients:
    return _LOSS_BWD.run((grad, logits, target), options, None), None


def _linear_vjp(wanted: Wanted, *given: Any) -> Gradients:
    """Each token has a gradient of its own, so the logits are worked out again."""
    x, weight, _, bias = (primal is not None for primal in wanted)
    d_x, d_weight, d_bias = _LINEAR_BWD.run(given[:5], (*given[5:], x, weight, bias), None)
    return d_x, d_weight, None, d_bias


def _both_vjp(wanted: Wanted, grad: AnyArray, *given: Any) -> Gradients:
    d_x, d_weight, d_bias, count = given[4:8]
    return tuple(
        primal and _RESCALE.run((found, grad, count), (primal.dtype,), None)
        for primal, found in zip(wanted, (d_x, d_weight, None, d_bias))
    )


_op = partial(Op, family="loss")
_LOGITS, _HEAD = "logits target", "x weight target bias?"
_LOSS = _op("cross_entropy", tokens.plan_loss, _LOGITS, OPTIONS, shapes=_loss_shape, vjp=_loss_vjp, saves=_LOGITS)
_LOSS_BWD = _op("cross_entropy_bwd", tokens.plan_bwd, f"grad {_LOGITS}", OPTIONS, shapes=like("logits"))
_LINEAR = _op(
    "linear_cross_entropy",
    chunks.plan_loss,
    _HEAD,
    OPTIONS,
    shapes=_loss_shape,
    vjp=_linear_vjp,
    saves="x weight target bias",
)
_LINEAR_BWD = _op(
    "linear_cross_entropy_bwd", chunks.plan_bwd, f"grad {_HEAD}", OPTIONS | WANTED, results=3, shapes=_gradient_shapes
)
_LINEAR_BOTH = _op(
    "linear_cross_entropy",
    chunks.plan_both,
    _HEAD,
    OPTIONS | WANTED,
    results=5,
    variant="with_gradients",
    shapes=_both_shapes,
    vjp=_both_vjp,
    saves="1 2 3 4",
)
_RESCALE = _op(
    "linear_cross_entropy_bwd",
    _plan_rescale,
    "x grad count?",
    {"out_dtype": DType},
    variant="rescale",
    shapes=like("x"),
)


def cross_entropy(
    logits: AnyArray,
    target: AnyArray,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    out: AnyArray = None,
) -> AnyArray:
    """`logsumexp(logits) - logits[target]` for `logits` (..., V) and integer labels (...), as torch's, in float32.

    `reduction` is "mean", over the labels that are not `ignore_index`, "sum" or "none". `label_smoothing` spreads that
    share of each label over all classes. `softcap=c` first maps logits to `c * tanh(logits / c)`, and `z_loss=z` adds
    `z * logsumexp(logits)**2`. A logit of -inf is a class ruled out.

    >>> nk.cross_entropy(np.array([[0.0, 0.0], [0.0, 5.0]]), np.array([1, -100])).round(3).item()
    0.693
    """
    return _LOSS.run((logits, target), (ignore_index, reduction, label_smoothing, softcap, z_loss), out)


def cross_entropy_bwd(
    grad: AnyArray,
    logits: AnyArray,
    target: AnyArray,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    out: AnyArray = None,
) -> AnyArray:
    """The gradient of `logits`, for a `grad` of the loss's shape. It is 0 for an ignored token.

    >>> nk.cross_entropy_bwd(np.array(1.0), np.zeros((1, 2)), np.array([1]))
    array([[ 0.5, -0.5]])
    """
    return _LOSS_BWD.run((grad, logits, target), (ignore_index, reduction, label_smoothing, softcap, z_loss), out)


def linear_cross_entropy(
    x: AnyArray,
    weight: AnyArray,
    target: AnyArray,
    bias: AnyArray = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    out: AnyArray = None,
) -> AnyArray:
    """`cross_entropy(linear(x, weight, bias), target)`, with at most 512 MiB of logits at a time.

    On CUDA the logits and their gradient are rounded to `x`'s dtype, as the two ops would round them.

    >>> nk.linear_cross_entropy(np.ones((1, 3)), np.zeros((2, 3)), np.array([1])).round(3).item()
    0.693
    """
    x, weight, bias = adapters.autocast(x, weight, bias)
    arrays, options = (x, weight, target, bias), (ignore_index, reduction, label_smoothing, softcap, z_loss)
    wanted = adapters.is_tracked(x), adapters.is_tracked(weight), adapters.is_tracked(bias)
    if any(wanted) and out is None and isinstance(reduction, str) and reduction != "none":
        return _LINEAR_BOTH.run(arrays, options + wanted, None)[0]
    return _LINEAR.run(arrays, options, out)


def linear_cross_entropy_bwd(
    grad: AnyArray,
    x: AnyArray,
    weight: AnyArray,
    target: AnyArray,
    bias: AnyArray = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    out: tuple[AnyArray, AnyArray, AnyArray] | None = None,
) -> tuple[AnyArray, AnyArray, AnyArray]:
    """The gradients of `x`, `weight` and `bias`, for a `grad` of the loss's shape.

    >>> nk.linear_cross_entropy_bwd(np.array(1.0), np.ones((1, 1)), np.zeros((2, 1)), np.array([1]))[1]
    array([[ 0.5],
           [-0.5]])
    """
    options = ignore_index, reduction, label_smoothing, softcap, z_loss, True, True, True
    return _LINEAR_BWD.run((grad, x, weight, target, bias), options, out)
