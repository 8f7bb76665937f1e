"""RWKV-7's time mix and its gradients. The peer on CUDA is flash-linear-attention."""

import argparse
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import nkern as nk
from benchmarks.peers.libraries import SLACK, Peer
from benchmarks.peers.options import DTYPES, positive
from benchmarks.peers.report import Results, Table, ratio
from benchmarks.peers.timers import timer_for
from benchmarks.recurrences import TimeMix
from benchmarks.suite.timer import timer_of
from nkern.bench.timer import Call

PEERS = (Peer("fla", "fla", ("cuda",)),)

_TIMED = {"cpu": ["4x1024", "1x4096"], "cuda": ["8x4096", "1x16384", "1x16384x12"], "webgpu": ["8x1024", "1x8192"]}
_WEIGHED = {"cpu": ["1x512", "1x5120"], "cuda": ["1x2048", "1x20480"], "webgpu": ["1x512", "1x5120"]}


class Case(NamedTuple):
    device: str
    work: str
    dtype: str
    sequences: int
    tokens: int
    heads: int


def add_options(add: Callable[..., object]) -> None:
    add("--time", nargs="*", type=_batch, metavar="BxT[xH]", help="the batches to time: sequences, tokens and heads")
    add("--memory", nargs="*", type=_batch, metavar="BxT[xH]", help="those whose memory to measure")
    add("--heads", type=positive, default=64, help="of 64 channels, where a batch has no H (default: %(default)s)")
    add("--dtype", choices=DTYPES, default="bfloat16", help="default: %(default)s")


def _batch(text: str) -> tuple[int, ...]:
    sequences, tokens, *heads = map(positive, text.split("x", 2))
    return sequences, tokens, *heads


def cases(options: argparse.Namespace) -> Iterator[Case]:
    for work, given, usual in [("time", options.time, _TIMED), ("memory", options.memory, _WEIGHED)]:
        for batch in map(_batch, usual[options.device]) if given is None else given:
            yield Case(options.device, work, options.dtype, *(*batch, options.heads)[:3])


def warm_up(case: Case, peers: list[str]) -> None:
    _calls(case, peers)


def measure(case: Case, peers: list[str]) -> dict[str, Any]:
    mix, calls = _calls(case, peers)
    if case.work == "time":
        seconds = mix.timer.compare({(name, i): call for name, pair in calls.items() for i, call in enumerate(pair)})
        return {
            "seconds": seconds["nkern", 1],
            "passes": {name: [seconds[name, 0], seconds[name, 1]] for name in calls},
        }
    peak_bytes = mix.timer.peak_bytes if case.device == "cuda" else timer_of(case.device).peak_bytes
    results = mix.input_bytes + mix.input_bytes // len(mix.inputs)
    peaks = {name: peak_bytes(both) - results for name, (_, both) in calls.items()}
    kept = {} if case.device == "webgpu" else {name: _kept(mix, form) for name, form in _forms(peers).items()}
    seconds = mix.timer.seconds(calls["nkern"][1], 1)
    return {"seconds": seconds, "inputs": mix.input_bytes, "kept": kept, "temporaries": peaks}


def _forms(peers: list[str]) -> dict[str, Callable[..., Any]]:
    forms = {"nkern": partial(nk.time_mix_v7, return_state=True)}
    if peers:
        from benchmarks.peers.libraries import fla

        forms |= fla.FORMS
    return forms


def _calls(case: Case, peers: list[str]) -> tuple[TimeMix, dict[str, tuple[Call, Call]]]:
    """For each library, the forward pass and both passes. On CUDA they go through autograd."""
    mix, calls = TimeMix(timer_for(case.device), case.sequences, case.tokens, case.heads, case.dtype), {}
    for name, form in _forms(peers).items():
        forward = partial(form, *mix.inputs, mix.state)
        both = partial(_through_autograd, mix, form) if case.device == "cuda" else partial(_by_hand, mix, forward)
        mix.check(both(), 1 if name == "nkern" else SLACK)
        mix.check(forward()[:1], 1 if name == "nkern" else SLACK)
        calls[name] = forward, both
    return mix, calls


def _by_hand(mix: TimeMix, forward: Call) -> tuple[Any, ...]:
    return forward()[0], *nk.time_mix_v7_bwd(mix.grad, *mix.inputs, mix.state)


def _leaves(mix: TimeMix) -> list[Any]:
    from benchmarks.peers.torch_timers import as_tensor

    return [as_tensor(x).detach().requires_grad_() for x in (*mix.inputs, mix.state)]


def _through_autograd(mix: TimeMix, form: Callable[..., Any]) -> tuple[Any, ...]:
    import torch

    y, _ = form(*(leaves := _leaves(mix)))
    return y.detach(), *torch.autograd.grad(y, leaves, mix.grad)


def _kept(mix: TimeMix, form: Callable[..., Any]) -> int:
    """The bytes that autograd holds from one pass to the other."""
    import torch

    saved = {}
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.setdefault(x.data_ptr(), x), lambda x: x):
        form(*_leaves(mix))
    return sum(x.nbytes for x in saved.values())


def report(results: Results) -> Iterator[Table]:
    times, memory, first = {}, {}, next(iter(results))
    for case, figures in results.items():
        batch = f"{case.sequences} x {case.tokens} x {case.heads}"
        for name, (forward, both) in figures.get("passes", {}).items():
            ours = figures["passes"]["nkern"]
            times[batch, name] = {
                "forward ms": f"{forward * 1e3:.2f}",
                "both ms": f"{both * 1e3:.2f}",
                "both over forward": ratio(both / forward),
                "forward over nkern's": "" if name == "nkern" else ratio(forward / ours[0]),
                "both over nkern's": "" if name == "nkern" else ratio(both / ours[1]),
            }
        for name, nbytes in figures.get("temporaries", {}).items():
            memory[batch, name] = {
                "inputs MiB": f"{figures['inputs'] / 2**20:,.0f}",
                "kept": ratio(figures["kept"].get(name, 0) / figures["inputs"]),
                "temporaries": ratio(nbytes / figures["inputs"]),
            }
    keys, note = ["sequences x tokens x heads", "library"], f"In {first.dtype}, with heads of 64."
    if any(name != "nkern" for _, name in times):
        note += (
            " fla's tuners are pinned to one configuration. It rounds its products' operands to 16 bits, and with a "
            "bounded decay it divides by decays."
        )
    yield Table("Forward, and forward plus backward", keys, times, note)
    note = (
        "Autograd keeps the first from one pass to the other, the inputs included. The second is the most that the "
        "passes allocate beside their results."
    )
    yield Table("Memory, over that of the inputs", keys, memory, note)
