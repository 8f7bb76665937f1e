"""One machine's figures for one commit, as a file. Making one needs neither asv, git nor a network."""

import json
import os
import platform
import re
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

import nkern as nk
from benchmarks.history import Refusal, commits
from benchmarks.history.cases import Case
from benchmarks.history.worker import Outcome, Worker
from nkern.core import display, registry


@dataclass(frozen=True)
class Record:
    commit: str
    source_digest: str
    machine: dict[str, str]
    python: str
    versions: dict[str, str]
    """Of each benchmark."""
    figures: list[tuple[str, list[Any], float | None, str]]

    @classmethod
    def take(cls, tree: Path, commit: str, cases: list[Case], machine: str) -> Self:
        digest = commits.source_digest(tree)
        with Worker(tree) as worker:
            outcomes = measure_all(worker, cases)
        figures = [(case.benchmark, list(case.parameters), *outcome) for case, outcome in outcomes.items()]
        versions = {case.benchmark: case.owner.version for case in cases}
        python = ".".join(platform.python_version_tuple()[:2])
        return cls(commit, digest, _describe(machine), python, versions, figures)

    @classmethod
    def load(cls, path: Path) -> Self:
        try:
            return cls(**json.loads(path.read_text("utf-8")))
        except (ValueError, TypeError):
            raise Refusal(f"{path} is not a file that the record command wrote") from None

    def save(self, path: Path) -> None:
        path.write_text(json.dumps(asdict(self)), "utf-8")

    @property
    def outcomes(self) -> dict[Case, Outcome]:
        return {Case(name, tuple(parameters)): Outcome(*rest) for name, parameters, *rest in self.figures}


def measure_all(worker: Worker, cases: list[Case]) -> dict[Case, Outcome]:
    """Prints each failure as it comes, and then a count."""
    outcomes = {}
    for number, case in enumerate(cases, 1):
        show_progress(number, cases)
        outcomes[case] = outcome = worker.measure(case)
        if outcome.failed:
            display.progress("")
            print(f"{case} failed:\n{outcome.note}", flush=True)
    display.progress("")
    failed, skipped = sum(each.failed for each in outcomes.values()), sum(each.skipped for each in outcomes.values())
    print(f"{len(cases) - failed - skipped} measured, {skipped} skipped, {failed} failed", flush=True)
    return outcomes


def show_progress(number: int, cases: list[Case]) -> None:
    """A log would get a line for each case, so only a terminal is told."""
    if os.isatty(2):
        display.progress(f"[{number}/{len(cases)}] {cases[number - 1]}"[: os.get_terminal_size(2).columns - 1])


def _describe(machine: str) -> dict[str, str]:
    """The dashboard draws a line for each distinct description, so this leaves out what an upgrade changes."""
    models = {name: re.split(r",| \(", registry.resolve(name).describe())[0] for name in nk.devices()}
    cpu = models.pop("cpu")
    gpu = "; ".join(dict.fromkeys(models.values())) or "none"
    return {"machine": machine, "arch": platform.machine(), "cpu": cpu, "num_cpu": str(os.cpu_count()), "gpu": gpu}
