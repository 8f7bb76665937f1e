"""Steps for the matmul templates: which one a shape takes, and how its sums are split along K."""

import math
from typing import Any, NamedTuple

from nkern.core import strides, symbolic
from nkern.core.dtypes import FLOAT32
from nkern.core.strides import Shape, ceil_div, ceil_power
from nkern.ir.formats import Weight
from nkern.ir.matmul import MatmulTask
from nkern.ir.operand import Operands
from nkern.ir.plan import Plan
from nkern.ir.reduce import run_reductions
from nkern.ir.task import MapTask
from nkern.wgsl.launch import bindings, factors
from nkern.wgsl.launch.factors import (
    BATCHES,
    HEADS,
    X_AXES,
    Y_AXES,
    Box,
    Factor,
    Factors,
    K,
    M,
    N,
    decoder_constants,
    weight_sizes,
)
from nkern.wgsl.params import work
from nkern.wgsl.params.steps import QUAD, WIDEST_LOAD, Step
from nkern.wgsl.params.tuning import Tuning
from nkern.wgsl.runtime.adapter import MOST_BUFFERS, WORKGROUP_BYTES
from nkern.wgsl.runtime.gpu import WebGpu

# Of one sum in one launch. Mesa 22's software driver silently leaves a thread's loops after 65535 turns in all,
# and a longer chain of float32 additions would drift.
_MOST_TERMS = 1 << 14
_MOST_SPLITS = 64
_PARTIAL_BYTES = 32 << 20
_FEW_COLUMNS = 4  # They would leave a tile all but empty, so they take the GEMV whatever the rows.
_LEAST_REDUCE_WIDTH = 8
_LONGEST_VEC = 32
_MOST_TURNS = 16  # Of a GEMV's loop. With more, the last workgroups would keep an all but idle GPU waiting.
_BOARD_QUADS = 512  # Half of workgroup memory, where a GEMV adds up its threads' sums.


class Template(NamedTuple):
    """A template, shaped for one matmul."""

    template: str
    constants: dict[str, Any]
    factors: Factors
    threads: int
    height: int
    width: int
    """Of a workgroup's part of the result."""
    reduce_width: int
    """Threads that share each sum."""
    size_k: int
    """Terms that a workgroup adds to each sum in one turn of its loop."""

    def tiles(self, sizes: Shape) -> tuple[int, int, int]:
        """How many matrices there are, and how many workgroups down and across each."""
        return sizes[BATCHES] * sizes[HEADS], ceil_div(sizes[M], self.height), ceil_div(sizes[N], self.width)

    def work(self, sizes: Shape) -> int:
        """For each term, a workgroup loads a column of `x` and one of the weight, and multiplies them out."""
        term = max(self.height * self.width, work.ELEMENT * (self.height + self.width))
        return math.prod(self.tiles(sizes)) * sizes[K] * term


def prepare(plan: Plan[WebGpu], matmul: MatmulTask) -> None:
    tuning, max_binding_size = plan.device.tuning, plan.device.max_binding_size
    x, weight = matmul.x, matmul.weight
    whole = (*matmul.y.shape, weight.shape[1])
    shortest = min(whole[K], max(_LONGEST_VEC, weight.format.grain))
    if not weight.values and bindings.span(x.sliced(2, 0, 1).sliced(3, 0, shortest)) > max_binding_size:
        x = plan.contiguous_input(x)  # Packed codes cannot be cut as short as this `x` would need.
    inputs = {"x": Factor(x, X_AXES), **factors.of_weight(weight)}
    ends = {"bias": matmul.bias, "residual": matmul.residual, "y": matmul.y}
    everything = inputs | {name: Factor(end, Y_AXES) for name, end in ends.items() if end}
    sizes = factors.fitted(whole, everything, max_binding_size)
    kernel = _gemv(inputs, weight, whole, sizes, tuning) or _gemm(inputs, weight, sizes, tuning)

    idle = tuning.matmul_threads // (math.prod(kernel.tiles(sizes)) * kernel.threads)
    splits = max(min(idle, sizes[K] // (kernel.reduce_width * tuning.least_terms), _MOST_SPLITS), 1)
    sizes = _brief(kernel, (*sizes[:K], min(sizes[K], splits * kernel.reduce_width * _MOST_TERMS)), tuning.most_work)

    def ends_of(box: Box) -> Operands:
        return {name: end and everything[name].part(box) for name, end in ends.items()}

    # Anything else leaves float32 sums in scratch, and a map adds them up and applies the epilogue.
    if splits == 1 and sizes[K] == whole[K] and len(everything) <= MOST_BUFFERS:
        boxes = factors.boxes(whole, sizes)
        steps = [_step(kernel, weight, box, ends_of(box), matmul.activation, 1) for box in boxes]
        plan.device.launch(plan, steps)
        return

    while splits * math.prod(sizes[:K]) * FLOAT32.itemsize > min(_PARTIAL_BYTES, max_binding_size):
        sizes = factors.halved(sizes, sizes.index(max(sizes[:K])))
    scratch = plan.scratch((splits, *sizes[:K]), FLOAT32)
    for box in factors.boxes(whole, sizes):
        shape = tuple(interval.size for interval in box[:K])
        partials = scratch.view((splits, *shape), strides.packed((splits, *shape), FLOAT32.itemsize))
        so_far = {"bias": None, "residual": None, "y": partials}
        plan.device.launch(plan, [_step(kernel, weight, box, so_far, None, splits)])
        if box[K].stop == whole[K]:
            rest: Operands = {"x": partials.stepping(0), **ends_of(box)}
            y = rest.pop("y")
            run_reductions(plan, MapTask("matmul.finish", shape, rest, {"y": y}, activations=(matmul.activation,)))


def _brief(kernel: Template, sizes: Shape, most_work: int) -> Shape:
    """The sizes of a box that one dispatch may take. K stays whole, so the sums are the same to the bit."""
    counts = (sizes[BATCHES], sizes[HEADS], *kernel.tiles(sizes)[1:])
    if kernel.work(sizes) <= most_work or max(counts) == 1:
        return sizes
    return _brief(kernel, factors.halved(sizes, counts.index(max(counts))), most_work)


def _gemv(inputs: Factors, weight: Weight, whole: Shape, sizes: Shape, tuning: Tuning) -> Template | None:
    """None if there are too many rows, or if threads that walk along K would each read another line of memory."""
    stored = inputs[weight.format.parts[0].name]
    # Past its greatest height it reads the weight again, which in float32 costs more than a tile does.
    most = tuning.gemv_rows if weight.bits < 32 else min(tuning.gemv_rows, tuning.gemv_heights[-1])
    if sizes[N] > _FEW_COLUMNS and (stored.lies_transposed or sizes[M] > most):
        return None
    height = next((height for height in tuning.gemv_heights if sizes[M] <= height), tuning.gemv_heights[-1])
    kind = weight.bits if weight.values else "blocks" if weight.format.has_blocks else weight.format.name
    threads, columns, quads = tuning.one_row[kind] if height == 1 else tuning.few_rows
    grain = symbolic.gcd(_LONGEST_VEC, whole[K], sizes[K], weight.block_size if weight.format.has_blocks else 0)
    box = factors.box_of(whole)

    def loads_whole(vec: int) -> bool:
        return grain % vec == 0 and all(factor.vec(box, vec).load for factor in inputs.values() if factor.in_vecs)

    while quads > 1 and (QUAD * quads * weight.bits > 8 * WIDEST_LOAD or not loads_whole(QUAD * quads)):
        quads //= 2
    vec, sums = QUAD * quads, height * columns // QUAD
    if height == 1 and kind == "blocks" and sizes[K] > _MOST_TURNS * threads * vec:
        threads *= 2
    reduce_width = max(min(ceil_power(ceil_div(sizes[K], vec)), threads), _LEAST_REDUCE_WIDTH, sums)
    parts = min(sums, _BOARD_QUADS // threads)
    constants = {"threads": threads, "reduce_width": reduce_width, "columns": columns, "height": height, "quads": quads}
    constants["ahead"] = height > 1 or not weight.values  # One dense row does better with registers for more threads.
    constants |= {"parts": parts, "adders": min(reduce_width // parts, _LEAST_REDUCE_WIDTH), "ragged": grain % vec > 0}
    return Template(
        "gemv", constants, inputs, threads, height, threads // reduce_width * columns, reduce_width, reduce_width * vec
    )


def _gemm(inputs: Factors, weight: Weight, sizes: Shape, tuning: Tuning) -> Template:
    tile = next((tile for tile in tuning.tiles if sizes[M] <= tile.height), tuning.tiles[-1])
    while ((tile.height + tile.width) * tile.size_k + len(weight.format.levels)) * FLOAT32.itemsize > WORKGROUP_BYTES:
        tile = tile._replace(size_k=tile.size_k // 2)
    turned = {name: factor.transposed() for name, factor in inputs.items() if factor.lies_transposed}
    constants = {"tile": tile, "transposed": tuple(turned), "unrolls": tuning.unrolls, "quads": 1}
    return Template("gemm", constants, inputs | turned, tile.threads, tile.height, tile.width, 1, tile.size_k)


def _step(kernel: Template, weight: Weight, box: Box, ends: Operands, activation: str | None, splits: int) -> Step:
    sizes = tuple(interval.size for interval in box)
    matrices, down, across = kernel.tiles(sizes)
    numbers = weight_sizes(weight, box) | {
        "m": sizes[M],
        "heads": sizes[HEADS],
        "matrices": matrices,
        "tiles_down": down,
        "tiles_across": across,
        "terms": ceil_div(sizes[K], splits * kernel.size_k) * kernel.size_k,
    }
    constants = kernel.constants | decoder_constants(weight) | {"activation": activation, "resumes": box[K].start > 0}
    inputs: Operands = {name: factor.part(box) for name, factor in kernel.factors.items()}
    inputs |= {"bias": ends["bias"], "residual": ends["residual"]}
    vecs = {name: factor.vec(box, QUAD * kernel.constants["quads"]) for name, factor in kernel.factors.items()}
    shape, workgroups = (splits, *sizes[:K]), splits * matrices * down * across
    outputs, effort = {"y": ends["y"]}, kernel.work(sizes)
    return Step(kernel.template, constants, shape, inputs, outputs, numbers, workgroups, False, vecs, work=effort)
