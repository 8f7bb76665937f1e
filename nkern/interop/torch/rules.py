"""The one table of what torch knows of each op: its options' types, its results' shapes, and its backward pass."""

from collections.abc import Iterator
from typing import NamedTuple

from nkern.dispatch.op import OPS
from nkern.interop.torch import gradients, shapes
from nkern.interop.torch.gradients import Backward
from nkern.interop.torch.shapes import ShapeFunction, like

_DTYPE = "ScalarType? out_dtype"
_ACTIVATIONS = dict.fromkeys(("relu", "sigmoid", "tanh", "silu", "squared_relu"), "") | {
    "gelu": "str approximate",
    "leaky_relu": "float negative_slope",
    "elu": "float alpha",
}
_GATES = ("silu", "gelu", "relu", "sigmoid")
_RMS, _LAYER, _GROUP = "float eps, float weight_offset", "float eps", "int num_groups, float eps"
_SOFTMAX = "int axis, float scale"


class Rule(NamedTuple):
    options: str
    """Those that follow the op's arrays, as in a schema."""
    results: ShapeFunction
    backward: Backward | None = None
    saves: str = ""
    """The tensors that `backward` takes: arguments by name, and results as "0" and "1"."""


def _with_bwd(name: str, options: str, *, takes_dtype: bool = False) -> Iterator[tuple[str, Rule]]:
    """An op whose `_bwd` takes the gradient and then the same arguments, and gives a gradient for each array."""
    inputs, op, count = OPS[name].inputs, OPS[f"{name}_bwd"], len(options.split()) // 2

    def backward(wanted: gradients.Wanted, *given: object) -> tuple[gradients.Maybe, ...]:
        found = op.run(given[: len(op.inputs)], given[len(op.inputs) :][:count], None)
        return found if op.results > 1 else (found,)

    yield name, Rule(f"{options}, {_DTYPE}" if takes_dtype else options, like(inputs[0]), backward, " ".join(inputs))
    yield op.name, Rule(options, like(*inputs))


RULES: dict[str, Rule] = {
    **dict(pair for name, options in _ACTIVATIONS.items() for pair in _with_bwd(name, options)),
    **dict(pair for name in _GATES for pair in _with_bwd(f"{name}_mul", _ACTIVATIONS[name])),
    **dict(_with_bwd("rms_norm", _RMS, takes_dtype=True)),
    **dict(_with_bwd("layer_norm", _LAYER, takes_dtype=True)),
    **dict(_with_bwd("group_norm", _GROUP, takes_dtype=True)),
    "rms_norm_residual": Rule(f"{_RMS}, {_DTYPE}", like("x"), gradients.rms_norm_residual, "x residual weight"),
    "fused_add_rms_norm": Rule(f"{_RMS}, {_DTYPE}", like("x", "residual"), gradients.fused_add_rms_norm, "1 weight"),
    "fused_add_rms_norm_bwd": Rule(_RMS, like("pre_norm", "weight")),
    "fused_add_layer_norm": Rule(
        f"{_LAYER}, {_DTYPE}", like("x", "residual"), gradients.fused_add_layer_norm, "1 weight bias"
    ),
    "fused_add_layer_norm_bwd": Rule(_LAYER, like("pre_norm", "weight", "bias")),
    "softmax": Rule(_SOFTMAX, like("x"), gradients.softmax, "0"),
    "softmax_bwd": Rule(_SOFTMAX, like("y")),
    "add": Rule("", shapes.broadcast, gradients.add),
    "add_number": Rule("str number", like("a"), gradients.add),
    "mul": Rule("", shapes.broadcast, gradients.mul, "a b"),
    "mul_number": Rule("str number", like("a"), gradients.mul_number),
    "blend": Rule("float alpha, float beta", shapes.broadcast, gradients.blend),
    "sum": Rule(f"int[]? axis, bool keepdims, {_DTYPE}", shapes.summed),
    "linear": Rule(f"str? activation, {_DTYPE}", shapes.linear, gradients.linear, "x weight bias"),
    "matmul": Rule(_DTYPE, shapes.matmul, gradients.matmul, "a b"),
}
"""By the op's key. Any other op is left out of a compiled graph, and refuses a tensor that requires grad."""
