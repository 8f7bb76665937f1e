"""`add`, `mul` and `blend`."""

from tests.support.checking import BF16, F16, A, Case, magnitudes
from tests.support.crossing import across_maps
from tests.support.layouts import stepped


class Elementwise(Case, family="elementwise"):
    def terms(self, inputs):
        if self.op != "blend":
            return [0]
        sizes = magnitudes(inputs)
        return [abs(self.options["alpha"]) * sizes["a"] + abs(self.options["beta"]) * sizes["b"]]


EVERY_OP = [
    *(Elementwise(op, (3, 200)) for op in ("add", "mul")),
    Elementwise("blend", (3, 200), alpha=0.75, beta=-1.5),
]

OPTIONS = [
    Elementwise("add", (3, 200), b=1.25),
    Elementwise("mul", (3, 200), F16, b=-3),
    Elementwise("add", (4, 1, 200), b=A(shape=(5, 1))),
    Elementwise("mul", (200,), b=A(shape=(3, 200))),
    Elementwise("mul", (3, 200), b=-3.0),
    Elementwise("blend", (3, 200), b=A(shape=()), alpha=0.75, beta=-1.5),
]

CASES = [
    Elementwise("blend", (5, 256), BF16, alpha=0.3, beta=0.7),
    Elementwise("add", (4, 1, 7), b=A(shape=(5, 1))),
    Elementwise("add", (3, 200), F16, b=A(shape=())),
    Elementwise("mul", (2, 3, 2, 3, 2, 3), BF16, stepped),
    Elementwise("add", (3, 200), out="b"),
    Elementwise("add", (0, 200)),
]


def cross_product():
    return across_maps(EVERY_OP)
