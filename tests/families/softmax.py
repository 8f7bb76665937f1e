"""Softmax, its logarithm, and their gradients."""

import numpy as np

from nkern import reference
from nkern.reference.base import wide
from tests.support.checking import BF16, F16, F32, F64, A, Case, magnitudes, ops_of, with_gradients
from tests.support.crossing import across_row_layouts, across_rows
from tests.support.layouts import shifted, transposed

SOFTMAXES = ops_of("softmax")


class Softmax(Case, family="softmax"):
    def terms(self, inputs):
        sizes, axis, scale = magnitudes(inputs), self.options.get("axis", -1), abs(self.options.get("scale", 1))
        is_log = self.op.startswith("log")
        if "grad" in inputs:
            grad, y = sizes["grad"], sizes["y"]
            if is_log:
                return [grad + np.exp(wide(inputs["y"])) * grad.sum(axis, keepdims=True)]
            return [scale * y * (grad + (grad * y).sum(axis, keepdims=True))]
        if is_log:
            return [1]
        logits = sizes["x"] * scale + np.nan_to_num(sizes.get("mask", 0), posinf=0)
        return [self.expected(inputs)[0] * np.nan_to_num(logits, posinf=0)]

    def primal(self, inputs):
        return {"x": inputs["y"]}, inputs | {"y": self._forward(inputs["y"], **self.options)}

    def _values(self, name, spec, rng):
        values = self._normal(spec, rng)
        if name == "y":
            values = self._forward(values, axis=self.options.get("axis", -1))
        if name == "mask":
            values = np.where(values < -1, -np.inf, values)
        return values.astype(spec.dtype or self.dtype)

    def _forward(self, x, **options):
        with np.errstate(divide="ignore"):
            return getattr(reference, self.op.removesuffix("_bwd"))(x, **options)


EVERY_OP = [Softmax(op, (3, 200)) for op in SOFTMAXES]

OPTIONS = [
    Softmax("softmax", (3, 200), scale=-0.4),
    Softmax("softmax", (2, 3, 4, 200), scale=0.125, mask=A(shape=(2, 1, 4, 200))),
    Softmax("softmax", (5, 37, 3), axis=1),
    Softmax("softmax", (9, 121, 70), axis=1, mask=A(shape=(121, 1))),
    Softmax("softmax_bwd", (37, 2, 3), axis=-3, scale=0.3),
    Softmax("softmax_bwd", (2, 21, 37), BF16, axis=1),
    Softmax("softmax", (2, 1100, 17), F16, axis=1),
    Softmax("softmax_bwd", (8000, 19), axis=0),
    Softmax("softmax", (600, 9), F64, axis=0),
    *(Softmax(op, (5, 37, 3), axis=1) for op in with_gradients("log_softmax")),
]

DTYPES = [
    Softmax("softmax", (5, 256), BF16, mask=A(F32, (256,))),
    Softmax("softmax_bwd", (5, 256), F16, grad=A(F32)),
    *(Softmax(op, (3, 200), F64) for op in ("softmax", "log_softmax")),
    Softmax("log_softmax", (5, 256), BF16, out=A(F32)),
]

SHAPES = [
    Softmax("softmax", (7, 1)),
    Softmax("softmax", (5, 1001), BF16),
    Softmax("softmax", (3, 4096)),
    Softmax("softmax_bwd", (7, 3), BF16),
]

EXTREME_SHAPES = [
    Softmax("softmax", (2, 200_000)),
    Softmax("softmax", (3, 50257), F16),
    Softmax("softmax", (2, 262144), BF16),
    Softmax("softmax_bwd", (2, 262144), BF16),
    Softmax("softmax_bwd", (3, 50257)),
    Softmax("softmax", (3, 131072), BF16, mask=A()),
    *(Softmax("softmax", shape) for shape in [(1_000_000, 8), (1, 2**20)]),
    *(Softmax(op, (3, 2**20)) for op in with_gradients("log_softmax")),
    Softmax("log_softmax", (3, 50257), F16, out="x"),
]

LAYOUTS = [
    Softmax("softmax", (5, 37), F16, transposed),
    Softmax("softmax_bwd", (5, 256), BF16, shifted),
]

IN_PLACE = [
    Softmax("softmax", (3, 50257), F16, out="x"),
    Softmax("softmax_bwd", (3, 200), out="y"),
    Softmax("softmax_bwd", (37, 2, 3), axis=0, out="grad"),
]

MAGNITUDES = [
    Softmax("softmax", (3, 200), x=A(mean=-1e6, std=8)),
    Softmax("log_softmax", (3, 200), x=A(mean=-1e6, std=8)),
    Softmax("log_softmax", (3, 200), x=A(std=300)),
]

EMPTY = [
    *(Softmax(op, shape) for op in SOFTMAXES for shape in [(0, 200), (3, 0)]),
]

CASES = DTYPES + SHAPES + EXTREME_SHAPES + LAYOUTS + IN_PLACE + MAGNITUDES + EMPTY


def cross_product():
    yield from across_rows(SOFTMAXES)
    yield from across_row_layouts(SOFTMAXES)
