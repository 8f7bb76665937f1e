"""What CUDA makes of other machines: broken or mismatched packages, old drivers and GPUs, and no memory pools."""

import gc
import re
from unittest import mock

import pytest

import nkern as nk
from nkern.cli import main
from nkern.core import process, registry
from tests.support import children
from tests.support.checking import Case
from tests.support.targets import as_older

pytest.importorskip("numba_cuda")

from cuda.bindings import driver as cu

from nkern.cuda import device as cuda_device
from nkern.cuda.runtime import compiler, packages
from tests.support.ptx import compiled

ADDRESS = 1 << 40
DONE = cu.CUresult.CUDA_SUCCESS


@pytest.fixture
def driver(monkeypatch, new_programs):
    """A stand-in for the driver's functions, with one GPU. Its `attributes` may be changed before that is opened."""
    attributes = {"COMPUTE_CAPABILITY_MAJOR": 8, "COMPUTE_CAPABILITY_MINOR": 6, "MULTIPROCESSOR_COUNT": 8}
    fake = mock.Mock(attributes=attributes | {"MEMORY_POOLS_SUPPORTED": 1})
    answers = {
        **dict.fromkeys(["cuInit", "cuMemPoolSetAttribute", "cuMemFree", "cuMemFreeAsync"]),
        **dict.fromkeys(["cuDeviceGet", "cuCtxGetDevice", "cuStreamIsCapturing"], 0),
        **dict.fromkeys(["cuDevicePrimaryCtxRetain", "cuCtxGetCurrent"], "context"),
        **dict.fromkeys(["cuMemAlloc", "cuMemAllocFromPoolAsync"], ADDRESS),
        "cuDeviceGetCount": 1,
        "cuDeviceGetName": b"A GPU\0",
        "cuDeviceGetAttribute": None,
        "cuDeviceTotalMem": 8 << 30,
        "cuDriverGetVersion": cu.CUDA_VERSION,
        "cuMemPoolCreate": "pool",
        "cuThreadExchangeStreamCaptureMode": "mode",
    }
    for name, answer in answers.items():
        getattr(fake, name).return_value = DONE, answer
        monkeypatch.setattr(cu, name, getattr(fake, name))
    fake.cuDeviceGetAttribute.side_effect = lambda which, _: (DONE, fake.attributes[which.name.split("ATTRIBUTE_")[1]])
    for name in ("_attached", "driver_module", "compiler"):
        monkeypatch.setattr(cuda_device, name, getattr(cuda_device, name).__wrapped__)
    monkeypatch.setattr(packages, "compiler", packages.compiler.__wrapped__)
    monkeypatch.setattr(registry, "_opened", {key: each for key, each in registry._opened.items() if key[0] != "cuda"})
    monkeypatch.setattr(registry, "TARGETS", {"cuda": registry.TARGETS["cuda"]})
    yield fake
    gc.collect()  # Its memory must not go back to the real driver.


@pytest.mark.parametrize("module", ["driver", "compiler"])
@pytest.mark.parametrize("error", [ImportError, AttributeError])
def test_packages_that_do_not_import_leave_no_gpu_and_say_what_to_do(driver, monkeypatch, capsys, module, error):
    def imported(name, real=process.imported):
        if name == f"nkern.cuda.runtime.{module}":
            raise error("cuda-bindings is too old")
        return real(name)

    assert nk.devices() == ["cuda:0"]
    monkeypatch.setattr(process, "imported", imported)
    assert nk.devices() == []
    assert main(["info"]) == 0
    assert re.search(r"cuda +missing: .*cuda-bindings is too old.*pip install", capsys.readouterr().out)


def test_an_op_that_lacks_a_library_says_what_to_do(driver, monkeypatch, tmp_path):
    monkeypatch.setenv("NKERN_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(compiler.nvvm, "version", mock.Mock(side_effect=FileNotFoundError))
    with pytest.raises(nk.DeviceError, match=r"FileNotFoundError.*pip install"):
        nk.relu(nk.empty(4, device="cuda"))


@pytest.mark.parametrize(
    ("offered", "bound", "advice"),
    [(12_020, 12_090, "CUDA 12.2, expected 12.4 or later; update it$"), (12_080, 13_050, "13.0 or later.*cu12 extra")],
)
def test_a_driver_too_old_for_the_packages_is_refused(driver, monkeypatch, offered, bound, advice):
    monkeypatch.setattr(cu, "CUDA_VERSION", bound)
    driver.cuDriverGetVersion.return_value = DONE, offered
    with pytest.raises(nk.DeviceError, match=advice):
        nk.empty(4, device="cuda")
    driver.cuDriverGetVersion.return_value = DONE, max(bound // 1000 * 1000, 12_040)
    assert nk.devices() == ["cuda:0"]


@pytest.mark.parametrize(("bound", "refused", "oldest"), [(12_090, (6, 1), (7, 0)), (13_000, (7, 0), (7, 5))])
def test_a_gpu_that_is_too_old_is_refused(driver, monkeypatch, bound, refused, oldest):
    names = "COMPUTE_CAPABILITY_MAJOR", "COMPUTE_CAPABILITY_MINOR"
    monkeypatch.setattr(cu, "CUDA_VERSION", bound)
    driver.cuDriverGetVersion.return_value = DONE, bound
    driver.attributes.update(zip(names, refused))
    with pytest.raises(nk.DeviceError, match="capability {}.{}, expected {}.{} or later".format(*refused, *oldest)):
        nk.empty(4, device="cuda")
    assert nk.devices() == []
    driver.attributes.update(zip(names, oldest))
    assert nk.devices() == ["cuda:0"]


def test_an_old_gpu_does_not_hide_a_newer_one(driver):
    def get(ordinal):
        driver.attributes["COMPUTE_CAPABILITY_MAJOR"] = (6, 8)[ordinal]
        return DONE, ordinal

    driver.cuDeviceGetCount.return_value, driver.cuDeviceGet.side_effect = (DONE, 2), get
    assert nk.devices() == ["cuda:1"]


@pytest.mark.parametrize("has_pools", [True, False])
def test_memory_comes_from_a_pool_only_where_there_are_any(driver, has_pools):
    driver.attributes["MEMORY_POOLS_SUPPORTED"] = int(has_pools)
    assert nk.empty(4, device="cuda")._address == ADDRESS
    calls = [(name, *given) for name, given, _ in driver.mock_calls if re.match("cuMem(Alloc|Free)", name)]
    pooled = [("cuMemAllocFromPoolAsync", 16, "pool", 0), ("cuMemFreeAsync", ADDRESS, 0)]
    assert calls == (pooled if has_pools else [("cuMemAlloc", 16), ("cuMemFree", ADDRESS)])
    assert driver.cuMemPoolCreate.called == has_pools


def test_without_pools_another_librarys_graph_gets_no_scratch(driver):
    driver.attributes["MEMORY_POOLS_SUPPORTED"] = 0
    driver.cuStreamIsCapturing.return_value = DONE, cu.CUstreamCaptureStatus.CU_STREAM_CAPTURE_STATUS_ACTIVE
    with pytest.raises(nk.DeviceError, match="no memory pools"):
        registry.resolve("cuda").allocate(16, stream=7)


@pytest.mark.compiles
@pytest.mark.parametrize("capability", [75, 90])
def test_a_kernel_waits_for_earlier_ones_if_it_is_launched_before_they_end(driver, monkeypatch, tmp_path, capability):
    monkeypatch.setenv("NKERN_CACHE_DIR", str(tmp_path))
    driver.attributes.update(COMPUTE_CAPABILITY_MAJOR=9, COMPUTE_CAPABILITY_MINOR=0)
    with (
        as_older("cuda", capability),
        mock.patch("nkern.cuda.runtime.loader._load"),
        mock.patch.object(compiler, "to_cubin", wraps=compiler.to_cubin) as assemble,
        mock.patch.object(cu, "cuLaunchKernelEx", return_value=(DONE,)) as launch,
    ):
        nk.relu(nk.empty(4, device="cuda"))
    (ptx, architecture), config = assemble.call_args.args, launch.call_args.args[0]
    assert architecture == 90
    assert ("griddepcontrol.wait" in ptx) == bool(config.numAttrs) == (capability == 90)


def work_without_pools():
    import numpy as np
    import pytest

    import nkern as nk
    from nkern import reference
    from nkern.core import registry
    from nkern.cuda.runtime.driver import Context
    from tests.support.checking import Case, assert_close, check, noise, on

    ask = Context.attribute
    Context.attribute = lambda context, name: 0 if name == "MEMORY_POOLS_SUPPORTED" else ask(context, name)
    gpu = registry.resolve("cuda")
    with pytest.raises(MemoryError, match="no room"):
        nk.empty(gpu._bytes, dtype="uint8", device="cuda")
    check(Case("layer_norm_bwd", (3001, 200)), "cuda")

    x = on("cuda", noise((300, 200)))
    with nk.capture("cuda") as graph:
        y = nk.silu(nk.silu(x))
    graph.replay()
    assert_close(y, reference.silu(reference.silu(noise((300, 200)))))

    # Twice the GPU's memory in all, and each array is freed while the kernel that reads it is queued.
    total = nk.zeros(gpu._bytes // 400, device="cuda")
    for _ in range(200):
        total = nk.add(total, 1)
    assert_close(total[-5:], np.full(5, 200))
    return gpu._pool is None


@pytest.mark.on("cuda")
def test_a_gpu_without_pools(device):
    assert children.run(work_without_pools)


@pytest.mark.compiles
def test_an_assembler_older_than_the_compiler_takes_its_ptx():
    [ptx] = compiled(Case("relu", (3, 200)), 80)
    newer = re.sub(r"\.version (\d+)\.\d+", r".version \1.9", ptx)
    assert compiler.to_cubin(newer, 80).startswith(b"\x7fELF")
    with pytest.raises(Exception, match="unheard"):
        compiler.to_cubin(newer.replace("ret;", "unheard.of; ret;"), 80)
