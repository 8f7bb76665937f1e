"""Whether our ops can stand in for a layer's own. Dynamo reads this code, so it stays plain."""

from typing import Any, ClassVar, TypeGuard

import torch

from nkern.arrays import tensors, torch_compat

_WITH_FLOAT32 = (torch.float32, torch.bfloat16, torch.float16)
_IS_ROCM = torch.version.hip is not None


class Fused:
    """What a class that `patch` gives a layer tells it."""

    _kind: ClassVar[str]
    _keeps_name: ClassVar[bool] = False
    """FSDP, accelerate and transformers find blocks and models by the names of their classes."""

    @classmethod
    def _obstacle(cls, module: Any) -> str | None:
        """Why this class cannot stand in for `module`'s own."""
        return None

    @classmethod
    def _members(cls, original: Any) -> dict[str, Any]:
        """Those of a subclass that depend on the class that it replaces."""
        return {}


def takes(x: Any, *others: Any) -> bool:
    """Whether one of our ops takes `x` beside these other tensors, of which any may be None."""
    if not _is_served(x) or torch_compat.is_transforming():
        return False
    dtypes = (torch.float64,) if x.dtype == torch.float64 else _WITH_FLOAT32
    for other in others:
        if other is not None and not (_is_served(other) and other.dtype in dtypes and other.device == x.device):
            return False
    return x.dtype in dtypes


def is_eager(x: Any) -> bool:
    """Whether ops on `x` just run. If torch is tracing or watching them, it chooses what to keep and what to fuse."""
    return not torch.compiler.is_compiling() and type(x) in tensors.PLAIN and not torch_compat.has_dispatch_mode()


def is_unwatched(module: torch.nn.Module) -> bool:
    """Whether a call of `module` is its class's `forward` and no more, so that we may do its work in its place."""
    return not (torch_compat.has_hooks(module) or "forward" in module.__dict__ or torch_compat.has_global_hooks())


def is_plain_linear(module: torch.nn.Module) -> TypeGuard[torch.nn.Linear]:
    return type(module) is torch.nn.Linear and is_unwatched(module)


def _is_served(x: Any) -> bool:
    is_traced = type(x) in torch_compat.STAND_INS
    if not (is_traced or type(x) in tensors.PLAIN) or not (x.is_cpu or (x.is_cuda and not _IS_ROCM)):
        return False
    if is_traced or torch.compiler.is_dynamo_compiling():
        return x.layout == torch.strided and not x.is_nested and not torch_compat.is_dual(x)
    return tensors.unserved(x) is None
