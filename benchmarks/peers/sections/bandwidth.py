"""Bandwidth of the ops on rows and elements. Inputs overflow the caches, and a plain copy is timed beside them."""

import argparse
import functools
import itertools
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import nkern as nk
from benchmarks.peers import libraries
from benchmarks.peers.options import DTYPES, FAMILIES, positive, workloads
from benchmarks.peers.report import Chart, Results, Table, fastest_peer, grid, lowest_speed_up, ratio, share, speed_up
from benchmarks.peers.timers import timer_for
from nkern.bench.problem import Problem
from nkern.bench.timer import Call, bytes_moved
from nkern.bench.workloads import WORKLOADS

PEERS = libraries.EAGER, libraries.COMPILE, libraries.LIGER, libraries.CUPY, libraries.JAX, libraries.CUDA
GPU_ELEMENTS, CPU_ELEMENTS = 2**26, 2**24

_WIDTHS = 64, 256, 1001, 1024, 4096, 5120, 14336, 32768, 50257, 131072, 262144
_MAP_WIDTH = 4096
_CPU_SHAPES = (256, 1024), (4096, 4096)
_ON_OTHER_STREAMS = "cupy", "jax"
_FUSED_FAMILIES = "norm", "softmax", "gate"


class Case(NamedTuple):
    device: str
    op: str
    dtype: str
    rows: int
    width: int


def add_options(add: Callable[..., object]) -> None:
    add("--ops", nargs="+", type=workloads, help=f"names, patterns like '*_bwd', or families: {', '.join(FAMILIES)}")
    add("--dtypes", nargs="+", choices=DTYPES, default=("bfloat16", "float32"), help="default: bfloat16 float32")
    add("--widths", nargs="+", type=positive, help="default: 11 for the ops that see rows, and 4096 for the rest")
    add("--elements", type=positive, help="in each input (default: 2**26 on a GPU; two shapes on the CPU)")


def cases(options: argparse.Namespace) -> Iterator[Case]:
    """With the ops innermost, so that inputs are made once for each shape."""
    on_cpu, ops = options.device == "cpu", dict.fromkeys(itertools.chain(*options.ops or [WORKLOADS]))
    elements = options.elements or (CPU_ELEMENTS if on_cpu else GPU_ELEMENTS)
    shapes = [(max(elements // width, 1), width) for width in options.widths or _WIDTHS]
    if on_cpu and not (options.widths or options.elements):
        shapes = list(_CPU_SHAPES)
    map_width = _MAP_WIDTH if _MAP_WIDTH in (width for _, width in shapes) else shapes[0][1]
    for dtype, (rows, width), op in itertools.product(options.dtypes, shapes, ops):
        if on_cpu or WORKLOADS[op].sees_rows or width == map_width:
            yield Case(options.device, op, dtype, rows, width)


def warm_up(case: Case, peers: list[str]) -> None:
    for each in _beside(case, peers):
        _calls(each, [])
    _calls(case, peers)


def measure(case: Case, peers: list[str]) -> dict[str, Any]:
    """On a GPU the calls are replayed from graphs, so that a slow host limits no one."""
    problem, calls = _calls(case, peers)
    length = 64 if problem.copied_bytes < 16 << 20 else 8
    lengths = {name: length for name in calls if case.device != "cpu" and name not in _ON_OTHER_STREAMS}
    seconds = problem.timer.compare(calls | {"copy": problem.copy}, lengths)
    for each in _beside(case, peers):
        theirs, alone = _calls(each, [])
        seconds[each.device] = theirs.timer.compare(alone, {"nkern": length})["nkern"]
    figures = {"seconds": seconds.pop("nkern"), "copy rate": problem.copied_bytes / seconds.pop("copy")}
    return figures | {"bytes": bytes_moved(calls["nkern"]), "peers": seconds}


def _beside(case: Case, peers: list[str]) -> list[Case]:
    """The same case on CUDA, if that is a peer and works here. It has arrays and a clock of its own."""
    return [case._replace(device="cuda")] if libraries.CUDA.name in peers and "cuda:0" in nk.devices() else []


def _calls(case: Case, peers: list[str]) -> tuple[Problem, dict[str, Call]]:
    """Beside peers, which allocate their results, nkern allocates too."""
    problem, workload = _problem(case._replace(op="")), WORKLOADS[case.op]
    peers = [name for name in peers if name != libraries.CUDA.name]
    ours = problem.checked(workload, allocating=bool(peers))
    return problem, {"nkern": ours} | libraries.checked(problem, workload, peers)


@functools.lru_cache(2)
def _problem(case: Case) -> Problem:
    return Problem(timer_for(case.device), case.rows, case.width, case.dtype)


def report(results: Results) -> Iterator[Table | Chart]:
    for number, dtype in enumerate(dict.fromkeys(case.dtype for case in results)):
        some = {case: figures for case, figures in results.items() if case.dtype == dtype}
        on_cpu, copy = next(iter(some)).device == "cpu", statistics.median(f["copy rate"] for f in some.values()) / 1e9
        column = (lambda case: f"{case.rows} x {case.width}") if on_cpu else (lambda case: case.width)
        by_op = functools.partial(grid, some, lambda case: (case.op,), column)
        by = "shape" if on_cpu else "width"
        if not number:
            yield _chart(some, dtype, copy)
        if not on_cpu:
            cells, note = by_op(lambda figures: ratio(share(figures))), f"The median copy moves {copy:.0f} GB/s."
            yield Table(f"{dtype}: share of a copy's bandwidth, by width", ["op"], cells, note)
        cells = by_op(lambda figures: ratio(speed_up(figures)))
        yield Table(f"{dtype}: speed-up over the fastest peer, by {by}", ["op"], cells, lowest_speed_up(some))
        if len(peers := dict.fromkeys(name for figures in some.values() for name in figures["peers"])) > 1:
            yield Table(f"{dtype}: the fastest peer", ["op"], by_op(fastest_peer))
        note = "Of the norms, softmax and gates that the peer has, gradients included."
        yield Table(f"{dtype}: geometric mean of the speed-ups", ["over"], _means(some, list(peers), column), note)


def _means(results: Results, peers: list[str], column: Callable[[Case], object]) -> dict[tuple[str], dict[str, str]]:
    found: defaultdict[str, defaultdict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for peer, (case, figures) in itertools.product([*peers, None] if peers[1:] else peers, results.items()):
        if WORKLOADS[case.op].family in _FUSED_FAMILIES and (each := speed_up(figures, peer)):
            for name in (str(column(case)), "backward" if case.op.endswith("_bwd") else "forward", "all"):
                found[peer or "the fastest"][name].append(each)
    last = {"forward": 1, "backward": 2, "all": 3}
    return {
        (peer,): {
            name: ratio(statistics.geometric_mean(row[name])) for name in sorted(row, key=lambda n: last.get(n, 0))
        }
        for peer, row in found.items()
    }


def _chart(results: Results, dtype: str, copy: float) -> Chart:
    rates: Any = defaultdict(lambda: defaultdict(dict))
    for case, figures in results.items():
        for name, seconds in ({"nkern": figures["seconds"]} | figures["peers"]).items():
            rates[case.op][name][case.width] = figures["bytes"] / seconds / 1e9
    swept = {op: lines for op, lines in rates.items() if len(lines["nkern"]) > 2}
    return Chart(f"GB/s in {dtype}", swept, "width", ("a copy", copy))
