"""Steps that write out a quantised matrix."""

from nkern.core.strides import ceil_div
from nkern.ir.matmul import DequantTask
from nkern.ir.operand import Operands
from nkern.ir.plan import Plan
from nkern.wgsl.launch import factors
from nkern.wgsl.launch.factors import WEIGHT_AXES, Factor, K, N, decoder_constants, weight_sizes
from nkern.wgsl.params.steps import QUAD, Step
from nkern.wgsl.runtime.adapter import MOST_THREADS
from nkern.wgsl.runtime.gpu import WebGpu


def prepare(plan: Plan[WebGpu], task: DequantTask) -> None:
    weight, y = task.weight, task.y
    parts, result = factors.of_weight(weight), Factor(y.batched(), WEIGHT_AXES)
    whole = (1, 1, 1, *weight.shape)
    steps = []
    for box in factors.boxes(whole, factors.fitted(whole, parts | {"y": result}, plan.device.max_binding_size)):
        shape = rows, columns = box[N].size, box[K].size
        constants = decoder_constants(weight) | {"threads": MOST_THREADS, "quads": 1}
        inputs: Operands = {name: part.part(box) for name, part in parts.items()}
        outputs: Operands = {"y": result.part(box).view(shape, y.strides)}
        workgroups = ceil_div(rows * ceil_div(columns, QUAD), MOST_THREADS)
        vecs = {name: part.vec(box, QUAD) for name, part in parts.items()}
        steps.append(
            Step("dequant", constants, shape, inputs, outputs, weight_sizes(weight, box), workgroups, vecs=vecs)
        )
    plan.device.launch(plan, steps)
