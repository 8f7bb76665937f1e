"""The losses. Each op runs alone beside a copy, and forward plus backward through autograd beside the peers."""

import argparse
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import nkern as nk
from benchmarks.losses import Loss
from benchmarks.peers import libraries
from benchmarks.peers.options import DTYPES, positive
from benchmarks.peers.report import Results, Table, ratio
from benchmarks.peers.timers import timer_for
from nkern.bench.timer import Call

PEERS = libraries.EAGER, libraries.COMPILE, libraries.LIGER

_OPS = "cross_entropy", "linear_cross_entropy"
_USUAL = {
    "cuda": ("bfloat16", 8192, (128256, 50257), 2048),
    "webgpu": ("bfloat16", 2048, (128256, 50257), 2048),
    "cpu": ("float32", 1024, (49152,), 576),
}
"""The dtype, the tokens, the vocabularies and the model's width."""
_LIGER_CHUNKS = 16  # It then holds as many logits at a time as nkern does for a Llama.


class Case(NamedTuple):
    device: str
    op: str
    dtype: str
    rows: int
    classes: int
    depth: int


def add_options(add: Callable[..., object]) -> None:
    add("--ops", nargs="+", choices=_OPS, help="default: both, but the first alone on WebGPU")
    add("--dtype", choices=DTYPES)
    add("--rows", nargs="+", type=positive, help="tokens")
    add("--classes", nargs="+", type=positive)
    add("--depth", type=positive, help="of the linear layer")


def cases(options: argparse.Namespace) -> Iterator[Case]:
    dtype, rows, vocabularies, depth = _USUAL[options.device]
    for op in options.ops or _OPS[: 1 if options.device == "webgpu" else 2]:
        width = (options.depth or depth) * (op != _OPS[0])
        for classes in options.classes or vocabularies[: 1 if width else None]:
            for count in options.rows or [rows]:
                yield Case(options.device, op, options.dtype or dtype, count, classes, width)


def warm_up(case: Case, peers: list[str]) -> None:
    _calls(case, peers)


def measure(case: Case, peers: list[str]) -> dict[str, Any]:
    loss, alone, passes = _calls(case, peers)
    seconds = loss.timer.compare(alone | passes)
    peaks = {name: loss.timer.peak_bytes(call) for name, call in passes.items() if case.device == "cuda"}
    figures = {"alone": {name: seconds.pop(name) for name in alone}, "passes": seconds, "peaks": peaks}
    return figures | {"seconds": seconds.get("nkern") or figures["alone"]["forward"]}


def _calls(case: Case, peers: list[str]) -> tuple[Loss, dict[str, Call], dict[str, Call]]:
    loss, alone = Loss(timer_for(case.device, case.depth > 0), case.rows, case.classes, case.dtype, case.depth), {}
    if not case.depth:
        backward, copy = loss.backward(), loss.timer.fastest_copy(loss.arrays[0])
        alone = {"forward": loss.forward(), "backward": partial(backward, out=backward()), "copy": copy}
    forms = {} if case.device == "webgpu" else _forms(case, peers)
    return loss, alone, {name: _both_passes(loss, form, name != "nkern") for name, form in forms.items()}


def _forms(case: Case, peers: list[str]) -> dict[str, Callable[..., Any]]:
    """Unfused, the logits stay in their own dtype, which is faster than the float32 that transformers casts them to."""
    import torch.nn.functional as F

    eager = (lambda x, weight, target: F.cross_entropy(F.linear(x, weight), target)) if case.depth else F.cross_entropy
    forms = {"nkern": getattr(nk, case.op)} | ({"eager": eager} if "eager" in peers else {})
    if "compile" in peers:
        forms["compile"] = libraries.compiled(lambda *arrays: eager(*arrays))
    if "liger" in peers:
        from liger_kernel.transformers import functional

        if case.depth:
            forms["liger"] = functional.liger_fused_linear_cross_entropy
            forms["liger, large chunks"] = partial(forms["liger"], chunk_mem_const=_LIGER_CHUNKS)
        else:
            forms["liger"] = partial(functional.liger_cross_entropy, in_place=True)
    return forms


def _both_passes(loss: Loss, function: Callable[..., Any], is_peer: bool) -> Call:
    """Each library has tensors of its own, as Liger overwrites the logits."""
    import torch

    from benchmarks.peers.torch_timers import as_tensor

    leaves, target = [as_tensor(x).clone().requires_grad_() for x in loss.arrays], as_tensor(loss.target)

    def both() -> tuple[Any, Any]:
        found = function(*leaves, target)
        return found.detach(), torch.autograd.grad(found, leaves)

    found, gradients = both()
    loss.check_loss(found, libraries.SLACK if is_peer else 1)
    loss.check_gradients(gradients, libraries.SLACK if is_peer else 1)
    return both


def report(results: Results) -> Iterator[Table]:
    shares, passes = {}, {}
    for case, figures in results.items():
        size = " x ".join(str(each) for each in (case.rows, case.classes, case.depth) if each)
        if alone := figures["alone"]:
            forward, backward, copy = alone["forward"], alone["backward"], alone["copy"]
            shares[case.dtype, size] = {
                "loss": ratio(copy / 2 / forward),
                "gradient": ratio(copy / backward),
                "both": ratio(1.5 * copy / (forward + backward)),
            }
        for name, seconds in figures["passes"].items():
            peak = figures["peaks"].get(name)
            passes[case.op, size, name] = {
                "ms": f"{float(f'{seconds * 1e3:.3g}'):g}",
                "time over nkern's": ratio(seconds / figures["passes"]["nkern"]),
                "peak MiB": f"{peak / 2**20:,.0f}" if peak else "",
            }
    note = "The loss reads the logits once. The gradient reads them once and writes as much."
    yield Table("`cross_entropy`: share of a copy's bandwidth", ["dtype", "tokens x classes"], shares, note)
    note = "A peak counts the gradients, and not the inputs."
    yield Table("Forward plus backward", ["op", "tokens x classes x width", "library"], passes, note)
