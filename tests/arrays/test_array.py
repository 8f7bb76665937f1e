"""`nk.Array`, and the functions that make and move it."""

import copy
import gc
import pickle
import weakref

import numpy as np
import pytest

import nkern as nk
from nkern.core.dtypes import STORED
from tests.support.checking import BF16, F16, F32, F64, noise, on
from tests.support.targets import HARDWARE

pytestmark = pytest.mark.quick

VIEWS = {
    "row": lambda x: x[1],
    "element": lambda x: x[-1, 2, 3],
    "steps": lambda x: x[::-1, 1::2, ::-3],
    "new axes": lambda x: x[None, ..., 2, None],
    "nothing": lambda x: x[:, 5:2],
    "T": lambda x: x.T,
    "transpose": lambda x: x.transpose(1, -1, 0),
    "transpose by tuple": lambda x: x.transpose((2, 0, 1)),
    "reshape": lambda x: x.reshape(-1, 10),
    "reshape a slice": lambda x: x[:, :, 1:].reshape((12, 2, 2)),
    "reshape by copying": lambda x: x.T.reshape(-1),
}


def assert_holds(array, want):
    got = nk.to_numpy(array)
    assert (array.shape, array.ndim, array.size, array.dtype) == (want.shape, want.ndim, want.size, want.dtype)
    assert type(got) is np.ndarray and got.dtype == want.dtype
    assert np.array_equal(got, want)


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_views_are_numpys(device, view):
    host = noise((3, 4, 5))
    assert_holds(view(on(device, host)), view(host))


def test_a_view_shares_its_memory_and_keeps_it_alive(device):
    whole = nk.zeros((2, 3), device=device)
    row, column = whole[1], whole.T[2]
    del whole
    gc.collect()
    others = [on(device, np.full((2, 3), 9)) for _ in range(4)]
    nk.copy(on(device, [1, 2, 3]), out=row)
    assert_holds(column, np.array([0, 3], F32))
    assert all((nk.to_numpy(other) == 9).all() for other in others)


@pytest.mark.parametrize("shape", [(), (0,), (3,), (2, 0, 3), (7, 5)], ids=str)
def test_every_dtype_goes_there_and_back(target, device, shape):
    for dtype in STORED:
        if not (target == "webgpu" and dtype == F64):
            host = np.asarray(np.random.default_rng(0).integers(1, 100, shape), dtype)
            array = nk.asarray(host, device=device)
            assert array.device == nk.device_of(array) == device
            assert_holds(array, host)


def test_zeros_clears_memory_that_was_used_before(device):
    for _ in range(3):
        assert_holds(nk.zeros(1001, dtype=F16, device=device), np.zeros(1001, F16))
        on(device, np.ones(1001), F16)


def test_asarray_moves_a_strided_array_and_casts_it(device):
    host = noise((5, 37), F64)[::-1, ::2]
    assert_holds(nk.asarray(host, dtype=F32, device=device), host.astype(F32))
    assert_holds(nk.asarray(on(device, host), dtype=F64, device="cpu"), host.astype(F32).astype(F64))


def test_asarray_shares_memory_when_it_can(device):
    array = on(device, [1, 2])
    assert nk.asarray(array) is nk.asarray(array, dtype=F32, device=device) is array


@pytest.mark.parametrize("dtype", [F32, BF16])
def test_host_memory_is_shared_with_numpy(dtype):
    host = noise((4, 6), dtype)[::-1, 1::2]
    for back in (nk.to_numpy(nk.asarray(host)), np.asarray(nk.asarray(host))):
        assert (back.dtype, back.strides, back.ctypes.data) == (host.dtype, host.strides, host.ctypes.data)


def test_host_memory_is_let_go_with_its_last_view():
    host = noise(4)
    alive, view = weakref.ref(host), nk.to_numpy(nk.asarray(host)[1:])
    del host
    assert alive() is not None
    del view
    assert alive() is None


class Column:
    """Has a dtype of its own and converts to NumPy, as a data frame's column does."""

    dtype = np.dtype(F64)

    def __array__(self, dtype=None, copy=None):
        return np.array([0.1])


@pytest.mark.parametrize(
    ("obj", "dtype", "want"),
    [
        ([[0.1, 2]], None, np.array([[0.1, 2]], F32)),
        (0.1, None, np.array(0.1, F32)),
        ([0.1], F64, np.array([0.1])),
        (np.float64(0.1), None, np.array(0.1)),
        (Column(), None, np.array([0.1])),
        ([np.array([0.1])], None, np.array([[0.1]])),
        ([np.sqrt(4), 0.1], None, np.array([2, 0.1], F32)),
        (memoryview(np.array([0.1])), None, np.array([0.1])),
        ([], None, np.array([], F32)),
        ([1, 2], None, np.array([1, 2], np.int64)),
        (np.array([True, False]), F16, np.array([1, 0], F16)),
        (np.array([1.5], ">f4"), None, np.array([1.5], F32)),
        (np.array([300.0, -1], ">f4"), "uint8", np.array([255, 0], np.uint8)),
    ],
)
def test_asarray_converts_what_is_not_yet_storage(obj, dtype, want):
    assert_holds(nk.asarray(obj, dtype=dtype), want)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: nk.asarray("text"), TypeError, "asarray: obj is a str"),
        (lambda: nk.asarray([[1], [2, 3]]), nk.ShapeError, "asarray: obj is a ragged list"),
        (lambda: nk.asarray(np.ones(1, "int16")), nk.DTypeError, "asarray: obj is int16"),
        (lambda: nk.empty((2, -1)), nk.ShapeError, "empty: shape is"),
        (lambda: nk.zeros(2.0), TypeError, "zeros: shape is 2.0"),
        (lambda: nk.zeros(2, dtype="int8"), nk.DTypeError, "zeros: dtype is int8"),
        (lambda: nk.zeros(2, dtype="f4,("), nk.DTypeError, "zeros: dtype is f4,"),
        (lambda: np.from_dlpack(nk.zeros(2)[::-1]), BufferError, "negative stride"),
        (lambda: nk.to_numpy([1]), TypeError, "to_numpy: x is a list"),
        (lambda: nk.device_of(1), TypeError, "device_of: x is an int"),
        (lambda: nk.Array(), TypeError, "nkern.asarray"),
        (lambda: nk.zeros(6).reshape(4), nk.ShapeError, "reshape"),
        (lambda: nk.zeros(6).transpose(1), nk.ShapeError, "transpose"),
        (lambda: nk.zeros(6)[6], IndexError, "out of bounds"),
        (lambda: nk.zeros(6)[[1]], TypeError, "see nkern.take"),
        (lambda: len(nk.zeros(())), TypeError, "no length"),
    ],
)
def test_mistakes_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_repr_shows_small_arrays_values(device):
    assert repr(on(device, [1, 2])) == f"Array([1., 2.], shape=(2,), dtype=float32, device='{device}')"
    assert repr(nk.empty((99, 99), dtype=BF16, device=device)) == (
        f"Array(shape=(99, 99), dtype=bfloat16, device='{device}')"
    )


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))], ids=["copy", "pickle"])
def test_a_duplicate_has_memory_of_its_own(device, duplicate):
    original = on(device, [1, 2])
    twin = duplicate(original)
    nk.copy(on(device, [3, 4]), out=original)
    assert twin.device == device
    assert_holds(twin, np.array([1, 2], F32))


@pytest.mark.on("webgpu", "cuda")
def test_numpy_does_not_read_a_gpus_memory_unasked(device):
    with pytest.raises(TypeError, match=r"nkern\.to_numpy"):
        np.asarray(on(device, [1]))


@pytest.mark.on("webgpu")
def test_a_refusal_to_share_leaves_a_traceback_that_can_be_printed(device):
    with pytest.raises(BufferError, match=r"nkern\.to_numpy") as caught:
        on(device, [1]).__dlpack__()
    assert "BufferError" in str(caught.getrepr(showlocals=True))


def test_dlpack_shares_unless_asked_to_copy():
    host = noise((4, 6))[:, ::2]
    shared, copied = (np.from_dlpack(nk.asarray(host), copy=copy) for copy in (None, True))
    assert np.array_equal(shared, host) and np.array_equal(copied, host)
    assert np.shares_memory(shared, host) and not np.shares_memory(copied, host)


@pytest.mark.on(*HARDWARE)
def test_devices_lists_those_that_work(device):
    assert device in nk.devices()
    nk.synchronize(device)
    nk.synchronize()


@pytest.mark.on(*HARDWARE)
def test_elements_compare_and_become_numbers(device):
    t = nk.asarray([0, 7], device=device)
    assert t[0] == 0 and t[1] != 0 and t[1] == t[1] and not t[0] == 7  # noqa: SIM201
    assert 0 in t and 7 in t and 3 not in t
    assert (t == [0, 1]).tolist() == [True, False]
    assert (bool(t[:1]), bool(t[1]), int(t[1]), t[1].item()) == (False, True, 7, 7)
    half = nk.asarray([-2.5], dtype="bfloat16", device=device)
    assert (float(half), int(half)) == (-2.5, -2)
    with pytest.raises(ValueError, match=r"shape \(2,\), expected one element"):
        bool(t)


def test_a_bool_array_can_be_moved_and_cast_but_not_made_by_a_cast(device):
    mask = np.array([[True, False, True], [False, False, True]])
    held = nk.asarray(mask, device=device).T
    np.testing.assert_array_equal(nk.to_numpy(held), mask.T, strict=True)
    np.testing.assert_array_equal(nk.to_numpy(nk.copy(held, dtype="float32")), mask.T.astype(np.float32), strict=True)
    with pytest.raises(nk.DTypeError, match="copy: out is bool"):
        nk.copy(nk.zeros((3, 2), device=device), out=held)
