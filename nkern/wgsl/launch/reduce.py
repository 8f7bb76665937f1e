"""Steps for reductions down columns, which run as maps."""

from nkern.core import symbolic
from nkern.core.strides import ceil_div, ceil_power
from nkern.ir.plan import Plan
from nkern.ir.task import LONGEST_CHAIN, MapTask, ReduceTask
from nkern.wgsl.launch.map import steps
from nkern.wgsl.params.steps import QUAD
from nkern.wgsl.runtime.adapter import MOST_THREADS
from nkern.wgsl.runtime.gpu import WebGpu

_IN_FLIGHT = 8  # Entries that a thread loads at once.


def prepare(plan: Plan[WebGpu], task: ReduceTask) -> None:
    """A thread takes one quad: it has loads enough in flight, and there are few columns to share out."""
    gpu, constants = plan.device, {"quads": 1, "in_flight": _IN_FLIGHT}
    gpu.launch(plan, [step for each in task.maps for step in steps(each, gpu, constants, _across(each, gpu))])


def _across(task: MapTask, gpu: WebGpu) -> int:
    x = task.inputs["x"]
    assert x
    quads = task.rows * ceil_div(task.width, QUAD)
    return symbolic.apply(_quads_across, x.extra_axis.size, quads, gpu.tuning.summing_threads)


def _quads_across(depth: int, quads: int, filling: int) -> int:
    """Of one workgroup. Threads share a quad's entries while the device has some to spare."""
    sharers = max(min(ceil_div(depth, _IN_FLIGHT), filling // quads), ceil_div(depth, LONGEST_CHAIN), 1)
    return max(MOST_THREADS // ceil_power(sharers), 1)
