"""What the launches along sequences share."""

from typing import Any

from nkern.core.strides import ceil_div
from nkern.cuda.launch.layouts import matrix, radix
from nkern.cuda.params.scan import SequenceWork
from nkern.cuda.params.views import AccessSpec
from nkern.cuda.runtime.kernel import Block, CudaDevice, calling, launch
from nkern.ir.operand import Operand
from nkern.ir.plan import Plan
from nkern.ir.scan import VarlenBatch
from nkern.jit.arguments import Const

CHANNEL_THREADS = 128


def batch_of(
    spec: AccessSpec, varlen: VarlenBatch, table: Operand | None, count: int, parts: int, threads: int
) -> SequenceWork:
    entries = table and matrix(table, spec._replace(vec=1), (1, 1))
    return SequenceWork(count * parts, radix(parts), Const(threads), entries, radix(max(varlen.length, 1)))


def by_thread(plan: Plan[CudaDevice], template: str, tree: Any, batch: SequenceWork, *early: Operand | None) -> None:
    launch(plan, calling(template, tree, early=early), Block(CHANNEL_THREADS), ceil_div(batch.count, CHANNEL_THREADS))
