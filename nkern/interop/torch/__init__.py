"""Torch's autograd, custom ops and tracing, all derived from each op's schema."""

from nkern.interop.torch import custom_ops  # noqa: F401  (Whatever traces an op needs torch.ops.nkern.)
