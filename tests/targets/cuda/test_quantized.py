"""Each of CUDA's kernels for quantised weights, whichever the GPU at hand would choose."""

from itertools import cycle, product

import numpy as np
import pytest

import nkern as nk
from nkern import reference
from nkern.cuda.params.hardware import HOPPER
from tests.families.matmul import FUSED, Linear
from tests.support.checking import BF16, F16, F32, A, assert_close, check, check_twice, on
from tests.support.layouts import shifted, stepped
from tests.support.matrices import EVERY_FORMAT, GGML, INT8, NF4, Format, seeded
from tests.support.targets import as_capability


def ragged(form, turns):
    """A K that ends within a stage, and leaves the rows of the small planes as badly aligned as they can be."""
    return turns * 256 + (0 if getattr(form, "grain", 32) == 256 else 32)


def every_format(rows, capability, dtypes=(BF16, F16)):
    for form, dtype in zip(EVERY_FORMAT.values(), cycle(dtypes)):
        yield capability, Linear((rows, 139, ragged(form, 9)), dtype, weight=form)


EDGES = [
    *every_format(1, HOPPER),
    *every_format(7, HOPPER, (F16, BF16)),
    *every_format(40, HOPPER),
    *every_format(3, 75, (F32,)),
    *every_format(70, 80, (F32, F16, BF16)),
    *((HOPPER, Linear((rows, 20_000, 512), BF16, weight=GGML["q4_k"])) for rows in (16, 17, 128, 190, 700)),
    *((HOPPER, Linear((rows, 14336, 512), F16, weight=form)) for rows in (1, 24) for form in (INT8, NF4, GGML["q5_1"])),
    *((HOPPER, Linear((27, 4203, 2304), BF16, weight=GGML[name])) for name in ("q8_0", "q4_k")),
    (HOPPER, Linear((1, 264, 14336), BF16, weight=NF4, out_dtype=F32)),
    *((HOPPER, Linear((rows, 256, 8192), BF16, weight=NF4, **FUSED, out="residual")) for rows in (2, 33)),
    *((HOPPER, Linear((rows, 72, 576), F16, weight=Format(size))) for rows, size in product((5, 50), (16, 96, 256))),
    *((HOPPER, Linear((rows, 72, 512), BF16, shifted, weight=GGML["q6_k"])) for rows in (5, 50)),
    *((HOPPER, Linear((rows, 72, 96), BF16, weight=GGML["q5_1"], x=A(layout=stepped))) for rows in (5, 50)),
    *((80, Linear((rows, 300, 1024), BF16, weight=GGML["q4_0"], activation="silu", **FUSED)) for rows in (1, 24)),
    (75, Linear((70, 72, 512), F16, weight=GGML["q5_k"])),
]

SIMULATED = [
    (80, Linear((1, 9, 544), BF16, weight=GGML["q4_0"], bias=A())),
    (HOPPER, Linear((6, 9, 96), F16, weight=GGML["q5_1"])),
    (80, Linear((2, 9, 256), F32, weight=GGML["q6_k"])),
    (HOPPER, Linear((2, 9, 64), BF16, weight=NF4)),
    (HOPPER, Linear((2, 9, 64), F16, weight=INT8)),
    (HOPPER, Linear((1, 9, 256), BF16, weight=GGML["q6_k"])),
    (HOPPER, Linear((17, 10, 256), BF16, weight=GGML["q6_k"])),
    (HOPPER, Linear((17, 9, 32), F16, weight=INT8)),
]


@pytest.mark.on("cuda")
@pytest.mark.parametrize(("capability", "case"), EDGES, ids=str)
def test_each_kernel(device, capability, case):
    with as_capability(device, capability):
        check_twice(case, device)


@pytest.mark.thorough
@pytest.mark.on("simulator")
@pytest.mark.parametrize(("capability", "case"), SIMULATED, ids=str)
def test_each_kernel_in_the_simulator(device, capability, case):
    with as_capability(device, capability):
        check(case, device)


@pytest.mark.on("cuda")
@pytest.mark.parametrize("name", GGML)
def test_dequantizing_gives_ggmls_very_values(device, name):
    matrix = seeded(name, (37, 768))
    assert np.array_equal(nk.to_numpy(nk.dequantize(matrix.to(device))), reference.dequantize(matrix).astype(F32))


@pytest.mark.on("cuda")
@pytest.mark.parametrize("rows", [8, 256])
@pytest.mark.parametrize(("name", "dtype"), [("q4_0", BF16), ("q4_k", F16), ("q6_k", BF16), ("int8", F16)], ids=str)
def test_a_weight_is_rounded_at_most_once(device, name, dtype, rows):
    """Rows of the identity pick weights out one by one, where a sum would hide a second rounding among the first."""
    matrix = seeded(name, (128, 256))
    y = nk.linear(on(device, np.eye(rows, 256), dtype), matrix.to(device), out_dtype=F32)
    assert_close(nk.to_numpy(y).astype(dtype), reference.dequantize(matrix).T[:rows])
