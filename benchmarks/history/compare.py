"""Tells a regression from noise.

Two processes, one for each commit, measure a case in turns, so that whatever slows the machine slows both. Each pair
of figures is a vote on whether the change is past the limit, and voting goes on until one side has a clear lead: a
sequential sign test, which spends its time where the doubt is. A process can also be unlucky for all its life, in
where its memory lies, so a suspect must lose again in new ones.
"""

import math
import statistics
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

from benchmarks.history import Refusal
from benchmarks.history.cases import Case
from benchmarks.history.records import show_progress
from benchmarks.history.worker import Outcome, Worker
from nkern.core import display

LEADS = (4, 8, 8)
"""The lead that ends a case's voting, in the first pass and in each confirmation."""
_WEIGHT_AGAINST = 2  # In the worst noise half of the votes are for a regression, and that must lose.
_MOST_VOTES_PER_LEAD = 10
_COSTS = {"seconds": 1, "bytes": 1, "tokens/s": -1}
"""The power of a figure that is a cost. Shares and FLOP/s are left out, as they follow from a time."""

# On a busy machine, threads that spin make each parallel call last whole time slices, which hides its own cost.
_start = partial(Worker, defaults={"OMP_WAIT_POLICY": "passive"}, rounds=1)


class Verdict(NamedTuple):
    regressed: bool
    ratio: float = math.nan
    """The median of the new cost over the old, if both commits ran."""
    note: str = ""


def costs_among(cases: list[Case]) -> list[Case]:
    """Those that are compared, with an op's processor time after its time."""
    costs = []
    for case in cases:
        if case.method.unit in _COSTS:
            costs.append(case)
        if case.benchmark.endswith(".track_time") and hasattr(case.owner, "processor_time"):
            costs.append(case._replace(benchmark=case.benchmark.replace("track_time", "processor_time")))
    return costs


def judge(old: Callable[[], Outcome], new: Callable[[], Outcome], power: int, limit: float, lead: int) -> Verdict:
    """A case that the new commit fails, or no longer runs, has regressed too."""
    ratios: list[float] = []
    balance = 0
    while -_WEIGHT_AGAINST * lead < balance < lead and len(ratios) < _MOST_VOTES_PER_LEAD * lead:
        before, after = (old(), new()) if len(ratios) % 2 else reversed((new(), old()))
        if before.failed or before.skipped:
            return Verdict(after.failed, note=after.note or before.note)
        if after.failed or after.skipped:
            return Verdict(True, note=after.note)
        ratios.append((after.value / before.value) ** power)
        balance += 1 if ratios[-1] > limit else -_WEIGHT_AGAINST
    return Verdict(balance >= lead, statistics.median(ratios))


def compare(old_tree: Path, new_tree: Path, cases: list[Case], limit: float) -> dict[Case, Verdict]:
    """Each case's last verdict."""
    verdicts: dict[Case, Verdict] = {}
    for lead in LEADS:
        if verdicts:
            print(f"Measuring {len(cases)} again, in new processes", flush=True)
        with _start(old_tree) as old, _start(new_tree) as new:
            for number, case in enumerate(cases, 1):
                show_progress(number, cases)
                measures = partial(old.measure, case), partial(new.measure, case)
                verdicts[case] = judge(*measures, _COSTS[case.method.unit], limit, lead)
        display.progress("")
        if not (cases := [case for case in cases if verdicts[case].regressed]):
            break
    return verdicts


def report(verdicts: dict[Case, Verdict]) -> bool:
    """Print the regressions and a summary, and return whether there were none."""
    regressed = {case: verdict for case, verdict in verdicts.items() if verdict.regressed}
    skipped = [verdict.note for verdict in verdicts.values() if math.isnan(verdict.ratio) and not verdict.regressed]
    if len(skipped) == len(verdicts):
        raise Refusal(f"the older commit runs none of these benchmarks here: {skipped[0]}")
    for case, (_, ratio, note) in regressed.items():
        print(f"failed  {case}\n{note}" if math.isnan(ratio) else f"{ratio - 1:+6.0%}  {case}")
    print(f"{len(verdicts) - len(skipped)} compared, {len(skipped)} skipped, {len(regressed)} regressed")
    return not regressed
