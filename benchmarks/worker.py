"""A process that measures one case after another, on the nkern that it is pointed at.

Measurements are kept apart because a bad kernel can spoil a CUDA context for good, or abort wgpu.
"""

import contextlib
import faulthandler
import importlib.util
import os
import pickle
import signal
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, Self

from benchmarks import ROOT

Job = Callable[[], Any]
"""It must pickle, as a `partial` of a module's function does. To skip its case it raises NotImplementedError."""

# The repository goes first on the path for its benchmarks, and then last, so as not to hide the nkern to be measured.
_START = f"""
import sys
sys.path.insert(0, {str(ROOT)!r})
from {__name__} import serve
sys.path.append(sys.path.pop(0))
serve()
"""


class Outcome(NamedTuple):
    value: Any = None
    """What the job returned, which for a record is a number or a dict of figures."""
    note: str = ""
    failed: bool = False

    @property
    def skipped(self) -> bool:
        return self.value is None and not self.failed


class Worker:
    """Runs jobs on the nkern in the folder `tree`, or with None on the one that `python` has."""

    def __init__(
        self,
        tree: Path | None = ROOT,
        *,
        python: str = sys.executable,
        environment: Mapping[str, str] = {},
        patience: float = 600,
    ) -> None:
        """`patience` is the seconds that one job may take."""
        self._command, self._patience = [python, "-P", "-c", _START], patience
        self._environment = {**os.environ, **environment}
        if tree:
            self._environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(tree), os.getenv("PYTHONPATH")]))
        self._process: Any = None

    def run(self, job: Job) -> Outcome:
        """A job that costs the process or its device fails, and the next gets a new process."""
        if self._process is None:
            pipe = subprocess.PIPE
            self._process = subprocess.Popen(self._command, stdin=pipe, stdout=pipe, env=self._environment)
        process = self._process
        try:
            pickle.dump((pickle.dumps(job), self._patience), process.stdin)
            process.stdin.flush()
            outcome, is_sound = pickle.load(process.stdout)
        except (BrokenPipeError, EOFError):
            outcome, is_sound = Outcome(note=f"its process ended with status {process.wait()}", failed=True), False
        if not is_sound:
            self.close()
        return outcome

    def close(self) -> None:
        if self._process is not None:
            self._process.kill()
            self._process.communicate()
            self._process = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def side_by_side(workers: Iterable[Worker], jobs: Iterable[Job]) -> None:
    """Share out jobs that only fill caches. A failure is left for the measurement to report."""
    waiting = iter(list(jobs))

    def work(worker: Worker) -> None:
        with worker:
            for job in waiting:
                worker.run(job)

    threads = [threading.Thread(target=work, args=[worker], daemon=True) for worker in workers]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


def serve() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the parent too, which ends this process.
    # An editable install would lend an old commit the modules that it lacks.
    sys.meta_path[:] = [finder for finder in sys.meta_path if not finder.__module__.startswith("__editable___nkern")]
    # Every commit is measured by the working tree's timers and workloads, so that the yardstick does not move with it.
    spec = importlib.util.spec_from_file_location("nkern.bench", ROOT / "nkern/bench/__init__.py")
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    with open(os.dup(sys.stdout.fileno()), "wb") as replies, contextlib.suppress(EOFError):
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # A driver may print.
        while True:
            job, patience = pickle.load(sys.stdin.buffer)
            faulthandler.dump_traceback_later(patience, exit=True)
            outcome = _attempt(job)
            pickle.dump((outcome, not outcome.failed or _devices_work()), replies)
            faulthandler.cancel_dump_traceback_later()
            replies.flush()


def _attempt(pickled_job: bytes) -> Outcome:
    try:
        return Outcome(pickle.loads(pickled_job)())
    except NotImplementedError as reason:
        return Outcome(note=str(reason))
    except Exception:
        return Outcome(note=traceback.format_exc(), failed=True)


def _devices_work() -> bool:
    try:
        importlib.import_module("nkern").synchronize()
    except Exception:
        return False
    return True
