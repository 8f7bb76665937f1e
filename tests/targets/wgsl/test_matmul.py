"""WebGPU's products: every kernel of both tunings, splits along K, small windows and the portable limits."""

import math

import numpy as np
import pytest

import nkern as nk
from nkern import reference
from nkern.wgsl.launch import matmul
from nkern.wgsl.params import tuning
from nkern.wgsl.runtime import adapter, pipelines
from tests.families.matmul import Linear, Matmul
from tests.families.quantize import Dequantize
from tests.support.checking import BF16, F16, F32, A, check, noise
from tests.support.layouts import flipped, heads, key_heads, pitched, ragged, shifted, stepped, transposed
from tests.support.matrices import GGML, INT8, NF4, Format, assert_same_matrix
from tests.support.webgpu import WINDOW, assert_cut_into_windows, workgroup_bytes

pytestmark = pytest.mark.on("webgpu")

FUSED = {"bias": A(), "residual": A(), "activation": "silu"}


@pytest.fixture
def shaders(gpu, monkeypatch):
    """The product shaders that the test's plans ask for."""
    seen, prepare = [], gpu.runtime.prepare

    def prepare_and_note(plan, step):
        if step.template in ("gemv", "gemm"):
            seen.append((shader := step.shader()).among(shader.args))
        return prepare(plan, step)

    monkeypatch.setattr(gpu.runtime, "prepare", prepare_and_note)
    return seen


@pytest.mark.parametrize(
    ("template", "case"),
    [
        ("gemv", Linear((1, 70, 1100), F32, weight=A(BF16), **FUSED)),
        ("gemv", Linear((1, 70, 1096), F16, pitched)),
        ("gemv", Linear((1, 70, 2064), F16, weight=INT8)),
        ("gemv", Linear((1, 70, 2144), F16, weight=NF4)),
        ("gemv", Linear((1, 21, 2304), weight=GGML["q6_k"])),
        ("gemv", Linear((2, 70, 64))),
        ("gemv", Linear((7, 70, 1048), BF16, weight=Format(24))),
        ("gemv", Matmul((3, 70, 100), (3, 100, 3))),
        ("gemm", Matmul((1, 70), (70, 132), F16)),
        ("gemv", Linear((13, 21, 576), F16, weight=GGML["q5_1"])),
        ("gemm", Linear((17, 132, 1000), F16, weight=INT8)),
        ("gemm", Linear((30, 132, 68), BF16)),
        ("gemm", Linear((60, 132, 68))),
        ("gemm", Linear((130, 132, 68), F16, weight=NF4, **FUSED)),
    ],
    ids=str,
)
def test_the_kernels_of_a_hardware_adapter(device, gpu, shaders, monkeypatch, template, case):
    monkeypatch.setattr(gpu, "tuning", tuning.HARDWARE)
    check(case, device)
    assert {variant.template for variant in shaders} == {template}
    assert 0 < max(map(workgroup_bytes, shaders)) <= adapter.WORKGROUP_BYTES


@pytest.mark.parametrize("weight", [A(), INT8, Format(6)], ids=["dense", "int8", "nf4"])
@pytest.mark.parametrize(("template", "rows"), [("gemv", 4), ("gemm", 0)])
def test_either_kernel_can_split_any_format(device, gpu, shaders, dispatches, monkeypatch, template, rows, weight):
    eager = gpu.tuning._replace(gemv_rows=rows, matmul_threads=1 << 20, least_terms=1)
    monkeypatch.setattr(gpu, "tuning", eager)
    check(Linear((3, 7, 331), F16, shifted, weight=weight, out="residual", **FUSED), device)
    assert {variant.template for variant in shaders} == {template}
    assert max(math.prod(dispatch.grid) for dispatch in dispatches) >= 4


@pytest.mark.parametrize(("rows", "columns", "depth"), [(1, 2, (1 << 22) + 70_001), (9, 5, 70_001)])
def test_a_sum_too_long_for_one_threads_loop(device, gpu, monkeypatch, rows, columns, depth):
    monkeypatch.setattr(gpu, "tuning", gpu.tuning._replace(matmul_threads=0))
    x, weight = (np.random.default_rng(size).integers(2, size=(size, depth)).astype(F16) for size in (rows, columns))
    y = nk.linear(nk.asarray(x, device=device), nk.asarray(weight, device=device), out_dtype=F32)
    assert np.array_equal(nk.to_numpy(y), reference.linear(x, weight))


@pytest.mark.parametrize(
    "case",
    [
        Linear((1, 1001, 200), F16, shifted, **FUSED),
        Linear((300, 210, 200), F32, flipped, out="residual", **FUSED),
        Linear((70, 300, 260), F32, transposed),
        Linear((2, 5, 40_001), F32, stepped),
        Linear((200, 700, 200), F32, weight=INT8, **FUSED),
        Linear((1, 5, 70_000), weight=INT8),
        Linear((1, 3, 70_001), weight=Format(1000)),
        Linear((1, 3, 70_144), weight=GGML["q5_k"], **FUSED),
        Linear((9, 1400, 201), weight=Format(7)),
        Linear((2000, 5, 41), F32, weight=NF4, x=A(layout=transposed)),
        Matmul((2, 3, 130, 64), (2, 3, 64, 130), a=A(layout=heads), b=A(layout=key_heads)),
        Dequantize(INT8, (300, 201), F16, ragged),
        Dequantize(Format(7), (2, 70_001)),
    ],
    ids=str,
)
def test_operands_larger_than_a_binding(device, bindings, case):
    check(case, device)
    assert_cut_into_windows(bindings)


@pytest.mark.parametrize("form", [INT8, Format(7)], ids=["int8", "nf4"])
def test_quantising_in_small_bindings_changes_nothing(device, form, request):
    weight = nk.asarray(noise((300, 201)), device=device)
    whole = form.quantize(weight)
    sizes = request.getfixturevalue("bindings")
    assert_same_matrix(form.quantize(weight), whole)
    assert max(sizes) <= WINDOW + pipelines.BINDING_SLACK
    assert len(np.unique(nk.to_numpy(whole.codes))) > 200


def test_partial_sums_take_bounded_scratch(device, temporaries, monkeypatch):
    monkeypatch.setattr(matmul, "_PARTIAL_BYTES", 1 << 14)
    check(Linear((200, 300, 32), weight=INT8, out="residual", **FUSED), device)
    assert 0 < sum(temporaries) <= 1 << 14


def test_row_counts_share_a_handful_of_shaders(device, gpu, shaders):
    for rows in (*range(1, 20), 33, 64, 65, 300):
        check(Linear((rows, 20, 200)), device)
    tiles = [tile for tile in gpu.tuning.tiles if tile.height > gpu.tuning.gemv_heights[-1]]
    assert len(set(shaders)) == len(gpu.tuning.gemv_heights) + len(tiles)
