"""The suite as a list of cases, named and chosen as asv names and chooses them."""

import importlib
import inspect
import itertools
import pkgutil
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any

from benchmarks import Refusal, suite
from benchmarks.record import Case
from benchmarks.worker import Job

_prepared: dict[tuple[Any, ...], Any] = {}
"""A worker keeps its last benchmark, as the next case is often another of its figures, or the same again."""


def class_of(case: Case) -> Any:
    module, name, _ = case.benchmark.split(".")
    return getattr(importlib.import_module(f"{suite.__name__}.{module}"), name)


def method_of(case: Case) -> Any:
    return getattr(class_of(case), case.benchmark.rpartition(".")[2])


def job(case: Case, **pace: Any) -> Job:
    """`pace` goes to the benchmark's timer."""
    return partial(_measure, case, pace)


def _measure(case: Case, pace: dict[str, Any]) -> float:
    key = class_of(case), case.parameters
    if key not in _prepared:
        _prepared.clear()
        benchmark = class_of(case)(**pace)
        benchmark.setup(*case.parameters)
        _prepared[key] = benchmark
    return float(method_of(case)(_prepared[key], *case.parameters))


def matching(patterns: Sequence[str] = ()) -> list[Case]:
    """Those in whose names any pattern is found, or all. Cases that share a set-up are neighbours."""
    cases = [case for name, owner in _classes() for case in _cases(name, owner, itertools.product(*owner.params))]
    try:
        chosen = [case for case in cases if any(re.search(pattern, str(case)) for pattern in patterns or [""])]
    except re.error as error:
        raise Refusal(f"{error.pattern!r} is not a regular expression: {error}") from None
    if not chosen:
        raise Refusal(f"no benchmark matches {' or '.join(patterns)}; they have names like {cases[0]}")
    return chosen


def sampled(device: str, *, widely: bool) -> list[Case]:
    """Each benchmark with its first parameters or, if `widely`, with every value of each.

    One that is slow to set up gets a single case, and only if `widely`.
    """
    cases = []
    for name, owner in _classes():
        devices, *others = owner.params
        if device in devices and (widely or not owner.slow_to_set_up):
            count = max(map(len, others), default=1) if widely and not owner.slow_to_set_up else 1
            rows = [(device, *(values[turn % len(values)] for values in others)) for turn in range(count)]
            cases += _cases(name, owner, rows)
    return cases


def _classes() -> Iterator[tuple[str, Any]]:
    for found in pkgutil.iter_modules(suite.__path__):
        module = importlib.import_module(f"{suite.__name__}.{found.name}")
        for name, owner in vars(module).items():
            if inspect.isclass(owner) and hasattr(owner, "params"):
                yield f"{found.name}.{name}", owner


def _cases(name: str, owner: Any, rows: Iterable[tuple[Any, ...]]) -> list[Case]:
    methods = [method for method in dir(owner) if method.startswith("track_")]
    return [Case(f"{name}.{method}", row) for row in rows for method in methods]
