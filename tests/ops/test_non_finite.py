"""NaN, infinity and the ends of the range, which mean the same on every target."""

import numpy as np
import pytest

import nkern as nk
from nkern import reference
from nkern.core import registry
from nkern.wgsl.runtime import source
from tests.families.activation import ACTIVATIONS
from tests.support.cases import EVERY_OP
from tests.support.checking import BF16, F16, F32, F64, Case, as_tuple, assert_close, check, noise, on, ops_of
from tests.support.targets import HARDWARE

_SIZES = [0, 1e-30, 1e-3, 1, 5.5, 9, 17, 44.5, 87, 88.5, 89, 104, 710, 1e4, 1e13, 1e19, 3e38, np.inf]
EXTREMES = np.array([np.nan, *_SIZES, *(-size for size in _SIZES)])

CURVES = [
    *((op, ()) for op in ACTIVATIONS),
    *((op, ("tanh",)) for op in ("gelu", "gelu_bwd")),
    *(("leaky_relu", (slope,)) for slope in (0.0, -1.0)),
]


@pytest.mark.parametrize(
    ("target", "dtype"),
    [
        *((target, F32) for target in (*HARDWARE, "simulator")),
        *(pytest.param(target, F64, marks=pytest.mark.thorough) for target in ("cpu", "cuda")),
    ],
)
@pytest.mark.parametrize(("op", "option"), CURVES, ids=str)
def test_activations_take_their_limits(device, op, option, dtype):
    x = EXTREMES.astype(dtype)
    inputs = (np.ones_like(x), x) if op.endswith("_bwd") else (x,)
    got = getattr(nk, op)(*(on(device, values, dtype) for values in inputs), *option)
    assert_close(got, getattr(reference, op)(*inputs, *option), level=0.1)


WIDE = [Case(op, (3, 131072)) for op in ("rms_norm_bwd", "softmax")]
ALONG_ROWS = ops_of("norm", "softmax", "reduction", "matmul")


@pytest.mark.on(*HARDWARE)
@pytest.mark.parametrize("case", [case for case in EVERY_OP + WIDE if case.spreads_nan], ids=str)
def test_a_nan_spoils_only_its_own_element_or_row(device, case):
    for name, clean in case.inputs().items():
        if clean.shape == case.shape and clean.dtype.kind == "f":
            spoiled = clean.copy()
            spoiled.flat[-2] = np.nan
            check(case, device, case.inputs() | {name: spoiled})


@pytest.mark.on(*HARDWARE)
@pytest.mark.parametrize("case", [case for case in EVERY_OP if case.op in ALONG_ROWS], ids=str)
def test_an_infinity_spoils_only_its_own_row(device, case):
    inputs = case.inputs()
    clean = case.expected(inputs)[0]
    inputs[next(iter(inputs))].flat[-2] = np.inf
    results = getattr(nk, case.op)(**{name: on(device, x) for name, x in inputs.items()}, **case.options)
    first = nk.to_numpy(as_tuple(results)[0])
    assert_close(first[:-1], clean[:-1])
    assert not np.isfinite(first.flat[-2] if first.ndim > 1 else first[-1])


@pytest.mark.parametrize(
    ("target", "width"), [("simulator", 200), *((target, width) for target in HARDWARE for width in (200, 2**20))]
)
def test_softmax_gives_masked_places_exactly_zero(device, width):
    x = noise((3, width))
    x[0, :-1] = x[1, width // 8 :] = x[2] = -np.inf
    y = nk.to_numpy(nk.softmax(on(device, x)))
    with np.errstate(invalid="ignore"):
        assert_close(y, reference.softmax(x))
    assert not y[:2][np.isinf(x[:2])].any()


@pytest.mark.parametrize("scale", [1.0, 0.3])
def test_softmax_of_the_largest_logits(device, scale):
    x = np.array([[3e38, -3e38, 3e38], [-3e38, -3e38, -3e38], [1e10, 0, -1e10]], F32)
    assert_close(nk.softmax(on(device, x), scale=scale), [[0.5, 0, 0.5], [1 / 3] * 3, [1, 0, 0]])


@pytest.mark.parametrize(
    ("target", "width"), [("simulator", 200), *((target, width) for target in HARDWARE for width in (200, 2**20))]
)
def test_log_softmax_keeps_masked_places_and_spoils_only_rows_without_a_sum(device, width):
    """Where a wide row is split, whole parts of it are masked."""
    x = noise((6, width))
    x[0, :-1] = x[1, width // 8 :] = x[2] = -np.inf
    x[3, -1], x[4, 0] = np.nan, np.inf
    y = nk.to_numpy(nk.log_softmax(on(device, x)))
    assert y[0, -1] == 0 and np.array_equal(np.isneginf(y[:2]), np.isneginf(x[:2])) and np.isnan(y[2:4]).all()
    with np.errstate(invalid="ignore"):
        assert_close(y, reference.log_softmax(x))


def test_log_softmax_of_the_largest_logits(device):
    x = [[3e38, 0, 3e38], [-3e38, -3e38, -3e38], [1e10, 0, -1e10], [3e38, -3e38, 1e38], [0, -200, -1000]]
    want = [[-np.log(2), -3e38, -np.log(2)], [-np.log(3)] * 3, [0, -1e10, -2e10], [0, -np.inf, -2e38], [0, -200, -1000]]
    assert_close(nk.log_softmax(on(device, x)), want, level=0.1)


def test_a_masked_place_passes_its_own_gradient_through_log_softmax(device):
    y = [[np.log(0.25), -np.inf, np.log(0.75), -1000]]
    assert_close(nk.log_softmax_bwd(on(device, [[1, 2, 3, -2]]), on(device, y)), [[0, 2, 0, -2]])


def test_softplus_far_from_zero(device):
    """Its small values are right to their own size, and exp(-100) may be flushed to zero."""
    x, small = on(device, [-np.inf, -100, -30, -17, 0, 1000, np.inf]), [0, np.exp(-100), np.exp(-30), np.exp(-17)]
    exact = {"level": 0, "slack": float(np.finfo(F32).tiny)}
    assert_close(nk.softplus(x), [*small, np.log(2), 1000, np.inf], **exact)
    assert_close(nk.softplus_bwd(on(device, [1] * 7), x), [*small, 0.5, 1, 1], **exact)


def test_a_mask_of_the_least_number_is_not_infinite(device):
    least = np.finfo(F32).min
    y = nk.softmax(on(device, [[1, 1], [1, 1]]), mask=on(device, [[0, least], [least, least]]))
    assert_close(y, [[1, 0], [0.5, 0.5]])


def test_constant_rows_norm_to_the_bias(device):
    x = np.repeat([[0], [0.1], [-12345.678]], 200, axis=1)
    bias = noise(200)
    assert_close(nk.layer_norm(on(device, x), on(device, noise(200, seed=1)), on(device, bias)), [bias] * 3)


def test_no_intermediate_is_16_bit(device):
    big, small = on(device, [60000] * 256, F16), on(device, [2**-10] * 256, F16)
    assert_close(nk.blend(big, big, 3, -2.5), [30000] * 256)
    assert_close(nk.relu_mul_bwd(small, big, big)[0], [60000 / 1024] * 256)


@pytest.mark.parametrize(("dtype", "large"), [(F16, 60000), (BF16, 3e38)])
def test_a_result_that_overflows_is_infinite(device, dtype, large):
    assert_close(nk.mul(on(device, [large, -large, 1], dtype), 2), [np.inf, -np.inf, 2])


def test_numbers_keep_their_sign_and_their_nan(device):
    one = on(device, [1])
    assert [bool(np.signbit(nk.to_numpy(nk.mul(one, zero))[0])) for zero in (0.0, -0.0)] == [False, True]
    assert_close(nk.add(one, np.nan), [np.nan])
    assert_close(nk.add(one, -np.inf), [-np.inf])


@pytest.mark.parametrize(
    ("op", "option", "slope"), [("relu", (), 1), ("squared_relu", (), 4), ("leaky_relu", (0,), 1), ("elu", (0,), 1)]
)
def test_no_gradient_gets_through_a_flat_stretch(device, op, option, slope):
    grad, x = [np.inf, np.nan, np.inf, 3, 3], [-1, -0.0 if "leaky" not in op else -2, 2, 2, np.nan]
    want = [0, 0, np.inf, 3 * slope, np.nan]
    assert_close(getattr(nk, f"{op}_bwd")(on(device, grad), on(device, x), *option), want)
    np.testing.assert_array_equal(getattr(reference, f"{op}_bwd")(np.array(grad), np.array(x), *option), want)


def test_no_gradient_gets_through_a_closed_gate(device):
    grad, a, b = on(device, [np.inf, 1, 3]), on(device, [-1, -1, 2]), on(device, [2, np.inf, 5])
    assert_close(nk.relu_mul_bwd(grad, a, b)[0], [0, 0, 15])


@pytest.mark.on(*HARDWARE)
@pytest.mark.parametrize("case", [case for case in EVERY_OP + WIDE if case.op in ops_of("norm")], ids=str)
def test_a_row_whose_squares_overflow_is_nan_and_never_zeros(device, case):
    inputs = case.inputs()
    want = case.expected(inputs)[0]
    x = inputs.get("x", inputs.get("pre_norm"))
    x[-1] = np.resize([3e19, -3e19], x.shape[1:])
    want[-1] = np.nan
    assert_close(as_tuple(case.run({name: on(device, x) for name, x in inputs.items()}))[0], want)


@pytest.mark.on("webgpu")
def test_no_shader_needs_exp_to_take_or_give_an_infinity(device, monkeypatch, new_programs):
    """Metal's fast math promises nothing there, so here it gives a wrong number."""
    careless = "fn careless(x: vec4f) -> vec4f { return select(vec4f(7.0), exp(x), is_tame(x) & (x < vec4f(88.5))); }"
    tame = "fn is_tame(x: vec4f) -> vec4<bool> { return (bitcast<vec4u>(x) << vec4u(1u)) < vec4u(0xff000000u); }"
    render = source.render
    monkeypatch.setattr(source, "render", lambda *of: render(*of).replace("exp(", "careless(") + careless + tame)
    monkeypatch.setattr(registry.resolve(device).runtime, "pipelines", {})
    for op, option in CURVES:
        test_activations_take_their_limits(device, op, option, F32)
    x, mask = on(device, [[1, 1, -np.inf, 5], [1, 2, 3, 4]]), on(device, [[0, 0, 0, -np.inf], [-np.inf] * 4])
    assert_close(nk.softmax(x, mask=mask), [[0.5, 0.5, 0, 0], [np.nan] * 4])
