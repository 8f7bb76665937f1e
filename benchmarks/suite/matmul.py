"""Matmuls, and the quantisers."""

import functools
import math
from functools import partial

import numpy as np

import nkern as nk
from nkern import reference
from nkern.bench.matmul import GGML, QUANTISED, Layer, Weights
from nkern.bench.problem import require_close

from .base import DEVICES, DTYPES, Job, Product, Weighed

_ROUNDING_ERROR = {"float32": 1e-4, "bfloat16": 1e-2}
_QUANTISING_ERROR = {"int8": 0.02, "nf4": 0.12, "q8_0": 0.01, "q4_0": 0.11}
"""Of normally distributed weights, a little above the formats' own."""
_CHECKED_ROWS = 8
_DECODERS = ("int8", "nf4", "q4_0", "q8_0", "q4_k", "q6_k")  # Between them they have every kind of plane.

_weights = functools.lru_cache(1)(Weights)


class Linear(Product):
    """A row count for each kind of kernel, by a weight that is never in the cache. "fused" has a whole epilogue."""

    params = (DEVICES, ["float32", "float16", "fused", *_DECODERS], [1, 8, 32, "many"], ["linear"])
    param_names = ("device", "dtype", "rows", "op")

    def prepare(self, form: str, rows: int | str, op: str) -> None:
        timer, dtype = self.timer, "float32" if form == "float32" else "float16"
        weights = _weights(timer, timer.shape, form if form in QUANTISED else dtype)
        count = rows if isinstance(rows, int) else timer.many_rows
        layer = Layer(weights, count, dtype, fused=form == "fused")
        allocating = partial(nk.linear, layer.x, weights.copies[0], **layer.epilogue._asdict())
        self.job = Job(layer.checked()[0], allocating, dtype, flops=layer.flops)


class Attention(Product):
    """Queries by 512 keys, in 12 heads of 64, as views of one projection."""

    params = (DEVICES, DTYPES, [1, 512], ["matmul"])
    param_names = ("device", "dtype", "queries", "op")

    def prepare(self, dtype: str, queries: int, op: str) -> None:
        projected = np.random.default_rng(0).standard_normal((512, 3, 12, 64)).astype(dtype)
        ours, exact = (
            partial(module.matmul, qkv[:queries, 0].transpose(1, 0, 2), qkv[:, 1].transpose(1, 2, 0))
            for module, qkv in [(nk, self.timer.put(projected)), (reference, projected)]
        )
        scores = ours()
        require_close(self.timer.fetch(scores), exact(), _ROUNDING_ERROR[dtype])
        self.job = Job(partial(ours, out=scores), ours, dtype, flops=2 * scores.size * projected.shape[-1])


class Quantising(Weighed):
    """One weight, between a dtype and a format."""

    params = (DEVICES, DTYPES, [f"{way}_{form}" for way in ("quantize", "dequantize") for form in _QUANTISING_ERROR])
    param_names = ("device", "dtype", "op")

    def prepare(self, dtype: str, op: str) -> None:
        way, form = op.split("_", 1)
        weights = _weights(self.timer, self.timer.shape, dtype)
        quantizer = partial(nk.quantize, format=form) if form in GGML else getattr(nk, f"quantize_{form}")
        quantize = partial(quantizer, weights.copies[0])
        matrix = quantize()
        dequantize = partial(nk.dequantize, matrix, dtype=dtype)
        restored, last = dequantize(), weights.few[weights.picks[-_CHECKED_ROWS:]].astype(np.float64)
        require_close(self.timer.fetch(restored[-_CHECKED_ROWS:]), last, _QUANTISING_ERROR[form])
        calls = (quantize, quantize) if way == "quantize" else (partial(dequantize, out=restored), dequantize)
        self.job = Job(*calls, dtype, matrix.nbytes + math.prod(weights.shape) * weights.few.itemsize)
