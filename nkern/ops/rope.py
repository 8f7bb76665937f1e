"""Rotary position embeddings, and their gradient."""

from dataclasses import replace
from functools import partial
from typing import Any

from nkern.arrays.adapters import AnyArray
from nkern.core import dtypes
from nkern.dispatch.op import Op
from nkern.ir.operand import Operand, Operands
from nkern.ir.plan import Plan
from nkern.ir.schema import Gradients, Wanted, like
from nkern.ir.task import MapTask
from nkern.ops import checks

__all__ = ["rope", "rope_bwd"]


def _plan_rope(
    sign: float,
    plan: Plan,
    interleaved: Any,
    *,
    cos: Operand,
    sin: Operand,
    positions: Operand | None,
    **first: Operand,
) -> None:
    """The gradient is the same turn with the opposite `sign`, so one compiled kernel serves both."""
    (x,) = first.values()
    _check(plan, interleaved, x, cos, sin, positions)
    *outer, width = x.shape
    last, turned = len(outer), 2 * cos.shape[-1]
    y = checks.result_like(plan, x, in_place=x)
    if positions:
        checks.indices(plan, positions, cos.shape[0])
    inputs: Operands = {
        "x": x.sliced(last, 0, turned).paired(interleaved),
        "cos": _table(plan, cos, x, positions),
        "sin": _table(plan, sin, x, positions),
        "positions": positions and positions.unsqueezed().unsqueezed(),
    }
    outputs: Operands = {"y": y.sliced(last, 0, turned).paired(interleaved)}
    plan.map(MapTask("rope.rope", (*outer, turned // 2), inputs, outputs, {"sign": sign}), keep_rows=True)
    if turned < width:
        plan.copy(x.sliced(last, turned, width), y.sliced(last, turned, width))


def _check(plan: Plan, interleaved: Any, x: Operand, cos: Operand, sin: Operand, positions: Operand | None) -> None:
    checks.boolean(plan, "interleaved", interleaved)
    checks.floats(plan, x)
    for table in (cos, sin):
        if table.dtype != dtypes.FLOAT32:
            checks.floats(plan, x, table)
    checks.has_rank(plan, x, 3)
    checks.has_rank(plan, cos, 2)
    checks.same_shape(plan, cos, sin)
    tokens, width = x.shape[:-2], x.shape[-1]
    if 2 * cos.shape[-1] > width:
        raise checks.misshapen(plan, cos, f"at most {width // 2} columns, for heads of {width}")
    if positions:
        checks.has_dtype(plan, positions, (dtypes.INT32, dtypes.INT64))
        if len(cos.shape) > 2:
            raise checks.misshapen(plan, cos, "2 axes, as positions picks its rows")
        if not checks.broadcasts_to(positions.shape, tokens):
            raise checks.misshapen(plan, positions, f"one that broadcasts to {tokens}")
    elif len(cos.shape) == 2:
        if cos.shape[0] < tokens[-1]:
            raise checks.misshapen(plan, cos, f"a row for each of {tokens[-1]} tokens")
    elif cos.shape[-2] != tokens[-1] or not checks.broadcasts_to(cos.shape[:-1], tokens):
        raise checks.misshapen(plan, cos, f"a row for each of {tokens[-1]} tokens, and rows that broadcast to {tokens}")


def _table(plan: Plan, table: Operand, x: Operand, positions: Operand | None) -> Operand:
    """As the kernel takes it: shared by a token's heads, and float64 if `x` is."""
    if len(table.shape) == 2:
        plan.moves(table, positions.size if positions else x.shape[-3])
        table = table if positions else table.sliced(0, 0, x.shape[-3])
    if x.dtype == dtypes.FLOAT64 != table.dtype:
        narrow, table = table, plan.scratch(table.shape, x.dtype)
        plan.copy(narrow, table)
    table = table.stepping(0, indexed=True) if positions else table.split(len(table.shape) - 2, x.shape[-3], 1)
    return replace(table, parameter=True)


def _rope_vjp(wanted: Wanted, grad: AnyArray, *given: Any) -> Gradients:
    if wanted[1] or wanted[2]:
        raise RuntimeError(f"rope: {'cos' if wanted[1] else 'sin'} requires grad, expected tables that are constants")
    return _ROPE_BWD.run((grad, *given[:3]), given[3:], None), None, None, None


_op = partial(Op, options={"interleaved": bool}, family="rope")
_TABLES = "cos sin positions"
_ROPE = _op("rope", partial(_plan_rope, 1.0), f"x {_TABLES}?", shapes=like("x"), vjp=_rope_vjp, saves=_TABLES)
_ROPE_BWD = _op("rope_bwd", partial(_plan_rope, -1.0), f"grad {_TABLES}?", shapes=like("grad"))


def rope(
    x: AnyArray,
    cos: AnyArray,
    sin: AnyArray,
    *,
    positions: AnyArray = None,
    interleaved: bool = False,
    out: AnyArray = None,
) -> AnyArray:
    """Turn each pair of channels `(a, b)` of `x` (..., T, H, D) into `(a cos - b sin, a sin + b cos)`.

    With tables of R / 2 columns, the first R channels turn and the rest pass through. Channel i pairs with i + R / 2,
    or if `interleaved`, 2i with 2i + 1. `positions` broadcasts to (..., T), and picks rows of 2-D tables. Without it
    token t takes row t, and the tables may also be (..., T, R / 2).

    >>> cos, sin = nk.rope_tables(8, 4)
    >>> nk.rope(np.array([[[1.0, 2.0, 3.0, 4.0]]]), cos, sin, positions=np.array([1])).round(3)
    array([[[-1.984,  1.96 ,  2.462,  4.02 ]]])
    """
    return _ROPE.run((x, cos, sin, positions), (interleaved,), out)


def rope_bwd(
    grad: AnyArray,
    cos: AnyArray,
    sin: AnyArray,
    *,
    positions: AnyArray = None,
    interleaved: bool = False,
    out: AnyArray = None,
) -> AnyArray:
    """The gradient of `rope`'s `x`, which is `grad` turned the other way.

    >>> nk.rope_bwd(np.array([[[1.0, 0.0]]]), np.array([[0.6]]), np.array([[0.8]]))
    array([[[ 0.6, -0.8]]])
    """
    return _ROPE_BWD.run((grad, cos, sin, positions), (interleaved,), out)
