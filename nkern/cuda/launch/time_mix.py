"""The launches of the time mixes."""

from nkern.core.strides import ceil_power
from nkern.cuda.launch.layouts import layout, matrix, shared
from nkern.cuda.launch.matmul_tuning import widest_vec
from nkern.cuda.launch.sequences import CHANNEL_THREADS, batch_of, by_thread, real_spec
from nkern.cuda.params.layout import Matrix
from nkern.cuda.params.scan import CHUNK, KEYS, VALUES, Head, HeadInput
from nkern.cuda.runtime.kernel import Block, CudaDevice, Loader, calling, launch, shared_room
from nkern.ir.operand import Operand
from nkern.ir.plan import Plan
from nkern.ir.scan import TimeMixTask
from nkern.jit.arguments import Const, Function, activation_of

_LEAST_HEAD = 32  # Smaller ones are padded to this, which fills a warp.


def prepare(plan: Plan[CudaDevice], scan: TimeMixTask) -> None:
    (_channels if scan.version == 4 else _heads)(plan, scan)


def _channels(plan: Plan[CudaDevice], scan: TimeMixTask) -> None:
    loader = plan.device.loader
    spec = real_spec(loader, scan.arithmetic, 1)
    r, k, v, *constant = (matrix(operand, spec, (1, 1)) for operand in scan.inputs.values())
    state = matrix(scan.state.split(1, 1, 3), spec, (1, 1))
    state = state._replace(jumps=(state.jumps[0], Const(0), Const(0)))
    batch = batch_of(spec, scan.varlen, scan.varlen.table, scan.varlen.count, scan.y.shape[1], CHANNEL_THREADS)
    tree = batch, tuple(map(Const, range(CHUNK))), (r, k, v), tuple(constant), state, matrix(scan.y, spec, (1, 1))
    by_thread(plan, "kernels.time_mix.time_mix_v4", tree, batch, scan.state)


def _heads(plan: Plan[CudaDevice], scan: TimeMixTask) -> None:
    loader = plan.device.loader
    (_, heads, size), dtype = scan.y.shape, scan.arithmetic
    padded = max(ceil_power(size), _LEAST_HEAD)
    reduce_width, quads, row_bytes = padded // KEYS, padded // VALUES, padded * dtype.itemsize
    threads, spec = reduce_width * quads, real_spec(loader, dtype, VALUES)
    # A thread's keys come in fours, and its neighbours' lie beside them, in other banks.
    key_terms, value_terms, fours = (
        [(1, reduce_width, 4)],
        [(reduce_width, quads, VALUES)],
        range(0, padded, 4 * reduce_width),
    )
    chunk = _chunk(loader, len(scan.inputs) * row_bytes)
    loaded = widest_vec(min(chunk * padded // threads, 4), size, *scan.inputs.values())
    across = min(padded // loaded, threads)
    down = threads // across
    state_vec, y_vec = (widest_vec(VALUES, size, operand) for operand in (scan.state, scan.y))
    keys = [four + key for four in fours for key in range(4)]
    head = Head(
        chunk=layout([(across, down, 1)], [(1, across, loaded)], ((token, 0) for token in range(0, chunk, down))),
        state=layout(key_terms, value_terms, ((key, j) for key in keys for j in range(0, VALUES, state_vec))),
        y=layout([], value_terms, ((0, j) for j in range(0, VALUES, y_vec))),
        reduce_width=Const(reduce_width),
        tokens=Const(chunk),
        buffer_bytes=Const(len(scan.inputs) * chunk * row_bytes),
    )

    def by_head(operand: Operand, vec: int) -> Matrix:
        return matrix(operand.permuted([1, 0, 2]), spec._replace(vec=vec), (1, padded))

    def head_input(number: int, name: str) -> HeadInput:
        specs = spec._replace(vec=loaded), spec
        written, read = (shared(number * chunk * row_bytes, row_bytes, each, dtype) for each in specs)
        own = layout([], value_terms, [(0, 0)]) if name == "v" else layout([], key_terms, ((0, key) for key in fours))
        transform = Function("kernels.time_mix.factor") if name == "log_decay" else activation_of(None)
        return HeadInput(by_head(scan.inputs[name], loaded), written, read, own, transform)

    inputs = tuple(head_input(*entry) for entry in enumerate(sorted(scan.inputs, key=lambda name: name != "v")))
    batch = batch_of(spec, scan.varlen, scan.varlen.table, scan.varlen.count, heads, threads)
    state = matrix(scan.state, spec._replace(vec=state_vec), (padded, padded))
    tree = batch, head, Function(f"kernels.time_mix.time_mix_v{scan.version}"), inputs, state, by_head(scan.y, y_vec)
    block = Block(threads, max(512 * 4 // (threads * dtype.itemsize), 1), 2 * head.buffer_bytes.value)
    launch(plan, calling("templates.heads.run_heads", tree, early=[scan.state]), block, batch.count)


def _chunk(loader: Loader, token_bytes: int) -> int:
    """Shared memory holds two. Half as many tokens fit on any GPU, even for heads of 128 in float64."""
    return CHUNK if 2 * CHUNK * token_bytes <= shared_room(loader.capability) else CHUNK // 2
