"""A process that measures one case after another, on the nkern that it is pointed at."""

import contextlib
import faulthandler
import json
import math
import os
import signal
import subprocess
import sys
import traceback
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple, Self

from benchmarks.history import ROOT
from benchmarks.history.cases import Case

# The repository goes last on the path, so that its nkern does not hide the one to be measured.
_START = f"import sys; sys.path.append({str(ROOT)!r}); from {__name__} import serve; serve()"


class Outcome(NamedTuple):
    value: float | None
    """As in asv: NaN if the case was skipped, and None if it failed."""
    note: str = ""

    @property
    def failed(self) -> bool:
        return self.value is None

    @property
    def skipped(self) -> bool:
        return self.value is not None and math.isnan(self.value)


class Worker:
    """Measures the nkern in the folder `tree`, or else the one that `python` has. `pace` goes to the benchmarks."""

    def __init__(
        self, tree: Path | None = None, python: str = sys.executable, defaults: Mapping[str, str] = {}, **pace: Any
    ) -> None:
        """`defaults` are for environment variables that are not set."""
        self._command, self._pace = [python, "-P", "-c", _START], pace
        self._environment = {**defaults, **os.environ}
        if tree:
            self._environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(tree), os.getenv("PYTHONPATH")]))
        self._process: Any = None

    def measure(self, case: Case) -> Outcome:
        """A process that dies fails its case, and the next case gets a new one."""
        if self._process is None:
            pipe = subprocess.PIPE
            self._process = subprocess.Popen(self._command, stdin=pipe, stdout=pipe, env=self._environment, text=True)
        with contextlib.suppress(BrokenPipeError):
            print(json.dumps([*case, self._pace]), file=self._process.stdin, flush=True)
        if reply := self._process.stdout.readline():
            return Outcome(*json.loads(reply))
        status = self._process.wait()
        self.close()
        return Outcome(None, f"its process ended with status {status}")

    def close(self) -> None:
        if self._process is not None:
            self._process.kill()
            self._process.communicate()
            self._process = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class _Server:
    """Keeps the last benchmark set up, as the next case is often another of its figures, or the same again."""

    def __init__(self) -> None:
        self._key: Any = None
        self._benchmark: Any = None

    def measure(self, case: Case, pace: dict[str, Any]) -> Outcome:
        try:
            faulthandler.dump_traceback_later(case.owner.timeout, exit=True)
            if self._key != (case.owner, case.parameters):
                self._key, self._benchmark = None, case.owner(**pace)
                self._benchmark.setup(*case.parameters)
                self._key = case.owner, case.parameters
            return Outcome(float(case.method(self._benchmark, *case.parameters)))
        except NotImplementedError as reason:
            return Outcome(math.nan, str(reason))
        except Exception:
            return Outcome(None, traceback.format_exc())
        finally:
            faulthandler.cancel_dump_traceback_later()


def serve() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the parent too, which ends this process.
    # An editable install would lend an old commit the modules that it lacks.
    sys.meta_path[:] = [finder for finder in sys.meta_path if not finder.__module__.startswith("__editable___nkern")]
    server = _Server()
    with open(os.dup(sys.stdout.fileno()), "w") as replies:
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # A driver may print.
        for request in sys.stdin:
            benchmark, parameters, pace = json.loads(request)
            print(json.dumps(server.measure(Case(benchmark, tuple(parameters)), pace)), file=replies, flush=True)
