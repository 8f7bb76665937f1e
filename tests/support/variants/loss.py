"""Variants of the losses."""

from tests.families.loss import Loss
from tests.support.checking import A
from tests.support.variants.autograd import LossWithGradients
from tests.support.variants.base import Variant, sizes_near


class LossVariant(Variant):
    @staticmethod
    def count(schema):
        return (3 if "logits" in schema.inputs else 2) * (schema.family == "loss")

    def _choose(self):
        choose, self.is_linear = self._random.choice, "weight" in self.schema.inputs
        self.compiles_slowly = self.is_linear
        self.classes = sizes_near(
            choose([31, 200, 1001]) if self.is_linear else self._in_turn([3, 1001, 200, 40_000, 20_011])
        )
        self.widths = sizes_near(choose([7, 64, 72]))
        self.reduction = choose(["mean", "sum"] if self.schema.variant else ["mean", "sum", "none"])
        self.smooths, self.caps = self._one_in(2), self._one_in(2)
        self.arrays = {"x" if self.is_linear else "logits": self._argument(self.dtype), "target": self._indices()}
        if self.is_linear:
            self.arrays |= {"weight": self._argument()} | ({"bias": self._argument()} if self._one_in(2) else {})
        if not self.op.endswith("_bwd"):
            self.outs = () if self.schema.variant else (self._choose_out([], self._real),)
        elif self.is_linear:
            self.outs = tuple(self.arrays.get(name) and self._choose_out([]) for name in ("x", "weight", "bias"))
        else:
            self.outs = (self._choose_out(["logits"]),)

    def case(self, draw):
        classes = draw.choice(self.classes)
        options = {
            "reduction": self.reduction,
            "ignore_index": draw.choice([-100, -100, 1]),
            "label_smoothing": draw.randint(1, 64) / 64 if self.smooths else 0.0,
            "softcap": draw.randint(4, 120) / 4 if self.caps else None,
            "z_loss": draw.choice([0, 1, 40]) / 1024,
        }
        tokens = self._outer(draw, classes, most=2)
        if self.op.endswith("_bwd"):
            options["grad"] = A()
        if not self.is_linear:
            return Loss(self.op, (*tokens, classes), self.dtype, **self._given(draw), **options)
        kind, shape = LossWithGradients if self.schema.variant else Loss, (*tokens, draw.choice(self.widths))
        return kind(self.op, shape, self.dtype, classes=classes, **self._given(draw), **options)
