"""What is particular to the CUDA target. Its kernels are compiled here, which takes no GPU."""

import re
from unittest import mock

import numpy as np
import pytest

import nkern as nk
from nkern.core import registry
from nkern.cuda.params.views import FastDivmod
from tests.families.matmul import FUSED, Linear, Matmul
from tests.families.rope import LOOKED_UP, Q, Rope
from tests.support.cases import EVERY_OP
from tests.support.checking import BF16, F16, F32, F64, Case, check
from tests.support.matrices import GGML, INT8, NF4
from tests.support.planning import only_planning
from tests.support.ptx import assert_in_registers, compiled
from tests.support.targets import as_older

PATHS = [
    Case("layer_norm_bwd", (2, 32768), BF16),
    Case("softmax", (2, 50257), F16),
    Case("softmax", (1, 2**20), F32),
    Case("softmax", (2, 1100, 17), F16, axis=1),
    Case("gelu_mul_bwd", (3, 200), F64),
    Case("layer_norm", (3, 20000), F64),
    Case("copy", (3, 200), F64, dtype=BF16),
    *(Linear((rows, 264, 512), BF16, weight=form) for rows, form in [(8, INT8), (1, GGML["q5_k"]), (140, NF4)]),
    Linear((40, 264, 4096), F16, activation="gelu", **FUSED),
    Linear((140, 67, 130), F32),
    Matmul((2, 136, 64), (2, 64, 136), BF16),
    Case("group_norm_bwd", (2, 6, 4, 5), BF16, num_groups=3),
    Case("copy", (3, 200), F16, dtype="uint8"),
]


def builds():
    """By default sm_80 gets only what has code of its own there: matrix products, and a row too wide for one block."""
    for case in EVERY_OP + PATHS:
        is_for_both = case in PATHS and (case.op in ("linear", "matmul") or case.shape == (2, 50257))
        yield pytest.param(case, 80, id=f"{case}-sm_80", marks=() if is_for_both else pytest.mark.thorough)
        is_slow = case.op in ("time_mix_v5_bwd", "time_mix_v6_bwd", "time_mix_v7_bwd")  # Twenty seconds each.
        yield pytest.param(case, 90, id=f"{case}-sm_90", marks=[pytest.mark.thorough] * is_slow)


@pytest.mark.compiles
@pytest.mark.parametrize(("case", "capability"), list(builds()))
def test_compiles_to_registers_and_no_calls(case, capability):
    listings = compiled(case, capability)
    assert listings
    for ptx in listings:
        assert f".target sm_{capability}" in ptx
        assert "st.global" in ptx or ".global.shared::cta" in ptx
        assert_in_registers(ptx)


@pytest.mark.compiles
@pytest.mark.parametrize("case", [Rope("rope", Q, BF16), Rope("rope", Q, BF16, interleaved=True, **LOOKED_UP)], ids=str)
def test_rope_moves_sixteen_bytes_at_a_time_and_caches_its_tables(case):
    (ptx,) = compiled(case, 90)
    vectors = set(re.findall(r"(?:ld|st)\.global\S*\.v\d\S*", ptx))
    assert vectors == {"ld.global.v4.b32", "ld.global.nc.v4.b32", "st.global.v4.b32"}
    assert_in_registers(ptx)


@pytest.mark.parametrize("first", [2, 64])
@pytest.mark.parametrize("shape", [lambda n: (96, n), lambda n: (n, 96)], ids=["across", "along"])
def test_a_transposed_map_compiles_nothing_for_a_new_row_count(shape, first):
    def kernels(counts):
        with mock.patch.object(gpu.loader, "kernel", wraps=gpu.loader.kernel) as kernel:
            for count in counts:
                nk.copy(nk.empty(shape(count), dtype=BF16, device=device).T)
        return {call.args for call in kernel.call_args_list}

    with only_planning("cuda") as (device, _):
        gpu = registry.resolve(device)
        assert kernels([first]) == kernels([3, 4, 8, 101, 1000])


@pytest.mark.quick
@pytest.mark.compiles
def test_compiling_leaves_numpy_as_it_was():
    before = vars(np).get("row_stack")
    assert compiled(Case("relu", (3, 200)), 80)
    assert vars(np).get("row_stack") is before


@pytest.mark.parametrize("divisor", [1, 2, 3, 7, 1001, 50257, 2**31 - 1, 2**40 + 1])
@pytest.mark.parametrize("bits", [31, 62])
def test_a_divisor_is_exact(divisor, bits):
    multiplier, shift, short = FastDivmod.of(divisor := min(divisor, 2**bits), 2**bits)
    last = 2**bits // divisor * divisor
    for number in (0, divisor - 1, divisor % 2**bits, 2**30, 2**32 % 2**bits, last - 1, 2**bits - 1):
        assert number * multiplier >> bits + shift == number // divisor
    assert multiplier < 2 ** (bits + 1)
    assert short.value == (bits == 31)


@pytest.mark.on("cuda")
@pytest.mark.parametrize("capability", [75, 80], ids="sm_{}".format)
@pytest.mark.parametrize("case", [*PATHS[:-1], Case("silu_mul", (3, 200), BF16)], ids=str)
def test_the_paths_of_older_gpus(device, case, capability):
    """They have no clusters, and before sm_80 no bfloat16 instructions."""
    with as_older(device, capability):
        check(case, device)


@pytest.mark.on("cuda")
def test_running_out_of_memory_leaves_the_gpu_working(device):
    with pytest.raises(MemoryError, match="no room"):
        nk.empty(2**40, device=device)
    check(Case("relu", (3, 200)), device)


@pytest.mark.on("cuda")
def test_misaligned_elements_are_refused(device):
    x = nk.zeros(8, device=device)
    skewed = nk.Array._over(x[:4]._layout, x._address + 2, x)
    with pytest.raises(ValueError, match="not aligned"):
        nk.relu(skewed)
