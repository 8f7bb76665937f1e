"""Compact tables of the measurements, with a mark on each figure that misses its goal."""

import statistics
import textwrap
from collections import defaultdict
from collections.abc import Callable
from operator import attrgetter
from typing import Any

from benchmarks.peers import products
from benchmarks.peers.measure import Case
from benchmarks.peers.products import Product, Race
from benchmarks.peers.workers import Failure
from nkern.bench.problem import Timing
from nkern.bench.workloads import WORKLOADS
from nkern.core.display import table

Outcomes = dict[Any, Any]
"""A measurement or a Failure for each case."""

_SHARE_GOALS = {"cuda": (0.95, 0.80), "webgpu": (0.85, 0.70)}  # Forward and backward.
_USUAL_WIDTHS = range(1024, 32768 + 1)
_UNUSUAL_SHARE_GOAL, _WIDE_CUDA_FORWARD_GOAL = 0.60, 0.80
_SPEED_UP_GOAL, _LEAST_SPEED_UP = 1.8, 0.95
_LETTERS = {"eager": "e", "compile": "c", "liger": "l", "cupy": "u", "jax": "j"}
_FUSED_FAMILIES = ("norm", "softmax", "gate")
_MOST_CALL_RATIO, _MOST_WEBGPU_CALL = 1.5, 50e-6
_MOST_IMPORT_RATIO = 2
_PEERS = {
    "cuda": "cuBLAS's time over nkern's, by graph replay. int8 and NF4 race dense weights, with goals for few rows "
    f"from {products.LARGE} weights; fused races torch's three calls",
    "webgpu": "share of a copy's bandwidth, with each batch encoded beforehand; goals are for dense weights",
    "cpu": "torch's time over nkern's, or in float32 NumPy's if that is less. int8 and NF4 race dense weights",
}
_MEMORY_BOUND_ROWS = 64
_FAILURES_SHOWN, _REASON_LENGTH = 6, 250


def shares(outcomes: Outcomes) -> str:
    """For one dtype on a GPU."""
    rates = [timing.copy_rate / 1e9 for timing in outcomes.values() if isinstance(timing, Timing)]
    copy = f" ({min(rates):.0f} to {max(rates):.0f}, median {statistics.median(rates):.0f} GB/s)" if rates else ""
    parts = [f"{next(iter(outcomes)).dtype}: % of a copy's bandwidth{copy} by width{_best_of(outcomes)}"]
    for sees_rows in (True, False):
        if some := {case: timing for case, timing in outcomes.items() if WORKLOADS[case.op].sees_rows == sees_rows}:
            parts.append(table(_grid(some, lambda case: str(case.width), _share), gap=1))
    return "\n".join(parts)


def speed_ups(outcomes: Outcomes) -> str:
    """For one dtype on the CPU."""

    def heading(case: Case) -> str:
        return f"{case.rows}x{case.width}"

    lines, fused = _grid(outcomes, heading, _speed_up), defaultdict(lambda: defaultdict(list))
    for case, timing in outcomes.items():
        if isinstance(timing, Timing) and timing.rivals and WORKLOADS[case.op].family in _FUSED_FAMILIES:
            for name, seconds in timing.rivals.items():
                fused[name][heading(case)].append(seconds / timing.seconds)
    for name, by_shape in fused.items():
        means = {shape: statistics.geometric_mean(ratios) for shape, ratios in by_shape.items()}
        goal = _SPEED_UP_GOAL if name == "eager" else 1
        cells = {shape: _marked(f"{mean:.2f} ", mean < goal) for shape, mean in means.items()}
        lines.append([f"mean over {name}", *(cells.get(shape, "") for shape in lines[0][1:])])
    title = f"{next(iter(outcomes)).dtype}: the best peer's time over nkern's, without page faults{_best_of(outcomes)}"
    return f"{title}\n{table(lines)}"


def row_counts(outcomes: Outcomes) -> str:
    has_peers = next(iter(outcomes)).device != "webgpu"
    ratio = f"the best peer's time over it {_key(outcomes)}" if has_peers else "its share of a copy's bandwidth"
    lines = _grid(outcomes, lambda case: str(case.rows), _time_and_ratio, lambda c: f"{c.op} {c.dtype} {c.width}")
    return f"By width and rows: nkern's time in us, and {ratio}\n{table(lines)}"


def product_races(outcomes: Outcomes) -> str:
    title = f"linear by N x K, weights not in cache: {_PEERS[next(iter(outcomes)).device]} (nkern's GB/s or TFLOP/s)"
    lines = _grid(outcomes, lambda case: "{}x{}".format(*case.shape), _race, lambda case: f"{case.format} x{case.rows}")
    return f"{textwrap.fill(title, 110)}\n{table(lines)}"


def call_costs(outcomes: Outcomes) -> str:
    first = next(iter(outcomes))
    title = f"A repeated call on ({first.rows}, {first.width}): us of host time (over torch eager's)"
    return f"{title}\n{table(_grid(outcomes, lambda case: case.dtype, _call_cost))}"


def import_times(seconds: dict[str, float]) -> str:
    ratio = seconds["nkern"] / seconds["numpy"]
    times = ", ".join(f"import {module} {time * 1e3:.0f} ms" for module, time in seconds.items())
    return f"{times}: {_marked(f'{ratio:.2f}', ratio > _MOST_IMPORT_RATIO)} times"


def failures(failed: dict[Case | Product, Failure]) -> str:
    """The first failure of each of the first few ops."""
    firsts: dict[str, Case | Product] = {}
    for case in failed:
        firsts.setdefault(case.op, case)
    lines = [
        f"{case.label}: {' '.join(failed[case].reason.split())[:_REASON_LENGTH]}"
        for case in list(firsts.values())[:_FAILURES_SHOWN]
    ]
    return "\n".join([f"{len(failed)} failed, in {len(firsts)} ops; --json has every reason in full", *lines])


def _grid(
    outcomes: Outcomes,
    heading: Callable[[Any], str],
    cell: Callable[[Any, Any], str],
    line: Callable[[Any], str] = attrgetter("op"),
) -> list[list[str]]:
    """A line for each op, and a column for each heading."""
    cells: dict[str, dict[str, str]] = defaultdict(dict)
    for case, outcome in outcomes.items():
        cells[line(case)][heading(case)] = "FAIL" if isinstance(outcome, Failure) else cell(case, outcome)
    headings = list(dict.fromkeys(map(heading, outcomes)))
    return [["", *headings], *([op, *(row.get(each, "") for each in headings)] for op, row in cells.items())]


def _key(outcomes: Outcomes) -> str:
    """To the letters that say which peer was fastest."""
    timings = [timing for timing in outcomes.values() if isinstance(timing, Timing)]
    names = dict.fromkeys(name for timing in timings for name in timing.rivals)
    return f"({', '.join(f'{_LETTERS[name]} {name}' for name in names)})" if names else ""


def _best_of(outcomes: Outcomes) -> str:
    on_gpu, key = next(iter(outcomes)).device != "cpu", _key(outcomes)
    return key and f"{', nkern/the best peer' * on_gpu} {key}"


def _share_goal(case: Case) -> float:
    backward = WORKLOADS[case.op].backward
    if case.width in _USUAL_WIDTHS:
        return _SHARE_GOALS[case.device][backward]
    is_wide_forward = case.device == "cuda" and case.width >= _USUAL_WIDTHS.stop and not backward
    return _WIDE_CUDA_FORWARD_GOAL if is_wide_forward else _UNUSUAL_SHARE_GOAL


def _share(case: Case, timing: Timing) -> str:
    ours = _marked(f"{100 * timing.share:.0f}", timing.share < _share_goal(case))
    if not timing.rivals:
        return ours
    name = min(timing.rivals, key=timing.rivals.__getitem__)
    return f"{ours}/{100 * timing.share * timing.seconds / timing.rivals[name]:.0f}{_LETTERS[name]}"


def _speed_up(case: Case, timing: Timing) -> str:
    if not timing.rivals:
        return "-"
    name = min(timing.rivals, key=timing.rivals.__getitem__)
    ratio = timing.rivals[name] / timing.seconds
    return f"{_marked(f'{ratio:.2f}', ratio < _LEAST_SPEED_UP)}{_LETTERS[name]}"


def _time_and_ratio(case: Case, timing: Timing) -> str:
    ratio = f"{timing.share:.2f}" if case.device == "webgpu" else _speed_up(case, timing)
    microseconds = timing.seconds * 1e6
    return f"{microseconds:.{int(microseconds < 100)}f} {ratio:>6}"


def _race(product: Product, race: Race) -> str:
    ratio, flops = race.speed_up, race.flops / race.seconds
    figure = _marked(f"{ratio:.2f}", ratio < (products.speed_up_goal(product) or 0)) if ratio else "-"
    if product.rows <= _MEMORY_BOUND_ROWS:
        return f"{figure} ({race.nbytes / race.seconds / 1e9:.0f} G)"
    rate = _marked(f"{flops / 1e12:.3g}", flops < (products.flops_goal(product) or 0))
    return f"{rate} T" if product.device == "webgpu" else f"{figure} ({rate} T)"


def _call_cost(case: Case, seconds: dict[str, float]) -> str:
    def figure(library: str, time: float) -> str:
        if "eager" not in seconds:
            return _marked(f"{time * 1e6:.1f}", time > _MOST_WEBGPU_CALL)
        ratio = time / seconds["eager"]
        return f"{library} {time * 1e6:.1f} ({_marked(f'{ratio:.2f}', ratio > _MOST_CALL_RATIO)})"

    return " ".join(figure(library, time) for library, time in seconds.items() if library != "eager")


def _marked(figure: str, missed: bool) -> str:
    return f"*{figure}" if missed else figure
