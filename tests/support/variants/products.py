"""Variants of matrix products, and of the ops that make and decode quantised matrices."""

from nkern.ops.activation import EPILOGUES
from tests.families.matmul import Linear, Matmul
from tests.families.movement import TakeQuantized
from tests.families.quantize import Dequantize, Quantize
from tests.support.checking import BF16, F16, F32, F64, check
from tests.support.matrices import EVERY_FORMAT, INT8, Format
from tests.support.variants.base import Strides, Variant, count_in, sizes_near

# The least and most rows, N and K. Targets choose a kernel by the rows, split a deep K, and give a block several tiles
# only if there are hundreds. There are 13, so that each meets tidy and untidy operands in turn.
_SIZES = [
    *((1, 1, 136, 1024), (2, 8, 72, 512), (9, 16, 136, 512), (17, 32, 72, 512), (33, 64, 136, 256)),
    *((65, 128, 136, 256), (129, 400, 200, 256), (1, 1, 520, 256), (2, 4, 40, 4096), (33, 64, 24, 4096)),
    *((2050, 2310, 40, 64), (65, 72, 2400, 64), (5, 8, 5000, 32)),
]


class _MatrixVariant(Variant):
    def _choose_format(self, name):
        """Kernels for quantised weights do their arithmetic in float32."""
        self.dtype = F32 if self.dtype == F64 else self.dtype
        is_odd = name == "nf4" and not self.tidy
        self.format = Format(self._random.choice([7, 16, 32])) if is_odd else EVERY_FORMAT[name]
        self.parts = self._strides(written=True)

    def _sizes_near(self, size):
        return sizes_near(size if self.tidy else size - self._random.choice([0, 1, 2, 4]))

    def _depths_near(self, size):
        grain = getattr(self.format, "grain", 32 if self.format and self.tidy else 0)
        return (
            range(max(size * 3 // 4 // grain, 1) * grain, size + grain + 1, grain) if grain else self._sizes_near(size)
        )


class ProductVariant(_MatrixVariant):
    weight = 1

    @staticmethod
    def count(schema):
        if schema.family != "matmul":
            return 0
        return {"linear": 2 * len(_SIZES), "matmul": 6}.get(schema.key, 3)

    def _choose(self):
        *self.rows, columns, depth = self._in_turn(_SIZES)
        self.tidy, self.format = self._in_turn([True, False, True]), None
        self.on_ampere = self.turn % 5 == 4
        if self.tidy and self._in_turn(range(9)):
            self.dtype = self._random.choice([F16, BF16, BF16])
        if self.schema.variant:
            self._choose_format(self.schema.variant)
        self.columns, self.depths = self._sizes_near(columns), self._depths_near(depth)
        if not self.tidy and self._one_in(5):
            self.columns = [1, 2, 3]
        self.options = {}
        if self.op == "matmul":
            self.arrays = {"a": self._argument(self.dtype), "b": self._argument()}
        else:
            self.options["activation"] = self._random.choice([None, None, None, *EPILOGUES])
            self.arrays = {"x": self._argument(self.dtype)} | ({} if self.format else {"weight": self._argument()})
            for name, dtype in [("bias", None), ("residual", self.dtype)]:
                self.arrays |= {name: self._argument(dtype)} if self._one_in(3) else {}
        self.outs = (self._choose_out(["residual"] * ("residual" in self.arrays), self.dtype),)
        self._maybe_overlap()

    def case(self, draw):
        rows, columns, depth = count_in(draw, *self.rows), draw.choice(self.columns), draw.choice(self.depths)
        given = self._given(draw)
        if self.op == "matmul":
            batch = [draw.randint(1, 3) for _ in range(draw.randint(0, 3 if rows * columns * depth < 2e5 else 1))]
            own = [[draw.choice([size, 1]) for size in batch[draw.randint(0, 1) :]] for _ in "ab"]
            return Matmul((*own[0], rows, depth), (*own[1], depth, columns), self.dtype, **given)
        batch = draw.choice([size for size in (1, 2, 3) if rows % size == 0])
        outer = draw.choice([(rows,), (batch, rows // batch)])
        given |= {"weight": self.format} if self.format else {}
        layout = self.parts.moved(draw) if self.format else Strides("packed")
        return Linear((*outer, columns, depth), self.dtype, layout, **given, **self.options)


class DecodeVariant(_MatrixVariant):
    """`dequantize`, and `take` of a quantised table."""

    @staticmethod
    def count(schema):
        return int(schema.name in ("dequantize", "take") and schema.variant in EVERY_FORMAT)

    def _choose(self):
        self._choose_format(self.schema.variant)
        self.depths = self._depths_near(self._random.choice([24, 128, 328]))
        self.arrays = {"indices": self._indices()} if self.op == "take" else {}
        self.outs = (self._choose_out([], self.dtype),)

    def case(self, draw):
        depth, layout = draw.choice(self.depths), self.parts.moved(draw)
        if self.op == "take":
            given = self._given(draw, {"indices": self._outer(draw, depth, most=2)})
            return TakeQuantized(self.format, (draw.randint(1, 40), depth), layout, **given)
        shape = count_in(draw, 1, draw.choice([70, 70, 70, 600])), depth
        return Dequantize(self.format, shape, self.dtype, layout, **self._given(draw))


class QuantizeVariant(_MatrixVariant):
    @staticmethod
    def count(schema):
        return int(schema.name in ("quantize_int8", "quantize_nf4"))

    def _choose(self):
        self._choose_format(self.op.removeprefix("quantize_"))
        self.depths = self._depths_near(self._random.choice([24, 128, 328]))

    def case(self, draw):
        shape = count_in(draw, 8 if self.format == INT8 else 1, 140), draw.choice(self.depths)
        return Quantize(self.format, shape, self.dtype, self.parts.moved(draw))

    def check(self, case, device, draw):
        check(case, device)
