"""Steps for reductions down columns, which run as maps."""

from nkern.ir.plan import Plan
from nkern.ir.task import ReduceTask
from nkern.wgsl.launch.map import steps
from nkern.wgsl.runtime.gpu import WebGpu


def prepare(plan: Plan[WebGpu], task: ReduceTask) -> None:
    """A thread takes one quad: it has loads enough in flight, and there are few columns to share out."""
    plan.device.launch(plan, [step for each in task.maps for step in steps(each, plan.device, quads=1)])
