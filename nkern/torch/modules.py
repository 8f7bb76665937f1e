"""torch.nn's norms on nkern's kernels. They hold nothing of their own, so a module can become one by its class."""

import torch
from torch import Tensor

import nkern as nk
from nkern.torch.support import Fused, takes


class RMSNorm(Fused, torch.nn.RMSNorm):
    """`torch.nn.RMSNorm`, with its arguments and its state dict."""

    _kind = "rms_norm"

    def forward(self, x: Tensor) -> Tensor:
        if not takes(x, self.weight):
            return super().forward(x)
        eps = torch.finfo(torch.promote_types(x.dtype, torch.float32)).eps if self.eps is None else self.eps
        rows, weight = _flattened(self, x, self.weight)
        return _shaped_like(x, nk.rms_norm(rows, weight, eps, out_dtype=_autocast_dtype(x)))


class LayerNorm(Fused, torch.nn.LayerNorm):
    """`torch.nn.LayerNorm`, with its arguments and its state dict."""

    _kind = "layer_norm"

    def forward(self, input: Tensor) -> Tensor:
        if not takes(input, self.weight, self.bias):
            return super().forward(input)
        rows, weight, bias = _flattened(self, input, self.weight, self.bias)
        return _shaped_like(input, nk.layer_norm(rows, weight, bias, self.eps, out_dtype=_autocast_dtype(input)))


class GroupNorm(Fused, torch.nn.GroupNorm):
    """`torch.nn.GroupNorm`, with its arguments and its state dict. Channels-last input gives a channels-last result."""

    _kind = "group_norm"

    def forward(self, input: Tensor) -> Tensor:
        if not takes(input, self.weight, self.bias):
            return super().forward(input)
        arguments, dtype = (self.num_groups, self.weight, self.bias, self.eps), _autocast_dtype(input)
        if input.ndim in (4, 5) and input.stride(1) == 1:
            return nk.group_norm(input.movedim(1, -1), *arguments, channels_last=True, out_dtype=dtype).movedim(-1, 1)
        return nk.group_norm(input, *arguments, out_dtype=dtype)


def _flattened(norm: RMSNorm | LayerNorm, x: Tensor, *parameters: Tensor | None) -> list[Tensor | None]:
    """With the normalised axes as one."""
    shape = tuple(norm.normalized_shape)
    if tuple(x.shape[-len(shape) :]) != shape:
        raise nk.ShapeError(f"{type(norm).__name__}: input has shape {tuple(x.shape)}, expected one ending in {shape}")
    return [each if each is None or len(shape) == 1 else each.flatten(-len(shape)) for each in (x, *parameters)]


def _shaped_like(x: Tensor, y: Tensor) -> Tensor:
    return y if y.ndim == x.ndim else y.reshape(x.shape)


def _autocast_dtype(x: Tensor) -> torch.dtype | None:
    """Autocast widens the results of torch's own norms on CUDA, and not on the CPU."""
    return torch.float32 if x.is_cuda and torch.is_autocast_enabled() and x.dtype != torch.float64 else None
