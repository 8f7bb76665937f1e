"""The ops on rows and elements: every entry of `nkern.bench.workloads`, by size class."""

import functools
import math

import nkern as nk
from nkern.bench.problem import Problem
from nkern.bench.timer import Timer
from nkern.bench.workloads import WORKLOADS

from .base import DEVICES, DTYPES, Job, Timed, Weighed

_problem = functools.lru_cache(1)(Problem)


def _job(timer: Timer, rows: int, width: int, dtype: str, op: str) -> Job:
    if op not in WORKLOADS:
        raise NotImplementedError(f"this commit has no {op}")
    problem, workload = _problem(timer, rows, width, dtype), WORKLOADS[op]
    return Job(problem.checked(workload), workload.bind(nk, problem.inputs(workload)), dtype)


class Large(Weighed):
    """At the size of `nkern bench`, which overflows the device's caches."""

    params = (DEVICES, DTYPES, list(WORKLOADS))
    param_names = ("device", "dtype", "op")

    def prepare(self, dtype: str, op: str) -> None:
        self.job = _job(self.timer, *self.timer.shape, dtype, op)


class Small(Timed):
    """Few enough rows to stay in the cache, where the arithmetic shows."""

    params, param_names = Large.params, Large.param_names

    def prepare(self, dtype: str, op: str) -> None:
        rows, width = self.timer.shape
        self.job = _job(self.timer, rows // 32, width, dtype, op)


class Overhead(Timed):
    """Two rows and a new result, so that the host's work is most of the call."""

    params = (DEVICES, list(WORKLOADS))
    param_names = ("device", "op")

    def prepare(self, op: str) -> None:
        job = _job(self.timer, 2, self.timer.shape[1], "float32", op)
        self.job = job._replace(call=job.allocating)


class Widths(Weighed):
    """Narrow, odd and very wide rows, which take paths of their own."""

    params = (DEVICES, ["float16"], [64, 1001, 32768, 50257, 131072], ["rms_norm", "softmax", "layer_norm_bwd"])
    param_names = ("device", "dtype", "width", "op")

    def prepare(self, dtype: str, width: int, op: str) -> None:
        self.job = _job(self.timer, max(math.prod(self.timer.shape) // width, 2), width, dtype, op)
