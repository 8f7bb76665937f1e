"""`linear` by dense and quantised weights. They rotate through more copies than the caches hold."""

import argparse
import contextlib
import functools
import itertools
import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from benchmarks.peers import libraries
from benchmarks.peers.options import DTYPES, positive, shape
from benchmarks.peers.report import Chart, Results, Table, grid, ratio, share, speed_up
from benchmarks.peers.timers import fastest_copy, timer_for
from nkern.bench.matmul import QUANTISED, Layer, Weights
from nkern.bench.problem import WrongResult
from nkern.bench.timer import Call

PEERS = libraries.EAGER, libraries.Peer("numpy", "numpy", ("cpu",))

_FORMATS = (*DTYPES, "fused", *QUANTISED)
_SHAPES = (2560, 2560), (4096, 4096), (11008, 4096), (4096, 14336), (65536, 4096)
_LAYERS = (4096, 4096), (14336, 4096), (4096, 14336), (8192, 8192), (28672, 8192)  # Of a 7B and a 70B model.
_MIDDLE_ROWS = 128, 200, 256, 512, 700, 1024, 1500, 2048  # Where tiles are few for the multiprocessors.
_COMMON = "int8", "q8_0", "q4_0", "q4_k", "nf4"
_USUAL = {
    "cuda": [
        ("bfloat16", (1, 8, 32, 64, 4096), _LAYERS),
        ("bfloat16", _MIDDLE_ROWS, ((2560, 2560), (6144, 4096), *_LAYERS)),
        *((form, (1, 8, 32, 64, 128, 512, 4096), _LAYERS) for form in _COMMON),
        *((form, (1, 128, 4096), _LAYERS[1:2]) for form in QUANTISED if form not in _COMMON),
        *((form, (1, 32, 4096), _LAYERS[:2]) for form in ("fused", "float16", "float32")),
    ],
    "webgpu": [
        *((form, (1,), _SHAPES) for form in ("float16", "float32", *QUANTISED)),
        *((form, (8, 16, 64, 256, 4096), _SHAPES[1:2]) for form in ("float16", "float32", *QUANTISED)),
    ],
    "cpu": [
        ("float16", (1,), _SHAPES),
        *((form, (1, 8, 64, 256), _SHAPES[:-1]) for form in ("float32", "bfloat16")),
        *((form, (1024,), _SHAPES[:2]) for form in ("float32", "bfloat16")),
    ],
}
"""Formats, with their row counts and shapes."""
_MEMORY_BOUND_ROWS = 64
_GRAPH_FLOPS, _GRAPH_CALLS = 1e11, 64  # A graph with either runs for long enough to hide its own launch.
_PEER = {"cuda": "cuBLAS", "cpu": "the fastest peer", "webgpu": ""}


class Case(NamedTuple):
    device: str
    format: str
    dtype: str
    """That of x, and of the weight that a peer is given."""
    rows: int
    n: int
    k: int


def add_options(add: Callable[..., object]) -> None:
    add("--formats", nargs="+", choices=_FORMATS, help="fused is dense, with a bias, GELU and a residual")
    add("--rows", nargs="+", type=positive, help="of x")
    add("--shapes", nargs="+", type=shape, metavar="NxK", help="of the weight")
    add("--x-dtype", choices=DTYPES, help="for fused and quantised (default: bfloat16 on CUDA, otherwise float16)")


def cases(options: argparse.Namespace) -> list[Case]:
    """The device's usual ones, with whatever is given in place of the usual.

    Those of one weight come together, but many rows come last: they lower a GPU's clock for whatever follows.
    """
    device, found = options.device, []
    x_dtype = options.x_dtype or ("bfloat16" if device == "cuda" else "float16")
    for form in options.formats or dict.fromkeys(line[0] for line in _USUAL[device]):
        for _, rows, shapes in [line for line in _USUAL[device] if line[0] == form] or [(form, (1, 256), _SHAPES[:2])]:
            sizes = itertools.product(options.shapes or shapes, options.rows or rows)
            found += [Case(device, form, form if form in DTYPES else x_dtype, count, *size) for size, count in sizes]
    return sorted(dict.fromkeys(found), key=lambda case: (case.rows > _MEMORY_BOUND_ROWS, case.n * case.k, case.n))


def warm_up(case: Case, peers: list[str]) -> None:
    _layer(case, case.format).checked()


def measure(case: Case, peers: list[str]) -> dict[str, Any]:
    ours = _layer(case, case.format)
    call, y = ours.checked()
    calls, layers = {"nkern": call}, {"nkern": ours}
    if peers:
        dense = _layer(case, case.dtype) if case.format in QUANTISED else ours
        for name, theirs in _peers(dense, peers).items():
            with contextlib.suppress(RuntimeError, WrongResult):  # Ours is worth timing without it.
                dense.check(theirs(), libraries.SLACK)
                calls[name], layers[name] = theirs, dense
    if case.device == "webgpu":
        calls["copy"], copied = fastest_copy(ours.timer)
    lengths = {name: _graph_length(layer) for name, layer in layers.items() if case.device != "cpu"}
    seconds = ours.timer.compare(calls, lengths)
    ours.check(y)
    figures = {"seconds": seconds.pop("nkern"), "bytes": ours.nbytes, "flops": ours.flops}
    if "copy" in seconds:
        figures["copy rate"] = copied / seconds.pop("copy")
    return figures | {"peers": seconds}


def _graph_length(layer: Layer) -> int:
    """It goes round its weights a whole number of times."""
    copies = len(layer.weights.copies)
    return copies * math.ceil(min(_GRAPH_FLOPS / layer.flops, _GRAPH_CALLS) / copies)


def _peers(layer: Layer, names: list[str]) -> dict[str, Call]:
    """The fastest plain ways to get the layer's result. Like ours, they write to memory that is ready for it."""
    import torch

    from benchmarks.peers.torch_timers import as_tensor

    torch.set_float32_matmul_precision("highest")
    x, turns, (bias, activation, residual) = as_tensor(layer.x), layer.weights.turns, layer.epilogue
    y = x.new_empty((len(x), layer.weights.shape[0]))
    tensors = {id(weight): as_tensor(weight) for weight in layer.weights.copies}

    def by_vector(vector: torch.Tensor = x[0], out: torch.Tensor = y[0]) -> torch.Tensor:
        torch.mv(tensors[id(next(turns))], vector, out=out)
        return y

    def by_matrix() -> torch.Tensor:
        return torch.mm(x, tensors[id(next(turns))].T, out=y)

    calls: dict[str, Call] = {"eager": by_vector if len(x) == 1 and not x.is_cuda else by_matrix}
    if activation:
        bias, residual, activate = as_tensor(bias), as_tensor(residual), getattr(torch.nn.functional, activation)
        calls["eager"] = lambda: activate(torch.addmm(bias, x, tensors[id(next(turns))].T, out=y)).add_(residual)
    elif x.dtype == torch.float32 and not x.is_cuda:
        out = np.empty(y.shape, np.float32)
        calls["numpy"] = lambda: np.matmul(layer.x, next(turns).T, out=out)
    return {name: call for name, call in calls.items() if name in names}


def _layer(case: Case, form: str) -> Layer:
    weights = _weights(timer_for(case.device, True), (case.n, case.k), form if form in QUANTISED else case.dtype)
    return Layer(weights, case.rows, case.dtype, fused=form == "fused")


_weights = functools.lru_cache(2)(Weights)


def report(results: Results) -> Iterator[Table | Chart]:
    peer, formats = _PEER[next(iter(results)).device], list(dict.fromkeys(case.format for case in results))
    results = dict(sorted(results.items(), key=lambda pair: (formats.index(pair[0].format), pair[0].rows)))
    few = {case: figures for case, figures in results.items() if case.rows <= _MEMORY_BOUND_ROWS}
    many = {case: figures for case, figures in results.items() if case not in few}

    def table(title: str, some: Results, cell: Callable[[dict[str, Any]], str], note: str = "") -> Table:
        cells = grid(some, lambda case: (case.format, case.rows), lambda case: f"{case.n} x {case.k}", cell)
        return Table(f"{title}, by N x K", ["format", "rows"], cells, note)

    panels: Any = defaultdict(lambda: defaultdict(dict))
    for case, figures in results.items():
        if figures["peers"]:
            panels[case.format][f"{case.n} x {case.k}"][case.rows] = speed_up(figures)
    swept = {form: lines for form, lines in panels.items() if max(map(len, lines.values())) > 3}
    yield Chart(f"Speed-up over {peer}", swept, "rows", (peer, 1))
    note = (
        "Beside a quantised format it has dense weights. Fused has a bias, GELU and a residual: three calls in torch."
    )
    yield _summary(results, peer)
    yield table(f"Speed-up over {peer}", results, lambda figures: ratio(speed_up(figures)), note)
    yield table("Share of a copy's bandwidth", few, lambda f: ratio(share(f)) if "copy rate" in f else "")
    yield table("GB/s", few, lambda figures: f"{figures['bytes'] / figures['seconds'] / 1e9:.0f}")
    yield table("TFLOP/s", many, lambda figures: f"{figures['flops'] / figures['seconds'] / 1e12:.3g}")


def _summary(results: Results, peer: str) -> Table:
    fewest, most, cells = _MIDDLE_ROWS[0], _MIDDLE_ROWS[-1], {}
    ratios = defaultdict[str, dict[str, float]](dict)
    for case, figures in results.items():
        if fewest <= case.rows <= most and (found := speed_up(figures)):
            ratios[case.format][f"{case.rows} x {case.n} x {case.k}"] = found
    for form, own in ratios.items():
        worst, mean = min(own, key=own.__getitem__), statistics.geometric_mean(own.values())
        cells[form,] = {"cases": str(len(own)), "geometric mean": ratio(mean), "lowest": ratio(own[worst]), "at": worst}
    return Table(f"Speed-up over {peer} from {fewest} to {most} rows", ["format"], cells)
