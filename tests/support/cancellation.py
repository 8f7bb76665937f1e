"""How large the terms are that make up each element of an op's results.

A drawn case may have one element, or terms that all but cancel, so the size of its results says nothing of their error.
"""

import numpy as np

from nkern.reference.base import wide, wide_or


def terms(case, inputs):
    """For each result, an array that broadcasts to its shape."""
    sizes = {name: np.abs(wide(values)) for name, values in inputs.items()}
    options = case.options
    if "norm" in case.op:
        return _of_a_norm(case, inputs, sizes)
    if case.op == "softmax":
        logits = sizes["x"] * abs(options["scale"]) + np.nan_to_num(sizes.get("mask", 0), posinf=0)
        return [case.expected(inputs)[0] * np.nan_to_num(logits, posinf=0)]
    if case.op == "softmax_bwd":
        grad, y = sizes["grad"], sizes["y"]
        return [abs(options["scale"]) * y * (grad + (grad * y).sum(options.get("axis", -1), keepdims=True))]
    if case.op == "sum":
        return case.expected(sizes)
    if case.op == "blend":
        return [abs(options["alpha"]) * sizes["a"] + abs(options["beta"]) * sizes["b"]]
    if case.op == "linear":
        return [1 + sizes.get("bias", 0) + sizes.get("residual", 0)]
    if case.op == "dequantize" and "mx" in sizes:
        return [sizes["my"][:, None] + sizes["mx"]]
    if case.op in ("add", "mul", "copy", "take", "matmul", "dequantize"):
        return [0]
    # An activation is a sum of terms of about 1, and so is its slope.
    return [sizes.get("grad", 1) * sizes.get("b", 1), sizes.get("grad", 1)]


def _of_a_norm(case, inputs, sizes):
    x, options = wide(inputs.get("x", inputs.get("pre_norm"))), case.options
    groups = options.get("num_groups")
    axis = 1 if groups else x.ndim - 1
    channels = (-1,) + (1,) * (x.ndim - 1 - axis)
    weight = np.reshape(np.abs(wide_or(inputs.get("weight"), 1, options.get("weight_offset", 0))), channels)
    if "grad" not in inputs:
        return [weight + np.reshape(sizes.get("bias", 0), channels), 0]
    if not x.size:
        return [0, 0, 0]

    def over_rows(reduce, values):
        rows = values.reshape(len(x), groups, -1) if groups else values
        return np.broadcast_to(reduce(rows, -1, keepdims=True), rows.shape).reshape(x.shape)

    centred = x if "rms" in case.op else x - over_rows(np.mean, x)
    scale = 1 / np.sqrt(over_rows(np.mean, centred**2) + options["eps"])
    normed, grad = 1 + np.abs(centred) * scale, sizes["grad"]
    weighted = grad * weight
    d_x = scale * (weighted + normed * over_rows(np.mean, weighted * normed)) + sizes.get("grad_pre_norm", 0)
    others = tuple(other for other in range(x.ndim) if other != axis)
    return [d_x, (grad * normed).sum(others), grad.sum(others)]
