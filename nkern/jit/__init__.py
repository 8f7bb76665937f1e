"""What the two Numba targets share: how arguments reach a kernel, and helpers for emitting LLVM."""
