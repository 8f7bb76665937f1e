"""The Tile type and its arithmetic. A Python number or a scalar beside a Tile takes the Tile's dtype."""

import operator
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

from llvmlite import ir
from numba import types
from numba.cuda.datamodel import models
from numba.cuda.extending import intrinsic, lower_builtin, register_model, type_callable

from nkern.core.strides import ceil_power
from nkern.cuda.params.hardware import PAIRS
from nkern.cuda.primitives import ptx
from nkern.jit import lowering
from nkern.jit.lowering import TagType, Typed
from nkern.jit.values import F32, F64, I1, I16, I32, I64, Value

static_map = intrinsic(lowering.static_map)
static_reduce = intrinsic(lowering.static_reduce)

_ELEMENTS = {"bool": I1, "uint16": I16, "uint32": I32, "int64": I64, "float32": F32, "float64": F64}
_ELEMENTS |= dict.fromkeys(PAIRS.values(), I32)


class TileType(types.Type):
    """Held as separate scalars, so that LLVM drops or folds each one by itself."""

    def __init__(self, dtype: str, vectors: int = 1, vec: int = 1) -> None:
        self.dtype, self.vectors, self.vec = dtype, vectors, vec
        self.array = ir.ArrayType(_ELEMENTS[dtype], vectors * vec)
        self.scalar = types.boolean if dtype == "bool" else getattr(types, dtype, types.int32)
        super().__init__(f"{dtype}x{vectors}x{vec}")

    def pack(self, values: Sequence[Value]) -> Any:
        raw = ir.Constant(self.array, ir.Undefined)
        for index, value in enumerate(values):
            raw = value.builder.insert_value(raw, value.raw, index)
        return raw

    def unpack(self, builder: ir.IRBuilder, raw: Any, vectors: int = 0, vec: int = 0) -> list[Value]:
        """The numbers, vector after vector, broadcast to `vectors` and `vec` where those are given."""
        own = [Value(builder, builder.extract_value(raw, index)) for index in range(self.array.count)]
        places = ((vector, element) for vector in range(vectors or self.vectors) for element in range(vec or self.vec))
        return [own[vector % self.vectors * self.vec + element % self.vec] for vector, element in places]

    def unpack_vectors(self, builder: ir.IRBuilder, raw: Any) -> list[list[Value]]:
        numbers = self.unpack(builder, raw)
        return [numbers[first : first + self.vec] for first in range(0, len(numbers), self.vec)]

    def holding(self, scalar: Value) -> Any:
        return self.pack([scalar] * self.array.count)


@register_model(TileType)
class _TileModel(models.PrimitiveModel):
    def __init__(self, manager: Any, tile: TileType) -> None:
        super().__init__(manager, tile, tile.array)


register_model(TagType)(models.OpaqueModel)


def spread(context: Any, builder: ir.IRBuilder, value: Any, kind: Any, model: TileType) -> list[Value]:
    """A Tile or a scalar, as one number for each of `model`'s."""
    if isinstance(kind, TileType):
        return kind.unpack(builder, value, model.vectors, model.vec)
    return [Value(builder, context.cast(builder, value, kind, model.scalar))] * model.array.count


def _elementwise(formula: Callable[..., Value], compares: bool, *kinds: Any) -> Typed | None:
    """The signature and the emitter of `formula` on arguments of these types, if one is a Tile."""
    tiles = [kind for kind in kinds if isinstance(kind, TileType)]
    if not tiles:
        return None
    shape = max(tile.vectors for tile in tiles), max(tile.vec for tile in tiles)
    model = TileType(max((tile.dtype for tile in tiles), key=list(_ELEMENTS).index), *shape)
    result = TileType("bool", *shape) if compares else model

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        columns = [spread(context, builder, value, kind, model) for value, kind in zip(values, signature.args)]
        return result.pack([formula(*numbers) for numbers in zip(*columns)])

    return result(*kinds), emit


def elementwise(formula: Callable[..., Value], compares: bool = False) -> Any:
    """Make a primitive from a formula on Values."""
    arity = formula.__code__.co_argcount
    return intrinsic(lowering.with_arity(arity, lambda *kinds: _elementwise(formula, compares, *kinds)))


def _quotient(a: Value, b: Value) -> Value:
    if a.element == F64:
        return a / b
    return a * ptx.pure("rcp.approx.ftz.f32 $0, $1;", F32, b)


_overload = lowering.overloader(TileType, _elementwise, type_callable, lower_builtin)
for _name in ("add", "sub", "mul", "and_", "or_", "xor", "lshift", "rshift"):
    _overload(getattr(operator, _name), getattr(operator, _name), 2)
_overload(operator.iadd, operator.add, 2)
_overload(operator.truediv, _quotient, 2)
_overload(operator.mod, lambda a, b: a - a / b * b, 2)
_overload(operator.floordiv, operator.truediv, 2)  # Both for integers that have no sign.
for _comparison in (operator.lt, operator.le, operator.gt, operator.ge):
    _overload(_comparison, _comparison, 2, compares=True)
_overload(operator.eq, Value.equals, 2, compares=True)
_overload(operator.neg, operator.neg, 1)
_overload(operator.invert, lambda mask: mask.equals(0), 1)
_overload(abs, lambda x: ptx.libdevice("fabs", x), 1)
type_callable(len)(lambda context: lambda tile: types.int64 if isinstance(tile, TileType) else None)
lower_builtin(len, TileType)(lambda context, builder, signature, values: I64(signature.args[0].vectors))


@elementwise
def where(condition: Value, yes: Value, no: Value) -> Value:
    return condition.choose(yes, no)


@elementwise
def clamp_min(x: Value, floor: Value) -> Value:
    """`max(x, floor)`, which is NaN where `x` is."""
    return (x < floor).choose(floor, x)


@elementwise
def clamp_max(x: Value, ceiling: Value) -> Value:
    """`min(x, ceiling)`, which is NaN where `x` is."""
    return (x > ceiling).choose(ceiling, x)


@elementwise
def filled(model: Value, value: Value) -> Value:
    """`value` in a Tile of `model`'s type."""
    return value


@elementwise
def pinned(x: Value) -> Value:
    """An int64 that the compiler will keep in a register, where it would work it out again in each turn of a loop."""
    return ptx.pure("mov.b64 $0, $1;", I64, x)


below = elementwise(
    lambda steps, limit: steps.cast("trunc", I32) < ptx.pure("cvt.sat.s32.s64 $0, $1;", I32, limit), True
)
"""`steps < limit` for steps that fit in 32 bits, at half the cost."""


@intrinsic
def ramp(typing: Any, vectors: Any) -> Typed:
    """0, 1, 2, ...: an integer for each vector of a Tile, or as many as a Tag says."""
    tile = TileType("int64", vectors.vectors if isinstance(vectors, TileType) else vectors.value)
    return tile(vectors), lambda *_: ir.Constant(tile.array, list(range(tile.vectors)))


@intrinsic
def positions(typing: Any, model: TileType) -> Typed:
    """0, 1, 2, ...: an integer for each number of a Tile."""
    tile = TileType("int64", model.vectors, model.vec)
    return tile(model), lambda *_: ir.Constant(tile.array, list(range(tile.array.count)))


@intrinsic
def number_at(typing: Any, tile: TileType, position: Any) -> Typed:
    """Registers have no index, so this is a tree of selections."""
    one = TileType(tile.dtype)

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        index = Value(builder, values[1]).cast("trunc", I32)

        def chosen(numbers: list[Value]) -> Value:
            if len(numbers) == 1:
                return numbers[0]
            half = ceil_power(len(numbers)) // 2
            return ((index & half) > 0).choose(chosen(numbers[half:]), chosen(numbers[:half]))

        return one.pack([chosen(tile.unpack(builder, values[0]))])

    return one(tile, types.int64), emit


@intrinsic
def constants(typing: Any, numbers: Any) -> Typed:
    """A vector for each of a Tag's integers."""
    tile = TileType("int64", len(numbers.value))
    return tile(numbers), lambda *_: ir.Constant(tile.array, list(numbers.value))


@intrinsic
def first_given(typing: Any, one: Any, other: Any) -> Typed:
    """`one`, unless it is None. Numba would want the two to have one type."""
    index = int(one == types.none)
    return (one, other)[index](one, other), lambda context, builder, _, values: values[index]


@intrinsic
def as_tile(typing: Any, number: Any) -> Typed:
    """An integer as a Tile of one."""
    tile = TileType("int64")
    return tile(types.int64), lambda context, builder, _, values: tile.holding(Value(builder, values[0]))


@intrinsic
def as_integer(typing: Any, tile: Any) -> Typed:
    """That of the first vector."""
    return types.int64(tile), lambda context, builder, _, values: builder.extract_value(values[0], 0)


@intrinsic
def reduced(typing: Any, combine: Any, tiles: Any) -> Typed:
    """Reduce each Tile of a tuple with an elementwise function, giving a Tile with one vector for each."""
    one, result = TileType(tiles[0].dtype), TileType(tiles[0].dtype, len(tiles))
    call = combine.get_call_type(typing, (one, one), {})

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        apply = context.get_function(combine, call)

        def reduction(numbers: list[Value]) -> Any:
            # In halves: a shorter chain than a running total, and a more exact one.
            half = len(numbers) // 2
            return apply(builder, [reduction(numbers[:half]), reduction(numbers[half:])]) if half else one.pack(numbers)

        totals = [reduction(tile.unpack(builder, builder.extract_value(values[1], i))) for i, tile in enumerate(tiles)]
        return result.pack([one.unpack(builder, total)[0] for total in totals])

    return result(combine, tiles), emit


@intrinsic
def cut(typing: Any, tile: Any, vectors: Any) -> Typed | None:
    """A tuple of Tiles of `vectors` vectors each, which must be a constant or a Tag."""
    count = vectors.value if isinstance(vectors, TagType) else getattr(vectors, "literal_value", None)
    if count is None:
        return None  # Numba then tries again, with the literal.
    piece = TileType(tile.dtype, count, tile.vec)
    result, size = types.UniTuple(piece, tile.vectors // piece.vectors), piece.array.count

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        numbers = tile.unpack(builder, values[0])
        pieces = [piece.pack(numbers[first : first + size]) for first in range(0, len(numbers), size)]
        return context.make_tuple(builder, result, pieces)

    return result(tile, vectors), emit


@intrinsic
def with_vec(typing: Any, tile: Any, vec: Any) -> Typed | None:
    """The same numbers in vectors of `vec`, which must be a constant."""
    if not hasattr(vec, "literal_value"):
        return None
    result = TileType(tile.dtype, tile.array.count // vec.literal_value, vec.literal_value)
    return result(tile, vec), lambda context, builder, _, values: values[0]


@intrinsic
def cut_columns(typing: Any, tile: Any, vec: Any) -> Typed | None:
    """A tuple of Tiles with `vec` numbers of each vector, which must be a constant."""
    if not hasattr(vec, "literal_value"):
        return None
    piece = TileType(tile.dtype, tile.vectors, vec.literal_value)
    result = types.UniTuple(piece, tile.vec // piece.vec)

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        vectors, firsts = tile.unpack_vectors(builder, values[0]), range(0, tile.vec, piece.vec)
        pieces = [piece.pack([x for vector in vectors for x in vector[first : first + piece.vec]]) for first in firsts]
        return context.make_tuple(builder, result, pieces)

    return result(tile, vec), emit


@intrinsic
def joined_columns(typing: Any, tiles: Any) -> Typed:
    """The opposite of `cut_columns`."""
    piece = tiles[0]
    result = TileType(piece.dtype, piece.vectors, piece.vec * len(tiles))

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pieces = [piece.unpack_vectors(builder, builder.extract_value(values[0], i)) for i in range(len(tiles))]
        return result.pack([number for vectors in zip(*pieces) for vector in vectors for number in vector])

    return result(tiles), emit


@intrinsic
def as_row(typing: Any, tile: Any) -> Typed:
    """The same numbers in one vector."""
    return TileType(tile.dtype, 1, tile.array.count)(tile), lambda context, builder, _, values: values[0]


@intrinsic
def any_of(typing: Any, mask: Any) -> Typed:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return reduce(operator.or_, mask.unpack(builder, values[0])).raw

    return types.boolean(mask), emit


@intrinsic
def rows_like(typing: Any, tile: Any, model: Any) -> Typed:
    """The same numbers in as many vectors as `model` has."""
    result = TileType(tile.dtype, model.vectors, tile.array.count // model.vectors)
    return result(tile, model), lambda context, builder, _, values: values[0]


@intrinsic
def joined(typing: Any, tiles: Any) -> Typed:
    """The vectors of a tuple of like Tiles, in one. It undoes `cut`."""
    piece = tiles[0]
    result = TileType(piece.dtype, len(tiles) * piece.vectors, piece.vec)

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pieces = (piece.unpack(builder, builder.extract_value(values[0], i)) for i in range(len(tiles)))
        return result.pack([number for numbers in pieces for number in numbers])

    return result(tiles), emit


@intrinsic
def transposed(typing: Any, tile: Any) -> Typed:
    """A vector for each of the places in a vector."""
    result = TileType(tile.dtype, tile.vec, tile.vectors)

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return result.pack([number for column in zip(*tile.unpack_vectors(builder, values[0])) for number in column])

    return result(tile), emit
