"""Measurements run in other processes: a bad kernel can spoil a CUDA context for good, or abort wgpu."""

import multiprocessing
import os
import signal
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import closing
from typing import Any, NamedTuple

import nkern as nk
from benchmarks.peers.measure import Case
from benchmarks.peers.products import Product

Job = tuple[Callable[[Any], Any], Case | Product]


class Failure(NamedTuple):
    reason: str
    fatal: bool = False
    """Whether it took the process or its device with it."""


class Worker:
    """One process at a time. An op that costs it a process goes into `fatal`, and is not tried again."""

    def __init__(self, fatal: dict[str, Failure], patience: float) -> None:
        self._fatal, self._patience = fatal, patience
        self._start()

    def run(self, function: Callable[[Any], Any], case: Case | Product) -> Any:
        """`function(case)`, or a Failure."""
        if case.op in self._fatal:
            return self._fatal[case.op]
        try:
            outcome = self.pool.submit(_attempt, function, case).result(self._patience)
        except TimeoutError:
            os.kill(self._pid.result(), getattr(signal, "SIGKILL", signal.SIGTERM))
            outcome = Failure(f"no result in {self._patience} s", fatal=True)
        except BrokenProcessPool:
            outcome = Failure("the process died", fatal=True)
        if isinstance(outcome, Failure) and outcome.fatal:
            self._fatal[case.op] = Failure(f"not run after {case.label}: {outcome.reason}")
            self.close()
            self._start()
        return outcome

    def close(self) -> None:
        self.pool.shutdown()

    def _start(self) -> None:
        self.pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        self._pid = self.pool.submit(os.getpid)


def fill_cache(jobs: Sequence[Job], processes: int, fatal: dict[str, Failure], patience: float) -> None:
    """Run jobs that compile kernels side by side. A failure is left for the measurement to report."""
    waiting = iter(jobs)

    def work() -> None:
        with closing(Worker(fatal, patience)) as worker:
            for job in waiting:
                worker.run(*job)

    with ThreadPoolExecutor(processes) as threads:
        for done in [threads.submit(work) for _ in range(min(processes, len(jobs)))]:
            done.result()


def _attempt(function: Callable[[Any], Any], case: Case | Product) -> Any:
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
