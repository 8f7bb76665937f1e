"""Symbolic sizes and scalars, so that one plan serves many calls.

A planner is plain Python that is run once, on Symbols. Each has the value of the call at hand, and a Trace notes the
arithmetic that is done with it. Whatever the planner learns of a Symbol becomes a guard: a comparison bounds it, and
`int()`, `hash()` or an index pins it. The trace then compiles to a function that checks the guards for another call,
and works out the values that its launches need.
"""

import functools
import itertools
import math
import numbers
import operator
import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

Fill = Callable[[Any], list[Any] | None]
"""From a call's options to its values, or None if a guard fails."""
Specialize = Callable[[Any], Fill | None]
"""From a call's shapes to its Fill, or None if a guard fails."""


class Stage(IntEnum):
    """How often a value is worked out."""

    ONCE, PER_SHAPE, PER_CALL = range(3)


@dataclass(eq=False)
class _Node:
    name: str
    source: str
    inputs: list["_Node"]
    stage: Stage
    value: Any
    low: float = -math.inf
    high: float = math.inf
    """The guards on a number."""
    is_pinned: bool = False


class Trace:
    def __init__(self) -> None:
        self._nodes: dict[str, _Node] = {}
        self._constants: dict[int, Any] = {}
        self.is_open = True

    def roots(self, shapes: Any, options: Any) -> tuple["Symbol", "Symbol"]:
        """The arguments of the Specialize and of the Fill."""
        shapes = _Node("shapes", "", [], Stage.PER_SHAPE, shapes)
        return Symbol(self, shapes), Symbol(self, _Node("options", "", [], Stage.PER_CALL, options))

    def node(self, template: str, value: Any, *arguments: Any) -> "Symbol":
        """The Symbol for `template`, with the arguments' source in its braces."""
        if not self.is_open:
            raise RuntimeError("a symbolic size has outlived its plan")
        source = template.format(*map(self._source, arguments))
        if source not in self._nodes:
            inputs = [symbol.node for symbol in _symbols(arguments)]
            stage = max(node.stage for node in inputs)
            self._nodes[source] = _Node(f"t{len(self._nodes)}", source, inputs, stage, value)
        return Symbol(self, self._nodes[source])

    def compile(self, values: Sequence[Any]) -> Specialize:
        """Close the trace. A value may be a tuple of Symbols."""
        values = [self._named(value) if stage_of(value) else _plain(value) for value in values]
        self.is_open = False
        live = {symbol.node for symbol in _symbols(values)} | set(filter(self._guard, self._nodes.values()))
        lines: dict[Stage, list[str]] = {Stage.PER_SHAPE: [], Stage.PER_CALL: []}
        for node in reversed(self._nodes.values()):
            if node in live:
                live.update(node.inputs)
                lines[node.stage] += [f"if not {guard}: return"] if (guard := self._guard(node)) else []
                lines[node.stage].append(f"{node.name} = {node.source}")
        per_shape, per_call = (reversed(each) for each in lines.values())
        fill = _function("fill(options)", [*per_call, f"return [{', '.join(map(self._source, values))}]"])
        source = "\n".join(_function("specialize(shapes)", [*per_shape, *fill, "return fill"]))
        names = {f"c{number}": constant for number, constant in enumerate(self._constants.values())}
        exec(_compiled(source), names)
        return names["specialize"]

    def _named(self, value: Any) -> "Symbol":
        is_node = isinstance(value, Symbol) and (value.scale, value.shift) == (1, 0)
        return value if is_node else self.node("{}", None, value)

    def _guard(self, node: _Node) -> str:
        if node.is_pinned:
            return f"{node.name} {'is' if isinstance(node.value, type) else '=='} {self._source(node.value)}"
        low, high = f"{node.low} <= " * (node.low > -math.inf), f" <= {node.high}" * (node.high < math.inf)
        return (low or high) and f"{low}{node.name}{high}"

    def _source(self, value: Any) -> str:
        if isinstance(value := _plain(value), Symbol):
            name, scale, shift = value.node.name, value.scale, value.shift
            return (
                name
                if (scale, shift) == (1, 0)
                else f"({f'{scale} * ' * (scale != 1)}{name}{f' + {shift}' * bool(shift)})"
            )
        if stage_of(value):
            return f"({''.join(f'{self._source(item)}, ' for item in value)})"
        if type(value) in (int, bool, type(None)):
            return f"({value})"
        value = concrete(value)  # Only the id of what is kept cannot be used again.
        self._constants[id(value)] = value
        return f"c{list(self._constants).index(id(value))}"


def _function(signature: str, body: Iterable[str]) -> list[str]:
    return [f"def {signature}:", *(f"    {line}" for line in body)]


@functools.lru_cache(256)
def _compiled(source: str) -> Any:
    return compile(source, "<nkern's guards>", "exec")


def _binary(function: Callable[[Any, Any], Any], sign: str) -> tuple[Callable[..., Any], Callable[..., Any]]:
    def operate(a: Any, b: Any) -> Any:
        a, b = _plain(a), _plain(b)
        if not (isinstance(a, numbers.Real) and isinstance(b, numbers.Real)):
            return NotImplemented
        symbol = next(_symbols((a, b)), None)
        if symbol is None:
            return function(a, b)
        folded = _folded(sign, a, b) if is_integer(a) and is_integer(b) else None
        return symbol.trace.node(f"{{}} {sign} {{}}", function(_peek(a), _peek(b)), a, b) if folded is None else folded

    return operate, lambda b, a: operate(a, b)


def _folded(sign: str, a: Any, b: Any) -> Any:
    """The result, if it is a multiple of one node plus a constant. So most guards become bounds on a few nodes."""
    symbol, *others = _symbols((a, b))
    if others and others[0].node is not symbol.node:
        return None
    (scale, shift), (other_scale, other) = (
        (x.scale, x.shift) if isinstance(x, Symbol) else (0, int(x)) for x in (a, b)
    )
    if sign in "+-":
        scale, shift = (scale + other_scale, shift + other) if sign == "+" else (scale - other_scale, shift - other)
    elif sign == "*" and not others:
        scale, shift = scale * other + other_scale * shift, shift * other
    elif sign in ("//", "%") and not other_scale and scale % other == 0:
        scale, shift = (scale // other, shift // other) if sign == "//" else (0, shift % other)
    else:
        return None
    return Symbol(symbol.trace, symbol.node, scale, shift) if scale else shift


def _comparison(function: Callable[[Any, Any], bool], sign: str, of_difference: Callable[[Any], bool]) -> Any:
    decide = _binary(function, sign)[0]

    def compare(a: Any, b: Any) -> Any:
        if is_integer(a) and is_integer(b):
            return of_difference(a - b)
        if sign != "==" and type(a.value) is float and type(b) in (int, float) and math.isfinite(a.value + b):
            return _is_within(a.node, function, b)
        return concrete(decide(a, b))

    return compare


def _is_within(node: _Node, function: Callable[[Any, Any], bool], limit: float) -> bool:
    """A float's comparison with a constant, with a guard that keeps it so."""
    answer = function(node.value, limit)
    upwards = function(math.inf, limit) == answer
    if function(limit, limit) != answer:
        limit = math.nextafter(limit, math.inf if upwards else -math.inf)
    node.low, node.high = (max(node.low, limit), node.high) if upwards else (node.low, min(node.high, limit))
    return answer


def _is_natural(x: Any) -> bool:
    """`x >= 0`, with a guard that keeps it so."""
    if not isinstance(x := _plain(x), Symbol):
        return x >= 0
    node, answer = x.node, x.value >= 0
    scale, shift = (x.scale, x.shift) if answer else (-x.scale, -x.shift - 1)
    if scale > 0:
        node.low = max(node.low, -(shift // scale))
    else:
        node.high = min(node.high, shift // -scale)
    node.is_pinned = node.low == node.high
    return answer


@numbers.Real.register
class Symbol:
    """`scale * node + shift`. It is no `int`, so that no function of C's can read it unseen."""

    __slots__ = ("node", "scale", "shift", "trace")
    __array_ufunc__ = None

    def __init__(self, trace: Trace, node: _Node, scale: int = 1, shift: int = 0) -> None:
        self.trace, self.node, self.scale, self.shift = trace, node, scale, shift

    @property
    def value(self) -> Any:
        """In the call at hand. To read it leaves no guard."""
        return self.node.value if (self.scale, self.shift) == (1, 0) else self.scale * self.node.value + self.shift

    __add__, __radd__ = _binary(operator.add, "+")
    __sub__, __rsub__ = _binary(operator.sub, "-")
    __mul__, __rmul__ = _binary(operator.mul, "*")
    __truediv__, __rtruediv__ = _binary(operator.truediv, "/")
    __floordiv__, __rfloordiv__ = _binary(operator.floordiv, "//")
    __mod__, __rmod__ = _binary(operator.mod, "%")
    __lshift__, __rlshift__ = _binary(operator.lshift, "<<")
    __rshift__, __rrshift__ = _binary(operator.rshift, ">>")

    __ge__ = _comparison(operator.ge, ">=", _is_natural)
    __le__ = _comparison(operator.le, "<=", lambda difference: _is_natural(-difference))
    __lt__ = _comparison(operator.lt, "<", lambda difference: not _is_natural(difference))
    __gt__ = _comparison(operator.gt, ">", lambda difference: not _is_natural(-difference))
    __eq__ = _comparison(operator.eq, "==", lambda difference: _is_natural(difference) and _is_natural(-difference))

    def __neg__(self) -> Any:
        return self * -1

    def __abs__(self) -> Any:
        return self if self >= 0 else -self

    def __bool__(self) -> bool:
        return self != 0

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Any, Any]:
        return other // self, other % self

    def __getitem__(self, index: int) -> "Symbol":
        return self.trace.node(f"{{}}[{index}]", self.value[index], self)

    def pin_type(self, index: int) -> None:
        """Of an item. Before the item is taken, it is a guard that comes before any on the item itself."""
        concrete(self.trace.node(f"type({{}}[{index}])", type(self.value[index]), self))

    def bit_length(self) -> Any:
        return apply(int.bit_length, self)

    def __float__(self) -> float:
        return float(concrete(self))

    def __index__(self) -> int:
        return operator.index(concrete(self))

    def __hash__(self) -> int:
        return hash(concrete(self))

    def __repr__(self) -> str:
        """Only for errors, which end a plan."""
        return repr(self.value)


def is_integer(x: Any) -> bool:
    return type(x.node.value) is int if isinstance(x, Symbol) else isinstance(x, numbers.Integral)


def apply(function: Callable[..., Any], *arguments: Any) -> Any:
    """A call of a pure function that leaves no guard on its arguments, which may be tuples of Symbols."""
    value, symbol = function(*_peek(arguments)), next(_symbols(arguments), None)
    return (
        value if symbol is None else symbol.trace.node(f"{{}}({'{}, ' * len(arguments)})", value, function, *arguments)
    )


def concrete(x: Any) -> Any:
    """`x` with its Symbols pinned to their values."""
    for symbol in _symbols((x,)):
        if not symbol.trace.is_open or isinstance(symbol.value, float):  # No `==` tells -0.0 from 0.0.
            raise RuntimeError("a run-time value cannot be made a constant")
        symbol.node.is_pinned = True
    return _peek(x)


def gcd(*terms: Any) -> int:
    """Of terms that include a constant. It is usually clear whatever the Symbols' values, and otherwise is pinned."""
    divisor = math.gcd(*(term for term in map(_plain, terms) if not isinstance(term, Symbol)))
    for symbol in _symbols(terms):
        if not divisor or symbol % divisor:
            divisor = concrete(apply(math.gcd, divisor, symbol))
    return divisor


def packed(fields: Iterable[tuple[str, Any]]) -> Any:
    """The bytes of these values, each with its format for `struct`. Each is packed no more often than it changes."""
    fields = list(fields)
    for stage in Stage:
        runs = [list(run) for _, run in itertools.groupby(fields, lambda field: stage_of(field[1]) > stage)]  # noqa: B023
        fields = [field for run in runs for field in (run if stage_of(run[0][1]) > stage else [_joined(run)])]
    return fields[0][1]


def _joined(fields: list[tuple[str, Any]]) -> tuple[str, Any]:
    formats, values = zip(*fields)
    layout = struct.Struct("=" + "".join(formats))
    return fields[0] if formats == (f"{layout.size}s",) else (f"{layout.size}s", apply(layout.pack, *values))


def stage_of(x: Any) -> Stage:
    return max((symbol.node.stage for symbol in _symbols((x,))), default=Stage.ONCE)


def _symbols(values: Iterable[Any]) -> Iterator[Symbol]:
    """Those that are not pinned, within tuples too."""
    for x in values:
        if isinstance(x, tuple):
            yield from _symbols(x)
        elif isinstance(x, Symbol) and not x.node.is_pinned:
            yield x


def _plain(x: Any) -> Any:
    return x.value if isinstance(x, Symbol) and x.node.is_pinned else x


def _peek(x: Any) -> Any:
    if not isinstance(x, tuple):
        return x.value if isinstance(x, Symbol) else x
    items = [_peek(item) for item in x]
    if all(map(operator.is_, items, x)):
        return x
    return x._make(items) if hasattr(x, "_make") else tuple(items)
