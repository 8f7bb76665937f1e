"""Matrix products, as one dot product for each result."""

from dataclasses import replace
from typing import Any

from nkern.cpu.memory import load, load_or, store
from nkern.cpu.records import Line, Row, Vector
from nkern.cpu.templates import columns, inside, row_sum, vector_of
from nkern.cpu.vector import filled, inlined, where
from nkern.dtypes import FLOAT32
from nkern.plan import Plan
from nkern.products import NF4_LEVELS, Product, Weight
from nkern.tasks import Operand, Task


@inlined
def dot(
    row: Row,
    x: Line,
    weight: Line,
    bias: Line | None,
    residual: Line | None,
    y: Line | None,
    parameter: Vector,
    function: Any = None,
    slope: Any = None,
) -> None:
    terms = vector_of(row, 0.0)
    for j in columns(row):
        terms += inside(row, j, load(x, j) * load(weight, j), 0.0)
    total = row_sum(row, 0, 0, terms) + load_or(bias, 0, 0.0)
    if function is not None:
        total = function(total, parameter)
    store(y, 0, total + load_or(residual, 0, 0.0))


@inlined
def int8(j: int, codes: Line, mx: Line, rx: Line, my: Line, ry: Line, y: Line) -> None:
    store(y, j, load(codes, j) / 255 * load(ry, j) * load(rx, j) + load(my, j) + load(mx, j))


@inlined
def _level(code: Vector) -> Vector:
    level = filled(code, -1.0)
    for i in range(16):
        level = where(code >= i, NF4_LEVELS[i], level)
    return level


@inlined
def nf4(j: int, codes: Line, even: Line, odd: Line) -> None:
    pair = load(codes, j)
    high = filled(pair, 0.0)
    for i in range(16):
        high = where(pair >= 16 * i, i, high)
    store(even, j, _level(pair - 16 * high))
    store(odd, j, _level(high))


def multiply(plan: Plan, product: Product) -> None:
    weight = product.weight.parts.get("values")
    if weight is None:
        weight = plan.scratch((1, 1, *product.weight.shape), FLOAT32)
        decode(plan, product.weight, weight.view(weight.shape[2:], weight.strides[2:]))
    inputs = {
        "x": product.x.unsqueezed().permuted([0, 1, 2, 4, 3]),
        "weight": weight.unsqueezed().permuted([0, 1, 4, 2, 3]),
        "bias": product.bias and product.bias.unsqueezed(),
        "residual": product.residual and product.residual.unsqueezed(),
    }
    shape, outputs = (*product.y.shape, product.sizes[2]), {"y": product.y.unsqueezed()}
    plan.rows(Task("product.dot", shape, inputs, dict(outputs), {"parameter": 0.0}, product.activation, rounds=1))


def decode(plan: Plan, weight: Weight, y: Operand) -> None:
    parts = weight.parts
    codes = plan.scratch(parts["codes"].shape, FLOAT32)
    plan.copy(parts["codes"], codes)
    if weight.format == "int8":
        by_row = {name: parts[name].unsqueezed() for name in ("my", "ry")}
        inputs = {"codes": codes, "mx": parts["mx"], "rx": parts["rx"], **by_row}
        plan.map(Task("product.int8", y.shape, dict(inputs), {"y": y}))
        return
    levels = plan.scratch((*codes.shape, 2), FLOAT32)
    even, odd = (levels.sliced(2, i, i + 1).view(codes.shape, levels.strides[:2]) for i in (0, 1))
    plan.map(Task("product.nf4", codes.shape, {"codes": codes}, {"even": even, "odd": odd}))
    a = levels.view(y.shape, (levels.strides[0], 4))
    b = replace(parts["absmax"].view(y.shape, parts["absmax"].strides), repeat=weight.block_size)
    plan.map(Task("elementwise.mul", y.shape, {"a": a, "b": b}, {"y": y}, {"number": 1.0}), keep_rows=True)
