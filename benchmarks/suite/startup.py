"""What a new process waits for."""

import compileall
import os
import statistics
import subprocess
import sys
import tempfile
from textwrap import dedent

import nkern as nk

from .base import DEVICES, Benchmark, unit

_WITHOUT_DRIVER_CACHES = {
    "CUDA_CACHE_DISABLE": "1",
    "MESA_SHADER_CACHE_DISABLE": "true",
    "__GL_SHADER_DISK_CACHE": "0",
}


def _seconds_in_a_new_process(statement: str, set_up: str = "", **environment: str) -> float:
    program = f"import timeit; print(timeit.timeit({statement!r}, {dedent(set_up)!r}, number=1))"
    # -P keeps the current folder off the path, where it may hold another nkern.
    command = [sys.executable, "-P", "-c", program]
    return float(subprocess.check_output(command, env=os.environ | environment, text=True))


class Import(Benchmark):
    """From bytecode, NumPy included."""

    params = (["cpu"],)
    param_names = ("device",)

    def prepare(self) -> None:
        compileall.compile_dir(nk.__path__[0], quiet=2)

    @unit("seconds")
    def track_time(self, *parameters: object) -> float:
        return statistics.median(_seconds_in_a_new_process("import nkern") for _ in range(self.stand.rounds))


class FirstCall(Benchmark):
    """With empty caches, once the device is open and another kernel has loaded the compiler."""

    params = (DEVICES, ["silu_mul", "rms_norm", "softmax", "layer_norm_bwd"])
    param_names = ("device", "op")
    slow_to_set_up = True

    def prepare(self, op: str) -> None:
        self.preamble = f"""
            import nkern as nk
            from nkern.cli.problem import Problem
            from nkern.cli.rig import Rig
            from nkern.cli.workloads import WORKLOADS
            call = WORKLOADS[{op!r}].bind(nk, Problem(Rig({self.stand.device!r}), 4, 4096, "bfloat16").inputs)
            nk.synchronize()
        """

    @unit("seconds")
    def track_time(self, *parameters: object) -> float:
        with tempfile.TemporaryDirectory() as cache:
            statement = "call(); nk.synchronize()"
            return _seconds_in_a_new_process(statement, self.preamble, NKERN_CACHE_DIR=cache, **_WITHOUT_DRIVER_CACHES)
