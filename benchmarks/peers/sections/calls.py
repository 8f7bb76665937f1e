"""The host's cost of a call. It is repeated, given a scalar that is new, and given a new number of rows."""

import argparse
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from benchmarks.calls import ARRAYS, NEW_COUNTS, OPS, ROWS, calls_of
from benchmarks.peers import libraries
from benchmarks.peers.report import Results, Table, microseconds, ratio, speed_up

PEERS = (libraries.EAGER,)


class Case(NamedTuple):
    device: str
    arrays: str
    op: str


def add_options(add: Callable[..., object]) -> None:
    add("--ops", nargs="+", choices=OPS, default=OPS, help="default: all")


def cases(options: argparse.Namespace) -> Iterator[Case]:
    has_torch = "eager" in options.peers and libraries.EAGER.runs_on(options.device)
    for arrays, op in itertools.product(ARRAYS if has_torch else ARRAYS[:1], options.ops):
        yield Case(options.device, arrays, op)


def warm_up(case: Case, peers: list[str]) -> None:
    calls_of(*case)


def measure(case: Case, peers: list[str]) -> dict[str, Any]:
    calls = calls_of(*case)
    timed = {"seconds": calls.repeated()} | ({"new scalar": calls.new_scalar()} if calls.scalar else {})
    if case.arrays == "torch":
        from benchmarks.peers.libraries import eager

        timed["eager"] = calls.bound(eager)()
    figures = calls.row_counts | calls.timer.compare(timed)
    peer_seconds = {"eager": figures.pop("eager")} if "eager" in figures else {}
    return figures | {"peers": peer_seconds}


def report(results: Results) -> Iterator[Table]:
    default = "NumPy" if next(iter(results)).device == "cpu" else "nk.Array"
    rows = {(case.op, case.arrays.replace("default", default)): figures for case, figures in results.items()}

    def table(title: str, cells: Callable[[dict[str, Any]], dict[str, str]], note: str) -> Table:
        return Table(title, ["op", "arrays"], {key: cells(figures) for key, figures in rows.items()}, note)

    yield table("A repeated call and a new scalar", _scalars, f"On {ROWS} rows. The goal for new / repeated is 1.2.")
    note = (
        f"A first pass over {NEW_COUNTS} counts in a random order, and a second over the same. "
        "The goal for new / repeated is 3, and 4 for `linear`. On the CPU both passes include the kernel; the last "
        f"column leaves it out, as the medians' difference over a repeated call on {ROWS} rows."
    )
    yield table("A new row count", _row_counts, note)


def _scalars(figures: dict[str, Any]) -> dict[str, str]:
    repeated, new = figures["seconds"], figures.get("new scalar")
    cells = {"repeated, µs": microseconds(repeated), "new scalar, µs": microseconds(new)}
    cells["new / repeated"] = ratio(new and new / repeated)
    return cells | {"eager, µs": microseconds(figures["peers"].get("eager")), "speed-up": ratio(speed_up(figures))}


def _row_counts(figures: dict[str, Any]) -> dict[str, str]:
    cells = {}
    for average in ("mean", "median"):
        new, repeated = figures[f"new rows, {average}"], figures[f"same rows, {average}"]
        cells |= {f"{average} repeated, µs": microseconds(repeated), f"{average} new, µs": microseconds(new)}
        cells[f"{average} new / repeated"] = ratio(new / repeated)
    return cells | {"extra calls": f"{(new - repeated) / figures['seconds']:.2f}"}
