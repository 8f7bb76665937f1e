"""Tells a regression from noise.

Two processes, one for each commit, measure a case in turns, so that whatever slows the machine slows both. Each pair
of figures is a vote on whether the change is past the limit, and voting goes on until one side has a clear lead: a
sequential sign test, which spends its time where the doubt is. A process can also be unlucky for all its life, in
where its memory lies, so a suspect must lose again in new ones.
"""

import os
import statistics
from collections.abc import Callable
from functools import partial
from pathlib import Path

from tqdm import tqdm

from benchmarks import Refusal
from benchmarks.history.cases import class_of, job, method_of
from benchmarks.record import Case, Record
from benchmarks.worker import Outcome, Worker

LEADS = (4, 8, 8)
"""The lead that ends a case's voting, in the first pass and in each confirmation."""
_WEIGHT_AGAINST = 2  # In the worst noise half of the votes are for a regression, and that must lose.
_MOST_VOTES_PER_LEAD = 10
_COSTS = {"seconds": 1, "bytes": 1, "tokens/s": -1}
"""The power of a figure that is a cost. Shares and FLOP/s are left out, as they follow from a time."""

# On a busy machine, threads that spin make each parallel call last whole time slices, which hides its own cost.
_ENVIRONMENT = {"OMP_WAIT_POLICY": os.getenv("OMP_WAIT_POLICY", "passive")}


def worker_for(tree: Path) -> Worker:
    return Worker(tree, environment=_ENVIRONMENT)


def costs_among(cases: list[Case]) -> list[Case]:
    """Those that are compared, with an op's processor time after its time."""
    costs = []
    for case in cases:
        if method_of(case).unit in _COSTS:
            costs.append(case)
        if case.benchmark.endswith(".track_time") and hasattr(class_of(case), "processor_time"):
            costs.append(case._replace(benchmark=case.benchmark.replace("track_time", "processor_time")))
    return costs


def judge(old: Callable[[], Outcome], new: Callable[[], Outcome], power: int, limit: float, lead: int) -> Outcome:
    """A verdict, which has failed if the case has regressed, as it has if the new commit no longer runs it.

    If both ran, it has the medians of their figures, and that of the new cost over the old.
    """
    votes: list[tuple[float, float, float]] = []
    balance = 0
    while -_WEIGHT_AGAINST * lead < balance < lead and len(votes) < _MOST_VOTES_PER_LEAD * lead:
        before, after = (old(), new()) if len(votes) % 2 else reversed((new(), old()))
        if before.value is None:
            return Outcome(note=after.note or before.note, failed=after.failed)
        if after.value is None:
            return Outcome(note=after.note, failed=True)
        votes.append((before.value, after.value, ratio := (after.value / before.value) ** power))
        balance += 1 if ratio > limit else -_WEIGHT_AGAINST
    return Outcome(dict(zip(("old", "new", "ratio"), map(statistics.median, zip(*votes)))), failed=balance >= lead)


def compare(old: Worker, new: Worker, cases: list[Case], limit: float, record: Record) -> None:
    """Add each case's verdict to the record."""
    for lead in LEADS:
        if record.outcomes:
            print(f"Measuring {len(cases)} again, in new processes", flush=True)
        with old, new:
            for case in tqdm(cases, leave=False, disable=None):
                measures = (partial(worker.run, job(case, rounds=1)) for worker in (old, new))
                record.add(case, judge(*measures, _COSTS[method_of(case).unit], limit, lead))
        if not (cases := [case for case in cases if record.outcomes[case].failed]):
            break


def report(verdicts: dict[Case, Outcome]) -> bool:
    """Print the regressions and a summary, and return whether there were none."""
    regressed = {case: verdict for case, verdict in verdicts.items() if verdict.failed}
    skipped = [verdict.note for verdict in verdicts.values() if verdict.skipped]
    if len(skipped) == len(verdicts):
        raise Refusal(f"the older commit runs none of these benchmarks here: {skipped[0]}")
    for case, (figures, note, _) in regressed.items():
        print(f"{figures['ratio'] - 1:+6.0%}  {case}" if figures else f"failed  {case}\n{note}")
    print(f"{len(verdicts) - len(skipped)} compared, {len(skipped)} skipped, {len(regressed)} regressed")
    return not regressed
