"""Each of CUDA's attention kernels, whichever the GPU at hand would choose."""

import contextlib
import re
import shutil
import subprocess
from unittest import mock

import pytest

import nkern as nk
from nkern.cuda.launch import attention_tuning
from nkern.cuda.params.hardware import HOPPER
from tests.families.attention import HEADS, LENGTHS, WIDE, Attention, Paged, both
from tests.support.checking import BF16, F16, F64, A, assert_reads, check, on
from tests.support.layouts import same_rows
from tests.support.targets import as_capability

pytest.importorskip("numba_cuda")

from nkern.cuda.runtime.compiler import to_image
from tests.support.ptx import assert_in_registers, compiled

CAPABILITIES = {"plain": 75, "mma": 80, "sm90": HOPPER}


@contextlib.contextmanager
def forced(device, kernel):
    """For 16-bit heads that it can take."""
    with as_capability(device, CAPABILITIES[kernel]), mock.patch.object(attention_tuning, "LEAST_SM90_TOKENS", 1):
        yield


EDGES = [
    *both((2, 300, 333), WIDE, BF16, causal=True),
    *both((1, 400, 130), WIDE, BF16, causal=True),
    *both((1, 130, 700), WIDE, BF16, causal=True, window=100),
    *both((2, 260, 390), WIDE, BF16, window=70),
    *both((2, 3, 5), WIDE, BF16),
    *both((40, 130, 130), WIDE, BF16, causal=True),  # More work tiles than multiprocessors.
    Attention("attention", (1, 2100, 2150), (2, 1, 64), BF16, causal=True),  # Long enough for three warpgroups.
    Attention("attention", (2, 200, 200), WIDE, BF16, k=A(layout=same_rows)),
    *both(LENGTHS, HEADS, F16, causal=True),
    *both([1, 130, 2] * 20, HEADS, F16, window=20),
    *both((2, 140, 133), (2, 1, 80, 256), F16, mask=A("bool", (2, 1, 140, 133)), softcap=4.0),
    Attention("attention", (1, 400, 130), WIDE, BF16, causal=True, return_lse=True),
]


@pytest.mark.on("cuda")
@pytest.mark.parametrize("case", EDGES, ids=str)
@pytest.mark.parametrize("kernel", CAPABILITIES)
def test_each_kernel(device, kernel, case):
    with forced(device, kernel):
        check(case, device)


@pytest.mark.on("cuda")
@pytest.mark.parametrize("kernel", CAPABILITIES)
@pytest.mark.parametrize(
    ("keys", "want"),
    [({0: 1e18, 299: 1e18}, 2), ({299: 1e18}, 3), ({0: -1e18, 150: -5e17}, 1.5), ({0: 0.25, 150: 0.5, 299: 4}, 3)],
)
def test_a_peak_that_rises_from_step_to_step_or_is_huge(device, kernel, keys, want):
    """Of three keys in different steps, those that are given. All others lie far below."""
    k = [keys.get(token, -1e19) for token in range(300)]
    v = [{0: 1, 150: 1.5, 299: 3}.get(token, 100) for token in range(300)]
    q, k, v = (on(device, [[[[x] * 128] for x in each]], BF16) for each in ([1] * 300, k, v))
    with forced(device, kernel):
        assert_reads(nk.attention(q, k, v)[0, :, 0, 0], [want] * 300)


@pytest.mark.on("cuda")
@pytest.mark.parametrize("case", both((1, 20, 30), (2, 1, 256), F64, causal=True), ids=str)
def test_the_largest_heads_in_the_shared_memory_of_sm_75(device, case):
    with forced(device, "plain"):
        check(case, device)


@pytest.mark.on("simulator")
@pytest.mark.parametrize(
    ("kernel", "case"),
    [
        ("mma", Paged("paged_attention", (1, 1), 520, (2, 1, 8), BF16, page_size=100)),
        ("sm90", Attention("attention", [130, 0, 2], (1, 1, 8), BF16, causal=True)),
        pytest.param("sm90", Attention("attention_bwd", [70, 2], (2, 1, 8), F16), marks=pytest.mark.thorough),
    ],
    ids=str,
)
def test_split_keys_and_hoppers_pipelines_under_the_simulator(device, kernel, case):
    with forced(device, kernel):
        check(case, device)


@pytest.mark.compiles
@pytest.mark.parametrize(("capability", "instruction"), [(80, "mma.sync"), (90, "wgmma.mma_async")])
@pytest.mark.parametrize("case", both((1, 130, 130), WIDE, BF16), ids=str)
def test_the_tensor_cores_multiply_and_no_sum_is_atomic(case, capability, instruction):
    listings = compiled(case, capability)
    assert len(listings) == 1 + case.op.endswith("_bwd")
    for ptx in listings:
        assert instruction in ptx
        assert set(re.findall(r"\b(?:atom|red)\.\S+", ptx)) <= {"atom.global.inc.u32"}
        assert_in_registers(ptx)


@pytest.mark.compiles
@pytest.mark.parametrize("case", both((1, 130, 130), WIDE, BF16), ids=str)
def test_hoppers_consumers_get_their_registers(case, tmp_path):
    """The toolkit's assembler stands in for the driver's."""
    if not shutil.which("ptxas"):
        pytest.skip("no ptxas")
    for ptx in compiled(case, HOPPER):
        (source := tmp_path / "kernel.ptx").write_bytes(to_image(ptx, HOPPER).removesuffix(b"\0"))
        command = ["ptxas", "-v", "-arch=sm_90a", source, "-o", tmp_path / "kernel.cubin"]
        log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
        assert " 0 bytes spill stores" in log
        assert "Performance Loss" not in log
