"""Functions that `nk.fuse` has made ops of."""

import functools

from benchmarks import fused
from nkern.bench.problem import Problem

from .base import DEVICES, DTYPES, Job, Weighed

_problem = functools.lru_cache(1)(Problem)


class Fused(Weighed):
    params = (DEVICES, DTYPES, fused.OPS)
    param_names = ("device", "dtype", "function")

    def prepare(self, dtype: str, function: str) -> None:
        call = fused.checked(_problem(self.timer, *self.timer.shape, dtype), function)
        self.job = Job(functools.partial(call, out=call()), call, dtype)
