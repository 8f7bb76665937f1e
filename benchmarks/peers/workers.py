"""Measurements run in other processes: a bad kernel can spoil a CUDA context for good, or abort wgpu."""

import multiprocessing
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import closing
from typing import Any, NamedTuple

import nkern as nk
from benchmarks.peers import measure
from benchmarks.peers.measure import Case


class Failure(NamedTuple):
    reason: str
    fatal: bool = False
    """Whether it took the process or its device with it."""


class Worker:
    """One process at a time. An op that costs it a process goes into `fatal`, and is not tried again."""

    def __init__(self, fatal: dict[str, Failure]) -> None:
        self._fatal = fatal
        self.pool = _new_process()

    def run(self, function: Callable[[Case], Any], case: Case) -> Any:
        """`function(case)`, or a Failure."""
        if case.op in self._fatal:
            return self._fatal[case.op]
        try:
            outcome = self.pool.submit(_attempt, function, case).result()
        except BrokenProcessPool:
            outcome = Failure("the process died", fatal=True)
        if isinstance(outcome, Failure) and outcome.fatal:
            self._fatal[case.op] = Failure(f"not run after {case.dtype} x {case.width}: {outcome.reason}")
            self.close()
            self.pool = _new_process()
        return outcome

    def close(self) -> None:
        self.pool.shutdown()


def fill_cache(cases: Sequence[Case], processes: int, fatal: dict[str, Failure]) -> None:
    """Compile the cases' kernels side by side. A failure is left for the measurement to report."""
    waiting = iter(cases)

    def work() -> None:
        with closing(Worker(fatal)) as worker:
            for case in waiting:
                worker.run(measure.compile_kernels, case)

    with ThreadPoolExecutor(processes) as threads:
        for done in [threads.submit(work) for _ in range(min(processes, len(cases)))]:
            done.result()


def _new_process() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def _attempt(function: Callable[[Case], Any], case: Case) -> Any:
    try:
        return function(case)
    except Exception as error:
        return Failure(f"{type(error).__name__}: {error}", fatal=not _still_works(case.device))


def _still_works(device: str) -> bool:
    try:
        nk.synchronize(device)
    except Exception:
        return False
    return True
