"""What a new process waits for."""

import compileall
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import nkern as nk
from benchmarks.worker import Worker
from nkern.bench.problem import Problem
from nkern.bench.timer import Timer
from nkern.bench.workloads import WORKLOADS

from .base import DEVICES, Benchmark, unit

_WITHOUT_DRIVER_CACHES = {
    "CUDA_CACHE_DISABLE": "1",
    "MESA_SHADER_CACHE_DISABLE": "true",
    "__GL_SHADER_DISK_CACHE": "0",
}


class Import(Benchmark):
    """From bytecode, NumPy included."""

    params = (["cpu"],)
    param_names = ("device",)

    def prepare(self) -> None:
        compileall.compile_dir(nk.__path__[0], quiet=2)

    @unit("seconds")
    def track_time(self, *parameters: object) -> float:
        # -P keeps the current folder off the path, where it may hold another nkern.
        command = [sys.executable, "-P", "-c", "import timeit; print(timeit.timeit('import nkern', number=1))"]
        return statistics.median(float(subprocess.check_output(command)) for _ in range(self.timer.rounds))


class FirstCall(Benchmark):
    """With empty caches, once the device is open and another kernel has loaded the compiler."""

    params = (DEVICES, ["silu_mul", "rms_norm", "softmax", "layer_norm_bwd"])
    param_names = ("device", "op")
    slow_to_set_up = True

    def prepare(self, op: str) -> None:
        """Each measurement has a process of its own."""

    @unit("seconds")
    def track_time(self, device: str, op: str) -> float:
        with tempfile.TemporaryDirectory() as cache:
            environment = _WITHOUT_DRIVER_CACHES | {"NKERN_CACHE_DIR": cache}
            with Worker(Path(nk.__path__[0]).parent, environment=environment) as worker:
                outcome = worker.run(partial(_first_call, device, op))
        if outcome.value is None:
            raise RuntimeError(outcome.note)
        return outcome.value


def _first_call(device: str, op: str) -> float:
    call = WORKLOADS[op].bind(nk, Problem(Timer(device), 4, 4096, "bfloat16").inputs(WORKLOADS[op]))
    nk.synchronize()
    start = time.perf_counter()
    call()
    nk.synchronize()
    return time.perf_counter() - start
