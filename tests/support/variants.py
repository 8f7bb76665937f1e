"""Random kernel variants, and Hypothesis's cases for each.

A variant fixes what a kernel is compiled for: the op, the dtypes, how each operand's rows lie and about how wide they
are. That costs a second, and each case then only milliseconds.
"""

import inspect
import math
import random
from dataclasses import astuple, dataclass
from typing import NamedTuple

from hypothesis import strategies as st

import nkern as nk
from nkern.ops.activation import EPILOGUES
from tests.families import recurrence
from tests.families.matmul import Linear, Matmul
from tests.families.quantize import Dequantize
from tests.families.recurrence import Scan
from tests.support.checking import BF16, F16, F32, F64, A, Case, ops_of
from tests.support.matrices import INT8, NF4, Format

_ALIGNED = 16  # Elements.
_WRITTEN = ("aligned", "aligned", "misaligned", "misaligned", "stepped", "transposed")
_READ = (*_WRITTEN, "broadcast")
_WIDTHS = (1, 2, 3, 8, 16, 31, 64, 100, 256, 520, 1024, 3000, 9000)
_ELEMENTS = 12_000  # About the most of a usual case.
_LARGE = 150_000  # Enough for several threads and workgroups, and for sums in several parts.

_SIGNED = st.floats(-2.5, 2.5, width=32, allow_subnormal=False)
_SCALARS = {
    **dict.fromkeys(("negative_slope", "alpha", "beta", "scale", "weight_offset"), _SIGNED),
    "eps": st.sampled_from([1e-5, 1e-12, 0.5]),
}
_LIKE_THE_FIRST = ("b", "residual", "k", "v", "a")
_OPTIONAL = ("weight", "bias", "mask", "grad_pre_norm")


@dataclass(frozen=True)
class Strides:
    """A layout for any shape. The bits of `reversed` and `repeated` stand for the axes before the last."""

    rows: str
    shift: int
    step: int
    gap: int
    reversed: int
    repeated: int
    swapped: bool

    @property
    def __name__(self):
        return f"{self.rows}{astuple(self)[1:]}"

    def __call__(self, shape):
        if not shape:
            return self.shift, ()
        *outer, last = range(len(shape))
        outer = outer if self.swapped else outer[::-1]
        grain = _ALIGNED if self.rows == "aligned" else 1
        steps, reach = {}, abs(self.step)
        for axis in [*outer, last] if self.rows == "transposed" else [last, *outer]:
            steps[axis] = reach
            reach = -(-(reach * shape[axis] + self.gap) // grain) * grain
        steps[last] *= 0 if self.rows == "broadcast" else self.step // abs(self.step)
        for axis in outer:
            steps[axis] *= 0 if self.repeated >> axis & 1 else -1 if self.reversed >> axis & 1 else 1
        return self.shift, tuple(steps[axis] for axis in range(len(shape)))


def _strides(rows, written):
    shifts = {"aligned": [0, _ALIGNED], "misaligned": [1, 2, 3, 7]}.get(rows, [0, 1, 2, 5])
    steps = [2, -1, 3, -2] if rows == "stepped" else [2, -2] if rows == "transposed" else [1]
    repeated = [0] if written else [0, 0, 0, 0, 1, 2, 5, 31]
    fields = st.sampled_from(shifts), st.sampled_from(steps), st.sampled_from([0, 0, 1, 5]), st.integers(0, 31)
    return st.builds(Strides, st.just(rows), *fields, st.sampled_from(repeated), st.booleans())


class Argument(NamedTuple):
    dtype: str
    layouts: st.SearchStrategy

    def drawn(self, draw, shape=None):
        return A(self.dtype, shape, draw(self.layouts))


class Variant:
    """What the ops' variants share. A subclass's `case(draw)` gives one of its cases."""

    def __init__(self, op, seed, floats):
        self.op, self.seed, self._random = op, seed, random.Random(seed)
        self.dtype = self._random.choice(floats)
        self.peers = (F64,) if self.dtype == F64 else (F32, F16, BF16)
        self.arrays, self.outs = {}, ()
        self.overlapped = None
        """The input that the first `out` lies across, if any."""
        self.large = self._one_in(6)

    def __repr__(self):
        return f"{self.op}-{self.dtype}-{self.seed}"

    def _one_in(self, count):
        return self._random.randrange(count) == 0

    def _argument(self, dtype=None, written=False):
        rows = self._random.choice(_WRITTEN if written else _READ)
        return Argument(dtype or self._random.choice(self.peers), _strides(rows, written))

    def _choose_out(self, names, dtype=None):
        """An Argument, None for a new result, or one of the inputs that `names` lists."""
        if names and self._one_in(3):
            name = self._random.choice(names)
            self.arrays[name] = self._argument(self.arrays[name].dtype, written=True)
            return name
        return None if self._one_in(4) else self._argument(dtype, written=True)

    def _maybe_overlap(self):
        if isinstance(self.outs[0], str) and self._one_in(2):
            self.overlapped = self.outs[0]

    def _sizes_near(self, size):
        """Sizes that mostly share a kernel with `size`."""
        step = 4 if size % 4 == 0 else 1
        near = range(size, size - size // 6 - 1, -step)
        return st.sampled_from([other for other in near if (other % 4 == 0) == (size % 4 == 0)])

    def _outer(self, draw, width, least=0, most=3):
        """Axes to go before rows of this width. Now and then there are no rows."""
        sizes, room = [], max((_LARGE if self.large else _ELEMENTS) // max(width, 1), 2)
        for _ in range(draw(st.integers(least, most))):
            sizes.append(draw(st.integers(1, min(room, 7)) | st.integers(1, room)))
            room //= sizes[-1]
        return (0, *sizes[1:]) if sizes and draw(st.integers(0, 40)) == 40 else tuple(sizes)

    def _given(self, draw, shapes=None):
        arrays = {name: each and each.drawn(draw, (shapes or {}).get(name)) for name, each in self.arrays.items()}
        return arrays | {"out": tuple(out.drawn(draw) if isinstance(out, Argument) else out for out in self.outs)}


class RowVariant(Variant):
    """Maps, norms and softmax."""

    def __init__(self, op, seed, floats):
        super().__init__(op, seed, floats)
        self.parameters = inspect.signature(getattr(nk, op)).parameters
        self.widths, self.rank = self._sizes_near(self._random.choice(_WIDTHS)), 5 if self._one_in(8) else 3
        self.options = {"approximate": self._random.choice(["none", "tanh"])} if "gelu" in op else {}
        self.last_axis = not self._one_in(3)
        template = Case(op, (1, 1), **{name: A() for name in _OPTIONAL if name in self.parameters})
        first = next(name for name in template.arrays if name != "grad")
        for name in template.arrays:
            dtype = self.dtype if name in (first, *_LIKE_THE_FIRST) else None
            self.arrays[name] = None if name in _OPTIONAL and self._one_in(3) else self._argument(dtype)
        if op == "take":
            self.arrays["indices"] = self._argument(self._random.choice(["int32", "int64"]))
        self._choose_outs([name for name, each in self.arrays.items() if each and name not in _OPTIONAL[:3]])

    def _choose_outs(self, full):
        free = [] if self.op == "take" else full
        self.outs = (self._choose_out(free),)
        free = [name for name in free if name != self.outs[0]]
        if self.op in ops_of("gate") and self.op.endswith("_bwd"):
            self.outs += (self._choose_out(free),)
        elif self.op.endswith("norm_bwd"):
            sums = [self.arrays[name] for name in ("weight", "bias") if name in self.arrays]
            self.outs += tuple(each and self._choose_out([]) for each in sums)
        elif self.op.startswith("fused_add"):
            self.outs += (self._choose_out(free, self.dtype),)
        self._maybe_overlap()

    def case(self, draw):
        width, shapes = draw(self.widths), {}
        options = self.options | {name: draw(values) for name, values in _SCALARS.items() if name in self.parameters}
        if "num_groups" in self.parameters:
            channels = draw(st.sampled_from([size for size in range(1, 9) if width % size == 0] + [width]))
            batch, groups = self._outer(draw, width, 2, 2)
            options["num_groups"] = groups = max(groups, 1)
            pixels = width // channels
            spatial = draw(st.sampled_from([(pixels,), (2, pixels // 2) if pixels % 2 == 0 else (1, pixels)]))
            shape = (batch, groups * channels, *(spatial if pixels > 1 else ()))
        elif self.op == "take":
            shape, shapes["indices"] = (draw(st.integers(1, 9)), width), self._outer(draw, width)
        else:
            shape = (*self._outer(draw, width, most=self.rank), width)
        if "axis" in self.parameters and not self.last_axis:
            options["axis"] = axis = draw(st.integers(-len(shape), len(shape) - 1))
            shape = (*shape[:-1][: axis % len(shape)], width, *shape[:-1][axis % len(shape) :])
        broadcast = "b" if self.op in ("add", "mul", "blend") else "mask"
        if self.arrays.get(broadcast) and broadcast not in self.outs:
            kept = shape[draw(st.integers(0, len(shape) - 1)) :]
            shapes[broadcast] = (*(draw(st.sampled_from([size, 1])) for size in kept[:-1]), kept[-1])
        return Case(self.op, shape, self.dtype, **self._given(draw, shapes), **options)


class SumVariant(Variant):
    def __init__(self, op, seed, floats):
        super().__init__(op, seed, floats)
        self.widths = self._sizes_near(self._random.choice(_WIDTHS))
        self.arrays = {"x": self._argument(self.dtype)}
        self.outs = (self._choose_out([]),)

    def case(self, draw):
        width = draw(self.widths)
        shape = (*self._outer(draw, width), width)
        axis = draw(st.none() | st.lists(st.integers(-len(shape), -1), unique=True).map(tuple))
        return Case(self.op, shape, self.dtype, **self._given(draw), axis=axis, keepdims=draw(st.booleans()))


class ProductVariant(Variant):
    def __init__(self, op, seed, floats):
        # A matrix is decoded in float32, whatever it is then stored as.
        super().__init__(op, seed, [dtype for dtype in floats if dtype != F64 or op != "dequantize"])
        choose = self._random.choice
        self.rows = st.integers(*choose([(1, 1), (2, 4), (5, 8), (9, 16), (33, 64), (65, 150)]))
        self.columns, self.depths = (self._sizes_near(choose([1, 3, 24, 67, 128, 331])) for _ in range(2))
        formats = [INT8, NF4, Format(choose([7, 16, 32]))]
        self.format = choose(formats) if op == "dequantize" or (self.dtype != F64 and self._one_in(2)) else None
        self.options = {"activation": choose([None, *EPILOGUES])} if op == "linear" else {}
        if op == "matmul":
            self.arrays = {"a": self._argument(self.dtype), "b": self._argument()}
        elif op == "linear":
            self.arrays = {"x": self._argument(self.dtype)} | ({} if self.format else {"weight": self._argument()})
            for name, dtype in [("bias", None), ("residual", self.dtype)]:
                self.arrays |= {name: self._argument(dtype)} if self._one_in(2) else {}
        self.parts = _strides(choose(_WRITTEN), written=False)
        self.outs = (self._choose_out(["residual"] * ("residual" in self.arrays), self.dtype),)
        self._maybe_overlap()

    def case(self, draw):
        rows, columns, depth = draw(self.rows), draw(self.columns), draw(self.depths)
        given, layout = self._given(draw), draw(self.parts)
        if self.op == "dequantize":
            return Dequantize(self.format, (columns, depth), self.dtype, layout, **given)
        if self.op == "matmul":
            batch = draw(st.lists(st.integers(1, 3), max_size=3))
            own = [[draw(st.sampled_from([size, 1])) for size in batch[draw(st.integers(0, 1)) :]] for _ in "ab"]
            return Matmul((*own[0], rows, depth), (*own[1], depth, columns), self.dtype, **given)
        batch = draw(st.sampled_from([size for size in (1, 2, 3) if rows % size == 0]))
        outer = draw(st.sampled_from([(rows,), (batch, rows // batch)]))
        given |= {"weight": self.format} if self.format else {}
        return Linear((*outer, columns, depth), self.dtype, layout, **given, **self.options)


class ScanVariant(Variant):
    def __init__(self, op, seed, floats):
        super().__init__(op, seed, floats)
        if recurrence.CHANNELS[op] == recurrence.WIDTH:
            self.channels = self._sizes_near(self._random.choice([31, 64, 300]))
        else:
            self.channels = st.tuples(st.integers(1, 3), st.just(self._random.choice([8, 16, 33, 64])))
        names = [name for name in recurrence.usual(op).arrays if name != "state"]
        alike = [name for name in names if name in (names[0], *_LIKE_THE_FIRST)]
        # Broadcast, the directions that version 7 removes would no longer be of unit length.
        self.arrays = {name: self._argument(self.dtype, written=name in ("a", "b")) for name in names}
        self.outs = (self._choose_out(alike) or self._argument(written=True),)
        self.state = _strides(self._random.choice(_WRITTEN), written=True)
        lengths = st.lists(st.integers(0, 9), max_size=5)
        self.batches = st.tuples(st.integers(0, 3), st.integers(0, 9)) if self._one_in(2) else lengths

    def case(self, draw):
        given = self._given(draw)
        given |= {"out": given["out"][0], "state": draw(self.state)}
        given |= {"update": True} if self.op == "token_shift" else {}
        return Scan(self.op, draw(self.batches), draw(self.channels), self.dtype, **given)


# An op comes more than once where its variants differ most.
_OPS = [
    *(
        (RowVariant, op)
        for op in ops_of("activation", "gate", "elementwise", "movement") + ops_of("norm", "softmax") * 2
    ),
    (SumVariant, "sum"),
    *((ProductVariant, op) for op in (*["linear"] * 6, *["matmul"] * 3, "dequantize")),
    *((ScanVariant, op) for op in recurrence.CHANNELS if op != "token_shifts"),
]


def variants_for(target, count):
    """The first `count` of an endless seeded list, which goes round the ops."""
    if target == "simulator":
        return []
    ops = random.Random(target).sample(_OPS, len(_OPS)) * math.ceil(count / len(_OPS))
    floats = (F32, F32, F16, F16, BF16, BF16) + (F64,) * (target != "webgpu")
    return [kind(op, f"{target}{number}", floats) for number, (kind, op) in enumerate(ops[:count])]
