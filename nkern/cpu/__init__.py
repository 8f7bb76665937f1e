"""The CPU target: `@njit` loops over vectors, shared out by the `@njit(parallel=True)` of runtime/threads.py."""
