"""Attention beside torch's back ends, forward and backward, and decoding from a paged cache beside a copy."""

import argparse
import contextlib
import functools
import itertools
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from benchmarks import compat
from benchmarks.attention import Dense, Paged, Sizes
from benchmarks.peers import libraries
from benchmarks.peers.options import DTYPES, positive
from benchmarks.peers.report import Results, Table, microseconds, ratio, share, speed_up
from benchmarks.peers.timers import fastest_copy, timer_for
from benchmarks.suite.timer import timer_of
from nkern.bench.matmul import Layer, Weights
from nkern.bench.problem import WrongResult
from nkern.bench.timer import Call

PEERS = libraries.Peer("cudnn", "torch", ("cuda",)), libraries.Peer("flash", "torch")

_BACK_ENDS = {"cudnn": "CUDNN_ATTENTION", "flash": "FLASH_ATTENTION"}
_TITLES = {
    "forward": "Forward",
    "training": "Forward and backward",
    "mma": "Forward, by the `mma.sync` kernel",
    "window": "Forward, with a window of an eighth of the tokens",
    "query": "One query",
    "paged": "`paged_attention`, one query for each sequence",
    "memory": "Memory, forward and backward",
}
_GROUP = 4
_GEMM_SIDE = 4096


class _Usual(NamedTuple):
    work: str
    dtype: str
    tokens: tuple[int, ...]
    batch: int
    """Tokens in all."""
    width: int
    """Channels in all."""
    caches: tuple[tuple[int, int], ...]
    """Sequences, and the tokens of each."""


_CACHES = (64, 4096), (1, 32768)
_USUAL = {
    "cuda": _Usual("forward training mma window paged memory", "bfloat16", (1024, 4096, 16384), 16384, 2048, _CACHES),
    "webgpu": _Usual("forward training window paged memory", "bfloat16", (1024, 4096), 8192, 2048, _CACHES),
    "cpu": _Usual("forward training window query paged memory", "float32", (256, 1024), 1024, 1024, ((1, 4096),)),
}


class Case(NamedTuple):
    device: str
    work: str
    dtype: str
    sequences: int
    tokens: int
    heads: int
    kv_heads: int
    size: int
    causal: int


def add_options(add: Callable[..., object]) -> None:
    add("--work", nargs="+", choices=_TITLES, help="mma is the forward pass by the kernel of GPUs before Hopper")
    add("--dtype", choices=DTYPES, help="default: float32 on the CPU, and otherwise bfloat16")
    add("--tokens", nargs="+", type=positive, help="of a sequence")
    add("--sequences", type=positive, help="default: enough to fill the device")
    add("--heads", type=positive, help="default: enough to fill the device")
    add("--sizes", nargs="+", type=positive, default=[64, 128], help="of a head (default: 64 128)")
    groups = "heads to one of k and v (default: 1 4). All but the first take the middle length alone, as does mma"
    add("--groups", nargs="+", type=positive, default=[1, _GROUP], help=groups)
    add("--masks", nargs="+", choices=("full", "causal"), default=["full", "causal"], help="default: both")


def cases(options: argparse.Namespace) -> Iterator[Case]:
    usual = _USUAL[options.device]
    for work in options.work or usual.work.split():
        masks, sizes, groups = ["causal"], options.sizes, options.groups
        batches = [(max(usual.batch // tokens, 1), tokens) for tokens in options.tokens or usual.tokens]
        if work in ("query", "paged"):
            batches = [(1, tokens) for tokens in options.tokens] if options.tokens else list(usual.caches)
        elif work == "memory":
            batches, sizes, groups = [(1, tokens) for tokens in options.tokens or (4096, 40960)], sizes[:1], [1]
        elif work == "window":
            batches, groups = batches[-1:], groups[:1]
        else:
            masks = options.masks
        middle = batches[len(batches) // 2]
        for size, group, mask, (count, tokens) in itertools.product(sizes, groups, masks, batches):
            if (count, tokens) != middle and (work == "mma" or (group != groups[0] and work not in ("query", "paged"))):
                continue
            heads = {"query": 32, "paged": 8 * group, "memory": 1}.get(work, usual.width // size)
            kv_heads = max((options.heads or heads) // group, 1)
            shape = options.sequences or count, tokens, kv_heads * group, kv_heads, size
            yield Case(options.device, work, options.dtype or usual.dtype, *shape, int(mask == "causal"))


def warm_up(case: Case, peers: list[str]) -> None:
    if case.work in ("forward", "training", "mma"):
        with _kernels_for(case):
            _ours(case, _dense(case))


def measure(case: Case, peers: list[str]) -> dict[str, Any]:
    if case.work == "paged":
        return _paged(case)
    if case.work == "memory":
        problem = Dense(timer := timer_of(case.device), _sizes(case), case.dtype, causal=True)
        problem.check_backward(problem.backward)
        return {"peak bytes": timer.peak_bytes(functools.partial(problem.backward, problem.grad))}
    with _kernels_for(case):
        problem = _dense(case)
        calls, flops = {"nkern": _ours(case, problem)}, problem.flops(case.work == "training")
        if case.work == "window":
            calls["no window"] = _ours(case, whole := _dense(case._replace(work="forward")))
        else:
            calls |= _peers(case, problem, peers)
        if case.device == "webgpu":
            calls["gemm"], gemm_flops = _gemm(case.dtype)
        seconds = problem.timer.compare(calls)
    figures = {"seconds": seconds.pop("nkern"), "flops": flops}
    if "gemm" in seconds:
        figures["gemm rate"] = gemm_flops / seconds.pop("gemm")
    if "no window" in seconds:
        figures |= {"time share": figures["seconds"] / seconds.pop("no window"), "key share": flops / whole.flops()}
    return figures | {"peers": seconds}


def _kernels_for(case: Case) -> contextlib.AbstractContextManager[None]:
    return compat.before_hopper(case.device) if case.work == "mma" else contextlib.nullcontext()


def _sizes(case: Case) -> Sizes:
    queries = 1 if case.work in ("query", "paged") else case.tokens
    return Sizes(case.sequences, queries, case.tokens, case.heads, case.kv_heads, case.size)


def _dense(case: Case) -> Dense:
    window = max(case.tokens // 8, 1) if case.work == "window" else None
    return Dense(timer_for(case.device, True), _sizes(case), case.dtype, bool(case.causal), window)


def _ours(case: Case, problem: Dense) -> Call:
    if case.work == "training":
        problem.check_backward(problem.backward)
        return functools.partial(problem.backward, problem.grad)
    problem.check_forward(problem.forward())
    return problem.forward


def _peers(case: Case, problem: Dense, names: list[str]) -> dict[str, Call]:
    calls = {}
    for name in names:
        try:
            calls[name] = _peer(case, problem, name)
        except (RuntimeError, WrongResult) as error:  # Ours is worth timing without it.
            print(f"{name} is left out of {case}: {error!r:.200}", file=sys.stderr)
    return calls


def _peer(case: Case, problem: Dense, name: str) -> Call:
    """On the same memory, as transformers would call it."""
    import torch
    from torch.nn.attention import SDPBackend, sdpa_kernel

    from benchmarks.peers.torch_timers import as_tensor

    trains = case.work == "training"
    arrays = [as_tensor(x).detach().requires_grad_(trains) for x in (problem.q, problem.k, problem.v)]
    by_head = [x.transpose(1, 2) for x in arrays]
    options = {"is_causal": bool(case.causal) and case.work != "query", "enable_gqa": case.heads > case.kv_heads}

    def forward() -> torch.Tensor:
        with sdpa_kernel(getattr(SDPBackend, _BACK_ENDS[name])):
            return torch.nn.functional.scaled_dot_product_attention(*by_head, **options).transpose(1, 2)

    def backward(grad: Any) -> Any:
        return torch.autograd.grad(forward(), arrays, as_tensor(grad))

    if trains:
        problem.check_backward(backward, libraries.SLACK)
        return functools.partial(backward, problem.grad)
    problem.check_forward(forward(), libraries.SLACK)
    return forward


@functools.cache
def _gemm(dtype: str) -> tuple[Call, int]:
    """nkern's own, on WebGPU."""
    timer = timer_for("webgpu", True)
    side = 64 if timer.is_software else _GEMM_SIDE
    layer = Layer(Weights(timer, (side, side), dtype), side, dtype)
    return layer.checked()[0], layer.flops


def _paged(case: Case) -> dict[str, Any]:
    timer = timer_for(case.device, True)
    problem = Paged(timer, _sizes(case), case.dtype, 0 if timer.is_software else timer.uncached_bytes)
    call, (copy, copied) = problem.checked(), fastest_copy(timer)
    lengths = {} if case.device == "cpu" else {"nkern": 8 * problem.copies}
    seconds = timer.compare({"nkern": functools.partial(call, out=call()), "copy": copy}, lengths)
    return {"seconds": seconds["nkern"], "bytes": problem.nbytes, "copy rate": copied / seconds["copy"], "peers": {}}


def _cells(case: Case, figures: dict[str, Any]) -> dict[str, str]:
    if case.work == "memory":
        peak = figures["peak bytes"]
        return {"MiB": f"{peak / 2**20:.1f}", "bytes a token": f"{peak / case.tokens:.0f}"}
    seconds = figures["seconds"]
    cells = {"us": microseconds(seconds)}
    if case.work == "paged":
        return cells | {"GB/s": f"{figures['bytes'] / seconds / 1e9:.0f}", "share of a copy": ratio(share(figures))}
    cells |= {"TFLOP/s": f"{figures['flops'] / seconds / 1e12:.3g}"}
    cells |= {f"over {peer.name}": ratio(speed_up(figures, peer.name)) for peer in PEERS}
    cells |= {"share of the GEMM": ratio(figures["flops"] / seconds / figures.get("gemm rate", float("inf")))}
    return cells | {
        "share of the keys": ratio(figures.get("key share")),
        "of the time": ratio(figures.get("time share")),
    }


def report(results: Results) -> Iterator[Table]:
    note = (
        "Speed-ups are over `scaled_dot_product_attention` with that back end: flash is FlashAttention 2 on CUDA, and "
        "torch's own fused kernel on the CPU. Operations are counted for the keys that are seen."
    )
    for work, title in _TITLES.items():
        cells: dict[tuple[Any, ...], dict[str, str]] = {}
        for case, figures in results.items():
            if case.work == work:
                mask, heads = "causal" if case.causal else "full", f"{case.heads} on {case.kv_heads}"
                cells[case.size, heads, mask, f"{case.sequences} x {case.tokens}"] = _cells(case, figures)
        dtype = next(iter(results)).dtype
        yield Table(f"{title}: {dtype}", ["head", "heads", "mask", "tokens"], cells, note * (work == "forward"))
