"""Intrinsics that are the same on both Numba targets. Each target registers them with its own compiler."""

import functools
import importlib
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import typeof, types

from nkern.jit.arguments import Const, Function, Signature, Tag, Word
from nkern.jit.composition import Composition
from nkern.jit.values import I32, I64, Value, scalar_type

Typed = tuple[Any, Callable[..., Any]]
"""What an intrinsic returns: its signature, and the function that emits it."""


class TagType(types.Dummy):
    """The type of a `Tag`, which holds the value and takes no room."""

    def __init__(self, value: Any) -> None:
        self.value = value
        super().__init__(f"Tag({value})")


def find_function(package: str, name: str) -> Any:
    module, _, attribute = name.rpartition(".")
    return getattr(importlib.import_module(f"{package}.{module}"), attribute)


class _Held(NamedTuple):
    """A value in a Composition. It has only a type until code is emitted."""

    kind: Any
    raw: Any = None


@functools.cache
def _composed(composition: Composition, package: str, intrinsic: Any) -> Any:
    """An intrinsic that makes the composition's calls: once to find their types, and again to emit them."""

    def walk(typing: Any, given: _Held, context: Any = None, builder: Any = None) -> _Held:
        def opened(value: _Held) -> Any:
            if not isinstance(value.kind, types.BaseAnonymousTuple):
                return value
            return tuple(
                opened(_Held(kind, builder and builder.extract_value(value.raw, i)))
                for i, kind in enumerate(value.kind)
            )

        def closed(value: Any) -> _Held:
            if isinstance(value, _Held):
                return value
            items = [closed(item) for item in value]
            kind = types.BaseTuple.from_types([item.kind for item in items])
            return _Held(kind, builder and context.make_tuple(builder, kind, [item.raw for item in items]))

        def constant(leaf: Any) -> _Held:
            if isinstance(leaf, Const):
                return _Held(types.int64, I64(leaf.value))
            kind = types.none if leaf is None else _function_type(typing, leaf, package, intrinsic)
            return _Held(kind, builder and context.get_dummy_value())

        def call(function: _Held, *given: Any) -> Any:
            arguments = [closed(argument) for argument in given]
            found = function.kind.get_call_type(typing, tuple(argument.kind for argument in arguments), {})
            if not builder:
                return opened(_Held(found.return_type))
            raws = [context.cast(builder, x.raw, x.kind, wanted) for x, wanted in zip(arguments, found.args)]
            return opened(_Held(found.return_type, context.get_function(function.kind, found)(builder, raws)))

        return closed(composition.walk(opened(given), constant, call))

    def composed(typing: Any, *kinds: Any) -> Typed:
        given = types.StarArgTuple.from_types([types.unliteral(kind) for kind in kinds])

        def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
            return walk(typing, _Held(given, values[0]), context, builder).raw

        return walk(typing, _Held(given)).kind(given), emit

    return intrinsic(composed)


def _function_type(typing: Any, leaf: Function | Composition, package: str, intrinsic: Any) -> Any:
    found = find_function(package, leaf.name) if isinstance(leaf, Function) else _composed(leaf, package, intrinsic)
    typing.refresh()  # It has yet to hear of an intrinsic that is this new.
    return typing.resolve_value_type(found)


def unpacker(signature: Signature, package: str, real_type: Callable[[str], Any], intrinsic: Any) -> Any:
    """An intrinsic that rebuilds the tree of arguments from its words, which are a tuple or behind a pointer.

    `real_type` gives the type of a real of the named dtype; that type's `holding` makes one from a scalar.
    `intrinsic` is the target's own decorator.
    """

    def unpack(typing: Any, words: Any) -> Typed:
        def type_of(node: Any) -> Any:
            match node:
                case None:
                    return types.none
                case Tag(value):
                    return TagType(value)
                case Function(name):
                    return typeof(find_function(package, name))
                case Composition():
                    return _function_type(typing, node, package, intrinsic)
                case Word(real=str(dtype)):
                    return real_type(dtype)
                case tuple():
                    return types.BaseTuple.from_types([type_of(item) for item in node], type(node))
            return types.int64

        def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
            def word(index: int) -> Any:
                if isinstance(words, types.BaseTuple):
                    return builder.extract_value(values[0], index)
                return builder.load(builder.gep(values[0], [I64(index)]))

            def value_of(node: Any) -> Any:
                match node:
                    case Const(value):
                        return I64(int(value))
                    case Word(index, real=str(dtype)):
                        bits = word(index) if dtype == "float64" else builder.trunc(word(index), I32)
                        return real_type(dtype).holding(Value(builder, bits).bits_as(scalar_type(np.dtype(dtype))))
                    case Word(index, address=int(address)):
                        return builder.add(word(signature.constants + address), word(index))
                    case Word(index):
                        return word(index)
                    case tuple():
                        return context.make_tuple(builder, type_of(node), [value_of(item) for item in node])
                return context.get_dummy_value()

            return value_of(signature.tree)

        return type_of(signature.tree)(words), emit

    return intrinsic(unpack)


def static_map(typing: Any, function: Any, items: Any, arguments: Any) -> Typed:
    """`tuple(function(item, *arguments) for item in items)` over items of unlike types. None stays None."""
    calls = [None if item == types.none else function.get_call_type(typing, (item, *arguments), {}) for item in items]
    results = types.BaseTuple.from_types([call.return_type if call else types.none for call in calls])

    def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
        rest = [builder.extract_value(values[2], i) for i in range(len(arguments))]

        def apply(i: int, call: Any) -> Any:
            given = zip([builder.extract_value(values[1], i), *rest], (items[i], *arguments), call.args)
            implementation = context.get_function(function, call)
            return implementation(builder, [context.cast(builder, *argument) for argument in given])

        found = [apply(i, call) if call else context.get_dummy_value() for i, call in enumerate(calls)]
        return context.make_tuple(builder, results, found)

    return results(function, items, arguments), emit


def static_reduce(typing: Any, function: Any, items: Any, state: Any, arguments: Any) -> Typed:
    """`state = function(item, state, *arguments)` for each of a tuple's items: a loop that is surely unrolled."""
    call = function.get_call_type(typing, (items[0], state, *arguments), {})

    def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
        rest, result = [builder.extract_value(values[3], i) for i in range(len(arguments))], values[2]
        for i in range(len(items)):
            result = context.get_function(function, call)(builder, [builder.extract_value(values[1], i), result, *rest])
        return result

    return state(function, items, state, arguments), emit


def overloader(
    kind: type, typed: Callable[..., Typed | None], type_callable: Any, lower_builtin: Any
) -> Callable[..., None]:
    """A function that gives `kind` an operator, without the compilation that Numba's `overload` costs each time.

    `typed(formula, compares, *argument types)` is the operator as an intrinsic, or None for other types.
    """

    def overload(name: Any, formula: Callable[..., Value], arity: int, compares: bool = False) -> None:
        def result(*kinds: Any) -> Any:
            found = typed(formula, compares, *kinds)
            return found and found[0].return_type

        def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            found = typed(formula, compares, *signature.args)
            assert found is not None
            return found[1](context, builder, signature, values)

        type_callable(name)(lambda context: (lambda a: result(a)) if arity == 1 else (lambda a, b: result(a, b)))
        mixed = [(kind, kind), (kind, types.Number), (types.Number, kind), (kind, types.Boolean)]
        for kinds in mixed if arity == 2 else [(kind,)]:
            lower_builtin(name, *kinds)(emit)

    return overload


def nothing(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    """The emitter of an intrinsic that has nothing to do."""
    return context.get_dummy_value()


def field_type(record: Any, name: str) -> Any:
    """The type of a field of a named tuple."""
    return record[record.fields.index(name)]


def field(builder: ir.IRBuilder, record: Any, value: Any, name: str) -> Any:
    return builder.extract_value(value, record.fields.index(name))


def with_arity(count: int, define: Callable[..., Any]) -> Callable[..., Any]:
    """`define` behind a signature of exactly `count` arguments after the first, as Numba wants of an intrinsic."""
    signatures: tuple[Callable[..., Any], ...] = (
        lambda typing, a: define(a),
        lambda typing, a, b: define(a, b),
        lambda typing, a, b, c: define(a, b, c),
    )
    return signatures[count - 1]
