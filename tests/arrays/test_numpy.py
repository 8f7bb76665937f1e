"""Every kind of NumPy array, number and dtype works, or gets a message that names the cause."""

import ml_dtypes
import numpy as np
import pytest

import nkern as nk
from nkern import reference
from tests.support.checking import BF16, F16, F32, assert_close, noise, on

pytestmark = pytest.mark.quick


def mapped(x, folder):
    np.save(folder / "saved array.npy", x)
    return np.load(folder / "saved array.npy", mmap_mode="r")


HOSTS = {
    "Fortran order": lambda x, _: np.asfortranarray(x),
    "bytes": lambda x, _: np.frombuffer(x.tobytes(), x.dtype).reshape(x.shape),
    "memory map": mapped,
    "subclass": lambda x, _: x.view(np.recarray),
}
CONVERTED = {"list": lambda x, _: x.tolist(), "big-endian": lambda x, _: x.astype(">f4")}


@pytest.mark.parametrize("make", HOSTS.values(), ids=HOSTS)
def test_any_kind_of_ndarray_is_read_where_it_lies(make, tmp_path):
    x = noise((3, 200))
    given = make(x, tmp_path)
    y = nk.softmax(given)
    assert type(y) is np.ndarray and y.flags.c_contiguous and y.flags.writeable
    assert_close(y, reference.softmax(x))
    assert np.shares_memory(nk.to_numpy(nk.asarray(given)), given)


@pytest.mark.parametrize("make", (HOSTS | CONVERTED).values(), ids=HOSTS | CONVERTED)
def test_asarray_takes_it_to_any_device(device, make, tmp_path):
    x = noise((3, 200))
    array = nk.asarray(make(x, tmp_path), device=device)
    assert array.dtype == F32 and np.array_equal(nk.to_numpy(array), x)


def test_a_memory_map_is_written_only_if_opened_for_it(tmp_path):
    x = noise((3, 200))
    file = mapped(x, tmp_path)
    for read_only in (file, nk.asarray(file), nk.to_numpy(file)):
        with pytest.raises(ValueError, match="softmax: out is read-only"):
            nk.softmax(x, out=read_only)
    nk.softmax(file, out=np.load(file.filename, mmap_mode="r+")).flush()
    assert_close(np.load(file.filename), reference.softmax(x))


def test_an_array_without_axes_gives_one():
    y = nk.silu(np.array(2, F32))
    assert (type(y), y.shape) == (np.ndarray, ())
    assert_close(y, reference.silu(2.0))


@pytest.mark.parametrize(
    ("x", "error", "message"),
    [
        (np.float32(1), TypeError, "x is a float32, expected an array; nkern.asarray makes one"),
        ([1.0], TypeError, "x is a list, expected an array; nkern.asarray makes one"),
        (np.arange(3), nk.DTypeError, "x is int64, expected float32"),
        (np.ones(3, ">f4"), nk.DTypeError, "x is >f4, expected .* byte order; nkern.asarray converts"),
    ],
    ids=["scalar", "list", "integers", "big-endian"],
)
def test_the_message_says_what_is_wrong_with_it(x, error, message):
    with pytest.raises(error, match=f"silu: {message}"):
        nk.silu(x)


def test_a_dtype_may_be_spelled_in_any_librarys_way():
    torch, jnp = pytest.importorskip("torch"), pytest.importorskip("jax.numpy")
    x = noise((5, 256))
    spellings = {
        F16: ["half", "f2", np.float16, np.dtype(F16), torch.float16, jnp.float16],
        BF16: [ml_dtypes.bfloat16, torch.bfloat16, jnp.bfloat16],
    }
    for name, others in spellings.items():
        for dtype in (name, *others):
            assert nk.zeros(1, dtype=dtype).dtype == name
            assert np.array_equal(nk.copy(x, dtype=dtype), x.astype(name))


def test_numpys_numbers_serve_as_scalars_and_sizes(device):
    x = noise((3, 200))
    y = nk.softmax(on(device, x), np.int64(-1), scale=1 / np.sqrt(16), out=nk.empty(np.array(x.shape), device=device))
    assert_close(y, reference.softmax(x, scale=0.25))
