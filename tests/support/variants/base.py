"""What the variants of all ops share: their choices of dtypes, layouts and sizes."""

import contextlib
import math
import random
from dataclasses import astuple, dataclass, replace
from typing import NamedTuple
from unittest import mock

from nkern.core import registry
from tests.support.checking import BF16, F16, F32, F64, A
from tests.support.layouts import channels_last
from tests.support.targets import as_older, planning_afresh
from tests.support.variants.judging import check_by_terms

_ALIGNED = 16  # Elements.
_WRITTEN = ("aligned", "aligned", "misaligned", "misaligned", "stepped", "transposed")
_READ = (*_WRITTEN, "broadcast")
_SHIFTS = {"aligned": [0, _ALIGNED], "misaligned": [1, 3, 7]}
_ELEMENTS = 12_000  # About the most of a usual case.
_LARGE = 150_000  # Enough for several threads and workgroups, and for sums in several parts.
_ATTEMPTS = 20  # For each case, as some variants have few shapes.
_WINDOW = 1 << 18  # Bytes of a WebGPU binding, which a large case then outgrows.
_MULTIPROCESSORS = 4  # So few that a small case gives a persistent block several tiles, and some one fewer.
_TILES = (4, 8, 16, 32, 64, 128)


@dataclass(frozen=True)
class Strides:
    """A layout for any shape. The bits of `reversed` and `repeated` stand for the axes before the last."""

    rows: str
    shift: int = 0
    step: int = 1
    gap: int = 0
    reversed: int = 0
    repeated: int = 0
    swapped: bool = False

    @property
    def __name__(self):
        return f"{self.rows}{astuple(self)[1:]}"

    def __call__(self, shape):
        if not shape:
            return self.shift, ()
        if self.rows == "channels_last" and len(shape) > 1:
            return channels_last(shape)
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

    def moved(self, draw):
        """Elsewhere, and with other gaps, but as a rule for the same kernel."""
        if self.rows in ("packed", "channels_last"):
            return self
        shift = draw.choice(_SHIFTS.get(self.rows, [0, 1, 2, 5]))
        return replace(
            self, shift=shift, gap=self.gap and draw.choice([1, 5]), reversed=self.reversed & draw.getrandbits(5)
        )


class Argument(NamedTuple):
    dtype: str
    layout: Strides

    def drawn(self, draw, shape=None):
        return A(self.dtype, shape, self.layout.moved(draw))


class Variant:
    """One of `count(schema)` for an op. A subclass's `case(draw)` gives a case, from a `random.Random`."""

    compiles_slowly = False
    weight = 3
    """How many cases it gets, beside other variants. Those whose references are slow get fewer."""
    share = 0
    """How many cases it is to check."""

    def __init__(self, schema, number, turn, seed, floats):
        """`turn` counts the variants of its class, so that they can take turns at what must not be left to chance."""
        self.schema, self.op, self.number, self.turn = schema, schema.name, number, turn
        self.seed = f"{seed} {schema.key} {number}"
        self._random = random.Random(f"{self.seed} variant")
        self.dtype = self._random.choice(floats)
        self.tidy = self._one_in(3)
        """Whether the operands are packed and of one dtype, as the fastest kernels want them."""
        self.large = self._one_in(8)
        self.on_few_multiprocessors = turn % 2 == 1
        self.on_ampere = False
        """Whether a CUDA device is to take the kernels that it would before Hopper."""
        self.arrays, self.outs = {}, ()
        self.overlapped = None
        """The input that the first `out` lies across, if any."""
        self._choose()

    def __repr__(self):
        return f"{self.schema.key}-{self.number}-{self.dtype}"

    @contextlib.contextmanager
    def entered(self, device):
        """The device, with the lesser means that this variant gives it."""
        gpu = registry.resolve(device)
        with contextlib.ExitStack() as stack:
            stack.enter_context(planning_afresh())
            if device == "webgpu" and self.large:
                stack.enter_context(mock.patch.object(gpu, "max_binding_size", _WINDOW))
                stack.enter_context(mock.patch("nkern.ir.reduce._REACH", _WINDOW // 4))  # As it is of a real binding.
            if device.startswith("cuda") and self.on_few_multiprocessors:
                stack.enter_context(mock.patch.object(gpu.loader, "multiprocessors", _MULTIPROCESSORS))
            if device.startswith("cuda") and self.on_ampere:
                stack.enter_context(as_older(device, 80))
            yield

    def cases(self):
        """Its share, or as many different ones as turn up. Each comes with the Random that drew it, for its check."""
        names = set()
        for number in range(_ATTEMPTS * self.share):
            draw = random.Random(f"{self.seed} {number}")
            case = self.case(draw)
            if case.name not in names:
                names.add(case.name)
                case.may_be_zero = True
                yield case, draw
            if len(names) == self.share:
                return

    def check(self, case, device, draw):
        check_by_terms(case, device, self.overlapped, draw)

    @property
    def _real(self):
        return F64 if self.dtype == F64 else F32

    def _one_in(self, count):
        return self._random.randrange(count) == 0

    def _in_turn(self, options):
        return options[self.turn % len(options)]

    def _strides(self, written=False):
        if self.tidy:
            return Strides("packed")
        choose = self._random.choice
        rows = choose(_WRITTEN if written else _READ)
        step = choose([2, -1, 3, -2] if rows == "stepped" else [2, -2] if rows == "transposed" else [1])
        repeated = 0 if written else choose([0, 0, 0, 0, 1, 2, 5, 31])
        return Strides(rows, 0, step, choose([0, 1]), choose([0, 31]), repeated, self._one_in(2))

    def _argument(self, dtype=None, written=False):
        peers = (self.dtype,) if self.tidy or self.dtype == F64 else (F32, F16, BF16)
        return Argument(dtype or self._random.choice(peers), self._strides(written))

    def _indices(self):
        return self._argument(self._random.choice(["int32", "int64"]), written=True)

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

    def _outer(self, draw, width, least=0, most=3):
        """Axes to go before rows of this width. Now and then there are no rows."""
        sizes, room = [], max((_LARGE if self.large else _ELEMENTS) // max(width, 1), 2)
        for _ in range(draw.randint(least, most)):
            sizes.append(count_in(draw, 1, draw.choice([min(room, 7), room])))
            room //= sizes[-1]
        return (0, *sizes[1:]) if sizes and draw.randrange(60) == 0 else tuple(sizes)

    def _given(self, draw, shapes=None):
        arrays = {name: each and each.drawn(draw, (shapes or {}).get(name)) for name, each in self.arrays.items()}
        return arrays | {"out": tuple(out.drawn(draw) if isinstance(out, Argument) else out for out in self.outs)}


def sizes_near(size):
    """Those that allow the same loads, and so mostly share a kernel with it."""
    return [other for other in range(size - size // 6, size + 1) if math.gcd(other, 8) == math.gcd(size, 8)]


def count_in(draw, least, most):
    """Half the time it is within one of a whole number of tiles, where a tile is ragged or a block has nothing left."""
    count, tile = draw.randint(least, most), draw.choice(_TILES)
    edge = count // tile * tile + draw.randint(-1, 1)
    return edge if least <= edge <= most and draw.random() < 0.5 else count


def signed(draw):
    """An option that float32 holds exactly."""
    return draw.randint(-2560, 2560) / 1024
