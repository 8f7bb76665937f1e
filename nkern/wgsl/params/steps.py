"""What a template asks the runtime to run, and how its operands look to a shader."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np

from nkern.core import strides
from nkern.core.strides import Shape, ceil_div
from nkern.errors import DeviceError
from nkern.ir.operand import Access, Operand, Operands

QUAD = 4
"""Shaders work on four elements of a row at a time."""

WIDEST_LOAD = 16


class Vec(NamedTuple):
    """How a matmul reads a factor."""

    elements: int
    load: int
    """In bytes; 0 if the elements must be gathered."""


class AccessSpec(NamedTuple):
    """All that a shader knows of an operand when it is compiled. `dtype` is None for an absent one."""

    name: str
    dtype: str | None = None
    bits: int = 0
    access: Access | Literal["quads", "vectors", "uniform"] = "contiguous"
    written: bool = False
    writable: bool = False
    """WebGPU refuses to bind a buffer both read-only and writable, so an input that shares one says this too."""
    vec: int = 0
    load: int = 0


class Variant(NamedTuple):
    """One shader. Everything else about a dispatch is in its uniform buffer."""

    template: str
    constants: tuple[tuple[str, Any], ...]
    specs: tuple[AccessSpec, ...]
    numbers: tuple[tuple[str, str], ...]
    axes: int
    """In fours, and without the last."""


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
    short_quads: bool = True
    """Whether aligned rows are moved a quad at a time even if their last quad is short."""
    vecs: dict[str, Vec] = field(default_factory=dict)
    uniforms: tuple[str, ...] = ()
    """Inputs that are bound as uniforms, with rows of 16 bytes. Their length is compiled in, as `vec`."""
    work: int = 0
    """Where that is more than moving its operands once."""

    def __post_init__(self) -> None:
        if any(isinstance(number, int) and number >= 1 << 32 for number in self._numbers.values()):
            raise DeviceError("webgpu counts in 32 bits: expected fewer than 2**32 rows, and rows shorter than that")

    @property
    def present(self) -> list[Operand]:
        return [operand for operand in (self.inputs | self.outputs).values() if operand]

    def variant(self, buffers: dict[int, int]) -> Variant:
        """The shader for a call whose arguments lie in these buffers."""
        written = [buffers[operand.arg] for operand in self.outputs.values() if operand]

        def spec(name: str, operand: Operand | None) -> AccessSpec:
            if not operand:
                return AccessSpec(name, written=name in self.outputs)
            writers = written.count(buffers[operand.arg])
            dtype, bits = operand.dtype.name, 8 * operand.dtype.itemsize
            if name in self.uniforms:
                return AccessSpec(name, dtype, bits, "uniform", vec=operand.shape[0])
            if name in self.vecs:
                return AccessSpec(name, dtype, bits, "vectors", False, writers > 0, *self.vecs[name])
            # A short last quad is read and written back whole, which would undo another output's store to it.
            whole = operand.shape[-1] % QUAD == 0 or (self.short_quads and writers <= 1)
            access: Any = "quads" if whole and in_quads(operand) else operand.access
            return AccessSpec(name, dtype, bits, access, name in self.outputs, writers > 0)

        specs = tuple(spec(*entry) for entry in (self.inputs | self.outputs).items())
        numbers = tuple((name, "f32" if isinstance(value, float) else "u32") for name, value in self._numbers.items())
        return Variant(self.template, tuple(self.constants.items()), specs, numbers, ceil_div(len(self.shape) - 1, 4))

    def uniform(self, starts: list[int]) -> bytes:
        """The shader's `Task`, given how many bytes into its binding each present operand starts."""
        words = _in_fours([1, *strides.spans(self.shape[:-1])], 1)
        for operand, start in zip(self.present, starts):
            size = operand.dtype.itemsize
            jumps = strides.jumps(operand.shape[:-1], operand.strides[:-1])
            line = (
                start // size,
                operand.strides[-1] // size,
                operand.repeat,
                operand.extra_axis.size,
                operand.extra_axis.stride // size,
            )
            words += _in_fours([jump // size for jump in jumps], 0) + _in_fours(line, 0)
        words += [_float_bits(value) if isinstance(value, float) else value for value in self._numbers.values()]
        # Negative strides wrap, and so does the shader's arithmetic on them.
        return np.array(_in_fours(words, 0), np.int64).astype(np.uint32).tobytes()

    @property
    def _numbers(self) -> dict[str, int | float]:
        *outer, width = self.shape
        grid = {"rank": len(outer), "rows": math.prod(outer), "width": width, "workgroups": self.workgroups}
        return {"zero": 0, **grid, **self.numbers}


def in_quads(operand: Operand) -> bool:
    """Whether every row is contiguous and starts on a quad."""
    size = QUAD * operand.dtype.itemsize
    return size <= WIDEST_LOAD and is_aligned(operand, size)


def is_aligned(operand: Operand, size: int) -> bool:
    """Whether every row is contiguous and starts on a multiple of `size` bytes."""
    steps = [stride for length, stride in zip(operand.shape[:-1], operand.strides) if length > 1]
    aligned = all(
        distance % size == 0 for distance in (operand.misalignment + operand.offset, operand.extra_axis.stride, *steps)
    )
    return aligned and operand.access == "contiguous"


def _in_fours(words: Sequence[int], padding: int) -> list[int]:
    """Vectors and structs in a uniform buffer are a multiple of 16 bytes long."""
    return [*words, *[padding] * (-len(words) % 4)]


def _float_bits(value: float) -> int:
    with np.errstate(over="ignore"):
        return int(np.float32(value).view(np.uint32))
