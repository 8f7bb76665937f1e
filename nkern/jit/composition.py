"""A function that is a list of calls, put together at run time. It is a leaf of a kernel's arguments."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple


class Call(NamedTuple):
    """`results = function(*arguments)`. A string names a value, and any other leaf is compiled in. Tuples nest."""

    results: Any
    function: Any
    arguments: tuple[Any, ...]


@dataclass(frozen=True)
class Composition:
    parameters: tuple[Any, ...]
    calls: tuple[Call, ...]
    returned: Any = None

    def walk(self, given: tuple[Any, ...], constant: Callable[[Any], Any], call: Callable[..., Any]) -> Any:
        """Make the calls, on values of whatever kind `constant(leaf)` and `call(function, *arguments)` give."""
        values: dict[str, Any] = {}

        def assign(names: Any, value: Any) -> None:
            if isinstance(names, tuple):
                for pair in zip(names, value, strict=True):
                    assign(*pair)
            else:
                values[names] = value

        def read(tree: Any) -> Any:
            if isinstance(tree, tuple):
                return tuple(map(read, tree))
            return values[tree] if isinstance(tree, str) else constant(tree)

        assign(self.parameters, given)
        for results, function, arguments in self.calls:
            assign(results, call(*read((function, *arguments))))
        return read(self.returned)

    def leaves(self) -> Iterator[Any]:
        for _, function, arguments in self.calls:
            yield from (function, *arguments)
