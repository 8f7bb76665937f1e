"""The launches that append tokens to a paged cache."""

from nkern.core.dtypes import arithmetic
from nkern.core.strides import ceil_div
from nkern.cuda.launch.alignment import widest_vec
from nkern.cuda.launch.attention_layouts import batch_of, tile_count
from nkern.cuda.launch.layouts import matrix, radix, real_spec
from nkern.cuda.params.attention import Appended
from nkern.cuda.params.hardware import VECTOR_BYTES
from nkern.cuda.runtime.kernel import Block, CudaDevice, calling, launch
from nkern.ir.attention import AppendTask
from nkern.ir.operand import Operand
from nkern.ir.plan import Plan
from nkern.jit.arguments import Const

_THREADS = 128


def prepare(plan: Plan[CudaDevice], task: AppendTask) -> None:
    spec, (batches, tokens, *_) = real_spec(plan.device.loader, arithmetic(task.k.dtype)), task.k.shape

    def appended(new: Operand, pool: Operand) -> Appended:
        vec = widest_vec(VECTOR_BYTES // max(new.dtype.itemsize, pool.dtype.itemsize), new.shape[3], new, pool)
        source, target = (matrix(operand, spec._replace(vec=vec), (0, 1)) for operand in (new, pool))
        return Appended(source, target, radix(new.shape[3] // vec), Const(vec))

    batch, tiles = batch_of(spec, task.sequences, tokens, tokens, task.paging), tile_count(task.sequences, tokens, 1)
    is_alone = not task.sequences and tokens == 1
    arrays = appended(task.k, task.k_pages), appended(task.v, task.v_pages)
    tree = batch, radix(tiles), Const(_THREADS), arrays, int(is_alone)
    launch(plan, calling("templates.attention.append.run_append", tree), Block(_THREADS), batches * tiles)
    if not is_alone:
        counting = calling("templates.attention.append.run_count", (batch, task.count, Const(_THREADS)))
        launch(plan, counting, Block(_THREADS), ceil_div(task.count, _THREADS))
