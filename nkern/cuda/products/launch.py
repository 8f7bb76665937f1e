"""Adds the launches of a product to a plan."""

from dataclasses import replace
from typing import Any

from nkern.cuda.kernels import Block, Loader, TensorMap, bound, calling
from nkern.cuda.products import layouts
from nkern.cuda.products.choice import DECODED_ROWS, Choice, choose, decoded_run, lines_of, widest_run
from nkern.cuda.products.layouts import Digits, patch, spread
from nkern.cuda.products.records import BOX, BOX_BYTES, CHUNK_COLUMNS, GROUP, Feed, Queue, Ring, Staging, Stream, Work
from nkern.cuda.records import HOPPER, MAILBOX_BYTES, MAP_BYTES, PAIRS, QUEUED, RUN_BYTES, SINK_BYTES, WARP, Form
from nkern.dtypes import FLOAT32, UINT8
from nkern.jit.arguments import Fixed, Tag
from nkern.plan import Plan
from nkern.products import Product, Weight
from nkern.strides import ceil_div
from nkern.tasks import Launch, Operand, Operands, Task

_BAND_BYTES = 64 << 20  # Of decoded weights.
_EARLY_BYTES = 4 << 20  # Of weights that are fetched before a kernel starts. More delays its first loads.
_WIDEST_TILE = 256
_RING_BYTES = 226 << 10
_MOST_STAGES = 24
_DECODE_THREADS, _DECODE_ROWS = 256, 4

# On the tensor cores, each four neighbouring threads share a row, and each has two neighbouring columns of the sums.
_QUAD_ROWS, _QUAD_COLUMNS = (4, 8, 1), (1, 4, 2)


def multiply(loader: Loader, plan: Plan, product: Product) -> None:
    if product.weight.format != "dense" and product.sizes[0] > DECODED_ROWS:
        _multiply_decoded(loader, plan, product)
        return
    choice = choose(product, loader)
    work = layouts.work(choice, product.y.shape, product.sizes[2])
    prepare, slices = _TEMPLATES[choice.template], work.slices.size
    if slices == 1:
        plan.launch(prepare(loader, product, choice, work))
        return
    y = product.y
    every = plan.scratch((slices, *y.shape), product.arithmetic)
    sums = replace(every.view(y.shape, every.strides[1:]), depth=slices, pitch=every.strides[0])
    plan.launch(prepare(loader, Product(product.x, product.weight, sums), choice, work))
    inputs: Operands = {"slices": sums, "bias": product.bias, "residual": product.residual}
    activation = product.activation or "identity"
    plan.map(Task("products.epilogue.join", y.shape, inputs, {"y": y}, {"parameter": 0.0}, activation))


def decode(loader: Loader, plan: Plan, weight: Weight, y: Operand) -> None:
    lanes, warps = decoded_run(RUN_BYTES // y.dtype.itemsize, weight, y), _DECODE_THREADS // WARP
    choice = Choice("decode", False, warps * _DECODE_ROWS, WARP * lanes, 1, _DECODE_THREADS)
    work, real = (
        layouts.work(choice, (1, 1, *weight.shape), 1),
        Form(FLOAT32.name, FLOAT32.name, loader.capability, lanes),
    )
    tile = choice.rows, choice.columns
    runs = patch([(WARP, warps, _DECODE_ROWS)], [(1, WARP, lanes)], ((row, 0) for row in range(_DECODE_ROWS)))
    tree = work, runs, layouts.weights(weight, real, real, tile), layouts.matrix(y, real, tile)
    plan.launch(bound(loader, calling("products.streamed.run_decode", tree), Block(_DECODE_THREADS), work.count))


def _multiply_decoded(loader: Loader, plan: Plan, product: Product) -> None:
    (columns, depth), dtype = product.weight.shape, product.x.dtype
    pitch = ceil_div(depth, RUN_BYTES) * RUN_BYTES
    band = ceil_div(columns, ceil_div(columns * pitch * dtype.itemsize, _BAND_BYTES))
    band = min(ceil_div(band, _WIDEST_TILE) * _WIDEST_TILE, columns)
    scratch = plan.scratch((band, pitch), dtype).sliced(1, 0, depth)
    for start in range(0, columns, band):
        part = product.band(start, min(start + band, columns))
        values = scratch.sliced(0, 0, part.sizes[1])
        decode(loader, plan, part.weight, values)
        multiply(loader, plan, replace(part, weight=Weight.dense(values.broadcast((1, 1, *values.shape)))))


def _streamed(loader: Loader, product: Product, choice: Choice, work: Work) -> Launch:
    real, form = _forms(loader, product, choice)
    rows, columns, warps = choice.rows, choice.columns, choice.threads // WARP
    across, apart, own = (4, 8, [_QUAD_ROWS]) if choice.paired else (WARP, 1, [])
    piece, row_steps, column_steps = across * choice.lanes, range(0, rows, apart), range(0, columns, apart)
    lanes, size = 1 + choice.paired, product.arithmetic.itemsize
    runs = [(row + lane, column) for column in column_steps for row in row_steps for lane in range(lanes)]
    queue = _queue(product.weight, real, choice)
    warp_bytes = max(rows * columns * size, QUEUED * queue.slot_bytes.value if queue else 0)
    first_wave = min(work.count, choice.least_blocks * loader.multiprocessors)
    stream = Stream(
        rows=spread(own, row_steps),
        columns=spread(own, column_steps),
        depths=spread([(1, across, choice.lanes)]),
        pieces=tuple(Fixed(piece * number) for number in range(choice.pieces)),
        warp_span=Fixed(piece * choice.pieces),
        sums=Tag((real.arithmetic, len(runs) // lanes, lanes)),
        sharers=Fixed(1 if choice.paired else WARP),
        patch=patch([_QUAD_COLUMNS] * choice.paired, own, runs),
        shares=layouts.shared(0, columns * size, real._replace(lanes=1), product.arithmetic, warp_bytes),
        threads=Fixed(choice.threads),
        packing=Fixed(_packing(product.weight)),
        first_wave=first_wave,
        early_bytes=_EARLY_BYTES // (first_wave * columns),
    )
    x = layouts.matrix(product.x, form, (int(rows == 1), piece * choice.pieces))
    weights = layouts.weights(product.weight, form, real, (columns, piece * choice.pieces))
    block = Block(choice.threads, choice.least_blocks, warps * warp_bytes)
    tree = work, stream, queue, x, weights, layouts.epilogue(product, real, 1, columns)[0]
    return bound(
        loader, calling("products.streamed.run_streamed", tree, "products.streamed.fetch_early"), block, work.count
    )


def _packing(weight: Weight) -> int:
    return 2 if weight.format == "nf4" else 1


def _queue(weight: Weight, real: Form, choice: Choice) -> Queue | None:
    if weight.format == "dense" or not choice.paired or choice.lanes != RUN_BYTES * _packing(weight):
        return None
    piece = 4 * RUN_BYTES
    runs = [(row, piece * number) for number in range(choice.pieces) for row in range(0, choice.columns, 8)]
    slot, code_bytes = layouts.shared(0, piece * choice.pieces, real, UINT8), piece * choice.pieces * choice.columns
    # A sink for each of int8's two scales and each eight rows of x. Only Hopper is sure to have room for them.
    sinks = 2 + choice.rows // 8 if weight.format == "int8" and real.capability == HOPPER else 0
    moves = patch([_QUAD_ROWS], [(1, 4, RUN_BYTES)], runs)
    return Queue(slot, Fixed(code_bytes + sinks * SINK_BYTES), moves, Fixed(code_bytes if sinks else 0))


def _tiled(loader: Loader, product: Product, choice: Choice, work: Work) -> Launch:
    real, form = _forms(loader, product, choice)
    rows, columns, span = choice.rows, choice.columns, choice.span
    dtype = product.x.dtype if choice.paired else product.arithmetic
    if choice.paired:  # Two warps by four. Lines of 64 bytes lie in different banks as they are.
        down, along = (4 * WARP, 2, rows // 2), (WARP, 4, columns // 4)
        row_digits, weight_digits, column_digits = [_QUAD_ROWS, down], [_QUAD_ROWS, along], [_QUAD_COLUMNS, along]
        row_steps, column_steps = range(0, rows // 2, 8), range(0, columns // 4, 8)
        depth_digits, step, pitch = [(1, 4, choice.lanes)], 4 * choice.lanes, span * dtype.itemsize
    else:  # Sixteen threads by sixteen. The padding spreads neighbouring rows over the banks.
        row_digits, weight_digits, column_digits = [(16, 16, 1)], [(1, 16, 1)], [(1, 16, 1)]
        row_steps, column_steps = range(0, rows, 16), range(0, columns, 16)
        depth_digits, step, pitch = [], choice.lanes, span * dtype.itemsize + RUN_BYTES

    def staging(operand: Operand, count: int, offset: int, digits: Digits, steps: range) -> Staging:
        lanes, runs = _loading(operand, count, choice, RUN_BYTES // dtype.itemsize)
        loaded = real._replace(lanes=lanes)
        written, read = (layouts.shared(offset, pitch, each, dtype) for each in (loaded, form))
        fragments = patch(digits, depth_digits, ((row, 0) for row in steps))
        return Staging(layouts.matrix(operand, loaded), runs, written, read, fragments)

    x = staging(product.x, rows, 0, row_digits, row_steps)
    weight = staging(product.weight.parts["values"], columns, rows * pitch, weight_digits, column_steps)
    held = 1 + choice.paired
    epilogue, lanes = layouts.epilogue(product, real, held, columns)
    runs = [(row, column + lane) for row in row_steps for column in column_steps for lane in range(0, held, lanes)]
    steps, buffer_bytes = tuple(map(Fixed, range(0, span, step))), (rows + columns) * pitch
    shape, sums = Tag((real.arithmetic, len(runs) * lanes // held, held)), patch(row_digits, column_digits, runs)
    tree = work, x, weight, Fixed(span), steps, Fixed(buffer_bytes), shape, sums, epilogue
    block = Block(choice.threads, choice.least_blocks, 2 * buffer_bytes)
    return bound(loader, calling("products.tiled.run_tiled", tree), block, work.count)


def _loading(operand: Operand, rows: int, choice: Choice, widest: int) -> tuple[int, Any]:
    """The length of the runs and the Patch in which a tile is loaded, with neighbouring threads on neighbours."""
    threads, span = choice.threads, choice.span
    if abs(operand.strides[2]) == operand.dtype.itemsize and operand.access != "contiguous":
        deep = threads // rows
        each = span // deep
        return 1, patch([(1, rows, 1)], [(rows, deep, each)], ((0, k) for k in range(each)))
    lanes = widest_run(min(widest, rows * span // threads), operand.shape[3], operand)
    across = span // lanes
    down = threads // across
    return lanes, patch([(across, down, 1)], [(1, across, lanes)], ((row, 0) for row in range(0, rows, down)))


def _piped(loader: Loader, product: Product, choice: Choice, work: Work) -> Launch:
    real, _ = _forms(loader, product, choice)
    groups, blocks = choice.rows // BOX, min(work.count, loader.multiprocessors)
    # Rows past the end are not even copied. Whatever lies in their place reaches only sums that are not stored.
    x, x_map, x_bytes = _feed(product.x, 0, 0, min(choice.rows, ceil_div(product.sizes[0], 8) * 8))
    weight, weight_map, weight_bytes = _feed(product.weight.parts["values"], 1, x_bytes, choice.columns)
    stage_bytes = x_bytes + weight_bytes
    overrun = max(groups * BOX_BYTES - stage_bytes, 0)
    stages = min((_RING_BYTES - overrun) // stage_bytes, _MOST_STAGES)
    epilogue, lanes = layouts.epilogue(product, real, 2, choice.columns)
    runs = [
        (row, first + lane) for first in range(0, CHUNK_COLUMNS, 8) for row in (0, 8) for lane in range(0, 2, lanes)
    ]
    sums = patch([_QUAD_ROWS, (WARP, groups * GROUP // WARP, 16)], [_QUAD_COLUMNS], runs)
    kind = Tag((product.x.dtype.name, bool(x.transposed.value), bool(weight.transposed.value)))
    ring = Ring(stages, stage_bytes, Fixed(groups), blocks, early_depth=_EARLY_BYTES // (blocks * weight_bytes) * BOX)
    shape = Tag((real.arithmetic, choice.columns // 4, 2))
    block = Block(choice.threads, 1, stages * (stage_bytes + 2 * MAILBOX_BYTES) + overrun)
    tree = work, ring, x, weight, kind, shape, sums, epilogue
    call = calling("products.piped.run_piped", tree, "products.piped.fetch_early")
    return bound(loader, call, block, blocks, x_map, weight_map)


def _feed(operand: Operand, number: int, offset: int, rows: int) -> tuple[Feed, TensorMap, int]:
    """Also the bytes that it takes of each stage."""
    transposed = lines_of(operand) == 2
    order = (2, 3, 1, 0) if transposed else (3, 2, 1, 0)
    sizes = tuple(operand.shape[axis] if operand.strides[axis] else 1 for axis in order)
    # An axis of one may have any stride, but the driver checks it all the same.
    steps = tuple(operand.strides[axis] if size > 1 else RUN_BYTES for axis, size in zip(order, sizes))
    boxes, lines = (ceil_div(rows, BOX), BOX) if transposed else (1, rows)
    feed = Feed(
        Fixed(number * MAP_BYTES), offset, Fixed(boxes), Fixed(transposed), int(sizes[3] > 1), int(sizes[2] > 1)
    )
    tensor_map = TensorMap(operand.slot, operand.offset, sizes, steps[1:], (BOX, lines, 1, 1))
    return feed, tensor_map, boxes * lines * BOX_BYTES // BOX


def _forms(loader: Loader, product: Product, choice: Choice) -> tuple[Form, Form]:
    """A run as real numbers, and as the engine multiplies it."""
    real = Form(product.arithmetic.name, product.arithmetic.name, loader.capability, choice.lanes)
    return real, real._replace(arithmetic=PAIRS[product.x.dtype]) if choice.paired else real


_TEMPLATES = {"streamed": _streamed, "tiled": _tiled, "piped": _piped}
