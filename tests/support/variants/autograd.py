"""The ops that only torch's autograd calls: their cases, and their variants."""

from functools import partial

import numpy as np

from nkern import reference
from nkern.ir.schema import OPS
from nkern.reference.base import wide
from tests.families.gate import Gate
from tests.families.loss import Loss
from tests.support.checking import F32, F64, A, Case, as_tuple, check
from tests.support.variants.base import Variant, sizes_near


def _run(key, given, out=None):
    op = OPS[key]
    return as_tuple(op.run(tuple(map(given.get, op.inputs)), tuple(map(given.get, op.options)), out))


class MlpGate(Gate):
    """A gate, or its gradients and its result. If it `is_fused`, `a` and `b` are one array, as are their gradients."""

    def __init__(self, schema, is_fused, *arguments, **given):
        self.key, self.is_fused = schema.key, is_fused
        super().__init__(schema.name, *arguments, **given, **{"approximate": "tanh"} if "tanh" in schema.key else {})

    def inputs(self):
        inputs = super().inputs()
        return inputs | {"a": np.concatenate([inputs["a"], inputs.pop("b")], -1)} if self.is_fused else inputs

    def run(self, arrays, out=None):
        return _run(self.key, arrays | {"with_result": True}, out)

    def expected(self, inputs):
        inputs = self._apart(inputs)
        y = getattr(reference, self.op.removesuffix("_bwd"))(inputs["a"], inputs["b"], **self.options)
        return (*self._joined(super().expected(inputs)), y) if "grad" in inputs else (y,)

    def terms(self, inputs):
        inputs = self._apart(inputs)
        terms = super().terms(inputs)
        return (*self._joined(terms), np.abs(wide(inputs["b"]))) if "grad" in inputs else terms

    def result_dtypes(self, inputs):
        return [self.dtype] * 3

    def _apart(self, inputs):
        return inputs | dict(zip("ab", np.split(inputs["a"], 2, -1))) if self.is_fused else inputs

    def _joined(self, pair):
        return (np.concatenate(pair, -1), None) if self.is_fused else pair


class LossWithGradients(Loss):
    """The loss, the gradients of the tokens' sum, and a mean's count."""

    def run(self, arrays, out=None):
        wanted = dict.fromkeys(("x_wanted", "weight_wanted", "bias_wanted"), True)
        return _run("linear_cross_entropy_with_gradients", arrays | self.options | wanted)

    def expected(self, inputs):
        count = (
            np.sum(inputs["target"] != self.options["ignore_index"]) if self.options["reduction"] == "mean" else None
        )
        return *super().expected(inputs), *self._of_gradients(Loss.expected, inputs), count

    def terms(self, inputs):
        return *super().terms(inputs), *self._of_gradients(Loss.terms, inputs), 0

    def slacks(self, inputs):
        return super().slacks(inputs)[0], *self._of_gradients(Loss.slacks, inputs), 0

    def result_dtypes(self, inputs):
        (real,) = super().result_dtypes(inputs)
        return real, self.dtype, real, real, real

    def _of_gradients(self, method, inputs):
        options = self.options | {"reduction": "sum"}
        case = Loss(f"{self.op}_bwd", self.shape, self.dtype, classes=self.classes, **options)
        return method(case, inputs | {"grad": np.ones(())})


class _ByKey(Case):
    """An op that has no function, and so no reference by name."""

    def __init__(self, schema, *arguments, **given):
        self.key = schema.key
        super().__init__(schema.name, *arguments, **given)

    def _defaults(self):
        return {}


class Rescale(_ByKey):
    spreads_nan = False

    def run(self, arrays, out=None):
        return _run(self.key, arrays | self.options, out)

    def expected(self, inputs):
        return (wide(inputs["x"]) * wide(inputs["grad"]) / np.maximum(wide(inputs["count"]), 1),)

    def result_dtypes(self, inputs):
        return [self.options["out_dtype"]]


class Keep(_ByKey):
    updated = ("state",)

    def __init__(self, *arguments, **given):
        super().__init__(*arguments, **given)
        self.parameters = []

    def run(self, arrays, out=None):
        _run(self.key, arrays)
        return ()

    def expected(self, inputs):
        return (wide(inputs["new_state"]),)

    def result_dtypes(self, inputs):
        return []


class MlpGateVariant(Variant):
    @staticmethod
    def count(schema):
        return int(schema.variant.endswith("mlp"))

    def _choose(self):
        self.widths = sizes_near(self._random.choice([3, 100, 256, 3000]))
        self.arrays = {name: self._argument(self.dtype) for name in self.schema.inputs}
        self.make = partial(MlpGate, self.schema, self._in_turn([True, True, False]))

    def case(self, draw):
        width = draw.choice(self.widths)
        return self.make((*self._outer(draw, width, 1, 2), width), self.dtype, **self._given(draw))


class RescaleVariant(Variant):
    @staticmethod
    def count(schema):
        return int(schema.variant == "rescale")

    def _choose(self):
        self.arrays = {"x": self._argument(self._real)}

    def case(self, draw):
        shape, numbers = (draw.randint(1, 40), draw.randint(1, 200)), A(self._real, (), std=9, mean=9)
        given = self._given(draw) | {"grad": numbers, "count": numbers}
        return Rescale(self.schema, shape, self.dtype, **given, out_dtype=self.dtype)


class KeepVariant(Variant):
    @staticmethod
    def count(schema):
        return int(schema.variant == "keep")

    def _choose(self):
        self.dtype = F64 if self.dtype == F64 else F32
        self.arrays = {name: self._argument(self.dtype, written=True) for name in self.schema.inputs}

    def case(self, draw):
        return Keep(self.schema, (draw.randint(1, 9), draw.randint(1, 300)), self.dtype, **self._given(draw))

    def check(self, case, device, draw):
        check(case, device)
