"""Suits `asv run` to benchmarks with hundreds of cases.

Each gets one process, not one for each case: starting one and opening a device take ten times as long as measuring an
op.
"""

import ast
import itertools
import math
from collections.abc import Container
from typing import Any

from asv import runner

from benchmarks.history.cases import job
from benchmarks.record import Case
from benchmarks.worker import Outcome, Worker

_run_apart = runner.run_benchmark


def setup() -> None:
    runner.run_benchmark = _run_together


def cases_of(benchmark: dict[str, Any]) -> list[Case]:
    """In asv's order, from its description, which holds the parameters' reprs."""
    rows = itertools.product(*benchmark["params"])
    return [Case(benchmark["name"], tuple(map(ast.literal_eval, row))) for row in rows]


def as_result(cases: list[Case], outcomes: dict[Case, Outcome]) -> runner.BenchmarkResult:
    """To asv, NaN is a case that was skipped, and None one that failed."""
    values = [math.nan if outcomes.get(case, Outcome()).skipped else outcomes[case].value for case in cases]
    errors = [f"{case}\n{outcome.note}" for case, outcome in outcomes.items() if outcome.failed]
    nothing = [None] * len(cases)
    return runner.BenchmarkResult(values, nothing, nothing, int(bool(errors)), "\n".join(errors), None)


def _run_together(
    benchmark: dict[str, Any], spawner: Any, profile: bool, selected_idx: Container[int] | None = None, **options: Any
) -> runner.BenchmarkResult:
    if profile:
        return _run_apart(benchmark, spawner, profile, selected_idx, **options)
    python = spawner.env.run(["-c", "import sys; print(sys.executable)"], dots=False).strip()
    cases = cases_of(benchmark)
    chosen = [case for index, case in enumerate(cases) if selected_idx is None or index in selected_idx]
    with Worker(None, python=python) as worker:
        return as_result(cases, {case: worker.run(job(case)) for case in chosen})
