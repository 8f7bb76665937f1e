"""What only the CPU's products have: blocks shared among threads, and tiles that depend on the instruction set."""

import platform

import numpy as np
import pytest

import nkern as nk
from nkern import reference
from tests.families.matmul import BLOCKED, linear_slack
from tests.support import children
from tests.support.checking import BF16, assert_close, check, noise

pytestmark = pytest.mark.on("cpu")


@pytest.mark.parametrize("case", BLOCKED, ids=str)
def test_blocks_meet_exactly(device, case):
    check(case, device)


@pytest.mark.parametrize("exponents", [(-128, 100), (100, -128), (-65, -65)], ids=str)
@pytest.mark.parametrize("order", "CF")
def test_bfloat16_keeps_subnormal_factors_and_sums(exponents, order):
    """The processor's own instruction takes them for 0. They are in one late row and column, among ordinary ones."""
    x, weight = (noise(shape).astype(np.float64) for shape in [(20, 601), (131, 601)])
    x[17], weight[130] = np.ldexp(x[17], exponents[0]), np.ldexp(weight[130], exponents[1])
    x, weight = x.astype(BF16), weight.astype(BF16, order)
    got, want = nk.linear(x, weight), reference.linear(x, weight)
    assert abs(want[17, 130]) > 2.0**-131
    assert_close(got, want, "linear", level=0, slack=linear_slack(x, weight))


def digests(device):
    import hashlib

    from tests.families.matmul import BLOCKED
    from tests.support.checking import check

    return [hashlib.sha256(check(case, device)[1][0].read().tobytes()).hexdigest() for case in BLOCKED]


def test_the_number_of_threads_changes_no_bit(device):
    assert children.run(digests, device, NUMBA_NUM_THREADS=3) == children.run(digests, device, NUMBA_NUM_THREADS=1)


def check_each_kernel(device, wide):
    from nkern.cpu.params import host
    from tests.families.matmul import Linear, Matmul
    from tests.support.checking import F16, F64, check
    from tests.support.layouts import column_major
    from tests.support.matrices import NF4

    if wide:  # LLVM splits AVX-512's tiles among whatever registers there are.
        host.REGISTER_BYTES, host.VECTOR_BYTES = 64, 256
    for case in (
        Linear((1, 67, 131), weight=NF4),
        Linear((20, 67, 131), F16),
        Matmul((3, 67), (67, 131), F64),
        Matmul((49, 67), (67, 131), F16, column_major),
    ):
        check(case, device)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="other processors have no lesser instruction set")
def test_a_processor_without_avx(device):
    children.run(check_each_kernel, device, False, NUMBA_CPU_NAME="generic")


@pytest.mark.thorough
def test_the_widest_tiles(device, tmp_path):
    children.run(check_each_kernel, device, True, NKERN_CACHE_DIR=tmp_path)


def multiply_at_the_edge_of_memory():

    import nkern as nk
    from tests.support.checking import BF16, noise
    from tests.support.layouts import before_a_closed_page
    from tests.support.matrices import assert_reads_nothing_past, fetched

    dense = noise((67, 131))
    int8, nf4 = nk.quantize_int8(dense), nk.quantize_nf4(dense, 7)
    weights = [
        (dense, before_a_closed_page(dense)),
        (dense.T.copy().T, before_a_closed_page(dense.T).T),
        (int8, nk.Int8Matrix(*map(before_a_closed_page, fetched(int8)))),
        (nf4, nk.NF4Matrix(*map(before_a_closed_page, fetched(nf4)), nf4.shape, 7)),
    ]
    for x in (noise((3, 131)), noise((20, 131))):
        for weight, moved in weights:
            assert_reads_nothing_past(x, weight, moved)
    tall = noise((49, 131))
    assert (y := nk.linear(tall, dense)).any() and (nk.linear(before_a_closed_page(tall.T).T, dense) == y).all()
    x, dense = x.astype(BF16), dense.astype(BF16)
    for moved in (before_a_closed_page(dense), before_a_closed_page(dense.T).T):
        assert_reads_nothing_past(x, dense, moved)


@pytest.mark.skipif(platform.system() == "Windows", reason="needs mprotect")
def test_nothing_is_read_past_an_operands_end(device):
    children.run(multiply_at_the_edge_of_memory)
