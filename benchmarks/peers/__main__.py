"""Time nkern beside a plain copy and the peers that are installed.

Every result is checked; a * marks a figure that misses its goal.
"""

import argparse
import fnmatch
import functools
import itertools
import os
import re
import shlex
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

from tqdm import tqdm

import nkern as nk
from benchmarks.peers import measure, product_races, products, publish, rivals
from benchmarks.peers.measure import Case
from benchmarks.peers.record import Record
from benchmarks.peers.workers import Failure, Job, Worker, fill_cache
from nkern.bench.workloads import WORKLOADS
from nkern.cli import DTYPES

SECTIONS = ("bandwidth", "rows", "calls", "products", "import")
WIDTHS = (64, 256, 1001, 1024, 4096, 5120, 14336, 32768, 50257, 131072, 262144)
MAP_WIDTHS = (4096,)
GPU_ELEMENTS = 2**26
CPU_ELEMENTS = 2**24
CPU_SHAPES = ((256, 1024), (4096, 4096))
ROW_COUNTS = (1, 16, 256, 4096, 65536, 2**20)
ROW_WIDTHS = (128, 4096)
ROW_OPS = ("rms_norm", "layer_norm", "softmax", "rms_norm_bwd", "layer_norm_bwd", "softmax_bwd")
CALL_OPS = ("rms_norm", "layer_norm", "softmax", "gelu", "silu_mul")
CALL_WIDTH = 4096
_OWN_BUSINESS = r"\s?--(json|publish|jobs|patience)[ =]('[^']*'|\S+)"  # Flags that change no figure.

# Otherwise glibc maps each large result afresh, and torch, which asks for no huge pages, times page faults.
NO_PAGE_FAULTS = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "4000000000"}


def main() -> int:
    options = _parser().parse_args()
    if options.device == "cpu":
        os.environ.update(NO_PAGE_FAULTS)
    sweep = list(_bandwidth_cases(options)) if "bandwidth" in options.only else []
    by_rows = list(_row_cases(options)) if "rows" in options.only else []
    calls = list(_call_cases(options)) if "calls" in options.only else []
    chosen = options.device, options.formats, options.rows, options.shapes, options.x_dtype
    linears = products.chosen(*chosen) if "products" in options.only else []
    peers = rivals.installed(options.device, options.peers)
    fatal: dict[str, Failure] = {}
    started = time.perf_counter()
    with closing(Worker(fatal, options.patience)) as worker:
        description = worker.pool.submit(measure.describe, options.device, peers)
        # A WebGPU driver compiles quickly, and keeps nothing in nkern's cache.
        if options.jobs > 1 and options.device != "webgpu":
            jobs: list[Job] = [(measure.compile_kernels, case) for case in sweep + by_rows + calls]
            if options.device == "cuda":  # Compiling a product runs it at full size, which takes a CPU too long.
                jobs += [(product_races.compile_kernels, product) for product in linears]
                if {"compile", "liger"} & set(peers):
                    jobs += [(functools.partial(measure.compile_rivals, peers), case) for case in sweep + by_rows]
            fill_cache(jobs, options.jobs, fatal, options.patience)
        try:
            record = Record(description.result(), re.sub(_OWN_BUSINESS, "", shlex.join(sys.argv[1:])).strip())
        except (nk.DeviceError, ImportError) as error:
            sys.exit(f"peers: {error}")
        print(f"{record.machine}; ready in {time.perf_counter() - started:.0f} s; * misses its goal", flush=True)
        sections = [
            (record.bandwidth, functools.partial(measure.bandwidth, peers), sweep),
            (record.rows, functools.partial(measure.bandwidth, peers, recorded=True), by_rows),
            (record.calls, measure.call_cost, calls),
            (record.products, product_races.race, linears),
        ]
        for outcomes, function, cases in sections:
            for case in tqdm(cases, leave=False, disable=None):
                outcomes[case] = worker.run(function, case)
                if options.json:  # A run that is cut short keeps what it has.
                    record.save(options.json)
    record.imports = _import_times() if "import" in options.only else {}
    if options.json:
        record.save(options.json)
    print(*record.tables(), f"Done in {time.perf_counter() - started:.0f} s", sep="\n\n")
    if options.publish and not record.failures:
        publish.publish(record, options.publish)
    return 1 if record.failures else 0


def _bandwidth_cases(options: argparse.Namespace) -> Iterator[Case]:
    """With the ops innermost, so that inputs are made once for each shape."""
    on_cpu = options.device == "cpu"
    if on_cpu and not (options.widths or options.elements):
        shapes = list(CPU_SHAPES)
    else:
        elements = options.elements or (CPU_ELEMENTS if on_cpu else GPU_ELEMENTS)
        shapes = [(max(elements // width, 1), width) for width in options.widths or WIDTHS]
    for dtype in options.dtypes:
        for rows, width in shapes:
            for op in _chosen(options) or WORKLOADS:
                if on_cpu or options.widths or WORKLOADS[op].sees_rows or width in MAP_WIDTHS:
                    yield Case(options.device, op, dtype, rows, width)


def _row_cases(options: argparse.Namespace) -> Iterator[Case]:
    most = options.elements or 4 * (CPU_ELEMENTS if options.device == "cpu" else GPU_ELEMENTS)
    for dtype, width in itertools.product(options.dtypes, options.widths or ROW_WIDTHS):
        for rows in options.rows or [count for count in ROW_COUNTS if count * width <= most]:
            yield from (Case(options.device, op, dtype, rows, width) for op in _chosen(options) or ROW_OPS)


def _call_cases(options: argparse.Namespace) -> Iterator[Case]:
    for dtype in options.dtypes:
        for op in _chosen(options) or CALL_OPS:
            yield Case(options.device, op, dtype, 1 if options.device == "cpu" else 8, CALL_WIDTH)


def _chosen(options: argparse.Namespace) -> list[str]:
    return [op for op in WORKLOADS if any(op in matches for matches in options.ops)]


def _import_times(rounds: int = 7) -> dict[str, float]:
    """From bytecode, as an installed package has it. The first round writes that, and the median passes over it."""
    writing = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}

    def once(module: str) -> float:
        code = f"from time import perf_counter as now; start = now(); import {module}; print(now() - start)"
        return float(subprocess.run([sys.executable, "-c", code], check=True, capture_output=True, env=writing).stdout)

    laps = [{module: once(module) for module in ("nkern", "numpy")} for _ in range(rounds)]
    return {module: statistics.median(lap[module] for lap in laps) for module in laps[0]}


def _section(name: str) -> str:
    try:
        publish.section(name)
    except ValueError as error:
        raise argparse.ArgumentTypeError(error) from None
    return name


def _matching(pattern: str) -> list[str]:
    if pattern in WORKLOADS:
        return [pattern]
    ops = [op for op, workload in WORKLOADS.items() if workload.family == pattern or fnmatch.fnmatch(op, pattern)]
    if not ops:
        raise argparse.ArgumentTypeError(f"{pattern!r} matches no family and none of {', '.join(WORKLOADS)}")
    return ops


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def _shape(text: str) -> products.Shape:
    if text.count("x") != 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a shape like 11008x4096")
    columns, depth = map(_positive, text.split("x"))
    return columns, depth


def _parser() -> argparse.ArgumentParser:
    families = ", ".join(dict.fromkeys(workload.family for workload in WORKLOADS.values()))
    parser = argparse.ArgumentParser(prog="python -m benchmarks.peers", description=__doc__)
    add = parser.add_argument
    add("--device", required=True, choices=("cpu", "cuda", "webgpu"))
    add("--only", nargs="+", choices=SECTIONS, default=SECTIONS, help="the sections to run (default: all)")
    add("--ops", nargs="+", type=_matching, default=[], help=f"names, patterns like '*_bwd', or families: {families}")
    add("--peers", nargs="+", choices=rivals.RIVALS, default=rivals.RIVALS, help="default: all that are installed")
    add("--dtypes", nargs="+", choices=DTYPES, default=("bfloat16", "float32"), help="default: bfloat16 float32")
    add(
        "--widths",
        nargs="+",
        type=_positive,
        help="default: 11 for the ops that see rows, 4096 for the rest, and 2 in the section rows",
    )
    add("--rows", nargs="+", type=_positive, default=(), help="of x, for the sections rows and products")
    add(
        "--elements",
        type=_positive,
        help="in each input (default: 2**26 on a GPU; two shapes on the CPU); for rows, the most",
    )
    add(
        "--jobs",
        type=_positive,
        default=os.cpu_count() or 1,
        help="processes that compile (default: one for each core)",
    )
    add("--patience", type=_positive, default=90, metavar="SECONDS", help="for one case (default: %(default)s)")
    add("--json", type=Path, metavar="PATH", help="also write every figure and failure here")
    add("--publish", type=_section, metavar="SECTION", help="replace its tables and charts in docs/performance.md")
    add = parser.add_argument_group("products", "By default, those that have goals and a few more.").add_argument
    add("--formats", nargs="+", choices=products.FORMATS, default=(), help="fused has a bias, GELU and a residual")
    add("--shapes", nargs="+", type=_shape, default=(), metavar="NxK", help="of the weight")
    add("--x-dtype", choices=DTYPES, help="for fused, int8 and nf4 (default: bfloat16 on CUDA, otherwise float16)")
    return parser


if __name__ == "__main__":
    sys.exit(main())
