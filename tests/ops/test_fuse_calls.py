"""How a fused function is called, traced, kept and refused."""

import math
import pickle
import re

import numpy as np
import pytest

import nkern as nk
from nkern.cpu.runtime import compiler
from nkern.dispatch.op import Op
from tests.support import children
from tests.support.checking import F16, F64, assert_close, noise
from tests.support.fused import expected, gated_arguments, gated_norm, scaled_sum

X, Y = noise((3, 200)), noise((3, 200), seed=1)


def affine(x, y, scale=2.0, *, flip=False):
    y = x if y is None else y
    return y + x * scale if flip else x + y * scale


def test_keywords_defaults_flags_and_none():
    fused = nk.fuse(affine)
    for args, named in [((X, Y), {}), ((), {"scale": 3, "y": Y, "x": X}), ((X, Y, np.float32(3)), {"flip": False})]:
        assert_close(fused(*args, **named), affine(*args, **named))
    assert_close(fused(X, Y, 3, flip=True), Y + X * 3.0)
    assert_close(fused(X, None, 3), X * 4.0)
    assert (fused.__name__, fused.__wrapped__) == ("affine", affine)
    d_x, d_y = fused.bwd(X, scale=3, y=Y, x=X)
    assert np.array_equal(d_x, X) and np.array_equal(d_y, 3 * X)


def test_a_tuple_of_one_stays_one():
    fused = nk.fuse(lambda x, y: (x + y * 2,))
    for _ in range(2):
        (y,) = fused(X, Y)
        assert_close(y, X + Y * 2.0)


def test_it_is_traced_once_and_new_numbers_and_rows_compile_nothing(monkeypatch):
    calls, plans, plan = [], [], Op._plan
    fused = nk.fuse(lambda x, y, scale: calls.append(1) or x + y * (1 - scale))
    fused(X, Y, 0.5), fused(X[:2], Y[:2], 0.5)
    compiled = compiler.compiled.cache_info().misses
    monkeypatch.setattr(Op, "_plan", lambda *given: plans.append(1) or plan(*given))
    for rows, scale in [(4, 0.25), (9, -7.0)]:
        x = noise((rows, 200))
        assert_close(fused(x, x, scale), x * (2.0 - scale))
    assert (len(calls), len(plans), compiler.compiled.cache_info().misses) == (1, 0, compiled)


def test_functions_of_one_name_and_their_closures_never_mix():
    forms = [nk.fuse(lambda x, f=f, n=n: f(x, n)) for f, n in [(np.add, 2), (np.multiply, 2), (np.multiply, 3)]]
    assert [form(np.full(8, 5.0, np.float32))[0] for form in forms] == [7, 10, 15]


def same_names(order):
    import numpy as np

    import nkern as nk

    def made(function, constant):
        return nk.fuse(lambda x: function(x, constant))

    forms = [made(np.add, 2), made(np.multiply, 2), made(np.multiply, 3)]
    return [forms[place](np.full(8, 5.0, np.float32))[0].item() for place in order]


@pytest.mark.thorough
def test_nor_do_they_on_disk(tmp_path):
    assert children.run(same_names, [0], NKERN_CACHE_DIR=tmp_path) == [7]
    assert children.run(same_names, [1, 2, 0], NKERN_CACHE_DIR=tmp_path) == [10, 15, 7]
    assert len(list((tmp_path / "cpu").iterdir())) == 2


def test_it_pickles_by_name_or_by_its_code():
    assert pickle.loads(pickle.dumps(gated_norm)) is gated_norm
    scale = 3
    local = nk.fuse(lambda x, y: scaled_sum(x, y, scale))
    local(X, Y)
    assert_close(pickle.loads(pickle.dumps(local))(X, Y), X + Y * 3.0)
    assert np.array_equal(pickle.loads(pickle.dumps(local.bwd))(X, X, Y)[1], 3 * X)


@pytest.mark.thorough
def test_it_runs_in_dasks_processes():
    array = pytest.importorskip("dask.array")
    x, gate, weight, eps = arguments = gated_arguments((6, 200))
    blocks = (array.from_array(each, (3, 200)) for each in (x, gate))
    found = array.map_blocks(nk.fuse(lambda x, gate, w: gated_norm(x, gate, w, eps)), *blocks, weight, dtype=x.dtype)
    assert_close(found.compute(scheduler="processes", num_workers=1), *expected(gated_norm, arguments))


def _adds_to_its_argument(x, n):
    x += 1
    return x


def _sets_an_element(x, n):
    (x * 2)[0] = 1


UNTRACEABLE = [
    (lambda x, n: x if x > 0 else -x, "an `if`"),
    (lambda x, n: x if n > 0 else -x, "an `if`"),
    (lambda x, n: max(x, 0), "an `if`"),
    (lambda x, n: x * math.sqrt(n), "a value as a Python number"),
    (lambda x, n: np.tan(x), "np.tan can't"),
    (lambda x, n: x // 2, "np.floor_divide"),
    (lambda x, n: x @ x, "np.matmul"),
    (lambda x, n: np.add.reduce(x), "np.add.reduce"),
    (lambda x, n: np.exp(x, dtype=F64), "np.exp with dtype"),
    (lambda x, n: np.sort(x), "np.sort"),
    (lambda x, n: np.linalg.norm(x), "np.linalg.norm"),
    (lambda x, n: np.where(x > 0), "np.where"),
    (lambda x, n: np.asarray(x), "a conversion to an ndarray"),
    (lambda x, n: x[0], "indexing"),
    (lambda x, n: x / x.shape[-1], ".shape"),
    (lambda x, n: x.astype(F16), ".astype"),
    (lambda x, n: x / len(x), "len()"),
    (lambda x, n: x * Y, "an array from outside the function"),
    (lambda x, n: x + "1", "a str as an operand"),
    (lambda x, n: x * 1j, "a complex as an operand"),
    (lambda x, n: nk.rms_norm(x), "nk.rms_norm"),
    (lambda x, n: nk.take(x, [0]), "take: table"),
    (lambda x, n: nk.silu(x, out=x), "nk.silu with out"),
    (lambda x, n: nk.elu(x, x), "nk.elu with an array as its parameter"),
    (lambda x, n: x.var(-1, ddof=1), "var with ddof"),
    (lambda x, n: x.sum(0), "sum has axis=0 for shape (3, 200)"),
    (lambda x, n: x.sum(), "sum has axis=None"),
    (lambda x, n: x.sum((0, 1)), "sum with axis=(0, 1)"),
    (lambda x, n: x & x, "bitwise_and has numbers"),
    (lambda x, n: -(x > 0), "negative has only bool operands"),
    (lambda x, n: n * 2, "returns a number"),
    (lambda x, n: [x], "returns a list"),
    (lambda x, n: sum([x] * 300), "one function may have 200"),
    (_adds_to_its_argument, "a write to an argument"),
    (_sets_an_element, "assignment to an index"),
]


@pytest.mark.parametrize(("function", "named"), UNTRACEABLE, ids=[named for _, named in UNTRACEABLE])
def test_what_cannot_be_traced_is_named_with_its_line(function, named):
    line = function.__code__.co_firstlineno + (function.__name__ != "<lambda>")
    with pytest.raises(TypeError, match=f'(?s){re.escape(named)}.*File "{re.escape(__file__)}", line {line}\n'):
        nk.fuse(function)(X, 2.0)


def test_a_value_from_another_trace_is_refused():
    kept = []
    with pytest.raises(TypeError, match="returns a NoneType"):
        nk.fuse(lambda x: kept.append(x))(X)
    with pytest.raises(TypeError, match="an array from outside the function"):
        nk.fuse(lambda x: x + kept[0])(X)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda out: nk.fuse(3), TypeError, "fuse: function is an int"),
        (lambda out: nk.fuse(lambda x, out: x), TypeError, "a parameter called out"),
        (lambda out: scaled_sum(X, out=out), TypeError, "scaled_sum: missing a required argument: 'y'"),
        (lambda out: scaled_sum(1, 2, 3, out=out), TypeError, "scaled_sum: no argument is an array"),
        (lambda out: scaled_sum(X, [1], 3, out=out), TypeError, "scaled_sum: y is a list, expected an array"),
        (lambda out: scaled_sum(X, Y.T, 3, out=out), nk.ShapeError, r"(?s)add has .* \(200, 3\).*return x \+ y"),
        (lambda out: scaled_sum(X, Y.astype(F64), 3, out=out), nk.DTypeError, "y is float64, .* because x is float32"),
        (lambda out: scaled_sum(X, Y.astype("int16"), 3, out=out), nk.DTypeError, "scaled_sum: y is int16"),
        (lambda out: scaled_sum(X[0], Y[0], 3, out=out), nk.ShapeError, r"out has shape \(3, 200\), expected \(200,\)"),
        (lambda out: nk.fuse(lambda x: x > 0)(X, out=out), nk.DTypeError, "out is float32, expected bool"),
        (lambda out: scaled_sum.bwd(X[0], X, Y, 3, out=(out, None)), nk.ShapeError, "_bwd: grad has shape"),
        (lambda out: scaled_sum.bwd(None, X, Y, 3), TypeError, "scaled_sum_bwd: grad is None"),
        (lambda out: nk.fuse(lambda x: (x, x)).bwd(X, X, out=out), TypeError, "expected a tuple of 2"),
        (lambda out: nk.fuse(lambda x: nk.gelu(x, "fast"))(X, out=out), ValueError, "approximate is 'fast'"),
    ],
)
def test_mistakes_are_named_before_anything_is_written(call, error, message):
    out = np.ones_like(X)
    with pytest.raises(error, match=message):
        call(out)
    assert (out == 1).all()
