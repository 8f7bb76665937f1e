"""The measurements, each of which runs in a worker process. Only those that race torch import it."""

import functools
import importlib.metadata
import time
from typing import NamedTuple

import nkern as nk
from benchmarks.peers import rivals
from nkern.bench.problem import Problem, Timing
from nkern.bench.timer import Rig
from nkern.bench.workloads import WORKLOADS, Call, Inputs
from nkern.core import registry

_ON_TORCHS_STREAM = ("eager", "compile", "liger")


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


def describe(device: str, peers: tuple[str, ...] = ("eager",)) -> str:
    """The hardware and the versions. This also pays for the imports."""
    modules = dict.fromkeys(["nkern", *(rivals.RIVALS[name][0] for name in rivals.installed(device, peers))])
    versions = [f"{name} {_version(name)}" for name in modules]
    return f"{registry.resolve(device).describe()}; {', '.join(versions)}"


def _version(module: str) -> str:
    return getattr(importlib.import_module(module), "__version__", None) or importlib.metadata.version(module)


def compile_kernels(case: Case) -> None:
    """Put the case's kernels in the disk cache. The number of rows does not choose them, so a fraction will do."""
    rows = -(-case.rows // 16)
    zeros = functools.partial(nk.zeros, dtype=case.dtype, device=case.device)
    matrix, vector, indices = zeros((rows, case.width)), zeros(case.width), zeros(rows, dtype="int64")
    WORKLOADS[case.op].call(nk, Inputs(matrix, matrix, matrix, matrix, vector, vector, indices))
    nk.synchronize(case.device)


def compile_rivals(peers: tuple[str, ...], case: Case) -> None:
    """Fill Triton's cache. Other processes share the GPU for now, so what torch.compile's tuner finds is not kept."""
    from torch._inductor import config

    config.autotune_local_cache, config.compile_threads = False, 1
    compiling = [name for name in peers if name in ("compile", "liger")]
    rivals.checked(_problem(case._replace(op="")), WORKLOADS[case.op], compiling)


def bandwidth(peers: tuple[str, ...], case: Case, recorded: bool = False) -> Timing:
    """Beside rivals, which allocate their results, nkern allocates too. A GPU's `recorded` calls leave the host out."""
    problem, workload = _problem(case._replace(op=""), recorded), WORKLOADS[case.op]
    ours = problem.checked(workload, allocating=bool(peers))
    if recorded and case.device == "cuda":
        peers = tuple(name for name in peers if name in _ON_TORCHS_STREAM)
    return problem.time(workload, ours, **rivals.checked(problem, workload, peers))


def call_cost(case: Case) -> dict[str, float]:
    """Seconds for a repeated call: nkern's, by the library whose arrays it is given, and torch's own as "eager"."""
    problem, workload = _problem(case._replace(op="")), WORKLOADS[case.op]
    library = {"cpu": "numpy", "cuda": "torch", "webgpu": "nk.Array"}[case.device]
    calls = {library: problem.checked(workload, allocating=True)}
    if rivals.installed(case.device, ["cupy"]):
        cupy_call = workload.bind(nk, problem.inputs.converted(importlib.import_module("cupy").from_dlpack))
        problem.check(workload, cupy_call())
        calls["cupy"] = cupy_call
    calls |= rivals.checked(problem, workload, rivals.installed(case.device, ["eager"]))
    return _HostClock(case.device).race(calls)


@functools.lru_cache(1)
def _problem(case: Case, recorded: bool = False) -> Problem:
    return Problem(rig_for(case.device, recorded), case.rows, case.width, case.dtype)


def rig_for(device: str, recorded: bool = False) -> Rig:
    if device == "webgpu":
        from benchmarks.peers.webgpu_rig import EncodedRig, WebGpuRig

        return (EncodedRig if recorded else WebGpuRig)(device)
    from benchmarks.peers.torch_rigs import CpuRig, CudaRig, GraphRig

    return (CpuRig if device == "cpu" else GraphRig if recorded else CudaRig)(device)
