"""What the listed cases of the losses leave out: special values, bad input, chunks and other people's cases."""

import math

import numpy as np
import pytest

import nkern as nk
from nkern import reference
from tests.families.loss import EVERYTHING, LINEAR_LOSSES, Loss
from tests.support.checking import BF16, F32, A, assert_close, assert_reads, check, noise, on
from tests.support.onnx_cases import onnx_cases
from tests.support.targets import HARDWARE

pytestmark = pytest.mark.on(*HARDWARE)


def test_nothing_to_learn_from(device):
    logits, target = on(device, np.zeros((2, 200))), on(device, [-100, -100], "int64")
    assert math.isnan(nk.to_numpy(nk.cross_entropy(logits, target)))
    gradient = nk.cross_entropy_bwd(on(device, 1), logits, target, out=on(device, np.ones((2, 200))))
    assert not nk.to_numpy(gradient).any()


def test_smoothing_a_chance_that_underflows(device):
    logits, target = on(device, [[0, -1000]]), on(device, [0], "int64")
    assert_reads(nk.cross_entropy(logits, target, label_smoothing=0.1), 50, places=4)
    assert_reads(nk.cross_entropy_bwd(on(device, 1), logits, target, label_smoothing=0.1), [[0.05, -0.05]])


def test_a_weight_for_each_token(device):
    arrays = on(device, [0, 2]), on(device, [[1], [1]]), on(device, [[0], [0]]), on(device, [0, 1], "int64")
    assert_reads(nk.linear_cross_entropy_bwd(*arrays, reduction="none")[1], [[1], [-1]])


@pytest.mark.parametrize(
    ("width", "options"),
    [(200, {}), (200, {"softcap": 5.0}), (200, {"label_smoothing": 0.1}), (2**19 + 8, {})],
    ids=str,
)
def test_values_that_are_not_finite_keep_to_their_token(device, width, options):
    logits, target = noise((8, width)), np.array([width - 1, 0, 1, 1, 1, -100, 1, 1])
    logits[0, : width - 3] = logits[1, 0] = logits[2] = -np.inf
    logits[3, 2], logits[4, -1], logits[5], logits[6, 2] = np.nan, np.inf, np.nan, 3e38
    arrays, options = (on(device, logits), on(device, target, "int64")), options | {"reduction": "none"}
    with np.errstate(all="ignore"):
        losses = reference.cross_entropy(logits, target, **options)
        slopes = reference.cross_entropy_bwd(np.ones(8), logits, target, **options)
    assert np.isfinite(losses[[5, 7]]).all() and np.isnan(losses[[2, 3]]).all() and losses[1] == np.inf
    assert_close(nk.cross_entropy(*arrays, **options), losses, level=1)
    assert_close(nk.cross_entropy_bwd(on(device, np.ones(8)), *arrays, **options), slopes, level=0.1)


@pytest.mark.parametrize("label", [-1, 200, 2**32, -(2**32) - 100])
def test_a_label_out_of_range(device, label):
    logits, target, grad = on(device, noise((3, 200))), on(device, [5, label, 7], "int64"), on(device, np.ones(3))
    outs = on(device, np.ones(3)), on(device, np.ones((3, 200)))

    def run():
        nk.cross_entropy(logits, target, reduction="none", out=outs[0])
        nk.cross_entropy_bwd(grad, logits, target, reduction="none", out=outs[1])

    if device == "cpu":
        with pytest.raises(IndexError, match=f"target holds {label}, expected 0 <= index < 200, or -100"):
            run()
        with pytest.raises(IndexError, match=f"target holds {label}"):
            nk.linear_cross_entropy(logits, on(device, noise((200, 200))), target)
        assert (nk.to_numpy(outs[0]) == 1).all()
    with nk.capture(device) as graph:
        run()
    graph.replay()
    given = nk.to_numpy(logits), nk.to_numpy(target)
    assert np.isnan(nk.to_numpy(outs[1])[1]).all()
    assert_close(outs[0], reference.cross_entropy(*given, reduction="none"))
    assert_close(outs[1], reference.cross_entropy_bwd(np.ones(3), *given, reduction="none"))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"target": np.zeros(3, F32)}, nk.DTypeError, "target is float32"),
        ({"target": np.zeros(4, int)}, nk.ShapeError, r"target has shape \(4,\), expected \(3,\)"),
        ({"label_smoothing": 1.5}, ValueError, "label_smoothing is 1.5, expected a finite number from 0 to 1"),
        ({"label_smoothing": -0.1}, ValueError, "label_smoothing is -0.1"),
        ({"reduction": "avg"}, ValueError, "reduction is 'avg', expected 'mean', 'sum' or 'none'"),
        ({"reduction": None}, ValueError, "reduction is None"),
        ({"softcap": 0}, ValueError, "softcap is 0"),
        ({"z_loss": math.nan}, ValueError, "z_loss is nan"),
        ({"ignore_index": 1.0}, ValueError, "ignore_index is 1.0"),
        ({"ignore_index": 2**40}, ValueError, "ignore_index is 1099511627776"),
    ],
)
def test_bad_input_is_refused_by_name(change, error, message):
    x, good = noise((3, 200)), {"target": np.zeros(3, int)}
    for op, arrays in ((nk.cross_entropy, [x]), (nk.linear_cross_entropy, [x, noise((200, 200))])):
        assert op(*arrays, **good) > 0
        with pytest.raises(error, match=f"{op.__name__}: {message}"):
            op(*arrays, **good | change)


def test_shapes_that_do_not_fit_are_refused():
    x, target = noise((3, 200)), np.zeros(3, int)
    with pytest.raises(nk.ShapeError, match=r"grad has shape \(3,\), expected \(\) like the loss"):
        nk.cross_entropy_bwd(noise(3), x, target)
    with pytest.raises(nk.ShapeError, match=r"weight has shape \(200, 3\), expected \(V, 200\)"):
        nk.linear_cross_entropy(x, x.T, target)
    with pytest.raises(nk.ShapeError, match="no classes"):
        nk.cross_entropy(x[:, :0], target)


@pytest.mark.parametrize(
    "case",
    [
        *(Loss(op, (50, 200), classes=200, bias=A()) for op in LINEAR_LOSSES),
        *(Loss(op, (2, 25, 200), classes=200, reduction="none", **EVERYTHING) for op in LINEAR_LOSSES),
        pytest.param(Loss(LINEAR_LOSSES[1], (100, 64), BF16, classes=200, bias=A()), marks=pytest.mark.thorough),
    ],
    ids=str,
)
def test_many_chunks(device, short_chunks, case):
    check(case, device)


def test_scratch_for_logits_and_weights_does_not_grow_with_the_rows(device, short_chunks, temporaries):
    totals = []
    for rows in (48, 480):
        arrays = [on(device, noise(shape)) for shape in ((), (rows, 200), (200, 200))]
        out = on(device, noise((rows, 200))), on(device, noise((200, 200))), on(device, noise(200))
        target, bias = on(device, np.zeros(rows), "int64"), on(device, noise(200))
        temporaries.clear()
        nk.linear_cross_entropy_bwd(*arrays, target, bias, out=out)
        totals.append(sum(temporaries))
    assert totals[0] > 16 * 800
    assert totals[1] - totals[0] == 4 * (480 - 48)  # Whether each token counts.


@pytest.mark.parametrize(
    "case",
    [case for case in onnx_cases("SoftmaxCrossEntropyLoss", "softmax_cross_entropy_loss") if len(case.inputs) == 2],
    ids=str,
)
def test_onnxs_cases_without_class_weights(device, case):
    (logits, target), (want, *_), options = case.inputs, case.outputs, dict(case.attributes)
    options["reduction"] = options.get("reduction", b"mean").decode()
    logits = np.ascontiguousarray(np.moveaxis(logits, 1, -1))
    assert_close(nk.cross_entropy(on(device, logits), on(device, target, "int64"), **options), want)


def test_the_gradient_is_accurate_where_the_cap_is_nearly_flat(device):
    logits, target, grad = np.linspace(-50, 50, 600, dtype=F32).reshape(3, 200), np.array([0, 7, 99]), np.ones((), F32)
    found = nk.cross_entropy_bwd(*(nk.asarray(x, device=device) for x in (grad, logits, target)), **EVERYTHING)
    expected = reference.cross_entropy_bwd(grad, logits, target, **EVERYTHING)
    np.testing.assert_allclose(nk.to_numpy(found)[0], expected[0], rtol=1e-4)
