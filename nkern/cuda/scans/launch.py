"""The launches of token shifts, time mixes and sampling."""

import math
from typing import Any

from nkern.cuda.kernels import Block, Loader, bound, calling, shared_room
from nkern.cuda.products.choice import widest_run
from nkern.cuda.products.layouts import matrix, patch, radix, shared, spread
from nkern.cuda.products.records import Matrix
from nkern.cuda.records import RUN_BYTES, WARP, Form
from nkern.cuda.scans.records import CHUNK, DIGIT_BITS, DRAWN_RUNS, KEYS, VALUES, Batch, Draw, Head, Vector
from nkern.dtypes import DType
from nkern.jit.arguments import Fixed, Function, Real, Tag
from nkern.scans import Packing, Sampling, Scan, Shift
from nkern.strides import ceil_div, ceil_power
from nkern.tasks import Launch, Operand

_CHANNEL_THREADS = 128
_LEAST_HEAD = 32  # Smaller ones are padded to this, which fills a warp.
_DRAW_THREADS = 1024


def shift(loader: Loader, shift: Shift) -> Launch:
    (tokens, width), operands = shift.x.shape, (shift.x, shift.state, shift.mix, shift.y)
    lanes = widest_run(RUN_BYTES // shift.x.dtype.itemsize, width, *operands)
    form = _form(loader, shift.state.dtype, lanes)
    x, state = (matrix(operand, form, (1, 1)) for operand in operands[:2])
    mix, y = (operand and matrix(operand.permuted([1, 0, 2]), form, (1, 1)) for operand in operands[2:])
    batch = _batch(form, shift.packing, shift.packing.marks, tokens, width // lanes, _CHANNEL_THREADS)
    shifts = Tag(tuple(range(shift.y.shape[0] if shift.y else 0)))
    tree = batch, Fixed(lanes), x, state, mix, y, shifts, Fixed(shift.update)
    return _by_thread(loader, "scans.channels.token_shift", tree, batch, shift.mix, shift.state)


def scan(loader: Loader, scan: Scan) -> Launch:
    return _channels(loader, scan) if scan.version == 4 else _heads(loader, scan)


def sample(loader: Loader, sampling: Sampling) -> Launch:
    (rows, vocabulary), dtype = sampling.logits.shape, sampling.uniform.dtype
    threads = min(max(ceil_power(vocabulary) // DRAWN_RUNS, WARP), _DRAW_THREADS * 4 // dtype.itemsize)
    form, digits = _form(loader, dtype, 1), tuple(range(1, 2**DIGIT_BITS + 1))
    draw = Draw(
        logits=matrix(sampling.logits, form, (1, 0)),
        columns=spread([(1, threads, 1)], range(0, threads * DRAWN_RUNS, threads)),
        span=Fixed(threads * DRAWN_RUNS),
        shares=shared(0, len(digits) * dtype.itemsize, form, dtype),
        warps=Fixed(threads // WARP),
        digits=Tag(digits),
    )
    uniform, tokens = (matrix(operand.unsqueezed(), form, (1, 1)) for operand in (sampling.uniform, sampling.tokens))
    sharpness = Real(1 / sampling.temperature if sampling.temperature else math.inf, dtype)
    # A mass is at most 1, so its two highest bits are 0.
    mass_bits = 8 * dtype.itemsize - 2 if sampling.temperature and sampling.top_p < 1 else 0
    token_bits = ceil_div((vocabulary - 1).bit_length(), DIGIT_BITS) * DIGIT_BITS
    tree = draw, uniform, tokens, sharpness, Real(sampling.top_p, dtype), mass_bits, token_bits
    block = Block(threads, shared_bytes=threads // WARP * len(digits) * dtype.itemsize)
    return bound(loader, calling("scans.sample.sample", tree), block, rows)


def _channels(loader: Loader, scan: Scan) -> Launch:
    form = _form(loader, scan.arithmetic, 1)
    r, k, v, *constant = (matrix(operand, form, (1, 1)) for operand in scan.inputs.values())
    state = matrix(scan.state.split(1, 1, 3), form, (1, 1))
    state = state._replace(jumps=(state.jumps[0], Fixed(0), Fixed(0)))
    batch = _batch(form, scan.packing, scan.packing.table, scan.packing.count, scan.y.shape[1], _CHANNEL_THREADS)
    tree = batch, tuple(map(Fixed, range(CHUNK))), (r, k, v), tuple(constant), state, matrix(scan.y, form, (1, 1))
    return _by_thread(loader, "scans.channels.time_mix_v4", tree, batch, scan.state)


def _heads(loader: Loader, scan: Scan) -> Launch:
    (_, heads, size), dtype = scan.y.shape, scan.arithmetic
    padded = max(ceil_power(size), _LEAST_HEAD)
    sharers, quads, row_bytes = padded // KEYS, padded // VALUES, padded * dtype.itemsize
    threads, form = sharers * quads, _form(loader, dtype, VALUES)
    # A thread's keys come in fours, and its neighbours' lie beside them, in other banks.
    key_digits, value_digits, fours = [(1, sharers, 4)], [(sharers, quads, VALUES)], range(0, padded, 4 * sharers)
    chunk = _chunk(loader, len(scan.inputs) * row_bytes)
    loaded = widest_run(min(chunk * padded // threads, 4), size, *scan.inputs.values())
    across = min(padded // loaded, threads)
    down = threads // across
    state_lanes, y_lanes = (widest_run(VALUES, size, operand) for operand in (scan.state, scan.y))
    keys = [four + key for four in fours for key in range(4)]
    head = Head(
        chunk=patch([(across, down, 1)], [(1, across, loaded)], ((token, 0) for token in range(0, chunk, down))),
        state=patch(key_digits, value_digits, ((key, j) for key in keys for j in range(0, VALUES, state_lanes))),
        y=patch([], value_digits, ((0, j) for j in range(0, VALUES, y_lanes))),
        sharers=Fixed(sharers),
        tokens=Fixed(chunk),
        buffer_bytes=Fixed(len(scan.inputs) * chunk * row_bytes),
    )

    def by_head(operand: Operand, lanes: int) -> Matrix:
        return matrix(operand.permuted([1, 0, 2]), form._replace(lanes=lanes), (1, padded))

    def vector(number: int, name: str) -> Vector:
        forms = form._replace(lanes=loaded), form
        written, read = (shared(number * chunk * row_bytes, row_bytes, each, dtype) for each in forms)
        own = patch([], value_digits, [(0, 0)]) if name == "v" else patch([], key_digits, ((0, key) for key in fours))
        transform = Function("scans.heads.factor" if name == "log_decay" else "activation.identity")
        return Vector(by_head(scan.inputs[name], loaded), written, read, own, transform)

    vectors = tuple(vector(*entry) for entry in enumerate(sorted(scan.inputs, key=lambda name: name != "v")))
    batch = _batch(form, scan.packing, scan.packing.table, scan.packing.count, heads, threads)
    state = matrix(scan.state, form._replace(lanes=state_lanes), (padded, padded))
    tree = batch, head, Function(f"scans.heads.time_mix_v{scan.version}"), vectors, state, by_head(scan.y, y_lanes)
    block = Block(threads, max(512 * 4 // (threads * dtype.itemsize), 1), 2 * head.buffer_bytes.value)
    return bound(loader, calling("scans.heads.run_heads", tree, early=[scan.state]), block, batch.count)


def _chunk(loader: Loader, token_bytes: int) -> int:
    """Shared memory holds two. Half as many tokens fit on any GPU, even for heads of 128 in float64."""
    return CHUNK if 2 * CHUNK * token_bytes <= shared_room(loader.capability) else CHUNK // 2


def _batch(form: Form, packing: Packing, table: Operand | None, count: int, parts: int, threads: int) -> Batch:
    entries = table and matrix(table, form._replace(lanes=1), (1, 1))
    return Batch(count * parts, radix(parts), Fixed(threads), entries, radix(max(packing.length, 1)))


def _form(loader: Loader, arithmetic: DType, lanes: int) -> Form:
    return Form(arithmetic.name, arithmetic.name, loader.capability, lanes)


def _by_thread(loader: Loader, template: str, tree: Any, batch: Batch, *early: Operand | None) -> Launch:
    return bound(
        loader, calling(template, tree, early=early), Block(_CHANNEL_THREADS), ceil_div(batch.count, _CHANNEL_THREADS)
    )
