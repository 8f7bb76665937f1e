"""Running sums along a row. A long one is kept in two levels, as a single chain would drift."""

import operator
from typing import Any

from numba import njit, types
from numba.extending import lower_builtin, type_callable

from nkern.cpu.params.rows import Row, Total, Vector
from nkern.cpu.primitives.vector import INLINE, VectorType, filled

_BLOCK = 128  # Terms. About the square root of the longest sum, so that both levels are short.


@njit(**INLINE)
def new_total(row: Row) -> Total:
    zero = filled(row.reciprocal, 0.0)
    return Total(zero, zero, 0, row.splitting.long)


@njit(**INLINE)
def value_of(total: Total) -> Vector:
    return total.earlier + total.recent if total.long else total.recent


@njit(**INLINE)
def scaled(total: Total, factor: Vector) -> Total:
    return Total(total.recent * factor, total.earlier * factor, total.terms, total.long)


@njit(**INLINE)
def _added(total: Total, term: Vector) -> Total:
    recent, terms = total.recent + term, total.terms + 1
    if total.long and terms % _BLOCK == 0:
        return Total(filled(recent, 0.0), total.earlier + recent, terms, total.long)
    return Total(recent, total.earlier, terms, total.long)


@type_callable(operator.add)
@type_callable(operator.iadd)
def _type_adding(context: Any) -> Any:
    return lambda total, term: total if getattr(total, "instance_class", None) is Total else None


@lower_builtin(operator.add, types.NamedTuple, VectorType)  # What Numba makes of `+=` on a tuple.
def _emit_adding(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    function = types.Dispatcher(_added)
    call = function.get_call_type(context.typing_context, signature.args, {})
    return context.get_function(function, call)(builder, values)
