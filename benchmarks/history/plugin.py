"""Suits `asv run` to benchmarks with hundreds of cases.

Each gets one process, not one for each case: starting one and opening a device take ten times as long as measuring an
op. And only the cases that ran are printed.
"""

import ast
import itertools
import math
from collections.abc import Container
from typing import Any

from asv import runner, util

from benchmarks.history.cases import Case
from benchmarks.history.worker import Outcome, Worker
from nkern.core import display

_run_apart, _format_all = runner.run_benchmark, runner.format_benchmark_result


def setup() -> None:
    runner.run_benchmark, runner.format_benchmark_result = _run_together, _format_measured


def cases_of(benchmark: dict[str, Any]) -> list[Case]:
    """In asv's order, from its description, which holds the parameters' reprs."""
    rows = itertools.product(*benchmark["params"])
    return [Case(benchmark["name"], tuple(map(ast.literal_eval, row))) for row in rows]


def as_result(cases: list[Case], outcomes: dict[Case, Outcome]) -> runner.BenchmarkResult:
    values = [outcomes[case].value if case in outcomes else math.nan for case in cases]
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
    with Worker(python=python) as worker:
        return as_result(cases, {case: worker.measure(case) for case in chosen})


def _format_measured(results: Any, benchmark: dict[str, Any]) -> tuple[str, str]:
    summary, _ = _format_all(results, benchmark)
    values = results.get_result_value(benchmark["name"], benchmark["params"])
    lines = [
        (*map(str, case.parameters), _readable(value, benchmark["unit"]))
        for case, value in zip(cases_of(benchmark), values)
        if not util.is_nan(value)
    ]
    return summary, display.table([(*benchmark["param_names"], benchmark["unit"]), *lines]) if lines else ""


def _readable(value: float | None, unit: str) -> str:
    return util.human_value(value, unit) if value is None or unit in ("seconds", "bytes") else f"{value:.2f}"
