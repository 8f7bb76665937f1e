"""Has `asv run` give each benchmark one process, not one for each set of its parameters.

Starting a process and opening a device take ten times as long as measuring an op.
"""

import ast
import itertools
import math
from collections.abc import Container
from typing import Any

from asv import runner

from benchmarks.history.cases import Case
from benchmarks.history.worker import Outcome, Worker

_run_apart = runner.run_benchmark


def setup() -> None:
    runner.run_benchmark = _run_together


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
