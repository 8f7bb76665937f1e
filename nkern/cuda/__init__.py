"""The CUDA target: Numba kernels on register tiles, launched through the driver."""
