"""Modules that run on nkern's kernels, and `patch`, which puts those kernels into a model that exists.

The plain functions need no import from here: they are differentiable and traceable as they are.
"""

from nkern.interop.torch import custom_ops  # noqa: F401  (Registers torch.ops.nkern, which an exported program refers to.)
from nkern.torch import attention  # noqa: F401  (Makes "nkern" known to transformers.)
from nkern.torch.modules import GroupNorm, LayerNorm, RMSNorm
from nkern.torch.patching import patch

__all__ = ["GroupNorm", "LayerNorm", "RMSNorm", "patch"]
