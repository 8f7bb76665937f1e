"""Tells a regression from noise.

Two processes, one for each commit, measure a case in turns, so that whatever slows the machine slows both. Each pair
of figures is a vote on whether the change is past the limit, and voting goes on until one side has a clear lead: a
sequential sign test, which spends its time where the noise is. A process can also be unlucky for all its life, in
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
from nkern import display

_LEADS = (4, 8, 8)
"""The lead that ends a case's voting, in the first pass and in each confirmation."""
_MOST_VOTES_PER_LEAD = 10
_COSTS = {"seconds": 1, "bytes": 1, "tokens/s": -1}
"""The power of a figure that is a cost. Shares and FLOP/s are left out, as they follow from a time."""


class Verdict(NamedTuple):
    ratio: float
    """The new cost over the old: NaN if they cannot be compared, and infinite if the new commit fails."""
    note: str = ""


def is_compared(case: Case) -> bool:
    return case.method.unit in _COSTS


def judge(old: Callable[[], Outcome], new: Callable[[], Outcome], power: int, limit: float, lead: int) -> Verdict:
    """The median ratio of costs, which is past `limit` if most votes were."""
    ratios: list[float] = []
    balance = 0
    while abs(balance) < lead and len(ratios) < _MOST_VOTES_PER_LEAD * lead:
        before, after = (old(), new()) if len(ratios) % 2 else reversed((new(), old()))
        if after.value is None:
            return Verdict(math.inf, after.note)
        if before.value is None or before.skipped:
            return Verdict(math.nan, before.note)
        if after.skipped:
            return Verdict(math.inf, after.note)
        ratios.append((after.value / before.value) ** power)
        balance += 1 if ratios[-1] > limit else -1
    return Verdict(statistics.median(ratios))


def compare(old_tree: Path, new_tree: Path, cases: list[Case], limit: float) -> dict[Case, Verdict]:
    """Each case's last verdict. Those still past `limit` have regressed."""
    verdicts: dict[Case, Verdict] = {}
    for lead in _LEADS:
        if verdicts:
            print(f"Measuring {len(cases)} again, in new processes", flush=True)
        with Worker(old_tree, rounds=1) as old, Worker(new_tree, rounds=1) as new:
            for number, case in enumerate(cases, 1):
                show_progress(number, cases)
                measures = partial(old.measure, case), partial(new.measure, case)
                verdicts[case] = judge(*measures, _COSTS[case.method.unit], limit, lead)
        display.progress("")
        if not (cases := [case for case in cases if verdicts[case].ratio > limit]):
            break
    return verdicts


def report(verdicts: dict[Case, Verdict], limit: float) -> bool:
    """Print the regressions and a summary, and return whether there were none."""
    regressed = {case: verdict for case, verdict in verdicts.items() if verdict.ratio > limit}
    for case, (ratio, note) in regressed.items():
        print(f"{ratio - 1:+6.0%}  {case}" if math.isfinite(ratio) else f"failed  {case}\n{note}")
    ratios = [verdict.ratio for verdict in verdicts.values() if math.isfinite(verdict.ratio)]
    skipped = sum(math.isnan(verdict.ratio) for verdict in verdicts.values())
    if skipped == len(verdicts):
        reason = next(iter(verdicts.values())).note
        raise Refusal(f"the older commit runs none of these benchmarks here: {reason}")
    print(f"{len(verdicts) - skipped} compared, {skipped} skipped, {len(regressed)} regressed")
    if ratios:
        changes = (f"{ratio - 1:+.1%}" for ratio in (statistics.geometric_mean(ratios), min(ratios), max(ratios)))
        print("Cost changed by {} on average, from {} to {}".format(*changes))
    return not regressed
