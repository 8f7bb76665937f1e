"""The launch that writes out a quantised matrix."""

from nkern.core.dtypes import FLOAT32
from nkern.cuda.launch import layouts, weights
from nkern.cuda.launch.layouts import layout, real_spec
from nkern.cuda.launch.matmul_tuning import Choice, decoded_vec
from nkern.cuda.params.hardware import VECTOR_BYTES, WARP
from nkern.cuda.runtime.kernel import Block, CudaDevice, calling, launch
from nkern.ir.matmul import DequantTask
from nkern.ir.plan import Plan

_DECODE_THREADS, _DECODE_ROWS = 256, 4


def prepare(plan: Plan[CudaDevice], task: DequantTask) -> None:
    loader, weight, y = plan.device.loader, task.weight, task.y
    vec, warps = decoded_vec(VECTOR_BYTES // y.dtype.itemsize, weight, y), _DECODE_THREADS // WARP
    choice = Choice("dequant", False, warps * _DECODE_ROWS, WARP * vec, 1, _DECODE_THREADS)
    scheduler, real = layouts.scheduler(choice, (1, 1, *weight.shape), 1), real_spec(loader, FLOAT32, vec)
    tile = choice.rows, choice.columns
    vectors = layout([(WARP, warps, _DECODE_ROWS)], [(1, WARP, vec)], ((row, 0) for row in range(_DECODE_ROWS)))
    tree = scheduler, vectors, weights.in_place(weight, real, real, tile), layouts.matrix(y, real, tile)
    launch(plan, calling("templates.dequant.run_dequant", tree), Block(_DECODE_THREADS), scheduler.count)
