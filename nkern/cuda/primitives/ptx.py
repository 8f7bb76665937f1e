"""Inline PTX, for what Numba has no name for."""

from collections.abc import Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.cuda.extending import intrinsic

from nkern.jit.lowering import Typed
from nkern.jit.values import F32, F64, I16, I32, I64, VOID, Value, call

_CONSTRAINTS = {I16: "h", I32: "r", I64: "l", F32: "f", F64: "d"}
_INTEGERS = {"r": types.int32, "l": types.int64, "n": types.int32}


def pure(text: str, result: ir.Type, *arguments: Value, builder: ir.IRBuilder | None = None) -> Value:
    """An instruction that depends on its arguments alone. In `text`, $0 is the result and they follow."""
    return _valued(builder or arguments[0].builder, text, result, arguments, False)


def convergent(text: str, result: ir.Type, *arguments: Value) -> Value:
    """The same, for one that the whole warp must reach together."""
    return _valued(arguments[0].builder, text, result, arguments, True)


def effect(
    builder: ir.IRBuilder, text: str, *arguments: Value, updated: Sequence[Value] = (), when: Value | None = None
) -> list[Value]:
    """An instruction that keeps its place in the program. It may change `updated`, which come first in `text`.

    `when` is a predicate, not a branch, so the loads of a whole Tile can still be issued together.
    """
    if when is not None:
        text = f"{{ .reg .pred on; setp.ne.b32 on, ${len(updated) + len(arguments)}, 0; @on {text} }}"
        arguments += (when.cast("zext", I32),)
    kinds = [item.element for item in updated]
    result = ir.LiteralStructType(kinds) if len(kinds) > 1 else kinds[0] if kinds else VOID
    constraints = [f"={_CONSTRAINTS[kind]}" for kind in kinds]
    constraints += [*(_CONSTRAINTS[item.element] for item in arguments), *map(str, range(len(kinds))), "~{memory}"]
    raw = _assemble(builder, text, result, constraints, [*arguments, *updated], True)
    return [Value(builder, builder.extract_value(raw, i) if len(kinds) > 1 else raw) for i in range(len(kinds))]


def lane(builder: ir.IRBuilder) -> Value:
    return pure("mov.u32 $0, %laneid;", I32, builder=builder)


def libdevice(name: str, *arguments: Value) -> Value:
    """A function of NVIDIA's maths library, in the arguments' precision."""
    first = arguments[0]
    symbol = f"__nv_{name}" if first.element == F64 else f"__nv_{name}f"
    return first.new(call(first.builder, symbol, first.element, [argument.raw for argument in arguments]))


def registers(first: int, count: int) -> str:
    """Operands `first` and on, as PTX writes a vector."""
    return "{" + ", ".join(f"${first + i}" for i in range(count)) + "}"


def instruction(text: str, widths: str = "") -> Any:
    """A primitive with an effect and no result. It takes integers: of 32 bits ("r"), of 64 ("l") or constant ("n")."""

    @intrinsic
    def primitive(typing: Any, *given: Any) -> Typed:
        def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            items = zip(given, (_INTEGERS[letter] for letter in widths), strict=True)
            raws = [context.cast(builder, builder.extract_value(values[0], i), *kinds) for i, kinds in enumerate(items)]
            _assemble(builder, text, VOID, [*widths, "~{memory}"], [Value(builder, raw) for raw in raws], True)
            return context.get_dummy_value()

        return types.none(types.StarArgTuple.from_types(given)), emit

    return primitive


def _valued(builder: ir.IRBuilder, text: str, result: ir.Type, arguments: Sequence[Value], ordered: bool) -> Value:
    constraints = [f"={_CONSTRAINTS[result]}", *(_CONSTRAINTS[item.element] for item in arguments)]
    return Value(builder, _assemble(builder, text, result, constraints, arguments, ordered))


def _assemble(
    builder: ir.IRBuilder, text: str, result: ir.Type, constraints: list[str], arguments: Sequence[Value], ordered: bool
) -> Any:
    raws = [item.raw for item in arguments]
    raw = builder.asm(ir.FunctionType(result, [raw.type for raw in raws]), text, ",".join(constraints), raws, ordered)
    if ordered:
        raw.attributes.add("convergent")  # Or LLVM may copy a barrier into each arm of a branch.
    else:
        raw.attributes.add("readnone")  # So that it can leave a loop.
        raw.attributes.add("nounwind")
    return raw
