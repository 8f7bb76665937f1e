"""Kernels on smaller GPUs than the one at hand: less shared memory, and smaller clusters."""

import contextlib
import itertools
from types import SimpleNamespace
from unittest import mock

import pytest

import nkern as nk
from nkern.core import registry
from nkern.cuda.launch import clusters
from nkern.cuda.runtime.kernel import CudaDevice
from tests.families.recurrence import LENGTHS, V5, V6, V7, Scan, bwd
from tests.support.cases import cases_for
from tests.support.checking import BF16, F16, F32, F64, Case, check
from tests.support.matrices import EVERY_FORMAT, INT8, NF4
from tests.support.planning import unchecked_scales
from tests.support.targets import as_older, planning_afresh

SHARED_KIB = {70: 96, 75: 64, 80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}
"""The most that a block may ask for, by compute capability, from NVIDIA's programming guide."""

WIDE = [
    Case("softmax", (2, 262144), BF16),
    Case("layer_norm", (2, 200_000), BF16),
    Case("rms_norm_bwd", (3, 131072)),
    Case("softmax_bwd", (8000, 19), axis=0),
]
"""Each takes a cluster of more than 8 blocks where it can."""


class Planner(CudaDevice):
    """A GPU and its loader, which notes each kernel's block. It has only addresses, and compiles nothing."""

    name, multiprocessors = "cuda:0", 40
    describe = clear = upload = download = synchronize = lambda *_: None

    def __init__(self, capability, largest_cluster):
        self.loader, self.capability, self.largest_cluster = self, capability, largest_cluster
        self.blocks, self._addresses = [], itertools.count(1 << 40, 1 << 40)

    def allocate(self, nbytes, stream=0):
        return self, next(self._addresses)

    def kernel(self, signature, block):
        def bind(*_):
            self.blocks.append(block)
            return lambda addresses, stream: None

        return SimpleNamespace(bind=bind, resident=lambda: 80 if block.cluster <= self.largest_cluster else 0)


@contextlib.contextmanager
def planning(capability, largest_cluster=16):
    """The blocks of the kernels that are launched on "cuda:0"."""
    planner = Planner(capability, largest_cluster)
    with (
        mock.patch.dict(registry._opened, {("cuda", 0): planner}),
        planning_afresh(),
    ):
        yield planner.blocks


def blank(dtype, *shape):
    return nk.empty(shape, dtype=dtype, device="cuda:0")


def blanks(arrays):
    return {
        name: blank("uint8" if values.dtype == bool else values.dtype, *values.shape) for name, values in arrays.items()
    }


def row_kernels(dtype):
    for width in (size + odd for power in range(5, 19) for size in (2**power, 3 << power - 1) for odd in (0, 1)):
        x, weight = blank(dtype, 70, width), blank(dtype, width)
        nk.layer_norm(x, weight, weight)
        nk.rms_norm_bwd(x, x, weight)
        nk.fused_add_layer_norm_bwd(x, x, weight, weight, grad_pre_norm=x)
        nk.softmax(blank(dtype, width, 70), axis=0)
        nk.sample(x, blank(F32, 70))


def products(dtype):
    for shape, rows in itertools.product([(264, 14336), (65536, 4096), (131, 333)], (1, 4, 8, 16, 32, 64, 300)):
        weights = [blank(dtype, *shape)]
        for form in () if dtype == F64 else (INT8, NF4) if shape[1] % 256 or dtype != BF16 else EVERY_FORMAT.values():
            weights.append(form.matrix([blank(x.dtype or F32, *x.shape) for x in form.parts(*shape).values()], shape))
        for weight in weights:
            nk.linear(blank(dtype, rows, shape[1]), weight)


def time_mixes(dtype):
    for op, size, batch in itertools.product((V5, V6, V7), (32, 64, 128), [(1, 2), (1, 64)]):
        for case in Scan(op, batch, (1, size), dtype), bwd(op, batch, dtype, channels=(1, size)):
            case.run(blanks(case.inputs()))


def attention(dtype):
    sizes = [(8, 8), (64, 64), (100, 100), (128, 128), (192, 128), (64, 256), (256, 256)]
    for (size, value_size), tokens in itertools.product(sizes, (1, 40, 300)):
        q, v = blank(dtype, 2, tokens, 2, size), blank(dtype, 2, tokens, 2, value_size)
        nk.attention_bwd(v, q, q, v, *nk.attention(q, q, v, return_lse=True))
        pages = (blank(F32 if dtype == BF16 and tokens == 40 else dtype, 9, 64, 1, x.shape[-1]) for x in (q, v))
        nk.paged_attention(q, *pages, blank("int32", 2, 9), blank("int32", 2))


@pytest.mark.parametrize(
    "capability",
    # Of those that have the same instructions, the one with the least.
    [pytest.param(each, marks=() if each in (75, 86, 90, 120) else pytest.mark.thorough) for each in SHARED_KIB],
    ids="sm_{}".format,
)
@pytest.mark.parametrize("family", [row_kernels, products, time_mixes, attention])
def test_every_kernel_fits_in_shared_memory(family, capability):
    with planning(capability) as blocks:
        for dtype in (BF16, F32, F64):
            family(dtype)
    assert 0 < max(block.shared_bytes for block in blocks) <= SHARED_KIB[capability] << 10


@pytest.mark.thorough
def test_every_listed_case_fits_in_shared_memory():
    for case in cases_for("cuda", thorough=True):
        inputs = case.inputs()
        for capability, kib in SHARED_KIB.items():
            with planning(capability) as blocks, unchecked_scales():
                arrays = blanks(inputs)
                case.run(arrays, arrays["residual"] if case.op == "linear" and "residual" in case.outs else None)
            assert all(block.shared_bytes <= kib << 10 for block in blocks), (case, capability)


@pytest.mark.on("cuda")
@pytest.mark.parametrize("op", [V5, V6, V7])
def test_float64_heads_of_128_in_the_shared_memory_of_sm_75(device, op):
    with as_older(device, 75):
        check(Scan(op, LENGTHS, (2, 128), F64), device)


@pytest.mark.on("cuda")
@pytest.mark.parametrize("dtype", [BF16, F64])
def test_gradients_with_the_checkpoints_and_products_of_sm_75(device, dtype):
    with as_older(device, 75):
        check(bwd(V7, LENGTHS, dtype), device)


@pytest.mark.on("simulator")
def test_a_head_in_half_chunks(device, monkeypatch, new_programs):
    monkeypatch.setattr("nkern.cuda.launch.heads.shared_room", lambda capability: 0)
    check(Scan(V7, [6], (1, 8), F64), device)


@pytest.mark.parametrize("case", WIDE, ids=str)
def test_a_cluster_is_no_larger_than_the_driver_allows(case):
    def largest(capability, allowed):
        with planning(capability, allowed) as blocks:
            case.run(blanks(inputs))
        return max(block.cluster for block in blocks)

    inputs = case.inputs()
    assert largest(90, 16) > 8 >= max(largest(90, 8), largest(120, 16))
    assert largest(90, 4) <= 4
    assert largest(80, 16) == 1


@pytest.mark.on("cuda")
@pytest.mark.parametrize("allowed", [8, 1])
@pytest.mark.parametrize("case", [*WIDE, Case("softmax", (2, 50257), F16)], ids=str)
def test_wide_rows_in_smaller_clusters(device, monkeypatch, case, allowed, new_programs):
    ask = clusters._driver_allows
    monkeypatch.setattr(clusters, "_driver_allows", lambda loader, blocks: blocks <= allowed and ask(loader, blocks))
    check(case, device)


@pytest.mark.on("cuda")
def test_a_whole_hopper_allows_clusters_of_16_and_not_of_32(device):
    gpu = registry.resolve(device)
    if gpu.loader.capability != 90 or gpu.loader.multiprocessors < 132:
        pytest.skip("needs a whole H100 SXM or H200")
    assert all(clusters.fits(gpu.loader, blocks) for blocks in range(1, 17))
    assert not clusters._driver_allows(gpu.loader, 32)
