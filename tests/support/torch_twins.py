"""Each op written in torch. In float64, with autograd, it is an oracle that shares no code with ours."""

import pytest

torch = pytest.importorskip("torch")
F = torch.nn.functional


def rms_norm(x, weight=None, eps=1e-5, weight_offset=0.0):
    return F.rms_norm(x, x.shape[-1:], None if weight is None else weight + weight_offset, eps)


def layer_norm(x, weight=None, bias=None, eps=1e-5):
    return F.layer_norm(x, x.shape[-1:], weight, bias, eps)


def group_norm(x, num_groups, weight=None, bias=None):
    # Autograd fails on a bias without a weight.
    return F.group_norm(x, num_groups, torch.ones(x.shape[1], dtype=x.dtype) if weight is None else weight, bias)


def linear(x, weight, bias=None, activation=None, residual=0.0):
    y = F.linear(x, weight, bias)
    return (TORCH[activation](y) if activation else y) + residual


def gate(activation):
    return lambda a, b, **options: activation(a, **options) * b


def after_add(norm):
    return lambda x, residual, **rest: (norm(x + residual, **rest), x + residual)


TORCH = {
    "relu": lambda x: x.relu(),
    "sigmoid": lambda x: x.sigmoid(),
    "tanh": lambda x: x.tanh(),
    "silu": lambda x: F.silu(x),
    "squared_relu": lambda x: x.relu().square(),
    "gelu": lambda x, **options: F.gelu(x, **options),
    "leaky_relu": lambda x, **options: F.leaky_relu(x, **options),
    "elu": lambda x, **options: F.elu(x, **options),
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
    "sum": lambda x, axis=None, keepdims=False: x.sum(axis, keepdim=keepdims),
    "copy": lambda x: x.clone(),
    "take": lambda table, indices: F.embedding(indices.long(), table),
    "linear": linear,
    "matmul": lambda a, b: a @ b,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
}
