"""Calls a function on stand-ins for its arguments, which record what it does with them."""

import inspect
import linecache
import traceback
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, NoReturn

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from nkern.arrays import adapters
from nkern.core.scalars import as_float, is_number
from nkern.errors import kind_of
from nkern.ir.schema import Schema
from nkern.ops.fuse.expression import COMPARISONS, REDUCTIONS, Operation

MOST_OPERATIONS = 200

_ARITHMETIC = ("add", "subtract", "multiply", "divide", "power", "negative", "positive", "absolute", "sign", "square")
_CURVES = ("sqrt", "exp", "expm1", "log", "log1p", "tanh", "sin", "cos")
_CHOICES = ("maximum", "minimum", "bitwise_and", "bitwise_or", "invert")
UFUNCS = {getattr(np, name): name for name in _ARITHMETIC + _CURVES + _CHOICES + COMPARISONS}
FUNCTIONS = {getattr(np, name): name for name in (*REDUCTIONS, "where", "clip")} | {np.amax: "max", np.amin: "min"}


@dataclass
class Trace:
    name: str
    operations: list[Operation] = field(default_factory=list)
    count: int = 0
    """Of those that compute."""

    def call(self, function: Callable[..., Any], args: Any, named: Any) -> tuple[tuple[int, ...], bool]:
        """The operations that `function` returns, and whether it does so in a tuple."""
        try:
            returned = function(*args, **named)
        except TypeError as error:
            line = _users_line(reversed([*traceback.walk_tb(error.__traceback__)]))
            raise TypeError(f"{self.name}: {error}{line}").with_traceback(error.__traceback__) from None
        results = returned if isinstance(returned, tuple) and returned else (returned,)
        for result in results:
            if not (isinstance(result, StandIn) and result._trace is self) or result._is_number:
                what = "a number" if getattr(result, "_is_number", False) else kind_of(result)
                code = getattr(function, "__code__", None)
                line = _quoted(code.co_filename, code.co_firstlineno) if code else ""
                raise TypeError(f"{self.name}: the function returns {what}, expected arrays made from its own{line}")
        return tuple(result._place for result in results), isinstance(returned, tuple)

    def record(self, function: str, *args: Any, detail: Any = None) -> "StandIn":
        own = [self._own(arg) for arg in args]
        self.count += bool(args)
        if self.count > MOST_OPERATIONS:
            self.refuse(f"operation {self.count}", f"one function may have {MOST_OPERATIONS}, so call two in turn")
        line = _users_line(traceback.walk_stack(inspect.currentframe())) if args else ""
        self.operations.append(Operation(function, tuple(arg._place for arg in own), detail, line))
        return StandIn(self, len(self.operations) - 1, function != "array" and all(arg._is_number for arg in own))

    def refuse(self, what: str, advice: str = "help(nkern.fuse) lists what can") -> NoReturn:
        raise TypeError(f"{what} can't be traced; {advice}")

    def _own(self, value: Any) -> "StandIn":
        if isinstance(value, StandIn) and value._trace is self:
            return value
        if isinstance(value, np.ndarray) and not value.ndim:  # What NumPy makes of its scalars in a comparison.
            value = value[()]
        if isinstance(value, bool | np.bool_):
            return self.record("constant", detail=repr(bool(value)))
        if is_number(value):
            return self.record("constant", detail=repr(as_float(value)))
        if isinstance(value, StandIn) or adapters.is_array(value):
            self.refuse("an array from outside the function", "pass it as an argument")
        self.refuse(f"{kind_of(value)} as an operand", "expected an array or a number")


def _refusing(what: str, *advice: str) -> Callable[..., Any]:
    return lambda self, *args, **named: self._trace.refuse(what, *advice)


def _reduction(name: str) -> Callable[..., "StandIn"]:
    def reduce(self: "StandIn", axis: Any = None, *others: Any, keepdims: bool = False, **named: Any) -> "StandIn":
        if others or named:
            self._trace.refuse(f"{name} with {next(iter(named), 'a dtype')}", "it takes only axis and keepdims")
        axis = axis[0] if isinstance(axis, tuple) and len(axis) == 1 else axis
        if not isinstance(axis, int | np.integer | None):
            self._trace.refuse(f"{name} with axis={axis!r}", "expected the last, -1")
        return self._trace.record(name, self, detail=(None if axis is None else int(axis), bool(keepdims)))

    return reduce


class StandIn(NDArrayOperatorsMixin):
    """An array or a number, in a function that is being traced."""

    def __init__(self, trace: Trace, place: int, is_number: bool) -> None:
        self._trace, self._place, self._is_number = trace, place, is_number

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, out: Any = None, **named: Any) -> "StandIn":
        name = f"np.{ufunc.__name__}" + f".{method}" * (method != "__call__")
        if ufunc not in UFUNCS or method != "__call__" or named:
            self._trace.refuse(f"{name} with {next(iter(named))}" if named and method == "__call__" else name)
        result = self._trace.record(UFUNCS[ufunc], *args)
        return result if out is None else self._trace._own(out[0])._updated(result)

    def __array_function__(self, function: Any, types: Any, args: Any, named: Any) -> "StandIn":
        name = FUNCTIONS.get(function)
        if name == "where" and len(args) == 3:
            return self._trace.record("where", *args)
        if name in (None, "where") or not args:
            self._trace.refuse(f"{function.__module__.replace('numpy', 'np')}.{function.__name__}")
        named = {key.removeprefix("a_"): value for key, value in named.items()}
        return getattr(self._trace._own(args[0]), name)(*args[1:], **named)

    def __nkern_op__(self, op: Schema, arrays: Any, options: Any, out: Any) -> "StandIn":
        if op.family not in ("activation", "gate") or op.vjp is None or out is not None:
            self._trace.refuse(f"nk.{op.name}" + " with out" * (out is not None))
        name, (x, *factors) = op.name.removesuffix("_mul"), arrays
        if name == "gelu":
            if options[0] not in ("none", "tanh"):
                raise ValueError(f"{op.name}: approximate is {options[0]!r}, expected 'none' or 'tanh'")
            name, options = "gelu_tanh" if options[0] == "tanh" else "gelu", ()
        if not all(self._trace._own(option)._is_number for option in options):
            self._trace.refuse(f"nk.{op.name} with an array as its parameter", "expected a number")
        y = self._trace.record(f"activation.{name}", x, *options)
        return y * factors[0] if factors else y

    sum, mean, var, max, min = map(_reduction, REDUCTIONS)

    def clip(self, min: Any = None, max: Any = None, *others: Any, **named: Any) -> "StandIn":
        if others or named:
            self._trace.refuse(f"clip with {next(iter(named), 'out')}")
        floored = self if min is None else self._trace.record("maximum", self, min)
        return self._trace.record("positive", floored) if max is None else self._trace.record("minimum", floored, max)

    __bool__ = _refusing("an `if`, `and`, `or` or `not` on an array or a number", "use np.where, &, | and ~")
    __float__ = __int__ = __index__ = _refusing("a value as a Python number", "use NumPy's functions, not math's")
    __array__ = _refusing("a conversion to an ndarray")
    __getitem__ = _refusing("indexing", "pass a view as an argument, or reduce with keepdims=True")
    __setitem__ = _refusing("assignment to an index", "use np.where")
    __iter__, __len__, __round__ = _refusing("iteration"), _refusing("len()"), _refusing("round()")

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        self._trace.refuse(f".{name}")

    def __repr__(self) -> str:
        return f"<{'a number' if self._is_number else 'an array'} in the trace of {self._trace.name}>"

    def _updated(self, result: "StandIn") -> "StandIn":
        """For `+=` and the like, which rebind a number, but change an array under all its names."""
        if self._is_number:
            return result
        if self._trace.operations[self._place].function == "array":
            self._trace.refuse("a write to an argument", "return the new value, and call with out=")
        self._place = result._place
        return self


def _users_line(frames: Iterable[tuple[FrameType, int]]) -> str:
    """Of the innermost frame in the traced function that is neither NumPy's nor nkern's."""
    for frame, number in frames:
        if frame.f_code is Trace.call.__code__:
            break
        if frame.f_globals.get("__name__", "").partition(".")[0] not in ("nkern", "numpy"):
            return _quoted(frame.f_code.co_filename, number)
    return ""


def _quoted(file: str, number: int) -> str:
    return f'\n  File "{file}", line {number}\n    {linecache.getline(file, number).strip()}'.rstrip()
