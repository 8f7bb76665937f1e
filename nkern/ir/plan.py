"""Turns one checked call into allocations and launches.

Empty arrays and overlap with `out` are settled here, so that no op and no target has to.
"""

import contextlib
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, Generic, TypeVar

from nkern.core import strides
from nkern.core.device import Device, Launch, Words
from nkern.core.dtypes import DType, arithmetic, as_dtype
from nkern.core.strides import Shape
from nkern.errors import ShapeError
from nkern.ir.operand import Operand
from nkern.ir.task import MapTask, Task

Overlaps = tuple[tuple[int, int, int], ...]
"""For each `out` whose bytes may meet an earlier array's: its argument, the other's, and how far apart they start."""

InPlace = bool | Operand
"""Whether each element of a result is written only after the inputs' same element is last read; or for which input."""

_D = TypeVar("_D", bound=Device)


class Plan(Generic[_D]):
    """What one op does for one set of dtypes, shapes and strides. An op's planner fills it in.

    Sizes and scalars may be symbolic, so a launch keeps none: it asks for each with `value`.
    """

    def __init__(self, op: str, device: _D, given: list[Operand | None], outs: int, overlaps: Overlaps) -> None:
        self.op = op
        self.device = device
        self.arithmetic = arithmetic(next(operand.dtype for operand in given if operand))
        self.allocations: dict[int, Operand | None] = {}
        """By argument, after those of the given arrays. None is an absent result."""
        self.results: list[int] = []
        self.updated: list[int] = []
        """The arguments that are its states."""
        self.values: list[Any] = []
        self.guards: list[Callable[[Words], None]] = []
        """They read a call's inputs before anything is written, and may raise. A graph does not record them."""
        self._given = given
        self._outs = given[len(given) - outs :]
        self._overlaps = overlaps
        self._moved: dict[Operand, Operand] = {}
        self._launches: list[Launch] = []
        self._write_backs: list[tuple[Operand, Operand]] = []
        self._taken: list[Operand] = []
        self._spare: list[Operand] = []

    def result(
        self, shape: Shape, dtype: DType, allowed: tuple[DType, ...], *, in_place: InPlace = True, origin: str = ""
    ) -> Operand:
        """Where to write the next result: new memory of `dtype`, or its `out`, which may be any `allowed` dtype.

        `origin` names the argument that narrowed `allowed`.
        """
        out = self._next_out()
        if out is None:
            self.results.append(self._next_arg())
            return self.scratch(shape, dtype)
        if out.shape != shape:
            raise ShapeError(f"{self.op}: {out.name} has shape {out.shape}, expected {shape}")
        as_dtype(out.dtype, f"{self.op}: {out.name}", allowed, f" to agree with {origin}" if origin else "")
        self._refuse_self_overlap(out)
        self.results.append(out.arg)
        return self.contiguous_output(out) if self._clobbers_input(out, in_place) else out

    def check_updated(self, state: Operand) -> None:
        """`state` is changed as the op goes, so nothing else may lie in its memory."""
        self._refuse_self_overlap(state)
        self.updated.append(state.arg)
        for arg, other_arg, distance in self._overlaps:
            one, other = self._given[arg], self._given[other_arg]
            if one and other and state in (one, other) and strides.share_bytes(one, other, distance):
                raise ValueError(f"{self.op}: {one.name} overlaps {other.name}, expected separate memory")

    def moves(self, operand: Operand, entries: int) -> None:
        """For a profile: the op reads or writes so many entries of `operand`'s first axis, and not each one once."""
        self._moved[operand] = operand.sliced(0, 0, entries)

    def no_result(self, reason: str) -> None:
        """The next result is None."""
        if out := self._next_out():
            raise ValueError(f"{self.op}: {out.name} is an array, expected None because {reason}")
        self.results.append(self._next_arg())
        self.allocations[self._next_arg()] = None

    def scratch(self, shape: Shape, dtype: DType) -> Operand:
        """Contiguous memory that lasts for the call, or for the `temporaries` block."""
        nbytes = math.prod(shape) * dtype.itemsize
        self.device.check_size(nbytes, f"{self.op}: a result or a temporary")
        operand = Operand("scratch", self._next_arg(), dtype, shape, strides.packed(shape, dtype.itemsize))
        memory = next((spare for spare in self._spare if 0 < nbytes <= spare.size * spare.dtype.itemsize), None)
        if memory:
            self._spare = [spare for spare in self._spare if spare is not memory]
        else:
            memory = self.allocations[operand.arg] = operand
        self._taken.append(memory)
        return replace(operand, arg=memory.arg)

    @contextlib.contextmanager
    def temporaries(self) -> Iterator[None]:
        """The scratch that is taken in the block is free for others after it, so that a loop's does not add up."""
        taken, write_backs = len(self._taken), len(self._write_backs)
        yield
        self._write_back(write_backs)
        self._spare, self._taken = self._taken[taken:] + self._spare, self._taken[:taken]

    def contiguous_input(self, operand: Operand) -> Operand:
        """A contiguous copy of `operand`."""
        stand_in = self.scratch(operand.shape, operand.dtype)
        self.copy(operand, stand_in)
        return stand_in

    def contiguous_output(self, operand: Operand, dtype: DType | None = None) -> Operand:
        """Contiguous memory that is copied to `operand` when the rest is done."""
        stand_in = self.scratch(operand.shape, operand.dtype if dtype is None else dtype)
        self._write_backs.append((stand_in, operand))
        return stand_in

    def with_contiguous_rows(self, operand: Operand, *, updated: bool = False) -> Operand:
        """`operand` if its last axis is contiguous, and otherwise a copy, which goes back if it is `updated`."""
        if found := operand.contiguous_rows():
            return found
        if not updated:
            return self.contiguous_input(operand)
        self.copy(operand, stand_in := self.contiguous_output(operand))
        return stand_in

    def copy(self, x: Operand, y: Operand) -> None:
        if line := next((each.repeat for each in (x, y) if each.extra_axis.folded), 0):
            x, y = (each.unfolded(line) for each in (x, y))
        self.map(MapTask("movement.copy", y.shape, {"x": x.stored()}, {"y": y.stored()}))

    def add(self, task: Task) -> None:
        self.device.launcher(task.family).prepare(self, task)

    def map(self, task: MapTask, *, keep_rows: bool = False) -> None:
        """Run a kernel on every element. Inputs broadcast."""
        if math.prod(task.shape):
            self.add(task.settled(keep_rows=keep_rows))

    def value(self, value: Any) -> int:
        """Where a launch will find `value` among a call's words. It may be symbolic, or a tuple that is."""
        self.values.append(value)
        return -len(self.values)

    def launch(self, launch: Launch) -> None:
        """Run a kernel that the target has prepared."""
        self._launches.append(launch)

    @contextlib.contextmanager
    def only_compiling(self) -> Iterator[None]:
        """The launches that are added in the block are dropped."""
        launches, values = len(self._launches), len(self.values)
        yield
        del self._launches[launches:], self.values[values:]

    @property
    def nbytes(self) -> int:
        """The size of the inputs and the results."""
        operands = [given and self._moved.get(given, given) for given in self._given]
        operands += [self.allocations.get(arg) for arg in self.results]
        return sum(
            operand.dtype.itemsize
            * math.prod(size for size, step in zip(operand.shape, operand.strides) if step or not size)
            for operand in operands
            if operand
        )

    def launches(self) -> list[Launch]:
        """Close the plan, and return its launches in order."""
        self._write_back(0)
        return self._launches

    def _write_back(self, left: int) -> None:
        while len(self._write_backs) > left:
            self.copy(*self._write_backs.pop())

    def _refuse_self_overlap(self, y: Operand) -> None:
        if strides.overlaps_itself(y):
            raise ValueError(f"{self.op}: {y.name} has strides {y.strides}, expected elements that do not overlap")

    def _clobbers_input(self, out: Operand, in_place: InPlace) -> bool:
        clobbers = False
        for arg, other_arg, distance in self._overlaps:
            other = self._given[other_arg]
            if arg != out.arg or other is None:
                continue
            is_same = distance == 0 and _places(out) == _places(other)
            if not (out.size if is_same else strides.share_bytes(out, other, distance)):
                continue
            if other in self._outs:
                raise ValueError(f"{self.op}: {out.name} overlaps {other.name}, expected separate memory")
            clobbers |= not (in_place in (True, other) and is_same)
        return clobbers

    def _next_out(self) -> Operand | None:
        return self._outs[len(self.results)] if self._outs else None

    def _next_arg(self) -> int:
        return len(self._given) + len(self.allocations)


def _places(operand: Operand) -> tuple[Shape, Shape, int]:
    return operand.shape, operand.broadcast(operand.shape).strides, operand.dtype.itemsize
