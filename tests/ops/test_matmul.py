"""What products promise beyond the list of cases: nothing narrowed, non-finite values kept apart, the same bits."""

import numpy as np
import pytest

import nkern as nk
from nkern import reference
from tests.families.matmul import FUSED, Linear
from tests.support.checking import BF16, F16, F32, A, assert_close, check, on
from tests.support.layouts import bits
from tests.support.matrices import INT8, NF4
from tests.support.targets import HARDWARE

pytestmark = pytest.mark.on(*HARDWARE)


def run(case, inputs, device):
    return nk.to_numpy(case.run({name: on(device, x, x.dtype) for name, x in inputs.items()})[0])


@pytest.mark.parametrize("rows", [1, 63, 64, 65])
def test_a_float32_operand_is_not_narrowed(device, rows):
    x, weight = np.zeros((rows, 64)), np.zeros((8, 64))
    x[:, 5], weight[:, 5] = 1e5, 2**-10
    assert (nk.to_numpy(nk.linear(on(device, x), on(device, weight, F16))) == 97.65625).all()


@pytest.mark.parametrize("rows", [1, 20, 140])
@pytest.mark.parametrize("weight", [A(std=200), INT8, NF4], ids=["dense", "int8", "nf4"])
def test_no_term_or_partial_sum_is_16_bit(device, rows, weight):
    """The second half of each row of x undoes the first, after the sum has left float16's range."""
    case = Linear((rows, 136, 512), F16, weight=weight)
    inputs = case.inputs()
    inputs["x"][:, :256], inputs["x"][:, 256:-1] = 60_000, -60_000
    inputs["x"][:, -1] = -59_968
    for name in inputs.keys() - {"x", "my", "ry"}:
        first, _ = np.split(np.abs(inputs[name]), 2, -1)
        inputs[name] = np.concatenate([first, first], -1) * (20 if name in ("rx", "absmax") else 1)
    got, (want,) = run(case, inputs, device), case.expected(inputs)
    assert np.isfinite(got).all() and want.any()
    assert_close(got, want, slack=case.slack(inputs))


@pytest.mark.parametrize(
    "case", [*(Linear((rows, 131, 333)) for rows in (2, 33, 259)), Linear((300, 520, 320), BF16)], ids=str
)
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_non_finite_number_spoils_only_its_own_row_or_column(device, case, value):
    """Both lie at the ends of rows, where a tile that overhangs would multiply them by its padding."""
    inputs = case.inputs()
    slack = case.slack(inputs)
    inputs["x"][-1, -1] = inputs["weight"][-1, -1] = inputs["weight"][7, 0] = value
    assert_close(run(case, inputs, device), case.expected(inputs)[0], slack=slack)


@pytest.mark.parametrize("form", [INT8, NF4], ids=str)
@pytest.mark.parametrize(("sizes", "dtype"), [((3, 67, 131), F32), ((20, 136, 512), F16), ((140, 136, 512), F16)])
def test_a_quantised_product_gives_a_non_finite_row(device, form, sizes, dtype):
    case = Linear(sizes, dtype, weight=form)
    inputs = case.inputs()
    (want,), slack = case.expected(inputs), case.slack(inputs)
    inputs["x"][0, -1], inputs["x"][-1, 0] = np.nan, -np.inf
    got = run(case, inputs, device)
    assert not np.isfinite(got[[0, -1]]).any()
    assert_close(got[1:-1], want[1:-1], slack=slack[1:-1])


@pytest.mark.parametrize("activation", ["relu", "silu", "gelu_tanh", "softplus"])
def test_the_activation_takes_its_limits(device, activation):
    case = Linear((2, 3, 20, 200), activation=activation, **FUSED)
    inputs = case.inputs()
    inputs["bias"][:5] = np.nan, np.inf, -np.inf, 1e4, -1e4
    assert_close(run(case, inputs, device), case.expected(inputs)[0], level=1)


@pytest.mark.parametrize("rows", [1, 5, 40, 130])
def test_every_run_gives_the_same_bits(device, rows):
    """The sums are deep and few, so they are split along K."""
    case = Linear((rows, 72, 4096), BF16)
    inputs, (out,) = check(case, device)
    arrays, first = {name: placed.array for name, placed in inputs.items()}, bits(out.read())
    for _ in range(10):
        assert np.array_equal(bits(nk.to_numpy(case.run(arrays)[0])), first)


@pytest.mark.thorough
def test_a_head_larger_than_a_binding(device):
    random = np.random.default_rng(0)
    x, distinct = random.normal(size=(2, 4096)).astype(F16), random.normal(0, 1 / 64, (37, 4096)).astype(F16)
    picks = random.integers(len(distinct), size=65536)
    y = nk.linear(on(device, x, F16), nk.take(on(device, distinct, F16), picks))
    assert_close(y, reference.linear(x, distinct)[:, picks])


@pytest.mark.on("cpu")
@pytest.mark.parametrize(
    ("case", "name", "narrow"),
    [
        (Linear((8, 72, 4096)), "x", F16),
        (Linear((8, 72, 4096), F16, weight=A(F32), out_dtype=F32), "weight", F16),
        (Linear((8, 72, 4096), F32, weight=NF4), "absmax", F16),
        (Linear((8, 72, 4096), F16, weight=NF4, out_dtype=F32), "absmax", BF16),
        (Linear((8, 72, 4096), F16, weight=INT8, out_dtype=F32), "ry", BF16),
    ],
    ids=str,
)
def test_the_tolerance_passes_no_narrowing(case, name, narrow):
    inputs = case.inputs()
    (want,), slack = case.expected(inputs), case.slack(inputs)
    assert_close(want.astype(F32), want, slack=slack)
    inputs[name] = inputs[name].astype(narrow).astype(inputs[name].dtype)
    with pytest.raises(AssertionError):
        assert_close(case.expected(inputs)[0].astype(F32), want, slack=slack)
