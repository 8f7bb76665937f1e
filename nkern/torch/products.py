"""Whose matrix products a patched MLP runs.

torch's are MKL's on x86, which leaves AVX-512 unused on AMD's processors. There ours take about half the time in
float32, and products are four fifths of a training step. Anywhere else torch's stay.
"""

import functools
from typing import Any

import torch
from torch import Tensor

import nkern as nk
from nkern.core import registry
from nkern.torch.support import is_eager, is_plain_linear, takes

_FEWEST_ROWS = 64  # Fewer wait for the weight to be read, whoever multiplies.


def are_ours(x: Tensor) -> bool:
    """For the products of `x` with weights."""
    if not (is_eager(x) and x.is_cpu and takes(x) and x.dtype == torch.float32) or torch.is_autocast_enabled("cpu"):
        return False
    return x.shape[:-1].numel() >= _FEWEST_ROWS and _are_faster()


@functools.cache
def _are_faster() -> bool:
    has_wide_registers = torch.backends.cpu.get_cpu_capability() == "AVX512"
    return torch.backends.mkl.is_available() and has_wide_registers and "AMD" in registry.resolve("cpu").describe()


def projected(linear: Any, x: Tensor) -> Tensor:
    """`linear(x)`."""
    if are_ours(x) and is_plain_linear(linear) and takes(x, linear.weight, linear.bias):
        return nk.linear(x, linear.weight, linear.bias)
    return linear(x)
