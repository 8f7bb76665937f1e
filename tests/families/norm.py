"""Norms and their gradients."""

from itertools import product

import numpy as np

from nkern.reference.base import wide, wide_or
from tests.support.checking import BF16, F16, F32, F64, FLOATS, A, Case, magnitudes, ops_of, with_gradients
from tests.support.crossing import across_row_layouts, across_rows
from tests.support.layouts import (
    channels_last,
    flipped,
    packed,
    pitched,
    ragged,
    same_columns,
    same_rows,
    shifted,
    stepped,
    transposed,
)

ROW_NORMS = [op for op in ops_of("norm") if not op.startswith("group")]
_PARAMETERS = ("weight", "bias")
_IMAGES = ((70, 256), (3, 8, 33), (2, 32, 16, 16), (2, 8, 150, 150))


class Norm(Case, family="norm"):
    """There is a weight and a bias unless None is given."""

    def terms(self, inputs):
        if "channels_last" not in self.options:
            return self._terms(inputs)
        first, *rest = self._terms({name: np.moveaxis(x, -1, min(x.ndim - 1, 1)) for name, x in inputs.items()})
        return [np.moveaxis(first, 1, -1) if np.ndim(first) == len(self.shape) else np.ravel(first), *rest]

    def _terms(self, inputs):
        x, sizes, groups = (
            wide(inputs.get("x", inputs.get("pre_norm"))),
            magnitudes(inputs),
            self.options.get("num_groups"),
        )
        axis = 1 if groups else x.ndim - 1
        channels = (-1,) + (1,) * (x.ndim - 1 - axis)
        weight = np.reshape(np.abs(wide_or(inputs.get("weight"), 1, self.options.get("weight_offset", 0))), channels)
        if "grad" not in inputs:
            return [weight + np.reshape(sizes.get("bias", 0), channels), 0]
        if not x.size:
            return [0, 0, 0]

        def over_rows(reduce, values):
            rows = values.reshape(len(x), groups, -1) if groups else values
            return np.broadcast_to(reduce(rows, -1, keepdims=True), rows.shape).reshape(x.shape)

        centred = x if "rms" in self.op else x - over_rows(np.mean, x)
        scale = 1 / np.sqrt(over_rows(np.mean, centred**2) + self.options["eps"])
        normed, grad = 1 + np.abs(centred) * scale, sizes["grad"]
        weighted = grad * weight
        d_x = scale * (weighted + normed * over_rows(np.mean, weighted * normed)) + sizes.get("grad_pre_norm", 0)
        others = tuple(other for other in range(x.ndim) if other != axis)
        return [d_x, (grad * normed).sum(others), grad.sum(others)]

    def primal(self, inputs):
        point, _ = super().primal(inputs)
        if "pre_norm" in point:
            x = point.pop("pre_norm")
            point = {"x": x, **point, "residual": np.zeros_like(x)}
        return point, inputs

    def _defaults(self):
        required = super()._defaults()
        return {name: A() for name in self.parameters if name in (*required, *_PARAMETERS)}

    def _values(self, name, spec, rng):
        if name in _PARAMETERS and spec.shape is None:
            spec = spec._replace(
                shape=(self.shape[1 if "num_groups" in self.options and "channels_last" not in self.options else -1],)
            )
        return super()._values(name, spec, rng)


EVERY_OP = [
    *(Norm(op, (3, 200)) for op in ROW_NORMS),
    *(Norm(op, (2, 6, 4, 5), num_groups=3) for op in with_gradients("group_norm")),
]

OPTIONS = [
    Norm("rms_norm", (3, 200), eps=0.5, weight_offset=1.0),
    Norm("rms_norm", (3, 200), weight=None),
    Norm("rms_norm_bwd", (3, 200), eps=0.5, weight_offset=1.0),
    Norm("rms_norm_bwd", (3, 200), weight=None),
    Norm("rms_norm_residual", (3, 200), eps=0.5, weight_offset=1.0),
    Norm("fused_add_rms_norm", (3, 200), eps=0.5, weight_offset=1.0),
    Norm("fused_add_rms_norm_bwd", (3, 200), grad_pre_norm=A(), eps=0.5, weight_offset=1.0),
    Norm("layer_norm", (3, 200), weight=None, bias=None, eps=0.5),
    Norm("layer_norm_bwd", (3, 200), weight=None, eps=0.5),
    Norm("fused_add_layer_norm_bwd", (3, 200), bias=None, grad_pre_norm=A()),
    *(Norm(op, (2, 4, 5, 30), num_groups=3, channels_last=True) for op in with_gradients("group_norm")),
]

DTYPES = [
    Norm("rms_norm", (5, 1024), BF16),
    Norm("rms_norm", (5, 256), F32, weight=A(F16), out_dtype=BF16),
    Norm("rms_norm_bwd", (70, 256), BF16, weight=A(F32)),
    Norm("rms_norm_residual", (5, 256), F16),
    Norm("fused_add_rms_norm", (5, 256), BF16, residual=A(F32)),
    Norm("fused_add_layer_norm", (5, 256), F32, residual=A(BF16), out_dtype=BF16),
    Norm("fused_add_layer_norm_bwd", (5, 256), F16, grad=A(BF16), grad_pre_norm=A(F32), bias=A(F32)),
    Norm("layer_norm", (5, 768), F16),
    *(Norm(op, (3, 200), F64) for op in ("fused_add_rms_norm", "layer_norm_bwd")),
]

SHAPES = [
    Norm("rms_norm", (7, 1), eps=0.5),
    Norm("rms_norm", (200,)),
    Norm("rms_norm", (9, 64), BF16),
    Norm("rms_norm_bwd", (7, 3), F16),
    Norm("rms_norm_bwd", (3001, 200)),
    Norm("rms_norm_bwd", (3, 5120), BF16),
    Norm("rms_norm_bwd", (45, 1536), F16),
    Norm("fused_add_layer_norm_bwd", (45, 768), grad_pre_norm=A()),
    Norm("layer_norm", (2, 3, 5, 3), BF16),
    Norm("layer_norm", (5, 1001), F16),
    *(Norm("layer_norm_bwd", (rows, 1001), BF16) for rows in (9, 19)),
    Norm("layer_norm_bwd", (67, 4096)),
    *(Norm("layer_norm_bwd", (rows, 24), BF16, bias=A(F32, layout=shifted)) for rows in (13, 3003)),
    Norm("group_norm", (5, 192), BF16, num_groups=3),
    Norm("group_norm", (2, 4, 7), F16, num_groups=4),
    Norm("group_norm", (2, 6, 4, 5), num_groups=1, weight=None, bias=None),
    Norm("group_norm_bwd", (53, 192), BF16, num_groups=3),
    Norm("group_norm_bwd", (50, 4, 7), F16, num_groups=2, weight=None),
    Norm("group_norm_bwd", (130, 4, 7), F16, num_groups=2, weight=None),
]

EXTREME_SHAPES = [
    Norm("fused_add_layer_norm", (2, 2**20 + 1), BF16, out=("x", "residual")),
    Norm("group_norm_bwd", (2, 4, 400, 400), num_groups=2),
    Norm("group_norm_bwd", (35, 16, 16, 32), BF16, num_groups=8),
    Norm("rms_norm", (3, 32768), BF16),
    Norm("layer_norm", (3, 32768)),
    Norm("rms_norm_bwd", (19, 32768), BF16),
    Norm("layer_norm_bwd", (67, 14336), BF16),
    Norm("fused_add_rms_norm_bwd", (35, 50257), F16, grad_pre_norm=A()),
    Norm("layer_norm_bwd", (3, 9001), BF16),
    Norm("rms_norm_bwd", (3, 131072)),
    Norm("rms_norm", (1_000_000, 8)),
    *(Norm(op, (1, 2**20)) for op in ("rms_norm", "layer_norm_bwd")),
]

LAYOUTS = [
    Norm("rms_norm", (5, 1024), BF16, pitched),
    Norm("rms_norm", (5, 256), F16, shifted, weight=A(layout=shifted)),
    Norm("rms_norm", (5, 37), F32, transposed, weight=A(layout=flipped)),
    Norm("layer_norm", (21, 1100), F32, transposed, out="x"),
    Norm("layer_norm_bwd", (21, 1100), F16, transposed, weight=None, bias=None, out="grad"),
    Norm("rms_norm_bwd", (5, 37), BF16, flipped, out=(A(), A(layout=stepped))),
    Norm("fused_add_rms_norm", (5, 256), F16, ragged),
    Norm("layer_norm", (2, 3, 2, 3, 9), F16, stepped),
    Norm("layer_norm_bwd", (5, 256), F32, ragged, grad=A(layout=same_rows), weight=A(layout=same_columns)),
    Norm("group_norm", (2, 6, 4, 5), F32, channels_last, num_groups=3),
    Norm("group_norm_bwd", (2, 6, 4, 5), F32, channels_last, num_groups=3),
]

IN_PLACE = [
    Norm("rms_norm", (5, 1024), BF16, out="x"),
    Norm("fused_add_rms_norm", (3, 200), out=("residual", "x")),
    Norm("fused_add_rms_norm_bwd", (3, 200), grad_pre_norm=A(), out=("grad_pre_norm", "weight")),
    Norm("layer_norm", (5, 1001), F16, out="x"),
    Norm("layer_norm_bwd", (3, 200), out=("x", "bias", "weight")),
    Norm("group_norm_bwd", (2, 6, 4, 5), num_groups=3, out="grad"),
]

# Inputs of unit size hide a wrong power of 1/rms, and those of mean 0 a variance taken about the origin.
MAGNITUDES = [
    *(
        case
        for spread in (A(std=0.01, mean=0), A(std=3, mean=0), A(std=100, mean=0))
        for case in (
            Norm("rms_norm_bwd", (3, 200), x=spread),
            Norm("layer_norm_bwd", (3, 200), x=spread),
            Norm("fused_add_rms_norm_bwd", (3, 200), pre_norm=spread),
            Norm("fused_add_layer_norm_bwd", (3, 200), pre_norm=spread),
            Norm("group_norm_bwd", (2, 6, 4, 5), num_groups=3, x=spread),
        )
    ),
    *(Norm(op, (3, 200), x=A(mean=40_000)) for op in with_gradients("layer_norm")),
    *(Norm("group_norm_bwd", (images, 6, 4, 5), num_groups=3, x=A(mean=40_000)) for images in (2, 87)),
    Norm("layer_norm", (5, 768), F16, x=A(std=5000)),
]

EMPTY = [
    *(Norm(op, shape, num_groups=3) for op in with_gradients("group_norm") for shape in [(0, 6, 20), (2, 6, 0)]),
    Norm("group_norm_bwd", (2, 0, 5), num_groups=3),
    *(Norm(op, (0, 200)) for op in ROW_NORMS),
    *(Norm(op, (3, 0)) for op in ("rms_norm", "layer_norm_bwd")),
]

CASES = DTYPES + SHAPES + EXTREME_SHAPES + LAYOUTS + IN_PLACE + MAGNITUDES + EMPTY

LARGE = [Norm("layer_norm_bwd", (1_000_000, 8))]


def cross_product():
    yield from across_rows(ROW_NORMS)
    yield from across_row_layouts(["fused_add_rms_norm", "rms_norm_bwd", "layer_norm", "layer_norm_bwd"])
    for op, shape, dtype, layout in product(with_gradients("group_norm"), _IMAGES, FLOATS, (packed, channels_last)):
        yield Norm(op, shape, dtype, layout, num_groups=4)
