"""Each private name that nkern takes from a library still does what nkern needs of it."""

import ctypes
import threading

import numpy as np
import pytest
from numba import types

from nkern.arrays import libraries
from nkern.core import registry
from nkern.cpu import compat as numba_compat

pytestmark = pytest.mark.quick


def test_numpy_keeps_an_arrays_address_after_its_header():
    array = np.zeros(9)[3:]
    assert libraries.NumPy().address(array) == array.ctypes.data


def test_numba_loads_a_function_from_our_cache(tmp_path):
    def adding(number):
        def add(x):
            x[0] += number

        return add

    x, signature = ctypes.c_int64(0), ((types.CPointer(types.int64),), types.void)
    for number in (1, 100):  # The second is never compiled.
        numba_compat.c_function(adding(number), signature, tmp_path / "entry").ctypes(ctypes.byref(x))
    assert x.value == 2


def test_numba_has_the_hook_that_spares_inlined_functions_their_machine_code():
    hooks = {"_finalize_final_module", "_optimize_final_module", "_optimize_functions", "codegen"}
    assert hooks <= set(dir(numba_compat.JITCodeLibrary))
    assert all(isinstance(part, str) for part in numba_compat.processor())


def test_numba_cuda_asks_our_stand_in_for_the_gpu_and_only_in_our_thread(monkeypatch):
    compat = pytest.importorskip("nkern.cuda.runtime.compat")
    monkeypatch.setattr(compat.dispatcher, "get_current_device", lambda: "the real one")
    elsewhere = []
    with compat.targeting((8, 6)):
        assert compat.dispatcher.get_current_device().compute_capability == (8, 6)
        thread = threading.Thread(target=lambda: elsewhere.append(compat.dispatcher.get_current_device()))
        thread.start()
        thread.join()
    assert elsewhere == ["the real one"]


def test_torch_tells_of_its_modes_and_special_tensors():
    torch, compat = pytest.importorskip("torch"), pytest.importorskip("nkern.arrays.torch_compat")
    from torch.utils.flop_counter import FlopCounterMode

    x, seen = torch.ones(2), []
    assert not (compat.has_dispatch_mode() or compat.has_function_mode() or compat.is_transforming())
    with FlopCounterMode(display=False), torch.device("cpu"):
        assert compat.has_dispatch_mode() and compat.has_function_mode() and not compat.is_tracing()
        with compat.without_modes():
            assert not (compat.has_dispatch_mode() or compat.has_function_mode())
    torch.vmap(lambda y: (seen.extend([compat.is_transformed(y), compat.is_tracing()]), y)[1])(x)
    assert seen == [True, True]
    with torch.autograd.forward_ad.dual_level():
        assert compat.is_dual(torch.autograd.forward_ad.make_dual(x, x)) and not compat.is_dual(x)
    assert compat.is_zero(torch._efficientzerotensor(2)) and not compat.is_zero(x)
    layer = torch.nn.Identity()
    assert not compat.has_hooks(layer)
    layer.register_forward_hook(print)
    assert compat.has_hooks(layer)


@pytest.mark.on("cpu", "cuda")
def test_torch_allocates_past_its_dispatcher(device):
    torch, compat = pytest.importorskip("torch"), pytest.importorskip("nkern.arrays.torch_compat")
    with torch.inference_mode():
        x = compat.allocator(torch.device(device))((2, 3), (3, 1), torch.bfloat16)
    assert (x.shape, x.stride(), x.dtype, str(x.device)) == ((2, 3), (3, 1), torch.bfloat16, device)
    assert x.is_inference()


@pytest.mark.gpu
def test_torch_names_its_current_stream():
    torch, compat = pytest.importorskip("torch"), pytest.importorskip("nkern.arrays.torch_compat")
    if not torch.cuda.is_available():
        pytest.skip("torch has no GPU")
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        assert compat.current_stream(0) == stream.cuda_stream


@pytest.mark.on("webgpu")
def test_wgpu_gives_its_native_handles_and_its_clocks_tick(device):
    from nkern.wgsl.runtime import compat

    gpu = registry.resolve(device).runtime.gpu
    assert compat._handle(gpu.queue) is not None and compat.tick_seconds(gpu) > 0
