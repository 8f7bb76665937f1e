"""Functions for `nk.fuse`: three that nkern has as ops, and five that it lacks, which `xp` lets torch run too."""

from functools import partial
from typing import Any

import numpy as np

import nkern as nk
from nkern.bench.problem import Problem, as_tuple, require_close, tolerance_of
from nkern.bench.timer import AnyArray, Call
from nkern.bench.workloads import WORKLOADS

_LAST = {"axis": -1, "keepdims": True}
_CHECKED_ROWS = 8


def rms_norm(x: AnyArray, weight: AnyArray, eps: float) -> AnyArray:
    return x / np.sqrt((x * x).mean(**_LAST) + eps) * weight


def softmax(x: AnyArray) -> AnyArray:
    e = np.exp(x - x.max(**_LAST))
    return e / e.sum(**_LAST)


def silu_mul(a: AnyArray, b: AnyArray) -> AnyArray:
    return nk.silu(a) * b


def gated_norm(xp: Any, x: AnyArray, gate: AnyArray, weight: AnyArray, eps: float) -> AnyArray:
    """Mamba-2's."""
    x = x * gate / (1 + xp.exp(-gate))
    return x / xp.sqrt((x * x).mean(**_LAST) + eps) * weight


def dynamic_tanh(xp: Any, x: AnyArray, weight: AnyArray, bias: AnyArray, alpha: float) -> AnyArray:
    return xp.tanh(alpha * x) * weight + bias


def snake(xp: Any, x: AnyArray, log_alpha: AnyArray) -> AnyArray:
    """BigVGAN's activation."""
    alpha = xp.exp(log_alpha)
    return x + xp.sin(alpha * x) ** 2 / alpha


def lion(xp: Any, p: AnyArray, grad: AnyArray, momentum: AnyArray, rate: float) -> tuple[AnyArray, AnyArray]:
    """A step of that optimiser."""
    return p - rate * (xp.sign(0.9 * momentum + 0.1 * grad) + 0.1 * p), 0.99 * momentum + 0.01 * grad


def kl_divergence(xp: Any, teacher: AnyArray, student: AnyArray) -> AnyArray:
    """Of two rows of logits."""
    t, s = (logits - xp.amax(logits, **_LAST) for logits in (teacher, student))
    mass = xp.exp(t).sum(-1)
    return (xp.exp(t) * (t - s)).sum(-1) / mass + xp.log(xp.exp(s).sum(-1) / mass)


OURS = {"rms_norm": (rms_norm, "x", "weight", 1e-6), "softmax": (softmax, "x"), "silu_mul": (silu_mul, "x", "other")}
NEW = {
    "gated_norm": (gated_norm, "x", "other", "weight", 1e-6),
    "dynamic_tanh": (dynamic_tanh, "x", "weight", "bias", 0.5),
    "snake": (snake, "x", "weight"),
    "lion": (lion, "x", "grad", "other", 1e-3),
    "kl_divergence": (kl_divergence, "x", "other"),
}
"""Each function, and its arguments: numbers, and the names of a Problem's inputs."""
OPS = [*OURS, *(f"{op}_bwd" for op in OURS), *NEW]


def arguments(problem: Problem, op: str) -> list[Any]:
    inputs = problem.inputs(WORKLOADS["copy"])
    return [getattr(inputs, each) if isinstance(each, str) else each for each in (OURS | NEW)[op][1:]]


def checked(problem: Problem, op: str) -> Call:
    """The fused function's call, once it has been compiled and found right."""
    forward = op.removesuffix("_bwd")
    fused = nk.fuse(OURS[forward][0] if forward in OURS else partial(NEW[op][0], np))
    given = arguments(problem, forward)
    call = partial(fused, *given) if op == forward else partial(fused.bwd, problem.inputs(WORKLOADS[op]).grad, *given)
    if forward in OURS:
        problem.check(WORKLOADS[op], call())
    else:
        check(problem, op, call())
    return call


def check(problem: Problem, op: str, results: Any, slack: float = 1) -> None:
    """The last rows, against the function itself in float64."""
    fetch, given = problem.timer.fetch, arguments(problem, op)
    few = [x if isinstance(x, float) else fetch(x[-_CHECKED_ROWS:] if x.ndim > 1 else x).astype(float) for x in given]
    tolerance = slack * tolerance_of(str(given[0].dtype).removeprefix("torch."))
    for found, expected in zip(as_tuple(results), as_tuple(NEW[op][0](np, *few)), strict=True):
        require_close(fetch(found[-_CHECKED_ROWS:]), expected, tolerance)
