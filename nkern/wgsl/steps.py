"""What a template asks the runtime to run, and how its operands look to a shader."""

import math
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from nkern import strides
from nkern.strides import Shape, ceil_div
from nkern.tasks import Access, Operand, Operands

QUAD = 4
"""Shaders work on four elements of a row at a time."""


class Form(NamedTuple):
    """All that a shader knows of an operand when it is compiled. `dtype` is None for an absent one."""

    name: str
    dtype: str | None = None
    bits: int = 0
    access: Access | Literal["quads"] = "contiguous"
    written: bool = False
    writable: bool = False
    """WebGPU refuses to bind a buffer both read-only and writable, so an input that shares one says this too."""


class Variant(NamedTuple):
    """One shader. Everything else about a dispatch is in its uniform buffer."""

    template: str
    constants: tuple[tuple[str, Any], ...]
    forms: tuple[Form, ...]
    numbers: tuple[tuple[str, str], ...]
    axes: int


@dataclass(frozen=True)
class Step:
    """One dispatch, on operands that have no address yet and that each fit in a binding."""

    template: str
    constants: dict[str, Any]
    """For the templating step. Each new value is a new shader."""
    shape: Shape
    inputs: Operands
    outputs: Operands
    numbers: dict[str, int | float]
    """For the shader, as `task.name`."""
    workgroups: int
    quads: bool = True
    """Whether operands that are aligned for it may be read and written a quad at a time."""

    @property
    def present(self) -> list[Operand]:
        return [operand for operand in (self.inputs | self.outputs).values() if operand]

    def variant(self, buffers: dict[int, int]) -> Variant:
        """The shader for a call whose slots lie in these buffers."""
        written = [buffers[operand.slot] for operand in self.outputs.values() if operand]

        def form(name: str, operand: Operand | None) -> Form:
            if not operand:
                return Form(name, written=name in self.outputs)
            writers = written.count(buffers[operand.slot])
            # A short last quad is read and written back whole, which would undo another output's store to it.
            racing = writers > 1 and operand.shape[-1] % QUAD
            access: Any = "quads" if self.quads and in_quads(operand) and not racing else operand.access
            return Form(name, operand.dtype.name, 8 * operand.dtype.itemsize, access, name in self.outputs, writers > 0)

        forms = tuple(form(*entry) for entry in (self.inputs | self.outputs).items())
        numbers = tuple((name, "f32" if isinstance(value, float) else "u32") for name, value in self._numbers.items())
        return Variant(self.template, tuple(self.constants.items()), forms, numbers, self._axes)

    def uniform(self, starts: list[int]) -> bytes:
        """The shader's `Task`, given how many bytes into its binding each present operand starts."""
        words = self._place((1, *strides.spans(self.shape[:-1])), 1)
        for operand, start in zip(self.present, starts):
            size = operand.dtype.itemsize
            words += self._place(
                tuple(jump // size for jump in strides.jumps(operand.shape[:-1], operand.strides[:-1])), 0
            )
            words += [
                start // size,
                operand.strides[-1] // size,
                operand.repeat,
                operand.depth,
                operand.pitch // size,
                0,
                0,
                0,
            ]
        words += [_float_bits(value) if isinstance(value, float) else value for value in self._numbers.values()]
        # Negative strides wrap, and so does the shader's arithmetic on them.
        return np.array(words + [0] * (-len(words) % 4), np.int64).astype(np.uint32).tobytes()

    @property
    def _numbers(self) -> dict[str, int | float]:
        outer = self.shape[:-1]
        return {
            "zero": 0,
            "rank": len(outer),
            "rows": math.prod(outer),
            "width": self.shape[-1],
            "workgroups": self.workgroups,
        } | self.numbers

    @property
    def _axes(self) -> int:
        return ceil_div(len(self.shape) - 1, 4)

    def _place(self, entries: Shape, padding: int) -> list[int]:
        return [*entries, *[padding] * (4 * self._axes - len(entries))]


def in_quads(operand: Operand) -> bool:
    """Whether every row is contiguous and starts on a quad."""
    size = QUAD * operand.dtype.itemsize
    steps = [stride for length, stride in zip(operand.shape[:-1], operand.strides) if length > 1]
    aligned = all(distance % size == 0 for distance in (operand.skew + operand.offset, operand.pitch, *steps))
    return aligned and operand.access == "contiguous" and size <= 16


def reach(operand: Operand) -> tuple[int, int]:
    """The range of bytes that a shader may touch, measured from the operand's first element."""
    width = operand.shape[-1]
    columns = min(width, ceil_div(width, operand.repeat) + 1)
    depth = max(operand.depth, 1)
    return strides.extent(operand.view((depth, *operand.shape[:-1], columns), (operand.pitch, *operand.strides)))


def _float_bits(value: float) -> int:
    with np.errstate(over="ignore"):
        return int(np.float32(value).view(np.uint32))
