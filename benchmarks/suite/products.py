"""What matrix products and the quantisers cost. Each result is checked against the float64 reference first."""

from functools import partial

import numpy as np

import nkern as nk
from nkern import reference
from nkern.cli import bench
from nkern.cli.problem import require_close
from nkern.cli.products import QUANTISED, Layer, Weights
from nkern.cli.rig import Rig
from nkern.cli.workloads import Call

from .common import DEVICES, device_or_skip

_FLOAT16_ERROR = 1e-3
_QUANTISING_ERROR = {"int8": 0.02, "nf4": 0.12}  # Of normally distributed weights, a little above the formats' own.


class _Timed:
    """These time themselves: asv's timer would wait for the device after every call."""

    rig: Rig
    call: Call

    def track_time(self, *parameters: object) -> float:
        return self.rig.race({"op": self.call})["op"]

    track_time.unit = "seconds"  # type: ignore[attr-defined]


class Linear(_Timed):
    """A row count for each kind of kernel, by the weight of `nkern bench`, which is never in the cache."""

    params = (DEVICES, ["float32", "float16", "fused", *QUANTISED], [1, 8, 32, "many"])
    param_names = ("device", "weight", "rows")

    def setup(self, device: str, weight: str, rows: int | str) -> None:
        found, dtype = device_or_skip(device), "float32" if weight == "float32" else "float16"
        self.rig = Rig(device)
        weights = Weights(self.rig, bench.shape_for(found), weight if weight in QUANTISED else dtype)
        count = rows if isinstance(rows, int) else bench.many_rows(found)
        self.call, _ = Layer(weights, count, dtype, fused=weight == "fused").checked()


class Attention(_Timed):
    """`matmul` on views of a fused projection: queries by keys, in 12 heads of 64."""

    params = (DEVICES, [1, 512])
    param_names = ("device", "queries")

    def setup(self, device: str, queries: int) -> None:
        device_or_skip(device)
        self.rig = Rig(device)
        projected = np.random.default_rng(0).standard_normal((512, 3, 12, 64)).astype(np.float16)
        ours, exact = (
            partial(module.matmul, qkv[:queries, 0].transpose(1, 0, 2), qkv[:, 1].transpose(1, 2, 0))
            for module, qkv in [(nk, self.rig.put(projected)), (reference, projected)]
        )
        require_close(self.rig.fetch(ours()), exact(), _FLOAT16_ERROR)
        self.call = ours


class Quantising(_Timed):
    params = (DEVICES, list(QUANTISED), ["quantize", "dequantize"])
    param_names = ("device", "format", "op")

    def setup(self, device: str, form: str, op: str) -> None:
        shape = bench.shape_for(device_or_skip(device))
        self.rig = Rig(device)
        weights = Weights(self.rig, shape, "float16")
        quantize = partial(getattr(nk, f"quantize_{form}"), weights.copies[0])
        dequantize = partial(nk.dequantize, quantize())
        last = weights.few[weights.picks[-8:]].astype(np.float64)
        require_close(self.rig.fetch(dequantize()[-8:]), last, _QUANTISING_ERROR[form])
        self.call = quantize if op == "quantize" else dequantize
