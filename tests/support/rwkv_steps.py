"""Cases of the models' fused steps."""

import numpy as np

import nkern as nk
from nkern.ops.recurrence import fused
from nkern.reference import rwkv as reference
from tests.support.checking import BF16, F16, F32, as_tuple, assert_close, noise
from tests.support.rwkv_checkpoints import HEAD_SIZE, RANK

OPS = ("negative_exp", "v7_activations", "v7_inputs", "v7_output")


THOROUGH = [(F16, 3, 64), (BF16, 2, 128), (F16, 3, 7), (F32, 1, 10), (BF16, 2, 1)]


class Step:
    """One op on seeded arrays, in the dtypes that a model gives it."""

    def __init__(self, op, dtype, heads, size, rows=5):
        self.op, self.options = op, {"eps": 64e-5} if op == "v7_output" else {}
        each, three, four = (rows, heads, size), (rows, 3, heads, size), (rows, 4, heads, size)
        self._arrays = {
            "negative_exp": {"x": ((rows, heads * size), F32)},
            "v7_activations": {"x": ((rows, 4, RANK if size == HEAD_SIZE else size), dtype)},
            "v7_inputs": {"rkv": (three, dtype), "adapted": (four, F32), "first_v": (each, dtype)}
            | {"parameters": ((5, heads, size), F32)},
            "v7_output": {"x": (each, F32), "r": (each, dtype), "kvab": (four, dtype), "gate": (each, F32)}
            | {"parameters": ((3, heads, size), F32)},
        }[op]

    def inputs(self):
        return {name: noise(*spec, seed) for seed, (name, spec) in enumerate(self._arrays.items())}

    def run(self, arrays):
        return as_tuple(getattr(fused, self.op)(**arrays, **self.options))

    def check(self, inputs, device):
        results = self.run({name: nk.asarray(values, device=device) for name, values in inputs.items()})
        expected = as_tuple(getattr(reference, self.op)(**inputs, **self.options))
        for got, want in zip(results, expected, strict=True):
            assert np.nan_to_num(want).any()
            assert_close(got, want)
