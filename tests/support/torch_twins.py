"""Ops written in torch. In float64, with autograd, that is an oracle which shares no code with ours.

An op that `torch.nn.functional` has under the same name needs no line here, and any op may do without a twin.
"""

import inspect

import pytest

import nkern as nk
from nkern.ir.schema import OPS

torch = pytest.importorskip("torch")
F = torch.nn.functional


def functional(op):
    """torch's function of this name, taking the arguments that ours does."""

    def twin(*given, **named):
        call = inspect.signature(getattr(nk, op)).bind(*given, **named)
        call.apply_defaults()
        options = {"dim" if name == "axis" else name: call.arguments[name] for name in OPS[op].options}
        return getattr(F, op)(*(call.arguments[name] for name in OPS[op].inputs), **options)

    return twin


def rms_norm(x, weight=None, eps=1e-5, weight_offset=0.0):
    return F.rms_norm(x, x.shape[-1:], None if weight is None else weight + weight_offset, eps)


def layer_norm(x, weight=None, bias=None, eps=1e-5):
    return F.layer_norm(x, x.shape[-1:], weight, bias, eps)


def group_norm(x, num_groups, weight=None, bias=None, channels_last=False):
    if channels_last:
        return group_norm(x.movedim(-1, 1), num_groups, weight, bias).movedim(1, -1)
    # Autograd fails on a bias without a weight.
    return F.group_norm(x, num_groups, torch.ones(x.shape[1], dtype=x.dtype) if weight is None else weight, bias)


def linear(x, weight, bias=None, activation=None, residual=0.0):
    y = F.linear(x, weight, bias)
    return (TORCH[activation](y) if activation else y) + residual


def attention(q, k, v, causal=False, scale=None, window=None, softcap=None, mask=None, return_lse=False):
    q, k, v = (x.repeat_interleave(q.shape[2] // x.shape[2], 2).transpose(1, 2) for x in (q, k, v))
    scores, offset = q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale), k.shape[2] - q.shape[2]
    scores = softcap * (scores / softcap).tanh() if softcap else scores
    reach, is_seen = window - 1 if window else 1 << 30, torch.ones(scores.shape[2:], dtype=torch.bool)
    is_seen = is_seen.tril(offset + (0 if causal else reach)).triu(offset - reach)
    if mask is not None:
        scores, is_seen = (scores, is_seen & mask) if mask.dtype == torch.bool else (scores + mask, is_seen)
    scores = scores.where(is_seen, -torch.inf)
    sees_any = scores.isfinite().any(-1, keepdim=True)
    scores = scores.where(sees_any, 0)
    y, lse = scores.softmax(-1) * sees_any @ v, scores.logsumexp(-1).where(sees_any[..., 0], -torch.inf)
    return (y.transpose(1, 2), lse.transpose(1, 2)) if return_lse else y.transpose(1, 2)


def gate(activation):
    return lambda a, b, **options: activation(a, **options) * b


def after_add(norm):
    return lambda x, residual, **rest: (norm(x + residual, **rest), x + residual)


TORCH = {op: functional(op) for op in OPS if hasattr(F, op)} | {
    "attention": attention,
    "squared_relu": lambda x: x.relu().square(),
    "silu_mul": gate(F.silu),
    "gelu_mul": gate(F.gelu),
    "relu_mul": gate(F.relu),
    "sigmoid_mul": gate(F.sigmoid),
    "rms_norm": rms_norm,
    "layer_norm": layer_norm,
    "group_norm": group_norm,
    "fused_add_rms_norm": after_add(rms_norm),
    "fused_add_layer_norm": after_add(layer_norm),
    "rms_norm_residual": lambda x, residual, **rest: rms_norm(x + residual, **rest),
    "softmax": lambda x, axis=-1, scale=1.0, mask=0.0: (x * scale + mask).softmax(axis),
    "add": lambda a, b: a + b,
    "mul": lambda a, b: a * b,
    "blend": lambda a, b, alpha, beta: alpha * a + beta * b,
    "sum": lambda x, axis=None, keepdims=False: x if axis == () else x.sum(axis, keepdim=keepdims),
    "copy": lambda x: x.clone(),
    "take": lambda table, indices: F.embedding(indices.long(), table),
    "linear": linear,
    "matmul": lambda a, b: a @ b,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
}
