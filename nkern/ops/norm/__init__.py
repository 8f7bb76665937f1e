"""Norms and their gradients.

All but `group_norm` act on the last axis. Variance is biased and taken about the mean, and `eps` is inside the
root. The gradient of an absent weight or bias is None.
"""

from functools import partial
from typing import Any

from nkern.arrays.adapters import AnyArray
from nkern.core.dtypes import DType, DTypeLike
from nkern.dispatch.op import Op
from nkern.ir.schema import Gradients, Wanted, like
from nkern.ops.elementwise import add
from nkern.ops.gradients import with_bwd
from nkern.ops.norm import plan as plans

__all__ = [
    "fused_add_layer_norm",
    "fused_add_layer_norm_bwd",
    "fused_add_rms_norm",
    "fused_add_rms_norm_bwd",
    "group_norm",
    "group_norm_bwd",
    "layer_norm",
    "layer_norm_bwd",
    "rms_norm",
    "rms_norm_bwd",
    "rms_norm_residual",
]

Pair = tuple[AnyArray, AnyArray]
Triple = tuple[AnyArray, AnyArray, AnyArray]


def _add_rms_vjp(
    wanted: Wanted, grad: AnyArray, passed: AnyArray, pre_norm: AnyArray, weight: AnyArray, *options: Any
) -> Gradients:
    if grad is None:
        return passed, passed, None
    d_input, d_weight = _ADD_RMS_BWD.run((grad, pre_norm, weight, passed), options[:2], None)
    return d_input, d_input, d_weight


def _add_layer_vjp(
    wanted: Wanted,
    grad: AnyArray,
    passed: AnyArray,
    pre_norm: AnyArray,
    weight: AnyArray,
    bias: AnyArray,
    *options: Any,
) -> Gradients:
    if grad is None:
        return passed, passed, None, None
    d_input, *parameters = _ADD_LAYER_BWD.run((grad, pre_norm, weight, bias, passed), options[:1], None)
    return d_input, d_input, *parameters


def _rms_residual_vjp(
    wanted: Wanted, grad: AnyArray, x: AnyArray, residual: AnyArray, weight: AnyArray, *options: Any
) -> Gradients:
    is_alike = x.dtype == residual.dtype
    pre_norm = add(x, residual) if is_alike else fused_add_rms_norm(x, residual, out_dtype=grad.dtype)[1]
    return _add_rms_vjp(wanted, grad, None, pre_norm, weight, *options)


_op, _pair = partial(Op, family="norm"), partial(with_bwd, family="norm", has_out_dtype=True)
_EPS, _OFFSET, _DTYPE = {"eps": float}, {"weight_offset": float}, {"out_dtype": DType}
_RMS, _RMS_BWD = _pair("rms_norm", (plans.rms_norm, plans.rms_norm_bwd), "x weight?", _EPS | _OFFSET)
_LAYER, _LAYER_BWD = _pair("layer_norm", (plans.layer_norm, plans.layer_norm_bwd), "x weight? bias?", _EPS)
(_GROUP, _GROUP_BWD), (_GROUP_LAST, _GROUP_LAST_BWD) = (
    _pair(
        "group_norm", (partial(plans.group_norm, axis), partial(plans.group_norm_bwd, axis)), "x weight? bias?",
        {"num_groups": int} | _EPS, variant=variant,
    )
    for axis, variant in [(1, ""), (-1, "channels_last")]
)  # fmt: skip
_RMS_RESIDUAL = _op(
    "rms_norm_residual", plans.rms_norm, "x residual weight?", _EPS | _OFFSET | _DTYPE,
    shapes=like("x"), vjp=_rms_residual_vjp, saves="x residual weight",
)  # fmt: skip
_ADD_RMS = _op(
    "fused_add_rms_norm", partial(plans.rms_norm, keep_sum=True), "x residual weight?", _EPS | _OFFSET | _DTYPE,
    results=2, shapes=like("x", "residual"), vjp=_add_rms_vjp, saves="1 weight",
)  # fmt: skip
_ADD_RMS_BWD = _op(
    "fused_add_rms_norm_bwd", plans.rms_norm_bwd, "grad pre_norm weight? grad_pre_norm?", _EPS | _OFFSET,
    results=2, shapes=like("pre_norm", "weight"),
)  # fmt: skip
_ADD_LAYER = _op(
    "fused_add_layer_norm", plans.layer_norm, "x residual weight? bias?", _EPS | _DTYPE,
    results=2, shapes=like("x", "residual"), vjp=_add_layer_vjp, saves="1 weight bias",
)  # fmt: skip
_ADD_LAYER_BWD = _op(
    "fused_add_layer_norm_bwd", plans.layer_norm_bwd, "grad pre_norm weight? bias? grad_pre_norm?", _EPS,
    results=3, shapes=like("pre_norm", "weight", "bias"),
)  # fmt: skip


def rms_norm(
    x: AnyArray,
    weight: AnyArray = None,
    eps: float = 1e-5,
    *,
    weight_offset: float = 0.0,
    out_dtype: DTypeLike = None,
    out: AnyArray = None,
) -> AnyArray:
    """`x / sqrt(mean(x**2) + eps) * (weight + weight_offset)`, for `x` (..., C) and `weight` (C,).

    Without a weight nothing is scaled, whatever the offset.

    >>> nk.rms_norm(np.array([3.0, 4.0])).round(3)
    array([0.849, 1.131])
    """
    return _RMS.run((x, weight), (eps, weight_offset, out_dtype), out)


def rms_norm_residual(
    x: AnyArray,
    residual: AnyArray,
    weight: AnyArray = None,
    eps: float = 1e-5,
    *,
    weight_offset: float = 0.0,
    out_dtype: DTypeLike = None,
    out: AnyArray = None,
) -> AnyArray:
    """The `y` of `fused_add_rms_norm` alone: the sum is never written.

    >>> nk.rms_norm_residual(np.array([1.0, 2.0]), np.array([2.0, 2.0])).round(3)
    array([0.849, 1.131])
    """
    return _RMS_RESIDUAL.run((x, residual, weight), (eps, weight_offset, out_dtype), out)


def fused_add_rms_norm(
    x: AnyArray,
    residual: AnyArray,
    weight: AnyArray = None,
    eps: float = 1e-5,
    *,
    weight_offset: float = 0.0,
    out_dtype: DTypeLike = None,
    out: Pair | None = None,
) -> Pair:
    """`(y, pre_norm)`, where `pre_norm = x + residual` and `y = rms_norm(pre_norm)`.

    `pre_norm` has the residual's dtype, which is `x`'s, `y`'s or float32, and `y` is the norm of the rounded sum.

    >>> y, pre_norm = nk.fused_add_rms_norm(np.array([1.0, 2.0]), np.array([2.0, 2.0]))
    >>> y.round(3), pre_norm
    (array([0.849, 1.131]), array([3., 4.]))
    """
    return _ADD_RMS.run((x, residual, weight), (eps, weight_offset, out_dtype), out)


def layer_norm(
    x: AnyArray,
    weight: AnyArray = None,
    bias: AnyArray = None,
    eps: float = 1e-5,
    *,
    out_dtype: DTypeLike = None,
    out: AnyArray = None,
) -> AnyArray:
    """`(x - mean(x)) / sqrt(var(x) + eps) * weight + bias`, for `x` (..., C) and `weight`, `bias` (C,).

    >>> nk.layer_norm(np.array([1.0, 2.0, 3.0])).round(3)
    array([-1.225,  0.   ,  1.225])
    """
    return _LAYER.run((x, weight, bias), (eps, out_dtype), out)


def fused_add_layer_norm(
    x: AnyArray,
    residual: AnyArray,
    weight: AnyArray = None,
    bias: AnyArray = None,
    eps: float = 1e-5,
    *,
    out_dtype: DTypeLike = None,
    out: Pair | None = None,
) -> Pair:
    """`(y, pre_norm)`, where `pre_norm = x + residual` and `y = layer_norm(pre_norm)`.

    `pre_norm` has the residual's dtype, which is `x`'s, `y`'s or float32, and `y` is the norm of the rounded sum.

    >>> y, pre_norm = nk.fused_add_layer_norm(np.array([1.0, 2.0]), np.array([2.0, 2.0]))
    >>> y.round(3), pre_norm
    (array([-1.,  1.]), array([3., 4.]))
    """
    return _ADD_LAYER.run((x, residual, weight, bias), (eps, out_dtype), out)


def group_norm(
    x: AnyArray,
    num_groups: int,
    weight: AnyArray = None,
    bias: AnyArray = None,
    eps: float = 1e-5,
    *,
    channels_last: bool = False,
    out_dtype: DTypeLike = None,
    out: AnyArray = None,
) -> AnyArray:
    """Layer norm over each group of channels and all its pixels, for `x` (N, C, *spatial) and `weight`, `bias` (C,).

    With `channels_last`, `x` and the result are (N, *spatial, C).
    With `x` as (tokens, C) and one group a head, this is the per-head norm.

    >>> nk.group_norm(np.array([[1.0, 3.0, 10.0, 30.0]]), 2).round(3)
    array([[-1.,  1., -1.,  1.]])
    """
    return (_GROUP_LAST if channels_last else _GROUP).run((x, weight, bias), (num_groups, eps, out_dtype), out)


def rms_norm_bwd(
    grad: AnyArray,
    x: AnyArray,
    weight: AnyArray = None,
    eps: float = 1e-5,
    *,
    weight_offset: float = 0.0,
    out: Pair | None = None,
) -> Pair:
    """`(d_x, d_weight)` for `rms_norm`.

    >>> d_x, d_weight = nk.rms_norm_bwd(np.array([1.0, 0.0]), np.array([3.0, 4.0]), np.ones(2))
    >>> d_x.round(3), d_weight.round(3)
    (array([ 0.181, -0.136]), array([0.849, 0.   ]))
    """
    return _RMS_BWD.run((grad, x, weight), (eps, weight_offset), out)


def fused_add_rms_norm_bwd(
    grad: AnyArray,
    pre_norm: AnyArray,
    weight: AnyArray = None,
    eps: float = 1e-5,
    *,
    grad_pre_norm: AnyArray = None,
    weight_offset: float = 0.0,
    out: Pair | None = None,
) -> Pair:
    """`(d_input, d_weight)` for `fused_add_rms_norm`; `d_input` serves both `x` and `residual`.

    `grad_pre_norm`, the gradient that arrives through the second result, is added after the norm's Jacobian.

    >>> nk.fused_add_rms_norm_bwd(np.array([1.0, 0.0]), np.array([3.0, 4.0]), grad_pre_norm=np.ones(2))[0].round(3)
    array([1.181, 0.864])
    """
    return _ADD_RMS_BWD.run((grad, pre_norm, weight, grad_pre_norm), (eps, weight_offset), out)


def layer_norm_bwd(
    grad: AnyArray,
    x: AnyArray,
    weight: AnyArray = None,
    bias: AnyArray = None,
    eps: float = 1e-5,
    *,
    out: Triple | None = None,
) -> Triple:
    """`(d_x, d_weight, d_bias)` for `layer_norm`.

    >>> nk.layer_norm_bwd(np.array([1.0, 0.0, 0.0]), np.array([1.0, 2.0, 3.0]))[0].round(3)
    array([ 0.204, -0.408,  0.204])
    """
    return _LAYER_BWD.run((grad, x, weight, bias), (eps,), out)


def fused_add_layer_norm_bwd(
    grad: AnyArray,
    pre_norm: AnyArray,
    weight: AnyArray = None,
    bias: AnyArray = None,
    eps: float = 1e-5,
    *,
    grad_pre_norm: AnyArray = None,
    out: Triple | None = None,
) -> Triple:
    """`(d_input, d_weight, d_bias)` for `fused_add_layer_norm`; `d_input` serves both `x` and `residual`.

    `grad_pre_norm`, the gradient that arrives through the second result, is added after the norm's Jacobian.

    >>> grad, pre_norm = np.array([1.0, 0.0, 0.0]), np.array([1.0, 2.0, 3.0])
    >>> nk.fused_add_layer_norm_bwd(grad, pre_norm, grad_pre_norm=np.ones(3))[0].round(3)
    array([1.204, 0.592, 1.204])
    """
    return _ADD_LAYER_BWD.run((grad, pre_norm, weight, bias, grad_pre_norm), (eps,), out)


def group_norm_bwd(
    grad: AnyArray,
    x: AnyArray,
    num_groups: int,
    weight: AnyArray = None,
    bias: AnyArray = None,
    eps: float = 1e-5,
    *,
    channels_last: bool = False,
    out: Triple | None = None,
) -> Triple:
    """`(d_x, d_weight, d_bias)` for `group_norm`.

    >>> nk.group_norm_bwd(np.ones((3, 2, 4)), np.arange(24.0).reshape(3, 2, 4), 2, bias=np.zeros(2))[2]
    array([12., 12.])
    """
    return (_GROUP_LAST_BWD if channels_last else _GROUP_BWD).run((grad, x, weight, bias), (num_groups, eps), out)
