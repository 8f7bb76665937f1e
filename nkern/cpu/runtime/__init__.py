"""Compiles kernels and runs them."""
