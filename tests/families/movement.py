"""`copy` and `take`."""

from itertools import product

import numpy as np

from tests.support.checking import BF16, F16, F32, FLOATS, A, Case
from tests.support.crossing import across_maps, across_views
from tests.support.layouts import VIEWS, ragged, stepped, transposed
from tests.support.matrices import WithMatrix, offset_sizes


class Movement(Case, family="movement"):
    def _values(self, name, spec, rng):
        return _indices(self, spec, rng) if name == "indices" else super()._values(name, spec, rng)


class TakeQuantized(WithMatrix):
    _matrix_name = "table"

    def __init__(self, table, shape, layout, /, **arguments):
        super().__init__("take", shape, shape, F32, layout, {"table": table} | arguments)

    def terms(self, inputs):
        return [np.broadcast_to(offset_sizes(self._assembled(inputs)["table"]), self.shape)[inputs["indices"]]]

    def _values(self, name, spec, rng):
        return _indices(self, spec, rng) if name == "indices" else super()._values(name, spec, rng)


def _indices(case, spec, rng):
    return rng.integers(case.shape[0], size=spec.shape).astype(spec.dtype)


EVERY_OP = [Movement("copy", (3, 200)), Movement("take", (11, 200), indices=A("int64", (2, 3)))]

CASES = [
    Movement("copy", (5, 256), F32, dtype=BF16),
    Movement("copy", (5, 256), BF16, dtype=F16),
    Movement("take", (11, 256), F16, indices=A("int32", (7,)), out=A(F32)),
    Movement("take", (5, 1), BF16, indices=A("uint8", (9,))),
    Movement("take", (70_000, 3), indices=A("int64", (100_000,))),
    Movement("copy", (37, 65), F16, transposed, out=A(layout=ragged)),
    Movement("copy", (3, 5, 7), F32, stepped, dtype=BF16),
    Movement("take", (11, 37), F16, transposed, indices=A("int32", (2, 3), stepped), out=A(layout=ragged)),
    Movement("take", (0, 200), indices=A("int64", (0,))),
    Movement("copy", (0, 200)),
]


def cross_product():
    yield from across_maps(EVERY_OP[:1])
    yield from across_views("copy")
    for dtype, layout, width in product(FLOATS, VIEWS, (37, 1024)):
        yield Movement("take", (11, width), dtype, layout, indices=A("int64", (3, 5)))
