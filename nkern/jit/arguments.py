"""A kernel's arguments as a tree of tuples, split into what is compiled in and what is passed at run time.

Leaves are None, `Const`, `Tag` and `Function`, which are compiled in, and integers, `Real` and `Address`, which
travel as 64-bit words. Every function of a kernel is inlined, so a `Const` value reductions away wherever it goes.
This module does not import Numba: a kernel found in the cache may not need it.
"""

import struct
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import Any

import numpy as np

from nkern.core.dtypes import DType
from nkern.ir.operand import Operand
from nkern.ir.task import GridTask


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
            elif isinstance(node, tuple):
                found.update([type(node).__module__] if type(node) is not tuple else [])
                for item in node:
                    visit(item)

        visit(self.tree)
        return found


@dataclass(frozen=True)
class Arguments:
    signature: Signature
    constants: bytes
    pick: Callable[[list[int]], Sequence[int]]
    """Takes a call's addresses, and returns those of this kernel."""


def split(tree: Any) -> Arguments:
    words: list[int] = []
    args: list[int] = []

    def visit(leaf: Any) -> Any:
        if isinstance(leaf, Address):
            args.append(leaf.arg)
            words.append(leaf.offset)
            return Word(len(words) - 1, address=len(args) - 1)
        if isinstance(leaf, Real):
            with np.errstate(over="ignore"):
                words.append(int(np.array(leaf.value, leaf.dtype).view(f"i{leaf.dtype.itemsize}")))
            return Word(len(words) - 1, real=leaf.dtype.name)
        if isinstance(leaf, int):
            words.append(leaf)
            return Word(len(words) - 1)
        return leaf

    signature = Signature(transformed(tree, visit), len(words), len(args))
    pick = itemgetter(*args) if len(args) > 1 else itemgetter(slice(args[0], args[0] + 1))
    return Arguments(signature, struct.pack(f"{len(words)}q", *words), pick)


def transformed(tree: Any, change: Callable[[Any], Any]) -> Any:
    """`tree` with `change` applied to each leaf."""
    if not isinstance(tree, tuple):
        return change(tree)
    items = [transformed(item, change) for item in tree]
    return tuple(items) if type(tree) is tuple else type(tree)(*items)


def extras(task: GridTask) -> tuple[Any, ...]:
    """What a kernel takes after its arrays: its scalars, and then its activation and the gradient."""
    scalars = tuple(Real(value, task.arithmetic) for value in task.scalars.values())
    if task.activation is None:
        return scalars
    return (
        *scalars,
        Function(f"kernels.activation.{task.activation}"),
        Function(f"kernels.activation.{task.activation}_grad"),
    )


def padded(values: tuple[Any, ...], length: int, filler: Any) -> tuple[Any, ...]:
    """`values`, lengthened so that arrays of most ranks share one kernel."""
    return values + (filler,) * (length - len(values))
