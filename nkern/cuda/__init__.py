"""The CUDA target: `@cuda.jit` kernels on register tiles, launched through the driver."""
