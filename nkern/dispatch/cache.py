"""Finds the program for a call.

A call's key has its op, the options that are not run-time values, and a description of each array. A key that was
seen before is one look-up. A new one is offered to the programs that were planned for keys like it, and is planned only
if all their guards refuse it. The sizes in which it differs from the nearest of those are then symbolic.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

from nkern.core import symbolic
from nkern.core.bounded import BoundedDict
from nkern.core.symbolic import Fill, Specialize, Symbol, Trace
from nkern.dispatch.program import Program

Geometry = tuple[Any, Any] | None
"""An array's shape and strides, as its library gives them: the start of its description."""

Prepare = Callable[[Sequence[Geometry], Symbol], tuple[Program, list[Any]]]
"""Plans a call, given its arrays' geometries and its options with Symbols. It returns the values that it needs."""

_MOST_KEYS = 4096
_MOST_VARIANTS = 128


class _Variant(NamedTuple):
    program: Program
    specialize: Specialize
    example: tuple[Geometry, ...]
    """The geometries that it was planned for, with None for each symbolic size."""


class ProgramCache(BoundedDict[Hashable, tuple[Program, Fill]]):
    def __init__(self, most: int = _MOST_KEYS) -> None:
        super().__init__(most)
        self._variants: BoundedDict[Hashable, list[_Variant]] = BoundedDict(most)
        """For keys that differ only in sizes and strides. The last used is first."""

    def adapted(self, key: Hashable, kind: Hashable, arrays: Sequence[Any], options: Any) -> tuple[Program, Any] | None:
        """A program that serves these descriptions and options, and its values."""
        variants = self._variants.get(kind, [])
        for variant in variants:
            if (fill := variant.specialize(arrays)) and (values := fill(options)) is not None:
                if variant is not variants[0]:
                    self._variants[kind] = [variant, *[other for other in variants if other is not variant]]
                self.put(key, (variant.program, fill))
                return variant.program, values
        return None

    def planned(
        self, key: Hashable, kind: Hashable, arrays: Sequence[Any], options: Any, prepare: Prepare
    ) -> tuple[Program, Any]:
        variants, trace = self._variants.get(kind, []), Trace()
        geometries = tuple(array and (tuple(array[0]), tuple(array[1])) for array in arrays)
        examples = [variant.example for variant in variants]
        nearest = min(examples, key=lambda example: sum(_differences(geometries, example)), default=geometries)
        shapes, given = trace.roots(arrays, options)
        traced = _generalized(shapes, geometries, nearest, {})
        program, values = prepare(traced, given)
        variant = _Variant(program, trace.compile(values), _example(traced))
        self._variants.put(kind, [variant, *variants[: _MOST_VARIANTS - 1]])
        fill = variant.specialize(arrays)
        assert fill is not None
        self.put(key, (program, fill))
        return program, fill(options)


def _differences(sizes: Any, example: Any) -> Iterator[bool]:
    if isinstance(sizes, tuple):
        for pair in zip(sizes, example):
            yield from _differences(*pair)
    else:
        yield example is not None and sizes != example


def _generalized(symbol: Symbol, sizes: Any, example: Any, seen: dict[int, Symbol]) -> Any:
    """`sizes`, with Symbols where it differs from `example`. Equal ones are taken to be one size."""
    if sizes is None:
        return None
    if not isinstance(sizes, tuple):
        if sizes == example:
            return symbolic.concrete(symbol)
        first = seen.setdefault(sizes, symbol)
        return first if first == symbol else symbol
    if sizes == example and not (sizes and isinstance(sizes[0], tuple)):
        symbolic.concrete(symbol)
        return sizes
    return tuple(_generalized(symbol[i], *pair, seen) for i, pair in enumerate(zip(sizes, example)))


def _example(traced: Any) -> Any:
    if isinstance(traced, tuple):
        return tuple(map(_example, traced))
    return None if symbolic.stage_of(traced) else symbolic.concrete(traced)
