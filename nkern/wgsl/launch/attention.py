"""Steps for attention. In a packed batch with paging, each sequence takes the shader that suits its length."""

from collections.abc import Iterator
from dataclasses import replace

from nkern.core import symbolic
from nkern.core.dtypes import FLOAT32
from nkern.core.strides import ceil_div
from nkern.ir.attention import AttentionTask
from nkern.ir.operand import Operands
from nkern.ir.plan import Plan
from nkern.wgsl.launch.heads import TERMS, Batch, check_turns, in_time, pieces, tiled
from nkern.wgsl.params import work
from nkern.wgsl.params.steps import QUAD, Step
from nkern.wgsl.runtime.gpu import WebGpu

_FEW_ROWS = 16  # A row is a query and one head of a group.
_MOST_SPLITS = 128


def prepare(plan: Plan[WebGpu], task: AttentionTask) -> None:
    arrays: Operands = {"q": task.q, "k": task.k, "v": task.v, "y": task.y, "lse": task.lse and task.lse.unsqueezed()}
    rows = task.q.shape[1] * task.group
    decodes = rows <= _FEW_ROWS or bool(task.sequences and task.paging)
    for batch in pieces(plan, Batch.scored(arrays, task.sequences, task.paging, task.scores), "y lse"):
        few_rows = symbolic.apply(min, rows, _FEW_ROWS)
        steps = list(_decoding(plan, batch, few_rows)) if decodes else []
        if rows > _FEW_ROWS or not steps:
            steps += tiled(plan, batch, "y", "q k v", few_rows if steps else 0)
        plan.device.launch(plan, steps)


def _decoding(plan: Plan[WebGpu], batch: Batch, few_rows: int) -> Iterator[Step]:
    """None, if there are so many sequences that their partial results would outgrow a binding."""
    numbers, width = batch.numbers, QUAD + TERMS * batch.turns[1]
    heads, tiles = numbers["count"] * numbers["kv_heads"], ceil_div(few_rows, QUAD)
    splits = symbolic.apply(_splits, plan.device.tuning.decoding_groups, heads * tiles)
    if heads * few_rows * splits * width * FLOAT32.itemsize > plan.device.max_binding_size:
        return
    partials: Operands = {"partials": plan.scratch((heads * few_rows * splits, width), FLOAT32)}
    numbers |= {"few_rows": few_rows, "splits": splits, "tiles": tiles}
    keys = ceil_div(symbolic.apply(min, batch.most_keys, numbers["before"] + numbers["after"] + few_rows), splits)
    check_turns(plan, keys, 2)

    inputs = batch.operands("q k v mask shift sequences table lengths")
    fills_turns = all(numbers[size] % TERMS == 0 for size in ("size", "value_size"))
    step = batch.step("decode", inputs, partials, heads * tiles * splits, fills_turns=fills_turns)
    yield from in_time(plan, replace(step, numbers=numbers), keys * TERMS * sum(batch.turns) * work.ELEMENT)
    inputs = partials | batch.operands("sequences lengths")
    yield replace(batch.step("merge", inputs, batch.operands("y lse"), heads * few_rows, turns=0), numbers=numbers)


def _splits(wanted: int, groups: int) -> int:
    return min(max(wanted // groups, 1), _MOST_SPLITS)
