"""Torch's autograd, custom ops and tracing, all derived from each op's schema."""
