"""`nk.Array`'s operators, ufuncs, reductions and assignment, against NumPy's."""

import numpy as np
import pytest

import nkern as nk
from tests.support.checking import BF16, F16, F32, F64, assert_close, noise, on
from tests.support.fused import QUICK_TO_COMPILE, listed

HOST = {
    "x": noise((3, 5)),
    "y": noise((3, 5), seed=1),
    "v": noise(5, seed=2),
    "h": noise((3, 5), F16, 3),
    "ids": np.array([5, -100, 2**40, 2**40 + 1, 7]),
}
EXPRESSIONS = """
    x + y; x - v; 2 - x; x * np.float32(3); np.float32(3) * x; x / y; 1 / x; -x; +x; abs(x); x**2; abs(x) ** y; 2**x
    x > y; x <= 0.5; x == x[0]; np.float32(0) < x; (x > 0) & (y > 0); (x > 0) | ~(y > 0); (x > 0) * x; (x > 0) * 2
    np.exp(x); np.expm1(x); np.log(x); np.log1p(x); np.sqrt(x); np.tanh(x); np.sin(x); np.cos(x); np.sign(x)
    np.square(x); np.maximum(x, v); np.minimum(0, x); np.clip(x, -1, 1); x.clip(max=0.5); np.where(x > 0, x, 0)
    np.where(v, x, y); np.isnan(np.log(x)); np.isfinite(np.log(x)); np.logical_and(x > 0, y); np.logical_not(x > 0)
    x.sum(-1); x.mean(-1, keepdims=True); np.var(x, axis=1); x.max(-1); np.min(x, -1); x.sum(); x.max(0); x[0, 0].sum()
    x.mean(keepdims=True); (x > 0).sum(-1); (x > 3).any(-1); np.all(x > -9); x[:0].sum(0); (x[:0] > 0).all()
    x @ y.T; x @ v; v @ x.T; v @ v; v @ x.T[None]; h + x; h * 2; h == float(h[0, 0]) * 1.0001; np.transpose(x)
    x.astype("float16"); x.astype(bool); x.astype("int32"); (x > 0).astype("float32"); x.copy()
    ids != -100; ids > 6; ids == ids[2]; ids != 2**40; ids[:2] == ids[:2].astype("int32")
"""
STATEMENTS = """
    x += y; x *= 2; x /= v; x **= 2; x[1] = 7; x[:, ::2] = y[:, :1]; x[...] = v[None, None]; x[0, 0] = y[1, 1]
    x[1:] = x[:-1]; x[0] = [1, 2, 3, 4, 5]; x[:] = np.arange(5); x[x < 0] = 0; x[1:] -= x[:-1]; h += x; ids[:2] = 2**50
    np.add(v, 1, out=x); x[0] = v > 0
"""
USUAL = ("x / y", "x > y", "x.sum(-1)")
GPUS = pytest.mark.on("webgpu", "cuda")


@pytest.mark.listed.with_args(
    lambda target, thorough: listed(EXPRESSIONS) if thorough or target in ("webgpu", "cuda") else USUAL
)
def test_an_expression_is_numpys(target, device, case):
    got = eval(case, {"np": np} | {name: nk.asarray(x, device=device) for name, x in HOST.items()})
    with np.errstate(all="ignore"):
        want = np.asarray(eval(case, {"np": np} | HOST))
        wide = eval(case, {"np": np} | {name: x if name == "ids" else x.astype(F64) for name, x in HOST.items()})
    assert (type(got), got.device, got.shape, got.dtype) == (nk.Array, device, want.shape, want.dtype)
    if want.dtype.kind == "f":
        assert_close(got, wide)
    else:
        assert got.tolist() == want.tolist()


@QUICK_TO_COMPILE
@pytest.mark.parametrize("statement", [*listed(STATEMENTS), "m = x > 0; m[0] = 3; m &= y > 0; x[m] = 1"])
def test_a_statement_is_numpys(device, statement):
    ours = {name: nk.asarray(x.copy(), device=device) for name, x in HOST.items()}
    theirs, held = {name: x.copy() for name, x in HOST.items()}, dict(ours)
    for scope in (ours, theirs):
        exec(statement, {"np": np}, scope)
    assert any(not np.array_equal(theirs[name], x) for name, x in HOST.items())
    for name, array in held.items():
        assert ours[name] is array
        np.testing.assert_allclose(nk.to_numpy(array), theirs[name], rtol=1e-3 if name == "h" else 1e-6)


@GPUS
def test_dtypes_mix_as_in_numpy(device):
    x = on(device, [1, 2], BF16)
    assert ((x / 3).dtype, (x + on(device, [1, 2], F16)).dtype, (x * [1, 2]).dtype) == (BF16, F32, BF16)
    assert (nk.asarray([1, 2], device=device) / 4).tolist() == [0.25, 0.5]
    assert (np.result_type(x), np.shape(x), f"{x[1]:.1f}") == (BF16, (2,), "2.0")


@GPUS
@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("np.tan(x)", "np.tan has no kernel"),
        ("x % 2", "np.remainder"),
        ("np.sort(x)", "np.sort"),
        ("np.concatenate([x, x])", "np.concatenate"),
        ("np.allclose(1, x)", "np.allclose"),
        ("np.add.reduce(x)", "np.add.reduce"),
        ("np.var(x, ddof=1)", "np.var with ddof"),
        ("np.array([x, x])", "to_numpy"),
        ("ids + 1", "add: the array is int64, expected floats"),
        ("ids < ids", "less: the array is int64"),
        ("ids.sum()", "sum: the array is int64"),
    ],
)
def test_what_has_no_kernel_raises_on_a_gpu(device, expression, message):
    with pytest.raises(TypeError, match=message):
        eval(expression, {"np": np} | {name: nk.asarray(x, device=device) for name, x in HOST.items()})


@GPUS
def test_an_array_on_the_host_is_not_moved_for_an_operator(device):
    for call in (lambda x: x + HOST["x"], lambda x: HOST["x"] * x, lambda x: np.exp(x, out=HOST["x"].copy())):
        with pytest.raises(nk.DeviceError, match=r"nkern\.asarray"):
            call(on(device, HOST["x"]))


@pytest.mark.quick
def test_on_the_cpu_numpy_does_the_rest():
    x, ids = nk.asarray(HOST["x"]), nk.asarray(HOST["ids"])
    np.testing.assert_array_equal(np.sort(x), np.sort(HOST["x"]), strict=True)
    np.testing.assert_array_equal(ids + 1, HOST["ids"] + 1, strict=True)
    assert np.allclose(np.concatenate([x, x])[3:], x) and np.var(x, ddof=1) == HOST["x"].var(ddof=1)
    assert type(HOST["y"] - x) is np.ndarray and ids.max() == 2**40 + 1
    assert np.mean(ids[2:4]) == 2**40 + 0.5 and np.divide(ids, 1)[3] == 2**40 + 1
    for other in (1j, range(5), np.ones(5, "int16"), np.ma.ones(5), np.complex64(2j)):
        np.testing.assert_array_equal(np.multiply(x, other), np.multiply(HOST["x"], other), strict=True)
    assert np.copy(x, "C").shape == (3, 5) and x not in [object()]
    assert [1, 2][nk.asarray(1)] == 2 and round(nk.asarray(1.26), 1) == 1.3 and not (nk.asarray([1]) >= 1.00000001)[0]
    labels = nk.asarray(HOST["ids"].copy())
    labels[HOST["ids"] < 0] = 0
    assert labels.tolist() == [5, 0, 2**40, 2**40 + 1, 7]


@pytest.mark.quick
@pytest.mark.parametrize(
    ("statement", "error", "message"),
    [
        ("x + x.T", nk.ShapeError, r"add .* \(3, 5\) and \(5, 3\)"),
        ("x + 'a'", TypeError, "add"),
        ("x.sum(2)", nk.ShapeError, "sum: axis 2"),
        ("x @ 2", nk.ShapeError, "matmul"),
        ("x[0] = x", nk.ShapeError, r"the value has shape \(3, 5\), expected one that broadcasts to \(5,\)"),
        ("x[[0]] = 1", TypeError, "index is a list"),
        ("~x", TypeError, "invert has numbers"),
        ("fixed[0] = 1", ValueError, "read-only"),
    ],
)
def test_mistakes_are_named(statement, error, message):
    with pytest.raises(error, match=message):
        exec(statement, {"x": nk.asarray(HOST["x"].copy()), "fixed": nk.asarray(np.broadcast_to(HOST["v"], (2, 5)))})
