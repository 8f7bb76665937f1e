"""`linear` beside ggml's product in the same format. The weights rotate through more copies than the caches hold."""

import argparse
import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numba
import numpy as np

import nkern as nk
from benchmarks.peers import libraries
from benchmarks.peers.options import positive, shape
from benchmarks.peers.report import Results, Table, grid, ratio, speed_up
from nkern.bench.matmul import QUANTISED, Layer, Weights
from nkern.bench.timer import Call, Timer

PEERS = (libraries.Peer("ggml", "gguf", ("cpu", "webgpu")),)

_FORMATS = ("float16", *QUANTISED)
_NEAREST = {"int8": "q8_0", "nf4": "iq4_nl"}
_SHAPES = (3072, 576), (4096, 4096)  # SmolLM2-135M's gate and up projections, and a 7B model's query.
_FOR_FEW_ROWS, _FOR_MANY_ROWS = (8192, 28672), (8192, 8192)  # A 70B model's down projection, and its query.
_MEMORY_BOUND_ROWS = 8
_ROWS = {"cpu": (1, 8, 512), "webgpu": (1, 8, 64)}
_GRAPH_FLOPS = {"cpu": 1e10, "webgpu": 2e11}
_GPU_GRAPH = 384  # Products enough to hide the wait at their end.
_THEIR_ARITHMETIC = {
    "cpu": "With a quantised weight, ggml rounds x to 8 bits and multiplies integers",
    "webgpu": "ggml may round a few rows of x to 8 bits, and gives many to the tensor cores in 16",
}
_SLACK = 1000  # ggml rounds x to 8 bits.


class Case(NamedTuple):
    device: str
    format: str
    rows: int
    n: int
    k: int
    library: str


class _Timer(Timer):
    uncached_bytes = 128 << 20

    def __init__(self, device: str, rounds: int = 1) -> None:
        super().__init__(device)
        self.rounds = rounds

    def batch_size(self, call: Call) -> int:
        """A graph is long enough as it is."""
        return 1

    def gather(self, host: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """It starts on a cache line, as a loaded weight does."""
        if self.device != "cpu":
            return super().gather(host, rows)
        aligned = nk.to_numpy(nk.empty((len(rows), host.shape[1]), dtype=host.dtype))
        return np.take(host, rows, 0, aligned, "clip")


def add_options(add: Callable[..., object]) -> None:
    add("--library", type=Path, metavar="FILE", help="libggml-cpu or libggml-vulkan (default: no peer)")
    add("--formats", nargs="+", choices=_FORMATS, default=_FORMATS)
    add("--rows", nargs="+", type=positive, help="of x, which is float32")
    add("--shapes", nargs="+", type=shape, metavar="NxK", help="of the weight")


def cases(options: argparse.Namespace) -> list[Case]:
    """Those of one weight come together."""
    library = str(options.library.absolute()) if options.library else ""
    found = [
        Case(options.device, form, rows, n, k, library)
        for form, rows in itertools.product(options.formats, options.rows or _ROWS.get(options.device, ()))
        for n, k in options.shapes or (*_SHAPES, _FOR_FEW_ROWS if rows <= _MEMORY_BOUND_ROWS else _FOR_MANY_ROWS)
        if options.device in _ROWS and k % (256 if form.endswith("_k") else 32) == 0
    ]
    return sorted(found, key=lambda case: (case.n * case.k, case.n))


def measure(case: Case, peers: list[str]) -> dict[str, Any]:
    """Each side runs a graph of products, as it would in a model."""
    ours = _layer(case, case.format)
    call, y = ours.checked()
    on_cpu = case.device == "cpu"
    length = min(len(ours.weights.copies) if on_cpu else _GPU_GRAPH, int(_GRAPH_FLOPS[case.device] / ours.flops) + 1)
    timer = _Timer(case.device, 15 if on_cpu and case.rows <= _MEMORY_BOUND_ROWS else 3)
    with contextlib.ExitStack() as stack:
        calls = dict(_ggmls(case, length, stack)) if peers and case.library else {}
        seconds = timer.compare({"nkern": timer.recorded(call, length), **calls})
    ours.check(y)
    seconds = {name: each / length for name, each in seconds.items()}
    return {"seconds": seconds.pop("nkern"), "bytes": ours.nbytes, "flops": ours.flops, "peers": seconds}


def _ggmls(case: Case, length: int, stack: contextlib.ExitStack) -> Iterator[tuple[str, Call]]:
    from benchmarks.peers.libraries import ggml

    form = _NEAREST.get(case.format, case.format)
    layer = _layer(case, form)
    stored = (layer.weights.few if form == "float16" else layer.weights.blocks)[layer.weights.picks]
    given, threads = (case.library, layer.x, stored, form), numba.config.NUMBA_NUM_THREADS
    makers = {"ggml": lambda: ggml.OnCpu(*given, length, threads, repacked=False)}
    if case.device == "webgpu":
        x, copies = nk.to_numpy(layer.x), len(layer.weights.copies)
        makers = {"ggml": lambda: ggml.OnVulkan(case.library, x, stored, form, copies, length)}
    elif case.format in ggml.REPACKED:
        makers["repacked"] = lambda: ggml.OnCpu(*given, length, threads, repacked=True)
    for name, make in makers.items():
        with contextlib.suppress(ggml.Unsupported):
            stack.enter_context(products := make())()
            layer.check(products.last_result(), _SLACK)
            yield name, products


def _layer(case: Case, form: str) -> Layer:
    return Layer(_weights(case.device, (case.n, case.k), form), case.rows, "float32")


@functools.lru_cache(2)
def _weights(device: str, sizes: tuple[int, int], form: str) -> Weights:
    return Weights(_Timer(device), sizes, form)


def report(results: Results) -> Iterator[Table]:
    results = dict(sorted(results.items(), key=lambda pair: (pair[0].rows, _FORMATS.index(pair[0].format))))

    def table(title: str, rows: Callable[[int], bool], cell: Callable[[dict[str, Any]], str], note: str = "") -> Table:
        some = {case: figures for case, figures in results.items() if rows(case.rows)}
        cells = grid(some, lambda case: (case.rows, case.format), lambda case: f"{case.n} x {case.k}", cell)
        return Table(f"{title}, by N x K", ["rows", "format"], cells, note)

    note = f"{_THEIR_ARITHMETIC[next(iter(results)).device]}; nkern's arithmetic is float32. "
    note += "Beside int8 ggml has q8_0, and beside NF4 iq4_nl."
    yield table("Speed-up over ggml", bool, lambda f: ratio(speed_up(f, "ggml")), note)
    note = "llama.cpp interleaves the rows of these formats as it loads them, unless it is told not to."
    yield table("Speed-up over ggml's repacked weights", bool, lambda f: ratio(speed_up(f, "repacked")), note)
    yield table("GB/s", lambda rows: rows == 1, lambda f: f"{f['bytes'] / f['seconds'] / 1e9:.0f}")
    yield table("GFLOP/s", lambda rows: rows > 1, lambda f: f"{f['flops'] / f['seconds'] / 1e9:.0f}")
