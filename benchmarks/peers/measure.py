"""The measurements, each of which runs in a worker process. Only those that race torch import it."""

import functools
import time
from typing import Any, NamedTuple

import nkern as nk
from nkern import targets
from nkern.cli.problem import Problem, Timing, WrongResult
from nkern.cli.rig import Rig
from nkern.cli.workloads import WORKLOADS, Call, Inputs, Workload

_EAGER_SLACK = 8  # Unfused steps round each of their results.


class Case(NamedTuple):
    device: str
    op: str
    dtype: str
    rows: int
    width: int

    @property
    def label(self) -> str:
        return f"{self.op} {self.dtype} {self.rows}x{self.width}"


class _HostClock(Rig):
    """Times what calls cost the host, and leaves out the final wait for the device."""

    rounds = 9
    batch_seconds = 0.005

    def seconds(self, call: Call, repeats: int) -> float:
        nk.synchronize(self.device)
        start = time.perf_counter()
        for _ in range(repeats):
            call()
        return (time.perf_counter() - start) / repeats


def describe(device: str) -> str:
    """The hardware and the versions. This also pays for the imports."""
    versions = [f"nkern {nk.__version__}"]
    if _has_torch(device):
        import torch

        versions.append(f"torch {torch.__version__}")
    return f"{targets.resolve(device).describe()}; {', '.join(versions)}"


def compile_kernels(case: Case) -> None:
    """Put the case's kernels in the disk cache. The number of rows does not choose them, so a fraction will do."""
    rows = -(-case.rows // 16)
    zeros = functools.partial(nk.zeros, dtype=case.dtype, device=case.device)
    matrix, vector, indices = zeros((rows, case.width)), zeros(case.width), zeros(rows, dtype="int64")
    WORKLOADS[case.op].call(nk, Inputs(matrix, matrix, matrix, matrix, vector, vector, indices))
    nk.synchronize(case.device)


def bandwidth(case: Case) -> Timing:
    problem, workload = _problem(case._replace(op="")), WORKLOADS[case.op]
    if not _has_torch(case.device):
        return problem.time(workload, problem.checked(workload))
    return problem.time(workload, problem.checked(workload, allocating=True), _eager(problem, workload))


def call_cost(case: Case) -> dict[str, float]:
    """Seconds for a repeated call: nkern's, by the library whose arrays it is given, and torch's own as "eager"."""
    problem, workload = _problem(case._replace(op="")), WORKLOADS[case.op]
    library = {"cpu": "numpy", "cuda": "torch", "webgpu": "nk.Array"}[case.device]
    calls = {library: problem.checked(workload, allocating=True)}
    if case.device == "cuda":
        import cupy

        calls["cupy"] = workload.bind(nk, problem.inputs.converted(cupy.from_dlpack))
        results = calls["cupy"]()
        problem.check(workload, tuple(map(_tensor_over, results if isinstance(results, tuple) else [results])))
    if _has_torch(case.device) and (rival := _eager(problem, workload)):
        calls["eager"] = rival
    return _HostClock(case.device).race(calls)


def _has_torch(device: str) -> bool:
    return device != "webgpu"


@functools.lru_cache(1)
def _problem(case: Case) -> Problem:
    return Problem(rig_for(case.device), case.rows, case.width, case.dtype)


def rig_for(device: str) -> Rig:
    if not _has_torch(device):
        from benchmarks.peers.webgpu_rig import WebGpuRig

        return WebGpuRig(device)
    from benchmarks.peers.torch_rigs import CpuRig, CudaRig

    return CudaRig(device) if device == "cuda" else CpuRig(device)


def _eager(problem: Problem, workload: Workload) -> Call | None:
    """torch's call, unless torch refuses the shape or gets it wrong. Ours is still worth timing then."""
    from benchmarks.peers import eager
    from benchmarks.peers.torch_rigs import as_tensor

    try:
        call = workload.call(eager, problem.inputs.converted(as_tensor))
        problem.check(workload, call(), _EAGER_SLACK)
    except (RuntimeError, WrongResult):
        return None
    return call


def _tensor_over(array: Any) -> Any:
    import torch

    return torch.from_dlpack(nk.asarray(array))
