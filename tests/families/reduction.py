"""`sum`."""

from tests.support.checking import BF16, F16, F32, A, Case, magnitudes
from tests.support.layouts import ragged, transposed


class Reduction(Case, family="reduction"):
    def terms(self, inputs):
        return self.expected(magnitudes(inputs))


EVERY_OP = [Reduction("sum", (3, 200), axis=1)]

CASES = [
    Reduction("sum", ()),
    Reduction("sum", (3, 5, 200)),
    Reduction("sum", (3, 5, 200), axis=(0, 2), keepdims=True),
    Reduction("sum", (3, 5, 200), axis=()),
    Reduction("sum", (3001, 256), BF16, axis=0, out_dtype=F32),
    Reduction("sum", (4, 70, 200), axis=-2),
    Reduction("sum", (5, 7, 37), F16, transposed, axis=-1, out=A(layout=ragged)),
    Reduction("sum", (2, 2**20 + 1), BF16, axis=1),
    *(Reduction("sum", (3, 0, 200), axis=axis) for axis in (None, 1, 2)),
]


TINY = EVERY_OP
