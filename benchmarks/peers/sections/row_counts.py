"""Row ops from one row to a million. Small inputs stay in the cache, and a GPU's calls are recorded beforehand."""

import argparse
import functools
import itertools
from collections.abc import Callable, Iterator

from benchmarks.peers import libraries
from benchmarks.peers.options import DTYPES, positive, workloads
from benchmarks.peers.report import (
    Results,
    Table,
    fastest_peer,
    grid,
    lowest_speed_up,
    microseconds,
    ratio,
    share,
    speed_up,
)
from benchmarks.peers.sections import bandwidth

PEERS = libraries.EAGER, libraries.COMPILE, libraries.LIGER
Case, warm_up, measure = bandwidth.Case, bandwidth.warm_up, bandwidth.measure

_ROWS = 1, 16, 256, 4096, 65536, 2**20
_OPS = ["rms_norm", "layer_norm", "softmax", "rms_norm_bwd", "layer_norm_bwd", "softmax_bwd"]


def add_options(add: Callable[..., object]) -> None:
    add("--ops", nargs="+", type=workloads, default=[_OPS], help="as for bandwidth (default: six row ops)")
    add("--dtype", choices=DTYPES, default="bfloat16", help="default: %(default)s")
    add("--widths", nargs="+", type=positive, default=(128, 4096), help="default: 128 4096")
    add("--rows", nargs="+", type=positive, default=_ROWS, help="default: six counts")
    add("--elements", type=positive, help="the most in an input (default: 2**28 on a GPU, 2**26 on the CPU)")


def cases(options: argparse.Namespace) -> Iterator[Case]:
    most = options.elements or 4 * (bandwidth.CPU_ELEMENTS if options.device == "cpu" else bandwidth.GPU_ELEMENTS)
    for width, rows, op in itertools.product(options.widths, options.rows, itertools.chain(*options.ops)):
        if rows * width <= most:
            yield Case(options.device, op, options.dtype, rows, width)


def report(results: Results) -> Iterator[Table]:
    first, keys = next(iter(results)), ["op", "width"]
    cells = functools.partial(grid, results, lambda case: (case.op, case.width), lambda case: case.rows)
    yield Table(f"{first.dtype}: nkern's time in µs, by rows", keys, cells(lambda f: microseconds(f["seconds"])))
    yield Table("Speed-up over the fastest peer", keys, cells(lambda f: ratio(speed_up(f))), lowest_speed_up(results))
    if len({name for figures in results.values() for name in figures["peers"]}) > 1:
        yield Table("The fastest peer", keys, cells(fastest_peer))
    if first.device == "webgpu":
        yield Table("Share of the bandwidth of a copy of that size", keys, cells(lambda f: ratio(share(f))))
