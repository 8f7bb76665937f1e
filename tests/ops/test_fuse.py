"""Fused functions and their gradients, against the same functions in float64 NumPy."""

import itertools
from unittest import mock

import numpy as np
import pytest

import nkern as nk
from nkern import reference
from nkern.core import registry
from tests.support import layouts
from tests.support.checking import BF16, F16, F32, F64, assert_close, noise
from tests.support.fused import (
    LAST,
    QUICK_TO_COMPILE,
    check,
    check_gradients,
    curves,
    drawn,
    gated_arguments,
    gated_norm,
    layer_norm,
    pairs,
    placed,
    scaled_sum,
    softmax,
)
from tests.support.targets import HARDWARE

_DRAWN = {"cpu": (1, 60), "webgpu": (8, 300), "cuda": (8, 60), "simulator": (0, 30)}
"""How many, by default and with --thorough."""


@pytest.mark.listed.with_args(lambda target, thorough: range(_DRAWN[target][thorough]))
def test_drawn_expressions(target, device, case):
    text, function, arguments = drawn(case)
    print(text, [np.shape(x) for x in arguments])
    check(function, arguments, device, level=1)
    check_gradients(function, arguments, device, level=1)


@pytest.mark.quick
def test_a_gated_norm_and_its_gradients(device):
    check(gated_norm, gated_arguments(), device)
    check_gradients(gated_norm, gated_arguments(), device)


@QUICK_TO_COMPILE
@pytest.mark.parametrize(
    ("dtype", "layout"),
    [(BF16, layouts.packed), (F16, layouts.ragged), (F32, layouts.transposed), (BF16, layouts.stepped)],
)
def test_dtypes_and_layouts(device, dtype, layout):
    check(gated_norm, gated_arguments((6, 37), dtype), device, layout)
    check(scaled_sum, gated_arguments((6, 37), dtype)[1:], device, layout)


@pytest.mark.on("cpu", "cuda")
def test_float64_keeps_its_precision(device):
    check(gated_norm, gated_arguments(dtype=F64), device)


def _widths(target, thorough):
    shapes = [(700, 24), (70, 4096), (5, 20000), (3, 50257), (2, 300_000)]
    if target == "cuda" or (thorough and target != "simulator"):
        return shapes
    return shapes[2:3] if target == "webgpu" else []


@pytest.mark.listed.with_args(_widths)
def test_rows_of_every_width(target, device, case):
    x, grad, weight, _ = gated_arguments(case)
    on_x, on_grad, on_weight = placed((x, grad, weight), device)
    assert_close(softmax(on_x), y := reference.softmax(x))
    found = layer_norm.bwd(on_grad, on_x, on_weight, on_weight)
    for got, want in zip(found, reference.layer_norm_bwd(grad, x, weight, weight), strict=True):
        assert_close(got, want)
    assert_close(softmax.bwd(on_grad, on_x), reference.softmax_bwd(grad, y))
    d_x, d_weight = scaled_sum.bwd(on_grad, on_x, on_weight, 2.0)
    assert_close(d_x, grad)
    assert_close(d_weight, 2 * grad.astype(F64).sum(0))
    assert_close(nk.fuse(lambda x: np.sin(x).min(-1))(on_x), np.sin(x.astype(F64)).min(-1))


SHAPES = {
    "cosine": (lambda a, b: (a * b).sum(-1) / np.sqrt((a * a).sum(-1) * (b * b).sum(-1)), (3, 9), (9,)),
    "a weight for each row": (lambda x, w: np.log(np.exp(x).sum(-1)) * np.tanh(w), (2, 3, 9), (3,)),
    "row sums along the columns": (lambda x: x - x.sum(-1), (4, 4)),
    "two axes in turn": (lambda x: x.max(-1).var(-1), (2, 3, 5)),
    "two widths": (lambda a, b: a * b.mean(**LAST) + a.sum(**LAST), (3, 9), (3, 5)),
    "results of two shapes": (lambda x, w: (x * w, np.exp(w), w.sum()), (3, 9), (9,)),
    "an outer product": (lambda a, b: np.sin(a * b), (4, 1), (5,)),
    "a 0-d gain": (lambda x, gain: x.mean(axis=1) * gain + gain, (3, 9), ()),
    "a width of one": (lambda x, w: (x * w).sum(**LAST) + x.var(**LAST), (3, 1), (1,)),
    "an unused array": (lambda x, unused: x, (3, 9), (2,)),
    "many sums": (lambda x: sum((x**n).mean(**LAST) / 3**n for n in range(1, 7)) * x, (3, 9)),
    "many arrays": (lambda *xs: sum(a * b for a, b in itertools.pairwise(xs)).sum(-1), *[(2, 5)] * 18),
    "updates in place": (lambda x: (y := x * 2, z := y, y.__iadd__(1), z * x)[-1], (3, 9)),
    "a maximum that does not cancel": (lambda x: np.exp(x - 0.5 * x.max(**LAST)).sum(-1), (3, 9)),
    "a log of summed exponentials": (lambda x: np.log(np.exp(x - (m := x.max(**LAST))).sum(**LAST)) + m, (3, 9)),
    "a branch that is NaN": (lambda x: np.where(x > 0, np.sqrt(x) * np.log(x), x), (3, 9)),
}


@QUICK_TO_COMPILE
@pytest.mark.parametrize("name", SHAPES)
def test_shapes_are_numpys(device, name):
    function, *shapes = SHAPES[name]
    arguments = [np.asarray(noise(shape, seed=place) / 2) for place, shape in enumerate(shapes)]
    check(fused := nk.fuse(function), arguments, device)
    check_gradients(fused, arguments, device)


@pytest.mark.on("webgpu")
def test_the_usual_functions_take_one_kernel_and_few_passes(device, monkeypatch):
    launcher = registry.resolve(device).launcher("rows")
    monkeypatch.setattr(launcher, "prepare", prepare := mock.Mock(wraps=launcher.prepare))
    x, gate, weight, eps = placed(gated_arguments((7, 12)), device)
    gated_norm(x, gate, weight, eps), gated_norm.bwd(x, x, gate, weight, eps), softmax(x), softmax.bwd(gate, x)
    assert [call.args[1].passes for call in prepare.call_args_list] == [1, 1, 2, 2]


@QUICK_TO_COMPILE
def test_a_program_serves_other_sizes_only_where_it_is_right(device):
    fused = nk.fuse(lambda x, w: np.sin(x * w).mean(**LAST) + w.sum(**LAST) * x)
    shapes = (3, 8), (5, 8), (5, 12), (1, 12), (4, 12), (4, 4), (4, 4), (6, 1)
    for shape, other in zip(shapes, [(1, 8), (1, 8), (1, 12), (1, 12), (4, 12), (4, 1), (1, 4), (6, 1)]):
        arguments = noise(shape), noise(other, seed=1)
        check(fused, arguments, device)
        check_gradients(fused, arguments, device)


@QUICK_TO_COMPILE
def test_ties_share_a_gradient(device):
    x, grad = placed([np.array([[1, 3, 3, 0]], F32), np.array([6], F32)], device)
    found = nk.fuse(lambda x: x.max(-1) + np.maximum(x, 1).sum(-1)).bwd(grad, x)
    assert found.tolist() == [[3, 9, 9, 0]]


@QUICK_TO_COMPILE
def test_empty_arrays(device):
    x, gate, weight, eps = placed(gated_arguments((0, 5)), device)
    assert gated_norm(x, gate, weight, eps).shape == (0, 5)
    assert gated_norm.bwd(x, x, gate, weight, eps)[2].tolist() == [0] * 5
    total, mean = nk.fuse(lambda x: (x.sum(-1) + 1, x.mean(-1)))(x.T)
    assert total.tolist() == [1] * 5 and np.isnan(mean.tolist()).all()
    with pytest.raises(nk.ShapeError, match=r"softmax: max is of shape \(5, 0\), expected rows that are not empty"):
        softmax(x.T)


def test_bools_and_integers(device):
    @nk.fuse
    def masked(keep, x, labels):
        counted = keep & (labels != -100)
        return np.where(counted, x, 0.0) * labels, counted + (x > 3), (x > 2).max(-1)

    x, labels = noise((3, 37)), np.array([[3], [-100], [7]])
    keep, y = noise((3, 37), seed=1) > 0, masked(*placed((noise((3, 37), seed=1) > 0, x, labels), device))
    for got, want in zip(y, masked.__wrapped__(keep, x, labels.astype(F32)), strict=True):
        np.testing.assert_array_equal(nk.to_numpy(got), want, strict=True)


@QUICK_TO_COMPILE
def test_only_floats_have_gradients(device):
    check_gradients(nk.fuse(lambda x, keep, n: x * keep * n), (noise(9), noise(9, seed=1) > 0, np.arange(9)), device)


@QUICK_TO_COMPILE
def test_numbers_are_combined_in_float64(device):
    check(nk.fuse(lambda x, beta, step: x / (1 - beta**step)), (noise(9), 0.9999999, 3), device)


_ENDS = [0.0, -0.0, 1.0, -1.0, 0.5, -0.5, 2.0, -2.0, 3.0, -3.0, 1e-30, 1e30, -1e30, 3e38, np.inf, -np.inf, np.nan]


def _spread(dtype):
    rng, top = np.random.default_rng(0), np.log2(np.finfo(dtype).max)
    sizes = 2 ** rng.uniform(4 - top, top - 1, 1000)
    turns, edge = np.arange(1, 200) * np.pi / 2, np.log(np.finfo(dtype).max) - np.array([0.01, 0.3, 1, -0.01])
    usual = rng.normal(0, 3, 1000), rng.uniform(-85, 88, 500), rng.normal(1, 1e-3, 99)
    return np.concatenate([_ENDS, sizes, -sizes, turns, edge, *usual]).astype(dtype)


def assert_each_close(function, arguments, device):
    """Each element by its own size. A GPU may take a subnormal number for 0."""
    tiny = 2 * float(np.finfo(arguments[0].dtype).tiny)
    with np.errstate(all="ignore"):
        wanted = function.__wrapped__(*(x.astype(F64) for x in arguments))
    for number, (got, want) in enumerate(zip(function(*placed(arguments, device)), wanted, strict=True)):
        if want.dtype == bool:
            np.testing.assert_array_equal(nk.to_numpy(got), want)
        else:
            assert_close(got, want, f"result {number}", level=0, slack=tiny)


PRECISIONS = pytest.mark.parametrize(
    ("target", "dtype"),
    [*((each, F32) for each in HARDWARE), ("cuda", F64), pytest.param("cpu", F64, marks=pytest.mark.thorough)],
)


@PRECISIONS
def test_curves_are_accurate_everywhere_and_numpys_at_the_ends(device, dtype):
    assert_each_close(curves, [_spread(dtype)], device)


@PRECISIONS
def test_so_are_powers_quotients_and_comparisons(device, dtype):
    a, b = np.array(list(itertools.product(_ENDS, repeat=2))).T
    rng = np.random.default_rng(0)
    bases = np.concatenate([2 ** rng.uniform(-100, 100, 1000), rng.uniform(0.5, 2, 1000)])
    exponents = rng.uniform(-120, 120, bases.size) / np.log2(bases)
    a, b = np.concatenate([a, bases, -bases[:500]]), np.concatenate([b, exponents, np.trunc(exponents[:500])])
    assert_each_close(pairs, [a.astype(dtype), b.astype(dtype)], device)


@QUICK_TO_COMPILE
def test_so_are_constant_powers(device):
    powers = nk.fuse(lambda x: tuple(x**n for n in (0, 1, 2, 3, 8, -1, -2, 0.5, -0.5, 1.5, 9)))
    assert_each_close(powers, [np.array(_ENDS, F32)], device)


@pytest.mark.parametrize("width", [5, pytest.param(300_000, marks=pytest.mark.thorough)])
def test_extremes_of_rows_keep_nan_and_infinities(target, device, width):
    if target == "simulator" and width > 5:
        pytest.skip("too wide to simulate")
    x = -np.abs(noise((7, width)))
    x[0, 1], x[1, -1], x[2, 2], x[3], x[4, 0], x[5, 3] = np.nan, -np.nan, np.inf, -np.inf, np.finfo(F32).max, 0
    found = nk.fuse(lambda x: (x.max(-1), x.min(-1)))(*placed([x], device))
    np.testing.assert_array_equal([nk.to_numpy(each) for each in found], [x.max(-1), x.min(-1)])


@QUICK_TO_COMPILE
def test_an_extreme_over_itself_is_exactly_one(device):
    scaled = nk.fuse(lambda x: x / abs(x).max(**LAST))
    assert (np.abs(nk.to_numpy(scaled(*placed([noise((1000, 8))], device)))).max(-1) == 1).all()
    check_gradients(scaled, [noise((3, 8))], device)


@QUICK_TO_COMPILE
def test_a_variance_keeps_its_accuracy_beside_a_large_mean(device):
    check(nk.fuse(lambda x: x.var(-1)), [noise((3, 200)) + 1e6], device)


@QUICK_TO_COMPILE
def test_a_huge_logit_cancels_with_its_own_maximum(device):
    x = np.array([[3.3e20, 1.7e20, -np.inf], [-7.7e30, -7.7e30, -9e30]], F32)
    found = nk.fuse(lambda x, scale: softmax(x * scale))(*placed([x], device), 0.3)
    assert found.tolist() == [[1, 0, 0], [0.5, 0.5, 0]]


@QUICK_TO_COMPILE
def test_outs_may_be_the_inputs(device):
    a, b = noise((4, 4)), noise((4, 4), seed=1)
    for function in (lambda a, b: (b - a, a * b), lambda a, b: (a - b.sum(-1), b - a.sum(-1))):
        arrays = tuple(placed((a, b), device))
        assert nk.fuse(function)(*arrays, out=arrays) == arrays
        for got, want in zip(arrays, function(a.astype(F64), b.astype(F64))):
            assert_close(got, want)


@pytest.mark.on(*HARDWARE)
def test_it_records_in_a_graph_and_gives_the_same_bits(device):
    x, gate, weight, eps = placed(gated_arguments(), device)
    with nk.capture(device) as graph:
        y, d_weight = gated_norm(x, gate, weight, eps), gated_norm.bwd(gate, x, gate, weight, eps)[2]
    nk.copy(gate, out=x)
    graph.replay()
    assert y.tolist() == gated_norm(gate, gate, weight, eps).tolist()
    assert d_weight.tolist() == gated_norm.bwd(gate, gate, gate, weight, eps)[2].tolist()
    with nk.profile() as profile:
        gated_norm(x, gate, weight, eps)
    assert [event.name for event in profile.events] == ["gated_norm"]
