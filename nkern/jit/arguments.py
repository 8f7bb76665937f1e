"""A kernel's arguments as a tree of tuples, split into what is compiled in and what is passed at run time.

Leaves are None, `Const`, `Tag`, `Function` and `Composition`, which are compiled in, and integers, `Real` and
`Address`, which travel as 64-bit words. Every function of a kernel is inlined, so a `Const` value folds away wherever
it goes. This module does not import Numba: a kernel found in the cache may not need it.
"""

import struct
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import Any

from nkern.core import symbolic
from nkern.core.device import Words
from nkern.core.dtypes import FLOAT64, DType
from nkern.core.scalars import storable
from nkern.core.symbolic import Symbol, is_integer
from nkern.ir.formula import Step
from nkern.ir.operand import Operand
from nkern.ir.task import GridTask
from nkern.jit.composition import Composition


@dataclass(frozen=True)
class Const:
    """An integer known when compiling."""

    value: int


@dataclass(frozen=True)
class Tag:
    """A fact that primitives read from an argument's type."""

    value: Hashable


@dataclass(frozen=True)
class Function:
    """A compiled function of the target, as "module.name". Numba warns of one that comes first in a tuple."""

    name: str


@dataclass(frozen=True)
class Real:
    value: float
    dtype: DType


@dataclass(frozen=True)
class Address:
    arg: int
    offset: int

    @classmethod
    def of(cls, operand: Operand) -> "Address":
        return cls(operand.arg, operand.offset)


@dataclass(frozen=True)
class Word:
    """Where a run-time leaf was: constant word `index`, plus address word `address` if it has one."""

    index: int
    real: str | None = None
    address: int | None = None


@dataclass(frozen=True)
class Signature:
    """All that a compiled kernel depends on. Its words are the constants followed by the addresses."""

    tree: Any
    constants: int
    addresses: int

    def modules(self, package: str) -> set[str]:
        """Those that define its functions and tuples, and the one that compiles them."""
        found = {f"{package}.runtime.compiler"}

        def visit(node: Any) -> None:
            if isinstance(node, Function):
                found.add(f"{package}.{node.name.rpartition('.')[0]}")
            elif isinstance(node, Composition):
                visit(tuple(node.leaves()))
            elif isinstance(node, tuple):
                found.update([type(node).__module__] if type(node) is not tuple else [])
                for item in node:
                    visit(item)

        visit(self.tree)
        return found


@dataclass(frozen=True)
class Arguments:
    signature: Signature
    constants: Any
    """Their bytes, which may be symbolic."""
    args: tuple[int, ...]
    """Whose addresses follow them."""

    def packing(self, place: Callable[[Any], int]) -> tuple[struct.Struct, Callable[[Words], Sequence[Any]]]:
        """The layout of a kernel's words, and what picks its fields from a call's.

        `place` is a plan's `value`. Importing Plan here would have each edit to it recompile every kernel.
        """
        layout = struct.Struct(f"{8 * self.signature.constants}s{len(self.args)}Q")
        return layout, itemgetter(place(self.constants), *self.args)


def split(tree: Any) -> Arguments:
    fields: list[tuple[str, Any]] = []
    args: list[int] = []

    def visit(leaf: Any) -> Any:
        if isinstance(leaf, Address):
            args.append(leaf.arg)
            fields.append(("q", leaf.offset))
            return Word(len(fields) - 1, address=len(args) - 1)
        if isinstance(leaf, Real):
            fields.append(("d" if leaf.dtype == FLOAT64 else "f4x", storable(leaf.value, leaf.dtype)))
            return Word(len(fields) - 1, real=leaf.dtype.name)
        if isinstance(leaf, int | Symbol):
            fields.append(("q", leaf))
            return Word(len(fields) - 1)
        return type(leaf)(symbolic.concrete(leaf.value)) if isinstance(leaf, Const | Tag) else leaf

    signature = Signature(transformed(tree, visit), len(fields), len(args))
    return Arguments(signature, symbolic.packed(fields), tuple(args))


def transformed(tree: Any, change: Callable[[Any], Any]) -> Any:
    """`tree` with `change` applied to each leaf."""
    if not isinstance(tree, tuple):
        return change(tree)
    items = [transformed(item, change) for item in tree]
    return tuple(items) if type(tree) is tuple else type(tree)(*items)


def extras(task: GridTask) -> tuple[Any, ...]:
    """What a kernel takes after its arrays: its scalars; or a tuple of them, and the activations that take them."""
    scalars = tuple(x if x is None or is_integer(x) else Real(x, task.arithmetic) for x in task.scalars.values())
    return (scalars, *map(activation_of, task.activations)) if task.activations else scalars


def activation_of(name: str | None) -> Function:
    return Function(f"kernels.activation.{name}" if name else "kernels.matmul.identity")


def function_of(step: Step) -> Function:
    """For a step of arithmetic."""
    return Function(f"kernels.{step.function}" if "." in step.function else f"primitives.ufuncs.{step.function}")


def padded(values: tuple[Any, ...], length: int, filler: Any) -> tuple[Any, ...]:
    """`values`, lengthened so that arrays of most ranks share one kernel."""
    return values + (filler,) * (length - len(values))
