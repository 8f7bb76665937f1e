"""What is declared of an op. torch's custom ops and gradients, the lists of tests and docs/ops.md follow from it."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, NamedTuple, NewType

from nkern.core.dtypes import DTypeLike
from nkern.core.strides import Shape

Number = NewType("Number", float)
"""The type of an option that may be any float, infinite and NaN too."""
Axes = tuple[int, ...] | None
SCALARS = (float, float | None, Number)
"""The types of the options that are run-time values. Any other option is part of a program's key."""


class ShapeDtype(NamedTuple):
    """An array without its values. Sizes may be a tracing library's own, and so may the dtype."""

    shape: Shape
    dtype: DTypeLike


Wanted = list[ShapeDtype | None]
"""For each of an op's arrays, its shape and dtype if its gradient is wanted."""
Gradients = tuple[Any, ...]
"""One for each of an op's arrays, or None. The library casts one whose dtype is not its primal's."""

OPS: dict[str, "Schema"] = {}
"""By their keys."""
FUSED = "fused"
"""The family of users' own ops, which come and go, and so are not in `OPS`."""


@dataclass(eq=False, repr=False)
class Schema:
    name: str
    planner: Callable[..., None]
    """It is called with a Plan, the call's options, and the arrays as keyword Operands."""
    arrays: str
    """Their names, with "?" after those that may be None and "!" after those that the op updates."""
    options: dict[str, Any] = field(default_factory=dict)
    """Their names and types."""
    _: KW_ONLY
    family: str
    results: int = 1
    variant: str = ""
    """Tells apart the ops behind one public function."""
    shapes: Callable[..., Any] | None = None
    """From the arguments by name, a ShapeDtype or None for each result. It checks nothing. Without it, no tracing."""
    vjp: Callable[..., Gradients] | None = None
    """It takes what is `Wanted`, each result's gradient, the saved arrays and the options, and calls only ops."""
    saves: str = ""
    """The arrays that `vjp` takes: arguments by name, and results by number."""

    def __post_init__(self) -> None:
        words = self.arrays.split()
        self.key = f"{self.name}_{self.variant}" if self.variant else self.name
        self.inputs = [word.rstrip("?!") for word in words]
        self.required = {name for name, word in zip(self.inputs, words) if not word.endswith("?")}
        self.updated = [arg for arg, word in enumerate(words) if word.endswith("!")]
        self.saved = [[*self.inputs, *map(str, range(self.results))].index(name) for name in self.saves.split()]
        """Places among its arrays and then its results."""
        if self.family != FUSED:
            OPS[self.key] = self

    def run(self, arrays: tuple[Any, ...], options: tuple[Any, ...], out: Any) -> Any:
        raise NotImplementedError


def like(*primals: str) -> Callable[..., Any]:
    """The shape rule of an op with a result like each of these arguments. An `out_dtype` is for the first."""

    def shapes(out_dtype: DTypeLike = None, **arguments: Any) -> Any:
        first, *rest = (arguments[name] for name in primals)
        y = shaped(first, first.shape, out_dtype)
        return (y, *(x if x is None else ShapeDtype(x.shape, x.dtype) for x in rest)) if rest else y

    return shapes


def shaped(primal: Any, shape: Shape, dtype: DTypeLike = None) -> ShapeDtype:
    return ShapeDtype(shape, primal.dtype if dtype is None else dtype)
