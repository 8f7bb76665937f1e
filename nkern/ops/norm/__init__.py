"""Norms and their gradients.

All but `group_norm` act on the last axis. Variance is biased and taken about the mean, and `eps` is inside the
root. The gradient of an absent weight or bias is None.
"""

from functools import partial

from nkern.arrays.adapters import AnyArray
from nkern.core.dtypes import DTypeLike
from nkern.dispatch.op import Op
from nkern.ops.norm import plan as plans

Pair = tuple[AnyArray, AnyArray]
Triple = tuple[AnyArray, AnyArray, AnyArray]

_RMS = Op("rms_norm", plans.rms_norm, "x weight?")
_RMS_RESIDUAL = Op("rms_norm_residual", plans.rms_norm, "x residual weight?")
_ADD_RMS = Op("fused_add_rms_norm", partial(plans.rms_norm, keep_sum=True), "x residual weight?", results=2)
_LAYER = Op("layer_norm", plans.layer_norm, "x weight? bias?")
_ADD_LAYER = Op("fused_add_layer_norm", plans.layer_norm, "x residual weight? bias?", results=2)
_GROUP = Op("group_norm", plans.group_norm, "x weight? bias?")
_RMS_BWD = Op("rms_norm_bwd", plans.rms_norm_bwd, "grad x weight?", results=2)
_ADD_RMS_BWD = Op("fused_add_rms_norm_bwd", plans.rms_norm_bwd, "grad pre_norm weight? grad_pre_norm?", results=2)
_LAYER_BWD = Op("layer_norm_bwd", plans.layer_norm_bwd, "grad x weight? bias?", results=3)
_ADD_LAYER_BWD = Op(
    "fused_add_layer_norm_bwd", plans.layer_norm_bwd, "grad pre_norm weight? bias? grad_pre_norm?", results=3
)
_GROUP_BWD = Op("group_norm_bwd", plans.group_norm_bwd, "grad x weight? bias?", results=3)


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
    out_dtype: DTypeLike = None,
    out: AnyArray = None,
) -> AnyArray:
    """Layer norm over each group of channels and all its pixels, for `x` (N, C, *spatial) and `weight`, `bias` (C,).

    With `x` as (tokens, C) and one group a head, this is the per-head norm.

    >>> nk.group_norm(np.array([[1.0, 3.0, 10.0, 30.0]]), 2).round(3)
    array([[-1.,  1., -1.,  1.]])
    """
    return _GROUP.run((x, weight, bias), (num_groups, eps, out_dtype), out)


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
    out: Triple | None = None,
) -> Triple:
    """`(d_x, d_weight, d_bias)` for `group_norm`.

    >>> nk.group_norm_bwd(np.ones((3, 2, 4)), np.arange(24.0).reshape(3, 2, 4), 2, bias=np.zeros(2))[2]
    array([12., 12.])
    """
    return _GROUP_BWD.run((grad, x, weight, bias), (num_groups, eps), out)
