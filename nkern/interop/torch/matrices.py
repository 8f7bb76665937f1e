"""A quantised matrix's parts as tensors, which autograd can keep and a compiler can trace. Dynamo reads this."""

from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch

from nkern.matrices import Quantized

_views: WeakKeyDictionary[Quantized, tuple[torch.Tensor, ...]] = WeakKeyDictionary()


def tensors_of(matrix: Quantized) -> tuple[Any, ...]:
    arrays = matrix._arrays
    if all(isinstance(array, torch.Tensor) for array in arrays):
        return arrays
    if torch.compiler.is_compiling() and all(isinstance(array, np.ndarray) for array in arrays):
        return tuple(torch.from_numpy(array) for array in arrays)
    return _shared(matrix)


@torch.compiler.disable
def _shared(matrix: Quantized) -> tuple[Any, ...]:
    if matrix.device.startswith("webgpu"):  # The op will say that x is elsewhere.
        return matrix._arrays
    if matrix not in _views:
        with torch.inference_mode(False):
            _views[matrix] = tuple(torch.from_dlpack(array) for array in matrix._arrays)
    return _views[matrix]
