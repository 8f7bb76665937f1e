"""What a compiled op costs. Each result is checked against the float64 reference before it is timed."""

import math

import nkern as nk
from nkern.cli import bench
from nkern.cli.problem import Problem
from nkern.cli.rig import Rig
from nkern.cli.workloads import WORKLOADS

from .common import DEVICES, ONE_OF_EACH_KIND, device_or_skip


class _Bandwidth:
    """These time themselves: asv's timer would wait for the device after every call, and race no copy."""

    def prepare(self, device: str, op: str, dtype: str, width: int | None = None) -> None:
        shape = bench.shape_for(device_or_skip(device))
        width = width or shape[1]
        self.problem = Problem(Rig(device), math.prod(shape) // width, width, dtype)
        self.workload = WORKLOADS[op]
        self.call = self.problem.checked(self.workload)

    def track_share_of_a_copy(self, *parameters: object) -> float:
        return self.problem.time(self.workload, self.call).share

    track_share_of_a_copy.unit = "share"  # type: ignore[attr-defined]


class Transformer(_Bandwidth):
    """Every op, at the sizes of `nkern bench`."""

    params = (DEVICES, list(WORKLOADS), ["bfloat16", "float32"])
    param_names = ("device", "op", "dtype")
    setup = _Bandwidth.prepare

    def track_time(self, *parameters: object) -> float:
        return self.problem.rig.race({"op": self.call})["op"]

    track_time.unit = "seconds"  # type: ignore[attr-defined]


class Widths(_Bandwidth):
    """Narrow, odd and very wide rows, which take paths of their own."""

    params = (DEVICES, ["rms_norm", "softmax", "layer_norm_bwd"], ["bfloat16"], [64, 1001, 32768, 50257, 131072])
    param_names = ("device", "op", "dtype", "width")
    setup = _Bandwidth.prepare


class RepeatedCall:
    """A call so small that the host's work is nearly all of it."""

    params = (DEVICES, ONE_OF_EACH_KIND)
    param_names = ("device", "op")

    def setup(self, device: str, op: str) -> None:
        device_or_skip(device)
        problem = Problem(Rig(device), 1 if device == "cpu" else 8, 4096, "float32")
        self.call = problem.checked(WORKLOADS[op], allocating=True)

    def teardown(self, device: str, op: str) -> None:
        nk.synchronize()

    def time_call(self, device: str, op: str) -> None:
        self.call()
