"""Cross-entropy, of logits and of a linear layer's."""

from itertools import product

import ml_dtypes
import numpy as np

from nkern import reference
from nkern.reference.base import wide
from tests.support.checking import BF16, F16, F32, F64, FLOATS, A, Case, assert_close, with_gradients
from tests.support.layouts import VIEWS, pitched, ragged, shifted, stepped, transposed

LOSSES, LINEAR_LOSSES = with_gradients("cross_entropy"), with_gradients("linear_cross_entropy")
EVERYTHING = {"label_smoothing": 0.1, "softcap": 5.0, "z_loss": 0.01}


class Loss(Case, family="loss"):
    """`shape` is that of the logits, or of `x` where there are `classes`. The second label of each five is ignored."""

    spreads_nan = False

    def __init__(self, op, shape, dtype=F32, *layout, classes=None, **arguments):
        self.classes = classes or shape[-1]
        super().__init__(op, shape, dtype, *layout, **arguments)

    def result_dtypes(self, inputs):
        if not self.op.endswith("_bwd"):
            return [F64 if self.dtype == F64 else F32]
        return [inputs[name].dtype for name in ("logits", "x", "weight", "bias") if name in inputs] + [None]

    def primal(self, inputs):
        return {name: inputs[name] for name in ("logits", "x", "weight", "bias", "target") if name in inputs}, inputs

    def twin(self):
        return self._in_torch

    def assert_results(self, results, expected, inputs):
        for number, (got, want, slack) in enumerate(zip(results, expected, self.slacks(inputs))):
            if want is not None:
                assert (np.abs(want) > slack).any() or not self.size or np.isnan(want).all(), "zeros would pass"
                assert_close(got, want, f"result {number}", slack=slack)

    def terms(self, inputs):
        """A token's loss is a difference of logits, and its gradient one of chances."""
        is_linear, options = "x" in inputs, self.options
        logits = (
            reference.linear(inputs["x"], inputs["weight"], inputs.get("bias")) if is_linear else wide(inputs["logits"])
        )
        shares = self._shares(inputs["target"])
        if "grad" not in inputs:
            sizes = shares * (1 + np.abs(logits).max(-1))
            return [sizes if options.get("reduction") == "none" else sizes.sum()]
        smoothing, labels = options.get("label_smoothing", 0), np.arange(self.classes) == inputs["target"][..., None]
        sizes = (np.abs(inputs["grad"]) * shares)[..., None] * (labels + smoothing / self.classes)
        sizes = sizes + np.abs(reference.cross_entropy_bwd(inputs["grad"], logits, inputs["target"], **options))
        return _through_linear(sizes, inputs) if is_linear else [sizes]

    def slacks(self, inputs):
        """What comes of rounding a linear layer's logits and their gradient. It counts where terms cancel."""
        if "x" not in inputs or not self.size:
            return 0, 0, 0
        info = ml_dtypes.finfo(inputs["x"].dtype)
        x, weight, unit = wide(inputs["x"]), wide(inputs["weight"]), float(info.eps) / 2
        logits, target = reference.linear(x, weight, inputs.get("bias")), inputs["target"]
        shift = 2 * unit * np.abs(logits).max(-1, initial=0)
        share = self._shares(target)
        if "grad" not in inputs:
            return [shift * share if self.options.get("reduction") == "none" else (shift * share).sum()]
        slopes = reference.cross_entropy_bwd(inputs["grad"], logits, target, **self.options)
        rounding = np.minimum(np.abs(slopes), unit * np.maximum(np.abs(slopes), float(info.tiny)))  # Subnormals too.
        if cap := self.options.get("softcap"):  # The cap's slope moves with its logit.
            logits, rounding = cap * np.tanh(logits / cap), rounding + np.abs(slopes) * shift[..., None] / cap
        errors = (np.abs(inputs["grad"]) * share * shift)[..., None] * reference.softmax(logits) + rounding
        return _through_linear(errors, inputs)

    def _shares(self, target):
        counted = target != self.options.get("ignore_index", -100)
        return counted / (max(counted.sum(), 1) if self.options.get("reduction", "mean") == "mean" else 1)

    def _in_torch(self, target, logits=None, softcap=None, z_loss=0.0, reduction="mean", **rest):
        from tests.support.torch_twins import F

        if logits is None:
            logits = F.linear(rest.pop("x"), rest.pop("weight"), rest.pop("bias", None))
        logits = softcap * (logits / softcap).tanh() if softcap else logits
        counted, rows = target != rest.get("ignore_index", -100), logits.reshape(-1, self.classes)
        losses = F.cross_entropy(rows, target.flatten().long(), reduction="none", **rest).view(target.shape)
        losses = losses + z_loss * logits.logsumexp(-1) ** 2 * counted
        return losses if reduction == "none" else losses.sum() / (counted.sum() if reduction == "mean" else 1)

    def _extent(self):
        return f"{super()._extent()}-of-{self.classes}"

    def _values(self, name, spec, rng):
        *tokens, width = self.shape
        if name == "target":
            labels = rng.integers(self.classes, size=tokens)
            labels.flat[1::5], labels.flat[2::5] = self.options.get("ignore_index", -100), self.classes - 1
            return np.asarray(labels).astype(spec.dtype or "int64")
        if name == "grad":
            values = rng.normal(2, 1, tokens if self.options.get("reduction") == "none" else ())
            return np.asarray(values).astype(spec.dtype or (F64 if self.dtype == F64 else F32))
        if name in ("weight", "bias"):
            shape = (self.classes, width)[: 1 + (name == "weight")]
            spec = A(spec.dtype, shape, std=max(width, 1) ** -0.5, mean=0)
        return super()._values(name, spec, rng)


def _through_linear(sizes, inputs):
    """From sizes in the gradient of the logits, those in the gradients of `x`, `weight` and `bias`."""
    x, weight = np.abs(wide(inputs["x"])), np.abs(wide(inputs["weight"]))
    tokens = tuple(range(x.ndim - 1))
    return sizes @ weight, np.tensordot(sizes, x, (tokens, tokens)), sizes.sum(tokens)


EVERY_OP = [
    *(Loss(op, (3, 200)) for op in LOSSES),
    *(Loss(op, (3, 200), classes=200, bias=A()) for op in LINEAR_LOSSES),
]

OPTIONS = [
    *(Loss(op, (2, 3, 200), reduction="none", ignore_index=7, **EVERYTHING) for op in LOSSES),
    *(Loss(op, (3, 200), reduction="sum", label_smoothing=1.0) for op in LOSSES),
    *(Loss(op, (2, 3, 200), classes=200, reduction="none", **EVERYTHING) for op in LINEAR_LOSSES),
    Loss("linear_cross_entropy", (3, 200), classes=200, reduction="sum"),
]

CASES = [
    *(Loss(op, (3, 200), F64, **EVERYTHING) for op in LOSSES),
    *(Loss(op, (200,)) for op in LOSSES),
    *(Loss(op, (3, 200), logits=A(mean=-1e6, std=8)) for op in LOSSES),
    Loss("cross_entropy", (3, 50257), BF16, target=A("int32"), label_smoothing=0.1),
    Loss("cross_entropy_bwd", (3, 50257), BF16, target=A("int32"), out="logits"),
    *(Loss(op, (3, 2**19 + 8), logits=A(std=20)) for op in LOSSES),
    Loss("cross_entropy", (70_000, 3), F16),
    Loss("cross_entropy_bwd", (21, 37), F16, transposed, target=A(layout=stepped), out=A(F32)),
    *(Loss(op, (0, 200)) for op in LOSSES),
    *(Loss(op, (0, 200), classes=200, bias=A()) for op in LINEAR_LOSSES),
    Loss("linear_cross_entropy_bwd", (3, 0), classes=200, bias=A()),
    Loss("linear_cross_entropy_bwd", (2, 20, 64), BF16, pitched, classes=1001, bias=A(F32)),
]

LARGE = [
    *(Loss(op, (9, 128256), dtype) for op in LOSSES for dtype in (BF16, F32)),
    *(Loss(op, (5, 262144), BF16, **EVERYTHING) for op in LOSSES),
    *(Loss(op, (5, 1001), F16, layout) for op in LOSSES for layout in (shifted, ragged, transposed)),
    *(Loss(op, (130, 256), dtype, classes=50257, bias=A()) for op in LINEAR_LOSSES for dtype in (BF16, F32)),
    *(Loss(op, (40, 64), F16, classes=300, reduction="sum") for op in LINEAR_LOSSES),
    Loss("linear_cross_entropy_bwd", (40, 64), F64, transposed, classes=300, bias=A()),
]

TINY = [
    *(Loss(op, (3, 200), BF16, **EVERYTHING) for op in LOSSES),
    Loss("cross_entropy", (2, 17_000), label_smoothing=0.1),
]


def cross_product():
    widths = 2, 3, 31, 128, 1001, 4096, 16385, 32768, 151936
    for op, dtype, width in product(LOSSES, FLOATS, widths):
        yield Loss(op, (7, width), dtype, label_smoothing=0.1)
    for op, layout, width in product(LOSSES, VIEWS, (37, 50257)):
        yield Loss(op, (2, 5, width), BF16, layout, reduction="none", **EVERYTHING)
    for op, dtype, layout in product(LINEAR_LOSSES, FLOATS, VIEWS):
        yield Loss(op, (2, 9, 37), dtype, layout, classes=301, bias=A())
