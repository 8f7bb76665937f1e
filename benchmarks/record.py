"""One run's figures on one machine. Making a record needs neither asv, git nor a network.

Its file has a line of JSON that describes the run, and then one for each case as soon as it is measured. So a run that
is cut short keeps what it has. A case's later line replaces its earlier one.
"""

import contextlib
import importlib.metadata
import json
import os
import platform
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Self

from tqdm import tqdm

import nkern as nk
from benchmarks import Refusal, compat
from benchmarks.worker import Job, Outcome, Worker


class Case(NamedTuple):
    benchmark: str
    """A method of the suite, such as "ops.Large.track_time", or a section of the comparison with peers."""
    parameters: tuple[Any, ...]
    """Strings and numbers, of which the first is the device."""

    def __str__(self) -> str:
        return f"{self.benchmark}({', '.join(map(repr, self.parameters))})"


@dataclass
class Record:
    machine: dict[str, str]
    devices: dict[str, str]
    """What each is, by its name."""
    versions: dict[str, str]
    """Of the packages that took part."""
    about: dict[str, Any]
    """What the command that made it has to add, such as its arguments or the commit."""
    outcomes: dict[Case, Outcome] = field(default_factory=dict)
    path: Path | None = None

    @classmethod
    def start(
        cls, worker: Worker, devices: Iterable[str], path: Path | None, packages: Sequence[str] = (), **about: Any
    ) -> Self:
        """An empty record of those of the devices that the worker has, to be kept in `path`."""
        found = worker.run(partial(_describe, list(dict.fromkeys(["cpu", *devices])), packages))
        if found.failed:
            raise Refusal(f"nkern does not start: {found.note}")
        machine = {"arch": platform.machine(), "num_cpu": str(os.cpu_count())}
        heading = {"machine": machine, **found.value, "about": about}
        if path:
            path.write_text(json.dumps(heading) + "\n", "utf-8")
        return cls(**heading, path=path)

    @classmethod
    def load(cls, path: Path) -> Self:
        try:
            heading, *lines = map(json.loads, path.read_text("utf-8").splitlines())
            outcomes = {Case(name, tuple(parameters)): Outcome(*outcome) for name, parameters, *outcome in lines}
            return cls(**heading, outcomes=outcomes)
        except (ValueError, TypeError):
            raise Refusal(f"{path} is not a record of this version's benchmarks") from None

    def add(self, case: Case, outcome: Outcome) -> None:
        self.outcomes[case] = outcome
        if self.path:
            with self.path.open("a", encoding="utf-8") as file:
                file.write(json.dumps([*case, *outcome]) + "\n")

    def measure(self, worker: Worker, cases: Iterable[Case], job_for: Callable[[Case], Job]) -> None:
        """Prints each failure as it comes, and then a count."""
        for case in tqdm(cases, leave=False, disable=None):
            self.add(case, outcome := worker.run(job_for(case)))
            if outcome.failed:
                tqdm.write(f"{case} failed:\n{outcome.note}")
        skipped = sum(outcome.skipped for outcome in self.outcomes.values())
        measured = len(self.outcomes) - skipped - self.failures
        print(f"{measured} measured, {skipped} skipped, {self.failures} failed", flush=True)

    @property
    def failures(self) -> int:
        return sum(outcome.failed for outcome in self.outcomes.values())


def _describe(names: list[str], packages: Sequence[str]) -> dict[str, dict[str, str]]:
    devices = {}
    for name in names:
        with contextlib.suppress(nk.DeviceError):
            devices[name] = compat.describe(name)
    versions = {"Python": platform.python_version(), "nkern": nk.__version__}
    for package in packages:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):  # CuPy's goes by several names.
            versions[package] = importlib.metadata.version(package)
    return {"devices": devices, "versions": versions}
