"""One run's measurements, as tables and as JSON."""

import dataclasses
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

from benchmarks.peers import report
from benchmarks.peers.measure import Case
from benchmarks.peers.products import Product, Race
from benchmarks.peers.report import Outcomes
from benchmarks.peers.workers import Failure
from nkern.bench.problem import Timing

_SECTIONS = {"bandwidth": (Case, Timing), "rows": (Case, Timing), "calls": (Case, dict), "products": (Product, Race)}


@dataclasses.dataclass
class Record:
    machine: str
    arguments: str
    """Those of the command that measures the same again."""
    bandwidth: Outcomes = dataclasses.field(default_factory=dict)
    rows: Outcomes = dataclasses.field(default_factory=dict)
    calls: Outcomes = dataclasses.field(default_factory=dict)
    products: Outcomes = dataclasses.field(default_factory=dict)
    imports: dict[str, float] = dataclasses.field(default_factory=dict)

    @property
    def failures(self) -> Outcomes:
        everything = (pair for section in _SECTIONS for pair in getattr(self, section).items())
        return {case: why for case, why in everything if isinstance(why, Failure)}

    def tables(self) -> Iterator[str]:
        for dtype in dict.fromkeys(case.dtype for case in self.bandwidth):
            some = {case: timing for case, timing in self.bandwidth.items() if case.dtype == dtype}
            yield report.speed_ups(some) if next(iter(some)).device == "cpu" else report.shares(some)
        rest = [(report.row_counts, self.rows), (report.call_costs, self.calls), (report.product_races, self.products)]
        for tabulate, found in [*rest, (report.import_times, self.imports), (report.failures, self.failures)]:
            if found:
                yield tabulate(found)

    def save(self, path: Path) -> None:
        sections = {name: [_entry(*pair) for pair in getattr(self, name).items()] for name in _SECTIONS}
        path.write_text(json.dumps(vars(self) | sections, indent=1) + "\n")

    @classmethod
    def load(cls, path: Path) -> Self:
        stored = json.loads(path.read_text("utf-8"))
        return cls(
            **stored
            | {name: dict(_pair(each, *_SECTIONS[name]) for each in stored.get(name, ())) for name in _SECTIONS}
        )


def _entry(case: Case | Product, outcome: Any) -> dict[str, Any]:
    if isinstance(outcome, Failure):
        return {"case": case._asdict(), "failure": outcome.reason}
    return {"case": case._asdict(), "found": outcome if isinstance(outcome, dict) else dataclasses.asdict(outcome)}


def _pair(entry: dict[str, Any], case: type, outcome: type) -> tuple[Any, Any]:
    fields = {name: tuple(value) if isinstance(value, list) else value for name, value in entry["case"].items()}
    return case(**fields), Failure(entry["failure"]) if "failure" in entry else outcome(**entry["found"])
