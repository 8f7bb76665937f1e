"""The WebGPU runtime: limits, tilings, windows, the pool, the queue and the templating step."""

import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

import nkern as nk
from nkern import reference
from nkern.core import registry
from nkern.dispatch import op as dispatch
from nkern.dispatch.cache import ProgramCache
from nkern.wgsl.params import tuning
from nkern.wgsl.runtime import adapter, pipelines, source
from tests.checking import BF16, F16, F32, A, Case, assert_close, check
from tests.layouts import bits, flipped, packed, pitched, ragged, shifted, stepped, transposed

pytestmark = pytest.mark.on("webgpu")

WINDOW = 1 << 17
NAME, BACKEND = "WGPUPY_WGPU_ADAPTER_NAME", "WGPU_BACKEND_TYPE"


@pytest.fixture
def gpu(device, monkeypatch):
    """The Device itself. Plans made while a test has changed it are thrown away."""
    monkeypatch.setattr(dispatch, "_programs", ProgramCache())
    return registry.resolve(device)


@pytest.fixture
def dispatches(gpu, monkeypatch):
    """Every dispatch that is queued during the test."""
    seen, add = [], gpu.runtime.queue.add
    monkeypatch.setattr(gpu.runtime.queue, "add", lambda dispatch: (seen.append(dispatch), add(dispatch)))
    return seen


@pytest.fixture
def bindings(gpu, monkeypatch):
    """With a small window: the size of every binding that is made during the test."""
    sizes, create = [], gpu.runtime.gpu.create_bind_group

    def create_and_note(*, layout, entries):
        sizes.extend(entry["resource"].get("size", 0) for entry in entries)
        return create(layout=layout, entries=entries)

    monkeypatch.setattr(gpu, "max_binding_size", WINDOW)
    monkeypatch.setattr(gpu.runtime.gpu, "create_bind_group", create_and_note)
    return sizes


def normal(*shape, dtype=F32):
    return np.random.default_rng(shape).normal(0.5, 2, shape).astype(dtype)


def test_the_device_has_the_portable_limits_and_needs_no_feature(gpu):
    granted = gpu.runtime.gpu
    assert {name: granted.limits[name] for name in adapter.PORTABLE_LIMITS} == adapter.PORTABLE_LIMITS
    assert granted.features <= {adapter.TIMESTAMPS}


def test_the_most_operands_fit_in_eight_buffers(device):
    check(Case("fused_add_layer_norm_bwd", (9, 20000), grad_pre_norm=A()), device)


@pytest.mark.parametrize("kinds", [[], [("OpenGL", "DiscreteGPU")]])
def test_without_an_adapter_the_error_says_what_to_install(device, monkeypatch, kinds):
    offer(monkeypatch, kinds)
    with pytest.raises(nk.DeviceError, match="mesa-vulkan-drivers"):
        adapter.best()


def test_hardware_is_preferred(device, monkeypatch):
    offer(monkeypatch, [("Vulkan", "CPU"), ("OpenGL", "DiscreteGPU"), ("Metal", "IntegratedGPU")])
    assert adapter.best().info["backend_type"] == "Metal"


@pytest.mark.parametrize(
    ("variables", "chosen"),
    [
        ({NAME: "CPU"}, "A (CPU) via D3D12"),
        ({BACKEND: " D3D12 "}, "A (IntegratedGPU) via D3D12"),
        ({NAME: "Vulkan", BACKEND: "D3D12"}, "A (DiscreteGPU) via Vulkan"),
        ({NAME: "", BACKEND: ""}, "A (DiscreteGPU) via Vulkan"),
    ],
)
def test_wgpus_variables_choose_the_adapter(device, monkeypatch, variables, chosen):
    offer(monkeypatch, [("D3D12", "CPU"), ("D3D12", "IntegratedGPU"), ("Vulkan", "DiscreteGPU")])
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert adapter.best().summary == chosen


@pytest.mark.parametrize(("name", "value"), [(NAME, "Radeon"), (BACKEND, "Metal"), (BACKEND, "OpenGL")])
def test_a_choice_that_matches_no_adapter_is_told_what_there_is(device, monkeypatch, name, value):
    offer(monkeypatch, [("Vulkan", "CPU"), ("OpenGL", "DiscreteGPU")])
    monkeypatch.setenv(name, value)
    with pytest.raises(nk.DeviceError, match=rf"{name} is '{value}'.*: A \(CPU\) via Vulkan$"):
        adapter.best()


def offer(monkeypatch, kinds):
    import wgpu

    found = [
        SimpleNamespace(info={"backend_type": backend, "adapter_type": kind}, summary=f"A ({kind}) via {backend}")
        for backend, kind in kinds
    ]
    for variable in (NAME, BACKEND):
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.setattr(wgpu.gpu, "enumerate_adapters_sync", lambda: found)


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
        Case("softmax_bwd", (70, 100)),
        Case("rms_norm_bwd", (17, 3000)),
        Case("layer_norm_bwd", (17, 40000), BF16),
    ],
    ids=str,
)
def test_the_tilings_of_a_hardware_adapter(device, gpu, monkeypatch, case):
    monkeypatch.setattr(gpu, "tuning", tuning.HARDWARE)
    check(case, device)


@pytest.mark.parametrize(
    "case",
    [
        Case("silu_mul", (100_003,), F16, shifted),
        Case("silu_mul", (300, 200), F32, flipped, out="a"),
        Case("copy", (300, 500), F32, transposed, out=A(F16, layout=packed)),
        Case("add", (3, 40, 700), b=A(shape=(40, 1))),
        Case("take", (900, 200), indices=A("int64", (400,))),
        Case("take", (900, 200), F32, transposed, indices=A("int32", (40,))),
        Case("take", (3, 50_000), indices=A("uint8", (4,))),
        Case("rms_norm", (300, 200), F32, flipped),
        Case("softmax", (5, 7, 30, 200), mask=A(shape=(5, 1, 30, 200))),
        Case("softmax", (300, 200), axis=0),
        Case("softmax", (30_000,), F32, stepped),
        Case("layer_norm", (3, 70_001), out="x"),
        Case("layer_norm_bwd", (333, 200)),
        Case("rms_norm_bwd", (3, 50_000), F16),
        Case("group_norm", (2, 6, 70, 301), num_groups=2),
        Case("group_norm_bwd", (2, 6, 70, 301), num_groups=2),
        Case("group_norm_bwd", (32, 8, 3000), num_groups=8),
        Case("group_norm_bwd", (2, 8, 3000), num_groups=8, weight=None, bias=None),
        Case("group_norm_bwd", (333, 600), num_groups=3),
        Case("group_norm_bwd", (333, 600), num_groups=3, weight=None),
    ],
    ids=str,
)
def test_arrays_larger_than_a_binding(device, bindings, case):
    check(case, device)
    assert WINDOW / 4 < max(bindings) <= WINDOW + pipelines.BINDING_SLACK


def test_a_table_in_bands_still_gives_nan_out_of_range(device, bindings):
    table, indices = normal(900, 200), np.array([899, -1, 0, 900, 1 << 32, 450])
    got = nk.take(nk.asarray(table, device=device), nk.asarray(indices, device=device))
    assert_close(nk.to_numpy(got), np.where(((indices >= 0) & (indices < 900))[:, None], table[indices % 900], np.nan))


def test_an_array_beyond_the_adapters_own_window(device, gpu):
    rows = gpu.max_binding_size // 4096 + 2
    if rows * 4096 > gpu.largest:
        pytest.skip("this adapter's buffers are no larger than its window")
    x, ends = nk.zeros((rows, 1024), device=device), normal(2, 1024)
    nk.copy(ends, out=x[:: rows - 1])
    nk.softmax(x, out=x)
    want = reference.softmax(np.concatenate([ends, np.zeros((2, 1024))]))
    assert_close(nk.to_numpy(nk.take(x, [0, rows - 1, rows - 2, rows // 2])), want)


def test_more_axes_than_a_vector_holds(device):
    check(Case("rms_norm", (2, 3, 2, 2, 3, 2, 5), F32, stepped), device)


def test_two_outputs_that_share_a_quad(device):
    grad, a, b = (normal(5000, 3) + shift for shift in range(3))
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
        x = normal(rows, width, dtype=F16)
        assert_close(nk.to_numpy(getattr(nk, op)(nk.asarray(x, device=device))), getattr(reference, op)(x))
        counts.add(len(gpu.runtime.pipelines))
    assert len(counts) == 1


@pytest.mark.parametrize("shape", [(1 << 20, 8), (1, 1 << 20)])
def test_extreme_shapes_are_parallel(device, dispatches, shape):
    check(Case("rms_norm", shape), device)
    assert np.prod(dispatches[0].grid) >= 256 <= np.prod(dispatches[-1].grid)


def test_a_repeated_call_makes_nothing_new(device, gpu, dispatches):
    x = nk.asarray(normal(8, 200), device=device)
    nk.silu(x)
    held = gpu.runtime.pool.nbytes
    nk.silu(x)
    assert dispatches[0] is dispatches[1]
    assert gpu.runtime.pool.nbytes == held


def test_dispatches_wait_in_a_batch_of_bounded_length(device, gpu):
    x, lengths = nk.zeros(5, device=device), []
    for _ in range(200):
        nk.add(x, 1, out=x)
        lengths.append(len(gpu.runtime.queue))
    assert 1 < max(lengths) <= 64
    assert nk.to_numpy(x).tolist() == [200] * 5


@pytest.mark.parametrize(
    "refill", [lambda device: nk.zeros(300, device=device), lambda device: nk.asarray(np.ones(300, F32), device=device)]
)
def test_queued_work_reads_a_buffer_before_its_next_owner_fills_it(device, refill):
    x = nk.asarray(normal(300), device=device)
    address, y = x._address, nk.silu(x)
    del x
    assert refill(device)._address == address
    assert_close(nk.to_numpy(y), reference.silu(normal(300)))


def test_idle_buffers_make_way_when_memory_runs_out(device, gpu, monkeypatch):
    import wgpu

    pool, create = gpu.runtime.pool, gpu.runtime.gpu.create_buffer
    pool.trim()
    room = pool.nbytes + (5 << 20)

    def create_within_room(*, size, usage):
        if "STORAGE" in usage and pool.nbytes + size > room:
            raise wgpu.GPUValidationError("Not enough memory left.")
        return create(size=size, usage=usage)

    monkeypatch.setattr(gpu.runtime.gpu, "create_buffer", create_within_room)
    # The input is idle, and then given back, while its dispatch is still in the batch.
    first = nk.silu(nk.asarray(normal(3 << 18), device=device)[:100])
    second = nk.empty(1 << 20, device=device)
    with pytest.raises(MemoryError, match="webgpu is out of memory"):
        nk.empty(1 << 20, device=device)
    assert_close(nk.to_numpy(nk.mul(first, 2, out=second[:100])), 2 * reference.silu(normal(3 << 18)[:100]))


def test_the_pool_does_not_hoard_every_size_it_has_seen(gpu, monkeypatch):
    from nkern.wgsl.runtime import memory

    monkeypatch.setattr(memory, "_IDLE_BYTES", 1 << 20)
    pool = memory.Pool(gpu.runtime.gpu, lambda: None)
    for nbytes in range(1 << 16, 1 << 20, 1 << 14):
        pool.allocate(nbytes)
        assert nbytes <= pool.nbytes <= 2 << 20


def test_threads_share_the_queue(device):
    def count_up(step):
        x = nk.zeros(1000 + step % 2, device=device)
        for turn in range(1, 150):
            x = nk.add(x, nk.asarray(np.float32([step]), device=device) if turn % 7 == 0 else step)
            assert turn % 25 or set(nk.to_numpy(x)) == {turn * step}

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(count_up, range(1, 5)))


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
def test_a_forked_child_is_refused_and_the_parent_carries_on(device):
    script = """
        import os, numpy as np, nkern as nk
        x = nk.relu(nk.asarray([-1.0, 2.0], device="webgpu"))
        if os.fork() == 0:
            for call in (lambda: nk.relu(x, out=x), lambda: nk.to_numpy(x), lambda: nk.zeros(1, device="webgpu")):
                try:
                    call()
                except nk.DeviceError as error:
                    print("spawn" in str(error), flush=True)
            nk.synchronize()
            os._exit(0)
        print(os.wait()[1], nk.to_numpy(x))
    """
    done = subprocess.run([sys.executable, "-c", textwrap.dedent(script)], capture_output=True, text=True, timeout=120)
    assert done.stdout.splitlines() == ["True", "True", "True", "0 [0. 2.]"], done.stderr


def test_the_templating_step(device, tmp_path, monkeypatch):
    (tmp_path / "one.wgsl").write_text("fn f${n}() {\n}\n")
    outer = """\
        const N = 2u;
        #for n in range(2)
        #include "one"
        #end
        fn main() {
          // A remark.
          for (var j = 0u; j < N; j++) {
            #if size > 8
            large();
            #elif size > 4
            f${size // 8}();
            #else
            small();
            #end
          }
        }
    """
    (tmp_path / "outer.wgsl").write_text(textwrap.dedent(outer))
    monkeypatch.setattr(source, "_SHADERS", tmp_path)
    want = "const N = 2u; fn f1() { } fn main() { { const j = 0u; f1(); } { const j = 1u; f1(); } }"
    assert source.render("outer", {"size": 8}).split() == want.split()
