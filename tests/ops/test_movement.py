"""`copy`'s casts, to the bit; copies between devices; and `take`'s indices."""

import math
from itertools import product

import numpy as np
import pytest

import nkern as nk
from tests.support.checking import BF16, F16, F32, F64, noise, on
from tests.support.layouts import Placed, bits, ragged, shifted
from tests.support.targets import HARDWARE

FLOATS, INTEGERS = (F32, F16, BF16, F64), ("int32", "int64", "uint8")
USUAL_CASTS = {
    *((dtype, dtype) for dtype in INTEGERS),
    *product([F32], INTEGERS),
    *product(INTEGERS, [F32]),
    ("int64", "int32"),
    ("int32", "int64"),
    ("int32", "uint8"),
    ("int32", BF16),
    (F64, "int64"),
}


def assert_identical(result, want):
    got = nk.to_numpy(result)
    assert (got.dtype, got.shape) == (want.dtype, want.shape)
    with np.errstate(invalid="ignore"):
        differ = (bits(got) != bits(want)) & ~(np.isnan(got) & np.isnan(want))
    assert not differ.any(), f"at {np.argwhere(differ)[:5].tolist()}: {got[differ][:5]}, expected {want[differ][:5]}"


def every_value(dtype):
    """But for bfloat16's subnormals, which are float32's too, and which a GPU may flush."""
    patterns = np.arange(2**16, dtype=np.uint16)
    return patterns[(dtype == F16) | (patterns & 0x7F80 != 0) | (patterns & 0x7F == 0)].view(dtype)


def near_ties(dtype, wide):
    """The numbers of dtype `wide` on and next to each midpoint of `dtype`, and the values they round to."""
    values = np.arange(np.array(np.inf, dtype).view(np.uint16) + 1, dtype=np.uint16)[0 if dtype == F16 else 0x80 :]
    below, above = values[:-1].view(dtype), values[1:].view(dtype)
    steps = np.diff(below.astype(F64))
    ties = (below.astype(F64) + np.append(steps, steps[-1]) / 2).astype(wide)
    numbers = np.concatenate([np.nextafter(ties, -np.inf), ties, np.nextafter(ties, np.inf)])
    nearest = np.concatenate([below, np.where(values[:-1] % 2, above, below), above])
    return np.concatenate([numbers, -numbers]), np.concatenate([nearest, -nearest])


@pytest.mark.parametrize("dtype", [F16, BF16])
def test_widening_is_exact(target, device, dtype):
    x = every_value(dtype)[:: 31 if target == "simulator" else 1]
    assert_identical(nk.copy(on(device, x, dtype), dtype=F32), x.astype(F32))


def test_the_cpu_narrows_to_subnormal_bfloat16():
    """Each row has one, in another lane. The processor's own instruction would give 0."""
    x = np.where(np.eye(128), 3e-39, 1).astype(F32)
    assert_identical(nk.copy(x, dtype=BF16), x.astype(BF16))


@pytest.mark.parametrize("dtype", [F16, BF16])
@pytest.mark.parametrize(("target", "wide"), [*product((*HARDWARE, "simulator"), [F32]), ("cpu", F64), ("cuda", F64)])
def test_narrowing_rounds_once_to_nearest_even(target, device, wide, dtype):
    x, want = (values[:: 97 if target == "simulator" else 1] for values in near_ties(dtype, wide))
    assert_identical(nk.copy(on(device, x, wide), dtype=dtype), want)


@pytest.mark.parametrize("dtype", [F16, BF16])
def test_no_nan_narrows_to_a_number(device, dtype):
    x = np.array([0x7F800001, 0x7FC00000, 0x7FFFFFFF, 0xFFFFFFFF, 0xFF800100], np.uint32).view(F32)
    assert_identical(nk.copy(on(device, x), dtype=dtype), np.full(5, np.nan, dtype))


def samples(dtype):
    if dtype in INTEGERS:
        wide = [0, 1, -1, 127, 255, 256, -129, 70_000, 2**24 + 1, 2**31 - 1, -(2**31), 2**40 + 3, 2**63 - 1, -(2**63)]
        return np.array(wide).astype(dtype)
    sizes = [0, 0.75, 1.5, 2.5, 255.5, 256, 60_000, 2.0**31, 3e9, 1e15, 2.0**63, 1e30, np.inf]
    with np.errstate(over="ignore"):
        return np.array([np.nan, *sizes, *(-size for size in sizes)]).astype(dtype)


def cast(x, dtype):
    if dtype in INTEGERS and x.dtype.name in FLOATS:
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        return np.array([0 if math.isnan(v) else int(min(max(v, low), high)) for v in x.astype(F64).tolist()], dtype)
    with np.errstate(over="ignore"):
        return x.astype(dtype)


CASTS = [
    pytest.param(target, *pair, marks=[] if pair in USUAL_CASTS else pytest.mark.thorough)
    for target in (*HARDWARE, "simulator")
    for pair in product(FLOATS + INTEGERS, repeat=2)
    if not (target == "webgpu" and F64 in pair)
]


@pytest.mark.parametrize(("target", "source", "result"), CASTS)
def test_floats_saturate_and_integers_wrap(device, source, result):
    x = samples(source)
    out = Placed(np.ones(x.shape, result), device, shifted)
    nk.copy(on(device, x, source), out=out.array)
    assert_identical(out.read(), cast(x, result))


@pytest.mark.on("webgpu", "cuda", "simulator")
def test_copy_moves_views_to_and_from_the_host(device):
    x = noise((5, 37))
    there = Placed(np.ones((37, 5), F16), device, ragged)
    assert nk.copy(x.T, out=there.array) is there.array
    assert_identical(there.read(), x.T.astype(F16))

    back = np.zeros((5, 37))
    nk.copy(there.array, out=back.T)
    assert_identical(back, x.astype(F16).astype(F64))


@pytest.mark.on("webgpu", "cuda", "simulator")
def test_a_bad_copy_between_devices_writes_nothing(device):
    out = Placed(np.ones(4, F32), device)
    with pytest.raises(nk.ShapeError, match=r"copy: out has shape \(4,\), expected \(3,\)"):
        nk.copy(noise(3), out=out.array)
    with pytest.raises(nk.DTypeError, match="copy: out is float32, expected float16"):
        nk.copy(noise(4), dtype=F16, out=out.array)
    assert out.is_untouched()


@pytest.mark.parametrize(
    "indices", [[2, 0, 2], [[1], [3]], (3,), range(4), 2, [], np.array([3, 1], np.uint16), np.arange(4)[::-2]], ids=str
)
def test_take_accepts_indices_from_the_host(device, indices):
    table = noise((4, 200))
    assert_identical(nk.take(on(device, table), indices), table[np.array(indices, int)])


@pytest.mark.parametrize("indices", [[0, 4], [-1], np.array([2**40])], ids=repr)
def test_take_refuses_host_indices_out_of_range(device, indices):
    with pytest.raises(IndexError, match=r"take: indices holds -?\d+, expected 0 <= index < 4"):
        nk.take(on(device, noise((4, 200))), indices)


@pytest.mark.on("webgpu", "cuda", "simulator")
@pytest.mark.parametrize("rows", [4, 0])
def test_take_gives_nan_for_device_indices_out_of_range(device, rows):
    table, indices = noise((rows, 200)), [1, 4, -1, 2**32 + 1, -(2**32), 3]
    want = [table[index] if 0 <= index < rows else np.full(200, np.nan) for index in indices]
    assert_identical(nk.take(on(device, table), on(device, indices, "int64")), np.array(want, F32))
