"""JAX's `jit`, `grad` and `vmap`, all derived from each op's schema."""
