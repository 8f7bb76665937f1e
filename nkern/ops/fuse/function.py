"""What `fuse` returns: it sorts a call's arguments, and finds or traces the op for them."""

import functools
import inspect
import itertools
import pickle
import re
import sys
from collections.abc import Callable, Sequence
from operator import attrgetter, itemgetter
from types import ModuleType
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np

from nkern.arrays import adapters
from nkern.core.scalars import is_number
from nkern.dispatch.op import Op
from nkern.errors import kind_of
from nkern.ops.fuse.expression import Expression
from nkern.ops.fuse.plan import ops_of
from nkern.ops.fuse.tracer import StandIn, Trace

_ARRAY, _NUMBER = 2, 3
"""The roles of arguments. One that chooses among traces, such as None or True, stands for itself."""

_SERIALS = itertools.count()
_LIVING: WeakValueDictionary[str, "Fused"] = WeakValueDictionary()
_COMPILED = ModuleType("compiled")
"""Where Dynamo finds what was traced for it. It would not see a dict change while it compiles."""


class _Traced(NamedTuple):
    """The function for one way of calling it."""

    op: Op
    bwd: Op
    arrays: Callable[[Any], tuple[Any, ...]]
    numbers: Callable[[Any], tuple[Any, ...]]
    """These pick from a call's arguments."""
    is_tuple: bool


class Fused:
    """What `fuse` makes of a function."""

    __wrapped__: Callable[..., Any]

    def __init__(self, function: Callable[..., Any]) -> None:
        self.__name__ = self.__qualname__ = "fused"
        functools.update_wrapper(self, function, updated=())
        self._serial = str(next(_SERIALS))  # Dynamo would make a symbol of an integer.
        _LIVING[self._serial] = self
        self._by_roles: dict[Any, _Traced] = {}
        self._by_types: dict[Any, _Traced] = {}
        """A quicker way to those whose arguments' types tell their roles."""

    def __call__(self, /, *args: Any, out: Any = None, **named: Any) -> Any:
        if not (named or adapters.is_dynamo_tracing()) and (traced := self._by_types.get(tuple(map(type, args)))):
            return traced.op.run(traced.arrays(args), traced.numbers(args), out)
        given = (*args, *named.values())
        if any(isinstance(each, StandIn) for each in given) and out is None:
            return self.__wrapped__(*args, **named)
        traced = self._traced(given, tuple(named))
        if not traced.is_tuple or traced.op.results > 1:
            return traced.op.run(traced.arrays(given), traced.numbers(given), out)
        return (traced.op.run(traced.arrays(given), traced.numbers(given), out[0] if type(out) is tuple else out),)

    def bwd(self, grad: Any, /, *args: Any, out: Any = None, **named: Any) -> Any:
        """The gradient of each array argument, given the result's: a tuple if there are several."""
        given = (*args, *named.values())
        is_usual = not (named or adapters.is_dynamo_tracing())
        traced = (is_usual and self._by_types.get(tuple(map(type, args)))) or self._traced(given, tuple(named))
        bwd, count = traced.bwd, traced.op.results
        if traced.is_tuple and not (isinstance(grad, tuple | list) and len(grad) == count):
            found = f"has {len(grad)} entries" if isinstance(grad, tuple | list) else f"is {kind_of(grad)}"
            raise TypeError(f"{bwd.name}: grad {found}, expected a tuple of {count} like the results")
        if grad is None:
            raise TypeError(f"{bwd.name}: grad is None, expected an array")
        arrays = traced.arrays(given) + (tuple(grad) if traced.is_tuple else (grad,))
        return bwd.run(arrays, (*traced.numbers(given), "1" * bwd.results), out)

    def __repr__(self) -> str:
        return f"<fused function {self.__qualname__}>"

    def __reduce__(self) -> Any:
        """By name if another process could import it, and otherwise by its code."""
        try:
            if self.__module__ != "__main__" and attrgetter(self.__qualname__)(sys.modules[self.__module__]) is self:
                return self.__qualname__
        except (KeyError, AttributeError):
            pass
        import cloudpickle

        return _unpickled, (cloudpickle.dumps(self.__wrapped__),)

    def _traced(self, given: tuple[Any, ...], keywords: tuple[str, ...]) -> _Traced:
        key = tuple(map(_role, given)), keywords
        if adapters.is_dynamo_tracing():
            from nkern.interop.torch.tracing import constant

            return getattr(_COMPILED, constant(_for_dynamo, self._serial, *key))
        traced = self._for_roles(*key)
        is_plain = traced.is_tuple == (traced.op.results > 1) and not any(isinstance(x, StandIn) for x in given)
        if is_plain and not keywords and all(role in (_ARRAY, _NUMBER, None) for role in key[0]):
            self._by_types[tuple(map(type, given))] = traced
        return traced

    def _for_roles(self, *key: Any) -> _Traced:
        return self._by_roles.get(key) or self._by_roles.setdefault(key, self._trace(*key))

    def _trace(self, roles: tuple[Any, ...], keywords: tuple[str, ...]) -> _Traced:
        trace, count = Trace(_identifier(self.__name__)), len(roles) - len(keywords)
        stand_ins, places = list(roles), dict[int, list[int]]({_ARRAY: [], _NUMBER: []})
        for place, name in self._names(count, keywords).items():
            if roles[place] in (list, tuple, dict):
                found = kind_of(roles[place]())
                raise TypeError(f"{trace.name}: {name} is {found}, expected an array, a number, None, a bool or a str")
            if roles[place] in places:
                places[roles[place]].append(place)
                stand_ins[place] = trace.record("array" if roles[place] == _ARRAY else "number", detail=name)
        if not places[_ARRAY]:
            raise TypeError(f"{trace.name}: no argument is an array, expected at least one")
        results, is_tuple = trace.call(self.__wrapped__, stand_ins[:count], dict(zip(keywords, stand_ins[count:])))
        ops = ops_of(Expression(trace.name, tuple(trace.operations), results))
        return _Traced(*ops, _picker(places[_ARRAY]), _picker(places[_NUMBER]), is_tuple)

    def _names(self, count: int, keywords: tuple[str, ...]) -> dict[int, str]:
        """Of a call's arguments, by their places in it, in the order of the function's parameters."""
        try:
            signature = inspect.signature(self.__wrapped__)
            bound = signature.bind(*range(count), **{name: count + i for i, name in enumerate(keywords)})
        except TypeError as error:
            raise TypeError(f"{self.__name__}: {error}") from None
        except ValueError:  # It is written in C.
            return {place: f"x{place}" for place in range(count + len(keywords))}
        names: dict[int, str] = {}
        for name, found in bound.arguments.items():
            if isinstance(found, tuple):
                names |= {place: f"{name}_{i}" for i, place in enumerate(found)}
            else:
                names |= {place: key for key, place in found.items()} if isinstance(found, dict) else {found: name}
        return {place: name if name == _identifier(name) else f"arg_{place}" for place, name in names.items()}


def _for_dynamo(serial: str, roles: tuple[Any, ...], keywords: tuple[str, ...]) -> str:
    """Dynamo runs this for real, on constants. A cached backward graph may name the gradient's op before we run it."""
    from nkern.interop.torch.custom_ops import declare

    traced, name = _LIVING[serial]._for_roles(roles, keywords), f"traced_{next(_SERIALS)}"
    declare(traced.op)
    declare(traced.bwd)
    arrays, numbers = (_readable(pick(range(len(roles)))) for pick in (traced.arrays, traced.numbers))
    setattr(_COMPILED, name, traced._replace(arrays=arrays, numbers=numbers))
    return name


def _readable(places: Sequence[int]) -> Callable[[Any], tuple[Any, ...]]:
    """As `_picker`, in Python that Dynamo can read."""
    return lambda given: tuple([given[place] for place in places])


def _unpickled(code: bytes) -> Fused:
    return Fused(pickle.loads(code))


def _role(argument: Any) -> Any:
    if argument is None or isinstance(argument, bool | np.bool_ | str):
        return argument
    return _NUMBER if is_number(argument) else type(argument) if type(argument) in (list, tuple, dict) else _ARRAY


def _identifier(name: str) -> str:
    """One that torch's schemas take."""
    return re.sub(r"\W", "", name, flags=re.ASCII).lstrip("0123456789") or "fused"


def _picker(places: Sequence[int]) -> Callable[[Any], tuple[Any, ...]]:
    first = places[0] if places else 0
    return itemgetter(*places) if len(places) > 1 else itemgetter(slice(first, first + len(places)))
