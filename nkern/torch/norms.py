"""The RMS norms of transformers."""

from typing import Any

import torch
from torch import Tensor

import nkern as nk
from nkern.torch.functions import NormAndSkip
from nkern.torch.support import Fused, is_eager, is_unwatched, takes

Settings = tuple[float, float, torch.dtype]


class _RMSNorm(Fused):
    _kind = "rms_norm"
    weight: Tensor

    def _settings(self, dtype: torch.dtype) -> Settings:
        """eps, the weight's offset, and the result's dtype for an input of `dtype`."""
        raise NotImplementedError

    def _normed(self, x: Tensor) -> Tensor:
        if not takes(x, weight := self.weight):
            return super().forward(x)  # type: ignore[misc]
        eps, offset, dtype = self._settings(x.dtype)
        return nk.rms_norm(x, weight, eps, weight_offset=offset, out_dtype=dtype)


class Norm(_RMSNorm):
    variance_epsilon: float

    def forward(self, hidden_states: Tensor) -> Tensor:
        return self._normed(hidden_states)

    def _settings(self, dtype: torch.dtype) -> Settings:
        return self.variance_epsilon, 0.0, torch.promote_types(dtype, self.weight.dtype)


class OlmoNorm(Norm):
    def _settings(self, dtype: torch.dtype) -> Settings:
        return self.variance_epsilon, 0.0, dtype


class OffsetNorm(_RMSNorm):
    eps: float

    def forward(self, x: Tensor) -> Tensor:
        return self._normed(x)

    def _settings(self, dtype: torch.dtype) -> Settings:
        return self.eps, 1.0, dtype


def norm_and_skip(norm: Any, x: Tensor) -> tuple[Tensor, Tensor]:
    """`(norm(x), x)`."""
    if is_eager(x) and x.requires_grad and _is_ours(norm) and takes(x, weight := norm.weight):
        return NormAndSkip.apply(x, weight, *norm._settings(x.dtype))
    return norm(x), x


def add_and_norm(norm: Any, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
    """`(norm(total), total)`, where `total = residual + x`."""
    if _is_ours(norm) and takes(x, residual, weight := norm.weight) and _is_enough(residual, x):
        eps, offset, dtype = norm._settings(residual.dtype)
        return nk.fused_add_rms_norm(x, residual, weight, eps, weight_offset=offset, out_dtype=dtype)
    total = residual + x
    return norm(total), total


def _is_ours(norm: Any) -> bool:
    return isinstance(norm, _RMSNorm) and type(norm).__module__.startswith("nkern.") and is_unwatched(norm)


def _is_enough(residual: Tensor, x: Tensor) -> bool:
    """Whether their sum would have `residual`'s shape and dtype."""
    return x.shape == residual.shape and residual.dtype in (x.dtype, torch.float32)
