"""Training. An op's forward and backward passes go through autograd, and a patched Llama takes a step."""

import argparse
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import nkern as nk
from benchmarks import Refusal
from benchmarks.llama import FUSED, MODELS, steps
from benchmarks.peers import libraries
from benchmarks.peers.libraries import EPS
from benchmarks.peers.options import positive
from benchmarks.peers.report import Results, Table, microseconds, ratio, speed_up
from benchmarks.peers.torch_timers import CpuTimer, CudaTimer
from nkern.bench.problem import require_close
from nkern.bench.timer import Call, Timer

PEERS = libraries.EAGER, libraries.COMPILE, libraries.LIGER

WIDTH = 4096
_FEW_ROWS = 512  # On a GPU these time the host, to whose work torch.compile only adds.
_CHECKED_ROWS = 8
_TOLERANCE = 0.02  # A few roundings to bfloat16, which the unfused peers need.
_LOSS_TOLERANCE = 0.005

OPS: dict[str, tuple[str, Callable[..., Any]]] = {
    "rms_norm": ("x w", lambda x, w: F.rms_norm(x, w.shape, w, EPS)),
    "fused_add_rms_norm": ("x x w", lambda x, r, w: (F.rms_norm(total := x + r, w.shape, w, EPS), total)),
    "layer_norm": ("x w w", lambda x, w, b: F.layer_norm(x, w.shape, w, b, EPS)),
    "silu_mul": ("x x", lambda a, b: F.silu(a) * b),
    "softmax": ("x", lambda x: x.softmax(-1)),
}
"""Whether each argument is a matrix or a vector, and the op in torch."""


class Case(NamedTuple):
    device: str
    work: str
    rows: int


def add_options(add: Callable[..., object]) -> None:
    add("--work", nargs="+", choices=[*OPS, "step"], default=["rms_norm", "step"], help="default: rms_norm step")
    add("--rows", nargs="+", type=positive, default=[_FEW_ROWS], help=f"for an op (default: {_FEW_ROWS})")


def cases(options: argparse.Namespace) -> Iterator[Case]:
    if (device := options.device) not in MODELS:
        raise Refusal(f"torch has no {device}")
    for rows in options.rows:
        yield from (Case(device, op, rows) for op in options.work if op in OPS)
    if "step" in options.work:
        yield Case(device, "step", 0)


def measure(case: Case, peers: list[str]) -> dict[str, Any]:
    timer = (CudaTimer if case.device == "cuda" else CpuTimer)(case.device)
    timer.rounds, timer.batch_seconds = (5 if case.work == "step" else 7), 0.01
    torch.manual_seed(0)
    if case.work == "step":
        return _measure_steps(timer, peers)
    peers = [peer for peer in peers if peer != "compile" or case.device == "cpu" or case.rows > _FEW_ROWS]
    calls = _passes(timer, case.work, case.rows, peers)
    seconds = timer.compare({name: call for name, call in calls.items() if name in ("nkern", *peers)})
    return {"seconds": seconds.pop("nkern"), "peers": seconds}


def _forms(name: str, peers: list[str]) -> dict[str, Callable[..., Any]]:
    forms = {"nkern": getattr(nk, name), "eager": OPS[name][1]}
    if "compile" in peers:
        forms["compile"] = libraries.compiled(forms["eager"])
    if "liger" in peers:
        from liger_kernel.transformers import functional

        liger = getattr(functional, f"liger_{'swiglu' if name == 'silu_mul' else name}")
        forms["liger"] = partial(liger, eps=EPS) if "norm" in name else liger
    return forms


def _pass(function: Callable[..., Any], arrays: list[Tensor], grad: Tensor) -> Call:
    """Each library has tensors of its own, as Liger overwrites some."""
    leaves, grads = [x.clone().requires_grad_() for x in arrays], [grad.clone(), grad.clone()]

    def both() -> tuple[Tensor, ...]:
        y = function(*leaves)
        return torch.autograd.grad(y, leaves, grads if isinstance(y, tuple) else grads[0])

    return both


def _passes(timer: Timer, name: str, rows: int, peers: list[str]) -> dict[str, Call]:
    kinds, eager = OPS[name]
    noise = partial(torch.randn, device=timer.device, dtype=torch.bfloat16)
    arrays, grad = [noise((rows, WIDTH) if kind == "x" else WIDTH) for kind in kinds.split()], noise(rows, WIDTH)
    expected = _pass(eager, [x.double() for x in arrays], grad.double())()
    calls = {library: _pass(function, arrays, grad) for library, function in _forms(name, peers).items()}
    for call in calls.values():
        for found, wanted in zip(call(), expected, strict=True):
            sample = slice(-_CHECKED_ROWS if found.ndim > 1 else 0, None)
            require_close(timer.fetch(found.detach()[sample]), timer.fetch(wanted[sample]), _TOLERANCE)
    return calls


def _measure_steps(timer: Timer, peers: list[str]) -> dict[str, Any]:
    """Eager runs even if it is not asked for, as the losses before and after a step are checked against its own."""
    every = steps(timer.device, ["nkern", FUSED, "eager", *{"liger"} & {*peers}])
    losses = {name: timer.fetch(torch.stack([step(), step()])) for name, step in every.items()}
    for found in losses.values():
        require_close(found, losses["eager"], _LOSS_TOLERANCE)
    seconds = timer.compare({name: step for name, step in every.items() if name in ("nkern", FUSED, *peers)})
    peaks = {name: every[name].peak_bytes() for name in seconds if timer.device == "cuda"}
    return {"seconds": seconds.pop(FUSED), "logits": seconds.pop("nkern"), "peers": seconds, "peaks": peaks}


def report(results: Results) -> Iterator[Table]:
    passes = {
        (case.work, case.rows): {"nkern, µs": microseconds(figures["seconds"])}
        | {f"speed-up over {peer}": ratio(speed_up(figures, peer)) for peer in figures["peers"]}
        for case, figures in results.items()
        if case.work != "step"
    }
    yield Table(f"Forward plus backward, in bfloat16 at a width of {WIDTH}", ["op", "rows"], passes)
    for case, figures in results.items():
        if case.work == "step":
            yield _step_table(case.device, figures)


def _step_table(device: str, figures: dict[str, Any]) -> Table:
    size, dtype, (sequences, tokens) = MODELS[device]
    cells = {}
    for name, seconds in ({FUSED: figures["seconds"], "nkern": figures["logits"]} | figures["peers"]).items():
        peak = figures["peaks"].get(name)
        cells[name,] = {"ms": f"{seconds * 1e3:.1f}", "time over the first's": ratio(seconds / figures["seconds"])}
        cells[name,]["peak GiB"] = f"{peak / 2**30:.1f}" if peak else ""
    note = (
        f"{size.layers} layers of {size.width}, a vocabulary of {size.vocabulary}, "
        f"{str(dtype).removeprefix('torch.')}, {sequences} x {tokens} tokens and AdamW. Liger has its defaults. "
        "A peak includes the weights and their moments."
    )
    return Table("A Llama's step", ["library"], cells, note)
