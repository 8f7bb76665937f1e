"""Chooses a product's kernel by its shape, cuts it into blocks, and gives each thread its scratch."""

import math
from typing import Any

from nkern.cpu import host, launch, operands, threads
from nkern.cpu.records import Blocking, Epilogue, Factors, Grid, Line, Packing, Stored, Tile
from nkern.dtypes import FLOAT32, DType
from nkern.jit.arguments import Fixed, Function, Real
from nkern.plan import Plan
from nkern.products import Product, Weight
from nkern.strides import ceil_div
from nkern.tasks import Operand, Operands, Task

_FEW_ROWS = 16  # Beyond this, packing a weight costs less than decoding it for each tile of rows.
_FEW_TILE_ROWS = 4
_SHALLOW = 256  # Shorter dot products spend much of their time on the sum across lanes.
_TILE_ROWS = 6  # Of a Vector each: three quarters of the registers.
_STEP_BYTES = 1024  # Of each row of inputs, in one step along K.
_BAND_ROWS = 264  # A step of these is half of a small second-level cache.
_BLOCK_COLUMNS = 512
_SPAN_BYTES = 512  # Packed from each row of a weight that is stored along N: shorter runs waste memory's bandwidth.
_DIRECT_COLUMNS = 4096  # So few sums fit in cache all the same, and long runs stream faster.
_DIRECT_STEP = 8  # Rows of a weight that are streamed side by side.
_PADDING = 16  # Elements, which keep the rows of scratch out of one set of the cache.
_CHUNK = 1 << 17  # Multiplications that are worth a thread's while.
_EXCHANGED = [0, 1, 3, 2]


def multiply(plan: Plan, product: Product) -> None:
    rows, columns, depth = product.sizes
    values = product.weight.parts.get("values")
    transpose = _transpose_of(values)
    if values and columns <= _FEW_TILE_ROWS and rows > _FEW_ROWS:  # A few columns are the transpose's few rows.
        bias, residual = (operand and operand.permuted(_EXCHANGED) for operand in (product.bias, product.residual))
        y = product.y.permuted(_EXCHANGED)
        multiply(plan, Product(values, Weight.dense(product.x), y, bias, residual, product.activation))
    elif rows > (_FEW_TILE_ROWS if transpose or depth < _SHALLOW else _FEW_ROWS):
        _packed(plan, product, transpose)
    elif transpose:
        _direct(plan, product, transpose)
    else:
        _dots(plan, product)


def decode(plan: Plan, weight: Weight, y: Operand) -> None:
    (rows, width), lanes = weight.shape, _register_lanes(FLOAT32)
    share = ceil_div(rows, threads.worth(y.size // _CHUNK))
    tree = Grid(rows, width, None, Fixed(lanes), share), operands.stored(weight, lanes), operands.matrices(y, lanes)
    plan.launch(launch.bind("decoders.run_decode", tree, lanes, ceil_div(rows, share)))


class _Blocked:
    """A product cut into blocks, at most `breadth` columns wide, for a tile of `height` by `width` Vectors."""

    def __init__(self, plan: Plan, product: Product, height: int, width: int, lanes: int, breadth: int) -> None:
        self.plan, self.product, self.lanes = plan, product, lanes
        rows, columns, depth = product.sizes
        grain = math.lcm(width, lanes)
        band = ceil_div(rows, ceil_div(rows, _BAND_ROWS) * height) * height
        strips = product.count * ceil_div(rows, band) * ceil_div(columns, grain)
        share = ceil_div(strips, threads.worth(product.y.size * depth // _CHUNK))
        heads, widest = product.y.shape[1], breadth // grain
        self.cut = Blocking(heads, rows, columns, depth, band, grain, widest, strips, share, Fixed(lanes))
        self.chunks = ceil_div(strips, share)
        self.sums = self.scratch(band, breadth + _PADDING)
        self.zero = Real(0.0, product.arithmetic)
        down, across = (tuple(map(Fixed, range(size))) for size in (height, width))
        self.tile = Tile(down, across, Fixed(lanes), (self.zero,) * (height * width), None)

    def scratch(self, rows: int, columns: int) -> Operand:
        return self.plan.scratch((self.chunks, rows, columns), self.product.arithmetic)

    def launch(self, kernel: str, x: Line, weight: Stored, *extras: Any, factors: Factors | None = None) -> None:
        product, lanes = self.product, self.lanes
        ends = product.bias, product.residual, product.y
        bias, residual, y = (operand and operands.matrices(operand, lanes) for operand in ends)
        activation = Function(f"activation.{product.activation}" if product.activation else "blocks.identity")
        epilogue = Epilogue(factors, bias, activation, self.zero, residual, y)
        tree = self.cut, Function(kernel), x, weight, operands.scratch(self.sums, lanes), epilogue, extras
        self.plan.launch(launch.bind("blocks.run_product", tree, lanes, self.chunks))


def _dots(plan: Plan, product: Product) -> None:
    lanes = _register_lanes(product.arithmetic)
    if product.sizes[0] == 1:
        height, width, lanes = 1, 4, 2 * lanes
    else:
        height, width = _FEW_TILE_ROWS, 4 if host.HAS_MASKS else 3
    if product.weight.format == "int8":
        x, factors = _int8_inputs(plan, product, lanes)
        weight = Weight.dense(product.weight.parts["codes"])
    else:
        x, factors, weight = _widened_inputs(plan, product), None, product.weight
    blocked = _Blocked(plan, product, height, width, lanes, _BLOCK_COLUMNS)
    extras = blocked.tile, operands.scratch(blocked.sums, lanes, "broadcast")
    blocked.launch("dots.dots", operands.matrices(x, lanes), operands.stored(weight, lanes), *extras, factors=factors)


def _direct(plan: Plan, product: Product, transpose: Weight) -> None:
    lanes = host.VECTOR_BYTES // product.arithmetic.itemsize
    height = 1 if product.sizes[0] == 1 else _FEW_TILE_ROWS
    x = operands.matrices(_widened_inputs(plan, product), lanes, "broadcast")
    blocked = _Blocked(plan, product, height, 1, lanes, _DIRECT_COLUMNS)
    blocked.launch(
        "outer.direct", x, operands.stored(transpose, lanes), blocked.tile._replace(step=Fixed(_DIRECT_STEP))
    )


def _packed(plan: Plan, product: Product, transpose: Weight | None) -> None:
    size = product.arithmetic.itemsize
    lanes, step = host.VECTOR_BYTES // size, _STEP_BYTES // size
    if transpose:
        pack, side, span, ahead = "outer.pack_columns", lanes, _SPAN_BYTES // size, 0
    else:
        pack, side, span, ahead = "outer.pack_rows", _register_lanes(product.arithmetic), lanes, lanes
    blocked = _Blocked(plan, product, _TILE_ROWS, 1, lanes, _BLOCK_COLUMNS)
    inputs, panels = blocked.scratch(blocked.cut.height, step + _PADDING), blocked.scratch(span // lanes * step, lanes)
    packing = Packing(
        inputs=operands.scratch(inputs, lanes),
        numbers=operands.scratch(inputs, lanes, "broadcast"),
        pack=Function(pack),
        pieces=operands.scratch(panels, side),
        panels=operands.scratch(panels, lanes),
        square=tuple(map(Fixed, range(side))),
        span=Fixed(span),
        ahead=Fixed(ahead),
    )
    x, weight = operands.matrices(product.x, lanes), operands.stored(transpose or product.weight, side)
    blocked.launch("outer.packed", x, weight, blocked.tile._replace(step=Fixed(step)), packing)


def _transpose_of(values: Operand | None) -> Weight | None:
    """A dense weight's transpose, if the weight is stored along N."""
    if values is None or values.access == "contiguous" or 1 in values.shape[2:]:
        return None
    transpose = values.permuted(_EXCHANGED)
    return Weight.dense(transpose) if transpose.access == "contiguous" else None


def _widened_inputs(plan: Plan, product: Product) -> Operand:
    """A few rows are read again for every few columns, so they are converted once."""
    if product.x.dtype == product.arithmetic and product.x.access == "contiguous":
        return product.x
    x = plan.scratch(product.x.shape, product.arithmetic)
    plan.copy(product.x, x)
    return x


def _int8_inputs(plan: Plan, product: Product, lanes: int) -> tuple[Operand, Factors]:
    """The inputs of a product over an int8 matrix's bare codes."""
    parts, x = product.weight.parts, product.x
    scaled, totals, offsets = (plan.scratch((*x.shape[:-1], width), FLOAT32) for width in (x.shape[-1], 1, 1))
    outputs: Operands = {"scaled": scaled, "totals": totals, "offsets": offsets}
    plan.rows(Task("dots.int8_inputs", x.shape, {"x": x, "mx": parts["mx"], "rx": parts["rx"]}, outputs, rounds=1))
    by_column = (operands.matrices(parts[name], lanes) for name in ("ry", "my"))
    by_row = (operands.matrices(operand, lanes, "broadcast") for operand in (totals, offsets))
    return scaled, Factors(*by_column, *by_row)


def _register_lanes(real: DType) -> int:
    return max(host.REGISTER_BYTES, 32) // real.itemsize  # Eight NF4 codes make a word, the least that is decoded.
