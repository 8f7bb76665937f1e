"""The launch of a scan in the template of heads."""

from typing import NamedTuple

from nkern.core.dtypes import FLOAT32, DType
from nkern.core.strides import ceil_power
from nkern.cuda.launch.layouts import layout, matrix, shared
from nkern.cuda.launch.matmul_tuning import widest_vec
from nkern.cuda.launch.sequences import batch_of, real_spec
from nkern.cuda.params.hardware import HOPPER, WARP
from nkern.cuda.params.layout import Matrix
from nkern.cuda.params.scan import CHUNK, Head, HeadInput, Share, States
from nkern.cuda.params.views import AccessSpec
from nkern.cuda.runtime.kernel import Block, CudaDevice, Loader, calling, launch, shared_room
from nkern.ir.operand import Operand
from nkern.ir.plan import Plan
from nkern.ir.scan import VarlenBatch
from nkern.jit.arguments import Const, Function, Tag, activation_of

_LEAST_HEAD = 32  # Smaller ones are padded to this, which fills a warp.
_LONG = 64  # Tokens in a sequence, from which its steps take longer than moving its state.


class Tiling(NamedTuple):
    """A thread's keys and values of a head's state, and the blocks that share that."""

    keys: int = 8
    values: int = 4
    splits: int = 1
    unrolled: bool = False
    registers: int = 128


_SPLIT = {64: Tiling(8, 2, 2, True, 255)}
"""For too few heads to fill the GPU. Splitting time instead would take two more scans, to find each split's start."""
_WIDE = {64: Tiling(16, 4, 1, True, 255)}
"""For many: it has fewer threads, which spend less on their sums."""


def tiling_for(loader: Loader, varlen: VarlenBatch, heads: int, padded: int, dtype: DType) -> Tiling:
    if dtype != FLOAT32 or varlen.tokens < _LONG * varlen.count:
        return Tiling()
    blocks, processors = varlen.count * heads, loader.multiprocessors
    return (_SPLIT if blocks <= processors else _WIDE if blocks > 2 * processors else {}).get(padded, Tiling())


def scan_heads(
    plan: Plan[CudaDevice], kernel: str, varlen: VarlenBatch, inputs: dict[str, Operand], outputs: list[Operand],
    states: States, *, backwards: bool = False, interval: int = 1 << 30,
) -> None:  # fmt: skip
    """The first input goes along the values, and the others along the keys. `states` holds Operands.

    `interval` is the tokens between its checkpoints.
    """
    loader, dtype = plan.device.loader, states.first.dtype
    _, heads, size, _ = states.first.shape
    padded = max(ceil_power(size), _LEAST_HEAD)
    tiling, row_bytes = tiling_for(loader, varlen, heads, padded, dtype), padded * dtype.itemsize
    key_lanes, columns, values = padded // tiling.keys, padded // tiling.splits, tiling.values
    value_lanes, threads, spec = WARP // key_lanes, key_lanes * columns // values, real_spec(loader, dtype, 4)
    # Neighbours have the same keys, which halves what shared memory must deliver. Keys come in fours, bank by bank.
    key_terms, fours = [(value_lanes, key_lanes, 4)], range(0, padded, 4 * key_lanes)
    value_terms = [(1, value_lanes, values), (WARP, threads // WARP, value_lanes * values)]
    # Shared memory holds two chunks. Half of the usual tokens fit on any GPU, even for heads of 128 in float64.
    chunk = CHUNK if 2 * CHUNK * len(inputs) * row_bytes <= shared_room(loader.capability) else CHUNK // 2
    loaded = widest_vec(min(chunk * padded // threads, 4), size, *inputs.values())
    across = min(padded // loaded, threads)
    down = threads // across
    vectors = ((token, column) for token in range(0, chunk, down) for column in range(0, padded, across * loaded))
    head = Head(
        chunk=layout([(across, down, 1)], [(1, across, loaded)], vectors),
        values=Tag((dtype.name, tiling.keys, values)),
        value_lanes=Const(value_lanes),
        splits=Const(tiling.splits),
        columns=Const(columns),
        tokens=Const(chunk),
        steps=tuple(map(Const, range(chunk)[:: -1 if backwards else 1])) if tiling.unrolled else None,
        backwards=Const(backwards),
        interval=Const(interval),
        buffer_bytes=Const(len(inputs) * chunk * row_bytes),
    )

    def head_input(number: int, name: str) -> HeadInput:
        vec = 4 if number else min(values, 4)
        written, read = (
            shared(number * chunk * row_bytes, row_bytes, spec._replace(vec=each), dtype) for each in (loaded, vec)
        )
        terms, steps = (key_terms, fours) if number else (value_terms, range(0, values, vec))
        own = Share(read, layout([], terms, ((0, step) for step in steps)))
        return HeadInput(by_head(inputs[name], spec, loaded, padded), written, own, transform_of(name))

    def output(number: int, operand: Operand) -> Share:
        vec = widest_vec(min(values, 4), size, operand)
        own = layout([], value_terms, ((0, j) for j in range(0, values, vec)))
        return Share(by_head(operand, spec, vec, padded), own, Const(number))

    def state(operand: Operand) -> Share:
        vec = widest_vec(min(values, 4), size, operand)
        places = ((four + key, j) for four in fours for key in range(4) for j in range(0, values, vec))
        return Share(matrix(operand, spec._replace(vec=vec), (padded, padded)), layout(key_terms, value_terms, places))

    batch = batch_of(spec, varlen, varlen.table, varlen.count, heads, threads)
    tree = (
        batch,
        head,
        Function(f"kernels.time_mix.{kernel}"),
        tuple(head_input(*entry) for entry in enumerate(inputs)),
        States(*(operand and state(operand) for operand in states)),
        tuple(output(*entry) for entry in enumerate(outputs)),
    )
    resident = max((1 << 16) * 4 // (tiling.registers * threads * dtype.itemsize), 1)
    blocks, nbytes = batch.count * tiling.splits, 2 * head.buffer_bytes.value
    if tiling.splits > 1 and blocks <= loader.multiprocessors and loader.capability >= HOPPER:
        nbytes = shared_room(loader.capability)  # Or PDL would start two blocks on each multiprocessor that is idle.
    call = calling("templates.heads.run_heads", tree, early=[states.first])
    launch(plan, call, Block(threads, resident, nbytes), blocks)


def by_head(operand: Operand, spec: AccessSpec, vec: int, width: int) -> Matrix:
    """With tokens for rows. Its columns are masked unless they are a multiple of `width`."""
    return matrix(operand.permuted([1, 0, 2]), spec._replace(vec=vec), (1, width))


def transform_of(name: str) -> Function:
    return Function("kernels.time_mix.factor") if name == "log_decay" else activation_of(None)
