"""The RWKV models' fused steps, which are not public."""

import numpy as np

from nkern.ops.recurrence import fused
from nkern.reference import rwkv
from tests.support.checking import BF16, F16, F32, A, Case, magnitudes
from tests.support.rwkv_checkpoints import HEAD_SIZE, HEADS, RANK

OPS = ("negative_exp", "v7_activations", "v7_inputs", "v7_output")


class Step(Case):
    """The arrays have the dtypes that a model gives them."""

    library, oracle = fused, rwkv

    def __init__(self, op, heads, size, dtype=F32, rows=5, /):
        super().__init__(op, (rows, heads, size), dtype, **{"eps": 64e-5} if op == "v7_output" else {})

    def terms(self, inputs):
        sizes = magnitudes(inputs)
        if self.op == "v7_output":
            weight, bias, _ = sizes["parameters"]
            return [np.abs(self.expected(sizes)[0]) + (weight + bias) * sizes["gate"]]
        if self.op == "v7_inputs":
            k, v = sizes["rkv"][:, 1], sizes["rkv"][:, 2]
            return [np.stack([k * (1 + sizes["parameters"][4]), v + sizes["first_v"], 0 * k, 0 * k], 1), 0]
        return [0]

    def result_dtypes(self, inputs):
        return [F32] if self.op == "negative_exp" else [self.dtype, F32]

    def _defaults(self):
        rows, heads, size = self.shape
        three, four = (rows, 3, heads, size), (rows, 4, heads, size)
        return {
            "negative_exp": {"x": A(F32, (rows, heads * size))},
            "v7_activations": {"x": A(shape=(rows, 4, size))},
            "v7_inputs": {"rkv": A(shape=three), "adapted": A(F32, four), "first_v": A()}
            | {"parameters": A(F32, (5, heads, size))},
            "v7_output": {"x": A(F32), "r": A(), "kvab": A(shape=four), "gate": A(F32)}
            | {"parameters": A(F32, (3, heads, size))},
        }[self.op]


EVERY_OP = TINY = [Step(op, HEADS, RANK if op == "v7_activations" else HEAD_SIZE) for op in OPS]


def cross_product():
    for sizes in [(3, 64, F16), (2, 128, BF16), (3, 7, F16), (1, 10, F32), (2, 1, BF16)]:
        yield from (Step(op, *sizes) for op in OPS)
