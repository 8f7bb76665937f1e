"""Bad input raises before anything is written, and the message says what came and what was expected."""

import re
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

import nkern as nk
from nkern import DTypeError, ShapeError
from tests.support.checking import BF16, F16, F32, assert_close, noise, on
from tests.support.layouts import Placed, same_rows

pytestmark = pytest.mark.quick

# A call on the arrays of `given`, the error, and how its message starts.
MISTAKES = [
    (lambda g: nk.relu([1.0], out=g.out), TypeError, "relu: x is a list, expected an array"),
    (lambda g: nk.relu(None, out=g.out), TypeError, "relu: x is None, expected an array"),
    (lambda g: nk.relu(g.x, out=(g.out,)), TypeError, "relu: out is a tuple, expected an array"),
    (lambda g: nk.relu(g.ints, out=g.out), DTypeError, "relu: x is int32, expected float32, float16, bfloat16 or"),
    (lambda g: nk.relu(g.x, out=g.ints), DTypeError, "relu: out is int32, expected float32, float16 or bfloat16"),
    (lambda g: nk.relu(g.x, out=g.out.T), ShapeError, "relu: out has shape (6, 4), expected (4, 6)"),
    (lambda g: nk.relu(g.x, out=g.broadcast), ValueError, "relu: out has strides (0, 4), expected elements that"),
    (lambda g: nk.relu_bwd(g.w, g.x, out=g.out), ShapeError, "relu_bwd: grad has shape (6,), expected (4, 6)"),
    (lambda g: nk.gelu(g.x, "fast", out=g.out), ValueError, "gelu: approximate is 'fast', expected 'none' or 'tanh'"),
    (lambda g: nk.gelu(g.x, ["tanh"], out=g.out), ValueError, "gelu: approximate is ['tanh'], expected"),
    (lambda g: nk.elu(g.x, np.nan, out=g.out), ValueError, "elu: alpha is nan, expected a finite number"),
    (lambda g: nk.elu(g.x, 10**400, out=g.out), ValueError, "elu: alpha is 1000"),
    (lambda g: nk.leaky_relu(g.x, "1", out=g.out), ValueError, "leaky_relu: negative_slope is '1', expected"),
    (lambda g: nk.silu_mul(g.x, g.half, out=g.out), DTypeError, "silu_mul: b is float16, expected float32 like a"),
    (lambda g: nk.silu_mul(g.x, g.w, out=g.out), ShapeError, "silu_mul: b has shape (6,), expected (4, 6) like a"),
    (lambda g: nk.silu_mul_bwd(g.x, g.x, g.x, out=g.out), TypeError, "silu_mul_bwd: out is an Array, expected"),
    (lambda g: nk.silu_mul_bwd(g.x, g.x, g.x, out=(g.out,)), ValueError, "silu_mul_bwd: out has 1 entries, expected 2"),
    (lambda g: nk.silu_mul_bwd(g.x, g.x, g.x, out=(g.out, g.out)), ValueError, "silu_mul_bwd: out[1] overlaps out[0]"),
    (lambda g: nk.silu_mul_bwd(g.x, g.x, g.x, out=(g.out, g.w)), ShapeError, "silu_mul_bwd: out[1] has shape (6,)"),
    (lambda g: nk.rms_norm(g.x, g.w[1:], out=g.out), ShapeError, "rms_norm: weight has shape (5,), expected (6,)"),
    (lambda g: nk.rms_norm(g.x, g.ints[0], out=g.out), DTypeError, "rms_norm: weight is int32, expected"),
    (lambda g: nk.rms_norm(g.x, 1e-6, out=g.out), TypeError, "rms_norm: weight is a float, expected an array"),
    (lambda g: nk.rms_norm(g.x[0, 0]), ShapeError, "rms_norm: x has shape (), expected 1 or more axes"),
    (lambda g: nk.rms_norm(g.x, eps=-1, out=g.out), ValueError, "rms_norm: eps is -1, expected a finite number of at"),
    (lambda g: nk.rms_norm(g.x, eps=None, out=g.out), ValueError, "rms_norm: eps is None, expected a finite number"),
    (lambda g: nk.rms_norm(g.x, out_dtype=BF16, out=g.out), DTypeError, "rms_norm: out is float32, expected bfloat16"),
    (lambda g: nk.rms_norm(g.x, out_dtype="float64"), DTypeError, "rms_norm: out_dtype is float64, expected"),
    (lambda g: nk.rms_norm(g.x, out_dtype="flaot"), DTypeError, "rms_norm: out_dtype is flaot, expected"),
    (lambda g: nk.rms_norm_residual(g.x, g.half, out=g.out), DTypeError, "rms_norm_residual: residual is float16"),
    (lambda g: nk.rms_norm_bwd(g.x, g.x, out=(g.out, g.w)), ValueError, "rms_norm_bwd: out[1] is an array, expected"),
    (lambda g: nk.fused_add_rms_norm(g.x, g.w), ShapeError, "fused_add_rms_norm: residual has shape (6,), expected"),
    (lambda g: nk.fused_add_rms_norm(g.x, g.x, out=(g.out, g.half)), DTypeError, "fused_add_rms_norm: out[1] is"),
    (lambda g: nk.fused_add_rms_norm_bwd(g.x, g.x, grad_pre_norm=g.w), ShapeError, "fused_add_rms_norm_bwd: grad_pre"),
    (lambda g: nk.layer_norm(g.x, g.w, g.x, out=g.out), ShapeError, "layer_norm: bias has shape (4, 6), expected (6,)"),
    (lambda g: nk.group_norm(g.x, 4, out=g.out), ShapeError, "group_norm: num_groups is 4, expected a divisor of"),
    (lambda g: nk.group_norm(g.x, 0, out=g.out), ValueError, "group_norm: num_groups is 0, expected at least 1"),
    (lambda g: nk.group_norm(g.x, 1.5, out=g.out), ValueError, "group_norm: num_groups is 1.5, expected an integer"),
    (lambda g: nk.group_norm(g.w, 2), ShapeError, "group_norm: x has shape (6,), expected 2 or more axes"),
    (lambda g: nk.softmax(g.x, 2, out=g.out), ShapeError, "softmax: axis is 2, expected -2 to 1"),
    (lambda g: nk.softmax(g.x, (0, 1), out=g.out), ValueError, "softmax: axis is (0, 1), expected an integer"),
    (lambda g: nk.softmax(g.x, scale=np.inf, out=g.out), ValueError, "softmax: scale is inf, expected a finite"),
    (lambda g: nk.softmax(g.x, scale=1e39, out=g.out), ValueError, "softmax: scale is 1e+39, expected a number within"),
    (lambda g: nk.softmax(g.w, mask=g.x), ShapeError, "softmax: mask has shape (4, 6), expected one that broadcasts"),
    (lambda g: nk.softmax(g.x, mask=g.ints, out=g.out), DTypeError, "softmax: mask is int32, expected"),
    (lambda g: nk.add(g.x, g.x.T, out=g.out), ShapeError, "add: b has shape (6, 4), expected one that broadcasts"),
    (lambda g: nk.add(1.0, g.x, out=g.out), TypeError, "add: a is a float, expected an array"),
    (lambda g: nk.mul(g.x, g.half, out=g.out), DTypeError, "mul: b is float16, expected float32 like a"),
    (lambda g: nk.blend(g.x, g.x, 1, 1j, out=g.out), ValueError, "blend: beta is 1j, expected a finite number"),
    (lambda g: nk.copy(g.w, out=g.out), ShapeError, "copy: out has shape (4, 6), expected (6,)"),
    (lambda g: nk.copy(g.x, dtype=F16, out=g.out), DTypeError, "copy: out is float32, expected float16 to agree"),
    (lambda g: nk.copy(g.x, dtype=bool), DTypeError, "copy: dtype is bool, expected"),
    (lambda g: nk.take(g.w, [0]), ShapeError, "take: table has shape (6,), expected 2 axes"),
    (lambda g: nk.take(g.x, [0.0] * 4, out=g.out), DTypeError, "take: indices is float64, expected integers"),
    (lambda g: nk.take(g.x, "0"), TypeError, "take: indices is a str, expected a list or an integer array"),
    (lambda g: nk.take(g.x, [[0], [1, 2]]), ShapeError, "take: indices is a ragged list, expected"),
    (lambda g: nk.take(g.x, [0, 1, 2, 4], out=g.out), IndexError, "take: indices holds 4, expected 0 <= index < 4"),
    (lambda g: nk.linear(g.x, g.x.T, out=g.out), ShapeError, "linear: x has shape (4, 6), expected K = 4 last for"),
    (lambda g: nk.linear(g.x[:, :4], g.int8, out=g.out), ShapeError, "linear: x has shape (4, 4), expected K = 6"),
    (lambda g: nk.linear(g.x[:, :5], g.nf4, out=g.out), ShapeError, "linear: x has shape (4, 5), expected K = 6"),
    (lambda g: nk.linear(g.x[0, 0], g.x), ShapeError, "linear: x has shape (), expected 1 or more axes"),
    (lambda g: nk.linear(g.x, g.w), ShapeError, "linear: weight has shape (6,), expected 2 axes"),
    (lambda g: nk.linear(g.x, None), TypeError, "linear: weight is None, expected an array"),
    (lambda g: nk.linear(g.x, g.ints), DTypeError, "linear: weight is int32, expected"),
    (lambda g: nk.linear(g.ints, g.int8, out=g.out), DTypeError, "linear: x is int32, expected"),
    (lambda g: nk.linear(g.x, g.x, g.w), ShapeError, "linear: bias has shape (6,), expected (4,) for weight of"),
    (lambda g: nk.linear(g.x, g.nf4, activation="swish", out=g.out), ValueError, "linear: activation is 'swish', exp"),
    (lambda g: nk.linear(g.x, g.x, activation=["relu"]), ValueError, "linear: activation is ['relu'], expected None"),
    (lambda g: nk.linear(g.x, g.nf4, residual=g.w, out=g.out), ShapeError, "linear: residual has shape (6,), expected"),
    (lambda g: nk.linear(g.x, g.nf4, residual=g.half, out=g.out), DTypeError, "linear: residual is float16, expected"),
    (lambda g: nk.linear(g.x, g.x, out=g.out), ShapeError, "linear: out has shape (4, 6), expected (4, 4)"),
    (lambda g: nk.linear(g.x, g.int8, out_dtype=F16, out=g.out), DTypeError, "linear: out is float32, expected"),
    (lambda g: nk.matmul(g.x, g.x, out=g.out), ShapeError, "matmul: b has shape (4, 6), expected K = 6 rows for a"),
    (lambda g: nk.matmul(g.x, g.w), ShapeError, "matmul: b has shape (6,), expected 2 or more axes"),
    (lambda g: nk.matmul(g.x.reshape(2, 4, 3), g.x.reshape(4, 3, 2)), ShapeError, "matmul: b has shape (4, 3, 2), exp"),
    (lambda g: nk.matmul(g.x, g.int8, out=g.out), TypeError, "matmul: b is an Int8Matrix, expected an array"),
    (lambda g: nk.quantize_int8(g.w), ShapeError, "quantize_int8: weight has shape (6,), expected 2 axes"),
    (lambda g: nk.quantize_nf4(g.ints), DTypeError, "quantize_nf4: weight is int32, expected"),
    (lambda g: nk.quantize_nf4(g.x, 0), ValueError, "quantize_nf4: block_size is 0, expected a positive integer"),
    (lambda g: nk.quantize_nf4(g.x, 64.0), ValueError, "quantize_nf4: block_size is 64.0, expected a positive"),
    (lambda g: nk.dequantize(g.x, out=g.out), TypeError, "dequantize: matrix is an Array, expected a quantised"),
    (lambda g: nk.dequantize(g.nf4, dtype="uint8"), DTypeError, "dequantize: dtype is uint8, expected float32"),
    (lambda g: nk.dequantize(g.int8, out=g.out), ShapeError, "dequantize: out has shape (4, 6), expected (6, 6)"),
    (lambda g: replace(g.int8, ry=g.w[1:]), ShapeError, "Int8Matrix: ry has shape (5,), expected (6,) for a 6 x 6"),
    (lambda g: replace(g.int8, codes=g.ints), DTypeError, "Int8Matrix: codes is int32, expected uint8"),
    (lambda g: replace(g.int8, codes=g.w), ShapeError, "Int8Matrix: codes has shape (6,), expected 2 axes"),
    (lambda g: replace(g.nf4, block_size=2), ShapeError, "NF4Matrix: absmax has shape (6, 1), expected (6, 3)"),
    (lambda g: replace(g.nf4, shape=(6, -6)), ShapeError, "NF4Matrix: shape is (6, -6), expected two sizes"),
]


@pytest.mark.parametrize(("call", "error", "message"), MISTAKES, ids=[message for *_, message in MISTAKES])
def test_a_mistake_is_named_and_nothing_is_written(device, call, error, message):
    placed = {
        "x": Placed(noise((4, 6)), device),
        "out": Placed(noise((4, 6), seed=1), device),
        "w": Placed(noise(6), device),
        "half": Placed(noise((4, 6), F16), device),
        "ints": Placed(np.ones((4, 6), np.int32), device),
        "broadcast": Placed(noise((4, 6)), device, same_rows),
    }
    given = SimpleNamespace(**{name: each.array for name, each in placed.items()})
    codes = nk.zeros((6, 6), dtype="uint8", device=device)
    given.int8, given.nf4 = nk.Int8Matrix(codes, *[given.w] * 4), nk.NF4Matrix(codes[:, :3], given.w[:, None], (6, 6))
    for _ in range(2):
        with pytest.raises(error, match=f"^{re.escape(message)}"):
            call(given)
    assert all(each.is_untouched() for each in placed.values())


def test_the_errors_are_also_pythons():
    for ours, theirs in [(ShapeError, ValueError), (DTypeError, TypeError), (nk.DeviceError, RuntimeError)]:
        assert issubclass(ours, nk.NkernError) and issubclass(ours, theirs)


@pytest.mark.on("cpu", "cuda")
def test_float64_does_not_mix(device):
    narrow, wide = on(device, [1, 2]), on(device, [1, 2], "float64")
    with pytest.raises(DTypeError, match="linear: weight is float64, expected"):
        nk.linear(narrow, wide[None])
    with pytest.raises(DTypeError, match=r"linear: x is float64, expected .* because weight is quantised"):
        nk.linear(wide, nk.NF4Matrix(on(device, [[0]], "uint8"), on(device, [[1]]), (1, 2)))
    for call in (nk.rms_norm, nk.relu_bwd, lambda a, b: nk.softmax(a, mask=b), lambda a, b: nk.relu(a, out=b)):
        for pair in [(narrow, wide), (wide, narrow)]:
            with pytest.raises(DTypeError, match="float64"):
                call(*pair)


@pytest.mark.on("webgpu")
def test_float64_is_refused_where_there_is_none(device):
    for call in (
        lambda: nk.asarray(np.ones(2), device=device),
        lambda: nk.zeros(2, dtype="float64", device=device),
        lambda: nk.copy(on(device, [1]), dtype="float64"),
    ):
        with pytest.raises(DTypeError, match="float64, which webgpu lacks"):
            call()


@pytest.mark.on("webgpu", "cuda", "simulator")
def test_arrays_on_two_devices_are_refused(device):
    here, there = noise(4), on(device, noise(4))
    with pytest.raises(nk.DeviceError, match=f"rms_norm: weight is on cpu but x is on {device}"):
        nk.rms_norm(there, here)
    with pytest.raises(nk.DeviceError, match=f"relu: out is on {device} but x is on cpu"):
        nk.relu(here, out=there)
    matrix = nk.NF4Matrix(np.zeros((1, 2), np.uint8), here[None, :1], (1, 4))
    with pytest.raises(nk.DeviceError, match=f"linear: weight.codes is on cpu but x is on {device}"):
        nk.linear(there, matrix)
    with pytest.raises(nk.DeviceError, match=f"NF4Matrix: absmax is on {device} but codes is on cpu"):
        replace(matrix, absmax=there[None, :1])
    with pytest.raises(nk.DeviceError, match=f"take: indices is on {device} but table is on cpu"):
        nk.take(here.reshape(2, 2), on(device, [0], "int32"))


@pytest.mark.parametrize("name", ["gpu", "cpu:1", "cuda:x", "CPU", 0])
def test_an_unknown_device_is_refused(name):
    with pytest.raises(nk.DeviceError, match="expected 'cpu', 'cuda', 'cuda:N' or 'webgpu'"):
        nk.empty(1, device=name)


@pytest.mark.parametrize("elements", [2**48, 2**62, 2**64 + 1])
def test_the_device_works_after_running_out_of_memory(device, elements):
    with pytest.raises(MemoryError):
        nk.empty(elements, device=device)
    assert_close(nk.relu(on(device, [-1, 2])), [0, 2])


def test_a_read_only_out_is_refused_though_a_writable_one_came_first():
    x, out = noise(4), np.zeros(4, F32)
    nk.copy(x, out=out)
    out.flags.writeable = False
    for read_only in (out, nk.asarray(out)[:]):
        with pytest.raises(ValueError, match="copy: out is read-only"):
            nk.copy(-x, out=read_only)
    assert np.array_equal(out, x)


@pytest.mark.parametrize("dtype", [bool, np.int16, np.complex64, ">f4", object])
def test_dtypes_that_no_kernel_reads_are_refused(dtype):
    with pytest.raises(DTypeError, match=r"relu: x is .*, expected float32"):
        nk.relu(np.ones(2, dtype))


def test_a_masked_array_is_refused():
    with pytest.raises(TypeError, match="relu: x is a masked array"):
        nk.relu(np.ma.masked_less(noise(4), 0))
