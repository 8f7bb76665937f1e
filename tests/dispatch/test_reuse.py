"""Kernels serve every row count."""

import pytest

from tests.support import children
from tests.support.targets import HARDWARE


def kernels_built_for_each_row_count(device):
    import nkern as nk
    from nkern.core import cache

    if device == "webgpu":
        from wgpu.backends.wgpu_native import GPUDevice

        owner, name = GPUDevice, "create_compute_pipeline"
    else:
        owner, name = cache, "load"
    # The CPU's one parallel loop is no op's kernel, and is built by the first call that is large enough.
    nk.relu(nk.zeros(2**17, device=device))
    built, build = [], getattr(owner, name)
    setattr(owner, name, lambda *given, **named: (built.append(given), build(*given, **named))[1])

    counts = []
    for shape in [(4,), (1,), (2,), (3,), (17,), (3, 5), (1000,), (4099,), (20_011,)]:
        x, weight = (nk.zeros(size, dtype="bfloat16", device=device) for size in [(*shape, 256), 256])
        nk.silu_mul(x, x), nk.add(x, weight), nk.softmax(x), nk.rms_norm_bwd(x, x, weight)
        nk.take(x.reshape(-1, 256), nk.zeros(shape, dtype="int32", device=device))
        counts.append(len(built))
        built.clear()
    return counts


@pytest.mark.on(*HARDWARE)
def test_a_new_row_count_never_recompiles(device):
    first, *later = children.run(kernels_built_for_each_row_count, device)
    assert first >= 5
    assert not any(later), later
