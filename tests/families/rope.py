"""Rotary embeddings."""

from nkern.core import strides
from tests.support.checking import BF16, F16, F32, F64, A, Case, magnitudes
from tests.support.layouts import flipped, packed, pitched, ragged, shifted, stepped, transposed


class Rope(Case):
    """Its tables are noise of the shape that `cos` gives, by default a row for each token and all channels turning."""

    constants = ("cos", "sin")

    def terms(self, inputs):
        sizes = magnitudes(inputs) | {name: x for name, x in inputs.items() if name == "positions"}
        return [sum(abs(self.expected(sizes | {name: 0 * sizes[name]})[0]) for name in self.constants)]

    def primal(self, inputs):
        point, _ = super().primal(inputs)
        return {"x": inputs["grad"], **point}, inputs

    def _defaults(self):
        return {self.parameters[0]: A(), "cos": A(), "sin": A()}

    def _values(self, name, spec, rng):
        table = self.arrays["cos"].shape or (self.shape[-3], self.shape[-1] // 2)
        if name == "positions":
            return rng.integers(table[0], size=spec.shape).astype(spec.dtype)
        if name in ("cos", "sin"):
            spec = spec._replace(shape=table, dtype=spec.dtype or F32)
        return super()._values(name, spec, rng)

    def result_dtypes(self, inputs):
        return [inputs[self.parameters[0]].dtype]


def heads_first(shape):
    """(batch, tokens, heads, size), as a view of torch's (batch, heads, tokens, size)."""
    batch, head, token, step = strides.packed((shape[0], shape[2], shape[1], shape[3]), 1)
    return 0, (batch, token, head, step)


Q = (2, 5, 3, 64)
LOOKED_UP = {"cos": A(shape=(11, 32)), "positions": A("int64", (2, 5))}

EVERY_OP = [Rope("rope", Q), Rope("rope_bwd", Q)]

OPTIONS = [
    Rope("rope", Q, cos=A(shape=(2, 5, 16))),
    Rope("rope", Q, **LOOKED_UP),
    Rope("rope_bwd", Q, cos=A(shape=(11, 16)), positions=A("int64", (5,)), out="grad"),
    Rope("rope", Q, interleaved=True),
]

CASES = [
    Rope("rope", Q, cos=A(shape=(9, 32)), out="x"),
    Rope("rope", Q, BF16, interleaved=True, **LOOKED_UP),
    Rope("rope_bwd", (2, 5, 3, 128), BF16, heads_first, out=A(layout=packed)),
    Rope("rope", (2, 301, 9, 128), BF16, heads_first, cos=A(shape=(1, 301, 64)), out="x"),
    Rope("rope", (7, 2, 76), F16, pitched, cos=A(BF16, (7, 37), flipped), interleaved=True, out="x"),
    Rope("rope", (7, 2, 7), F16, shifted, cos=A(shape=(7, 3)), sin=A(layout=transposed), out=A(F32, layout=ragged)),
    Rope(
        "rope", (2, 2, 3, 2, 6), BF16, stepped, cos=A(shape=(4, 3)), positions=A("int32", (2, 1, 1)), interleaved=True
    ),
    Rope("rope", Q, F64, sin=A(F64), **LOOKED_UP),
    *(Rope("rope", shape) for shape in [(0, 5, 3, 64), (2, 0, 3, 64), (2, 5, 3, 0)]),
    Rope("rope", Q, cos=A(shape=(5, 0))),
]
