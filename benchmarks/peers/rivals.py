"""The other libraries' calls for a workload. Each library is imported only when it is raced."""

import importlib.util
from collections.abc import Callable, Iterable
from functools import partial
from types import SimpleNamespace

from nkern.bench.problem import Problem
from nkern.bench.workloads import Call, Inputs, Workload

_SLACK = 8  # Unfused steps round each of their results.


def _eager(workload: Workload, tensors: Inputs) -> Call:
    from benchmarks.peers import eager

    return workload.call(eager, tensors)


def _compiled(workload: Workload, tensors: Inputs) -> Call:
    import torch

    torch.compiler.reset()  # Past a few shapes it would stop compiling, and say nothing.
    call = _eager(workload, tensors)
    return torch.compile(lambda: call(), fullgraph=True, dynamic=False)


def _liger(workload: Workload, tensors: Inputs) -> Call:
    from benchmarks.peers import liger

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
    from benchmarks.peers.xla import Jitted

    return Jitted(workload, tensors)


RIVALS: dict[str, tuple[str, tuple[str, ...], Callable[[Workload, Inputs], Call]]] = {
    "eager": ("torch", ("cpu", "cuda"), _eager),
    "compile": ("torch", ("cpu", "cuda"), _compiled),
    "liger": ("liger_kernel", ("cuda",), _liger),
    "cupy": ("cupy", ("cuda",), _cupy),
    "jax": ("jax", ("cpu", "cuda"), _jax),
}
"""The module that each needs, the devices that it runs on, and what makes its call."""


def installed(device: str, names: Iterable[str]) -> tuple[str, ...]:
    return tuple(name for name in names if device in RIVALS[name][1] and importlib.util.find_spec(RIVALS[name][0]))


def checked(problem: Problem, workload: Workload, names: Iterable[str]) -> dict[str, Call]:
    """The calls of those that have the op and get it right. Ours is worth timing without the others."""
    calls = {}
    for name in names:
        from benchmarks.peers.torch_rigs import as_tensor

        try:
            call = RIVALS[name][2](workload, problem.inputs.converted(as_tensor))
            problem.check(workload, call(), _SLACK)
        except Exception:  # Each library has its own ways to refuse a shape or a dtype.
            continue
        calls[name] = call
    return calls
