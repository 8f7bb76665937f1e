"""Gates and their gradients."""

from tests.support.checking import BF16, F16, F32, F64, A, Case, magnitudes, ops_of, with_gradients
from tests.support.crossing import across_maps, across_views
from tests.support.layouts import packed, pitched


class Gate(Case, family="gate"):
    def terms(self, inputs):
        sizes = magnitudes(inputs)
        return [sizes.get("grad", 1) * sizes["b"], sizes.get("grad", 1)]


EVERY_OP = [
    *(Gate(op, (3, 200)) for op in ops_of("gate")),
    *(Gate(op, (3, 200), approximate="tanh") for op in with_gradients("gelu_mul")),
]

CASES = [
    Gate("silu_mul", (5, 256), BF16),
    Gate("gelu_mul_bwd", (5, 256), F16, out=(A(F32), A(BF16))),
    Gate("silu_mul_bwd", (3, 200), F64),
    Gate("silu_mul", (1_000_003,), BF16),
    Gate("silu_mul", (5, 256), BF16, pitched, out=A(layout=packed)),
    Gate("silu_mul_bwd", (5, 37), F16, pitched),
    Gate("silu_mul_bwd", (5, 37), F16, pitched, out=("b", "a")),
    Gate("silu_mul_bwd", (0, 200)),
]


def cross_product():
    yield from across_maps(EVERY_OP)
    yield from across_views("silu_mul_bwd")
