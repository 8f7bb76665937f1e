"""Fused functions. Three run beside nkern's own kernels, and five that it lacks beside torch.compile and NumPy."""

import argparse
import functools
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from benchmarks import fused
from benchmarks.peers import libraries
from benchmarks.peers.options import DTYPES, positive
from benchmarks.peers.report import Results, Table, microseconds, ratio, speed_up
from benchmarks.peers.timers import timer_for
from benchmarks.worker import Worker
from nkern.bench.problem import Problem
from nkern.bench.timer import Call
from nkern.bench.workloads import WORKLOADS

PEERS = libraries.COMPILE, libraries.Peer("numpy", "numpy", ("cpu",))

_WORK = "kernels", "calls", "first"
_OWN = "built-in"
_CALL_SHAPE = 2, 64
_problem = functools.cache(Problem)


class Case(NamedTuple):
    device: str
    work: str
    op: str
    dtype: str
    rows: int
    width: int


def add_options(add: Callable[..., object]) -> None:
    add("--work", nargs="+", choices=_WORK, default=_WORK, help="large arrays, repeated small calls, a first call")
    add("--ops", nargs="+", choices=fused.OPS, default=fused.OPS)
    add("--dtype", choices=DTYPES, help="default: float32 on the CPU, and bfloat16 elsewhere")
    add("--rows", nargs="+", type=positive)
    add("--width", type=positive)


def cases(options: argparse.Namespace) -> Iterator[Case]:
    device, (rows, width) = options.device, timer_for(options.device).shape
    dtype, width = options.dtype or ("float32" if device == "cpu" else "bfloat16"), options.width or width
    ops = [op for op in options.ops if op not in fused.NEW or device != "webgpu"]
    if "kernels" in options.work:
        yield from (Case(device, "kernels", op, dtype, count, width) for count in options.rows or [rows] for op in ops)
    if "calls" in options.work:
        yield from (Case(device, "calls", op, dtype, *_CALL_SHAPE) for op in ops if op in fused.OURS)
    if "first" in options.work and "compile" in options.peers:
        yield from [Case(device, "first", op, dtype, 64, width) for op in ops if op in fused.NEW][:1]


def warm_up(case: Case, peers: list[str]) -> None:
    if case.work != "first":
        _calls(case, tuple(peers))


def measure(case: Case, peers: list[str]) -> dict[str, Any]:
    if case.work == "first":
        seconds = {name: _in_a_new_process(case, name) for name in ("nkern", "compile")}
    else:
        seconds = timer_for(case.device).compare(_calls(case, tuple(peers)))
    return {"seconds": seconds.pop("nkern"), "peers": seconds}


@functools.cache
def _calls(case: Case, peers: tuple[str, ...]) -> dict[str, Call]:
    """Each makes new results."""
    problem = _problem(timer_for(case.device), case.rows, case.width, case.dtype)
    calls = {"nkern": fused.checked(problem, case.op)}
    if case.op not in fused.NEW:
        return calls | {_OWN: problem.checked(WORKLOADS[case.op], allocating=True)}
    for name in peers:
        calls[name] = _peer(problem, case.op, name)
        fused.check(problem, case.op, calls[name](), libraries.SLACK)
    return calls


def _peer(problem: Problem, op: str, name: str) -> Call:
    given = fused.arguments(problem, op)
    if name == "numpy":
        return partial(fused.NEW[op][0], np, *given)
    import torch

    from benchmarks.peers.torch_timers import as_tensor

    compiled = libraries.compiled(fused.NEW[op][0])
    return partial(compiled, torch, *(x if isinstance(x, float) else as_tensor(x) for x in given))


def _in_a_new_process(case: Case, name: str) -> float:
    with tempfile.TemporaryDirectory() as folder:
        caches = ("NKERN_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH")
        with Worker(None, environment={each: os.path.join(folder, each) for each in caches}) as worker:
            outcome = worker.run(partial(_first_call, case, name))
    if outcome.failed:
        raise RuntimeError(outcome.note)
    return outcome.value


def _first_call(case: Case, name: str) -> float:
    """With torch and nkern imported, and neither's compiler. Nothing before it runs a kernel of nkern's."""
    timer = timer_for(case.device)
    timer.gather = lambda host, rows: timer.put(host[rows])
    problem = Problem(timer, case.rows, case.width, case.dtype)
    start = time.perf_counter()
    if name == "nkern":
        fused.checked(problem, case.op)
    else:
        fused.check(problem, case.op, _peer(problem, case.op, name)(), libraries.SLACK)
    return time.perf_counter() - start


def report(results: Results) -> Iterator[Table]:
    def table(title: str, work: str, is_new: bool, note: str) -> Table:
        cells = {}
        for case, figures in results.items():
            if case.work == work and (case.op in fused.NEW) == is_new:
                seconds = figures["seconds"]
                own = {"s": f"{seconds:.1f}"} if work == "first" else {"µs": microseconds(seconds)}
                ratios = {f"speed-up over {name}": ratio(speed_up(figures, name)) for name in figures["peers"]}
                cells[case.op, case.dtype, f"{case.rows} x {case.width}"] = own | ratios
        return Table(title, ["op", "dtype", "shape"], cells, note)

    note = "The goal is 0.9, and 0.8 for gradients. `softmax_bwd` is given its result, and the fused gradient only `x`."
    yield table("Beside nkern's own kernels", "kernels", False, note)
    yield table("Ops that nkern lacks", "kernels", True, "The goal is 1 over torch.compile, and 4 over NumPy.")
    yield table("A repeated call", "calls", False, "The host's work is most of it.")
    yield table("A first call", "first", True, "In a new process with empty caches, with its compiler's import.")
