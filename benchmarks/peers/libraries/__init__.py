"""The other libraries, and their calls for a workload. Each is imported only when it is timed."""

import importlib.util
import shutil
import sys
from collections.abc import Iterable
from functools import partial
from types import SimpleNamespace
from typing import NamedTuple

from nkern.bench.problem import Problem
from nkern.bench.timer import Call
from nkern.bench.workloads import Inputs, Workload

EPS = 1e-5
"""nkern's default, for every norm."""
SLACK = 8
"""On a peer's error. Unfused steps round each of their results, and cuBLAS may round partial sums."""


class Peer(NamedTuple):
    name: str
    package: str
    devices: tuple[str, ...] = ("cpu", "cuda")
    program: str | None = None
    """One that must be on the PATH too."""

    def runs_on(self, device: str) -> bool:
        has_program = not self.program or shutil.which(self.program) is not None
        return device in self.devices and has_program and importlib.util.find_spec(self.package) is not None


EAGER, COMPILE, JAX = Peer("eager", "torch"), Peer("compile", "torch"), Peer("jax", "jax")
LIGER, CUPY = Peer("liger", "liger_kernel", ("cuda",)), Peer("cupy", "cupy", ("cuda",))
CUDA = Peer("cuda", "numba_cuda", ("webgpu",), "nvidia-smi")
"""nkern's own CUDA kernels."""


def _eager(workload: Workload, tensors: Inputs) -> Call:
    from benchmarks.peers.libraries import eager

    return workload.call(eager, tensors)


def compiled(function: Call) -> Call:
    """By torch.compile, for one shape."""
    import torch
    from torch._inductor import config

    # What its tuner finds is not kept, as a warm-up shares the GPU. A pool of compilers would disturb the timing.
    config.autotune_local_cache, config.compile_threads = False, 1
    torch.compiler.reset()  # Past a few shapes it would stop compiling, and say nothing.
    return torch.compile(function, fullgraph=True, dynamic=False)


def _compiled(workload: Workload, tensors: Inputs) -> Call:
    call = _eager(workload, tensors)
    return compiled(lambda: call())


def _liger(workload: Workload, tensors: Inputs) -> Call:
    from benchmarks.peers.libraries import liger

    return workload.call(liger, tensors)


def _cupy(workload: Workload, tensors: Inputs) -> Call:
    """CuPy has no norms, gates or gradients, and a formula of its unfused steps would be a straw man."""
    import cupy
    from cupyx.scipy import special

    ops = SimpleNamespace(
        softmax=partial(special.softmax, axis=-1),
        sigmoid=special.expit,
        mul=cupy.multiply,
        take=partial(cupy.take, axis=0),
        **{name: getattr(cupy, name) for name in ("tanh", "add", "copy", "sum")},
    )
    return workload.bind(ops, tensors.converted(cupy.from_dlpack))


def _jax(workload: Workload, tensors: Inputs) -> Call:
    from benchmarks.peers.libraries.xla import Jitted

    return Jitted(workload, tensors)


_MAKERS = {"eager": _eager, "compile": _compiled, "liger": _liger, "cupy": _cupy, "jax": _jax}


def checked(problem: Problem, workload: Workload, names: Iterable[str]) -> dict[str, Call]:
    """The calls of those that have the op and get it right. Ours is worth timing without the others."""
    calls = {}
    for name in names:
        from benchmarks.peers.torch_timers import as_tensor

        try:
            call = _MAKERS[name](workload, problem.inputs(workload).converted(as_tensor))
            problem.check(workload, call(), SLACK)
        except Exception as error:  # Each library has its own ways to refuse an op, a shape or a dtype.
            print(f"{name} is left out of {workload.name}: {error!r:.200}", file=sys.stderr)
        else:
            calls[name] = call
    return calls
