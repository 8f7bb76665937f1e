"""WebGPU's maps and row ops: both tunings, odd layouts and the rounding of halves."""

import numpy as np
import pytest

import nkern as nk
from nkern import reference
from nkern.wgsl.params import tuning
from tests.support.checking import BF16, F16, F32, A, Case, assert_close, check, noise
from tests.support.layouts import bits, pitched, ragged, stepped

pytestmark = pytest.mark.on("webgpu")


@pytest.mark.parametrize(
    "case",
    [
        Case("gelu_mul_bwd", (3, 4099), F16, out=("b", "grad")),
        Case("add", (700, 13), BF16, ragged, b=A(shape=(13,))),
        Case("take", (11, 1028), F16, indices=A("int32", (9,))),
        Case("rms_norm", (3, 520), BF16),
        Case("rms_norm", (2, 32768)),
        Case("layer_norm", (3, 5124), F16, pitched),
        Case("softmax", (3, 9001)),
        Case("rms_norm_bwd", (5, 1001), BF16),
        Case("rms_norm_bwd", (5, 9216), F16),
        Case("log_softmax", (3, 9001), F16),
        Case("softmax_bwd", (70, 100)),
        Case("rms_norm_bwd", (17, 3000)),
        Case("layer_norm_bwd", (17, 40000), BF16),
    ],
    ids=str,
)
def test_the_tilings_of_a_hardware_adapter(device, gpu, monkeypatch, case):
    monkeypatch.setattr(gpu, "tuning", tuning.HARDWARE)
    check(case, device)


def test_more_axes_than_a_vector_holds(device):
    check(Case("rms_norm", (2, 3, 2, 2, 3, 2, 5), F32, stepped), device)


def test_two_outputs_that_share_a_quad(device):
    grad, a, b = (noise((5000, 3)) + shift for shift in range(3))
    both = nk.zeros((5000, 8), device=device)
    nk.silu_mul_bwd(*(nk.asarray(x, device=device) for x in (grad, a, b)), out=(both[:, :3], both[:, 3:6]))
    assert_close(nk.to_numpy(both), np.hstack([*reference.silu_mul_bwd(grad, a, b), np.zeros((5000, 2))]))


@pytest.mark.parametrize("by_hand", [True, False])
def test_every_tie_between_two_halves_rounds_to_even(device, gpu, monkeypatch, by_hand):
    if by_hand:
        monkeypatch.setattr(gpu, "tuning", gpu.tuning._replace(packs_halves=False))
    elif not gpu.tuning.packs_halves:
        pytest.skip("this driver's own packing is not used")
    halves = np.append(np.arange(0x7C00, dtype=np.uint16).view(F16).astype(F32), np.float32(65536))
    ties = (halves[:-1] + halves[1:]) / 2
    x = np.concatenate([halves, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf), np.float32([1e38, np.inf])])
    x = np.concatenate([x, -x])
    with np.errstate(over="ignore"):
        assert np.array_equal(bits(nk.to_numpy(nk.copy(nk.asarray(x, device=device), dtype=F16))), bits(x.astype(F16)))


@pytest.mark.parametrize("width", [8, 1001, 4096])
@pytest.mark.parametrize("op", ["silu", "rms_norm", "softmax"])
def test_a_new_row_count_compiles_nothing(device, gpu, op, width):
    counts = set()
    for rows in (1, 2, 7, 300):
        x = noise((rows, width), F16)
        assert_close(nk.to_numpy(getattr(nk, op)(nk.asarray(x, device=device))), getattr(reference, op)(x))
        counts.add(len(gpu.runtime.pipelines))
    assert len(counts) == 1


@pytest.mark.parametrize("shape", [(1 << 20, 8), (1, 1 << 20)])
def test_extreme_shapes_are_parallel(device, dispatches, shape):
    check(Case("rms_norm", shape), device)
    assert np.prod(dispatches[0].grid) >= 256 <= np.prod(dispatches[-1].grid)
