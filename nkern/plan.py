"""Turns one checked call into allocations and launches.

Empty arrays, overlap with `out`, awkward strides, rows that need several launches, and sums over rows are all
settled here, so that no op and no target has to.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import replace

from nkern import strides
from nkern.dtypes import UINT8, DType, arithmetic, as_dtype
from nkern.errors import ShapeError
from nkern.strides import Shape
from nkern.targets import Device
from nkern.tasks import ROUND_BYTES, Launch, Operand, Task

Overlaps = tuple[tuple[int, int, int], ...]
"""For each `out` whose range of bytes meets an earlier array's: its slot, the other's, and how far apart they start."""

InPlace = bool | Operand
"""Whether each element of a result is written only after the inputs' same element is last read; or for which input."""

_ADDING = "movement.fold"
_FOLD_REACH = 32 << 20  # Bytes that the rows of one fold may span, well inside any WebGPU binding.


class Plan:
    """What one op does for one set of shapes, strides and dtypes. An op's planner fills it in."""

    def __init__(self, op: str, device: Device, given: list[Operand | None], outs: int, overlaps: Overlaps) -> None:
        self.op = op
        self.device = device
        self.arithmetic = arithmetic(next(operand.dtype for operand in given if operand))
        self.allocations: dict[int, Operand | None] = {}
        """By slot, after those of the given arrays. None is an absent result."""
        self.results: list[int] = []
        self.updated: list[int] = []
        """The slots of its states."""
        self._given = given
        self._outs = given[len(given) - outs :]
        self._overlaps = overlaps
        self._moved: dict[Operand, Operand] = {}
        self._steps: list[Task | Launch] = []
        self._write_backs: list[tuple[Operand, Operand]] = []

    def result(
        self, shape: Shape, dtype: DType, allowed: tuple[DType, ...], *, in_place: InPlace = True, origin: str = ""
    ) -> Operand:
        """Where to write the next result: new memory of `dtype`, or its `out`, which may be any `allowed` dtype.

        `origin` names the argument that narrowed `allowed`.
        """
        out = self._next_out()
        if out is None:
            self.results.append(self._next_slot())
            return self.scratch(shape, dtype)
        if out.shape != shape:
            raise ShapeError(f"{self.op}: {out.name} has shape {out.shape}, expected {shape}")
        as_dtype(out.dtype, f"{self.op}: {out.name}", allowed, f" to agree with {origin}" if origin else "")
        self._refuse_self_overlap(out)
        self.results.append(out.slot)
        return self.staged_output(out) if self._clobbers_input(out, in_place) else out

    def check_updated(self, state: Operand) -> None:
        """`state` is changed as the op goes, so nothing else may lie in its memory."""
        self._refuse_self_overlap(state)
        self.updated.append(state.slot)
        for slot, other_slot, distance in self._overlaps:
            one, other = self._given[slot], self._given[other_slot]
            if one and other and state in (one, other) and strides.share_bytes(one, other, distance):
                raise ValueError(f"{self.op}: {one.name} overlaps {other.name}, expected separate memory")

    def moves(self, operand: Operand, entries: int) -> None:
        """For a profile: the op reads or writes so many entries of `operand`'s first axis, and not each one once."""
        self._moved[operand] = operand.sliced(0, 0, entries)

    def no_result(self, reason: str) -> None:
        """The next result is None."""
        if out := self._next_out():
            raise ValueError(f"{self.op}: {out.name} is an array, expected None because {reason}")
        self.results.append(self._next_slot())
        self.allocations[self._next_slot()] = None

    def scratch(self, shape: Shape, dtype: DType) -> Operand:
        """New contiguous memory that lasts for the call."""
        self.device.check_size(math.prod(shape) * dtype.itemsize, f"{self.op}: a result or a temporary")
        operand = Operand("scratch", self._next_slot(), dtype, shape, strides.packed(shape, dtype.itemsize))
        self.allocations[operand.slot] = operand
        return operand

    def staged_input(self, operand: Operand) -> Operand:
        """A contiguous copy of `operand`."""
        stand_in = self.scratch(operand.shape, operand.dtype)
        self.copy(operand, stand_in)
        return stand_in

    def staged_output(self, operand: Operand, dtype: DType | None = None) -> Operand:
        """Contiguous memory that is copied to `operand` when the rest is done."""
        stand_in = self.scratch(operand.shape, operand.dtype if dtype is None else dtype)
        self._write_backs.append((stand_in, operand))
        return stand_in

    def copy(self, x: Operand, y: Operand) -> None:
        self.map(Task("movement.copy", y.shape, {"x": x}, {"y": y}))

    def clear(self, y: Operand) -> None:
        """Fill with zeros."""
        self.fold_columns(self.scratch((0, *y.shape), arithmetic(y.dtype)), y)

    def launch(self, launch: Launch) -> None:
        """Run a kernel that the target has prepared."""
        self._steps.append(launch)

    def map(self, task: Task, *, keep_rows: bool = False) -> None:
        """Run a kernel on every element. Inputs broadcast."""
        if math.prod(task.shape):
            self._steps.append(_settled(task, keep_rows))

    def rows(self, task: Task) -> None:
        """Run a kernel on every row. Inputs broadcast, and `task.sums` are where the finished sums go."""
        columns = task.period * task.width
        partials = {name: total and self.scratch((0, columns), task.arithmetic) for name, total in task.sums.items()}
        parts = self._run_rows(replace(task, sums=partials)) if math.prod(task.shape) else 0
        folds = []
        for name, total in task.sums.items():
            if total and total.size and (partial := partials[name]):
                self.allocations[partial.slot] = partial = replace(partial, shape=(parts, columns))
                folds.append(_settled(self._last_fold(partial, total, _ADDING, {}), keep_rows=False))
        self._steps += self.device.prepare_folds(folds) if folds else []

    def fold_columns(
        self, x: Operand, y: Operand, kernel: str = _ADDING, scalars: dict[str, float] | None = None
    ) -> None:
        """Reduce the first axis of `x`, in a fixed order. The usual kernel adds."""
        self.map(self._last_fold(x, y, kernel, scalars or {}))

    @property
    def nbytes(self) -> int:
        """The size of the inputs and the results."""
        operands = [given and self._moved.get(given, given) for given in self._given]
        operands += [self.allocations.get(slot) for slot in self.results]
        return sum(
            operand.dtype.itemsize
            * math.prod(size for size, step in zip(operand.shape, operand.strides) if step or not size)
            for operand in operands
            if operand
        )

    def launches(self) -> list[Launch]:
        """Close the plan, and return its launches in order."""
        while self._write_backs:
            self.copy(*self._write_backs.pop())
        return [self.device.prepare_map(step) if isinstance(step, Task) else step for step in self._steps]

    def _last_fold(self, x: Operand, y: Operand, kernel: str, scalars: dict[str, float]) -> Task:
        """The task that writes `y`. Where `x` is too deep for one, those that come before it are added here."""
        fold = functools.partial(_fold, kernel, scalars)
        rows, *columns = x.shape
        limit = min(self.device.fold_depth, max(_FOLD_REACH // max(abs(x.strides[0]), 1), 2))
        if rows <= limit:
            if y.size and y.dtype != x.dtype:
                # More rows would need the fold that keeps its dtype, and a new row count must not compile.
                unused = replace(x.sliced(0, 0, 1), slot=y.slot)
                self.device.prepare_map(_settled(fold(x.split(0, 1, rows), unused), keep_rows=False))
            return fold(x.split(0, 1, rows), y)
        # A depth that divides the rows spares a launch for the remainder.
        depth = next((depth for depth in range(limit, max(limit // 6, 1), -1) if rows % depth == 0), limit)
        bands, left = divmod(rows, depth)
        halfway = self.scratch((bands + bool(left), *columns), arithmetic(x.dtype))
        self.map(fold(x.split(0, bands, depth), halfway.sliced(0, 0, bands)))
        if left:
            self.map(fold(x.sliced(0, rows - left, rows).split(0, 1, left), halfway.sliced(0, bands, bands + 1)))
        return self._last_fold(halfway, y, kernel, scalars)

    def _run_rows(self, task: Task) -> int:
        task = _settled(self._staged(task, self._is_scattered), keep_rows=True)
        task = _settled(self._staged(task, functools.partial(self.device.prefers_copy, task)), keep_rows=True)
        segments = self.device.segments(task)
        if segments > 1:
            task = replace(task, totals=self.scratch((task.rounds, task.rows, segments, ROUND_BYTES), UINT8))
        parts = 0
        for stage in range(task.rounds + 1) if segments > 1 else [task.rounds]:
            launch, parts = self.device.prepare_rows(replace(task, stage=stage))
            self.launch(launch)
        return parts

    def _is_scattered(self, operand: Operand) -> bool:
        """Whether a device with a window could not cover it in a few runs of rows."""
        low, high = strides.extent(operand)
        steps = [abs(stride) for size, stride in zip(operand.shape, operand.strides) if size > 1 and stride]
        too_long = high - low > (self.device.window or math.inf)
        return too_long and (operand.access == "strided" or steps != sorted(steps, reverse=True))

    def _staged(self, task: Task, chosen: Callable[[Operand], bool]) -> Task:
        inputs = {name: self.staged_input(x) if x and chosen(x) else x for name, x in task.inputs.items()}
        outputs = {name: self.staged_output(y) if y and chosen(y) else y for name, y in task.outputs.items()}
        return replace(task, inputs=inputs, outputs=outputs)

    def _refuse_self_overlap(self, y: Operand) -> None:
        if strides.overlaps_itself(y):
            raise ValueError(f"{self.op}: {y.name} has strides {y.strides}, expected elements that do not overlap")

    def _clobbers_input(self, out: Operand, in_place: InPlace) -> bool:
        clobbers = False
        for slot, other_slot, distance in self._overlaps:
            other = self._given[other_slot]
            if slot != out.slot or other is None or not strides.share_bytes(out, other, distance):
                continue
            if other in self._outs:
                raise ValueError(f"{self.op}: {out.name} overlaps {other.name}, expected separate memory")
            clobbers |= not (in_place in (True, other) and distance == 0 and _places(out) == _places(other))
        return clobbers

    def _next_out(self) -> Operand | None:
        return self._outs[len(self.results)] if self._outs else None

    def _next_slot(self) -> int:
        return len(self._given) + len(self.allocations)


def _settled(task: Task, keep_rows: bool) -> Task:
    """`task` as a target takes it: every operand of the task's shape, on the fewest axes."""
    return task.changed(lambda operand: operand.broadcast(task.shape)).simplified(keep_rows=keep_rows)


def _fold(kernel: str, scalars: dict[str, float], x: Operand, y: Operand) -> Task:
    """Reduces the second axis of (bands, depth, *columns)."""
    (bands, depth, *columns), (outer, pitch, *steps) = x.shape, x.strides
    x = replace(x.view((bands, *columns), (outer, *steps)), depth=depth, pitch=pitch)
    return Task(kernel, x.shape, {"x": x}, {"y": y}, scalars)


def _places(operand: Operand) -> tuple[Shape, Shape, int]:
    return operand.shape, operand.broadcast(operand.shape).strides, operand.dtype.itemsize
