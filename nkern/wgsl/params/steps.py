"""What a template asks the runtime to run, and how its operands look to a shader."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

from nkern.core import strides, symbolic
from nkern.core.dtypes import FLOAT32
from nkern.core.scalars import storable
from nkern.core.strides import Shape, ceil_div
from nkern.core.symbolic import is_integer
from nkern.errors import DeviceError
from nkern.ir.operand import Access, ExtraAxis, Operand, Operands

QUAD = 4
"""Shaders work on four elements of a row at a time."""

WIDEST_LOAD = 16
_LINE_WORDS = 8  # Of a `Line`, after its jumps.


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
    access: Access | Literal["quads", "words", "vectors", "uniform", "interleaved"] = "contiguous"
    written: bool = False
    writable: bool = False
    """WebGPU refuses to bind a buffer both read-only and writable, so an input that shares one says this too."""
    vec: int = 0
    load: int = 0
    paired: bool = False


class Variant(NamedTuple):
    """One shader. Everything else about a dispatch is in its uniform buffer."""

    template: str
    constants: tuple[tuple[str, Any], ...]
    specs: tuple[AccessSpec, ...]
    numbers: tuple[tuple[str, str], ...]
    axes: int
    """In fours, and without the last."""


class Shader(NamedTuple):
    """A step's Variant, short of which operands share a buffer."""

    variant: Variant
    args: tuple[int, ...]
    """Of the present operands."""
    ragged: dict[str, Access]
    """Those whose last quad is short, and how else they can be moved."""

    def among(self, buffers: Sequence[int]) -> Variant:
        """For a call whose present operands lie in these buffers."""
        present = dict(zip((spec for spec in self.variant.specs if spec.dtype), buffers))
        written = [buffer for spec, buffer in present.items() if spec.written]

        def settled(spec: AccessSpec) -> AccessSpec:
            writers = written.count(present[spec]) if spec.dtype and spec.access != "uniform" else 0
            # A short last quad is read and written back whole, which would undo another output's store to it.
            access = self.ragged.get(spec.name, spec.access) if writers > 1 else spec.access
            return spec._replace(access=access, writable=writers > 0)

        return self.variant._replace(specs=tuple(map(settled, self.variant.specs)))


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
    in_words: tuple[str, ...] = ()
    """16-bit operands whose whole quads all start on a word."""

    def __post_init__(self) -> None:
        if any(is_integer(number) and number >= 1 << 32 for number in self._numbers.values()):
            raise DeviceError("webgpu counts in 32 bits: expected fewer than 2**32 rows, and rows shorter than that")

    @property
    def present(self) -> list[Operand]:
        return [operand for operand in (self.inputs | self.outputs).values() if operand]

    def shader(self) -> Shader:
        ragged = []

        def spec(name: str, operand: Operand | None) -> AccessSpec:
            if not operand:
                return AccessSpec(name, written=name in self.outputs)
            dtype, bits = operand.dtype.name, 8 * operand.dtype.itemsize
            if name in self.uniforms:
                return AccessSpec(name, dtype, bits, "uniform", vec=operand.shape[0])
            if name in self.vecs:
                return AccessSpec(name, dtype, bits, "vectors", False, False, *self.vecs[name])
            if operand.extra_axis.paired:
                return AccessSpec(name, dtype, bits, _access_to_pairs(operand), name in self.outputs, paired=True)
            if name in self.in_words:
                return AccessSpec(name, dtype, bits, "words", name in self.outputs)
            is_ragged = operand.shape[-1] % QUAD != 0
            if (is_ragged and not self.short_quads) or not in_quads(operand):
                return AccessSpec(name, dtype, bits, operand.access, name in self.outputs)
            ragged.extend([(name, operand.access)] * is_ragged)
            return AccessSpec(name, dtype, bits, "quads", name in self.outputs)

        specs = tuple(spec(*entry) for entry in (self.inputs | self.outputs).items())
        numbers = tuple((name, "u32" if is_integer(value) else "f32") for name, value in self._numbers.items())
        variant = Variant(self.template, tuple(self.constants.items()), specs, numbers, self._axes)
        return Shader(symbolic.concrete(variant), tuple(operand.arg for operand in self.present), dict(ragged))

    def uniform(self) -> Any:
        """The bytes of the shader's `Task`, as if each operand started where its binding does."""
        words = _in_fours([1, *strides.spans(self.shape[:-1])], 1)
        for operand in self.present:
            size, extra_axis = operand.dtype.itemsize, operand.extra_axis
            jumps = strides.jumps(operand.shape[:-1], operand.strides[:-1])
            line = 0, operand.strides[-1] // size, operand.repeat, extra_axis.size, extra_axis.stride // size
            words += _in_fours([jump // size for jump in jumps], 0) + _in_fours(line, 0)
        return symbolic.packed(map(_field, _in_fours([*words, *self._numbers.values()], 0)))

    def start_places(self) -> list[int]:
        """Where in those bytes each present operand's `start` lies."""
        lengths = [len(_in_fours(operand.shape[:-1], 0)) for operand in self.present]
        return [4 * (QUAD * self._axes + sum(lengths[: i + 1]) + _LINE_WORDS * i) for i in range(len(lengths))]

    @property
    def _axes(self) -> int:
        return ceil_div(len(self.shape) - 1, 4)

    @property
    def _numbers(self) -> dict[str, int | float]:
        *outer, width = self.shape
        grid = {"rank": len(outer), "rows": math.prod(outer), "width": width, "workgroups": self.workgroups}
        return {"zero": 0, **grid, **self.numbers}


def _access_to_pairs(operand: Operand) -> Access | Literal["quads", "interleaved"]:
    if operand.shape[-1] % QUAD:
        return operand.access
    if not operand.is_interleaved:
        return "quads" if in_quads(operand) else operand.access
    rows = replace(operand, strides=(*operand.strides[:-1], operand.dtype.itemsize), extra_axis=ExtraAxis())
    return "interleaved" if is_aligned(rows, WIDEST_LOAD) else operand.access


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


def _in_fours(words: Sequence[Any], padding: int) -> list[Any]:
    """Vectors and structs in a uniform buffer are a multiple of 16 bytes long."""
    return [*words, *[padding] * (-len(words) % 4)]


def _field(value: Any) -> tuple[str, Any]:
    if not is_integer(value):
        return "f", storable(value, FLOAT32)
    return "I", value if 0 <= value < 1 << 32 else value % (1 << 32)  # The shader's arithmetic wraps too.
