"""Steps for the product templates: which one a shape takes, and how its sums are split along K."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

from nkern import strides
from nkern.dtypes import FLOAT32
from nkern.plan import Plan
from nkern.products import NF4_LEVELS, Product, Weight
from nkern.strides import Shape, ceil_div, ceil_power
from nkern.tasks import Operand, Operands, Task
from nkern.wgsl import factors, windows, work
from nkern.wgsl.adapter import MOST_BUFFERS, MOST_THREADS, WORKGROUP_BYTES
from nkern.wgsl.factors import BATCHES, HEADS, WEIGHT_AXES, X_AXES, Y_AXES, Box, Factor, Factors, K, M, N
from nkern.wgsl.launch import Runtime
from nkern.wgsl.steps import QUAD, Step
from nkern.wgsl.tuning import Tuning

# Of one sum in one launch. Mesa 22's software driver silently leaves a thread's loops after 65535 turns in all,
# and a longer chain of float32 additions would drift.
_MOST_TERMS = 1 << 14
_MOST_SPLITS = 64
_PARTIAL_BYTES = 32 << 20
_FEW_COLUMNS = 4  # They would leave a tile all but empty, so they are streamed whatever the rows.
_LEAST_LANES = 8
_LONGEST_RUN = 32


class Kernel(NamedTuple):
    """A template, shaped for one product."""

    template: str
    constants: dict[str, Any]
    factors: Factors
    threads: int
    height: int
    width: int
    """Of a workgroup's part of the result."""
    lanes: int
    """Threads that share each sum."""
    depth: int
    """Terms that a workgroup adds to each sum in one turn of its loop."""

    def tiles(self, sizes: Shape) -> tuple[int, int, int]:
        """How many matrices there are, and how many workgroups down and across each."""
        return sizes[BATCHES] * sizes[HEADS], ceil_div(sizes[M], self.height), ceil_div(sizes[N], self.width)

    def work(self, sizes: Shape) -> int:
        """For each term, a workgroup loads a column of `x` and one of the weight, and multiplies them out."""
        term = max(self.height * self.width, work.ELEMENT * (self.height + self.width))
        return math.prod(self.tiles(sizes)) * sizes[K] * term


def multiply(plan: Plan, product: Product, runtime: Runtime, tuning: Tuning, window: int) -> None:
    x, weight = product.x, product.weight
    whole = (*product.y.shape, weight.shape[1])
    if weight.format != "dense" and windows.span(x.sliced(2, 0, 1).sliced(3, 0, min(whole[K], _LONGEST_RUN))) > window:
        x = plan.staged_input(x)  # Packed codes cannot be cut as short as this `x` would need.
    inputs = {"x": Factor(x, X_AXES), **factors.of_weight(weight)}
    ends = {"bias": product.bias, "residual": product.residual, "y": product.y}
    everything = inputs | {name: Factor(end, Y_AXES) for name, end in ends.items() if end}
    sizes = factors.fitted(whole, everything, window)
    kernel = _streamed(inputs, weight, whole, sizes, tuning) or _tiled(inputs, weight, sizes, tuning)

    idle = tuning.product_threads // (math.prod(kernel.tiles(sizes)) * kernel.threads)
    splits = max(min(idle, sizes[K] // (kernel.lanes * tuning.least_terms), _MOST_SPLITS), 1)
    sizes = _brief(kernel, (*sizes[:K], min(sizes[K], splits * kernel.lanes * _MOST_TERMS)), tuning.most_work)

    def ends_of(box: Box) -> Operands:
        return {name: end and everything[name].part(box) for name, end in ends.items()}

    # Anything else leaves float32 sums in scratch, and a map adds them up and applies the epilogue.
    if splits == 1 and sizes[K] == whole[K] and len(everything) <= MOST_BUFFERS:
        boxes = factors.boxes(whole, sizes)
        steps = [_step(kernel, weight, box, ends_of(box), product.activation, 1, tuning) for box in boxes]
        plan.launch(runtime.prepare(steps))
        return

    while splits * math.prod(sizes[:K]) * FLOAT32.itemsize > min(_PARTIAL_BYTES, window):
        sizes = factors.halved(sizes, sizes.index(max(sizes[:K])))
    scratch = plan.scratch((splits, *sizes[:K]), FLOAT32)
    for box in factors.boxes(whole, sizes):
        shape = tuple(map(len, box[:K]))
        partials = scratch.view((splits, *shape), strides.packed((splits, *shape), FLOAT32.itemsize))
        so_far = {"bias": None, "residual": partials if box[K].start else None, "y": partials}
        plan.launch(runtime.prepare([_step(kernel, weight, box, so_far, None, splits, tuning)]))
        if box[K].stop == whole[K]:
            sums = replace(partials.view(shape, partials.strides[1:]), depth=splits, pitch=partials.strides[0])
            rest = ends_of(box)
            y = rest.pop("y")
            plan.map(Task("product.finish", shape, {"x": sums, **rest}, {"y": y}, activation=product.activation))


def decode_steps(weight: Weight, y: Operand, tuning: Tuning, window: int) -> list[Step]:
    parts, result = factors.of_weight(weight), Factor(y.broadcast((1, 1, *y.shape)), WEIGHT_AXES)
    whole = (1, 1, 1, *weight.shape)
    steps = []
    for box in factors.boxes(whole, factors.fitted(whole, parts | {"y": result}, window)):
        shape = rows, columns = len(box[N]), len(box[K])
        constants = _decoder(weight, tuning) | {"threads": MOST_THREADS, "quads": 1}
        inputs: Operands = {name: part.part(box) for name, part in parts.items()}
        outputs: Operands = {"y": result.part(box).view(shape, y.strides)}
        workgroups = ceil_div(rows * ceil_div(columns, QUAD), MOST_THREADS)
        runs = {name: part.run(box, QUAD) for name, part in parts.items()}
        steps.append(Step("decode", constants, shape, inputs, outputs, _sizes(weight, box), workgroups, runs=runs))
    return steps


def _brief(kernel: Kernel, sizes: Shape, most_work: int) -> Shape:
    """The sizes of a box that one dispatch may take. K stays whole, so the sums are the same to the bit."""
    counts = (sizes[BATCHES], sizes[HEADS], *kernel.tiles(sizes)[1:])
    if kernel.work(sizes) <= most_work or max(counts) == 1:
        return sizes
    return _brief(kernel, factors.halved(sizes, counts.index(max(counts))), most_work)


def _streamed(inputs: Factors, weight: Weight, whole: Shape, sizes: Shape, tuning: Tuning) -> Kernel | None:
    """None if there are too many rows, or if threads that walk along K would each read another line of memory."""
    stored = inputs.get("values") or inputs["codes"]
    heights = [height for height in tuning.stream_heights if sizes[M] <= height]
    if sizes[N] <= _FEW_COLUMNS:
        heights += tuning.stream_heights[-1:]
    elif stored.lies_transposed:
        return None
    if not heights:
        return None
    height = heights[0]
    bits = 8 * stored.operand.dtype.itemsize // stored.cover
    threads, columns, quads = tuning.one_row[bits] if height == 1 else tuning.few_rows
    grain = math.gcd(whole[K], sizes[K], weight.block_size if weight.format == "nf4" else 0)
    box = tuple(map(range, whole))

    def loads_whole(run: int) -> bool:
        return grain % run == 0 and all(factor.run(box, run).load for factor in inputs.values() if factor.in_runs)

    while quads > 1 and not loads_whole(QUAD * quads):
        quads //= 2
    run, parts = QUAD * quads, height * columns // QUAD
    lanes = min(max(ceil_power(ceil_div(sizes[K], run)), _LEAST_LANES, parts), threads)
    constants = {"threads": threads, "lanes": lanes, "columns": columns, "height": height, "quads": quads}
    constants |= {"parts": parts, "adders": min(lanes // parts, _LEAST_LANES), "ragged": grain % run > 0}
    return Kernel("stream", constants, inputs, threads, height, threads // lanes * columns, lanes, lanes * run)


def _tiled(inputs: Factors, weight: Weight, sizes: Shape, tuning: Tuning) -> Kernel:
    tile = next((tile for tile in tuning.tiles if sizes[M] <= tile.height), tuning.tiles[-1])
    table = len(NF4_LEVELS) if weight.format == "nf4" else 0
    while ((tile.height + tile.width) * tile.depth + table) * FLOAT32.itemsize > WORKGROUP_BYTES:
        tile = tile._replace(depth=tile.depth // 2)
    turned = {name: factor.transposed() for name, factor in inputs.items() if factor.lies_transposed}
    constants = {"tile": tile, "transposed": tuple(turned), "unrolls": tuning.unrolls, "quads": 1}
    return Kernel("tiles", constants, inputs | turned, tile.threads, tile.height, tile.width, 1, tile.depth)


def _step(
    kernel: Kernel, weight: Weight, box: Box, ends: Operands, activation: str | None, splits: int, tuning: Tuning
) -> Step:
    sizes = tuple(map(len, box))
    matrices, down, across = kernel.tiles(sizes)
    numbers = _sizes(weight, box) | {
        "m": sizes[M],
        "heads": sizes[HEADS],
        "matrices": matrices,
        "tiles_down": down,
        "tiles_across": across,
        "terms": ceil_div(sizes[K], splits * kernel.depth) * kernel.depth,
    }
    constants = kernel.constants | _decoder(weight, tuning) | {"activation": activation}
    inputs: Operands = {name: factor.part(box) for name, factor in kernel.factors.items()}
    inputs |= {"bias": ends["bias"], "residual": ends["residual"]}
    runs = {name: factor.run(box, QUAD * kernel.constants["quads"]) for name, factor in kernel.factors.items()}
    shape, workgroups = (splits, *sizes[:K]), splits * matrices * down * across
    step = Step(kernel.template, constants, shape, inputs, {"y": ends["y"]}, numbers, workgroups, False, runs)
    return replace(step, work=kernel.work(sizes))


def _decoder(weight: Weight, tuning: Tuning) -> dict[str, Any]:
    return {"decoder": weight.format, "block_size": weight.block_size, "packs_halves": tuning.packs_halves}


def _sizes(weight: Weight, box: Box) -> dict[str, int | float]:
    return {"n": len(box[N]), "k": len(box[K]), "into_block": box[K].start % weight.block_size}
