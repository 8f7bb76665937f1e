"""Each array library's arrays go in without a copy, and results come back as its own."""

import gc
from itertools import permutations

import numpy as np
import pytest

import nkern as nk
from nkern import reference
from tests.support import libraries
from tests.support.checking import BF16, F16, F32, assert_close, noise, on
from tests.support.libraries import LIBRARIES
from tests.support.matrices import INT8, NF4


def label(value):
    return getattr(value, "__name__", value)


def each(*chosen):
    pairs = [(target, kind) for target, kinds in LIBRARIES.items() for kind in kinds if kind in (chosen or kinds)]
    return pytest.mark.parametrize(("target", "kind"), pairs, ids=label)


@pytest.fixture
def library(target, device, kind):
    return kind(target)


@each()
def test_results_are_of_the_first_arrays_library(device, library):
    for dtype in library.dtypes * 2:
        x, weight = noise((5, 256), dtype), noise(256, dtype, seed=1)
        y = nk.rms_norm(library.make(x), library.make(weight))
        assert isinstance(y, library.result) and nk.device_of(y) == device
        assert library.read(y).dtype == dtype
        assert_close(library.read(y), reference.rms_norm(x, weight))


@each()
def test_several_results_and_an_absent_one(library):
    grad, x, bias = noise((3, 200)), noise((3, 200), seed=1), noise(200)
    d_x, d_weight, d_bias = nk.layer_norm_bwd(library.make(grad), library.make(x), None, library.make(bias))
    want = reference.layer_norm_bwd(grad, x, None, bias)
    assert d_weight is None and isinstance(d_x, library.result) and isinstance(d_bias, library.result)
    assert_close(library.read(d_x), want[0])
    assert_close(library.read(d_bias), want[2])


@each()
def test_products(library):
    x, weight = noise((3, 200)), noise((20, 200), seed=1)
    y = nk.linear(library.make(x), library.make(weight))
    batch = nk.matmul(library.make(x[None]), library.make(weight.T.copy()))
    assert isinstance(y, library.result) and isinstance(batch, library.result)
    assert_close(library.read(y), reference.linear(x, weight))
    assert_close(library.read(batch)[0], reference.linear(x, weight))


@each()
@pytest.mark.parametrize("form", [INT8, NF4], ids=str)
def test_quantised_matrices_are_of_the_weights_library(library, form):
    x, weight = noise((3, 131)), noise((67, 131), seed=1)
    matrix = form.quantize(library.make(weight))
    remade = form.matrix([library.make(library.read(part)) for part in matrix._arrays], weight.shape)
    decoded, y = nk.dequantize(matrix), nk.linear(library.make(x), remade)
    assert all(isinstance(array, library.result) for array in (*matrix._arrays, decoded, y))
    assert_close(library.read(decoded), reference.dequantize(matrix.to("cpu")))
    assert_close(library.read(y), reference.linear(x, matrix.to("cpu")))


@each()
@pytest.mark.parametrize("shape", [(0, 200), (1,)], ids=str)
def test_the_least_arrays(library, shape):
    x = noise(shape)
    assert_close(library.read(nk.silu(library.make(x))), reference.silu(x))


@each()
def test_out_is_written_where_it_lies(kind, library):
    x = noise((3, 200))
    array = library.make(x)
    if kind is libraries.jax:
        with pytest.raises(ValueError, match="silu: out is read-only"):
            nk.silu(array, out=array)
        assert np.array_equal(library.read(array), x)
    else:
        assert nk.silu(array, out=array) is array
        assert_close(library.read(array), reference.silu(x))


@each()
def test_asarray_and_to_numpy_outlive_the_array(device, library):
    for dtype in library.dtypes:
        x = noise((3, 200), dtype)
        shared, fetched = nk.asarray(library.make(x)), nk.to_numpy(library.make(x))
        gc.collect()
        others = [library.make(0 * x) for _ in range(4)]
        assert shared.device == nk.device_of(others[0]) == device
        assert np.array_equal(nk.to_numpy(shared), x) and np.array_equal(fetched, x)


@each(libraries.numpy, libraries.torch, libraries.cupy, libraries.numba)
def test_a_librarys_own_views(library):
    x = noise((6, 400))
    array = library.make(x)
    assert_close(library.read(nk.silu_mul(array[:, :200], array[:, 200:])), reference.silu_mul(x[:, :200], x[:, 200:]))
    assert_close(library.read(nk.softmax(array[1::2, 1::3])), reference.softmax(x[1::2, 1::3]))


@each(libraries.torch, libraries.cupy)
def test_one_layout_at_two_alignments(library):
    x = noise(1040, F16)
    array = library.make(x)
    for start in (0, 1, 8, 2, 4):
        view = slice(start, start + 1024)
        assert_close(library.read(nk.rms_norm(array[view])), reference.rms_norm(x[view]))


@each()
def test_indices_of_the_same_library_and_from_the_host(library):
    table, indices = noise((4, 200)), np.array([3, 0, 3], np.int32)
    for given in (library.make(indices), indices, indices.tolist()):
        assert np.array_equal(library.read(nk.take(library.make(table), given)), table[indices])


@pytest.mark.parametrize(
    ("target", "kind", "other"),
    [(target, *pair) for target, kinds in LIBRARIES.items() for pair in permutations(kinds[:-2], 2)],
    ids=label,
)
def test_libraries_mix(target, library, other):
    x, weight = noise((3, 200)), noise(200, seed=1)
    y = nk.rms_norm(library.make(x), other(target).make(weight))
    assert isinstance(y, library.result)
    assert_close(library.read(y), reference.rms_norm(x, weight))


@each(libraries.torch, libraries.cupy)
def test_an_array_lends_its_memory_through_dlpack(device, kind, library):
    for dtype in library.dtypes:
        x = noise((4, 6), dtype)
        array = on(device, 0 * x, dtype)
        borrowed = pytest.importorskip(kind.__name__).from_dlpack(array[1:, ::2])
        nk.copy(on(device, x, dtype), out=array)
        del array
        gc.collect()
        assert np.array_equal(library.read(borrowed), x[1:, ::2])


@each(libraries.cupy)
def test_an_array_lends_its_memory_through_the_cuda_interface(device, library):
    x = noise((4, 6))
    array = on(device, 0 * x)
    borrowed = library.make(libraries.Lender(array[1:, ::2], "__cuda_array_interface__"))
    nk.copy(on(device, x), out=array)
    assert np.array_equal(library.read(borrowed), x[1:, ::2])


@pytest.mark.on("cpu")
def test_numpy_arrays_at_any_byte(device):
    x = noise((3, 200))
    records = np.zeros(x.shape, [("flag", np.uint8), ("value", F32)])
    for misplaced in (np.zeros(x.nbytes + 1, np.uint8)[1:].view(F32).reshape(x.shape), records["value"]):
        misplaced[...] = x
        assert_close(nk.softmax(misplaced, out=misplaced), reference.softmax(x))


@each(libraries.torch)
def test_a_gradient_is_never_dropped_in_silence(library):
    torch = pytest.importorskip("torch")
    x = noise((3, 200))
    weight = torch.nn.Parameter(library.make(x[0]))
    with torch.no_grad():
        assert_close(library.read(nk.rms_norm(library.make(x), weight)), reference.rms_norm(x, x[0]))
    with pytest.raises(RuntimeError, match="rms_norm: weight requires grad"):
        nk.rms_norm(library.make(x), weight, out=library.make(x))
    with pytest.raises(RuntimeError, match="relu_bwd: x requires grad"):
        nk.relu_bwd(weight.detach(), weight)
    matrix = nk.quantize_int8(library.make(x))
    with pytest.raises(RuntimeError, match="linear: x requires grad"):
        nk.linear(weight, matrix, out=library.make(x[:, 0]))
    matrix.rx.requires_grad_()
    with pytest.raises(RuntimeError, match="linear: weight requires grad"):
        nk.linear(weight, matrix).sum().backward()
    with pytest.raises(TypeError, match=r"rms_norm: x is .*, expected a tensor, as another requires grad"):
        nk.rms_norm(nk.asarray(library.make(x)), weight)
    with pytest.raises(RuntimeError, match="copy: x requires grad"):
        nk.copy(weight, out=np.empty(200, F32))
    assert np.array_equal(nk.to_numpy(weight), x[0])


@each(libraries.torch)
def test_autograd_notices_an_overwritten_tensor(library):
    saved = library.make(noise(200))
    loss = (library.make(noise(200)).requires_grad_() * saved).sum()
    with pytest.raises(nk.ShapeError):
        nk.silu(saved[1:], out=saved)
    loss.backward(retain_graph=True)
    nk.silu(saved, out=saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@each(libraries.torch)
def test_inference_tensors_and_torchs_dtype_names(library):
    torch = pytest.importorskip("torch")
    x = noise((5, 256))
    with torch.inference_mode():
        out = library.make(np.zeros(x.shape, BF16))
        nk.copy(library.make(x), dtype=torch.bfloat16, out=out)
    assert np.array_equal(library.read(out), x.astype(BF16))


def test_tensors_without_plain_memory_are_refused():
    torch = pytest.importorskip("torch")
    with pytest.raises(nk.DeviceError, match="relu: x is on torch's meta"):
        nk.relu(torch.ones(2, device="meta"))
    x = torch.ones(2, 200)
    nk.relu(x), nk.relu(x[0])  # A remembered plan must not serve their look-alikes.
    refusals = {
        "a tensor of layout torch.sparse_coo": lambda: nk.relu(x.to_sparse().requires_grad_()),
        "a lazily negated view": lambda: nk.relu(torch.ones(2, dtype=torch.complex64).conj().imag),
        "a nested tensor": lambda: nk.relu(torch.nested.as_nested_tensor(x, layout=torch.jagged)),
        "inside a torch.func transform": lambda: torch.func.vmap(nk.relu)(x),
        "a dual tensor": lambda: nk.relu(torch.autograd.forward_ad.make_dual(x, x)),
        "being traced by torch.jit": lambda: torch.jit.trace(lambda x: nk.relu(x), x),
        "being traced by torch.jit, which": lambda: torch.jit.trace(lambda x: nk.relu(x), nk.relu(x.sum())),
    }
    for kind, call in refusals.items():
        with torch.autograd.forward_ad.dual_level(), pytest.raises(TypeError, match=f"relu: x is {kind}"):
            call()
    whole = torch.ones(3, 200)
    pair = pytest.importorskip("torch.testing._internal.two_tensor").TwoTensor(whole, whole)
    views = [tensor[1:] for tensor in (whole, torch._efficientzerotensor(3, 200), pair)]  # Their addresses are not 0.
    whole.untyped_storage().resize_(0)
    for view in views:
        with pytest.raises(TypeError, match=r"relu: x is a \w*Tensor without memory of its own"):
            nk.relu(view)
    with pytest.raises(nk.DTypeError, match="relu: x is bool"):
        nk.relu(torch.ones(2, dtype=torch.bool))


@each(libraries.numpy, libraries.torch, libraries.cupy, libraries.jax, libraries.dlpack, libraries.interface)
def test_a_wrong_dtype_is_told_only_of_those_that_would_do(library):
    x, expected = library.make(noise((3, 200))), "expected float32, float16 or bfloat16 [ab]"
    with pytest.raises(nk.DTypeError, match=f"softmax: mask is bool, {expected}"):
        nk.softmax(x, mask=library.make(np.ones(200, bool)))
    with pytest.raises(nk.DTypeError, match=f"rms_norm: out_dtype is int8, {expected}"):
        nk.rms_norm(x, out_dtype="int8")


def test_a_dtensor_is_refused():
    torch, tensor = pytest.importorskip("torch"), pytest.importorskip("torch.distributed.tensor")
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        x = tensor.distribute_tensor(torch.ones(2, 200), tensor.init_device_mesh("cpu", (1,)), [tensor.Shard(0)])
        for each in (x, x.detach().requires_grad_()):
            with pytest.raises(TypeError, match="relu: x is a DTensor without memory of its own"):
                nk.relu(each)
    finally:
        torch.distributed.destroy_process_group()
