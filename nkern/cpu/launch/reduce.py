"""The launches of reductions down columns, which run as maps."""

from nkern.cpu.launch import map as maps
from nkern.ir.plan import Plan
from nkern.ir.task import ReduceTask


def prepare(plan: Plan, task: ReduceTask) -> None:
    for each in task.maps:
        maps.prepare(plan, each, reduced=each.present[0].extra_axis.size)
