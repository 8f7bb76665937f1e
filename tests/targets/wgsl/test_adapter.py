"""Which adapter is chosen, what is asked of it, and which process may use it."""

import subprocess
import sys
import textwrap
from types import SimpleNamespace

import pytest

import nkern as nk
from nkern.wgsl.runtime import adapter

pytestmark = pytest.mark.on("webgpu")


NAME, BACKEND = "WGPUPY_WGPU_ADAPTER_NAME", "WGPU_BACKEND_TYPE"


def test_the_device_has_the_portable_limits_and_needs_no_feature(gpu):
    granted = gpu.runtime.gpu
    assert {name: granted.limits[name] for name in adapter.PORTABLE_LIMITS} == adapter.PORTABLE_LIMITS
    assert granted.features <= {adapter.TIMESTAMPS}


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
