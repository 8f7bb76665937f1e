"""The launch of a scan in the template of heads."""

from typing import NamedTuple

from nkern.core.dtypes import FLOAT32, DType
from nkern.core.strides import ceil_div, ceil_power
from nkern.cuda.launch.alignment import widest_vec
from nkern.cuda.launch.layouts import layout, matrix, real_spec, shared
from nkern.cuda.launch.sequences import batch_of
from nkern.cuda.params.hardware import HOPPER, REGISTERS, WARP
from nkern.cuda.params.layout import Matrix
from nkern.cuda.params.scan import CHUNK, Head, HeadInput, Segments, Share, States
from nkern.cuda.params.views import AccessSpec
from nkern.cuda.runtime.kernel import Block, CudaDevice, Loader, calling, launch, shared_room
from nkern.ir.operand import Operand
from nkern.ir.plan import Plan
from nkern.ir.scan import VarlenBatch
from nkern.jit.arguments import Const, Function, Tag, activation_of

_LEAST_HEAD = 32  # Smaller ones are padded to this, which fills a warp.
_LONG = 64  # Tokens in a sequence, from which its steps take longer than moving its state.
_NEVER = 1 << 30  # Tokens.
_CROWD = 4  # Blocks on a multiprocessor. With more, they share the GPU evenly enough.


class Tiling(NamedTuple):
    """A thread's keys and values of a head's state, and the blocks that share that."""

    keys: int = 8
    values: int = 4
    splits: int = 1
    unrolled: int = 0
    registers: int = 128


_SPLIT = {64: Tiling(8, 2, 2, 8, 255)}
"""For too few heads to fill the GPU, and too many for segments to pay."""
_WIDE = {64: Tiling(16, 4, 1, 2, 255)}
"""For many: it has fewer threads, which spend less on their sums. Unrolled further, it waits for its instructions."""


def padded_size(size: int) -> int:
    return max(ceil_power(size), _LEAST_HEAD)


def tiling_for(loader: Loader, varlen: VarlenBatch, heads: int, padded: int, dtype: DType, segment: int) -> Tiling:
    if dtype != FLOAT32 or varlen.tokens < _LONG * varlen.count:
        return Tiling()
    return (_WIDE if segment or varlen.count * heads > loader.multiprocessors else _SPLIT).get(padded, Tiling())


def scan_heads(
    plan: Plan[CudaDevice], kernel: str, varlen: VarlenBatch, inputs: dict[str, Operand], outputs: list[Operand],
    states: States, *, backwards: bool = False, interval: int = 0, segment: int = 0,
) -> None:  # fmt: skip
    """`states` holds Operands, and `interval` is the tokens between its checkpoints.

    If a `segment` has tokens, each of those is scanned by itself, and has its own entry of the states.
    """
    loader, dtype = plan.device.loader, states.first.dtype
    _, heads, size, _ = states.first.shape
    count, padded = varlen.chunks(segment) if segment else varlen.count, padded_size(size)
    tiling, row_bytes = tiling_for(loader, varlen, heads, padded, dtype, segment), padded * dtype.itemsize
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
        steps=tuple(map(Const, range(tiling.unrolled))) or None,
        backwards=Const(backwards),
        interval=Const(interval if states.checkpoints else _NEVER),
        buffer_bytes=Const(len(inputs) * chunk * row_bytes),
    )

    def head_input(number: int, name: str) -> HeadInput:
        by_value = name in ("v", "grad")
        vec, reader = (min(values, 4), "by_value") if by_value else (4, "by_key")
        written, read = (
            shared(number * chunk * row_bytes, row_bytes, spec._replace(vec=each), dtype) for each in (loaded, vec)
        )
        terms, steps = (value_terms, range(0, values, vec)) if by_value else (key_terms, fours)
        own = Share(read, layout([], terms, ((0, step) for step in steps)))
        source = by_head(inputs[name], spec, loaded, padded)
        return HeadInput(source, written, own, Function(f"templates.heads.{reader}"), transform_of(name))

    def output(number: int, operand: Operand) -> Share:
        vec = widest_vec(min(values, 4), size, operand)
        own = layout([], value_terms, ((0, j) for j in range(0, values, vec)))
        return Share(by_head(operand, spec, vec, padded), own, Const(number))

    def state(operand: Operand) -> Share:
        vec = widest_vec(min(values, 4), size, operand)
        places = ((four + key, j) for four in fours for key in range(4) for j in range(0, values, vec))
        return Share(matrix(operand, spec._replace(vec=vec), (padded, padded)), layout(key_terms, value_terms, places))

    batch = batch_of(spec, varlen, varlen.table, count, heads, threads)
    first, last, checkpoints = (operand and state(operand) for operand in states[:3])
    tree = (
        batch,
        Segments(varlen.count, segment) if segment else None,
        head,
        Function(f"kernels.time_mix.{kernel}"),
        tuple(head_input(*entry) for entry in enumerate(inputs)),
        States(first, last, checkpoints, states.diagonal),
        tuple(output(*entry) for entry in enumerate(outputs)),
    )
    resident = max(REGISTERS * 4 // (tiling.registers * threads * dtype.itemsize), 1)
    blocks, nbytes = batch.count * tiling.splits, 2 * head.buffer_bytes.value
    if segment or tiling != Tiling():
        nbytes = spread(loader, blocks, nbytes)
    call = calling("templates.heads.run_heads", tree, early=[states.first])
    launch(plan, call, Block(threads, resident, nbytes), blocks)


def spread(loader: Loader, blocks: int, nbytes: int) -> int:
    """Enough shared memory to spread blocks evenly. PDL would crowd them onto the first idle multiprocessors."""
    each = ceil_div(blocks, loader.multiprocessors)
    return max(shared_room(HOPPER) // each, nbytes) if loader.capability == HOPPER and each <= _CROWD else nbytes


def by_head(operand: Operand, spec: AccessSpec, vec: int, width: int) -> Matrix:
    """With tokens for rows. Its columns are masked unless they are a multiple of `width`."""
    return matrix(operand.permuted([1, 0, 2]), spec._replace(vec=vec), (1, width))


def transform_of(name: str) -> Function:
    return Function("kernels.time_mix.factor") if name == "log_decay" else activation_of(None)
