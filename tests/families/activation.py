"""Activations and their gradients."""

from tests.support.checking import BF16, F16, F32, F64, A, Case, magnitudes, ops_of, with_gradients
from tests.support.crossing import across_maps, across_views
from tests.support.layouts import flipped, packed, same_columns, shifted, transposed

ACTIVATIONS = ops_of("activation")


class Activation(Case, family="activation"):
    def terms(self, inputs):
        """An activation is a sum of terms of about 1, and so is its slope."""
        return [magnitudes(inputs).get("grad", 1)]


EVERY_OP = [
    *(Activation(op, (3, 200)) for op in ACTIVATIONS),
    *(Activation(op, (3, 200), approximate="tanh") for op in with_gradients("gelu")),
]

OPTIONS = [
    Activation("leaky_relu", (3, 200), negative_slope=2.5),
    Activation("leaky_relu_bwd", (3, 200), negative_slope=-0.5),
    Activation("elu", (3, 200), alpha=0.3),
    Activation("elu_bwd", (3, 200), alpha=1.7),
]

CASES = [
    Activation("gelu", (5, 256), F16),
    Activation("silu", (5, 256), BF16),
    Activation("tanh_bwd", (5, 256), BF16, grad=A(F32)),
    Activation("sigmoid", (5, 256), F32, out=A(F16)),
    *(Activation(op, (3, 200), F64) for op in ("gelu", "gelu_bwd", "tanh", "elu", "softplus")),
    Activation("silu", ()),
    Activation("silu", (1,)),
    Activation("silu", (2, 3, 1, 5, 7)),
    Activation("relu", (3, 201), F16, shifted),
    Activation("gelu", (5, 37), F32, flipped, out=A(layout=transposed)),
    Activation("silu", (3, 300, 101), F32, transposed, out=A(layout=packed)),
    Activation("silu_bwd", (5, 37), grad=A(layout=same_columns)),
    Activation("silu", (3, 200), out="x"),
    Activation("relu", (3, 201), F16, shifted, out="x"),
    Activation("gelu_bwd", (3, 200), out="grad"),
    *(Activation(op, (3, 200), x=A(std=1e-4, mean=0)) for op in ("tanh", "elu", "silu", "gelu")),
    *(Activation("silu", shape) for shape in [(0, 200), (3, 0)]),
]


def cross_product():
    yield from across_maps(EVERY_OP)
    yield from across_views("silu")
