"""Variants of maps and row ops."""

import inspect

import nkern as nk
from tests.families.rope import Rope
from tests.families.rwkv import Step
from tests.families.sample import Sample
from tests.support.checking import F32, F64, A, Case, check, ops_of
from tests.support.variants.base import Strides, Variant, count_in, signed, sizes_near

WIDTHS = (1, 64, 3000, 3, 256, 31, 9000, 8, 520, 100, 2, 1024, 16, 896, 4096, 20_011, 40_000)

_SIGNED = ("negative_slope", "alpha", "beta", "scale", "weight_offset")
_LIKE_THE_FIRST = ("b", "residual")
_OPTIONAL = ("weight", "bias", "mask", "grad_pre_norm")
_COUNTS = {"activation": 1, "gate": 1, "elementwise": 1, "movement": 2, "norm": 3, "softmax": 3}


class RowVariant(Variant):
    """Maps, norms and softmax."""

    @staticmethod
    def count(schema):
        return _COUNTS.get(schema.family, 0)

    def _choose(self):
        self.parameters = inspect.signature(getattr(nk, self.op)).parameters
        self.widths, self.rank = sizes_near(self._in_turn(WIDTHS)), 5 if self._one_in(8) else 2
        self.options = {"approximate": self._random.choice(["none", "tanh"])} if "gelu" in self.op else {}
        self.channels = self._random.choice([1, 2, 3, 8, 10, 70, None])
        """Of a group norm's groups. Without a number, an image has one pixel."""
        self.last_axis = not self._one_in(3)
        template = Case(self.op, (1, 1), **{name: A() for name in _OPTIONAL if name in self.parameters})
        first = next(name for name in template.arrays if name != "grad")
        for name in template.arrays:
            dtype = self.dtype if name in (first, *_LIKE_THE_FIRST) else None
            self.arrays[name] = None if name in _OPTIONAL and self._one_in(3) else self._argument(dtype)
        if self.op == "take":
            self.arrays["indices"] = self._indices()
        if "number" in self.schema.options:
            del self.arrays["b"]
        self._choose_outs([name for name, each in self.arrays.items() if each and name not in _OPTIONAL[:3]])

    def _strides(self, written=False):
        is_image = "num_groups" in self.parameters and self.number == 0 and not self.schema.variant
        return Strides("channels_last") if is_image else super()._strides(written)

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
        width, shapes = draw.choice(self.widths), {}
        options = self.options | {name: signed(draw) for name in _SIGNED if name in self.parameters}
        options |= {"eps": draw.choice([1e-5, 1e-12, 0.5])} if "eps" in self.parameters else {}
        options |= {"b": signed(draw)} if "number" in self.schema.options else {}
        if "num_groups" in self.parameters:
            channels = self.channels or width
            width += -width % channels
            batch, groups = self._outer(draw, width, 2, 2)
            options["num_groups"] = groups = max(groups, 1)
            pixels = width // channels
            spatial = draw.choice([(pixels,), (2, pixels // 2) if pixels % 2 == 0 else (1, pixels)])
            shape = (batch, groups * channels, *(spatial if pixels > 1 else ()))
            if self.schema.variant == "channels_last":
                shape, options["channels_last"] = (batch, *shape[2:], shape[1]), True
        elif self.op == "take":
            shape, shapes["indices"] = (draw.randint(1, 9), width), self._outer(draw, width)
        else:
            shape = (*self._outer(draw, width, most=self.rank), width)
        if "axis" in self.parameters and not self.last_axis:
            options["axis"] = axis = draw.randrange(-len(shape), len(shape))
            shape = (*shape[:-1][: axis % len(shape)], width, *shape[:-1][axis % len(shape) :])
        broadcast = "b" if self.op in ("add", "mul", "blend") else "mask"
        if self.arrays.get(broadcast) and broadcast not in self.outs:
            kept = shape[draw.randrange(len(shape)) :]
            shapes[broadcast] = (*(draw.choice([size, 1]) for size in kept[:-1]), kept[-1])
        return Case(self.op, shape, self.dtype, **self._given(draw, shapes), **options)


class SumVariant(Variant):
    @staticmethod
    def count(schema):
        return 2 * (schema.family == "reduction")

    def _choose(self):
        self.widths = sizes_near(self._random.choice(WIDTHS))
        self.arrays = {"x": self._argument(self.dtype)}
        self.outs = (self._choose_out([]),)

    def case(self, draw):
        width = draw.choice(self.widths)
        shape = (*self._outer(draw, width), width)
        axis = draw.choice([None, *[tuple(draw.sample(range(-len(shape), 0), draw.randint(0, len(shape))))] * 4])
        return Case(self.op, shape, self.dtype, **self._given(draw), axis=axis, keepdims=draw.random() < 0.5)


class RopeVariant(Variant):
    @staticmethod
    def count(schema):
        return 2 * (schema.family == "rope")

    def _choose(self):
        self.widths, self.first = sizes_near(self._random.choice([7, 64, 76, 128])), self.schema.inputs[0]
        self.interleaved, self.turns_all = self.turn % 2 == 1, not self._one_in(3)
        tables = F32 if self.tidy or self._one_in(2) else None
        self.arrays = {
            self.first: self._argument(self.dtype),
            "cos": self._argument(tables),
            "sin": self._argument(tables),
        }
        self.arrays |= {"positions": self._indices()} if self._in_turn([0, 1, 1, 0]) else {}
        self.outs = (self._choose_out([self.first]),)
        self._maybe_overlap()

    def case(self, draw):
        width = draw.choice(self.widths)
        *batch, tokens, heads = self._outer(draw, width, 2, 3)
        rows = (*(draw.choice([size, 1]) for size in batch), tokens)
        table = (draw.randint(1, 40),) if "positions" in self.arrays else draw.choice([rows, (tokens + 2,)])
        shapes = {"cos": (*table, width // (2 if self.turns_all else 4)), "positions": rows}
        shape = (*batch, tokens, heads, width)
        return Rope(self.op, shape, self.dtype, **self._given(draw, shapes), interleaved=self.interleaved)


class SampleVariant(Variant):
    @staticmethod
    def count(schema):
        return 3 * (schema.family == "sample")

    def _choose(self):
        self.widths, self.layout = sizes_near(self._in_turn([37, 1000, 20_011])), self._strides(written=True)

    def case(self, draw):
        width = draw.choice(self.widths)
        options = {
            "temperature": draw.choice([0, 1, draw.randint(4, 64) / 16, draw.randint(4, 64) / 16]),
            "top_p": draw.choice([1, draw.randint(0, 64) / 64]),
            "top_k": draw.choice([None, draw.randint(1, 50)]),
            "min_p": draw.choice([0, draw.randint(1, 63) / 64]),
        }
        return Sample((*self._outer(draw, 4 * width, most=2), width), self.dtype, self.layout.moved(draw), **options)

    def check(self, case, device, draw):
        check(case, device)


class StepVariant(Variant):
    @staticmethod
    def count(schema):
        return int(schema.family == "rwkv")

    def _choose(self):
        self.dtype = F32 if self.dtype == F64 else self.dtype
        self.sizes = sizes_near(self._random.choice([10, 33, 64, 128]))

    def case(self, draw):
        case = Step(self.op, draw.randint(1, 9), draw.choice(self.sizes), self.dtype, count_in(draw, 1, 40))
        case.spreads_nan = self.op != "v7_inputs"  # As in the norms, one infinity makes its whole head NaN.
        return case
