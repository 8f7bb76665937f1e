"""The scratch memory that an op takes."""

import pytest

import nkern as nk
from nkern.core import registry
from tests.families.matmul import Linear
from tests.support.checking import BF16, F16, F32, A, Case, check, noise, on
from tests.support.layouts import packed, pitched
from tests.support.matrices import INT8, NF4
from tests.support.targets import HARDWARE


def lean(target, thorough):
    """CUDA allows 4 MiB of partials for each sum, whatever the input's size."""
    rows = 65536 if target == "cuda" else 2048
    return [
        case
        for layout in (packed, pitched) * (target in HARDWARE)
        for case in (
            Case("silu_mul_bwd", (rows, 200), F32, layout),
            Case("silu_mul", (rows, 200), F32, layout, out="a"),
            Case("fused_add_rms_norm", (rows, 200), F32, layout, out=("x", "residual")),
            Case("layer_norm_bwd", (rows, 200), F32, layout, out="grad"),
            Case("group_norm_bwd", (rows, 192), BF16, layout, num_groups=3),
            Case("softmax", (3, 2**20), F32, layout),
        )
    ]


@pytest.mark.listed.with_args(lean)
def test_no_temporary_is_near_an_inputs_size(target, device, temporaries, case):
    inputs, _ = check(case, device)
    assert sum(temporaries) <= next(iter(inputs.values())).values.nbytes / 2


@pytest.mark.on(*HARDWARE)
@pytest.mark.parametrize("weight", [A(), INT8, NF4], ids=["dense", "int8", "nf4"])
@pytest.mark.parametrize("rows", [1, 20])
def test_a_few_rows_take_no_copy_of_the_weight(device, temporaries, rows, weight):
    check(Linear((rows, 1024, 2048), F16, weight=weight), device)
    assert sum(temporaries) < 1024 * 2048 // 2, "that would hold even four bits for each weight"


@pytest.mark.thorough
@pytest.mark.on(*HARDWARE)
@pytest.mark.parametrize("form", [INT8, NF4], ids=str)
def test_the_scratch_for_many_rows_does_not_grow_with_the_weight(device, temporaries, form):
    if registry.resolve(device).is_software:
        pytest.skip("an emulated GPU takes minutes")

    def scratch(columns):
        shape = columns, 4096
        parts = [nk.zeros(part.shape, dtype=part.dtype, device=device) for part in form.parts(*shape).values()]
        x, y = (nk.zeros((130, width), dtype=F16, device=device) for width in (4096, columns))
        temporaries.clear()
        nk.linear(x, form.matrix(parts, shape), out=y)
        return sum(temporaries)

    assert scratch(65536) <= max(scratch(32768), 2**20)


@pytest.mark.on(*HARDWARE)
@pytest.mark.parametrize("form", [INT8, NF4], ids=str)
def test_quantising_takes_one_float32_copy(device, temporaries, form):
    weight = on(device, noise((960, 256)))
    matrix = form.quantize(weight)
    assert sum(temporaries) - matrix.nbytes <= 4 * weight.size * 1.05, "the column peaks' partial results are the rest"


@pytest.mark.on(*HARDWARE)
def test_only_a_real_overlap_takes_a_temporary(device, temporaries):
    fused = nk.zeros((8, 256, 400), device=device)
    nk.silu_mul(fused[..., :200], fused[..., 200:], out=fused[..., :200])
    assert temporaries == []
    nk.silu(fused[1:], out=fused[:-1])
    assert temporaries == [4 * fused[1:].size]
