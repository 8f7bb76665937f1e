"""All that nkern takes from torch's private names. tests/targets/test_compat.py notices when one moves."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import _C
from torch._C import _autograd
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad
from torch.utils import _python_dispatch

STAND_INS = (FakeTensor, FunctionalTensor)
"""What torch puts in the place of a tensor, to see what a function does with it."""

is_jit_tracing = _C._is_tracing
is_transforming = _C._are_functorch_transforms_active
is_transformed = _C._functorch.is_functorch_wrapped_tensor
has_dispatch_mode = _C._len_torch_dispatch_stack
has_function_mode = _C._is_torch_function_mode_enabled
current_stream: Any = getattr(_C, "_cuda_getCurrentRawStream", None)  # A build without CUDA has none.
"""`torch.cuda.current_stream(index).cuda_stream`, which would take a fifth of a call."""


def allocator(device: torch.device) -> Callable[[Any, Any, torch.dtype], Any]:
    """`torch.empty_strided(shape, strides, dtype=dtype)` there, past the dispatcher, as Inductor calls it."""
    guards: Any = _C._dynamo.guards
    if device.type == "cpu":
        return guards._empty_strided_cpu
    if torch.cuda.device_count() == 1:
        return guards._empty_strided_cuda
    on_current, current, index = guards._empty_strided_cuda, _C._cuda_getDevice, device.index

    def empty(shape: Any, strides: Any, dtype: torch.dtype) -> Any:
        if current() == index:
            return on_current(shape, strides, dtype)
        return torch.empty_strided(shape, strides, dtype=dtype, device=device)

    return empty


def is_dual(tensor: Any) -> bool:
    return forward_ad._current_level >= 0 and forward_ad.unpack_dual(tensor).tangent is not None


def is_zero(tensor: Any) -> bool:
    """Whether it is one of the tensors of zeros that autograd makes with no memory."""
    return tensor._is_zerotensor()


def is_in_backward() -> bool:
    return _C._current_graph_task_id() != -1


def is_tracing() -> bool:
    """Whether torch must see every op, because it is recording or rewriting them."""
    keys = _C.DispatchKey.PreDispatch, _C.DispatchKey.Functionalize
    modes = _python_dispatch._get_current_dispatch_mode_stack()
    is_rewriting = is_transforming() or any(map(_C._dispatch_tls_is_dispatch_key_included, keys))
    return is_rewriting or any(mode.is_infra_mode() for mode in modes)


@contextlib.contextmanager
def without_modes() -> Iterator[None]:
    with _python_dispatch._disable_current_modes(), _C.DisableTorchFunction():
        yield


def has_hooks(module: Any) -> bool:
    return bool(
        module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    )


def has_global_hooks() -> bool:
    """Whether some hook is for every module."""
    hooks = torch.nn.modules.module
    forward = hooks._global_forward_hooks or hooks._global_forward_pre_hooks
    return bool(forward or hooks._global_backward_hooks or hooks._global_backward_pre_hooks)


def has_saving_hooks() -> bool:
    """Whether something, such as checkpointing, takes charge of the tensors that autograd saves."""
    top = getattr(_autograd, "_top_saved_tensors_default_hooks", None)  # An old torch cannot tell.
    return top is None or top(False) is not None


def direct_apply(function: Any) -> Callable[..., Any]:
    """`function.apply` without its Python wrapper, which costs half a launch and serves only torch.func."""
    return super(torch.autograd.Function, function).apply
