"""Whether our ops can stand in for a layer's own. Dynamo reads this code, so it stays plain."""

from typing import Any

import torch

from nkern.arrays import tensors, torch_compat

_WITH_FLOAT32 = (torch.float32, torch.bfloat16, torch.float16)
_IS_ROCM = torch.version.hip is not None


def takes(x: Any, *others: Any) -> bool:
    """Whether one of our ops takes `x` beside these other tensors, of which any may be None."""
    if not _is_served(x) or torch_compat.is_transforming():
        return False
    dtypes = (torch.float64,) if x.dtype == torch.float64 else _WITH_FLOAT32
    for other in others:
        if other is not None and not (_is_served(other) and other.dtype in dtypes and other.device == x.device):
            return False
    return x.dtype in dtypes


def _is_served(x: Any) -> bool:
    is_traced = type(x) in torch_compat.STAND_INS
    if not (is_traced or type(x) in tensors.PLAIN) or not (x.is_cpu or (x.is_cuda and not _IS_ROCM)):
        return False
    if is_traced or torch.compiler.is_dynamo_compiling():
        return x.layout == torch.strided and not x.is_nested and not torch_compat.is_dual(x)
    return tensors.unserved(x) is None
