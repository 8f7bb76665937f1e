"""The Vector type and its arithmetic. A Python number or a scalar beside a Vector fills its lanes."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from nkern.cpu.compat import NO_RUNTIME, InliningCompiler
from nkern.jit import lowering
from nkern.jit.lowering import TagType, Typed
from nkern.jit.values import F32, F64, I1, I32, Value, call

INLINE: dict[str, Any] = {
    "pipeline_class": InliningCompiler,
    "forceinline": True,
    "error_model": "numpy",
    "no_cpython_wrapper": True,
    "no_cfunc_wrapper": True,
    **NO_RUNTIME,
}
"""The options of every kernel and helper, which are inlined into one function for each launch."""

static_map = intrinsic(lowering.static_map)
static_reduce = intrinsic(lowering.static_reduce)


class VectorType(types.Type):
    def __init__(self, dtype: str, lanes: int) -> None:
        self.dtype, self.lanes = dtype, lanes
        self.element = {"float32": F32, "float64": F64, "int32": I32, "bool": I1}[dtype]
        self.scalar = getattr(types, "boolean" if dtype == "bool" else dtype)
        super().__init__(f"{dtype}x{lanes}")

    def holding(self, scalar: Value) -> Any:
        return splat(scalar, self.lanes).raw


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: VectorType) -> None:
        super().__init__(manager, vector, ir.VectorType(vector.element, vector.lanes))


register_model(TagType)(models.OpaqueModel)


def splat(scalar: Value, lanes: int) -> Value:
    builder = scalar.builder
    first = builder.insert_element(ir.Constant(ir.VectorType(scalar.element, lanes), None), scalar.raw, I32(0))
    return scalar.new(builder.shuffle_vector(first, first, ir.Constant(ir.VectorType(I32, lanes), None)))


def shuffled(a: Value, b: Value, order: Sequence[int]) -> Value:
    """These lanes of `a` followed by `b`."""
    return a.new(a.builder.shuffle_vector(a.raw, b.raw, ir.VectorType(I32, len(order))(list(order))))


def pieces(vector: Value, lanes: int) -> list[Value]:
    return [shuffled(vector, vector, range(first, first + lanes)) for first in range(0, vector.lanes or 0, lanes)]


def joined(vectors: Sequence[Value]) -> Value:
    """A power of two of them, end to end."""
    while len(vectors) > 1:
        vectors = [shuffled(a, b, range(2 * (a.lanes or 0))) for a, b in zip(vectors[::2], vectors[1::2])]
    return vectors[0]


def regrouped(vector: Value, element: ir.Type) -> Value:
    """The same bits, as elements of another width."""
    old, new = (32 if each == F32 else each.width for each in (vector.element, element))
    return vector.new(vector.builder.bitcast(vector.raw, ir.VectorType(element, (vector.lanes or 0) * old // new)))


def _lanewise(formula: Callable[..., Value], compares: bool, *kinds: Any) -> Typed | None:
    """The signature and the emitter of `formula` on arguments of these types, if one is a Vector."""
    vectors = [kind for kind in kinds if isinstance(kind, VectorType)]
    if not vectors or any(isinstance(kind, types.BaseTuple) for kind in kinds):
        return None
    model = next((vector for vector in vectors if vector.dtype != "bool"), vectors[0])

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        def widened(value: Any, kind: Any) -> Value:
            if isinstance(kind, VectorType):
                return Value(builder, value)
            return splat(Value(builder, context.cast(builder, value, kind, model.scalar)), model.lanes)

        return formula(*map(widened, values, signature.args)).raw

    return (VectorType("bool", model.lanes) if compares else model)(*kinds), emit


def lanewise(formula: Callable[..., Value]) -> Any:
    """Make a primitive from a formula on Values."""
    arity = formula.__code__.co_argcount
    return intrinsic(lowering.with_arity(arity, lambda *kinds: _lanewise(formula, False, *kinds)))


_overload = lowering.overloader(VectorType, _lanewise, type_callable, lower_builtin)
for _name in ("add", "sub", "mul", "truediv"):
    _overload(getattr(operator, _name), getattr(operator, _name), 2)
    _overload(getattr(operator, f"i{_name}"), getattr(operator, _name), 2)
for _comparison in (operator.lt, operator.le, operator.gt, operator.ge):
    _overload(_comparison, _comparison, 2, compares=True)
_overload(operator.eq, Value.equals, 2, compares=True)
_overload(operator.neg, operator.neg, 1)
_overload(abs, abs, 1)


@lanewise
def where(condition: Value, yes: Value, no: Value) -> Value:
    return condition.choose(yes, no)


@lanewise
def clamp_min(x: Value, floor: Value) -> Value:
    """`max(x, floor)`, which is NaN where `x` is."""
    return (x < floor).choose(floor, x)


@lanewise
def clamp_max(x: Value, ceiling: Value) -> Value:
    """`min(x, ceiling)`, which is NaN where `x` is."""
    return (x > ceiling).choose(ceiling, x)


@lanewise
def filled(model: Value, value: Value) -> Value:
    """`value` in a Vector of `model`'s type."""
    return value


@lanewise
def fma(a: Value, b: Value, c: Value) -> Value:
    """`a * b + c`, which the compiler may not merge with the arithmetic that follows."""
    return a.intrinsic("fmuladd", b, c)


def _across_lanes(reduction: str, *start: float) -> Any:
    @intrinsic
    def reduce(typing: Any, vector: VectorType) -> Typed:
        def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            name = f"llvm.vector.reduce.{reduction}.{Value(builder, values[0]).suffix}"
            arguments = [*map(vector.element, start), *values]
            return call(builder, name, vector.element, arguments, fastmath=("reassoc", "nnan")[: 2 - len(start)])

        return vector.scalar(vector), emit

    return reduce


lane_sum = _across_lanes("fadd", -0.0)
lane_max = _across_lanes("fmax")
"""Of lanes none of which is NaN."""


@intrinsic
def any_lane(typing: Any, mask: VectorType) -> Typed:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return call(builder, f"llvm.vector.reduce.or.v{mask.lanes}i1", I1, values)

    return types.boolean(mask), emit
